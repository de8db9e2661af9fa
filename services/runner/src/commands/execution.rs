//! One command's state: its output, its end and, once it is a job, its record on disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use toolyard_catalog::capture::Capture;
use toolyard_catalog::{Code, Failure};
use toolyard_proto::v1::*;
use toolyard_proto::{JobId, MAX_HELD_JOB_BYTES, unix_ms};

use super::log::{Log, Reserve};

/// How long a trickle of output is collected before it is handed over as one piece.
const BATCH: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub struct Execution {
    record_path: PathBuf,
    reserve: Reserve,
    state: Mutex<State>,
    output_arrived: Notify,
    ended: CancellationToken,
    cancelled: CancellationToken,
}

struct State {
    job: HeldJob,
    is_job: bool,
    logs: [Log; 2],
    /// Present while a caller waits for a foreground command.
    captures: Option<[Capture; 2]>,
    confinement: Option<Confinement>,
    notices: Vec<String>,
    outcome: Option<Outcome>,
}

impl Execution {
    pub fn new(records: &Path, id: &JobId, spec: &CommandSpec, config: &RunnerConfig) -> Arc<Self> {
        // It is only for showing, so a very long list of arguments can do without its end.
        let mut room = MAX_HELD_JOB_BYTES / 2;
        let fits = |argument: &&String| room.checked_sub(argument.len() + 4).map(|left| room = left).is_some();
        let mut args: Vec<_> = spec.args.iter().take_while(fits).cloned().collect();
        args.extend((args.len() < spec.args.len()).then(|| format!("[{} more]", spec.args.len() - args.len())));
        let spec = CommandSpec { input: String::new(), args, ..spec.clone() };
        let job = HeldJob { id: id.to_string(), spec: Some(spec), started_unix_ms: unix_ms(), ..HeldJob::default() };
        let reserve = Reserve(config.log_reserve.clone().into());
        let logs = log_paths(records, id).map(|path| Log::new(path, config.log_cap_bytes, reserve.clone()));
        Self::with(records, id, job, logs, reserve)
    }

    /// A job of an earlier runner. If its end and its whole log are not on disk, it was interrupted.
    pub fn recover(records: &Path, id: &JobId) -> Arc<Self> {
        let stored = fs::read(Self::record_path(records, id)).unwrap_or_default();
        let record = JobRecord::decode(stored.as_slice()).unwrap_or_default();
        let [stdout, stderr] = log_paths(records, id);
        let (stdout, whole_stdout) = Log::recover(stdout, record.stdout_tail);
        let (stderr, whole_stderr) = Log::recover(stderr, record.stderr_tail);
        let job = HeldJob { id: id.to_string(), ..record.job.unwrap_or_default() };
        let execution = Self::with(records, id, job, [stdout, stderr], Reserve::default());
        let interrupted = || {
            let message = "The workspace's runner was lost while the command ran, and what was left of the command \
                           has been ended. Check what it did before you run it again.";
            Failure::new(Code::Interrupted, message).outcome(Ending::Interrupted)
        };
        let mut state = execution.state.lock();
        state.is_job = true;
        state.outcome = Some(record.outcome.filter(|_| whole_stdout && whole_stderr).unwrap_or_else(interrupted));
        drop(state);
        execution.ended.cancel();
        execution
    }

    fn with(records: &Path, id: &JobId, job: HeldJob, logs: [Log; 2], reserve: Reserve) -> Arc<Self> {
        let state =
            State { job, is_job: false, logs, captures: None, confinement: None, notices: Vec::new(), outcome: None };
        Arc::new(Self {
            record_path: Self::record_path(records, id),
            reserve,
            state: Mutex::new(state),
            output_arrived: Notify::new(),
            ended: CancellationToken::new(),
            cancelled: CancellationToken::new(),
        })
    }

    pub fn record_path(records: &Path, id: &JobId) -> PathBuf {
        records.join(format!("{id}.job"))
    }

    pub fn capture_for(&self, shape: OutputShape) {
        self.state.lock().captures = Some([Capture::new(shape), Capture::new(shape)]);
    }

    pub fn began(&self, pid: u32, confinement: Option<Confinement>, notices: Vec<String>) {
        let mut state = self.state.lock();
        (state.job.pid, state.confinement, state.notices) = (pid, confinement, notices);
    }

    /// What a background process writes after the command has ended is dropped.
    pub fn append(&self, stream: Stream, bytes: &[u8]) {
        let mut state = self.state.lock();
        if state.outcome.is_none() {
            state.logs[stream as usize].append(bytes);
            if let Some(captures) = &mut state.captures {
                captures[stream as usize].append(bytes);
            }
            self.output_arrived.notify_waiters();
        }
    }

