//! Looks in on a workspace's runners until the workspace is lost: finds the jobs that nobody follows, replaces a runner
//! that died, hangs or is outdated, tells it that it still has an executor, and puts an idle sandbox to sleep.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use prost::Message;
use tokio_util::sync::CancellationToken;
use toolyard_proto::MAX_HELD_JOB_BYTES;
use toolyard_proto::v1::{HeldJob, HeldJobs, SurveyRequest};

use super::{Dock, Workspace};
use crate::Worker;
use crate::backend::Purpose;
use crate::follow::{self, Tracked};
use crate::link::Link;

/// How many jobs a workspace can have on its runner's word alone. More wait for a later survey.
const MAX_FOUND_JOBS: usize = 32;

pub async fn watch(worker: Arc<Worker>, workspace: Arc<Workspace>) {
    let Ok(runtime) = workspace.runtime() else { return };
    loop {
        let mut closed = CancellationToken::new();
        if let Some(passage) = &workspace.passage {
            if workspace.main.open_link().is_some() {
                passage.keys.look_for_changes().await;
            }
            look_in_on_read_only_berths(&worker, &workspace).await;
        }
        if let Some(link) = workspace.link_if_awake().await {
            for job in survey(&workspace, &workspace.main, &link).await.into_iter().flatten() {
                if let Some(tracked) =
                    job.id.parse().ok().and_then(|id| Tracked::new(&workspace, &id, workspace.main.clone()))
                {
                    follow::found(&worker, tracked, job);
                }
            }
            let is_outdated = link.info.build != runtime.backend.build(&workspace.facts);
            closed = link.closed.clone();
            drop(link);
            if workspace.isolation().is_some() && workspace.is_idle_for(workspace.sleep_after) {
                worker.inspect_and_sleep(&workspace, workspace.sleep_after).await;
            } else if is_outdated {
                workspace.retire_if_idle().await;
            }
        }
        if tokio::time::timeout(worker.settings.heartbeat, closed.cancelled()).await.is_ok() {
            // A runner that keeps dying must not be restarted in a tight loop.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

async fn look_in_on_read_only_berths(worker: &Arc<Worker>, workspace: &Arc<Workspace>) {
    for id in workspace.isolation().map(|isolation| isolation.read_only_berths(&workspace.facts)).unwrap_or_default() {
        let dock = workspace.dock_for(&id, true);
        let Some(tracked) = Tracked::new(workspace, &id, dock.clone()) else {
            let followed = workspace.tracked.lock().get(&id).map(|tracking| tracking.dock.clone());
            if let Some((link, dock)) = followed.and_then(|dock| Some((dock.open_link()?, dock))) {
                survey(workspace, &dock, &link).await;
            }
            continue;
        };
        let held = match workspace.link_at(&dock).await {
            Ok(link) => survey(workspace, &dock, &link).await,
            Err(_) => Some(Vec::new()),
        };
        match held.map(|jobs| jobs.into_iter().find(|job| job.id == id.as_str())) {
            Some(Some(job)) => drop(follow::running(worker, tracked, job, None)),
            Some(None) if !workspace.lost.is_cancelled() => workspace.leave(&dock),
            _ => {}
        }
    }
}

async fn survey(workspace: &Workspace, dock: &Dock, link: &Link) -> Option<Vec<HeldJob>> {
    let is_main = dock.purpose == Purpose::Main;
    let followed: Vec<_> = workspace.tracked.lock().keys().filter(|_| is_main).map(ToString::to_string).collect();
    let unlisted = workspace
        .tracked
        .lock()
        .values()
        .filter(|tracking| is_main && tracking.was_found.load(Ordering::Relaxed))
        .count();
    let (mut client, epoch) = (link.client_for(MAX_HELD_JOB_BYTES as u64), workspace.hold.epoch);
    let answer = workspace.unless_hung(&dock.purpose, client.survey(SurveyRequest { epoch, followed })).await?;
    let HeldJobs { jobs, terminals } = answer.map_err(|status| workspace.setback(link, &status)).ok()?.into_inner();
    if terminals > 0 {
        workspace.activity.touch();
    }
    let jobs = jobs.into_iter().take(MAX_FOUND_JOBS.saturating_sub(unlisted));
    Some(jobs.filter_map(|job| HeldJob::decode(job).ok()).collect())
}
