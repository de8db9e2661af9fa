//! Sees a job through: waits for a slot, claims it, starts it, carries its log and its end to the job service, and
//! only then lets the runner forget it.
//!
//! Every step is harmless to repeat, so after any failure, here or in an earlier executor, the steps begin again
//! at the claim. A job cannot start twice: a claim allows a start only under the runner store of the first claim,
//! that store has a record from before the start until after the end is committed, and a claim after that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::bus::BusError;
use toolyard_common::lifecycle::Backoff;
use toolyard_common::telemetry::traces::Span;
use toolyard_proto::v1::*;
use toolyard_proto::{JobId, MAX_LOG_PIECE_BYTES, MAX_LOG_TAIL_BYTES, millis, unix_ms};

use crate::Worker;
use crate::admission::{Lane, Permit};
use crate::backend::Purpose;
use crate::link::{Link, in_time, traced};
use crate::workspace::{Dock, Workspace};

/// A job that ends within this time needs only one report.
const FIRST_REPORT_WITHIN: Duration = Duration::from_millis(200);
const READ_WAIT: Duration = Duration::from_secs(30);

/// A runner hands over less than a full piece at most five times a second, and a lying one gains nothing by more.
const LEAST_BETWEEN_READS: Duration = Duration::from_millis(50);

/// After this, with no more of its log arriving, a sandbox that has not ended a job is stopped. A link that has died
/// silently is noticed sooner.
const OBEY_A_CANCEL_WITHIN: Duration = Duration::from_secs(45);
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// Failures to reach the runner before a job that has not started fails with the cause.
const LINK_ATTEMPTS: u32 = 3;

/// What others can see of a job that is being followed.
pub struct Tracking {
    pub dock: Arc<Dock>,
    /// Cancelled once the job service has the job.
    pub claimed: CancellationToken,
    pub done: CancellationToken,
    /// The furthest phase that has been heard of.
    phase: watch::Sender<JobPhase>,
    in_touch: AtomicBool,
    /// It was first heard of from the runner.
    pub was_found: AtomicBool,
}

impl Tracking {
    /// Whether the runner is known to have the job, which is what renews its lease.
    pub fn is_in_touch(&self) -> bool {
        self.in_touch.load(Ordering::Relaxed)
    }

    /// Cancels the job without the job service's asking.
    pub fn cancel(&self) {
        self.learn(JobPhase::CancelRequested);
    }

    fn learn(&self, phase: JobPhase) {
        self.phase.send_if_modified(|known| phase > std::mem::replace(known, phase.max(*known)));
    }

    fn phase(&self) -> JobPhase {
        *self.phase.borrow()
    }

    async fn passes(&self, phase: JobPhase) {
        let _ = self.phase.subscribe().wait_for(|known| *known > phase).await;
    }
}

/// The sole right to follow a job.
pub struct Tracked {
    workspace: Arc<Workspace>,
    id: JobId,
    tracking: Arc<Tracking>,
    since: Instant,
}

impl Tracked {
    pub fn new(workspace: &Arc<Workspace>, id: &JobId, dock: Arc<Dock>) -> Option<Self> {
        let mut tracked = workspace.tracked.lock();
        if tracked.contains_key(id) {
            return None;
        }
        let [claimed, done] = [(); 2].map(|()| CancellationToken::new());
        let tracking = Arc::new(Tracking {
            dock,
            claimed,
            done,
            phase: watch::Sender::default(),
            in_touch: AtomicBool::new(false),
            was_found: AtomicBool::new(false),
        });
        tracked.insert(id.clone(), tracking.clone());
        Some(Self { workspace: workspace.clone(), id: id.clone(), tracking, since: Instant::now() })
    }

    /// Tells a command's caller what happened around it.
    pub async fn complete(&self, outcome: &mut Outcome) {
        self.workspace.explain(&self.tracking.dock, self.since, outcome).await;
        outcome.notices.truncate(3);
        outcome.background_pids.truncate(1000);
        for text in outcome.notices.iter_mut().chain([&mut outcome.error, &mut outcome.error_code]) {
            *text = excerpt(text, 4000);
        }
        outcome.notices.extend(self.workspace.passage.as_ref().and_then(|passage| passage.refusals_since(self.since)));
        outcome.notices.extend(self.workspace.take_notices());
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.workspace.activity.touch();
        self.workspace.tracked.lock().remove(&self.id);
        self.workspace.seen.changed();
        self.tracking.done.cancel();
    }
}

