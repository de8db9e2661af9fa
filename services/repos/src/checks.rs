//! `run_checks` as a job: a command on a fresh checkout.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, excerpt, object};

use crate::sandbox::OWN_FOLDER;
use crate::store::Phase;
use crate::task::{Follower, Task, UNTRUSTED, cancelled, seconds};
use crate::workspace::quoted;
use toolyard_common::calls::{TASKS_PATIENCE, persist};

const STDOUT_CHARS: u64 = 15_000;
const STDERR_CHARS: u64 = 5000;

pub async fn run(task: &mut Task<'_>) -> Result<Reply, Failure> {
    let (held, spec, store) = (task.held, task.spec, &task.service.store);
    if !task.is_prepared()
        && let Some(earlier) = held.cancelled.run_until_cancelled(prepare(task)).await.ok_or_else(cancelled)??
    {
        task.note("These checks have passed before, so nothing was run.");
        return Ok(Reply::new("", earlier));
    }
    let sandbox = task.same_sandbox().await?.workspace;
    let ran = task.run_command(&sandbox, &format!("exec sh ~/{OWN_FOLDER}/checks"), "heavy", &mut Echo).await?;
    let (stdout, stderr) =
        (task.tail(&ran, "stdout", STDOUT_CHARS).await?, task.tail(&ran, "stderr", STDERR_CHARS).await?);
    if stdout.1 || stderr.1 {
        task.note(&format!("The output's beginning is left out here. devbox_job_logs has it, under {}.", ran.job_id));
    }
    let (passed, timed_out) = (ran.status() == "succeeded", ran.status() == "timed_out");
    let took =
        if ran.has_started() { ran.unix_ms("completedAtUtc").saturating_sub(ran.unix_ms("startedAtUtc")) } else { 0 };
    let fields = object! {
        "untrusted_content_notice": UNTRUSTED,
        "commit": spec.commit,
        "command": spec.checks.as_ref().map(|checks| &checks.command),
        "exit_code": ran.exit_code(),
        "passed": passed,
        "timed_out": timed_out,
        "oom_killed": ran.oom_killed(),
        "duration_seconds": seconds(took),
        "stdout_tail": stdout.0,
        "stderr_tail": stderr.0,
        "reused": false,
        "image": task.state.image,
        "output_job_id": ran.job_id,
    };
    // A failure shows that an earlier pass cannot be relied on.
    if ran.exit_code().is_some() && !task.state.reuse_key.is_empty() {
        let mut kept = fields.clone();
        kept.extend(
            object! { "reused": true, "reused_from": held.lease.job_id, "passed_at": ran.text("completedAtUtc") },
        );
        let (owner, kept) = (held.lease.owner.parse()?, passed.then(|| Value::Object(kept).to_string()));
        persist(TASKS_PATIENCE, || store.keep_checks(owner, &task.state.reuse_key, held.lease.job, kept.as_deref()))
            .await?;
    }
    let mut reply = match (Code::named(ran.text("errorCode")), passed) {
        (_, true) => Reply::new("", object! {}),
        (Some(code), _) => Failure::new(code, ran.text("error")).into(),
        (None, _) => Failure::new(Code::ExitNonzero, "The checks did not pass.").into(),
    };
    reply.exit_code = ran.exit_code().and_then(|code| code.try_into().ok());
    reply.data.extend(fields);
    if !ran.has_started() && ran.exit_code().is_none() && !timed_out {
        reply.data.extend(object! { "error": ran.text("error") });
    }
    Ok(reply)
}

/// Returns the fields of an earlier pass instead, if that will do.
async fn prepare(task: &mut Task<'_>) -> Result<Option<JsonObject>, Failure> {
    let (spec, checks) = (task.spec, task.spec.checks.clone().unwrap_or_default());
    task.save(Phase::Prepare).await?;
    let ((sandbox, provenance), python_env) = tokio::try_join!(task.start_sandbox(None), task.fetch_python_env())?;
    if !provenance.image.is_empty() {
        let environment = json!([provenance.terms, spec.python_env, python_env.as_ref().map(|env| &env.sha256)]);
        let key = json!([spec.commit, checks.command, provenance.image, environment]);
        (task.state.reuse_key, task.state.image) = (Sha256::digest(key.to_string()).to_vec().into(), provenance.image);
    }
    if checks.reuse {
        let owner = task.held.lease.owner.parse()?;
        let earlier =
            persist(TASKS_PATIENCE, || task.service.store.passed_checks(owner, &task.state.reuse_key)).await?;
        if let Some(fields) = earlier.and_then(|fields| serde_json::from_str(&fields).ok()) {
            return Ok(Some(fields));
        }
    }
    let (folder, ..) = task.check_out(&sandbox.workspace, "", python_env.as_ref()).await?;
    let script = format!("{}exec bash -c -- {}\n", task.entering(&folder), quoted(&checks.command));
    sandbox.workspace.put_file(&format!("{OWN_FOLDER}/checks"), script).await?;
    task.state.folder = folder;
    task.save(Phase::Running).await.map(|()| None)
}

struct Echo;

impl Follower for Echo {
    fn read(&mut self, line: &str) -> Vec<String> {
        vec![excerpt(line, 1000)]
    }

    async fn has_had_enough(&mut self) -> bool {
        false
    }
}
