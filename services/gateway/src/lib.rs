//! The MCP endpoint. It authenticates, checks a call against the catalog and passes it on over the bus.
//! People, tokens, credentials and the audit trail are in Postgres, so any number of replicas can run.

mod approvals;
mod audit;
mod base;
mod calls;
pub mod checkup;
mod code_runs;
mod connect;
mod console;
mod credentials;
mod dispatch;
mod identity;
mod limits;
mod links;
mod local_tools;
mod mcp;
mod metrics;
mod oauth;
mod placements;
mod store;
mod team;
mod upkeep;
mod web;
mod workers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use axum::serve::ListenerExt;
use sqlx::PgPool;
use tokio::net::TcpListener;
use toolyard_catalog::{Catalog, Limits, Toolset};
use toolyard_common::bus::{Bus, Request};
use toolyard_common::data_dir;
use toolyard_common::lifecycle::{Starting, Tasks};
use toolyard_common::settings::{Secret, Settings};
use toolyard_common::telemetry::metrics::Gauges;
use toolyard_proto::subjects;
use url::Url;

use crate::audit::Audit;
use crate::base::Base;
pub use crate::connect::{ClientSetting, client_settings};
use crate::credentials::{Github, Vault};
use crate::identity::Identity;
use crate::limits::{InProgress, PerAddress, PerPrincipal};
pub use crate::mcp::{client, stdio};
use crate::oauth::OAuth;
use crate::placements::Placements;
use crate::store::Store;
pub use crate::web::{reference_page, reference_rows};
use crate::workers::Workers;

/// A gateway whose settings have been checked and whose port is open, but which answers nobody yet.
pub struct Listening {
    settings: Arc<Settings>,
    listener: TcpListener,
    toolsets: Vec<Toolset>,
    pub local_url: Url,
    base: Base,
    identity: Identity,
    oauth: Option<OAuth>,
}

impl Listening {
    pub async fn open(settings: Arc<Settings>) -> anyhow::Result<Self> {
        settings.check_exposure()?;
        let toolsets = listed_toolsets(&settings)?;
        let (host, port) = (settings.host.as_str(), settings.port);
        let listener = TcpListener::bind((host, port)).await.map_err(|error| match error.kind() {
            std::io::ErrorKind::AddrInUse => {
                anyhow!("port {port} on {host} is in use; stop what listens there, or set PORT to another")
            }
            _ => anyhow!("cannot listen on {host}, port {port}: {error}; check HOST and PORT"),
        })?;
        let mut address = listener.local_addr()?;
        if address.ip().is_unspecified() {
            address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
        }
        let local_url = format!("http://{address}").parse().context("HOST")?;
        let base = Base::new(settings.public_base_url.as_ref().unwrap_or(&local_url));
        let oauth = settings.serves_oauth().then(|| OAuth::new(&settings, &base)).transpose()?;
        let identity = Identity::new(&settings, || settings.token.clone().map_or_else(|| stored_token(&settings), Ok))?;
        Ok(Self { settings, listener, toolsets, local_url, base, identity, oauth })
    }

    /// The operator's, in the `token` mode.
    pub fn token(&self) -> Option<&Secret> {
        self.identity.token.as_ref()
    }

    /// Where an OpenID provider sends people back to.
    pub fn callback_url(&self) -> String {
        oauth::callback_url(&self.base)
    }

    pub fn console_url(&self) -> String {
        format!("{}{}", self.base, console::PATH)
    }

    /// `pool` must be migrated.
    pub fn serve(self, bus: Bus, pool: PgPool) -> Starting<'static, (Gateway, Door)> {
        Box::pin(self.start_up(bus, pool))
    }

    async fn start_up(self, bus: Bus, pool: PgPool) -> anyhow::Result<(Gateway, Door)> {
        let Self { settings, listener, toolsets, local_url, base, identity, oauth } = self;
        let store = Store::new(pool);
        let limits = Limits {
            output_chars: settings.output_ceiling(),
            transfer_chars: settings.max_transfer_chars,
            wait_seconds: settings.wait_max_seconds,
        };
        let listeners = Tasks::default();
        let service = Arc::new(Service {
            instance: uuid::Uuid::new_v4(),
            approved_runs: approvals::Runs::new(listeners.clone()),
            catalog: Catalog::new(limits),
            audit: Audit::new(&settings, store.clone()),
            vault: Vault::new(settings.clone()),
            github: Github::new(settings.clone()),
            page_visits: PerAddress::new(settings.sign_in_rate),
            workers: Workers::default(),
            settings,
            bus,
            store,
            toolsets,
            local_url,
            base,
            identity,
            call_rates: PerPrincipal::default(),
            in_progress: InProgress::default(),
            placements: Placements::default(),
            calls_in_progress: AtomicUsize::new(0),
            is_leaving: AtomicBool::new(false),
            tasks: Tasks::default(),
        });
        let oauth = oauth.map(|oauth| oauth::Server { service: service.clone(), oauth: Arc::new(oauth) });
        upkeep::start(&service, oauth.clone(), &listeners).await?;
        credentials::serve_sites(&service).await?;
        checkup::serve(&service).await?;
        let operated = service.clone();
        let command = move |request: Request<_>| team::command(operated.clone(), request.body);
        service.bus.serve(&service.tasks, subjects::team(), command).await?;
        let app =
            web::router(service.clone(), mcp::Endpoint::start(service.clone(), &listeners).await?, oauth.as_ref());
        Ok((Gateway { service: service.clone(), listeners }, Door { service, listener, app }))
    }
}

