//! The tools that start a job, with or without a receipt.

use std::time::Duration;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use toolyard_catalog::args::{InWorkspace, JobSubmit, Keyed};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, Scope, ToolId, arguments_of, command, object};
use toolyard_proto::JobId;
use toolyard_proto::subjects::Executor;
use toolyard_proto::v1::{CommandSpec, JobKey, JobNotice, ResourceClass, ToolCall};

use super::record::{record, summary};
use super::{NO_LIMIT, promptly, result, status};
use crate::Service;
use crate::error::{Error, Result};
use crate::store::{Enqueued, NewJob, Receipt};

const MAX_LABEL_BYTES: usize = 200;

/// `devbox_exec_start` and `devbox_run_program_start`.
pub async fn start(service: &Service, call: &ToolCall, spec: CommandSpec) -> Result<Reply> {
    let submission = Submission::with_optional_key(call, spec)?;
    let replayed = submission.commit(service, call, false).await?;
    let (summary, mut data) = submission.describe(service, call, replayed).await?;
    data.extend(object! { "job_id": submission.id.as_str(), "workspace": submission.workspace });
    if submission.receipt.is_some() {
        data.extend(object! { "replayed": replayed });
    }
    Ok(Reply::new(summary, data))
}

/// `devbox_job_submit`.
pub async fn submit(service: &Service, call: &ToolCall) -> Result<Reply> {
    let args: JobSubmit = arguments_of(call)?;
    if args.label.len() > MAX_LABEL_BYTES {
        return Err(Failure::invalid(format!("`label` must be at most {MAX_LABEL_BYTES} bytes.")).into());
    }
    let (names, label) = (json!([args.task_id, args.operation_id]), args.label.clone());
    let agent = json!({ "taskId": args.task_id, "operationId": args.operation_id, "label": label });
    let receipt = Receipt {
        task_id: Some(args.task_id.clone()),
        operation_id: Some(args.operation_id.clone()),
        label: Some(label),
        ..Receipt::default()
    };
    let submission = Submission::with_receipt(call, command::job_submit(args)?, &names, receipt)?;
    let replayed = submission.commit(service, call, false).await?;
    let (summary, job) = submission.describe(service, call, replayed).await?;
    let id = submission.id.as_str();
    Ok(Reply::new(
        summary,
        object! { "id": id, "job_id": id, "replayed": replayed, "agent": agent, "job": job, "workspace": submission.workspace },
    ))
}

/// `devbox_exec` with an idempotency key. It is a job from the start, so a caller who hangs up cancels nothing.
pub async fn keyed_exec(service: &Service, call: &ToolCall) -> Result<Reply> {
    let (spec, shape) = command::foreground(ToolId::Exec, call)?.unwrap_or_default();
    let submission = Submission::with_optional_key(call, spec)?;
    let (owner, id) = (call.owner()?, &submission.id);
    let began = std::time::Instant::now();
    let replayed = promptly(submission.commit(service, call, true)).await?;
    let mut reply = if replayed && promptly(service.store.job(owner, id)).await?.is_none() {
        let (summary, data) = expired(id);
        Reply::new(summary, data)
    } else {
        let wait: Duration = call.may_wait(NO_LIMIT).saturating_sub(began.elapsed());
        let (job, _) = status::wait_for(service, owner, id, wait, false).await?;
        promptly(result::as_command(service, &job, &shape)).await?
    };
    if replayed {
        reply.note("This is the result of the earlier call with that idempotency_key; nothing was run again.");
    }
    reply.data.extend(object! { "job_id": id.as_str(), "replayed": replayed, "workspace": submission.workspace });
    Ok(reply)
}

struct Submission {
    id: JobId,
    workspace: String,
    spec: CommandSpec,
    receipt: Option<Receipt>,
}

impl Submission {
    fn with_optional_key(call: &ToolCall, spec: CommandSpec) -> Result<Self> {
        match arguments_of::<Keyed>(call)?.idempotency_key {
            Some(key) => Self::with_receipt(call, spec, &json!([key]), Receipt::default()),
            None => Ok(Self {
                id: call.job_id()?,
                workspace: arguments_of::<InWorkspace>(call)?.name().to_owned(),
                spec,
                receipt: None,
            }),
        }
    }

    /// The id and the fingerprint are stored data: what goes into them, and in which order, must not change.
    fn with_receipt(call: &ToolCall, spec: CommandSpec, names: &Value, receipt: Receipt) -> Result<Self> {
        let workspace = arguments_of::<InWorkspace>(call)?.name().to_owned();
        let request = json!([
            spec.shell_line,
            spec.program,
            spec.args,
            spec.input,
            spec.working_dir,
            spec.timeout_seconds,
            spec.user,
            spec.read_only,
            spec.resource_class().name(),
            workspace,
            receipt.label,
        ]);
        let receipt = Some(Receipt { fingerprint: sha256(&request), ..receipt });
        // Two people's jobs can meet in one workspace, so their ids must differ. The operator's are Devbox's.
        let caller = call.caller();
        let names = if caller.is_operator() { names } else { &json!({ "owner": caller.id, "names": names }) };
        Ok(Self { id: JobId::derived(&sha256(names))?, workspace, spec, receipt })
    }

