//! `delegate_task` and `run_checks`: check what was asked, store the job, and wait for it as long as a call may.

use std::time::{Duration, Instant};

use prost::Message;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use toolyard_catalog::args::{DelegateTask, RunChecks, TaskOptions};
use toolyard_catalog::repos_result::with_fields;
use toolyard_catalog::{Code, Failure, JsonObject, Reply, arguments_of, excerpt, object};
use toolyard_common::data_dir;
use toolyard_proto::v1::{AgentSpec, ChecksSpec, FindOrchestration, SubmitOrchestration, TaskSpec, ToolCall};
use toolyard_proto::{subjects, unix_ms};

use super::{Found, Wanted, inspect, workspace};
use crate::delegation::{PREAMBLE, branch_of};
use crate::{CHECKS, DELEGATION, Service, models};
use toolyard_common::calls::{CALLERS_PATIENCE, persist, succeeded};

pub async fn delegate(service: &Service, call: &ToolCall) -> Result<Reply, Failure> {
    let (args, began): (DelegateTask, _) = (arguments_of(call)?, Instant::now());
    if args.task.trim().is_empty() {
        return Err(Failure::invalid("`task` must say what to do."));
    }
    let model = args.model.as_deref().map(str::trim).or(service.settings.file.default_model().map(String::as_str));
    let model = model.unwrap_or_default().to_owned();
    let (workspace, id) = (workspace(service, call)?, new_id());
    let wanted = Wanted {
        repo_path: &args.repository.repo_path,
        revision: "HEAD",
        python_env: args.options.python_env.as_deref().unwrap_or_default(),
        new_branch: &branch_of(&id),
    };
    let found = inspect(&workspace, call, wanted).await?;
    models::named(&service.settings, &model)?;
    let agent = AgentSpec {
        model,
        prompt: format!("{}{}", if args.preamble { PREAMBLE } else { "" }, args.task),
        max_turns: args.max_turns.try_into().unwrap_or(u32::MAX),
        has_guide: args.use_executor_guide,
    };
    let spec = TaskSpec { id, agent: Some(agent), ..spec(call, workspace.name, found, args.timeout_minutes, 240.0) };
    submit_and_wait(service, call, &spec, &args.task, &args.options, began).await
}

pub async fn run_checks(service: &Service, call: &ToolCall) -> Result<Reply, Failure> {
    let (args, began): (RunChecks, _) = (arguments_of(call)?, Instant::now());
    let revision = args.branch.trim();
    if revision.is_empty() || revision.starts_with('-') {
        return Err(Failure::invalid("`branch` must name a branch or a commit, and cannot begin with a dash."));
    }
    if args.command.trim().is_empty() || args.command.contains('\0') {
        return Err(Failure::invalid("`command` must be a shell line, with no NUL character."));
    }
    let (workspace, python_env) = (workspace(service, call)?, args.options.python_env.as_deref().unwrap_or_default());
    let wanted = Wanted { repo_path: &args.repository.repo_path, revision, python_env, new_branch: "" };
    let found = inspect(&workspace, call, wanted).await?;
    let checks = Some(ChecksSpec { command: args.command.clone(), reuse: args.reuse });
    let spec = TaskSpec { id: new_id(), checks, ..spec(call, workspace.name, found, args.timeout_minutes, 60.0) };
    submit_and_wait(service, call, &spec, &args.command, &args.options, began).await
}

fn new_id() -> String {
    let random = hex::encode(&Sha256::digest(data_dir::random_secret())[..3]);
    format!("{}-{random}", chrono::Utc::now().format("%Y%m%d-%H%M%S"))
}

#[expect(clippy::cast_possible_truncation, reason = "it is at most four hours")]
fn spec(call: &ToolCall, workspace: String, found: Found, minutes: f64, max_minutes: f64) -> TaskSpec {
    let notes = [
        (minutes > max_minutes).then(|| format!("timeout_minutes is lowered to {max_minutes}, the limit.")),
        found.is_dirty.then(|| "The repository has uncommitted changes, which are left out.".to_owned()),
    ];
    TaskSpec {
        principal: call.principal.clone(),
        asked_unix_ms: unix_ms(),
        workspace,
        repository: found.repository,
        python_env: found.python_env,
        commit: found.commit,
        timeout_seconds: (minutes.min(max_minutes) * 60.0).ceil() as u32,
        notes: notes.into_iter().flatten().collect(),
        ..TaskSpec::default()
    }
}

