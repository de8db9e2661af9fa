//! Docker's API, which Podman offers too. Each step here is harmless to repeat.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bollard::errors::Error;
use bollard::models::*;
use bollard::query_parameters::*;
use bollard::{API_DEFAULT_VERSION, Docker};
use futures::StreamExt;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use toolyard_catalog::excerpt;
use toolyard_common::lifecycle::Backoff;
use toolyard_common::settings::{Profile, Settings};

use crate::sys;

const REQUEST_LIMIT_SECONDS: u64 = 120;
const FIRST_ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub type Labels = HashMap<String, String>;

pub struct Engine {
    pub docker: Docker,
    /// The data directory as the engine sees it, which differs when this process is in a container itself.
    pub data_dir: PathBuf,
    info: SystemInfo,
    is_podman: bool,
    /// The containers whose start the engine has not answered yet.
    starting: Mutex<Vec<Weak<str>>>,
}

impl Engine {
    /// `None` if the setting leaves it to be found.
    pub fn named_socket(settings: &Settings) -> Result<Option<PathBuf>> {
        let Some(address) = &settings.engine else { return Ok(None) };
        let path = Path::new(address.strip_prefix("unix://").unwrap_or(address));
        ensure!(
            path.is_absolute(),
            "DOCKER_HOST must be unix:///path; for an engine on another machine, run an executor there"
        );
        Ok(Some(path.to_owned()))
    }

    pub async fn connect(settings: &Settings) -> Result<Self> {
        let socket = Self::named_socket(settings)?.or_else(sys::engine_socket);
        let socket =
            socket.context("no container engine is running; start Docker or Podman's socket, or set DOCKER_HOST")?;
        let greet = async {
            let docker =
                Docker::connect_with_unix(&socket.to_string_lossy(), REQUEST_LIMIT_SECONDS, API_DEFAULT_VERSION)?;
            let docker = docker.negotiate_version().await?;
            Ok((docker.info().await?, docker.version().await?, docker))
        };
        let greeted = tokio::time::timeout(FIRST_ANSWER_WITHIN, greet).await.unwrap_or(Err(Error::RequestTimeoutError));
        let (info, version, docker) = greeted
            .map_err(plain)
            .with_context(|| format!("the container engine at {} cannot be used", socket.display()))?;
        let data_dir = as_the_engine_sees(&docker, &settings.data_dir).await?;
        let is_podman = version.components.iter().flatten().any(|part| part.name.starts_with("Podman"));
        Ok(Self { docker, data_dir, info, is_podman, starting: Mutex::default() })
    }

    /// An engine drops a limit that the kernel does not offer it, with no more than a warning.
    pub fn check_limits(&self, profile: &Profile) -> Result<()> {
        require_limits(profile, self.info.memory_limit != Some(false), self.info.pids_limit != Some(false))
    }

    /// Rootless Podman says that it can limit what the machine can, and then makes the container without.
    pub async fn check_limits_of(&self, name: &str, profile: &Profile) -> Result<()> {
        if !self.is_podman {
            return Ok(());
        }
        let Some(made) = self.inspect(name).await?.and_then(|container| container.host_config) else { return Ok(()) };
        require_limits(profile, made.memory > Some(0), made.pids_limit > Some(0))
    }

    pub async fn inspect(&self, name: &str) -> Result<Option<ContainerInspectResponse>> {
        found(mended(self.docker.inspect_container(name, None).await, |container| {
            mend_state(&mut container["State"]["Status"])
        }))
    }

    pub async fn is_running(&self, name: &str) -> Result<bool> {
        Ok(self.inspect(name).await?.is_some_and(|container| is_running(&container)))
    }

