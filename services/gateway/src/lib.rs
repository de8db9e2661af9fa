//! The MCP endpoint. It authenticates, checks a call against the catalog and passes it on over the bus.
//! It keeps nothing but caches, so any number of replicas can run.

mod dispatch;
mod local_tools;
mod mcp;
mod placements;
mod web;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use anyhow::{Context, anyhow};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use toolyard_catalog::{Catalog, Limits, Toolset};
use toolyard_common::bus::Bus;
use toolyard_common::data_dir;
use toolyard_common::lifecycle::Tasks;
use toolyard_common::settings::{AuthMode, Secret, Settings};
use url::Url;

pub use crate::mcp::stdio;
use crate::placements::Placements;

/// A gateway whose settings have been checked and whose port is open, but which answers nobody yet.
pub struct Listening {
    settings: Arc<Settings>,
    listener: TcpListener,
    toolsets: Vec<Toolset>,
    pub local_url: Url,
    /// `None` in the `none` mode.
    pub token: Option<Secret>,
}

impl Listening {
    pub async fn open(settings: Arc<Settings>) -> anyhow::Result<Self> {
        settings.check_exposure()?;
        let toolset = |name: &String| {
            Toolset::named(name).map_err(|names| anyhow!("TOOLYARD_TOOLSETS must hold only {names}, not {name:?}"))
        };
        let toolsets = if settings.toolsets.is_empty() {
            Toolset::defaults()
        } else {
            settings.toolsets.iter().map(toolset).collect::<Result<_, _>>()?
        };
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
        let token = match settings.auth_mode {
            AuthMode::None => None,
            AuthMode::Token => Some(settings.token.clone().map_or_else(|| stored_token(&settings), Ok)?),
        };
        Ok(Self { token, settings, listener, toolsets, local_url })
    }

    pub async fn serve(self, bus: Bus) -> anyhow::Result<Gateway> {
        let Self { settings, listener, toolsets, local_url, token } = self;
        let limits = Limits {
            output_chars: settings.output_ceiling(),
            transfer_chars: settings.max_transfer_chars,
            wait_seconds: settings.wait_max_seconds,
        };
        let service = Arc::new(Service {
            catalog: Catalog::new(limits),
            settings,
            bus,
            toolsets,
            local_url,
            token,
            placements: Placements::default(),
            calls_in_progress: AtomicUsize::new(0),
            tasks: Tasks::default(),
        });
        let listeners = Tasks::default();
        let app = web::router(service.clone(), mcp::Endpoint::start(service.clone(), &listeners).await?);
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let server = axum::serve(listener, app.into_make_service_with_connect_info::<std::net::SocketAddr>());
        let server = server.with_graceful_shutdown(service.tasks.stopping().clone().cancelled_owned());
        service.tasks.spawn(async move { _ = server.await });
        Ok(Gateway { service, listeners })
    }
}

/// The data directory's token, which is made on first use.
pub fn stored_token(settings: &Settings) -> anyhow::Result<Secret> {
    data_dir::read_or_create(&settings.token_file(), || format!("ty_{}", data_dir::random_secret())).map(Secret::new)
}

pub struct Gateway {
    service: Arc<Service>,
    /// What must go on while calls drain.
    listeners: Tasks,
}

impl Gateway {
    /// Takes no more requests, and waits for those in hand, which the detach time bounds.
    pub async fn stop(self) {
        let longest_call = self.service.patience().unwrap_or(Duration::from_secs(45));
        self.service.tasks.drain(longest_call + Duration::from_secs(5)).await;
        self.listeners.drain(Duration::from_secs(1)).await;
        self.service.bus.flush().await;
    }
}

struct Service {
    settings: Arc<Settings>,
    bus: Bus,
    catalog: Catalog,
    /// What `/mcp` lists.
    toolsets: Vec<Toolset>,
    local_url: Url,
    token: Option<Secret>,
    placements: Placements,
    calls_in_progress: AtomicUsize,
    tasks: Tasks,
}

impl Service {
    /// How long a call may be held.
    fn patience(&self) -> Option<Duration> {
        Some(self.settings.detach).filter(|detach| !detach.is_zero())
    }
}
