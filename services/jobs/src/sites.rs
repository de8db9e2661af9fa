//! What executors ask of the job service. The site comes from the subject, and every query is confined to it.

use std::sync::Arc;

use futures::future::join_all;
use toolyard_catalog::{Code, Failure};
use toolyard_common::bus::Request;
use toolyard_proto::v1::*;
use toolyard_proto::{ExecutorId, JobId, MAX_LOG_PIECE_BYTES, SiteId, WorkspaceId};

use crate::Service;
use crate::error::Result;
use crate::store::{Holder, NewJob, Work, WorkspaceRow};

/// More would fill a model's context, and cost a ping each.
const MAX_WORKERS_IN_A_STATUS: i64 = 16;

pub async fn sync(service: Arc<Service>, request: Request<SyncRequest>) -> Result<SyncReply> {
    let (site, store) = (site_of(&request)?, &service.store);
    let SyncRequest { executor, facts, following, leaving, used, movable, stored } = request.body;
    let facts = facts.unwrap_or_default();
    let executor: ExecutorId = executor.parse()?;
    if leaving {
        store.remove_executor(&site, executor).await?;
        return Ok(SyncReply::default());
    }
    let Some(draining) = store.record_heartbeat(&site, executor, &facts).await? else {
        let message = format!(
            "The site {site} was registered from another data directory, and its workspaces are not in this one. \
             Point TOOLYARD_DATA_DIR at the original, or set TOOLYARD_SITE to a new id."
        );
        return Err(Failure::new(Code::SiteConflict, message).into());
    };
    // Before the pings, which a sibling that hangs makes slow.
    let ended = store.renew_leases(&site, executor, &following).await?;
    store.mark_used(&site, &parsed(&used)).await?;
    store.mark_stored(&site, &parsed(&stored)).await?;
    let siblings = store.quietest_siblings(&site, executor).await?;
    let answers = join_all(siblings.iter().map(|sibling| service.is_alive(&site, *sibling))).await;
    let mut has_company = false;
    for (sibling, is_alive) in siblings.into_iter().zip(answers) {
        if is_alive? {
            has_company = true;
        } else {
            let mut heir = executor;
            if facts.unready {
                heir = service.best_executor(|other| other.site == site).await?.map_or(heir, |best| best.id);
            }
            store.hand_over(&site, sibling, heir).await?;
        }
    }
    if has_company && !movable.is_empty() {
        store.share_out(&site, executor, &parsed(&movable)).await?;
    }
    // Jobs first: every job that is listed then has its workspace listed too.
    let jobs = store.unfinished_jobs(&site, executor).await?.into_iter().chain(ended).collect();
    let workspaces = store.workspaces_of(&site, executor).await?.iter().map(WorkspaceRow::message).collect();
    Ok(SyncReply { workspaces, jobs, draining })
}

pub async fn census(service: Arc<Service>, request: Request<WorkspaceIds>) -> Result<Census> {
    Ok(service.store.census(&site_of(&request)?, &parsed(&request.body.ids)).await?)
}

/// For a gateway that a site has asked about a workspace.
pub async fn holder_of(service: Arc<Service>, request: Request<HolderRequest>) -> Result<Workspace> {
    let hold = request.body.hold.unwrap_or_default();
    let holder = Holder {
        site: request.body.site.parse()?,
        workspace: hold.workspace_id.parse()?,
        epoch: hold.epoch.cast_signed(),
    };
    Ok(held(&service, &holder).await?.message())
}

fn parsed(ids: &[String]) -> Vec<WorkspaceId> {
    ids.iter().filter_map(|id| id.parse().ok()).collect()
}

pub async fn create_job(service: Arc<Service>, request: Request<CreateJobRequest>) -> Result<Empty> {
    let workspace = held(&service, &holder(&request, request.body.hold.as_ref())?).await?;
    let spec = request.body.spec.unwrap_or_default();
    let owner = service.store.owner_of_promoted(&workspace, &spec.owner).await?;
    service
        .enqueue(&NewJob {
            interactive: true,
            max_jobs: request.body.max_jobs,
            ..NewJob::new(owner, &request.body.job_id.parse()?, Work::Command(&workspace, &spec))
        })
        .await?;
    Ok(Empty {})
}