/// Requests wait until it is opened.
#[must_use]
pub struct Door {
    service: Arc<Service>,
    listener: TcpListener,
    app: axum::Router,
}

impl Door {
    pub fn open(self) {
        let Self { service, listener, app } = self;
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let server = axum::serve(listener, app.into_make_service_with_connect_info::<std::net::SocketAddr>());
        let server = server.with_graceful_shutdown(service.tasks.stopping().clone().cancelled_owned());
        service.tasks.spawn(async move { _ = server.await });
    }
}

fn listed_toolsets(settings: &Settings) -> anyhow::Result<Vec<Toolset>> {
    let toolset = |name: &String| {
        Toolset::named(name).map_err(|names| anyhow!("TOOLYARD_TOOLSETS must hold only {names}, not {name:?}"))
    };
    if settings.toolsets.is_empty() { Ok(Toolset::defaults()) } else { settings.toolsets.iter().map(toolset).collect() }
}

/// The data directory's token, which is made on first use.
pub fn stored_token(settings: &Settings) -> anyhow::Result<Secret> {
    data_dir::read_or_create(&settings.token_file(), || format!("ty_{}", data_dir::random_secret())).map(Secret::new)
}

#[derive(Clone)]
pub struct Gateway {
    service: Arc<Service>,
    /// What must go on while calls drain.
    listeners: Tasks,
}

impl Gateway {
    /// Why it should be sent no requests, if that is so. An outage behind it is no reason: every replica would go, and
    /// clients would not get the error that says what is wrong.
    pub fn readiness(&self) -> anyhow::Result<()> {
        anyhow::ensure!(!self.service.is_leaving.load(Ordering::Relaxed), "it is stopping");
        anyhow::ensure!(self.service.bus.has_connected(), "NATS has not been reached yet");
        Ok(())
    }

    pub fn gauges(&self) -> Gauges {
        metrics::gauges(&self.service)
    }

    /// Sends clients away while it still answers them.
    pub async fn take_leave(&self) {
        self.service.is_leaving.store(true, Ordering::Relaxed);
        tokio::time::sleep(self.service.settings.shutdown_delay).await;
    }

    /// Takes no more requests, and waits for those in hand, which the detach time bounds.
    pub async fn stop(self) {
        let longest_call = self.service.patience().unwrap_or(Duration::from_secs(45));
        self.service.tasks.drain(longest_call + Duration::from_secs(5)).await;
        self.listeners.drain(Duration::from_secs(1)).await;
        self.service.audit.close().await;
        self.service.bus.flush().await;
    }
}

struct Service {
    /// By this `toolyard doctor` tells whose gateway a URL leads to.
    instance: uuid::Uuid,
    settings: Arc<Settings>,
    bus: Bus,
    catalog: Catalog,
    /// What `/mcp` lists.
    toolsets: Vec<Toolset>,
    local_url: Url,
    base: Base,
    store: Store,
    identity: Identity,
    audit: Audit,
    approved_runs: approvals::Runs,
    call_rates: PerPrincipal,
    in_progress: InProgress,
    page_visits: PerAddress,
    placements: Placements,
    workers: Workers,
    vault: Vault,
    github: Github,
    calls_in_progress: AtomicUsize,
    is_leaving: AtomicBool,
    tasks: Tasks,
}

impl Service {
    /// How long a call may be held.
    fn patience(&self) -> Option<Duration> {
        Some(self.settings.detach).filter(|detach| !detach.is_zero())
    }
}
