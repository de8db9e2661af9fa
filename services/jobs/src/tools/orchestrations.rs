//! What other services ask, to run their long work as jobs.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use toolyard_catalog::{Failure, object};
use toolyard_common::bus::Request;
use toolyard_proto::v1::*;
use toolyard_proto::{MAX_LOG_PIECE_BYTES, subjects};

use super::record::record;
use super::submission::Submission;
use super::{job_id, no_such_job};
use crate::error::Result;
use crate::store::{NewJob, Receipt, Work};
use crate::{Service, metrics};

pub async fn submit(service: Arc<Service>, request: Request<SubmitOrchestration>) -> Result<ToolResult> {
    let (job, caller) = (&request.body, request.body.principal.clone().unwrap_or_default());
    let receipt = Receipt {
        fingerprint: job.fingerprint.clone(),
        task_id: Some(job.task_id.clone()),
        operation_id: Some(job.operation_id.clone()),
        label: Some(job.title.clone()),
    };
    let submission = Submission::with_receipt(&caller, &json!([job.task_id, job.operation_id]), receipt)?;
    let new = NewJob { max_jobs: caller.max_jobs, ..submission.job(Work::Orchestration(job)) };
    let reply = match submission.is_replayed(&service, service.enqueue(&new).await).await {
        Ok(replayed) => {
            submission.answer(&service, replayed, object! { "mode": job.kind, "resourceClass": null }).await?
        }
        // As a reply it keeps its data, which a fault would not.
        Err(crate::error::Error::Refused(failure)) => failure.into(),
        Err(error) => return Err(error),
    };
    Ok(reply.into())
}

pub async fn take(service: Arc<Service>, request: Request<TakeOrchestration>) -> Result<Taken> {
    let taken = service.store.take_orchestration(&request.body, lease_time(&service)).await?;
    if let Some(lease) = &taken.lease {
        service.announce_start(lease.owner.parse()?, &lease.job_id.parse()?).await;
    }
    Ok(taken)
}

pub async fn report(service: Arc<Service>, request: Request<OrchestrationReport>) -> Result<JobProgress> {
    let (report, lease) = (&request.body, request.body.lease.clone().unwrap_or_default());
    if report.log.as_ref().is_some_and(|log| log.data.len() > MAX_LOG_PIECE_BYTES) {
        return Err(Failure::invalid("The piece of log is too large.").into());
    }
    let Some(progress) = service.store.report_orchestration(&lease, report, lease_time(&service)).await? else {
        return Ok(JobProgress { phase: JobPhase::Ended.into(), ..JobProgress::default() });
    };
    if let Some(outcome) = &report.outcome {
        metrics::count_ended(outcome.status(), 1);
        service.announce_change(lease.owner.parse()?, &lease.job_id.parse()?).await;
    }
    Ok(progress)
}

pub async fn resume(service: Arc<Service>, request: Request<FindOrchestration>) -> Result<Empty> {
    let FindOrchestration { owner, job_id: id, kind } = request.body;
    if service.store.resume_orchestration(owner.parse()?, &job_id(&id)?).await? {
        service.wake_service(&kind).await;
    }
    Ok(Empty {})
}

pub async fn find(service: Arc<Service>, request: Request<FindOrchestration>) -> Result<FoundOrchestration> {
    let FindOrchestration { owner, job_id: id, kind } = request.body;
    let job = super::find(&service, owner.parse()?, &job_id(&id)?).await?;
    if job.kind != kind {
        let message = format!("{} is a {} job, not a {kind} job. devbox_job_logs has its output.", job.id, job.kind);
        return Err(Failure::invalid(message).into());
    }
    let spec = service.store.spec(job.seq).await?.ok_or_else(|| no_such_job(&id))?;
    let record = serde_json::to_vec(&record(&service, &job)).unwrap_or_default();
    Ok(FoundOrchestration { job: job.seq, spec: spec.into(), record: record.into() })
}

/// Shorter than a command's: to lose it costs only a pause.
fn lease_time(service: &Service) -> Duration {
    let settings = &service.settings;
    settings.executor_stale.max(settings.heartbeat * 3).min(settings.lease)
}

impl Service {
    pub async fn wake_service(&self, kind: &str) {
        self.bus.publish(subjects::wake_service(kind), &Empty {}).await;
    }
}
