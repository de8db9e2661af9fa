//! A workspace for as long as this executor holds it under one epoch.

mod linking;
mod sleep;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio_util::sync::CancellationToken;
use toolyard_catalog::{Code, Failure, Scope, access};
use toolyard_proto::v1::{self, Fenced, Hold, Principal};
use toolyard_proto::{InvalidId, JobId, OwnerId, WorkspaceId};

pub use self::linking::{Dock, read_script};
use self::sleep::Activity;
pub use self::watch::watch;
use crate::Worker;
use crate::backend::vm::EMULATION_SLOWDOWN;
use crate::backend::{Isolation, Purpose, Runtime};
use crate::egress::Passage;
use crate::follow::Tracking;
use crate::link::Link;
use crate::probe::Sightings;

/// However short the settings make it, a busy runner gets this long to answer.
const LEAST_HANG_LIMIT: Duration = Duration::from_secs(5);

const MAX_NOTICES: usize = 5;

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
    /// A sandbox has run on its storage under this epoch.
    has_run: AtomicBool,
    pub activity: Activity,
    /// A sandbox's way out.
    pub passage: Option<Arc<Passage>>,
    pub main: Arc<Dock>,
    runtime: Option<Runtime>,
    /// While this is above 0, no runner is started, and a start that is under way is given up.
    stops: tokio::sync::watch::Sender<usize>,
    /// For the next reply.
    notices: Mutex<Vec<String>>,
    /// Why the last start failed, if it did.
    last_failure: Mutex<Option<String>>,
    hang_limit: Duration,
    sleep_after: Duration,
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
        let (hold, runtime) = (facts.hold.clone().unwrap_or_default(), worker.backends.runtime(&facts));
        let sandboxed = runtime.as_ref().filter(|runtime| runtime.backend.isolation().is_some());
        let passage = sandboxed.zip(worker.egress.as_ref()).map(|(runtime, egress)| match facts.is_a_jobs {
            true => Passage::for_a_job(egress, &runtime.profile, &hold),
            false => Passage::new(egress, &runtime.profile, Some(hold.clone())),
        });
        passage.iter().for_each(|passage| passage.follow(&facts));
        let slowdown =
            if sandboxed.is_some_and(|runtime| runtime.profile.vm.emulation) { EMULATION_SLOWDOWN } else { 1 };
        Ok(Self {
            id: hold.workspace_id.parse()?,
            latest: RwLock::new((facts.owner.parse()?, facts.clone())),
            hold,
            facts,
            lost: CancellationToken::new(),
            tracked: Mutex::default(),
            seen: Sightings::default(),
            used: AtomicBool::new(false),
            has_run: AtomicBool::new(false),
            activity: Activity::default(),
            passage,
            main: Dock::new(Purpose::Main),
            stops: tokio::sync::watch::Sender::default(),
            notices: Mutex::default(),
            last_failure: Mutex::default(),
            hang_limit: worker.settings.executor_stale.max(LEAST_HANG_LIMIT) * slowdown,
            sleep_after: runtime
                .as_ref()
                .and_then(|runtime| runtime.profile.sleep_after)
                .unwrap_or(worker.settings.sleep_after),
            runtime,
        })
    }

    pub fn update(&self, newer: v1::Workspace) {
        self.passage.iter().for_each(|passage| passage.follow(&newer));
        if let Ok(owner) = newer.owner.parse() {
            *self.latest.write() = (owner, newer);
            self.main.open_link().filter(|link| self.is_of_last_owner(link)).inspect(|link| link.closed.cancel());
        }
    }

    /// Its runner may be in the last owner's VM, which must not have the new owner's credentials.
    fn is_of_last_owner(&self, link: &Link) -> bool {
        self.isolation().is_some_and(Isolation::root_reaches_neighbours) && link.owner != Some(self.owner())
    }

    pub fn owner(&self) -> OwnerId {
        self.latest.read().0
    }

    pub fn name(&self) -> String {
        self.latest.read().1.name.clone()
    }

    pub fn is_frozen(&self) -> bool {
        self.latest.read().1.is_frozen
    }

    pub fn has_unreported_storage(&self) -> bool {
        self.has_run.load(Ordering::Relaxed) && !self.latest.read().1.has_storage
    }

    /// False if it has changed hands since the gateway looked it up.
    pub fn is_meant_by(&self, call: &v1::ToolCall) -> bool {
        let (_, latest) = &*self.latest.read();
        latest.owner == call.workspace_owner && latest.name == call.workspace_name
    }

    pub fn admit(&self, caller: &Principal, scope: Scope) -> Result<(), Failure> {
        access::may_use(caller, &self.latest.read().1, scope)?;
        if self.isolation().is_some() { Ok(()) } else { access::may_use_host(caller, scope) }
    }

    pub fn isolation(&self) -> Option<&dyn Isolation> {
        self.runtime.as_ref()?.backend.isolation()
    }

    pub fn check_isolation(&self) -> Result<(), Failure> {
        let Some(cause) = self.isolation().and_then(Isolation::refusal) else { return Ok(()) };
        Err(Failure::new(Code::IsolationUnavailable, format!("Nothing was done, because {cause}.")))
    }

    pub fn add_notice(&self, notice: String) {
        let mut notices = self.notices.lock();
        if notices.len() < MAX_NOTICES {
            notices.push(notice);
        }
    }

    pub fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut self.notices.lock())
    }

    /// Never another profile's: that might isolate less.
    pub fn runtime(&self) -> Result<&Runtime, Failure> {
        let missing =
            || self.unavailable(&format!("its profile {:?} is not in this worker's toolyard.toml", self.facts.profile));
        let may_run = |runtime: &&Runtime| !self.facts.is_a_jobs || runtime.backend.isolation().is_some();
        self.runtime.as_ref().filter(may_run).ok_or_else(missing)
    }

    pub fn fenced(&self) -> Fenced {
        Fenced { epoch: self.hold.epoch }
    }

    pub fn setback(&self, link: &Link, status: &tonic::Status) -> Setback {
        Setback::Failed(match status.code() {
            tonic::Code::Unauthenticated => {
                link.closed.cancel();
                return Setback::Reconnect;
            }
            tonic::Code::AlreadyExists => return Setback::Repeat,
            tonic::Code::FailedPrecondition => self.give_up(),
            // tonic's own, for a message past its limit.
            tonic::Code::OutOfRange if status.message().contains("too large") => oversized(),
            tonic::Code::OutOfRange => Failure::expired_call(),
            tonic::Code::Unimplemented => {
                Failure::new(Code::Unsupported, "The workspace's runner is too old for this.")
            }
            _ => {
                let message = "The workspace's runner was lost or silent during the call, so its outcome is unknown. \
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
}

pub fn not_held() -> Failure {
    Failure::new(Code::NotHeld, "The workspace is moving to another executor, and nothing was done. Try again.")
}

pub fn oversized() -> Failure {
    let message = "The workspace's runner sent more than any answer can hold, which was dropped. Check what the call did \
                   before you repeat it; devbox_restart with force gives the workspace a new runner.";
    Failure::new(Code::OutcomeUnknown, message)
}
