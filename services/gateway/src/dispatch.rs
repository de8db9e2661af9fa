//! One tool call, from its arguments to its reply. A call is sent again only after a definite refusal: when
//! an answer is lost, the caller is told so.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio_util::sync::CancellationToken;
use toolyard_catalog::{Checked, Code, Failure, Reply, Route, Tool, ToolId, command};
use toolyard_common::bus::BusError;
use toolyard_common::lifecycle::Backoff;
use toolyard_proto::subjects::{self, Subject};
use toolyard_proto::v1::place_request::Target;
use toolyard_proto::v1::{CancelCall, Principal, ToolCall, ToolResult};
use toolyard_proto::{CallId, DEFAULT_WORKSPACE, millis, unix_ms};

use crate::{Service, credentials, links, local_tools};

/// A call that takes longer than this to arrive is not started. It leaves room for clocks that differ a little.
const DELIVERY_LIMIT: Duration = Duration::from_secs(30);

/// How long a refused call is tried again, which covers a hand-over or a reconnection.
pub const RETRY_FOR: Duration = Duration::from_secs(2);

/// How long past its patience an answer is awaited: a command that becomes a job has to be committed first.
const OVERTIME: Duration = Duration::from_secs(8);

/// A call that is allowed.
pub struct Outbound<'a> {
    pub id: CallId,
    pub caller: &'a Principal,
    pub tool: &'static Tool,
    /// How long the answer may be held back.
    pub patience: Option<Duration>,
    pub cancelled: &'a CancellationToken,
}

impl Service {
    pub async fn dispatch(self: &Arc<Self>, call: Outbound<'_>, checked: Checked) -> Result<Reply, Failure> {
        let (Outbound { id, caller, tool, patience, cancelled }, Checked { mut arguments, ignored }) = (call, checked);
        if tool.id == ToolId::GithubFromHost {
            arguments.insert("host".to_owned(), self.github.host().into());
        }
        let text =
            |name: &str, default: &str| arguments.get(name).and_then(Value::as_str).unwrap_or(default).to_owned();
        let sent_unix_ms = unix_ms();
        let message = ToolCall {
            id: id.to_string(),
            principal: Some(caller.clone()),
            tool: tool.name.to_owned(),
            arguments: serde_json::to_vec(&arguments).unwrap_or_default().into(),
            sent_unix_ms,
            deadline_unix_ms: sent_unix_ms + millis(DELIVERY_LIMIT),
            patience_ms: patience.map(millis),
            ..ToolCall::default()
        };
        let is_keyed = arguments.contains_key("idempotency_key");
        let workspace = || Target::Workspace(text("workspace", DEFAULT_WORKSPACE));
        let answer = match tool.route {
            Route::Gateway => until_cancelled(cancelled, local_tools::call(self, tool.id, &message)).await,
            Route::Jobs => until_cancelled(cancelled, self.to_jobs(tool, &message, is_keyed)).await,
            Route::Research => until_cancelled(cancelled, Box::pin(self.to_research(&message))).await,
            Route::Repos => until_cancelled(cancelled, Box::pin(self.to_repos(tool, &message, is_keyed))).await,
            // With a key the command is a job from the start.
            Route::Workspace if is_keyed => until_cancelled(cancelled, self.to_jobs(tool, &message, is_keyed)).await,
            Route::Workspace if tool.id == ToolId::Status => {
                Box::pin(local_tools::status(self, caller, self.to_executor(tool, workspace(), message, cancelled)))
                    .await
            }
            Route::Workspace if tool.id == ToolId::Share => {
                Box::pin(links::tool::share(self, tool, message, cancelled)).await
            }
            Route::Sandbox => Box::pin(self.run_code(tool, &text("language", ""), message, cancelled)).await,
            Route::Workspace => self.to_executor(tool, workspace(), message, cancelled).await,
            Route::Host => self.to_executor(tool, Target::HostSite(text("site", "")), message, cancelled).await,
        };
        let answer = match (answer, tool.id) {
            (Ok(reply), ToolId::GithubStatus) => {
                Box::pin(credentials::tools::status(self, caller, workspace(), reply)).await
            }
            (Ok(reply), ToolId::GithubFromHost) => {
                Box::pin(credentials::tools::link_hosts_login(self, caller.id.parse()?, reply)).await
            }
            (answer, _) => answer,
        };
        let mut reply = answer.unwrap_or_else(Reply::from);
        let program = text("program", "");
        if program.contains(['/', '\\']) {
            let name = command::program_name(&program);
            reply.note(&format!(
                "The folder in `program` is ignored: this is the {name} on PATH. A shell line can run another."
            ));
        }
        reply.note_ignored(ignored);
        Ok(reply)
    }

    async fn to_jobs(&self, tool: &Tool, call: &ToolCall, is_keyed: bool) -> Result<Reply, Failure> {
        let is_safe_to_repeat = is_keyed || tool.is_idempotent();
        match self.ask_service(subjects::jobs_call, call).await {
            Ok(result) => Ok(result.into()),
            Err(BusError::Lost) if !is_keyed && matches!(tool.id, ToolId::ExecStart | ToolId::RunProgramStart) => {
                Err(lost_command(call))
            }
            Err(error) => Err(jobs_failure(error, is_safe_to_repeat)),
        }
    }

    async fn to_research(&self, call: &ToolCall) -> Result<Reply, Failure> {
        if !self.settings.research {
            return Err(Failure::new(Code::ResearchDisabled, "The operator has turned the web tools off."));
        }
        match self.ask_service(subjects::research_call, call).await {
            Ok(result) => Ok(result.into()),
            Err(BusError::NoResponders) => {
                let message = "No research service is running, so nothing was done. Start `toolyard research`.";
                Err(Failure::new(Code::Unavailable, message))
            }
            Err(error) => Err(bus_failure(error, "research service", true)),
        }
    }

