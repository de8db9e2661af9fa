//! What executors ask of the job service. The site comes from the subject, and every query is confined to it.

use std::sync::Arc;

use futures::future::join_all;
use toolyard_catalog::{Code, Failure};
use toolyard_common::bus::Request;
use toolyard_proto::v1::*;
use toolyard_proto::{ExecutorId, JobId, MAX_LOG_PIECE_BYTES, SiteId};

use crate::Service;
use crate::error::Result;
use crate::store::{NewJob, WorkspaceRow};

pub async fn sync(service: Arc<Service>, request: Request<SyncRequest>) -> Result<SyncReply> {
    let (site, store) = (site_of(&request)?, &service.store);
    let SyncRequest { executor, facts, following, leaving, used } = request.body;
    let executor: ExecutorId = executor.parse()?;
    if leaving {
        store.remove_executor(&site, executor).await?;
        return Ok(SyncReply::default());
    }
    let Some(draining) = store.record_heartbeat(&site, executor, &facts.unwrap_or_default()).await? else {
        let message = format!(
            "The site {site} was registered from another data directory, and its workspaces are not in this one. \
             Point TOOLYARD_DATA_DIR at the original, or set TOOLYARD_SITE to a new id."
        );
        return Err(Failure::new(Code::SiteConflict, message).into());
    };
    // Before the pings, which a sibling that hangs makes slow.
    let ended = store.renew_leases(&site, executor, &following).await?;
    store.mark_used(&site, &used.iter().filter_map(|id| id.parse().ok()).collect::<Vec<_>>()).await?;
    let siblings = store.siblings(&site, executor).await?;
    let answers = join_all(siblings.iter().map(|sibling| service.is_alive(&site, *sibling))).await;
    for (sibling, is_alive) in siblings.into_iter().zip(answers) {
        if !is_alive? {
            store.hand_over(&site, sibling, executor).await?;
        }
    }
    // Jobs first: every job that is listed then has its workspace listed too.
    let jobs = store.unfinished_jobs(&site, executor).await?.into_iter().chain(ended).collect();
    let workspaces = store.workspaces_of(&site, executor).await?.iter().map(WorkspaceRow::message).collect();
    Ok(SyncReply { workspaces, jobs, draining })
}

pub async fn create_job(service: Arc<Service>, request: Request<CreateJobRequest>) -> Result<Empty> {
    let workspace = held(&service, &request, request.body.hold.as_ref()).await?;
    let spec = request.body.spec.unwrap_or_default();
    service
        .enqueue(&NewJob { interactive: true, ..NewJob::new(&workspace, &request.body.job_id.parse()?, &spec) })
        .await?;
    Ok(Empty {})
}

pub async fn claim(service: Arc<Service>, request: Request<ClaimRequest>) -> Result<ClaimReply> {
    let workspace = held(&service, &request, request.body.hold.as_ref()).await?;
    let ClaimRequest { job_id, store_id, seat, promoted, .. } = request.body;
    let id: JobId = job_id.parse()?;
    if let Some(job) = promoted {
        let spec = job.spec.clone().unwrap_or_default();
        service.store.register_promoted(NewJob::new(&workspace, &id, &spec), &job).await?;
    }
    let reply = service.store.claim(&workspace, &id, &store_id, seat.as_ref()).await?;
    service.announce_change(workspace.owner, &id).await;
    Ok(reply)
}

pub async fn report(service: Arc<Service>, request: Request<ReportRequest>) -> Result<JobProgress> {
    let workspace = held(&service, &request, request.body.hold.as_ref()).await?;
    let (report, id) = (&request.body, request.body.job_id.parse()?);
    let is_sane = |piece: &LogPiece| {
        piece.data.len() <= MAX_LOG_PIECE_BYTES
            && piece.end() < 1 << 62
            && piece.gap_start <= piece.gap_end
            && piece.gap_end <= piece.offset
    };
    if ![&report.stdout, &report.stderr].into_iter().flatten().all(is_sane) {
        return Err(Failure::invalid("The piece of log is too large or out of place.").into());
    }
    let progress = service.store.report(&workspace, &id, report).await?;
    if report.outcome.is_some() {
        service.announce_change(workspace.owner, &id).await;
    }
    Ok(progress)
}

pub async fn overview(service: Arc<Service>, request: Request<OverviewRequest>) -> Result<Overview> {
    let workers = service.living_executors(|_| true).await?.into_iter().map(|executor| Worker {
        draining: executor.draining,
        site: executor.site.to_string(),
        executor: executor.id.to_string(),
        facts: Some(executor.facts),
        heartbeat_age_ms: executor.heartbeat_age_ms,
    });
    let (queued_jobs, running_jobs) = match request.body.owner.parse() {
        Ok(owner) => service.store.count_unfinished(owner).await?,
        Err(_) => (0, 0),
    };
    let (maintained_unix_ms, deleted_jobs) = service.store.last_maintenance().await?;
    Ok(Overview { workers: workers.collect(), queued_jobs, running_jobs, maintained_unix_ms, deleted_jobs })
}

fn site_of<Body>(request: &Request<Body>) -> Result<SiteId> {
    Ok(request.site.clone().ok_or_else(|| Failure::invalid("Only a site may ask this."))?)
}

/// The workspace, if it is the site's and the epoch is its present one.
async fn held<Body>(service: &Service, request: &Request<Body>, hold: Option<&Hold>) -> Result<WorkspaceRow> {
    let hold = hold.cloned().unwrap_or_default();
    let workspace = service.store.workspace_at(&site_of(request)?, hold.workspace_id.parse()?).await?;
    let workspace = workspace.filter(|workspace| workspace.epoch.cast_unsigned() == hold.epoch);
    Ok(workspace.ok_or_else(|| Failure::new(Code::NotHeld, "The workspace has moved to another executor."))?)
}
