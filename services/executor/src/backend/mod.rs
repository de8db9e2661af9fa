//! Back ends. One only creates, finds, stops and destroys a workspace and opens a byte stream to its runner; no tool knows
//! which it is. To add one, implement [`Backend`] in a module of its own and name it in [`Backends::new`].

mod container;
mod host;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use toolyard_catalog::JsonObject;
use toolyard_common::settings::{self, Profile, Settings};
use toolyard_proto::v1::{Confinement, RunnerConfig, Workspace, WorkspaceReport};
use toolyard_proto::{ExecutorId, JobId, WorkspaceId};

use self::container::Containers;
pub use self::host::Host;
use crate::site::Site;

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

/// One of the places in which a workspace has a runner.
#[derive(Clone, Copy)]
pub struct Berth<'a> {
    pub workspace: &'a Workspace,
    pub profile: &'a Profile,
    pub purpose: &'a Purpose,
}

#[derive(Clone, PartialEq)]
pub enum Purpose {
    Main,
    /// For one command, with the workspace's files read-only.
    ReadOnly(JobId),
    /// Becomes the main one if it starts. With `even_empty`, storage that has gone is made anew.
    Replacement {
        even_empty: bool,
    },
}

/// A sandbox that belongs to no workspace.
pub struct Vacant {
    pub stream: Box<dyn ByteStream>,
    pub config: RunnerConfig,
    /// Dropping this destroys the sandbox.
    pub guard: Box<dyn Send + Sync>,
}

#[tonic::async_trait]
pub trait Backend: Send + Sync {
    /// As Devbox's `mode` has it.
    fn name(&self) -> &'static str;

    /// Present if a workspace is kept apart from the host and from other workspaces.
    fn isolation(&self) -> Option<&dyn Isolation>;

    /// The build that new runners have. An idle runner of another is replaced.
    fn build(&self) -> String;

    fn runner_config(&self, workspace: &Workspace, profile: &Profile) -> RunnerConfig;

    /// Whether a runner is running, was lost, or left jobs behind.
    async fn needs_attention(&self, workspace: &Workspace) -> bool;

