//! `execute_sandboxed_code`: take a throwaway, put the tree, run, get the tree, and drop it.

mod pool;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use futures::FutureExt;
use tokio::time::timeout;
use toolyard_catalog::args::RunCode;
use toolyard_catalog::code_result::{self, FAILED, not_run};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, Scope, access, arguments_of, excerpt, object};
use toolyard_common::settings::{Language, Settings};
use toolyard_proto::v1::{
    CommandSpec, Ending, Keep, OutputShape, ResourceClass, RunReply, ToolCall, TreeRequest, TreeTarget,
};

use self::pool::Pool;
use crate::Worker;
use crate::admission::Permit;
use crate::backend::Runtime;
use crate::throwaway::Throwaway;

/// Bounds a call where the detach time does not.
const LONGEST_WAIT: Duration = Duration::from_mins(10);

/// Packing may use this much of the time that the gateway allows past the detach time.
const PACKING_OVERTIME: Duration = Duration::from_secs(6);

pub struct Pools(Vec<Arc<Pool>>);

impl Pools {
    pub fn new(settings: &Settings, runtime: Option<&Runtime>) -> Self {
        let pool = |(name, language)| Some(Arc::new(Pool::new(name, language, runtime?.clone())));
        Self(settings.languages().into_iter().filter_map(pool).collect())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|pool| pool.name.clone()).collect()
    }

    /// How many sandboxes of each language are ready.
    pub fn report(&self) -> JsonObject {
        self.sizes().map(|(name, size)| (name.to_owned(), size.into())).collect()
    }

    pub fn sizes(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|pool| (pool.name.as_str(), pool.len()))
    }

    pub fn keep_warm(&self, worker: &Arc<Worker>) {
        self.0.iter().for_each(|pool| worker.background.spawn_until_stopping(pool.clone().keep_warm(worker.clone())));
    }

    pub fn empty(&self) {
        self.0.iter().for_each(|pool| pool.empty());
    }
}

