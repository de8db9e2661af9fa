//! Making an approved call: at most once, with the stored arguments, and with the rights that its caller has now.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;
use toolyard_catalog::{Checked, Code, Definition, Failure, Ignored, JsonObject, Reply, Scopes};
use toolyard_common::calls::{TASKS_PATIENCE, persist};
use toolyard_common::lifecycle::Tasks;
use toolyard_common::orchestration::{Held, Worker};
use toolyard_proto::v1::{ApprovedResult, Ending, FindApproval, HeldCall, Outcome, Principal};
use toolyard_proto::{APPROVAL_KIND, CallId, subjects};

use crate::Service;
use crate::calls::call_entry;
use crate::dispatch::Outbound;
use crate::store::Outage;

const CALLS_AT_ONCE: usize = 64;

/// Nobody waits for the answer, so work that can become a job does so early. From then on it outlives this gateway.
const BECOMES_A_JOB_AFTER: Duration = Duration::from_secs(2);

/// This gateway's part in making approved calls.
pub struct Runs {
    /// Those that go on while calls drain, so that a call in hand keeps its lease.
    tasks: Tasks,
    started: OnceCell<()>,
}

impl Runs {
    pub fn new(tasks: Tasks) -> Self {
        Self { tasks, started: OnceCell::new() }
    }
}

struct Approved {
    id: CallId,
    call: HeldCall,
    arguments: JsonObject,
    approver: String,
}

impl Service {
    /// From now on this gateway takes approved calls from the job service.
    pub async fn make_approved_calls(self: &Arc<Self>) -> anyhow::Result<()> {
        let start = || {
            let worker = Worker {
                bus: self.bus.clone(),
                tasks: self.approved_runs.tasks.clone(),
                kind: APPROVAL_KIND,
                room: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
                heartbeat: self.settings.heartbeat,
            };
            let service = self.clone();
            worker.start(move |held| take(service.clone(), held))
        };
        self.approved_runs.started.get_or_try_init(start).await.copied()
    }

    /// The caller as they stand now, with no more scopes than they had.
    async fn present_caller(&self, call: &HeldCall) -> Result<Principal, Failure> {
        let then = call.principal.clone().unwrap_or_default();
        let refuse =
            |why: String| Failure::new(Code::NotPermitted, format!("The call was approved but not made: {why}."));
        let outage = |outage: Outage| Failure::new(Code::Unavailable, format!("The call was not made. {outage}"));
        if !call.grant.is_empty() {
            let found = self.store.credential_of_grant(call.grant.parse()?).await.map_err(outage)?;
            let found = found.ok_or_else(|| refuse("the token that asked for it has been revoked".to_owned()))?;
            let works = self.check_credential(&found);
            works.map_err(|why| refuse(format!("the token that asked for it no longer works, as {why}")))?;
        }
        let scopes = Scopes::known(&then.scopes);
        let now = self.on_behalf_of(then.id.parse()?, scopes).await.map_err(outage)?;
        let now = now.ok_or_else(|| refuse(format!("{} is no longer let in", then.name)))?;
        Ok(now.principal.clone())
    }
}

/// The outcome counts only if the call was not made, or its result could not be stored.
async fn take(service: Arc<Service>, held: Arc<Held>) -> Outcome {
    if service.tasks.stopping().is_cancelled() {
        // It is handed back, unspent, when this gateway has stopped.
        return std::future::pending().await;
    }
    // As a call in hand, which a gateway that is told to stop waits for.
    let (done, outcome) = tokio::sync::oneshot::channel();
    service.tasks.clone().spawn(async move { _ = done.send(Box::pin(run(&service, &held)).await) });
    let Ok(Err(failure)) = outcome.await else {
        let message = "The call was begun, but its result was lost. Check what it did before you ask anew.";
        return Failure::new(Code::Interrupted, message).outcome(Ending::Interrupted);
    };
    let ending = Code::named(failure.code()).and_then(Code::ending).unwrap_or(Ending::NotStarted);
    failure.outcome(ending)
}

/// An error means that the call was not made here.
async fn run(service: &Arc<Service>, held: &Held) -> Result<(), Failure> {
    let (bus, find) = (&service.bus, FindApproval { job_id: held.lease.job_id.clone() });
    let approval = persist(TASKS_PATIENCE, || bus.ask(subjects::find_approval(), &find)).await?;
    let approved = Approved {
        id: CallId::random(),
        call: approval.call.unwrap_or_default(),
        arguments: serde_json::from_slice(&approval.arguments)
            .map_err(|_| Failure::new(Code::Internal, "The stored arguments cannot be read."))?,
        approver: approval.decision.unwrap_or_default().by,
    };
    let tool = &approved.call.tool;
    let definition = service.catalog.get(tool).ok_or_else(|| Failure::unsupported_tool(tool))?;
    let rights = || async {
        service.check_audit_room()?;
        let (caller, scope) = (service.present_caller(&approved.call).await?, definition.tool.scope);
        if !scope.is_in(&caller.scopes) {
            let message = format!("The call was approved but not made: your role no longer has {}.", scope.name());
            return Err(Failure::new(Code::ScopeRequired, message));
        }
        Ok(caller)
    };
    let caller = persist(TASKS_PATIENCE, rights).await;
    // Also for one that is refused, since an earlier attempt may have made the call.
    persist(TASKS_PATIENCE, || bus.ask(subjects::begin_approved(), &held.lease)).await?;
    let reply = make(service, definition, approved, caller).await;
    let result = ApprovedResult { lease: Some(held.lease.clone()), result: Some(reply.into()) };
    if let Err(failure) = persist(TASKS_PATIENCE, || bus.ask(subjects::finish_approved(), &result)).await {
        tracing::warn!(job = held.lease.job_id, "an approved call's result was not stored: {}", failure.message);
    }
    Ok(())
}

async fn make(
    service: &Arc<Service>,
    definition: &Definition,
    Approved { id, call, arguments, approver }: Approved,
    caller: Result<Principal, Failure>,
) -> Reply {
    let (began, owner) = (Instant::now(), call.principal.unwrap_or_default());
    let mut entry = call_entry(id, definition, &arguments).because(&format!("Approved by {approver}."));
    (entry.principal, entry.name, entry.job) = (Some(owner.id), Some(owner.name), Some(call.job_id));
    (entry.client, entry.client_name) = (call.client, call.client_name);
    if let Ok(address) = call.address.parse() {
        entry = entry.at_address(address);
    }
    let answer = async {
        let caller = caller?;
        service.audit.record(entry.clone());
        let _ = service.audit.flush().await;
        let outbound = Outbound {
            id,
            caller: &caller,
            tool: definition.tool,
            patience: if definition.tool.detaches() { Some(BECOMES_A_JOB_AFTER) } else { service.patience() },
            // A cancel goes to the job that the call becomes, where it is confirmed. Other calls end soon.
            cancelled: &CancellationToken::new(),
        };
        service.dispatch(outbound, Checked { arguments, ignored: Ignored::default() }).await
    };
    let reply = answer.await.unwrap_or_else(Reply::from);
    service.record_call(entry, began, (!reply.ok).then(|| (reply.code(), reply.summary.as_str())));
    reply
}
