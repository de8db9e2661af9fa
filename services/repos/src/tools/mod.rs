//! The tools that the repos service answers.

mod cleanup;
mod list;
mod start;

use std::time::Duration;

use serde_json::Value;
use toolyard_catalog::args::InWorkspace;
use toolyard_catalog::{Code, Failure, Reply, Tool, ToolId, arguments_of, repos_result};
use toolyard_proto::subjects;
use toolyard_proto::v1::{FindOrchestration, ToolCall};

use crate::Service;
use crate::workspace::{Step, Workspace};
use toolyard_common::calls::CALLERS_PATIENCE;

pub async fn call(service: &Service, call: &ToolCall) -> Reply {
    let tool = Tool::named(&call.tool);
    let answer = match tool.map(|tool| tool.id) {
        _ if call.expired() => Err(Failure::expired_call()),
        Some(ToolId::Delegate) => start::delegate(service, call).await,
        Some(ToolId::RunChecks) => start::run_checks(service, call).await,
        Some(ToolId::ListModels) => list::list_models(service, call).await,
        Some(ToolId::Cleanup) => cleanup::cleanup(service, call).await,
        _ => Err(Failure::unsupported_tool(&call.tool)),
    };
    let mut reply = answer.unwrap_or_else(repos_result::refusal);
    if let Some(Ok(workspace)) = tool.filter(|tool| tool.takes_workspace()).map(|_| arguments_of::<InWorkspace>(call)) {
        reply.data.insert("workspace".to_owned(), workspace.name().into());
    }
    reply
}

fn workspace<'a>(service: &'a Service, call: &'a ToolCall) -> Result<Workspace<'a>, Failure> {
    let name = arguments_of::<InWorkspace>(call)?.name().to_owned();
    Ok(Workspace { service, caller: call.caller(), name, logs_in: true, patience: CALLERS_PATIENCE })
}

/// What to look up in the caller's workspace. All but the first may be empty.
#[derive(Default)]
struct Wanted<'a> {
    repo_path: &'a str,
    revision: &'a str,
    python_env: &'a str,
    new_branch: &'a str,
}

struct Found {
    repository: String,
    commit: String,
    python_env: String,
    is_dirty: bool,
}

async fn inspect(workspace: &Workspace<'_>, call: &ToolCall, wanted: Wanted<'_>) -> Result<Found, Failure> {
    let Wanted { repo_path, revision, python_env, new_branch } = wanted;
    for (name, text) in [("repo_path", repo_path), ("branch", revision), ("python_env", python_env)] {
        if text.contains(char::is_control) {
            return Err(Failure::invalid(format!("`{name}` cannot have a control character.")));
        }
    }
    let mut step = Step::new(
        "looking at the repository",
        include_str!("../../scripts/inspect.sh"),
        &[repo_path, revision, python_env],
    );
    step.variables.push(("NEW_BRANCH", new_branch.to_owned()));
    let slow = |_| {
        Failure::new(Code::WorkspaceStarting, "The workspace did not answer in time, so nothing was done. Try again.")
    };
    let printed =
        tokio::time::timeout(call.may_wait(Duration::from_mins(10)), workspace.printed(step)).await.map_err(slow)??;
    let is_an_id = |id: &str| {
        (revision.is_empty() || [40, 64].contains(&id.len())) && id.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    match printed.split('\0').collect::<Vec<_>>()[..] {
        [repository, commit, python_env, dirty, ""] if is_an_id(commit) => Ok(Found {
            repository: repository.to_owned(),
            commit: commit.to_owned(),
            python_env: python_env.to_owned(),
            is_dirty: !dirty.is_empty(),
        }),
        _ => Err(Failure::new(Code::UnknownRevision, format!("{revision:?} does not name one commit."))),
    }
}

/// Whether the job of a task has ended. One that has been deleted has.
async fn has_ended(service: &Service, owner: &str, job_id: &str, kind: &str) -> Result<bool, Failure> {
    let find = FindOrchestration { owner: owner.to_owned(), job_id: job_id.to_owned(), kind: kind.to_owned() };
    match service.bus.ask(subjects::find_orchestration(), &find).await {
        Ok(found) => {
            Ok(serde_json::from_slice::<Value>(&found.record).is_ok_and(|job| job["completedAtUtc"].is_string()))
        }
        Err(failure) if failure.is(Code::JobNotFound) => Ok(true),
        Err(failure) => Err(failure),
    }
}
