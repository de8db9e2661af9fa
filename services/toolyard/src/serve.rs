//! `toolyard serve`: every service in one process, on the same bus and store as when they run apart.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokio_util::sync::CancellationToken;
use toolyard_bridge::Bridge;
use toolyard_common::bus::{Bus, Role};
use toolyard_common::settings::{Backend, Secret, Settings};
use toolyard_executor::Executor;
use toolyard_gateway::{Gateway, Listening};
use toolyard_jobs::Jobs;
use toolyard_repos::Repos;
use toolyard_research::Research;

use crate::health::{HealthPort, Services};
use crate::nats_users::{self, NatsUsers};
use crate::ownership::{Owner, Ownership};
use crate::private::{self, Supervised};
use crate::supervision::pulse;
use crate::{connect, database};

pub async fn run(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let already_running = || {
        let at = Owner::of(&settings).map(|owner| format!(", at {}", owner.url)).unwrap_or_default();
        anyhow!(
            "Toolyard is already running on {}{at}; use that one, or set TOOLYARD_DATA_DIR to another",
            settings.data_dir.display()
        )
    };
    // What can be found wrong is found before the data directory is made. If there is one, its owner is a better
    // explanation than a port in use.
    let take = || Ownership::take(&settings)?.ok_or_else(already_running);
    let early = settings.data_dir.exists().then(take).transpose()?;
    check(&settings)?;
    let health = HealthPort::take(&settings)?;
    let listening = Listening::open(settings.clone()).await?;
    let ownership = early.map_or_else(take, Ok)?;
    crate::ownership::note_folder(&settings.data_dir);
    let folder = settings.main_folder().display().to_string();
    let place = match settings.profiles()[0].1.backend {
        Backend::Host => folder,
        Backend::Container if settings.host_workspace_path.is_some() => format!("{folder}, in a container"),
        Backend::Container => "in a container".to_owned(),
        Backend::Kubernetes => "in a pod".to_owned(),
        Backend::Vm => "in a VM".to_owned(),
    };
    let banner = format!("{}The default workspace is {place}.\n", connect::banner(&settings, &listening));
    let starting = Server::start(settings, ownership, listening, health);
    let Some(server) = stop.run_until_cancelled(starting).await.transpose()? else {
        return Ok(());
    };
    crate::print(&banner)?;
    stop.cancelled().await;
    tracing::info!("stopping; running jobs go on, and are picked up at the next start");
    server.stop().await;
    Ok(())
}

/// Whether these settings' address could be listened on once the running server, if there is one, has gone. The port
/// is tried only if it is a new one, since otherwise a server that is starting may want it at this moment.
pub fn check_address(settings: &Settings) -> Result<()> {
    let running = Owner::of(settings).filter(|_| Ownership::is_taken(settings));
    let present = running.and_then(|owner| url::Url::parse(&owner.url).ok()?.port_or_known_default());
    let (host, port) = (settings.host.as_str(), settings.port);
    let tried = if present.is_some_and(|present| present != port) { port } else { 0 };
    let bound = std::net::TcpListener::bind((host, tried));
    bound.map(drop).map_err(|error| anyhow!("cannot listen on {host}, port {port}: {error}; check HOST and PORT"))
}

/// Finds what can be found wrong without a port or a database.
pub fn check(settings: &Arc<Settings>) -> Result<()> {
    private::Programs::find(settings)?;
    check_services(settings)
}

pub fn check_services(settings: &Arc<Settings>) -> Result<()> {
    Executor::check(settings)?;
    Research::check(settings)?;
    settings.file.bridge.iter().try_for_each(|_| Bridge::check(settings))?;
    settings.check_exposure()
}

pub struct Server {
    gateway: Gateway,
    executor: Executor,
    jobs: Jobs,
    research: Option<Research>,
    repos: Repos,
    bridge: Option<Bridge>,
    buses: Vec<Bus>,
    private: Vec<Supervised>,
    _ownership: Ownership,
}