/// The job service says that a job exists, or has changed.
pub fn notice(worker: &Arc<Worker>, workspace: &Arc<Workspace>, notice: &JobNotice) {
    let Some(Ok(id)) = notice.key.as_ref().map(|key| key.job_id.parse()) else { return };
    let known = workspace.tracked.lock().get(&id).cloned();
    if let Some(tracking) = known {
        tracking.learn(notice.phase());
    } else if notice.phase() != JobPhase::Ended
        && let Some(tracked) = Tracked::new(workspace, &id, workspace.dock_for(&id, notice.read_only))
    {
        tracked.tracking.learn(notice.phase());
        let lane = if notice.interactive { Lane::Interactive } else { Lane::Background };
        Follower {
            worker: worker.clone(),
            tracked,
            class: notice.resource_class(),
            promoted: None,
            permit: None,
            ultimatum: None,
        }
        .spawn(lane);
    }
}

/// Follows a job that is already in the runner.
pub fn running(worker: &Arc<Worker>, tracked: Tracked, job: HeldJob, permit: Option<Permit>) -> Arc<Tracking> {
    let tracking = tracked.tracking.clone();
    tracking.learn(JobPhase::Running);
    let class = job.spec.as_ref().map(CommandSpec::resource_class).unwrap_or_default();
    Follower { worker: worker.clone(), tracked, class, promoted: job.promoted.then_some(job), permit, ultimatum: None }
        .spawn(Lane::Background);
    tracking
}

/// Follows a job that its runner was the first to mention.
pub fn found(worker: &Arc<Worker>, tracked: Tracked, job: HeldJob) {
    tracked.tracking.was_found.store(true, Ordering::Relaxed);
    running(worker, tracked, job, None);
}

struct Follower {
    worker: Arc<Worker>,
    tracked: Tracked,
    class: ResourceClass,
    /// Until the job service has registered it.
    promoted: Option<HeldJob>,
    permit: Option<Permit>,
    /// Once it has been cancelled. An outage that is not the runner's doing clears this.
    ultimatum: Option<Ultimatum>,
}

struct Ultimatum {
    /// When its link was opened. It does not hold for a later one.
    link: Instant,
    ends: tokio::time::Instant,
    is_last: bool,
}

/// Something failed; begin again at the claim.
struct Again;

impl Follower {
    fn spawn(mut self, lane: Lane) {
        let (worker, workspace) = (self.worker.clone(), self.tracked.workspace.clone());
        let (tracking, admission) = (self.tracked.tracking.clone(), worker.admission.clone());
        let (is_queued, owner, class) = (tracking.phase() == JobPhase::Queued, workspace.owner(), self.class);
        let must_start = workspace.isolation().is_some()
            && tracking.dock.purpose == Purpose::Main
            && tracking.dock.open_link().is_none();
        // Before the task is spawned, so that jobs join the queue in the order of their notices.
        let mut slot = (is_queued && !must_start).then(|| admission.acquire(owner, class, lane));
        worker.spawn_for(&workspace, async move {
            if is_queued && must_start {
                if let Err(outcome) = self.await_workspace().await {
                    if self.tracked.workspace.lost.is_cancelled() {
                        return;
                    }
                    let mut backoff = Backoff::up_to(Duration::from_millis(500));
                    while self.end_unstarted(outcome.clone()).await.is_err() {
                        backoff.pause().await;
                    }
                    return;
                }
                slot = Some(admission.acquire(owner, class, lane));
            }
            if let Some(slot) = slot {
                tokio::select! {
                    biased;
                    () = tracking.passes(JobPhase::Queued) => {}
                    permit = slot => self.permit = Some(permit),
                }
                if tracking.phase() == JobPhase::Ended {
                    return;
                }
            }
            if self.permit.is_none() {
                self.permit = match self.tracked.workspace.isolation() {
                    Some(_) => admission.take_on_hearsay(owner, class),
                    None => Some(admission.take(owner, class)),
                };
            }
            self.run().await;
        });
    }

