//! Starting, stopping and deleting a workspace.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use toolyard_catalog::args::Forcible;
use toolyard_catalog::{Code, Failure, Reply, ToolId, arguments_of, object};
use toolyard_proto::MAX_HELD_JOB_BYTES;
use toolyard_proto::v1::{DeleteWorkspace, JobRequest, SurveyRequest, ToolCall, WorkspaceReport};

use crate::calls::WAIT_FOR_A_START;
use crate::follow::Tracking;
use crate::workspace::{Workspace, not_held};
use crate::{Worker, status};

/// A cancelled job has three seconds to stop before it is killed, and then its end has to be committed.
const WAIT_FOR_CANCELS: Duration = Duration::from_secs(15);

const MAX_IDS_SHOWN: usize = 20;

/// `devbox_start`, `devbox_stop`, `devbox_restart` and `devbox_recreate`.
pub async fn control(
    worker: &Arc<Worker>,
    workspace: &Arc<Workspace>,
    tool: ToolId,
    call: &ToolCall,
) -> Result<Reply, Failure> {
    let (began, is_sandbox) = (Instant::now(), workspace.isolation().is_some());
    let (mut cancelled, mut force) = (Vec::new(), false);
    if tool != ToolId::Start {
        worker.policy.allow_change(workspace)?;
        force = arguments_of::<Forcible>(call)?.force;
        let last_seen = if tool == ToolId::Stop && is_sandbox && !force {
            worker.look_inside_if_awake(workspace).await
        } else {
            None
        };
        cancelled = stop(workspace, force, last_seen.as_ref()).await?;
    }
    let patience = call.patience().map_or(Duration::MAX, |patience| patience.saturating_sub(began.elapsed()));
    let begins_empty = match workspace.isolation().filter(|_| force && tool == ToolId::Recreate) {
        Some(isolation) => isolation.has_lost_storage(&workspace.facts).await,
        None => false,
    };
    match tool {
        ToolId::Stop => {}
        ToolId::Recreate if is_sandbox => replace(worker, workspace, begins_empty, patience).await?,
        _ => drop(workspace.link_within(if is_sandbox { patience } else { Duration::MAX }).await?),
    }
    let (action, done) = match tool {
        ToolId::Start => ("start", "is running"),
        ToolId::Stop => ("stop", "has no work running. Its files are kept, and the next call starts it again"),
        ToolId::Restart => ("restart", "was restarted, and its files are kept"),
        _ if begins_empty => {
            ("recreate", "has a new container. Its folder or its home had been lost, and is now empty")
        }
        _ if is_sandbox => {
            ("recreate", "has a new container. Its files and home are kept, and installed packages are gone")
        }
        _ => ("recreate", "was restarted, and its files are kept; a host has nothing else to replace"),
    };
    let message = format!("The workspace {:?} {done}.", workspace.name());
    let mut data = status::runtime(worker, workspace).await?;
    data.extend(object! { "controlAction": action, "controlMessage": message, "cancelled_count": cancelled.len(), "cancelled": cancelled[..cancelled.len().min(MAX_IDS_SHOWN)] });
    Ok(Reply::new(message, data))
}

/// In a task of its own, since a set-up script can outlast the call. A later call is then told how it ended.
async fn replace(
    worker: &Worker,
    workspace: &Arc<Workspace>,
    even_empty: bool,
    patience: Duration,
) -> Result<(), Failure> {
    let ((answer, answered), replaced) = (tokio::sync::oneshot::channel(), workspace.clone());
    worker.spawn_for(workspace, async move {
        let _active = replaced.activity.begin();
        match answer.send(replaced.replace(even_empty).await) {
            Ok(()) => {}
            Err(Ok(())) => replaced.add_notice("devbox_recreate has finished.".to_owned()),
            Err(Err(failure)) => replaced.add_notice(format!("devbox_recreate failed. {}", failure.message)),
        }
    });
    let later = "The new container is still being set up. Do not repeat this: the next call waits for it, and says how it ended.";
    tokio::time::timeout(patience, answered)
        .await
        .map_err(|_| Failure::new(Code::WorkspaceStarting, later))?
        .map_err(|_| not_held())?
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

/// Background processes that commands left behind are not work. They end with a sandbox, and on a host only by force.
async fn stop(workspace: &Workspace, force: bool, last_seen: Option<&WorkspaceReport>) -> Result<Vec<String>, Failure> {
    let cancelled = end_work(workspace, force).await?;
    if force {
        end_processes(workspace).await?;
    } else if workspace.isolation().is_some() {
        let _ = tokio::time::timeout(WAIT_FOR_A_START, workspace.link_if_awake()).await;
        let advice = "Try again shortly, or set force.";
        let slept = tokio::time::timeout(WAIT_FOR_CANCELS, workspace.sleep(None, false, last_seen)).await;
        if slept != Ok(true) {
            return Err(Failure::new(
                Code::WorkspaceBusy,
                format!("{:?} is starting, or has work. {advice}", workspace.name()),
            ));
        }
    }
    // A sandbox has no runner now, and a call that has woken it since could keep this waiting for its set-up script.
    if workspace.isolation().is_none() {
        workspace.retire_if_idle().await;
    }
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
    if !force && let count @ 1.. = open_terminals(workspace).await {
        let message = format!("Terminals that are open in {:?}: {count}. Close them, or set force.", workspace.name());
        return Err(Failure::new(Code::WorkspaceBusy, message));
    }
    if work.is_empty() {
        return Ok(ids);
    }
    if !force {
        return busy("Wait for them, or set force to cancel them.");
    }
    work.iter().for_each(|(_, tracking)| tracking.cancel());
    let cancel = async |(job_id, tracking): &(String, Arc<Tracking>)| {
        let tell_the_runner = async {
            loop {
                if let Some(link) = tracking.dock.open_link() {
                    break link
                        .client()
                        .cancel(JobRequest { epoch: workspace.hold.epoch, job_id: job_id.clone() })
                        .await;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tracking.done.run_until_cancelled(tell_the_runner).await;
        tracking.done.cancelled().await;
    };
    let mut confirmed = tokio::time::timeout(WAIT_FOR_CANCELS, join_all(work.iter().map(cancel))).await;
    if confirmed.is_err() && workspace.isolation().is_some() {
        workspace.stop_by_force().await;
        let ends = join_all(work.iter().map(|(_, tracking)| tracking.done.cancelled()));
        confirmed = tokio::time::timeout(WAIT_FOR_CANCELS, ends).await;
    }
    match confirmed {
        Ok(_) => Ok(ids),
        Err(_) => busy("They were told to stop, but their end is not confirmed. Try again shortly."),
    }
}

/// 0 if the runner does not say.
async fn open_terminals(workspace: &Workspace) -> u32 {
    let ask = async {
        let link = workspace.link_if_awake().await?;
        let request = SurveyRequest { epoch: link.epoch, followed: Vec::new() };
        Some(link.client_for(MAX_HELD_JOB_BYTES as u64).survey(request).await.ok()?.into_inner().terminals)
    };
    tokio::time::timeout(Duration::from_secs(3), ask).await.ok().flatten().unwrap_or(0)
}

async fn end_processes(workspace: &Workspace) -> Result<(), Failure> {
    if workspace.isolation().is_some() {
        workspace.stop_by_force().await;
        return Ok(());
    }
    // A runner that follows a killed one ends all that the killed one started.
    workspace.kill_runner().await;
    workspace.link().await.map(drop)
}
