//! `cleanup_delegation`.

use toolyard_catalog::args::CleanupDelegation;
use toolyard_catalog::repos_result::with_fields;
use toolyard_catalog::{Code, Failure, Reply, arguments_of, object};
use toolyard_proto::v1::ToolCall;

use super::{Wanted, has_ended, inspect, workspace};
use crate::delegation::subject_of;
use crate::git::AUTHOR_EMAIL;
use crate::workspace::Step;
use crate::{DELEGATION, Service};

pub async fn cleanup(service: &Service, call: &ToolCall) -> Result<Reply, Failure> {
    let args: CleanupDelegation = arguments_of(call)?;
    let branch = args.branch.trim();
    let is_an_id = |id: &&str| {
        let is_plain = id.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        is_plain && (1..=64).contains(&id.len()) && !id.starts_with('-')
    };
    let id = branch.strip_prefix("agent/").filter(is_an_id).ok_or_else(|| {
        Failure::invalid("`branch` must be one that delegate_task gave, of the form agent/ID. Nothing was deleted.")
    })?;
    let workspace = workspace(service, call)?;
    let found =
        inspect(&workspace, call, Wanted { repo_path: &args.repository.repo_path, ..Wanted::default() }).await?;
    let known = service.store.delegation(id).await?;
    if let Some((owner, job_id)) = &known {
        if *owner != call.owner()? {
            let message = format!("{branch} is someone else's delegation, so nothing was deleted. Ask them.");
            return Err(Failure::new(Code::NotPermitted, message));
        }
        if !has_ended(service, &call.caller().id, job_id, DELEGATION).await? {
            let message = format!("{branch} has not ended, so nothing was deleted. Wait for {job_id}, or cancel that.");
            return Err(Failure::new(Code::TaskRunning, message).with("job_id", job_id.as_str()));
        }
    }
    // One whose record has expired, or that agentbox made, is known by its commit.
    let described = if known.is_some() { String::new() } else { format!("{AUTHOR_EMAIL} {}", subject_of(id)) };
    let script = include_str!("../../scripts/delete_branch.sh");
    let errors = match workspace
        .printed(Step::new("deleting the branch", script, &[&found.repository, branch, &described]))
        .await
    {
        Ok(_) => String::new(),
        Err(failure) if failure.is(Code::ExitNonzero) => failure.message,
        Err(failure) => return Err(failure),
    };
    let is_deleted = errors.is_empty();
    if is_deleted {
        service.store.delete_task(id).await?;
    }
    let summary = if is_deleted { format!("Deleted {branch}.") } else { format!("{branch} was not deleted. {errors}") };
    let fields = object! { "scratch_removed": known.is_some(), "branch_deleted": is_deleted, "errors": errors };
    Ok(with_fields(Reply::new(summary, object! {}), fields))
}
