//! A workspace for as long as this executor holds it under one epoch, and the link to its runner.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, RwLock};
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint};
use toolyard_catalog::{Code, Failure, Scope, access, excerpt};
use toolyard_proto::v1::runner_client::RunnerClient;
use toolyard_proto::v1::{self, AttachRequest, Fenced, Hold, Principal, RunnerInfo};
use toolyard_proto::{InvalidId, JobId, MAX_MESSAGE_BYTES, OwnerId, WorkspaceId};

use crate::Worker;
use crate::backend::Runtime;
use crate::follow::{self, Tracking};
use crate::probe::Sightings;

/// However short the settings make it, a busy runner gets this long to answer.
const LEAST_HANG_LIMIT: Duration = Duration::from_secs(5);

pub struct Workspace {
    pub id: WorkspaceId,
    pub hold: Hold,
    /// As they were when the epoch began.
    pub facts: v1::Workspace,
    /// Its owner, name and guests change within an epoch.
    latest: RwLock<(OwnerId, v1::Workspace)>,
    /// Cancelled once another epoch has the workspace.
    pub lost: CancellationToken,
    /// The jobs, and the foreground commands that may become jobs, that a task is seeing to.
    pub tracked: Mutex<HashMap<JobId, Arc<Tracking>>>,
    pub seen: Sightings,
    /// It has had a call since the last sync.
    pub used: AtomicBool,
    runtime: Option<Runtime>,
    link: tokio::sync::Mutex<Option<Arc<Link>>>,
    hang_limit: Duration,
}

pub struct Link {
    client: RunnerClient<Channel>,
    pub info: RunnerInfo,
    closed: CancellationToken,
}

impl Link {
    pub fn client(&self) -> RunnerClient<Channel> {
        self.client.clone()
    }
}

/// What a failed request to the runner means for its caller.
pub enum Setback {
    /// The runner did nothing, and a new link may work.
    Reconnect,
    /// The runner has had this call before.
    Repeat,
    Failed(Failure),
}

impl Workspace {
    pub fn new(worker: &Worker, facts: v1::Workspace) -> Result<Self, InvalidId> {
        let hold = facts.hold.clone().unwrap_or_default();
        Ok(Self {
            id: hold.workspace_id.parse()?,
            latest: RwLock::new((facts.owner.parse()?, facts.clone())),
            hold,
            runtime: worker.backends.runtime(&facts),
            facts,
            lost: CancellationToken::new(),
            tracked: Mutex::default(),
            seen: Sightings::default(),
            used: AtomicBool::new(false),
            link: tokio::sync::Mutex::default(),
            hang_limit: worker.settings.executor_stale.max(LEAST_HANG_LIMIT),
        })
    }

    pub fn update(&self, newer: &Self) {
        self.latest.write().clone_from(&newer.latest.read());
    }

    pub fn owner(&self) -> OwnerId {
        self.latest.read().0
    }

    pub fn name(&self) -> String {
        self.latest.read().1.name.clone()
    }

    /// False if it has changed hands since the gateway looked it up.
    pub fn is_meant_by(&self, call: &v1::ToolCall) -> bool {
        let (_, latest) = &*self.latest.read();
        latest.owner == call.workspace_owner && latest.name == call.workspace_name
    }

    pub fn admit(&self, caller: &Principal, scope: Scope) -> Result<(), Failure> {
        access::may_use(caller, &self.latest.read().1, scope)?;
        let is_isolated = self.runtime.as_ref().is_some_and(|runtime| runtime.backend.isolates());
        if is_isolated { Ok(()) } else { access::may_use_host(caller, scope) }
    }

    /// Never another profile's: that might isolate less.
    pub fn runtime(&self) -> Result<&Runtime, Failure> {
        let missing =
            || self.unavailable(&format!("its profile {:?} is not in this worker's toolyard.toml", self.facts.profile));
        self.runtime.as_ref().ok_or_else(missing)
    }

    pub fn fenced(&self) -> Fenced {
        Fenced { epoch: self.hold.epoch }
    }

    /// Starts the runner, or adopts the one that is there.
    pub async fn link(&self) -> Result<Arc<Link>, Failure> {
        let mut current = self.link.lock().await;
        if let Some(link) = current.as_ref().filter(|link| !link.closed.is_cancelled()) {
            return Ok(link.clone());
        }
        if self.lost.is_cancelled() {
            return Err(not_held());
        }
        let runtime = self.runtime()?;
        let attached = Box::pin(self.unless_hung(self.attach(runtime))).await;
        let link = attached
            .unwrap_or_else(|| Err(self.unavailable("its runner did not answer and was stopped; try again")))?;
        Ok(current.insert(Arc::new(link)).clone())
    }