async fn submit_and_wait(
    service: &Service,
    call: &ToolCall,
    spec: &TaskSpec,
    title: &str,
    options: &TaskOptions,
    began: Instant,
) -> Result<Reply, Failure> {
    let kind = if spec.agent.is_some() { DELEGATION } else { CHECKS };
    // These two are stored: what goes into them must not change.
    let mut asked: JsonObject = arguments_of(call)?;
    asked.insert("workspace".to_owned(), spec.workspace.as_str().into());
    asked.sort_keys();
    let name = Sha256::digest(options.idempotency_key.as_ref().unwrap_or(&call.id));
    let job = SubmitOrchestration {
        principal: call.principal.clone(),
        kind: kind.to_owned(),
        spec: spec.encode_to_vec().into(),
        title: excerpt(title.trim(), 200),
        task_id: format!("{kind}-{}", hex::encode(&name[..12])),
        operation_id: kind.to_owned(),
        fingerprint: hex::encode(Sha256::digest(Value::Object(asked).to_string())),
    };
    let submit = || async { succeeded(service.bus.ask(subjects::submit_orchestration(), &job).await?.into()) };
    let submitted =
        persist(CALLERS_PATIENCE, submit).await.map_err(|failure| match failure.is(Code::OperationConflict) {
            true => Failure::new(
                Code::OperationConflict,
                "That idempotency_key was used for another request. Use a new one.",
            ),
            false => failure,
        })?;
    let job_id = submitted.data.get("job_id").and_then(Value::as_str).unwrap_or_default().to_owned();
    if submitted.data.get("job").is_some_and(|job| job["status"] == "result_expired") {
        return Err(Failure::new(Code::JobNotFound, submitted.summary));
    }
    // From here on the job exists, so whatever goes wrong, the caller gets its id.
    let id = register(service, call, &job_id, kind).await;
    let record = wait(service, call, &job_id, began).await;
    let mut reply = match record.as_ref().filter(|record| record["completedAtUtc"].is_string()) {
        Some(record) => ended(record, kind),
        None => {
            let summary = format!(
                "It goes on as the job {job_id}. Wait for it with devbox_job_status and wait_seconds, which then has the \
                 result in data.{kind}. devbox_job_logs shows its progress."
            );
            let phase = record.as_ref().and_then(|record| record[kind]["phase"].as_str()).unwrap_or("queued");
            let fields = object! { "status": "running", "phase": phase, "job_id": job_id, "task_id": id };
            with_fields(Reply::new(summary, object! { "status": "running" }), fields)
        }
    };
    reply.data.extend(object! { "job_id": job_id });
    reply.data.extend(
        options
            .idempotency_key
            .as_ref()
            .and(submitted.data.get("replayed"))
            .map(|was| ("replayed".to_owned(), was.clone())),
    );
    Ok(reply)
}

/// So that it is listed, and safe from cleanup, before a replica has room for it. Returns its id, which for a repeated
/// call is the first one's.
async fn register(service: &Service, call: &ToolCall, job_id: &str, kind: &str) -> Option<String> {
    let find = FindOrchestration { owner: call.caller().id.clone(), job_id: job_id.to_owned(), kind: kind.to_owned() };
    let found = service.bus.ask(subjects::find_orchestration(), &find).await.ok()?;
    let spec = TaskSpec::decode(found.spec).ok()?;
    let _ = service.store.add_task(found.job, job_id, &spec).await;
    Some(spec.id)
}

/// The job's record as it was last seen.
async fn wait(service: &Service, call: &ToolCall, job_id: &str, began: Instant) -> Option<Value> {
    let mut last = None;
    loop {
        let seconds = call.may_wait(Duration::MAX).saturating_sub(began.elapsed()).as_secs().min(60);
        let asked = json!({ "job_id": job_id, "wait_seconds": seconds });
        let status = persist(CALLERS_PATIENCE, || service.bus.job_tool(call.caller(), "devbox_job_status", &asked));
        let Some(Ok(record)) = service.tasks.stopping().run_until_cancelled(status).await else { return last };
        let record = last.insert(Value::Object(record));
        if seconds == 0 || record["completedAtUtc"].is_string() {
            return last;
        }
    }
}

fn ended(record: &Value, kind: &str) -> Reply {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    // A job that ended without this service has only its phase, or nothing.
    let fields = record[kind].as_object().filter(|fields| !fields.contains_key("phase")).cloned();
    let fields =
        fields.unwrap_or_else(|| object! { "error": record["error"], "task_id": record[kind]["task_id"], "notes": [] });
    let mut reply = match (Code::named(&text(&record["errorCode"])), fields.get("branch")) {
        (Some(code), _) => Failure::new(code, text(&record["error"])).into(),
        (None, Some(branch)) => {
            Reply::new(format!("The agent has finished, and its work is on {}.", text(branch)), object! {})
        }
        (None, None) if fields.contains_key("reused_from") => {
            Reply::new("The checks passed before, and were not run again.", object! {})
        }
        (None, None) => Reply::new("The checks passed.", object! {}),
    };
    reply.exit_code = fields.get("exit_code").and_then(Value::as_i64).and_then(|code| code.try_into().ok());
    with_fields(reply, fields)
}