    /// Whether this is a replay. One is answered whatever the state of workers and limits.
    async fn commit(&self, service: &Service, call: &ToolCall, interactive: bool) -> Result<bool> {
        match self.store(service, call, interactive).await {
            Ok(true) => Ok(false),
            Ok(false) => self.is_replay(service, call).await,
            Err(Error::Refused(_)) if self.is_replay(service, call).await? => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// False if the id is taken.
    async fn store(&self, service: &Service, call: &ToolCall, interactive: bool) -> Result<bool> {
        let caller = call.caller();
        let workspace = service.place_workspace(caller, &self.workspace).await?;
        service.check_access(caller, &workspace, Scope::Exec).await?;
        if workspace.draining {
            return Err(command::site_draining(&workspace.site).into());
        }
        if matches!(self.spec.resource_class(), ResourceClass::Heavy | ResourceClass::IoHeavy) {
            for holder in service.store.executors().await?.iter().filter(|executor| executor.id == workspace.executor) {
                command::fits_disk(&self.spec, holder.facts.disk_pressure(), holder.facts.free_bytes)?;
            }
        }
        let job = NewJob {
            interactive,
            receipt: self.receipt.as_ref(),
            max_jobs: caller.max_jobs,
            ..NewJob::new(call.owner()?, &workspace, &self.id, &self.spec)
        };
        service.enqueue(&job).await
    }

    async fn is_replay(&self, service: &Service, call: &ToolCall) -> Result<bool> {
        let Some(receipt) = &self.receipt else { return Ok(false) };
        match service.store.receipt(call.owner()?, &self.id).await? {
            Some(first) if first != receipt.fingerprint => {
                let name = if receipt.task_id.is_some() { "operation_id" } else { "idempotency_key" };
                let message = format!(
                    "That {name} was used for another request, the job {}, and nothing was started. \
                     If that job is this work, follow it with devbox_job_status. Only for other work use a new {name}.",
                    self.id
                );
                Err(Failure::new(Code::OperationConflict, message).with("job_id", self.id.as_str()).into())
            }
            first => Ok(first.is_some()),
        }
    }

    /// A summary, and the short start record or, for a replay, the whole one.
    async fn describe(&self, service: &Service, call: &ToolCall, replayed: bool) -> Result<(String, JsonObject)> {
        let id = &self.id;
        if replayed {
            let job = service.store.job(call.owner()?, id).await?;
            let describe = |job| {
                (
                    format!("This was submitted before, and was not started again. {}", summary(job)),
                    record(service, job),
                )
            };
            return Ok(job.as_ref().map_or_else(|| expired(id), describe));
        }
        let record = object! {
            "id": id.as_str(),
            "status": "queued",
            "runnerPid": null,
            "jobDir": null,
            "mode": command::mode(&self.spec),
            "resourceClass": self.spec.resource_class().name(),
        };
        Ok((format!("Started {id}. Wait for it with devbox_job_status; devbox_job_logs has its output."), record))
    }
}

fn expired(id: &JobId) -> (String, JsonObject) {
    let message = "This was submitted before, and its result is no longer kept. It was not started again.";
    (message.to_owned(), object! { "id": id.as_str(), "status": "result_expired", "message": message })
}

pub(super) fn sha256(value: &Value) -> String {
    hex::encode(Sha256::digest(value.to_string()))
}

impl Service {
    /// Commits the job and wakes its executor; if the wake-up is lost, the executor's next sync finds the job.
    /// False if the job was there already.
    pub async fn enqueue(&self, job: &NewJob<'_>) -> Result<bool> {
        let full = |code, what: &str, limit: u32, setting: &str, advice: &str| {
            Err(Failure::new(code, format!("The limit of {limit} {what} is reached ({setting}). {advice}")).into())
        };
        let (limits, wait) = (&self.settings, "Wait, or cancel some.");
        match self.store.enqueue(job, limits).await? {
            Enqueued::Stored => {}
            Enqueued::Known => return Ok(false),
            Enqueued::OwnerIsFull => {
                let setting =
                    if job.max_jobs.is_some() { "max_jobs of your role" } else { "MCP_JOB_MAX_ACTIVE_RUNNERS" };
                return full(
                    Code::JobCapacity,
                    "unfinished jobs",
                    job.max_jobs.unwrap_or(limits.max_active_jobs),
                    setting,
                    wait,
                );
            }
            Enqueued::TaskIsFull => {
                let limit = limits.max_jobs_per_task.unwrap_or_default();
                return full(
                    Code::JobCapacity,
                    "unfinished jobs in one task",
                    limit,
                    "MCP_JOB_MAX_RUNNERS_PER_TASK",
                    wait,
                );
            }
            Enqueued::ReceiptsAreFull => {
                let advice = "The oldest expire in time; devbox_exec_start without a key needs none.";
                return full(
                    Code::OperationCapacity,
                    "receipts",
                    limits.max_receipts,
                    "MCP_JOB_MAX_OPERATION_RECEIPTS",
                    advice,
                );
            }
        }
        let key = Some(JobKey { workspace_id: job.workspace.id.to_string(), job_id: job.id.to_string() });
        let notice = JobNotice {
            key,
            resource_class: job.spec.resource_class,
            interactive: job.interactive,
            read_only: job.spec.read_only,
            ..JobNotice::default()
        };
        self.bus.publish(Executor(&job.workspace.site, job.workspace.executor).wake(), &notice).await;
        Ok(true)
    }
}