    async fn attach(&self, runtime: &Runtime) -> Result<Link, Failure> {
        let stream =
            runtime.backend.connect(&self.facts).await.map_err(|error| self.unavailable(&format!("{error:#}")))?;
        // The connection owns the stream, so the guard in here is dropped exactly when the connection ends.
        let closed = CancellationToken::new();
        let guard = closed.clone().drop_guard();
        let mut stream = Some(TokioIo::new(InspectReader::new(stream, move |_| _ = &guard)));
        let once =
            tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the link to the runner is closed")));
        let channel = Endpoint::from_static("http://runner").connect_with_connector(once).await;
        let channel = channel.map_err(|error| self.unavailable(&format!("its runner cannot be reached ({error})")))?;
        let mut client = RunnerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let config = runtime.backend.runner_config(&self.facts, &runtime.profile);
        match client.attach(AttachRequest { epoch: self.hold.epoch, config: Some(config) }).await {
            Ok(info) => Ok(Link { client, info: info.into_inner(), closed }),
            Err(status) if status.code() == tonic::Code::FailedPrecondition => Err(self.give_up()),
            Err(status) => {
                Err(self.unavailable(&format!("its runner refused to attach ({})", excerpt(status.message(), 300))))
            }
        }
    }

    pub fn setback(&self, link: &Link, status: &tonic::Status) -> Setback {
        Setback::Failed(match status.code() {
            tonic::Code::Unauthenticated => {
                link.closed.cancel();
                return Setback::Reconnect;
            }
            tonic::Code::AlreadyExists => return Setback::Repeat,
            tonic::Code::FailedPrecondition => self.give_up(),
            tonic::Code::OutOfRange => Failure::expired_call(),
            tonic::Code::Unimplemented => {
                Failure::new(Code::Unsupported, "The workspace's runner is too old for this.")
            }
            _ => {
                let message = "The workspace's runner was lost during the call, so its outcome is unknown. \
                               Check what it did before you repeat it.";
                Failure::new(Code::OutcomeUnknown, message)
            }
        })
    }

    pub fn give_up(&self) -> Failure {
        self.lost.cancel();
        not_held()
    }

    pub fn unavailable(&self, cause: &str) -> Failure {
        Failure::new(Code::WorkspaceUnavailable, format!("The workspace {:?} is unavailable: {cause}.", self.name()))
    }

    /// Stops the runner if `request` gets no answer. Time is counted in short sleeps, so that a pause of this
    /// process, which would outlast any one deadline, is not held against the runner.
    async fn unless_hung<T>(&self, request: impl Future<Output = T>) -> Option<T> {
        let hung = async {
            for _ in 0..20 {
                tokio::time::sleep(self.hang_limit / 20).await;
            }
        };
        tokio::select! {
            biased;
            answer = request => return Some(answer),
            () = hung => {}
        }
        tracing::warn!(workspace = %self.id, "the runner does not answer; stopping it");
        self.runtime.as_ref()?.backend.stop(&self.facts).await;
        None
    }

    async fn open_link(&self) -> Option<Arc<Link>> {
        self.link.lock().await.clone().filter(|link| !link.closed.is_cancelled())
    }

    pub async fn kill_runner(&self) -> Result<(), Failure> {
        let mut current = self.link.lock().await;
        self.runtime()?.backend.stop(&self.facts).await;
        *current = None;
        Ok(())
    }

    pub async fn release(&self) {
        if let Some(link) = self.open_link().await {
            let _ = link.client().release(self.fenced()).await;
        }
    }

    pub async fn retire_if_idle(&self) {
        let mut current = self.link.lock().await;
        // No call has the link, and none can get it while the lock is held.
        if let Some(link) = current.as_ref().filter(|link| Arc::strong_count(link) == 1)
            && let Some(Ok(reply)) = self.unless_hung(link.client().retire(self.fenced())).await
            && reply.get_ref().retired
        {
            *current = None;
        }
    }
}

pub fn not_held() -> Failure {
    Failure::new(Code::NotHeld, "The workspace is moving to another executor, and nothing was done. Try again.")
}

/// Looks in on the runner until the workspace is lost: finds the jobs that nobody follows, replaces a runner that
/// died, hangs or is outdated, and tells the runner that it still has an executor.
pub async fn watch(worker: Arc<Worker>, workspace: Arc<Workspace>) {
    let Ok(runtime) = workspace.runtime() else { return };
    loop {
        let mut closed = CancellationToken::new();
        if runtime.backend.needs_attention(&workspace.facts).await
            && let Ok(link) = workspace.link().await
            && let Some(answer) = workspace.unless_hung(link.client().survey(workspace.fenced())).await
        {
            match answer {
                Ok(held) => held.into_inner().jobs.into_iter().for_each(|job| follow::held(&worker, &workspace, job)),
                Err(status) => drop(workspace.setback(&link, &status)),
            }
            let is_outdated = link.info.build != runtime.backend.build();
            closed = link.closed.clone();
            drop(link);
            if is_outdated {
                workspace.retire_if_idle().await;
            }
        }
        if tokio::time::timeout(worker.settings.heartbeat, closed.cancelled()).await.is_ok() {
            // A runner that keeps dying must not be restarted in a tight loop.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