    /// Whatever must come before [`Backend::connect`] and may take minutes. Harmless to drop and to repeat.
    async fn prepare(&self, berth: Berth<'_>) -> Result<()>;

    async fn connect(&self, berth: Berth<'_>) -> Result<Box<dyn ByteStream>>;

    /// Ends the runner by force. The next one ends what it left running.
    async fn stop(&self, berth: Berth<'_>);

    /// Stops the workspace and deletes all that it has. Harmless to repeat.
    async fn destroy(&self, workspace: &Workspace) -> Result<()>;

    /// A new sandbox that lives no longer than the executor.
    async fn throwaway(&self, profile: &Profile, holder: ExecutorId) -> Result<Vacant>;
}

/// What only a back end of sandboxes does.
#[tonic::async_trait]
pub trait Isolation: Send + Sync {
    /// Why no sandbox can be started now, if that is so.
    async fn check(&self) -> Result<()>;

    /// Whether the profile's image is there, so that using it downloads nothing.
    async fn has_image(&self, profile: &Profile) -> bool;

    async fn fetch_image(&self, profile: &Profile) -> Result<()>;

    /// False for a workspace that has never been started, and so has no files.
    fn has_storage(&self, workspace: &Workspace) -> bool;

    async fn has_lost_storage(&self, workspace: &Workspace) -> bool;

    /// What was seen of a workspace as it went to sleep. It is forgotten when the workspace wakes.
    fn keep_report(&self, workspace: &Workspace, report: &WorkspaceReport);

    fn kept_report(&self, workspace: &Workspace) -> Option<WorkspaceReport>;

    /// Waits for a runner that is exiting, and marks the workspace as needing no attention.
    async fn rest(&self, workspace: &Workspace);

    /// What a [`Purpose::ReadOnly`] berth enforces.
    fn read_only_confinement(&self) -> Confinement;

    fn read_only_berths(&self, workspace: &Workspace) -> Vec<JobId>;

    /// Removes a read-only berth, in the background.
    fn discard(&self, workspace: &Workspace, job: &JobId);

    /// Makes the replacement the main berth, or else removes it.
    async fn settle_replacement(&self, workspace: &Workspace, keep: bool) -> Result<()>;

    /// Devbox's fields for the state of a container.
    async fn describe(&self, workspace: &Workspace) -> Result<JsonObject>;

    /// What this site has, to be checked for orphans.
    async fn inventory(&self) -> Result<Inventory>;

    async fn remove_orphans(&self, orphans: &Orphans) -> Result<()>;

    /// Waits for the removals that are under way.
    async fn close(&self);
}

#[derive(Default)]
pub struct Inventory {
    pub workspaces: Vec<WorkspaceId>,
    /// Those that hold throwaway sandboxes.
    pub executors: Vec<ExecutorId>,
}

pub struct Orphans {
    /// All that they have is removed.
    pub deleted: Vec<WorkspaceId>,
    /// As after an older backup was restored. Their files are kept.
    pub unknown: Vec<WorkspaceId>,
    pub lost_executors: Vec<ExecutorId>,
}

/// A profile with its back end.
#[derive(Clone)]
pub struct Runtime {
    pub backend: Arc<dyn Backend>,
    pub profile: Profile,
}

pub struct Backends {
    pub host: Arc<Host>,
    /// Those that new workspaces can have, the default first.
    pub profile_names: Vec<String>,
    /// Where code runs.
    pub code: Option<Runtime>,
    containers: Option<Arc<Containers>>,
    runtimes: HashMap<String, Runtime>,
    /// `DEVBOX_RUNTIME_MODE` moves the operator's default workspace off the host, as it does in Devbox.
    operators_default: Option<Runtime>,
}

impl Backends {
    /// Changes nothing.
    pub fn check(settings: &Arc<Settings>) -> Result<()> {
        for (name, profile) in settings.profiles() {
            profile
                .setup
                .as_deref()
                .map(crate::workspace::read_script)
                .transpose()
                .with_context(|| format!("profiles.{name}.setup"))?;
        }
        if uses_containers(settings) {
            Containers::check(settings)?;
        }
        Host::new(settings.clone()).map(drop)
    }

    pub fn new(settings: &Arc<Settings>, site: &Site) -> Result<Self> {
        let host = Arc::new(Host::new(settings.clone())?);
        let containers =
            uses_containers(settings).then(|| Containers::new(settings.clone(), site)).transpose()?.map(Arc::new);
        let runtime = |profile: Profile| {
            let backend: Arc<dyn Backend> = match profile.backend {
                settings::Backend::Host => host.clone(),
                settings::Backend::Container => containers.clone()?,
            };
            Some(Runtime { backend, profile })
        };
        let (profiles, on_host) = (settings.profiles(), settings::Backend::Host.name());
        let is_host_implied = settings.runtime_mode != settings::Backend::Host
            && !settings.declares_profile(on_host)
            && profiles[0].0 != on_host;
        let mut profile_names: Vec<_> = profiles.iter().map(|(name, _)| name.clone()).collect();
        profile_names.retain(|name| name != on_host || !is_host_implied);
        let runtimes: HashMap<_, _> =
            profiles.into_iter().filter_map(|(name, profile)| Some((name, runtime(profile)?))).collect();
        let operators_default = runtimes.get(settings.runtime_mode.name()).filter(|_| is_host_implied).cloned();
        Ok(Self {
            code: settings.code_sandbox().and_then(runtime),
            host,
            profile_names,
            containers,
            runtimes,
            operators_default,
        })
    }

    pub fn isolations(&self) -> impl Iterator<Item = &dyn Isolation> {
        self.containers.iter().filter_map(|backend| backend.isolation())
    }

    pub fn isolated_profiles(&self) -> Vec<String> {
        self.runtimes
            .iter()
            .filter(|(_, runtime)| runtime.backend.isolation().is_some())
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn default_runtime(&self) -> Option<&Runtime> {
        self.runtimes.get(self.profile_names.first()?)
    }

    pub fn runtime(&self, workspace: &Workspace) -> Option<Runtime> {
        let was_on_host = workspace.is_operators_default() && workspace.profile == settings::Backend::Host.name();
        self.operators_default
            .as_ref()
            .filter(|_| was_on_host)
            .or_else(|| self.runtimes.get(&workspace.profile))
            .cloned()
    }
}

fn uses_containers(settings: &Settings) -> bool {
    let mut profiles = settings.profiles().into_iter().map(|(_, profile)| profile).chain(settings.code_sandbox());
    profiles.any(|profile| profile.backend == settings::Backend::Container)
}

/// What does not depend on the back end.
fn common_config(settings: &Settings, profile: &Profile) -> RunnerConfig {
    RunnerConfig {
        extra_env: profile.env.clone().into_iter().collect(),
        max_output_chars: settings.output_ceiling(),
        max_text_chars: settings.max_text_output_chars,
        log_cap_bytes: settings.log_cap_bytes(),
        ..RunnerConfig::default()
    }
}

fn id_of(workspace: &Workspace) -> &str {
    workspace.hold.as_ref().map_or("", |hold| &hold.workspace_id)
}
