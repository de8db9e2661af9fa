//! `toolyard serve`: every service in one process, on the same bus and store as when they run apart.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokio_util::sync::CancellationToken;
use toolyard_common::bus::{Bus, Role};
use toolyard_common::data_dir;
use toolyard_common::settings::Settings;
use toolyard_executor::Executor;
use toolyard_gateway::{Gateway, Listening};
use toolyard_jobs::Jobs;

use crate::private::{self, Supervised};
use crate::{connect, database};

pub async fn run(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let already_running = || {
        let at = Ownership::url(&settings).map(|url| format!(", at {url}")).unwrap_or_default();
        anyhow!(
            "Toolyard is already running on {}{at}; use that one, or set TOOLYARD_DATA_DIR to another",
            settings.data_dir.display()
        )
    };
    // What can be found wrong is found before the data directory is made. If there is one, its owner is a better
    // explanation than a port in use.
    let take = || Ownership::take(&settings)?.ok_or_else(already_running);
    let early = settings.data_dir.exists().then(take).transpose()?;
    private::Programs::find(&settings)?;
    Executor::check(&settings)?;
    let listening = Listening::open(settings.clone()).await?;
    let ownership = early.map_or_else(take, Ok)?;
    let banner = connect::banner(&settings, &listening);
    let Some(server) = stop.run_until_cancelled(Server::start(settings, ownership, listening)).await.transpose()?
    else {
        return Ok(());
    };
    crate::print(&banner)?;
    stop.cancelled().await;
    tracing::info!("stopping; running jobs go on, and are picked up at the next start");
    server.stop().await;
    Ok(())
}

/// Being the one server of a data directory. The lock goes with the process, however that ends.
pub struct Ownership {
    url_file: PathBuf,
    _lock: File,
}

impl Ownership {
    pub fn take(settings: &Settings) -> Result<Option<Self>> {
        data_dir::create(&settings.data_dir)?;
        let path = settings.data_dir.join("serve.lock");
        let lock = File::options().create(true).append(true).open(&path);
        let lock = lock.with_context(|| {
            format!("cannot write {}; set TOOLYARD_DATA_DIR to a folder you can write", path.display())
        })?;
        match lock.try_lock() {
            Ok(()) => {
                let url_file = Self::url_file(settings);
                let _ = std::fs::remove_file(&url_file);
                Ok(Some(Self { url_file, _lock: lock }))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// Where the owner listens, once it is ready.
    pub fn url(settings: &Settings) -> Option<url::Url> {
        std::fs::read_to_string(Self::url_file(settings)).ok()?.trim().parse().ok()
    }

    fn url_file(settings: &Settings) -> PathBuf {
        settings.data_dir.join("serve.url")
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.url_file);
    }
}

pub struct Server {
    gateway: Gateway,
    executor: Executor,
    jobs: Jobs,
    private: Vec<Supervised>,
    _ownership: Ownership,
}

impl Server {
    pub async fn start(settings: Arc<Settings>, ownership: Ownership, listening: Listening) -> Result<Self> {
        let programs = private::Programs::find(&settings)?;
        let postgres = async {
            let (options, process) = match &settings.database_url {
                Some(url) => (database::options(url)?, None),
                None => private::postgres::start(&settings, &programs)
                    .await
                    .map(|(options, process)| (options, Some(process)))?,
            };
            anyhow::Ok((database::open(options).await?, process))
        };
        let nats = async {
            match &settings.nats_url {
                Some(url) => Ok((url.clone(), None)),
                None => private::nats::start(&settings, &programs).await.map(|(url, process)| (url, Some(process))),
            }
        };
        let ((pool, postgres), (nats_url, nats)) = tokio::try_join!(postgres, nats)?;

        let jobs = Jobs::start(settings.clone(), Bus::connect(&nats_url, Role::Service("jobs")).await?, pool).await?;
        let gateway_bus = Bus::connect(&nats_url, Role::Service("gateway")).await?;
        let executor = Executor::start(settings.clone(), &nats_url).await?;
        // Before the gateway answers anyone, so that the first call finds a worker.
        executor.registered().await?;
        let url = listening.local_url.join("mcp")?;
        let gateway = listening.serve(gateway_bus).await?;
        data_dir::write(&ownership.url_file, url.as_str())?;
        Ok(Self {
            gateway,
            executor,
            jobs,
            private: [postgres, nats].into_iter().flatten().collect(),
            _ownership: ownership,
        })
    }

    /// Intake first and storage last, so that every call in hand gets its answer.
    pub async fn stop(self) {
        self.jobs.end_waits();
        tokio::join!(self.gateway.stop(), self.executor.stop());
        self.jobs.stop().await;
        for process in self.private {
            process.stop().await;
        }
    }
}
