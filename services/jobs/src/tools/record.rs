//! A job as clients see it.

use serde_json::{Value, json};
use toolyard_catalog::{JsonObject, object, timestamp};
use toolyard_proto::millis;
use toolyard_proto::v1::Ending;

use crate::store::{JobRow, Status};
use crate::{Service, approvals};

/// What a list shows of a job.
pub fn brief(service: &Service, job: &JobRow) -> JsonObject {
    let mut brief = object! {
        "id": job.id.as_str(),
        "status": job.status.name(),
        "command": job.title,
        "workspace": job.workspace,
        "createdAtUtc": timestamp(job.created_at),
        "startedAtUtc": job.started_at.map(timestamp),
        "completedAtUtc": job.completed_at.map(timestamp),
        "exitCode": job.outcome().and_then(|outcome| outcome.exit_code),
        "runnerAlive": heartbeat_is_fresh(service, job) == Some(true),
    };
    if let Some(task_id) = &job.task_id {
        brief.extend(object! { "agent": { "taskId": task_id, "operationId": job.operation_id, "label": job.label } });
    }
    brief
}

pub fn record(service: &Service, job: &JobRow) -> JsonObject {
    let seat = job.seat();
    let mut record = brief(service, job);
    record.extend(object! {
        "mode": job.kind,
        "site": job.site.as_ref().map(|site| site.as_str()),
        "queuedAtUtc": timestamp(job.created_at),
        "readOnly": job.read_only,
        "resourceClass": (!job.is_orchestration()).then_some(&job.resource_class),
        "runtimeMode": seat.as_ref().map(|seat| &seat.backend),
        "runnerPid": seat.as_ref().map(|seat| seat.runner_pid),
        "runnerProcessInstance": seat.as_ref().map(|seat| &seat.runner_instance),
        "heartbeatAgeMs": job.heartbeat_age_ms.filter(|_| !job.status.is_final()),
        "jobDir": null,
    });
    if let (Some(seat), Some(started)) = (seat, job.started_at) {
        record.extend(object! {
            "queueWaitMs": (started - job.created_at).num_milliseconds(),
            "executionSlot": seat.slots.first(),
            "executionSlots": seat.slots,
            "executionPool": seat.pool,
            "executionWeight": seat.slots.len(),
            "childPid": job.child_pid,
        });
    }
    if heartbeat_is_fresh(service, job) == Some(false) {
        let warning = "The job's worker has not been heard from lately. The job may well be running.";
        record.extend(object! { "heartbeatStale": true, "monitoringWarning": warning });
    }
    if job.cancel_requested {
        record.extend(object! { "cancelRequested": true });
    }
    if let Some(outcome) = job.outcome() {
        if !outcome.error.is_empty() {
            record.extend(object! { "error": outcome.error, "errorCode": outcome.error_code });
        }
        if !outcome.background_pids.is_empty() {
            record.extend(object! { "backgroundPids": outcome.background_pids });
        }
        if outcome.oom_killed {
            record.extend(object! { "oom_killed": true });
        }
        if job.status == Status::Interrupted {
            record.extend(
                object! { "interrupted": true, "orphanChildTerminated": null, "orphanChildCleanupSkipped": null },
            );
        }
        record.extend(object! { "logs": log_sizes(service, job) });
    }
    if let Some(details) = job.details.as_deref().and_then(|details| serde_json::from_str(details).ok()) {
        record.insert(job.kind.clone(), details);
    }
    if let Some(late) = job.late_outcome() {
        record.extend(object! { "lateResult": { "status": late.status(), "exitCode": late.exit_code } });
    }
    record
}

/// `None` for a job that holds no lease.
fn heartbeat_is_fresh(service: &Service, job: &JobRow) -> Option<bool> {
    let age = job.heartbeat_age_ms.filter(|_| matches!(job.status, Status::Running | Status::CancelRequested))?;
    Some(age <= millis(service.settings.executor_stale).cast_signed())
}

fn log_sizes(service: &Service, job: &JobRow) -> Value {
    let [stdout, stderr] = [0, 1].map(|stream| {
        let extent = job.log.stream(stream);
        let dropped = extent.gap.end - extent.gap.start;
        json!({
            "maxBytes": service.settings.job_log_max_bytes,
            "rotations": service.settings.job_log_rotations,
            "rotationsPerformed": null,
            "totalBytes": extent.total,
            "currentBytes": extent.total - dropped,
            "truncated": dropped > 0,
            "failed": false,
            "error": null,
        })
    });
    let truncated = stdout["truncated"] == true || stderr["truncated"] == true;
    json!({ "stdout": stdout, "stderr": stderr, "truncated": truncated })
}

pub fn summary(job: &JobRow) -> String {
    if let Some(state) = approvals::view::state(job) {
        return format!("{} {state}", job.id);
    }
    let outcome = job.outcome().unwrap_or_default();
    let follower = if job.is_orchestration() { "devbox_job_status" } else { "devbox_job_logs" };
    let wait = format!("Wait for it with {follower} and wait_seconds.");
    let state = match (job.status, outcome.exit_code) {
        (Status::Queued, _) if job.is_orchestration() => {
            format!("is queued until the {} service has room. {wait}", job.kind)
        }
        (Status::Queued, _) => format!("is queued for a slot, or its workspace is starting. {wait}"),
        (Status::Running, _) => format!("is running. {wait}"),
        (Status::Waiting, _) => "is waiting for a person.".to_owned(),
        (Status::CancelRequested, _) => "has been told to stop, which its worker has not confirmed yet.".to_owned(),
        (Status::Succeeded, _) => "succeeded.".to_owned(),
        (_, Some(code)) => format!("failed with exit code {code}. {}", outcome.error).trim_end().to_owned(),
        (Status::Failed, None) if outcome.ending() == Ending::NotStarted => {
            format!(
                "never ran, and will not; to try again, start a new job under a new name. The cause then was: {}",
                outcome.error
            )
        }
        (status, None) => format!("ended as {}: {}", status.name(), outcome.error),
    };
    let pids = &outcome.background_pids;
    let left = if pids.is_empty() {
        String::new()
    } else {
        format!(" It left background processes running (pids {pids:?}), whose output is not kept.")
    };
    let notices: String = outcome.notices.iter().map(|notice| format!(" {notice}")).collect();
    format!("{} {state}{left}{notices}", job.id)
}
