//! The tools that the job service answers.

mod list;
mod logs;
mod record;
mod start;
mod status;

use std::time::Duration;

use toolyard_catalog::{Code, Failure, Reply, Tool, ToolId, command, excerpt};
use toolyard_proto::v1::ToolCall;
use toolyard_proto::{JobId, OwnerId};

use crate::Service;
use crate::error::{Result, answer_in_time};
use crate::store::JobRow;

/// The longest that any tool here waits for a job.
const MAX_WAIT: Duration = Duration::from_secs(85);

pub async fn call(service: &Service, call: &ToolCall) -> Reply {
    let tool = Tool::named(&call.tool).map(|tool| tool.id);
    let work = async {
        if call.expired() {
            let message =
                "The call arrived after its deadline, so nothing was done. If this persists, check the clocks.";
            return Err(Failure::new(Code::Unavailable, message).into());
        }
        match tool {
            Some(ToolId::ExecStart) => start::start(service, call, command::exec_start(call)?).await,
            Some(ToolId::RunProgramStart) => start::start(service, call, command::run_program_start(call)?).await,
            Some(ToolId::JobStatus) => status::status(service, call).await,
            Some(ToolId::JobCancel) => status::cancel(service, call).await,
            Some(ToolId::JobLogs) => logs::logs(service, call).await,
            Some(ToolId::JobList) => list::list(service, call).await,
            _ => Err(Failure::unsupported_tool(&call.tool).into()),
        }
    };
    let wait = if matches!(tool, Some(ToolId::JobStatus | ToolId::JobCancel)) { MAX_WAIT } else { Duration::ZERO };
    answer_in_time(wait, work).await.unwrap_or_else(Reply::from)
}

fn job_id(given: &str) -> Result<JobId> {
    Ok(given.trim().parse().map_err(|_| no_such_job(given))?)
}

/// Another owner's job is as absent as one that never was.
async fn find(service: &Service, owner: OwnerId, id: &JobId) -> Result<JobRow> {
    let job = answer_in_time(Duration::ZERO, async { Ok(service.store.job(owner, id).await?) }).await?;
    Ok(job.ok_or_else(|| no_such_job(id.as_str()))?)
}

fn no_such_job(id: &str) -> Failure {
    let message =
        format!("You have no job {:?}. devbox_job_list with order \"newest\" shows your jobs.", excerpt(id, 100));
    Failure::new(Code::JobNotFound, message)
}