    pub fn finish(&self, outcome: Outcome) {
        let mut state = self.state.lock();
        state.outcome = Some(outcome);
        if state.is_job {
            // If this fails, the end is still served from memory; only another crash would lose it.
            let _ = self.save(&mut state);
        }
        self.ended.cancel();
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub fn cancel(&self) {
        self.cancelled.cancel();
    }

    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancelled
    }

    pub fn held_job(&self) -> Option<HeldJob> {
        let state = self.state.lock();
        state.is_job.then(|| state.job.clone())
    }

    pub fn become_job(&self) -> io::Result<()> {
        self.save(&mut self.state.lock())
    }

    /// The reply to a foreground call. A command that still runs, or whose output was cut, becomes a job.
    pub fn answer(&self) -> RunReply {
        let mut state = self.state.lock();
        let ended = state.outcome.is_some();
        let [stdout, stderr] =
            state.captures.take().map(|both| both.map(|capture| capture.shape(ended))).unwrap_or_default();
        let cut = stdout.dropped_chars + stderr.dropped_chars > 0;
        if !ended || (cut && !self.cancelled.is_cancelled()) {
            self.promote(&mut state);
        }
        RunReply {
            outcome: state.outcome.clone(),
            stdout: Some(stdout),
            stderr: Some(stderr),
            job: state.is_job.then(|| state.job.clone()),
            confinement: state.confinement.take(),
            notices: std::mem::take(&mut state.notices),
        }
    }

    pub fn promote_unless_answered(&self) {
        let mut state = self.state.lock();
        if state.captures.take().is_some() {
            self.promote(&mut state);
        }
    }

    fn promote(&self, state: &mut State) {
        state.job.promoted = true;
        // A promoted job is never started again, so it can do without a record.
        let _ = self.save(state);
    }

    fn save(&self, state: &mut State) -> io::Result<()> {
        state.is_job = true;
        state.logs.iter_mut().for_each(Log::keep_on_disk);
        let [stdout_tail, stderr_tail] = state.logs.each_ref().map(|log| state.outcome.is_some().then(|| log.tail()));
        let record =
            JobRecord { job: Some(state.job.clone()), outcome: state.outcome.clone(), stdout_tail, stderr_tail };
        // The end is appended. Protobuf reads the two as one message, and a torn end as no message.
        let file = self
            .reserve
            .spend_if_needed(|| fs::File::options().create(true).write(true).truncate(false).open(&self.record_path))?;
        let end = file.metadata()?.len();
        let bytes = JobRecord { job: record.job.filter(|_| end == 0), ..record }.encode_to_vec();
        self.reserve.spend_if_needed(|| crate::sys::write_all_at(&file, &bytes, end))
    }

    pub fn delete_if_ended(&self) -> bool {
        let state = self.state.lock();
        if state.outcome.is_some() {
            if state.is_job {
                let _ = fs::remove_file(&self.record_path);
            }
            state.logs.iter().for_each(Log::delete);
        }
        state.outcome.is_some()
    }

    /// The log from `offsets` on. Waits up to `wait` for there to be any, and then briefly for more.
    pub async fn read(&self, offsets: [u64; 2], wait: Duration) -> io::Result<ReadReply> {
        let mut deadline = Instant::now() + wait;
        loop {
            let more = self.output_arrived.notified();
            let (pending, piece_is_full) = {
                let state = self.state.lock();
                let streams = || state.logs.iter().zip(offsets);
                (streams().any(|(log, at)| log.total() > at), streams().any(|(log, at)| log.has_full_piece(at)))
            };
            if pending {
                deadline = deadline.min(Instant::now() + BATCH);
            }
            if piece_is_full
                || !matches!(timeout_at(deadline, self.ended.run_until_cancelled(more)).await, Ok(Some(())))
            {
                break;
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        let state = self.state.lock();
        let (stdout, stderr) = (state.logs[0].piece(offsets[0])?, state.logs[1].piece(offsets[1])?);
        let complete = stdout.end() >= state.logs[0].total() && stderr.end() >= state.logs[1].total();
        let outcome = state.outcome.clone().filter(|_| complete);
        Ok(ReadReply { pid: state.job.pid, stdout: Some(stdout), stderr: Some(stderr), outcome })
    }
}

fn log_paths(records: &Path, id: &JobId) -> [PathBuf; 2] {
    ["out", "err"].map(|stream| records.join(format!("{id}.{stream}")))
}
