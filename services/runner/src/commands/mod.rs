//! The commands of this workspace: foreground ones, and jobs until the job service has their end.

mod environment;
mod execution;
mod launch;
mod log;
mod pipe;
mod processes;
mod supervise;
mod terminals;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::JobId;
use toolyard_proto::v1::{CommandSpec, Ending, HeldJob, RunReply, RunRequest};

use self::execution::Execution;
use self::launch::Launcher;
use self::processes::Processes;
use self::terminals::Terminals;
use crate::gate::Attachment;
use crate::state_dir::StateDir;
use crate::sys::{self, Kin, MemoryWatch};

/// How long what is left in a sandbox has to stop by itself, when the sandbox goes to sleep.
const GRACE_BEFORE_SLEEP: Duration = Duration::from_secs(2);

const MAX_STRAYS_NAMED: usize = 10;

pub struct Commands {
    records: PathBuf,
    launcher: Arc<Launcher>,
    executions: Mutex<HashMap<JobId, Arc<Execution>>>,
    pub terminals: Terminals,
    work: TaskTracker,
}

impl Commands {
    /// Ends whatever a lost runner left running, and only then offers its jobs as interrupted.
    pub async fn recover(state: &StateDir, work: TaskTracker, memory: MemoryWatch) -> io::Result<Self> {
        if let Some(family) = state.lost_family() {
            processes::end(Kin::Family(family), Duration::ZERO).await;
        }
        let processes = Processes::start(memory)?;
        state.set_family(processes.family)?;
        let records = state.jobs();
        let files: Vec<_> = fs::read_dir(&records)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        let mut executions = HashMap::new();
        for file in files {
            let id = file.file_stem().and_then(|stem| stem.to_str()?.parse::<JobId>().ok());
            match id.filter(|id| Execution::record_path(&records, id).exists()) {
                Some(id) => drop(executions.entry(id).or_insert_with_key(|id| Execution::recover(&records, id))),
                None => drop(fs::remove_file(file)),
            }
        }
        let launcher = Arc::new(Launcher::new(processes, state.scratch()));
        let terminals = Terminals::new(launcher.clone(), work.clone());
        Ok(Self { records, launcher, executions: Mutex::new(executions), terminals, work })
    }

    /// Runs a foreground command until it ends or the call must be answered. `None` if the id is taken.
    pub async fn run(&self, id: JobId, request: RunRequest, attachment: Arc<Attachment>) -> Option<RunReply> {
        let spec = request.spec.unwrap_or_default();
        let mut shape = request.shape.unwrap_or_default();
        if request.is_probe {
            let execution = Execution::new(&self.records, &id, &spec, &attachment.config);
            execution.capture_for(shape);
            let _cancel_if_dropped = execution.cancellation().clone().drop_guard();
            self.supervise(&execution, spec, attachment);
            execution.ended().await;
            // A cancelled command does not become a job, however much it printed.
            execution.cancel();
            execution.delete_if_ended();
            return Some(execution.answer());
        }
        shape.max_chars = shape.max_chars.min(attachment.config.max_output_chars);
        let execution = self.register(&id, &spec, &attachment)?;
        execution.capture_for(shape);
        self.supervise(&execution, spec, attachment.clone());
        // An executor that dies drops this future. Its command goes on as a job, for the next one to find.
        let _promote_if_dropped = PromoteUnlessAnswered(&execution);
        let patience = request.patience_ms.map_or(Duration::MAX, Duration::from_millis);
        let _ = tokio::time::timeout(patience, attachment.released.run_until_cancelled(execution.ended())).await;
        let reply = execution.answer();
        if reply.job.is_none() {
            self.forget(&id);
        }
        Some(reply)
    }

    pub fn start(&self, id: JobId, spec: CommandSpec, attachment: Arc<Attachment>) {
        let Some(execution) = self.register(&id, &spec, &attachment) else { return };
        // The record comes first: with it on disk, no later runner starts this job again.
        match execution.become_job() {
            Ok(()) => self.supervise(&execution, spec, attachment),
            Err(error) => {
                let code = if error.kind() == io::ErrorKind::StorageFull { Code::DiskFull } else { Code::LaunchFailed };
                let failure = Failure::new(code, format!("The worker cannot store the job's record: {error}."));
                execution.finish(failure.outcome(Ending::NotStarted));
            }
        }
    }

    pub fn get(&self, id: &JobId) -> Option<Arc<Execution>> {
        self.executions.lock().get(id).cloned()
    }

    pub fn jobs(&self) -> Vec<HeldJob> {
        self.executions.lock().values().filter_map(|execution| execution.held_job()).collect()
    }

    pub async fn end_all(&self) {
        self.launcher.is_stopping.store(true, Ordering::Relaxed);
        processes::end(Kin::Family(self.launcher.processes.family), Duration::ZERO).await;
    }

    /// In a sandbox that is stopping.
    pub async fn end_every_process(&self) {
        self.launcher.is_stopping.store(true, Ordering::Relaxed);
        processes::end(Kin::All, GRACE_BEFORE_SLEEP).await;
    }

    /// In a sandbox: the command lines of the first few processes that belong to no running command or probe.
    pub async fn strays(&self) -> Vec<String> {
        let groups = self.launcher.processes.groups();
        let pids = processes::find(Kin::All).await.into_iter();
        let strays = pids.filter(|pid| sys::group_of(*pid).is_some_and(|group| !groups.contains(&group)));
        strays.take(MAX_STRAYS_NAMED).map(|pid| excerpt(&sys::command_line(pid), 100)).collect()
    }

    pub fn any_is_running(&self) -> bool {
        self.terminals.running() > 0 || self.executions.lock().values().any(|execution| !execution.has_ended())
    }

    pub fn forget(&self, id: &JobId) {
        let mut executions = self.executions.lock();
        if executions.get(id).is_some_and(|execution| execution.delete_if_ended()) {
            executions.remove(id);
        }
    }

    fn register(&self, id: &JobId, spec: &CommandSpec, attachment: &Attachment) -> Option<Arc<Execution>> {
        let mut executions = self.executions.lock();
        if executions.contains_key(id) {
            return None;
        }
        let execution = Execution::new(&self.records, id, spec, &attachment.config);
        executions.insert(id.clone(), execution.clone());
        Some(execution)
    }

    fn supervise(&self, execution: &Arc<Execution>, spec: CommandSpec, attachment: Arc<Attachment>) {
        let (execution, launcher, work) = (execution.clone(), self.launcher.clone(), self.work.clone());
        self.work.spawn(async move {
            let outcome = supervise::supervise(&execution, &launcher, spec, &attachment.config, &work).await;
            execution.finish(outcome);
        });
    }
}

struct PromoteUnlessAnswered<'a>(&'a Execution);

impl Drop for PromoteUnlessAnswered<'_> {
    fn drop(&mut self) {
        self.0.promote_unless_answered();
    }
}