pub async fn claim(service: Arc<Service>, request: Request<ClaimRequest>) -> Result<ClaimReply> {
    let holder = holder(&request, request.body.hold.as_ref())?;
    let ClaimRequest { job_id, store_id, seat, promoted, .. } = request.body;
    let id: JobId = job_id.parse()?;
    if let Some(job) = promoted {
        let (workspace, spec) = (held(&service, &holder).await?, job.spec.clone().unwrap_or_default());
        let owner = service.store.owner_of_promoted(&workspace, &spec.owner).await?;
        service.store.register_promoted(NewJob::new(owner, &id, Work::Command(&workspace, &spec)), &job).await?;
    }
    let Some((owner, reply)) = service.store.claim(&holder, &id, &store_id, seat.as_ref()).await? else {
        // The executor stops a job that it is told has ended, so that must be certain.
        let workspace = held(&service, &holder).await?;
        let has_ended = !service.store.is_unfinished(workspace.id, &id).await?;
        return Ok(ClaimReply { progress: has_ended.then(ended), spec: None });
    };
    service.announce_start(owner, &id).await;
    Ok(reply)
}

pub async fn report(service: Arc<Service>, request: Request<ReportRequest>) -> Result<JobProgress> {
    let holder = holder(&request, request.body.hold.as_ref())?;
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
    let Some((owner, progress)) = service.store.report(&holder, &id, report).await? else {
        return held(&service, &holder).await.map(|_| ended());
    };
    if report.outcome.is_some() {
        service.announce_change(owner, &id).await;
    }
    Ok(progress)
}

pub async fn overview(service: Arc<Service>, request: Request<OverviewRequest>) -> Result<Overview> {
    let owner = request.body.owner.parse();
    let known = if owner.is_ok() { service.store.count_executors().await? } else { 0 };
    let listed = match owner {
        Ok(owner) if known > MAX_WORKERS_IN_A_STATUS => {
            service.store.executors_near(owner, MAX_WORKERS_IN_A_STATUS).await?
        }
        _ => service.store.executors().await?,
    };
    let workers_not_listed = known.cast_unsigned().saturating_sub(listed.len() as u64);
    let workers = service.that_answer(listed).await.into_iter().map(|executor| Worker {
        draining: executor.draining,
        workspaces: executor.workspaces,
        site: executor.site.to_string(),
        executor: executor.id.to_string(),
        facts: Some(executor.facts),
        heartbeat_age_ms: executor.heartbeat_age_ms,
    });
    let (queued_jobs, running_jobs) = match owner {
        Ok(owner) => service.store.count_unfinished(owner).await?,
        Err(_) => (0, 0),
    };
    let (maintained_unix_ms, deleted_jobs) = service.store.last_maintenance().await?;
    let writable = service.store.lease_clock_is_moving().await?;
    Ok(Overview {
        writable,
        workers: workers.collect(),
        workers_not_listed,
        queued_jobs,
        running_jobs,
        maintained_unix_ms,
        deleted_jobs,
    })
}

fn site_of<Body>(request: &Request<Body>) -> Result<SiteId> {
    Ok(request.site.clone().ok_or_else(|| Failure::invalid("Only a site may ask this."))?)
}

fn holder<Body>(request: &Request<Body>, hold: Option<&Hold>) -> Result<Holder> {
    let hold = hold.cloned().unwrap_or_default();
    Ok(Holder { site: site_of(request)?, workspace: hold.workspace_id.parse()?, epoch: hold.epoch.cast_signed() })
}

/// The workspace, if it is the site's and the epoch is its present one.
async fn held(service: &Service, holder: &Holder) -> Result<WorkspaceRow> {
    let workspace = service
        .store
        .workspace_at(&holder.site, holder.workspace)
        .await?
        .filter(|workspace| workspace.epoch == holder.epoch);
    Ok(workspace.ok_or_else(|| Failure::new(Code::NotHeld, "The workspace has moved to another executor."))?)
}

fn ended() -> JobProgress {
    JobProgress { phase: JobPhase::Ended.into(), ..JobProgress::default() }
}
