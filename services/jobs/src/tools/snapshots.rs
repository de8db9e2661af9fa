//! `devbox_workspace`'s snapshot, restore, fork and delete_snapshot, and the operator's move.

use std::time::Duration;

use prost::Message;
use serde_json::{Value, json};
use toolyard_catalog::args::ManageWorkspace;
use toolyard_catalog::{Code, Failure, JsonObject, Reply, Scope, Scopes, object, timestamp};
use toolyard_proto::v1::{MoveWorkspace, Principal, SnapshotAction, SnapshotTask, SubmitOrchestration, ToolCall};
use toolyard_proto::{CallId, DEFAULT_WORKSPACE, JobId, OwnerId, WorkspaceId, unix_ms};

use super::status::wait_for;
use super::{NO_LIMIT, promptly, workspaces};
use crate::Service;
use crate::error::Result;
use crate::snapshots::{KIND, no_such_snapshot, shelf_of};
use crate::store::{NewJob, SnapshotRow, Work, WorkspaceRow};

pub async fn take(service: &Service, call: &ToolCall, args: &ManageWorkspace) -> Result<SnapshotTask> {
    shelf_of(service)?;
    let (workspace, limit) = (own(service, call.caller(), &args.name).await?, service.settings.max_snapshots);
    if service.store.snapshots(workspace.owner).await?.len() >= limit as usize {
        let message =
            format!("You have {limit} snapshots, the limit (TOOLYARD_MAX_SNAPSHOTS). Delete one with delete_snapshot.");
        return Err(Failure::new(Code::SnapshotCapacity, message).into());
    }
    let snapshot = format!("snap-{}", &uuid::Uuid::new_v4().simple().to_string()[17..]);
    Ok(SnapshotTask { workspace: workspace.id.to_string(), snapshot, ..task(SnapshotAction::Take, call, args) })
}

pub async fn restore(service: &Service, call: &ToolCall, args: &ManageWorkspace) -> Result<SnapshotTask> {
    shelf_of(service)?;
    let workspace = own(service, call.caller(), &args.name).await?;
    let is_meant = |snapshot: &SnapshotRow| {
        args.snapshot.as_ref().map_or(snapshot.workspace == workspace.id, |id| snapshot.id == id.trim())
    };
    let snapshot =
        service.store.snapshots(workspace.owner).await?.into_iter().find(is_meant).ok_or_else(no_such_snapshot)?;
    service.check_no_jobs(&workspace, args.forcible.force).await?;
    Ok(SnapshotTask {
        workspace: workspace.id.to_string(),
        snapshot: snapshot.id,
        ..task(SnapshotAction::Restore, call, args)
    })
}

pub async fn fork(service: &Service, call: &ToolCall, args: &ManageWorkspace) -> Result<SnapshotTask> {
    let (caller, owner, mut task) = (call.caller(), call.owner()?, task(SnapshotAction::Fork, call, args));
    if args.name == DEFAULT_WORKSPACE || service.store.workspace(owner, false, &args.name).await?.is_some() {
        let message =
            format!("{:?} exists. `name` is for the new workspace, and `from` for the one to copy.", args.name);
        return Err(Failure::new(Code::WorkspaceExists, message).into());
    }
    workspaces::check_room(service, caller).await?;
    // Code that is kept in a sandbox goes to a host only if that is asked for.
    let usual_profile = if let Some(id) = &args.snapshot {
        shelf_of(service)?;
        let found = service.store.snapshots(owner).await?.into_iter().find(|snapshot| snapshot.id == id.trim());
        let snapshot = found.ok_or_else(no_such_snapshot)?;
        task.snapshot = snapshot.id;
        snapshot.profile
    } else {
        let source = service.place_workspace(caller, args.from.as_deref().unwrap_or(DEFAULT_WORKSPACE)).await?;
        service.check_access(caller, &source, Scope::Read).await?;
        task.workspace = source.id.to_string();
        source.profile
    };
    task.profile = args.profile.clone().unwrap_or(usual_profile);
    let (executor, profile) = service.choose_place(caller, Some(&task.profile), args.site.as_deref()).await?;
    if !executor.facts.isolated_profiles.contains(&profile) {
        toolyard_catalog::access::may_use_host(caller, Scope::Exec)?;
    }
    Ok(SnapshotTask { copy_id: WorkspaceId::random().to_string(), site: executor.site.to_string(), ..task })
}

pub async fn delete(service: &Service, call: &ToolCall, args: &ManageWorkspace) -> Result<Reply> {
    let id = args.snapshot.as_deref().ok_or_else(|| Failure::invalid("delete_snapshot needs `snapshot`."))?.trim();
    if service.store.delete_snapshots(call.owner()?, Some(id)).await? == 0 {
        return Err(no_such_snapshot().into());
    }
    Ok(Reply::new(format!("Deleted {id}."), object! { "snapshot": id, "deleted": true }))
}