pub async fn run(worker: &Arc<Worker>, call: &ToolCall) -> Result<Reply, Failure> {
    let (args, began, limits): (RunCode, _, _) = (arguments_of(call)?, Instant::now(), &worker.settings.file.code);
    let patience = call.patience().unwrap_or(limits.timeout() + LONGEST_WAIT);
    let name = code_result::language(&args.language, worker.code.0.iter().map(|pool| &pool.name));
    let pool = worker.code.0.iter().find(|pool| Some(&pool.name) == name);
    let is_open = !worker.draining.load(Ordering::Relaxed) && !worker.intake.stopping().is_cancelled();
    let pool = pool
        .filter(|_| is_open)
        .ok_or_else(|| Failure::new(Code::NotHeld, "The worker takes no such run now. Try again."))?;
    if pool.runtime.backend.isolation().is_none() {
        access::may_use_host(call.caller(), Scope::Exec)?;
    }
    let archive = match decode(args.workdir_tar.as_deref().unwrap_or_default()) {
        Ok(archive) => archive,
        Err(error) => {
            return Ok(not_run(
                "failed to decode workdir_tar:",
                Failure::invalid(format!("It is not base64 ({error}).")),
                0,
            ));
        }
    };
    // What is left after this is for the program.
    let ready_by = patience.saturating_sub(limits.timeout()).max(patience / 2);
    let _permit = admit(worker, pool, call, ready_by).await?;

    if let Some(cause) = pool.runtime.backend.isolation().and_then(|isolation| isolation.refusal()) {
        return Ok(not_run(
            FAILED,
            Failure::new(Code::IsolationUnavailable, format!("Nothing was run, because {cause}.")),
            1,
        ));
    }
    let warm = pool.take();
    let was_warm = warm.is_some();
    crate::metrics::count_code_run(&pool.name, was_warm);
    let make_ready = async {
        let sandbox = match warm {
            Some(sandbox) => sandbox,
            None => pool.make(worker).await.map_err(|error| {
                Failure::new(Code::IsolationUnavailable, format!("No sandbox could be started: {error:#}."))
            })?,
        };
        let files =
            [(pool.language.file.clone().unwrap_or_default(), source(&pool.language, &args.code).into())].into();
        sandbox
            .link
            .put_tree(TreeTarget { max_bytes: limits.max_input(), files, ..TreeTarget::default() }, archive.into())
            .await?;
        Ok(sandbox)
    };
    let slow = "The sandbox was not ready in time, as while its image is pulled or its language prepared. Nothing was run; try again shortly.";
    let sandbox = timeout(ready_by.saturating_sub(began.elapsed()), make_ready).await;
    let sandbox: Throwaway = match sandbox.unwrap_or_else(|_| Err(Failure::new(Code::WorkspaceStarting, slow))) {
        Ok(sandbox) => sandbox,
        Err(failure) => return Ok(not_run(FAILED, failure, 1)),
    };
    sandbox.passage.iter().for_each(|passage| passage.set_tenant(&call.caller().id, ""));

    let seconds = limits.timeout().min(patience.saturating_sub(began.elapsed())).as_secs().max(1);
    let timeout_seconds = u32::try_from(seconds).unwrap_or(u32::MAX);
    let spec = CommandSpec {
        shell_line: command(pool),
        input: args.stdin.unwrap_or_default(),
        timeout_seconds,
        ..CommandSpec::default()
    };
    let shape = OutputShape { keep: Keep::BothEnds.into(), max_chars: limits.max_output(), max_lines: 0 };
    let mut reply = match sandbox.run(spec, shape).await.and_then(|ran| describe(ran, seconds)) {
        Ok(reply) => reply,
        Err(failure) if failure.is(Code::OutOfMemory) => {
            let mut reply = not_run(FAILED, failure, 137);
            reply.data.extend(object! { "oom_killed": true });
            return Ok(reply);
        }
        Err(failure) => return Ok(not_run(FAILED, failure, 1)),
    };
    reply.data.extend(object! { "language": pool.name, "site": worker.site.id.as_str(), "warm": was_warm });
    sandbox.passage.iter().filter_map(|passage| passage.refusals_since(began)).for_each(|notice| reply.note(&notice));
    if reply.data["timed_out"] == false {
        let time_left = (patience + PACKING_OVERTIME).saturating_sub(began.elapsed());
        add_artifacts(&mut reply, &sandbox, pool, worker, time_left).await;
    } else if seconds < limits.timeout().as_secs() {
        reply.note("No call may last longer; run long programs with devbox_exec_start.");
    }
    Ok(reply)
}

async fn admit(worker: &Worker, pool: &Pool, call: &ToolCall, limit: Duration) -> Result<Permit, Failure> {
    if call.only_if_room && pool.runtime.backend.isolation().is_some_and(|isolation| !isolation.is_cleared()) {
        return Err(Failure::new(Code::Busy, "The worker is not ready for runs, so nothing was run."));
    }
    let slot = worker.admission.acquire_in_foreground(call.owner()?, ResourceClass::Light, limit);
    let permit = if call.only_if_room { slot.now_or_never() } else { Some(slot.await) };
    let busy = || Failure::new(Code::Busy, "No worker has a free slot, so nothing was run.");
    permit.and_then(Result::ok).ok_or_else(busy)
}

/// Line breaks and missing padding have only one meaning.
fn decode(text: &str) -> Result<Vec<u8>, base64::DecodeError> {
    let compact: Vec<_> =
        text.trim_end().trim_end_matches('=').bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    BASE64_STANDARD_NO_PAD.decode(compact)
}

/// Each part begins on a line of its own.
fn source(language: &Language, code: &str) -> String {
    let mut source = String::new();
    for part in
        [language.prefix_code.as_str(), code, &language.postfix_code].into_iter().filter(|part| !part.is_empty())
    {
        if !source.is_empty() && !source.ends_with('\n') {
            source.push('\n');
        }
        source.push_str(part);
    }
    source
}