    /// A sandbox can take minutes to start. Meanwhile the job holds no slot, and can be cancelled.
    async fn await_workspace(&self) -> Result<(), Outcome> {
        let tracking = &self.tracked.tracking;
        tokio::select! {
            biased;
            () = tracking.passes(JobPhase::Queued) => {
                if tracking.phase() == JobPhase::CancelRequested { Err(cancelled_unstarted()) } else { Ok(()) }
            }
            link = self.tracked.workspace.link() => link.map(drop).map_err(|failure| failure.outcome(Ending::NotStarted)),
        }
    }

    async fn run(mut self) {
        let (tracking, workspace) = (self.tracked.tracking.clone(), self.tracked.workspace.clone());
        let mut backoff = Backoff::up_to(Duration::from_millis(500));
        let mut link_failures = 0;
        loop {
            let attempt = match workspace.link_at(&tracking.dock).await {
                Ok(link) => {
                    link_failures = 0;
                    self.attempt(&link).await
                }
                Err(failure) => {
                    tracking.in_touch.store(false, Ordering::Relaxed);
                    (link_failures, self.ultimatum) = (link_failures + 1, None);
                    if link_failures >= LINK_ATTEMPTS { self.fail_unstarted(failure).await } else { Err(Again) }
                }
            };
            if attempt.is_ok() {
                // A berth that could not be reached may still have its command.
                if link_failures < LINK_ATTEMPTS {
                    workspace.leave(&tracking.dock);
                }
                return;
            }
            backoff.pause().await;
        }
    }

    async fn attempt(&mut self, link: &Link) -> Result<(), Again> {
        let start_by = unix_ms() + millis(self.worker.settings.lease / 2);
        let (mut progress, startable) = self.claim(&link.info).await.inspect_err(|_| self.ultimatum = None)?;
        let (tracking, began) = (self.tracked.tracking.clone(), Instant::now());
        tracking.learn(progress.phase());
        let mut if_unknown = match (tracking.phase(), startable) {
            (JobPhase::Running, Some(spec)) => self.start(link, spec, start_by).await?,
            (_, Some(_)) => Some(cancelled_unstarted()),
            (_, None) => None,
        };
        let (mut wait, mut has_cancelled) = (FIRST_REPORT_WITHIN, false);
        loop {
            tracking.learn(progress.phase());
            let phase = tracking.phase();
            let pace = tokio::time::Instant::now() + LEAST_BETWEEN_READS;
            if phase > JobPhase::Running && self.tracked.workspace.isolation().is_some() {
                let new = Ultimatum { link: link.opened, ends: pace + OBEY_A_CANCEL_WITHIN, is_last: false };
                self.ultimatum.take_if(|given| given.link != link.opened);
                let ultimatum = self.ultimatum.get_or_insert(new);
                if ultimatum.ends < pace && ultimatum.is_last {
                    return self.end_by_force().await;
                } else if ultimatum.ends < pace {
                    // This process may have been paused, and the workspace have gone to another. A claim tells.
                    (ultimatum.ends, ultimatum.is_last) = (pace + LAST_CHANCE, true);
                    return Err(Again);
                }
            }
            if phase > JobPhase::Running && !std::mem::replace(&mut has_cancelled, true) {
                self.check(link, in_time(Duration::ZERO, link.client().cancel(self.request())).await)?;
            }
            // Nobody wants the log of a job that has ended without us, but its real end is worth a note.
            let offsets =
                if phase == JobPhase::Ended { [u64::MAX; 2] } else { [progress.stdout_offset, progress.stderr_offset] };
            let read = tokio::select! {
                read = self.read(link, offsets, wait) => read?,
                () = tracking.passes(phase) => continue,
                Some(()) = OptionFuture::from(self.ultimatum.as_ref().map(|given| tokio::time::sleep_until(given.ends))) => continue,
            };
            let mut read = read.unwrap_or_else(|| ReadReply {
                outcome: Some(if_unknown.take().unwrap_or_else(record_lost)),
                ..ReadReply::default()
            });
            let has_ended = read.outcome.is_some();
            let has_output = [&read.stdout, &read.stderr].into_iter().flatten().any(|piece| !piece.data.is_empty());
            let cap = self.worker.settings.log_cap_bytes();
            [&mut read.stdout, &mut read.stderr].into_iter().flatten().for_each(|piece| keep_within(piece, cap));
            if let Some(outcome) = &mut read.outcome {
                self.tracked.complete(outcome).await;
                self.permit = None;
            } else if began.elapsed() >= self.worker.settings.detach {
                // By now no caller waits for it.
                self.permit = self.permit.take().map(Permit::into_background);
            }
            if has_ended || has_output || wait == FIRST_REPORT_WITHIN {
                progress = self.report(read).await.inspect_err(|_| self.ultimatum = None)?;
            }
            if has_ended && progress.phase() == JobPhase::Ended {
                return self.check(link, in_time(Duration::ZERO, link.client().forget(self.request())).await).map(drop);
            }
            let is_catching_up =
                |(before, now): (u64, u64)| now.min(cap).saturating_sub(before) >= MAX_LOG_PIECE_BYTES as u64;
            if offsets.into_iter().zip([progress.stdout_offset, progress.stderr_offset]).any(is_catching_up) {
                self.ultimatum = None;
            } else {
                tokio::time::sleep_until(pace).await;
            }
            wait = READ_WAIT;
        }
    }