    pub async fn create(&self, name: &str, body: ContainerCreateBody) -> Result<()> {
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..CreateContainerOptions::default() };
        match self.docker.create_container(Some(options), body).await {
            Err(error) if self.inspect(name).await?.is_none() => {
                Err(plain(error).context("the container cannot be made"))
            }
            _ => Ok(()),
        }
    }

    /// In a task of its own: the engine goes on with a start whose caller has gone, and `kill` must outlast it.
    pub async fn start(&self, name: &str) -> Result<()> {
        let (docker, name) = (self.docker.clone(), Arc::<str>::from(name));
        {
            let mut starting = self.starting.lock();
            starting.retain(|name| name.strong_count() > 0);
            starting.push(Arc::downgrade(&name));
        }
        let started = tokio::spawn(async move { docker.start_container(&name, None).await }).await?;
        started.map_err(plain).context("the container cannot be started")
    }

    fn is_starting(&self, name: &str) -> bool {
        self.starting.lock().iter().filter_map(Weak::upgrade).any(|starting| *starting == *name)
    }

    /// Gives it `grace` to exit by itself first.
    pub async fn kill(&self, name: &str, grace: Duration) -> Result<()> {
        let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_millis(50)));
        while self.is_starting(name) || self.is_running(name).await? {
            ensure!(began.elapsed() < grace + Duration::from_secs(30), "the container does not stop");
            if began.elapsed() >= grace {
                let _ = self.docker.kill_container(name, None).await;
            }
            backoff.pause().await;
        }
        Ok(())
    }

    /// With the volumes that its image declares, but no named one.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let _ = self.docker.kill_container(name, None).await;
        let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_millis(200)));
        loop {
            let options = RemoveContainerOptions { v: true, force: true, link: false };
            match found(self.docker.remove_container(name, Some(options)).await) {
                // The engine, or another executor, may be removing it already.
                Err(_) if began.elapsed() < Duration::from_secs(10) && self.docker.ping().await.is_ok() => {
                    backoff.pause().await
                }
                removed => return removed.map(drop),
            }
        }
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.docker.rename_container(from, RenameContainerOptions { name: to.to_owned() }).await.map_err(plain)
    }

    pub async fn last_words(&self, name: &str) -> String {
        let options = LogsOptions { stdout: true, stderr: true, tail: "3".to_owned(), ..LogsOptions::default() };
        let lines = self
            .docker
            .logs(name, Some(options))
            .take(3)
            .map(|line| line.map(|line| line.to_string()).unwrap_or_default());
        excerpt(lines.collect::<String>().await.trim(), 500)
    }

    pub async fn has_volume(&self, name: &str) -> Result<bool> {
        Ok(found(self.docker.inspect_volume(name).await)?.is_some())
    }

    pub async fn create_volume(&self, name: &str, labels: Labels) -> Result<()> {
        // Podman 5 gives an empty volume with no stated owner to root at every mount, even a read-only one.
        let driver_opts = self.is_podman.then(|| [("o".to_owned(), "uid=0,gid=0".to_owned())].into());
        let request = VolumeCreateRequest {
            name: Some(name.to_owned()),
            labels: Some(labels),
            driver_opts,
            ..Default::default()
        };
        match self.docker.create_volume(request).await {
            Err(error) if !self.has_volume(name).await? => Err(plain(error).context("a volume cannot be made")),
            _ => Ok(()),
        }
    }

    pub async fn remove_volume(&self, name: &str) -> Result<()> {
        found(self.docker.remove_volume(name, None::<RemoveVolumeOptions>).await).map(drop)
    }

    /// The ids and labels of the containers that have all of `labels`.
    pub async fn containers(&self, labels: &Labels) -> Result<Vec<(String, Labels)>> {
        let wanted = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let options = ListContainersOptions {
            all: true,
            filters: Some([("label".to_owned(), wanted)].into()),
            ..Default::default()
        };
        let mend =
            |all: &mut Value| all.as_array_mut().into_iter().flatten().for_each(|one| mend_state(&mut one["State"]));
        let listed = mended(self.docker.list_containers(Some(options)).await, mend).map_err(plain)?;
        let listed = listed.into_iter().filter_map(|container| container.id.zip(container.labels));
        // These get removed, so the engine's idea of the filter is not relied on.
        Ok(listed.filter(|(_, has)| labels.iter().all(|(name, value)| has.get(name) == Some(value))).collect())
    }
}

fn require_limits(profile: &Profile, limits_memory: bool, limits_processes: bool) -> Result<()> {
    for (name, is_wanted, holds) in [
        ("memory", profile.memory().is_some(), limits_memory),
        ("processes", profile.processes().is_some(), limits_processes),
    ] {
        ensure!(
            holds || !is_wanted,
            "the engine cannot limit {name}; delegate that cgroup controller to it, or set {name} = 0 in the profile"
        );
    }
    Ok(())
}

pub fn is_running(container: &ContainerInspectResponse) -> bool {
    container.state.as_ref().is_some_and(|state| state.running == Some(true))
}

/// Reads an answer again that did not fit Docker's schema, once `mend` has been at it.
fn mended<T: DeserializeOwned>(answer: Result<T, Error>, mend: impl FnOnce(&mut Value)) -> Result<T, Error> {
    let Err(Error::JsonDataError { contents, .. }) = &answer else { return answer };
    let mut json = serde_json::from_str(contents)?;
    mend(&mut json);
    serde_json::from_value(json).or(answer)
}

/// Podman has states of its own.
fn mend_state(state: &mut Value) {
    match state.as_str() {
        Some("stopped") => *state = "exited".into(),
        Some("configured" | "initialized" | "unknown") => *state = "created".into(),
        _ => {}
    }
}

pub fn found<T>(answer: Result<T, Error>) -> Result<Option<T>> {
    match answer {
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        answer => answer.map(Some).map_err(plain),
    }
}

/// The engine's own words, or else the innermost cause.
pub fn plain(error: Error) -> anyhow::Error {
    match error {
        Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
            anyhow!(excerpt(message.trim(), 500))
        }
        Error::JsonDataError { message, .. } => anyhow!("the engine's answer is not understood ({message})"),
        error => anyhow!("the engine does not answer ({})", anyhow!(error).root_cause()),
    }
}

async fn as_the_engine_sees(docker: &Docker, folder: &Path) -> Result<PathBuf> {
    let Some(id) = sys::own_container() else { return Ok(folder.to_owned()) };
    // An engine that does not know this container runs inside it.
    let Some(own) = found(docker.inspect_container(&id, None).await)? else { return Ok(folder.to_owned()) };
    let mounts = own.mounts.unwrap_or_default().into_iter().filter_map(|mount| mount.destination.zip(mount.source));
    let outside = mounts.filter_map(|(inside, outside)| {
        Some((inside.len(), Path::new(&outside).join(folder.strip_prefix(inside).ok()?)))
    });
    outside
        .max()
        .map(|(_, path)| path)
        .with_context(|| format!("{} must be a volume, for containers to share it", folder.display()))
}
