//! `delegate_task` as a job: wait for the model, fill a sandbox, run the harness, and seal what it leaves.

mod status;
mod transcript;

use std::fmt::Write;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use toolyard_catalog::{Code, Failure, Reply, object};
use toolyard_common::data_dir;
use toolyard_common::lifecycle::Backoff;
use toolyard_common::settings::{Harness, Model};
use toolyard_proto::v1::{AcquireSandbox, AgentSpec};
use toolyard_proto::{PROXY_ADDRESS, millis};

use self::status::judge;
use self::transcript::Transcript;
use crate::git::{Layout, Sealed, Sealing, Source};
use crate::sandbox::{OWN_FOLDER, WITH_LOCAL_PROGRAMS};
use crate::store::{Phase, Store, Usage};
use crate::task::{Follower, Ran, Task, UNTRUSTED, cancelled, seconds};
use crate::workspace::{Workspace, quoted};
use crate::{metrics, models};
use toolyard_common::calls::{TASKS_PATIENCE, persist};

pub const PREAMBLE: &str = include_str!("preamble.md");
const GUIDE: &str = include_str!("guide.md");

/// A harness that has been refused for its budget gets this long to end by itself.
const AFTER_THE_BUDGET: Duration = Duration::from_secs(10);

/// For the meter to notice that a stopped agent's request has no reader.
const LAST_REQUESTS_WITHIN: Duration = Duration::from_secs(8);

pub fn branch_of(id: &str) -> String {
    format!("agent/{id}")
}

/// How its commit's message begins.
pub fn subject_of(id: &str) -> String {
    format!("delegate_task {id} ")
}

pub async fn run(task: &mut Task<'_>) -> Result<Reply, Failure> {
    let (held, spec, file) = (task.held, task.spec, &task.service.settings.file);
    let agent = spec.agent.clone().unwrap_or_default();
    // One that has been taken out of toolyard.toml since must not cost a prepared task its work.
    let model = models::named(&task.service.settings, &agent.model);
    let harness = model.as_ref().ok().and_then(|model| file.harness(model.harness())).unwrap_or_default();
    let mut source = None;
    if !task.is_prepared() {
        let prepared = held.cancelled.run_until_cancelled(prepare(task, &agent, model?, &harness)).await;
        source = Some(prepared.ok_or_else(cancelled)??);
    }
    let sandbox = task.same_sandbox().await?.workspace;
    let format = harness.output.unwrap_or_default();
    let mut watch = Watch {
        transcript: Transcript::new(format, agent.max_turns.into()),
        store: &task.service.store,
        id: &spec.id,
        refused_at: None,
    };
    let ran = task.run_command(&sandbox, &format!("exec sh ~/{OWN_FOLDER}/agent"), "light", &mut watch).await?;
    task.save(Phase::Seal).await?;

    let began = Instant::now();
    let sealed = seal(task, &sandbox, source, &ran, &agent.model).await;
    let seal_ms = millis(began.elapsed());
    let usage = final_usage(task).await?;
    let (status, failure) = judge(&ran, &watch.transcript, format, &usage, held.cancelled.is_cancelled());
    metrics::DELEGATIONS.add([&agent.model, if status.starts_with("error_") { "error" } else { &status }], 1);
    let report = match watch.transcript.report {
        Some(report) => report,
        None => [task.tail(&ran, "stdout", 2000).await?.0, task.tail(&ran, "stderr", 2000).await?.0]
            .join("\n")
            .trim()
            .to_owned(),
    };
    let (branch, began) = (branch_of(&spec.id), task.state.began_unix_ms);
    let mut fields = object! {
        "untrusted_content_notice": UNTRUSTED,
        "branch": null,
        "status": status,
        "exit_code": ran.exit_code(),
        "oom_killed": ran.oom_killed(),
        "num_turns": watch.transcript.turns,
        "wait_seconds": seconds(began.saturating_sub(spec.asked_unix_ms)),
        "wall_seconds": seconds(ran.unix_ms("completedAtUtc").saturating_sub(began) + seal_ms),
        "usage": usage,
        "agent_report": report,
        "model": agent.model,
        "base": spec.commit,
        "prepare_ms": task.state.prepare_ms,
        "seal_ms": seal_ms,
        "output_job_id": ran.job_id,
    };
    let saved = sealed.and_then(|(Sealed { commit, diff_stat, diff, notes }, delivered)| {
        notes.iter().for_each(|note| task.note(note));
        fields.extend(object! { "diff_stat": diff_stat, "diff": diff });
        delivered.map(|()| commit)
    });
    let failure = match saved {
        Ok(commit) if spec.upstream_job != 0 => {
            fields.extend(object! { "commit": commit });
            failure.map(|(code, cause)| Failure::new(code, cause))
        }
        Ok(commit) => {
            held.log(&format!("The status is {status}, and the work is on {branch}."));
            let next_steps = format!(
                "Read the diff, and test it with run_checks on {branch}. To take it: git merge --no-ff {branch}. \
                 Then, or to drop it, call cleanup_delegation."
            );
            fields.extend(object! { "branch": branch, "commit": commit, "next_steps": next_steps });
            failure.map(|(code, cause)| Failure::new(code, format!("{cause} The work so far is on {branch}.")))
        }
        Err(mut failure) => {
            failure.message = format!("The agent's work could not be saved. {}", failure.message);
            fields.extend(object! { "error": failure.message });
            Some(failure)
        }
    };
    let mut reply = failure.map_or_else(|| Reply::new("", object! {}), Reply::from);
    reply.data.extend(fields);
    Ok(reply)
}