fn command(Pool { language, runtime, .. }: &Pool) -> String {
    // A host has no cgroup to give, so there each process is limited by itself.
    let memory = runtime.profile.memory().filter(|_| runtime.backend.isolation().is_none());
    let limit = memory.map(|bytes| format!("ulimit -d {} || exit\n", bytes >> 10));
    let build = language
        .build
        .as_ref()
        .filter(|build| !build.trim().is_empty())
        .map(|build| format!("{{ {build}\n}} < /dev/null || exit\n"));
    [limit, build, language.run.clone()].into_iter().flatten().collect()
}

fn describe(ran: RunReply, seconds: u64) -> Result<Reply, Failure> {
    let (outcome, stdout, mut stderr) =
        (ran.outcome.unwrap_or_default(), ran.stdout.unwrap_or_default(), ran.stderr.unwrap_or_default());
    let timed_out = outcome.ending() == Ending::TimedOut;
    let (exit_code, summary) = match (outcome.ending(), outcome.exit_code, outcome.signal) {
        (Ending::TimedOut, ..) => {
            // Both are Codebox's.
            stderr.text.push_str("\nExecution timed out");
            (1, format!("Timed out after {seconds} s."))
        }
        (Ending::Exited, Some(code), _) => (code, format!("Exited with code {code}.")),
        (Ending::Signalled, _, Some(signal)) => (signal.saturating_add(128), format!("Ended by signal {signal}.")),
        _ => return Err(Failure::new(Code::LaunchFailed, excerpt(&outcome.error, 500))),
    };
    let data = object! { "success": true, "exit_code": exit_code, "timed_out": timed_out, "oom_killed": outcome.oom_killed, "untrusted": true };
    let mut reply = Reply { exit_code: Some(exit_code).filter(|_| !timed_out), ..Reply::new(summary, data) };
    if outcome.oom_killed {
        reply.note("A process was killed at the sandbox's memory limit.");
    }
    toolyard_catalog::command_result::note_cuts(&mut reply, &stdout, &stderr);
    Ok(Reply { stdout: Some(stdout.text), stderr: Some(stderr.text), ..reply })
}

/// Whatever goes wrong here, the program's output and exit code stay.
async fn add_artifacts(reply: &mut Reply, sandbox: &Throwaway, pool: &Pool, worker: &Worker, limit: Duration) {
    let request = TreeRequest {
        exclude: pool
            .language
            .exclude
            .clone()
            .unwrap_or_else(|| pool.language.file.iter().map(|file| format!("/{file}")).collect()),
        max_bytes: worker.settings.file.code.max_artifacts(),
        // More than this takes a sparse file.
        max_unpacked_bytes: pool.runtime.profile.scratch() * 2,
        ..TreeRequest::default()
    };
    let slow = |_| Err(Failure::new(Code::TimedOut, "packing them took too long"));
    match timeout(limit, sandbox.link.get_tree(request)).await.unwrap_or_else(slow) {
        Ok((archive, report)) => {
            let left_out: Vec<_> = report.left_out.iter().take(20).map(|path| excerpt(path, 200)).collect();
            reply.data.extend(object! { "artifacts_tar": BASE64_STANDARD.encode(archive), "not_in_artifacts": left_out, "not_in_artifacts_count": report.left_out_count });
        }
        Err(failure) => {
            let what = if failure.is(Code::LimitExceeded) {
                "artifacts size exceeds limit"
            } else {
                "artifacts cannot be packed"
            };
            let error = format!("{what}: {}", excerpt(&failure.message, 300));
            reply.fail(failure.code());
            reply.note(&format!("Its output is here, but not its files, as {error}."));
            reply.data.extend(object! { "success": false, "error": format!("{FAILED} {error}") });
        }
    }
}
