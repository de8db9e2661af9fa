//! Starting, stopping and deleting a workspace.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use toolyard_catalog::args::Forcible;
use toolyard_catalog::{Code, Failure, Reply, ToolId, arguments_of, object};
use toolyard_proto::v1::{DeleteWorkspace, JobRequest, ToolCall};

use crate::workspace::{Workspace, not_held};
use crate::{Worker, status};

/// A cancelled job has three seconds to stop before it is killed, and then its end has to be committed.
const WAIT_FOR_CANCELS: Duration = Duration::from_secs(15);

const MAX_IDS_SHOWN: usize = 20;

/// `devbox_start`, `devbox_stop`, `devbox_restart` and `devbox_recreate`.
pub async fn control(worker: &Worker, workspace: &Workspace, tool: ToolId, call: &ToolCall) -> Result<Reply, Failure> {
    let mut cancelled = Vec::new();
    if tool != ToolId::Start {
        worker.policy.allow_change(workspace)?;
        cancelled = stop(workspace, arguments_of::<Forcible>(call)?.force).await?;
    }
    if tool != ToolId::Stop {
        workspace.link().await?;
    }
    let (action, done) = match tool {
        ToolId::Start => ("start", "is running"),
        ToolId::Stop => ("stop", "has no work running. Its files are kept, and the next call starts it again"),
        ToolId::Restart => ("restart", "was restarted, and its files are kept"),
        _ => ("recreate", "was restarted, and its files are kept; a host has nothing else to replace"),
    };
    let message = format!("The workspace {:?} {done}.", workspace.name());
    let mut data = status::runtime(worker, workspace)?;
    data.extend(object! { "controlAction": action, "controlMessage": message, "cancelled_count": cancelled.len(), "cancelled": cancelled[..cancelled.len().min(MAX_IDS_SHOWN)] });
    Ok(Reply::new(message, data))
}

/// Ends all that runs in a workspace, without starting one that is stopped.
pub async fn halt(workspace: &Workspace, force: bool) -> Result<(), Failure> {
    if workspace.runtime()?.backend.needs_attention(&workspace.facts).await || !workspace.tracked.lock().is_empty() {
        end_work(workspace, force).await?;
        end_processes(workspace).await?;
    }
    Ok(())
}

pub async fn delete(worker: &Arc<Worker>, request: DeleteWorkspace) -> Result<(), Failure> {
    let workspace = worker.holding(&request.hold.unwrap_or_default()).await.ok_or_else(not_held)?;
    let backend = &workspace.runtime()?.backend;
    halt(&workspace, request.force).await?;
    // From here on no call finds the workspace, so none makes its folder again.
    workspace.give_up();
    let destroyed = backend.destroy(&workspace.facts).await;
    destroyed.map_err(|error| {
        worker.workspaces.write().remove(&workspace.id);
        Failure::new(Code::Io, format!("The workspace could not be deleted: {error:#}."))
    })
}

/// Background processes that commands left behind are not work: they are ended only by force.
async fn stop(workspace: &Workspace, force: bool) -> Result<Vec<String>, Failure> {
    let cancelled = end_work(workspace, force).await?;
    if force {
        end_processes(workspace).await?;
    }
    workspace.retire_if_idle().await;
    Ok(cancelled)
}

/// Cancels every job and command, and returns their ids. Without `force`, any at all is a refusal.
async fn end_work(workspace: &Workspace, force: bool) -> Result<Vec<String>, Failure> {
    let running =
        || workspace.tracked.lock().iter().map(|(id, tracking)| (id.to_string(), tracking.clone())).collect::<Vec<_>>();
    // A job that has just been reported as ended is still being cleared away.
    let _ = tokio::time::timeout(
        Duration::from_millis(300),
        join_all(running().iter().map(|(_, job)| job.done.cancelled())),
    )
    .await;
    let work = running();
    let ids: Vec<_> = work.iter().map(|(id, _)| id.clone()).collect();
    let busy = |advice: &str| {
        let message =
            format!("Jobs or commands that have not ended in {:?}: {}. {advice}", workspace.name(), work.len());
        Err(Failure::new(Code::WorkspaceBusy, message).with("running", &ids[..ids.len().min(MAX_IDS_SHOWN)]))
    };
    if work.is_empty() {
        return Ok(ids);
    }
    if !force {
        return busy("Wait for them, or set force to cancel them.");
    }
    work.iter().for_each(|(_, tracking)| tracking.cancel());
    let link = workspace.link().await?;
    for (job_id, _) in &work {
        let _ = link.client().cancel(JobRequest { epoch: workspace.hold.epoch, job_id: job_id.clone() }).await;
    }
    match tokio::time::timeout(WAIT_FOR_CANCELS, join_all(work.iter().map(|(_, tracking)| tracking.done.cancelled())))
        .await
    {
        Ok(_) => Ok(ids),
        Err(_) => busy("They were told to stop, but their end is not confirmed. Try again shortly."),
    }
}

/// A runner that follows a killed one ends all that the killed one started.
async fn end_processes(workspace: &Workspace) -> Result<(), Failure> {
    workspace.kill_runner().await?;
    workspace.link().await.map(drop)
}