    async fn end_by_force(&mut self) -> Result<(), Again> {
        let Tracked { workspace, id, tracking, .. } = &self.tracked;
        tracing::warn!(workspace = %workspace.id, job = %id, "the runner does not end a cancelled job; stopping it");
        workspace.stop_berth(&tracking.dock.purpose).await;
        let message = "The workspace's runner did not end the job when told to, so the workspace was stopped with all that \
                       ran in it. Its files are kept.";
        let outcome = Some(Failure::new(Code::Interrupted, message).outcome(Ending::Interrupted));
        self.report(ReadReply { outcome, ..ReadReply::default() }).await.map(drop)
    }

    /// The job's progress, and its command if it may be started.
    async fn claim(&mut self, runner: &RunnerInfo) -> Result<(JobProgress, Option<CommandSpec>), Again> {
        let workspace = &self.tracked.workspace;
        let seat = Seat {
            slots: self.permit.as_ref().map(|permit| permit.slots().to_vec()).unwrap_or_default(),
            pool: self.permit.as_ref().map_or("", Permit::pool).to_owned(),
            backend: workspace.runtime().map_or("", |runtime| runtime.backend.name()).to_owned(),
            runner_pid: runner.pid,
            runner_instance: runner.instance.clone(),
        };
        let request = ClaimRequest {
            hold: Some(workspace.hold.clone()),
            job_id: self.tracked.id.to_string(),
            store_id: runner.store_id.clone(),
            seat: Some(seat),
            promoted: self.promoted.clone(),
        };
        let reply =
            self.worker.bus.request_any(self.worker.ask_again_after(), || self.worker.jobs().claim(), &request).await;
        let reply = reply.map_err(|error| self.again_after(&error))?;
        let progress = reply.progress.ok_or(Again)?;
        self.promoted = None;
        self.tracked.tracking.claimed.cancel();
        self.tracked.tracking.in_touch.store(!runner.instance.is_empty(), Ordering::Relaxed);
        Ok((progress, reply.spec))
    }

    /// The job's outcome if it was refused.
    async fn start(&self, link: &Link, spec: CommandSpec, deadline_unix_ms: u64) -> Result<Option<Outcome>, Again> {
        if let Err(refusal) = self.worker.allow_command(&self.tracked.workspace, &spec).await {
            return Ok(Some(refusal.outcome(Ending::NotStarted)));
        }
        let JobRequest { epoch, job_id } = self.request();
        let span = Span::within("start job", &spec.traceparent);
        span.set("toolyard.job_id", &job_id);
        let request = StartRequest { epoch, job_id, spec: Some(spec), deadline_unix_ms };
        let start = traced("job", request, async |request| link.client().start(request).await);
        let started = span.around(in_time(Duration::ZERO, start)).await;
        self.check(link, started).map(|_| None)
    }

