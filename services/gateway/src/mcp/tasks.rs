//! The tasks extension. A task is a job: for a client that declares the extension, a command that becomes a job is
//! answered as a task, whose result is what the call would have returned.

use std::time::{Duration, Instant, UNIX_EPOCH};

use rmcp::ErrorData;
use rmcp::model::{DetailedTask, Task, TaskPayload, TaskStatus};
use serde_json::Value;
use toolyard_catalog::{Code, Failure, Reply, Scope, excerpt, timestamp};
use toolyard_proto::v1::{JobView, Keep, OutputShape, Principal, ViewRequest};
use toolyard_proto::{millis, subjects};

use super::Visit;
use super::handler::tool_result;
use crate::Service;
use crate::audit::{self, Entry, Kind};
use crate::dispatch::jobs_failure;

pub const CANCEL: &str = "tasks/cancel";

const POLL_EVERY_MS: u64 = 1000;

/// `None` unless the reply is that of a command which goes on as a stored job.
pub async fn create(service: &Service, caller: &Principal, reply: &Reply, shape: OutputShape) -> Option<Task> {
    let field = |name| reply.data.get(name).and_then(Value::as_str);
    let is_confirmed = reply.data.get("job_confirmed") == Some(&Value::Bool(true));
    let job_id = field("job_id")
        .filter(|_| is_confirmed && matches!(field("status"), Some("queued" | "running" | "cancel_requested")))?;
    let request = ViewRequest {
        owner: caller.id.clone(),
        job_id: job_id.to_owned(),
        shape: Some(shape),
        ..ViewRequest::default()
    };
    let view = service.bus.request_within(Duration::from_secs(2), subjects::view(), &request).await.ok()?;
    // The id carries the output options, so nothing more has to be stored.
    let id = format!("{job_id}.{}.{}.{}.{}", view.handle, shape.keep, shape.max_chars, shape.max_lines);
    Some(task(service, id, &view))
}

pub(super) async fn get(service: &Service, visit: &Visit, id: String) -> Result<DetailedTask, ErrorData> {
    let view = look_up(service, visit, "tasks/get", &id).await?;
    let task = task(service, id, &view);
    let payload = match view.result {
        None => TaskPayload::Working,
        Some(_) if view.status == "cancelled" => TaskPayload::Cancelled,
        Some(result) => match serde_json::to_value(tool_result(Reply::from(result).into_envelope(false))) {
            Ok(Value::Object(result)) => TaskPayload::Completed { result },
            _ => return Err(ErrorData::internal_error("The result cannot be encoded.", None)),
        },
    };
    Ok(DetailedTask::new(task, payload))
}

/// Under the same scopes, rate and audit as the job tools.
pub(super) async fn look_up(service: &Service, visit: &Visit, method: &str, id: &str) -> Result<JobView, ErrorData> {
    let (caller, cancel, began) = (&visit.caller, method == CANCEL, Instant::now());
    let scope = if cancel { Scope::Exec } else { Scope::Read };
    let mut entry = Entry::new(Kind::Call, method, audit::OK).by(caller).at_address(visit.address);
    entry.job = id.split('.').next().map(|job| excerpt(job, 100));
    let answer = async {
        service.admit_call(caller)?;
        if !caller.scopes.covers(scope) {
            return Err(service.lacks_scope(caller, method, scope, scope.into(), &visit.step_up));
        }
        view(service, &caller.principal, id, cancel).await
    };
    let answer = answer.await;
    service.record_call(entry, began, answer.as_ref().err().map(|failure| (failure.code(), failure.message.as_str())));
    answer.map_err(|failure| match failure {
        _ if failure.is(Code::JobNotFound) => ErrorData::invalid_params("You have no such task.", None),
        _ if failure.is(Code::ScopeRequired) => ErrorData::invalid_request(failure.message, None),
        _ => ErrorData::internal_error(failure.message, None),
    })
}

async fn view(service: &Service, caller: &Principal, id: &str, cancel: bool) -> Result<JobView, Failure> {
    let unknown = || Failure::new(Code::JobNotFound, "You have no such task.");
    let [job_id, handle, keep, max_chars, max_lines] = id.splitn(5, '.').collect::<Vec<_>>()[..] else {
        return Err(unknown());
    };
    let shape = || {
        let keep = Keep::try_from(keep.parse::<i32>().ok()?).ok()?.into();
        Some(OutputShape { keep, max_chars: max_chars.parse().ok()?, max_lines: max_lines.parse().ok()? })
    };
    let shape = Some(shape().filter(|_| !handle.is_empty()).ok_or_else(unknown)?);
    let request =
        ViewRequest { owner: caller.id.clone(), job_id: job_id.to_owned(), handle: handle.to_owned(), shape, cancel };
    service.ask_service(subjects::view, &request).await.map_err(|error| jobs_failure(error, true))
}

fn task(service: &Service, id: String, view: &JobView) -> Task {
    let time = |unix_ms| timestamp(UNIX_EPOCH + Duration::from_millis(unix_ms));
    let message = format!("The job {} is {}.", id.split('.').next().unwrap_or_default(), view.status);
    Task::new(id, TaskStatus::Working, time(view.created_unix_ms), time(view.updated_unix_ms))
        .with_status_message(message)
        .with_ttl_ms(millis(service.settings.job_retention))
        .with_poll_interval_ms(POLL_EVERY_MS)
}