    async fn to_repos(&self, tool: &Tool, call: &ToolCall, is_keyed: bool) -> Result<Reply, Failure> {
        match self.ask_service(subjects::repos_call, call).await {
            Ok(result) => Ok(result.into()),
            Err(BusError::NoResponders) => {
                let message = "No repos service is running, so nothing was done. Start `toolyard repos`.";
                Err(Failure::new(Code::Unavailable, message))
            }
            Err(error) => Err(bus_failure(error, "repos service", is_keyed || tool.is_idempotent())),
        }
    }

    pub async fn ask_service<Request: prost::Message, Answer: prost::Message + Default>(
        &self,
        subject: fn() -> Subject<Request, Answer>,
        request: &Request,
    ) -> Result<Answer, BusError> {
        let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_millis(200)));
        loop {
            match self.bus.request_within(self.answer_limit(), subject(), request).await {
                Err(BusError::NoResponders) if began.elapsed() < RETRY_FOR / 2 => backoff.pause().await,
                answer => return answer,
            }
        }
    }

    pub async fn to_executor(
        &self,
        tool: &Tool,
        target: Target,
        mut call: ToolCall,
        cancelled: &CancellationToken,
    ) -> Result<Reply, Failure> {
        let wanted = (call.owner()?, target);
        let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_millis(200)));
        let mut first_refusal = None;
        loop {
            let found = until_cancelled(cancelled, self.locate(&wanted, call.caller())).await?;
            let executor = subjects::Executor(&found.site, found.executor);
            call.hold = found.workspace.hold.clone();
            call.workspace_owner.clone_from(&found.workspace.owner);
            call.workspace_name.clone_from(&found.workspace.name);
            let error = match self.ask_executor(executor, &mut call, began, cancelled).await? {
                Ok(result) => {
                    let mut reply = Reply::from(result);
                    let (label, name) = match &wanted.1 {
                        Target::Workspace(name) => ("workspace", name),
                        Target::HostSite(_) => ("site", &found.workspace.name),
                    };
                    reply.data.insert(label.to_owned(), name.as_str().into());
                    return Ok(reply);
                }
                Err(error) => error,
            };
            if !matches!(error, BusError::Disconnected) {
                self.placements.forget(&wanted);
            }
            let is_refusal = match &error {
                BusError::Refused(fault) => {
                    [Code::NotHeld, Code::WorkspaceNotFound].map(Code::name).contains(&fault.code.as_str())
                }
                other => matches!(other, BusError::NoResponders),
            };
            if !is_refusal || first_refusal.get_or_insert_with(Instant::now).elapsed() >= RETRY_FOR {
                return Err(executor_failure(error, tool, &call));
            }
            backoff.pause().await;
        }
    }

    /// The outer error is a cancel.
    pub async fn ask_executor(
        &self,
        executor: subjects::Executor<'_>,
        call: &mut ToolCall,
        began: Instant,
        cancelled: &CancellationToken,
    ) -> Result<Result<ToolResult, BusError>, Failure> {
        let left = self.patience().map(|patience| millis(patience.saturating_sub(began.elapsed())));
        call.patience_ms = left.into_iter().chain(call.patience_ms).min();
        let request = self.bus.request_within(self.answer_limit(), executor.call(), call);
        let answer = cancelled.run_until_cancelled(request).await;
        if answer.is_none() {
            self.bus.publish(executor.cancel(), &CancelCall { call_id: call.id.clone() }).await;
        }
        answer.ok_or_else(Failure::cancelled_call)
    }

    fn answer_limit(&self) -> Duration {
        self.patience().map_or(Duration::MAX, |patience| patience + OVERTIME)
    }
}

async fn until_cancelled<T>(
    cancelled: &CancellationToken,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    cancelled.run_until_cancelled(work).await.unwrap_or_else(|| Err(Failure::cancelled_call()))
}

pub fn jobs_failure(error: BusError, is_harmless: bool) -> Failure {
    match error {
        BusError::NoResponders => Failure::new(
            Code::Unavailable,
            "No job service is running, so nothing was done. Start `toolyard jobs`, then try again.",
        ),
        error => bus_failure(error, "job service", is_harmless),
    }
}

pub fn executor_failure(error: BusError, tool: &Tool, call: &ToolCall) -> Failure {
    match error {
        BusError::NoResponders => {
            Failure::new(Code::NoWorker, "The workspace's worker has gone, so nothing was done. Try again.")
        }
        BusError::Lost if matches!(command::foreground(tool.id, call), Ok(Some(_))) => lost_command(call),
        error => bus_failure(error, "worker", tool.is_idempotent()),
    }
}

fn bus_failure(error: BusError, service: &str, is_harmless: bool) -> Failure {
    match error {
        BusError::Refused(fault) => fault.into(),
        BusError::Disconnected => {
            Failure::new(Code::Unavailable, "NATS cannot be reached, so nothing was done. Try again shortly.")
        }
        _ if is_harmless => {
            Failure::new(Code::Unavailable, format!("The {service} did not answer. The same call is safe to repeat."))
        }
        _ => {
            let advice = "The call may have taken effect: check before you repeat it.";
            Failure::new(Code::OutcomeUnknown, format!("The {service} did not answer. {advice}"))
        }
    }
}

fn lost_command(call: &ToolCall) -> Failure {
    let id = call.job_id().map(|id| id.to_string()).unwrap_or_default();
    let message = format!(
        "The answer was lost, and the command may have run. If it is still running it will show as the job {id}. \
         Check before you run it again."
    );
    Failure::new(Code::OutcomeUnknown, message).with("job_id", id).with("job_confirmed", false)
}