async fn prepare(
    task: &mut Task<'_>,
    agent: &AgentSpec,
    model: &Model,
    harness: &Harness,
) -> Result<(Source, Layout), Failure> {
    let (service, lease) = (task.service, &task.held.lease);
    while !persist(Duration::MAX, || service.store.take_place(lease, &agent.model, model.max_agents())).await? {
        task.note(&format!("Waiting for one of the {} places of {}.", model.max_agents(), agent.model));
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    task.save(Phase::Backend).await?;
    models::make_ready(service, &agent.model, model, &mut |note| task.note(note)).await?;
    task.begin();
    task.save(Phase::Prepare).await?;
    let ((sandbox, _), python_env) =
        tokio::try_join!(task.start_sandbox(harness.install.as_deref()), task.fetch_python_env())?;
    let (folder, source, layout) =
        task.check_out(&sandbox.workspace, &branch_of(&task.spec.id), python_env.as_ref()).await?;

    let (began, token) = (Instant::now(), format!("abx-{}", data_dir::random_secret()));
    let variables = [
        ("ANTHROPIC_BASE_URL", format!("http://{PROXY_ADDRESS}")),
        ("ANTHROPIC_AUTH_TOKEN", token.clone()),
        ("TASK_MODEL", model.model_name.as_ref().unwrap_or(&agent.model).clone()),
        ("TASK_MAX_TURNS", agent.max_turns.to_string()),
    ];
    let mut script = format!("{WITH_LOCAL_PROGRAMS}{}", task.entering(&folder));
    for (name, value) in harness.env.iter().map(|(name, value)| (name.as_str(), value.clone())).chain(variables) {
        let _ = writeln!(script, "export {name}={}", quoted(&value));
    }
    let _ = writeln!(
        script,
        "exec \"$SHELL\" -c {} < ~/{OWN_FOLDER}/prompt",
        quoted(harness.run.as_deref().unwrap_or_default())
    );
    let mut files = vec![(format!("{OWN_FOLDER}/agent"), script)];
    let mut prompt = agent.prompt.clone();
    match harness.guide.clone().filter(|_| agent.has_guide) {
        Some(path) => files.push((path, GUIDE.to_owned())),
        None if agent.has_guide => prompt = format!("{GUIDE}\n{prompt}"),
        None => {}
    }
    files.push((format!("{OWN_FOLDER}/prompt"), prompt));
    let puts = files.iter().map(|(path, content)| sandbox.workspace.put_file(path, content.clone()));
    futures::future::try_join_all(puts.collect::<Vec<_>>()).await?;
    let hash = Sha256::digest(token);
    persist(TASKS_PATIENCE, || service.store.admit_token(lease, &hash, &sandbox.placement, model.token_budget()))
        .await?;
    task.state.prepare_ms += millis(began.elapsed());
    task.state.folder = folder;
    task.save(Phase::Running).await.map(|()| (source, layout))
}

struct Watch<'a> {
    transcript: Transcript,
    store: &'a Store,
    id: &'a str,
    refused_at: Option<Instant>,
}

