//! `devbox_task_put`, `devbox_task_get` and `devbox_task_list`.

use serde_json::{Value, json};
use toolyard_catalog::args::{Page, TaskGet, TaskPut};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, arguments_of, object, timestamp};
use toolyard_proto::v1::ToolCall;
use toolyard_proto::{MAX_TASK_STATE_BYTES, OwnerId};

use super::submission::sha256;
use super::{cut_page, listed};
use crate::Service;
use crate::error::Result;
use crate::store::Checkpoint;

const MAX_TASKS: i64 = 10_000;

pub async fn put(service: &Service, call: &ToolCall) -> Result<Reply> {
    let (owner, args): (_, TaskPut) = (call.owner()?, arguments_of(call)?);
    let (task_id, state, expected) = (&args.task.task_id, args.state.to_string(), args.expected_revision.cast_signed());
    if state.len() > MAX_TASK_STATE_BYTES {
        let message = format!(
            "`state` is {} bytes, and the limit is {MAX_TASK_STATE_BYTES}. Keep large things in files.",
            state.len()
        );
        return Err(Failure::new(Code::LimitExceeded, message).into());
    }
    let stored = match expected {
        0 => create(service, owner, task_id, &state).await?,
        _ => service.store.advance_checkpoint(owner, task_id, &state, expected).await?,
    };
    let (checkpoint, replayed) = match stored {
        Some(checkpoint) => (checkpoint, false),
        None => match service.store.checkpoint(owner, task_id).await? {
            Some(found) if found.revision == expected + 1 && state_of(&found) == args.state => (found, true),
            found => {
                let revision = found.map_or(0, |found| found.revision);
                let advice = "Load it with devbox_task_get, merge, and put again.";
                let message = format!("The task {task_id} is at revision {revision}, not {expected}. {advice}");
                return Err(Failure::new(Code::TaskConflict, message).with("revision", revision).into());
            }
        },
    };
    let mut data = object! { "replayed": replayed };
    data.extend(record(&checkpoint));
    Ok(Reply::new(format!("The task {task_id} is saved at revision {}.", checkpoint.revision), data))
}

/// `None` if the task exists. At the limit, a task that is older than any job is kept makes room.
async fn create(service: &Service, owner: OwnerId, task_id: &str, state: &str) -> Result<Option<Checkpoint>> {
    let store = &service.store;
    loop {
        let created = store.create_checkpoint(owner, task_id, state, MAX_TASKS).await?;
        if created.is_some() || store.checkpoint(owner, task_id).await?.is_some() {
            return Ok(created);
        }
        if !store.evict_checkpoint(owner, service.settings.job_retention).await? {
            let advice = "Reuse one; a task also gives way once it has been unchanged for MCP_JOB_RETENTION_HOURS.";
            return Err(
                Failure::new(Code::TaskCapacity, format!("You have {MAX_TASKS} tasks, the limit. {advice}")).into()
            );
        }
    }
}

pub async fn get(service: &Service, call: &ToolCall) -> Result<Reply> {
    let TaskGet { task_id } = arguments_of(call)?;
    let checkpoint = service.store.checkpoint(call.owner()?, &task_id).await?;
    let revision = checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.revision);
    let mut data = object! { "exists": checkpoint.is_some(), "task_id": task_id, "revision": revision };
    data.extend(checkpoint.iter().flat_map(record));
    let state = if revision == 0 { "has no checkpoint".to_owned() } else { format!("is at revision {revision}") };
    Ok(Reply::new(format!("The task {task_id} {state}."), data))
}

pub async fn list(service: &Service, call: &ToolCall) -> Result<Reply> {
    let page: Page = arguments_of(call)?;
    let mut tasks =
        service.store.checkpoints(call.owner()?, page.cursor.as_deref().unwrap_or_default(), page.limit + 1).await?;
    let more = cut_page(&mut tasks, page.limit);
    let brief = |task: &Checkpoint| json!({ "task_id": task.task_id, "revision": task.revision, "updated_at": timestamp(task.updated_at) });
    let data = object! {
        "tasks": tasks.iter().map(brief).collect::<Value>(),
        "next_cursor": tasks.last().filter(|_| more).map(|task| &task.task_id),
    };
    Ok(Reply::new(listed("Tasks", tasks.len(), more), data))
}

fn state_of(checkpoint: &Checkpoint) -> Value {
    serde_json::from_str(&checkpoint.state).unwrap_or_default()
}

fn record(checkpoint: &Checkpoint) -> JsonObject {
    let record = json!({
        "schema_version": 1,
        "task_id": checkpoint.task_id,
        "revision": checkpoint.revision,
        "updated_at": timestamp(checkpoint.updated_at),
        "state": state_of(checkpoint),
    });
    object! { "sha256": sha256(&record), "record": record }
}
