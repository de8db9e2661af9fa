//! A job as the result of a foreground command: for a call with an idempotency key, and for an MCP task.

use std::sync::Arc;

use toolyard_catalog::capture::Capture;
use toolyard_catalog::command_result::{self, Promotion};
use toolyard_catalog::{Reply, object};
use toolyard_common::bus::Request;
use toolyard_proto::v1::{JobView, OutputShape, RunReply, ShapedOutput, ViewRequest};

use super::{find, job_id, no_such_job, status};
use crate::Service;
use crate::error::Result;
use crate::store::{JobRow, Status};

/// The log is read in steps of this much, to count its characters.
const STEP_BYTES: u64 = 2 << 20;

pub async fn as_command(service: &Service, job: &JobRow, shape: &OutputShape) -> Result<Reply> {
    let waited = (job.started_at.unwrap_or_else(chrono::Utc::now) - job.created_at).to_std().unwrap_or_default();
    if job.status == Status::Queued {
        return Ok(command_result::queued(&job.id, waited));
    }
    let (stdout, stderr) = (shaped(service, job, 0, shape).await?, shaped(service, job, 1, shape).await?);
    let is_worth_naming = !job.status.is_final() || stdout.dropped_chars + stderr.dropped_chars > 0;
    let promotion = is_worth_naming.then(|| Promotion { id: job.id.clone(), is_confirmed: true });
    let run = RunReply { outcome: job.outcome(), stdout: Some(stdout), stderr: Some(stderr), ..RunReply::default() };
    let slot = job.seat().and_then(|seat| seat.slots.first().copied());
    let mut reply = command_result::started(run, shape, waited, slot, promotion);
    reply.data.extend(object! { "job_id": job.id.as_str(), "status": job.status.name() });
    Ok(reply)
}

async fn shaped(service: &Service, job: &JobRow, stream: u8, shape: &OutputShape) -> Result<ShapedOutput> {
    let extent = job.log.stream(stream);
    let mut capture = Capture::new(OutputShape {
        max_chars: shape.max_chars.clamp(100, service.settings.output_ceiling()),
        ..*shape
    });
    let mut position = 0;
    for kept in [0..extent.gap.start, extent.gap.end..extent.total] {
        for start in kept.clone().step_by(usize::try_from(STEP_BYTES).unwrap_or(1)) {
            let (first, bytes) =
                service.store.log_bytes(job.seq, stream, start..kept.end.min(start + STEP_BYTES)).await?;
            capture.skip(first - position);
            capture.append(&bytes);
            position = first + bytes.len() as u64;
        }
    }
    Ok(capture.shape(job.status.is_final()))
}

pub async fn view(service: Arc<Service>, request: Request<ViewRequest>) -> Result<JobView> {
    let ViewRequest { owner, job_id: id, handle, shape, cancel } = request.body;
    let (owner, id) = (owner.parse()?, job_id(&id)?);
    let job = find(&service, owner, &id).await?;
    if !handle.is_empty() && handle != job.handle {
        return Err(no_such_job(id.as_str()).into());
    }
    if cancel {
        status::request_cancel(&service, owner, &id).await?;
    }
    let mut result = None;
    if job.status.is_final() {
        let mut reply = as_command(&service, &job, &shape.unwrap_or_default()).await?;
        reply.data.extend(job.workspace.clone().map(|name| ("workspace".to_owned(), name.into())));
        result = Some(reply.into());
    }
    let unix_ms = |time: chrono::DateTime<chrono::Utc>| time.timestamp_millis().cast_unsigned();
    Ok(JobView {
        status: job.status.name().to_owned(),
        created_unix_ms: unix_ms(job.created_at),
        updated_unix_ms: unix_ms(job.completed_at.or(job.started_at).unwrap_or(job.created_at)),
        handle: job.handle,
        result,
    })
}
