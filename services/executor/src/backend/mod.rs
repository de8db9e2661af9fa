//! Back ends. One only creates, finds, stops and destroys a workspace and opens a byte stream to its runner; no tool knows
//! which it is. To add one, implement [`Backend`] in a module of its own and name it in [`Backends::new`].

mod host;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncWrite};
use toolyard_common::settings::{self, Profile, Settings};
use toolyard_proto::v1::{RunnerConfig, Workspace};

pub use self::host::Host;

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

#[tonic::async_trait]
pub trait Backend: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether a workspace is kept apart from the host and from other workspaces.
    fn isolates(&self) -> bool;

    /// The build that new runners have. An idle runner of another is replaced.
    fn build(&self) -> &str;

    fn runner_config(&self, workspace: &Workspace, profile: &Profile) -> RunnerConfig;

    /// Whether a runner is running, was lost, or left jobs behind.
    async fn needs_attention(&self, workspace: &Workspace) -> bool;

    /// Creates and starts whatever is missing.
    async fn connect(&self, workspace: &Workspace) -> Result<Box<dyn ByteStream>>;

    /// Ends the runner by force. The next one ends what it left running.
    async fn stop(&self, workspace: &Workspace);

    /// Stops the workspace and deletes all that it has. Harmless to repeat.
    async fn destroy(&self, workspace: &Workspace) -> Result<()>;
}

/// A profile with its back end.
#[derive(Clone)]
pub struct Runtime {
    pub backend: Arc<dyn Backend>,
    pub profile: Profile,
}

pub struct Backends {
    pub host: Arc<Host>,
    /// The default first.
    pub profile_names: Vec<String>,
    runtimes: HashMap<String, Runtime>,
}

impl Backends {
    pub fn new(settings: &Arc<Settings>) -> Result<Self> {
        let host = Arc::new(Host::new(settings.clone())?);
        let profiles = settings.profiles();
        let runtime = |profile: Profile| match profile.backend {
            settings::Backend::Host => Runtime { backend: host.clone(), profile },
        };
        let profile_names = profiles.iter().map(|(name, _)| name.clone()).collect();
        let runtimes = profiles.into_iter().map(|(name, profile)| (name, runtime(profile))).collect();
        Ok(Self { host, profile_names, runtimes })
    }

    pub fn isolated_profiles(&self) -> Vec<String> {
        self.runtimes.iter().filter(|(_, runtime)| runtime.backend.isolates()).map(|(name, _)| name.clone()).collect()
    }

    pub fn runtime(&self, workspace: &Workspace) -> Option<Runtime> {
        self.runtimes.get(&workspace.profile).cloned()
    }
}
