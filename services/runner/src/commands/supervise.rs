//! Sees one command from its start to its end.

use std::io;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use toolyard_catalog::{Code, Failure};
use toolyard_proto::v1::{CommandSpec, Ending, Outcome, RunnerConfig};

use super::execution::{Execution, Stream};
use super::launch::{Launched, Launcher};
use super::processes::{self, Started};
use crate::sys::{self, Kin, PipeReader};

/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_millis(250);
const GRACE_FOR_A_CANCELLED_JOB: Duration = Duration::from_secs(3);

/// How long the pipes may stay open after the command has exited, as with `> >(tee log)`, before that counts as
/// a background process holding them.
const LAST_WORDS: Duration = Duration::from_millis(50);

const READ_BYTES: usize = 64 << 10;

/// The most that a pipe can hold, by default, whatever its writer asked for.
const MAX_PIPE_BYTES: usize = 1 << 20;

pub async fn supervise(
    execution: &Arc<Execution>,
    launcher: &Launcher,
    spec: CommandSpec,
    config: &RunnerConfig,
    work: &TaskTracker,
) -> Outcome {
    let environment = launcher.environment(&spec, config).await;
    if execution.cancellation().is_cancelled() {
        return cancelled();
    }
    let memory = &launcher.processes.memory;
    let kills_before = memory.kills();
    let Launched { started: Started { mut child, kin, exit }, confinement, scratch: _scratch } =
        match launcher.launch(&spec, config, &environment.variables, !spec.input.is_empty()) {
            Ok(launched) => launched,
            Err(failure) => return failure.outcome(Ending::NotStarted),
        };
    execution.began(child.id(), confinement, environment.problem.iter().cloned().collect());

    let pipes = [
        child.stdout.take().and_then(|end| Some((Stream::Stdout, sys::pipe_reader(end).ok()?))),
        child.stderr.take().and_then(|end| Some((Stream::Stderr, sys::pipe_reader(end).ok()?))),
    ];
    let pipes: Arc<Vec<_>> = Arc::new(pipes.into_iter().flatten().collect());
    // The pump outlives the command if a background process does, which would otherwise die of a closed pipe.
    let mut pump = work.spawn(pump(execution.clone(), pipes.clone()));
    let _feeder = child.stdin.take().and_then(|end| sys::pipe_writer(end).ok()).map(|mut stdin| {
        AbortOnDropHandle::new(tokio::spawn(async move { stdin.write_all(spec.input.as_bytes()).await }))
    });

    let mut outcome = tokio::select! {
        biased;
        Ok(status) = exit => if launcher.is_stopping.load(Ordering::Relaxed) {
            let message = "The workspace was stopped while the command ran. Check what it did before you run it again.";
            Failure::new(Code::Interrupted, message).outcome(Ending::Interrupted)
        } else {
            exited(status, memory.kills() > kills_before)
        },
        () = execution.cancellation().cancelled() => {
            let grace = if execution.held_job().is_some() { GRACE_FOR_A_CANCELLED_JOB } else { GRACE };
            stop(kin, grace, cancelled()).await
        }
        () = sleep(Duration::from_secs(spec.timeout_seconds.into())), if spec.timeout_seconds > 0 => {
            let message = format!("Timed out after {} s; the command and its descendants were ended.", spec.timeout_seconds);
            stop(kin, GRACE, Failure::new(Code::TimedOut, message).outcome(Ending::TimedOut)).await
        }
    };

    let pipes_are_held = timeout(LAST_WORDS, &mut pump).await.is_err();
    if pipes_are_held {
        // On a busy machine the pump may not have had its turn.
        for (stream, pipe) in pipes.iter() {
            let read_once = || copy(execution, *stream, |buffer| sys::read_now(pipe, buffer));
            (0..MAX_PIPE_BYTES / READ_BYTES).take_while(|_| read_once().is_ok_and(|count| count > 0)).count();
        }
    }
    if pipes_are_held || sys::group_has_members(child.id()) {
        outcome.background_pids = processes::find(kin).await;
        outcome.background_pids.truncate(20);
    }
    outcome
}

async fn pump(execution: Arc<Execution>, pipes: Arc<Vec<(Stream, PipeReader)>>) {
    let execution = &execution;
    let pumps = pipes.iter().map(|(stream, pipe)| async move {
        while pipe.readable().await.is_ok() {
            match copy(execution, *stream, |buffer| pipe.try_read(buffer)) {
                // A flood must not keep this thread from other calls.
                Ok(READ_BYTES) => tokio::task::yield_now().await,
                Ok(1..) => tokio::task::consume_budget().await,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => break,
            }
        }
    });
    futures::future::join_all(pumps).await;
}

fn copy(execution: &Execution, stream: Stream, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
    let mut buffer = [0; READ_BYTES];
    let count = read(&mut buffer)?;
    execution.append(stream, &buffer[..count]);
    Ok(count)
}

/// `outcome` is given only if every descendant has ended.
async fn stop(kin: Kin, grace: Duration, outcome: Outcome) -> Outcome {
    match processes::end(kin, grace).await.as_slice() {
        [] => outcome,
        survivors => {
            let message =
                format!("The command was told to stop, but these processes could not be ended: {survivors:?}.");
            Failure::new(Code::Interrupted, message).outcome(Ending::Interrupted)
        }
    }
}

/// The kernel counts kills for the sandbox as a whole, so only a command that was killed itself is said to be the one.
fn exited(status: ExitStatus, oom_killed: bool) -> Outcome {
    let ending = if status.code().is_some() { Ending::Exited } else { Ending::Signalled };
    let mut outcome = match ending {
        _ if oom_killed && sys::was_killed(status) => {
            let advice = "Files in /tmp count too. Use less, as with fewer parallel jobs, or ask for a larger profile.";
            Failure::new(Code::OutOfMemory, format!("Killed at the sandbox's memory limit. {advice}")).outcome(ending)
        }
        Ending::Exited => Outcome { ending: ending.into(), ..Outcome::default() },
        _ => Failure::new(Code::Signalled, format!("Ended by {}.", sys::fatal_signal(status))).outcome(ending),
    };
    if oom_killed && !sys::was_killed(status) {
        outcome.notices.push("While it ran, a process was killed at the sandbox's memory limit.".to_owned());
    }
    Outcome { exit_code: status.code(), signal: sys::signal_of(status), oom_killed, ..outcome }
}

fn cancelled() -> Outcome {
    Failure::new(Code::Cancelled, "Cancelled; the command and its descendants were ended.").outcome(Ending::Cancelled)
}
