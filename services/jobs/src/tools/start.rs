//! The tools that start a command as a job, with or without a receipt.

use std::time::Duration;

use serde_json::{Value, json};
use toolyard_catalog::args::{InWorkspace, JobSubmit, Keyed};
use toolyard_catalog::{Failure, JsonObject, Reply, Scope, ToolId, arguments_of, command, object};
use toolyard_proto::v1::{CommandSpec, ResourceClass, ToolCall};

use super::submission::{Submission, expired, sha256};
use super::{NO_LIMIT, promptly, result, status};
use crate::Service;
use crate::error::Result;
use crate::store::{NewJob, Receipt, Work};

const MAX_LABEL_BYTES: usize = 200;

/// `devbox_exec_start` and `devbox_run_program_start`.
pub async fn start(service: &Service, call: &ToolCall, spec: CommandSpec) -> Result<Reply> {
    let command = Command::with_optional_key(call, spec)?;
    let (submission, replayed) = (&command.submission, command.commit(service, call, false).await?);
    let (summary, mut data) = submission.describe(service, replayed, command.about()).await?;
    data.extend(object! { "job_id": submission.id.as_str(), "workspace": command.workspace });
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
    let names = json!([args.task_id, args.operation_id]);
    let receipt = Receipt {
        task_id: Some(args.task_id.clone()),
        operation_id: Some(args.operation_id.clone()),
        label: Some(args.label.clone()),
        ..Receipt::default()
    };
    let command = Command::with_receipt(call, command::job_submit(args)?, &names, receipt)?;
    let replayed = command.commit(service, call, false).await?;
    let mut reply = command.submission.answer(service, replayed, command.about()).await?;
    reply.data.extend(object! { "workspace": command.workspace });
    Ok(reply)
}

/// `devbox_exec` with an idempotency key. It is a job from the start, so a caller who hangs up cancels nothing.
pub async fn keyed_exec(service: &Service, call: &ToolCall) -> Result<Reply> {
    let (spec, shape) = command::foreground(ToolId::Exec, call)?.unwrap_or_default();
    let command = Command::with_optional_key(call, spec)?;
    let (owner, id) = (call.owner()?, &command.submission.id);
    let began = std::time::Instant::now();
    let replayed = promptly(command.commit(service, call, true)).await?;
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
    reply.data.extend(object! { "job_id": id.as_str(), "replayed": replayed, "workspace": command.workspace });
    Ok(reply)
}

struct Command {
    submission: Submission,
    workspace: String,
    spec: CommandSpec,
}

impl Command {
    fn with_optional_key(call: &ToolCall, spec: CommandSpec) -> Result<Self> {
        match arguments_of::<Keyed>(call)?.idempotency_key {
            Some(key) => Self::with_receipt(call, spec, &json!([key]), Receipt::default()),
            None => Ok(Self {
                submission: Submission { owner: call.owner()?, id: call.job_id()?, receipt: None },
                workspace: arguments_of::<InWorkspace>(call)?.name().to_owned(),
                spec,
            }),
        }
    }

    /// The fingerprint is stored data: what goes into it, and in which order, must not change.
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
        let receipt = Receipt { fingerprint: sha256(&request), ..receipt };
        Ok(Self { submission: Submission::with_receipt(call.caller(), names, receipt)?, workspace, spec })
    }

    fn about(&self) -> JsonObject {
        object! { "mode": command::mode(&self.spec), "resourceClass": self.spec.resource_class().name() }
    }

    /// Whether this is a replay.
    async fn commit(&self, service: &Service, call: &ToolCall, interactive: bool) -> Result<bool> {
        self.submission.is_replayed(service, self.store(service, call, interactive).await).await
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
        let job = self.submission.job(Work::Command(&workspace, &self.spec));
        service.enqueue(&NewJob { interactive, max_jobs: caller.max_jobs, ..job }).await
    }
}