impl Follower for Watch<'_> {
    fn read(&mut self, line: &str) -> Vec<String> {
        self.transcript.read(line)
    }

    async fn has_had_enough(&mut self) -> bool {
        if self.transcript.is_past_its_turns() {
            return true;
        }
        let is_refused = self.store.usage(self.id).await.is_ok_and(|usage| usage.spent_budget.is_some());
        is_refused && self.refused_at.get_or_insert_with(Instant::now).elapsed() >= AFTER_THE_BUDGET
    }
}

/// And delivers it, which is the inner result.
async fn seal(
    task: &Task<'_>,
    sandbox: &Workspace<'_>,
    source: Option<(Source, Layout)>,
    ran: &Ran,
    model: &str,
) -> Result<(Sealed, Result<(), Failure>), Failure> {
    let (spec, callers, folder) = (task.spec, task.callers_workspace(), &task.state.folder);
    let fetch = || async {
        let source = task.fetch_source(false).await?;
        let layout = source.unpack(&task.service.settings).await?;
        Ok((source, layout))
    };
    let (source, layout) = match source {
        Some(kept) => kept,
        None => insist(task, |_| true, fetch).await?,
    };
    let in_checkout = spec.python_env.strip_prefix(&spec.repository).map(|rest| format!("{folder}{rest}"));
    let how = Sealing {
        sandbox,
        folder,
        python_env: in_checkout.as_deref().unwrap_or(&spec.python_env),
        layout: &layout,
        id: &spec.id,
        message: &format!("{}({model})", subject_of(&spec.id)),
        unix_seconds: ran.unix_ms("completedAtUtc") / 1000,
        from_scratch: false,
    };
    let sealed = match source.seal(&how).await {
        Ok(sealed) => sealed,
        // The agent may have wrecked its home, or left processes that keep others from starting.
        Err(_) => {
            let how = Sealing { from_scratch: true, ..how };
            let again = || async {
                task.sandbox(AcquireSandbox { halt: true, ..AcquireSandbox::default() }).await?;
                source.seal(&how).await
            };
            let may_pass = |failure: &Failure| failure.is(Code::WorkspaceUnavailable) || failure.is(Code::Interrupted);
            insist(task, may_pass, again).await?
        }
    };
    let branch = branch_of(&spec.id);
    let deliver = || async {
        if spec.upstream_job == 0 {
            return source.deliver(&callers, &spec.repository, &branch, &sealed.commit).await;
        }
        let pack = source.pack_of(&sealed.commit).await?;
        task.service.store.keep_commit(spec.upstream_job, &sealed.commit, &spec.commit, &pack).await
    };
    let delivered = insist(task, |_| true, deliver).await;
    Ok((sealed, delivered))
}

/// Finished work is at stake, so the cause goes in the log, where someone may see it and mend it in time.
async fn insist<T, Step>(
    task: &Task<'_>,
    may_pass: impl Fn(&Failure) -> bool,
    step: impl Fn() -> Step,
) -> Result<T, Failure>
where
    Step: Future<Output = Result<T, Failure>>,
{
    let (began, mut backoff, mut last) = (Instant::now(), Backoff::up_to(Duration::from_secs(5)), String::new());
    let was_cancelled = task.held.cancelled.is_cancelled();
    loop {
        let goes_on = |failure: &Failure| {
            may_pass(failure) && began.elapsed() < TASKS_PATIENCE && task.held.cancelled.is_cancelled() == was_cancelled
        };
        match step().await {
            Err(failure) if goes_on(&failure) => {
                if std::mem::replace(&mut last, failure.code().to_owned()) != last {
                    task.held
                        .log(&format!("The work is not saved yet; trying again for ten minutes. {}", failure.message));
                }
                backoff.pause().await;
            }
            done => return done,
        }
    }
}

async fn final_usage(task: &Task<'_>) -> Result<Usage, Failure> {
    let began = Instant::now();
    loop {
        let usage = persist(Duration::MAX, || task.service.store.usage(&task.spec.id)).await?;
        if usage.in_progress == 0 || began.elapsed() > LAST_REQUESTS_WITHIN {
            return Ok(usage);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