impl Server {
    pub async fn start(
        settings: Arc<Settings>,
        ownership: Ownership,
        listening: Listening,
        health: HealthPort,
    ) -> Result<Self> {
        let programs = private::Programs::find(&settings)?;
        let postgres = async {
            let (options, process) = match &settings.database_url {
                Some(url) => (database::options(url)?, None),
                None => private::postgres::start(&settings, &programs)
                    .await
                    .map(|(options, process)| (options, Some(process)))?,
            };
            // A pool each, so that a flood of wrong tokens cannot keep a lease from being renewed.
            let others: [_; 4] = std::array::from_fn(|_| database::pool(options.clone()));
            anyhow::Ok((database::open(options).await?, others, process))
        };
        let nats = async {
            if let Some(url) = &settings.nats_url {
                return Ok((std::array::from_fn(|_| url.clone()), None));
            }
            let site = nats_users::site_user(&Executor::site_of(&settings)?);
            let users = NatsUsers::update(&settings, |users| {
                users.add(&site);
                Ok(())
            })?;
            let (address, process) = private::nats::start(&settings, &programs).await?;
            let names = [
                nats_users::JOBS,
                nats_users::GATEWAY,
                nats_users::RESEARCH,
                nats_users::REPOS,
                nats_users::BRIDGE,
                &site,
            ];
            Ok((names.map(|name| users.url(name, &address)), Some(process)))
        };
        let (
            (jobs_pool, [gateway_pool, research_pool, repos_pool, bridge_pool], postgres),
            ([jobs_url, gateway_url, research_url, repos_url, bridge_url, site_url], nats),
        ) = tokio::try_join!(postgres, nats)?;

        let mut buses = Vec::new();
        let jobs_bus = join_bus(&settings, &jobs_url, nats_users::JOBS, &mut buses).await?;
        let jobs = Jobs::start(settings.clone(), jobs_bus, jobs_pool).await?;
        let mut research = None;
        if settings.research {
            let bus = join_bus(&settings, &research_url, nats_users::RESEARCH, &mut buses).await?;
            research = Some(Research::start(settings.clone(), bus, research_pool).await?);
        }
        let repos_bus = join_bus(&settings, &repos_url, nats_users::REPOS, &mut buses).await?;
        let repos = Repos::start(settings.clone(), repos_bus, repos_pool).await?;
        let gateway_bus = join_bus(&settings, &gateway_url, nats_users::GATEWAY, &mut buses).await?;
        let executor = Executor::start(settings.clone(), &site_url).await?;
        // Before the gateway answers anyone, so that the first call finds a worker.
        executor.registered().await?;
        let mut bridge = None;
        if settings.file.bridge.is_some() {
            let bus = join_bus(&settings, &bridge_url, nats_users::BRIDGE, &mut buses).await?;
            bridge = Some(Bridge::start(settings.clone(), bus, bridge_pool).await?);
        }
        let url = listening.local_url.join("mcp")?;
        let (gateway, door) = listening.serve(gateway_bus, gateway_pool).await?;
        let services = Services {
            gateway: Some(gateway.clone()),
            jobs: Some(jobs.clone()),
            research: research.clone(),
            repos: Some(repos.clone()),
            bridge: bridge.clone(),
            executor: Some(executor.clone()),
        };
        let tunnel = private::tunnel::start(&settings, &programs).await?;
        // Before anything says "ready", since a script may then run a command that looks for this server.
        ownership.announce(&settings, url.to_string());
        services.clone().serve_health(health)?;
        pulse::serve(&settings.data_dir, services, url.into())?;
        door.open();
        Ok(Self {
            gateway,
            executor,
            jobs,
            research,
            repos,
            bridge,
            buses,
            private: [tunnel, postgres, nats].into_iter().flatten().collect(),
            _ownership: ownership,
        })
    }

    /// Intake first and storage last, so that every call in hand gets its answer.
    pub async fn stop(self) {
        self.gateway.take_leave().await;
        if let Some(bridge) = self.bridge {
            bridge.stop().await;
        }
        self.jobs.end_waits();
        let research = async {
            if let Some(research) = self.research {
                research.stop().await;
            }
        };
        tokio::join!(self.gateway.stop(), self.executor.stop(), self.repos.stop(), research);
        self.jobs.stop().await;
        self.buses.iter().for_each(Bus::take_leave);
        for process in self.private {
            process.stop().await;
        }
    }
}

async fn join_bus(settings: &Settings, url: &Secret, service: &'static str, buses: &mut Vec<Bus>) -> Result<Bus> {
    Bus::connect(settings, url, Role::Service(service)).await.inspect(|bus| buses.push(bus.clone()))
}