    /// `None` if the runner has no record of the job.
    async fn read(
        &self,
        link: &Link,
        [stdout_offset, stderr_offset]: [u64; 2],
        wait: Duration,
    ) -> Result<Option<ReadReply>, Again> {
        let JobRequest { epoch, job_id } = self.request();
        let request = ReadRequest { epoch, job_id, stdout_offset, stderr_offset, wait_ms: millis(wait) };
        match in_time(wait, link.client_for(MAX_LOG_PIECE_BYTES as u64 * 2).read(request)).await {
            Err(status) if status.code() == tonic::Code::NotFound => Ok(None),
            answer => self.check(link, answer).map(Some),
        }
    }

    async fn report(&self, ReadReply { pid, stdout, stderr, outcome }: ReadReply) -> Result<JobProgress, Again> {
        let hold = Some(self.tracked.workspace.hold.clone());
        let [stdout, stderr] = [stdout, stderr].map(|piece| piece.filter(|piece| !piece.data.is_empty()));
        let request = ReportRequest { hold, job_id: self.tracked.id.to_string(), pid, stdout, stderr, outcome };
        let reply =
            self.worker.bus.request_any(self.worker.ask_again_after(), || self.worker.jobs().report(), &request).await;
        reply.map_err(|error| self.again_after(&error))
    }

    /// Ends a job that never started with the reason why its workspace cannot. One that may have started is left
    /// to a later attempt, or to its lease.
    async fn fail_unstarted(&mut self, failure: Failure) -> Result<(), Again> {
        if self.tracked.tracking.phase() != JobPhase::Queued {
            // The next sync brings it back if it is still unfinished.
            return Ok(());
        }
        self.end_unstarted(failure.outcome(Ending::NotStarted)).await
    }

    async fn end_unstarted(&mut self, outcome: Outcome) -> Result<(), Again> {
        // No runner has this store id, so a job that is first claimed under it never starts.
        match self.claim(&RunnerInfo { store_id: "none".to_owned(), ..RunnerInfo::default() }).await? {
            (_, Some(_)) => self.report(ReadReply { outcome: Some(outcome), ..ReadReply::default() }).await.map(drop),
            (_, None) => Ok(()),
        }
    }

    fn request(&self) -> JobRequest {
        JobRequest { epoch: self.tracked.workspace.hold.epoch, job_id: self.tracked.id.to_string() }
    }

    fn check<T>(&self, link: &Link, answer: Result<tonic::Response<T>, tonic::Status>) -> Result<T, Again> {
        answer.map(tonic::Response::into_inner).map_err(|status| {
            self.tracked.workspace.setback(link, &status);
            Again
        })
    }

    fn again_after(&self, error: &BusError) -> Again {
        if matches!(error, BusError::Refused(fault) if fault.code == Code::NotHeld.name()) {
            self.tracked.workspace.give_up();
            self.worker.sync_wanted.notify_one();
        }
        Again
    }
}

/// Whatever a runner says, a stream's head ends at the cap, and its tail is short. A piece past that moves the tail.
fn keep_within(piece: &mut LogPiece, cap: u64) {
    let head = if piece.gap_end > piece.gap_start { piece.gap_start } else { piece.offset };
    let tail = if piece.gap_end > piece.gap_start { piece.offset.saturating_sub(piece.gap_end) } else { 0 };
    if head > cap || tail > MAX_LOG_TAIL_BYTES as u64 {
        (piece.gap_start, piece.gap_end) = (head.min(cap), piece.offset);
    }
}

fn cancelled_unstarted() -> Outcome {
    Failure::new(Code::Cancelled, "Cancelled before it started.").outcome(Ending::Cancelled)
}

fn record_lost() -> Outcome {
    let message = "The workspace's runner has no record of the job, as after a restart of its machine, so the outcome is \
                   unknown. Check what it did before you run it again.";
    Failure::new(Code::Interrupted, message).outcome(Ending::Interrupted)
}