pub async fn list(service: &Service, owner: OwnerId) -> Result<Vec<Value>> {
    let describe = |snapshot: SnapshotRow| {
        json!({
            "id": snapshot.id,
            "workspace": snapshot.workspace_name,
            "description": snapshot.description,
            "created_at": timestamp(snapshot.created_at),
            "expires_at": timestamp(snapshot.created_at + service.settings.snapshot_retention),
            "entries": snapshot.entries,
            "bytes": snapshot.bytes,
            "complete": snapshot.is_complete,
        })
    };
    Ok(service.store.snapshots(owner).await?.into_iter().map(describe).collect())
}

/// The job is the workspace's owner's, who can so see why it takes no changes.
pub async fn move_away(service: &Service, request: MoveWorkspace) -> Result<String> {
    let owner = request.owner.parse()?;
    let gone = || Failure::new(Code::WorkspaceNotFound, "It has just been deleted.");
    let workspace = promptly(service.store.workspace(owner, false, &request.name)).await?.ok_or_else(gone)?;
    if workspace.message().is_operators_default() {
        let message = "The operator's default workspace is each site's own folder. Fork it to keep a copy elsewhere.";
        return Err(Failure::new(Code::NotPermitted, message).into());
    }
    promptly(service.check_no_jobs(&workspace, request.force)).await?;
    let task = SnapshotTask {
        action: SnapshotAction::Move.into(),
        principal: Some(Principal {
            id: request.owner,
            scopes: Scopes::ALL.names(),
            max_jobs: Some(u32::MAX >> 1),
            ..Principal::default()
        }),
        workspace: workspace.id.to_string(),
        force: request.force,
        copy_id: WorkspaceId::random().to_string(),
        name: workspace.name,
        profile: workspace.profile,
        site: request.site,
        ..SnapshotTask::default()
    };
    let reply = see_through(service, JobId::for_call(CallId::random(), unix_ms()), task, NO_LIMIT).await?;
    if reply.data["status"] != "succeeded" {
        return Err(Failure::new(
            Code::OutcomeUnknown,
            "The job service is stopping. The move goes on; repeat this to see it end.",
        )
        .into());
    }
    Ok(reply.summary)
}

/// Stores the job, and waits for it for as long as the caller can.
pub async fn see_through(service: &Service, id: JobId, task: SnapshotTask, wait: Duration) -> Result<Reply> {
    let caller = task.principal.clone().unwrap_or_default();
    let verb =
        task.action().as_str_name().trim_start_matches("SNAPSHOT_ACTION_").replace("TAKE", "snapshot").to_lowercase();
    let title = format!("{verb} {}", task.name);
    let job =
        SubmitOrchestration { kind: KIND.to_owned(), spec: task.encode_to_vec().into(), title, ..Default::default() };
    let owner = caller.id.parse()?;
    promptly(
        service.enqueue(&NewJob { max_jobs: caller.max_jobs, ..NewJob::new(owner, &id, Work::Orchestration(&job)) }),
    )
    .await?;
    let (job, _) = wait_for(service, owner, &id, wait, false).await?;
    let mut data = object! { "job_id": id.as_str(), "status": job.status.name() };
    match job.outcome() {
        None => {
            let advice = "Do not repeat this: wait with devbox_job_status, whose `snapshot` then has the result.";
            data.extend(object! { "workspace": task.name });
            Ok(Reply::new(format!("The {verb} goes on as {id}. {advice}"), data))
        }
        Some(outcome) if outcome.exit_code == Some(0) => {
            let mut details: JsonObject =
                job.details.as_deref().and_then(|details| serde_json::from_str(details).ok()).unwrap_or_default();
            let summary = details.shift_remove("summary").unwrap_or_default();
            data.extend(details);
            Ok(Reply::new(summary.as_str().unwrap_or_default(), data))
        }
        Some(outcome) => {
            let code = Code::named(&outcome.error_code).unwrap_or(Code::Internal);
            Err(Failure::new(code, outcome.error).with("job_id", id.as_str()).into())
        }
    }
}

fn task(action: SnapshotAction, call: &ToolCall, args: &ManageWorkspace) -> SnapshotTask {
    SnapshotTask {
        action: action.into(),
        principal: Some(call.caller().clone()),
        name: args.name.clone(),
        description: args.description.clone().unwrap_or_default(),
        force: args.forcible.force,
        ..SnapshotTask::default()
    }
}

async fn own(service: &Service, caller: &Principal, name: &str) -> Result<WorkspaceRow> {
    let workspace = service.place_workspace(caller, name).await?;
    service.check_access(caller, &workspace, Scope::Exec).await?;
    Ok(workspace)
}
