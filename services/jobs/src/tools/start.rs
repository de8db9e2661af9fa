//! `devbox_exec_start` and `devbox_run_program_start`.

use toolyard_catalog::args::InWorkspace;
use toolyard_catalog::{Code, Failure, Reply, arguments_of, object};
use toolyard_proto::subjects::Executor;
use toolyard_proto::v1::{CommandSpec, JobKey, JobNotice, ToolCall};

use crate::Service;
use crate::error::Result;
use crate::store::NewJob;

pub async fn start(service: &Service, call: &ToolCall, spec: CommandSpec) -> Result<Reply> {
    let workspace = service.place_workspace(call.owner()?, arguments_of::<InWorkspace>(call)?.name()).await?;
    let id = call.job_id()?;
    service.enqueue(NewJob { workspace: &workspace, id: &id, spec: &spec }).await?;
    let data = object! {
        "id": id.as_str(),
        "job_id": id.as_str(),
        "status": "queued",
        "runnerPid": null,
        "jobDir": null,
        "mode": if spec.program.is_empty() { "shell" } else { "program" },
        "resourceClass": spec.resource_class().name(),
        "workspace": workspace.name,
    };
    Ok(Reply::new(format!("Started {id}. Wait for it with devbox_job_status; devbox_job_logs has its output."), data))
}

impl Service {
    /// Commits the job and wakes its executor. If the wake-up is lost, the executor's next sync finds the job.
    pub async fn enqueue(&self, job: NewJob<'_>) -> Result<()> {
        let limit = self.settings.max_active_jobs;
        if !self.store.enqueue(&job, limit).await? {
            let message = format!(
                "You have {limit} unfinished jobs, the limit (MCP_JOB_MAX_ACTIVE_RUNNERS). Wait, or cancel some."
            );
            return Err(Failure::new(Code::JobCapacity, message).into());
        }
        let key = JobKey { workspace_id: job.workspace.id.to_string(), job_id: job.id.to_string() };
        let notice = JobNotice { key: Some(key), resource_class: job.spec.resource_class, ..JobNotice::default() };
        self.bus.publish(Executor(&job.workspace.site, job.workspace.executor).wake(), &notice).await;
        Ok(())
    }
}
