//! One revision of one issue, as a job. Each time the job is taken it goes as far as it can from its stored state, and
//! then ends or waits. An intent is stored before each outside effect.

mod assertions;
mod children;
mod course;
mod gate;
mod model;
mod plan;
mod publish;
mod report;
mod state;
mod verify;

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use serde_json::json;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::calls::persist;
use toolyard_common::orchestration::Held;
use toolyard_proto::v1::{Ending, Outcome};
use uuid::Uuid;

pub use self::report::is_final_status;
pub use self::state::State;
use self::state::{Name, Stage};
use crate::Service;
use crate::coordination::Claim;
use crate::protocol::task::Task;
use crate::store::{RunRow, Stop};

pub const AUTHOR: &str = "DevBridge <devbridge@localhost>";

/// After so many in a row that are no outage, a person is asked.
const MAX_FAILURES: u32 = 5;
const MAX_PROGRESS_LINES: usize = 30;

struct Run<'a> {
    service: &'a Service,
    held: &'a Held,
    row: &'a RunRow,
    task: &'a Task,
    state: State,
}

/// Why a run goes no further for now.
enum Halt {
    Failed(Stage, String),
    Cancelled,
    Fenced,
    /// Until a person says `continue`.
    Feedback(String),
    /// For the person who has been asked already.
    StillWaiting,
    Paused,
    /// Another installation has its lease.
    Deferred(String),
    Trouble(Failure),
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Trouble(failure)
    }
}

type Going<T> = Result<T, Halt>;

fn failed(why: String) -> Halt {
    Halt::Failed(Stage::Failed, why)
}

fn is_an_outage(failure: &Failure) -> bool {
    [Code::Unavailable, Code::RateLimited, Code::Busy, Code::NotHeld, Code::OutcomeUnknown]
        .iter()
        .any(|code| failure.is(*code))
}

/// Whoever holds this work drops it on learning that its job's lease is lost.
async fn superseded<T>() -> T {
    std::future::pending().await
}

/// `None` if it waits.
pub async fn run(service: Arc<Service>, held: Arc<Held>) -> Option<Outcome> {
    let id = Uuid::from_slice(&held.spec).unwrap_or_default();
    let row = match persist(Duration::MAX, || service.store.take_run(id, held.lease.epoch)).await {
        Ok(Some(row)) => row,
        Ok(None) => return superseded().await,
        Err(failure) => return Some(failure.outcome(Ending::NotStarted)),
    };
    let (Ok(state), task) = (row.state(), Task::parse(&String::from_utf8_lossy(&row.body))) else {
        return Some(
            Failure::new(Code::Internal, "The run's stored state cannot be read.").outcome(Ending::NotStarted),
        );
    };
    let mut run = Run { service: &service, held: &held, row: &row, task: task.as_ref().unwrap_or(&*NO_TASK), state };
    let outcome = match row.phase.as_str() {
        "ended" => Some(run.outcome()),
        _ => Box::pin(run.see_through(task.as_ref().err())).await,
    };
    service.news.notify_one();
    outcome
}

static NO_TASK: std::sync::LazyLock<Task> = std::sync::LazyLock::new(Task::default);

impl Run<'_> {
    async fn see_through(&mut self, fault: Option<&String>) -> Option<Outcome> {
        let (mut retry, mut holds_place) = (None, false);
        if !self.state.name.is_final() {
            let went = match fault {
                Some(fault) => Err(failed(fault.clone())),
                None => self.advance().await,
            };
            (retry, holds_place) = self.take_in(went);
        }
        match self.wind_up().await {
            Ok(()) if self.state.name.is_final() => {
                let _ = persist(Duration::MAX, || self.service.store.end_run(self.row.id)).await;
                return Some(self.outcome());
            }
            Ok(()) => {}
            Err(failure) => (retry, holds_place) = (Some(self.back_off(&failure)), true),
        }
        self.save().await;
        let expiry = self.state.checkpoints.last().filter(|_| self.state.name == Name::WaitingDecision && !holds_place);
        let wait = retry.or(expiry.map(|checkpoint| (checkpoint.expires_at - Utc::now()).to_std().unwrap_or_default()));
        let park = || self.service.store.park_run(self.row.id, self.held.lease.epoch, wait, holds_place);
        let _ = persist(Duration::MAX, park).await;
        None
    }

    /// Returns when to try again unasked, and whether it keeps its place among `max_runs` until then.
    fn take_in(&mut self, went: Going<String>) -> (Option<Duration>, bool) {
        self.state.held_up_by = None;
        let (name, stage, summary) = match went {
            Ok(summary) => (Name::Completed, Stage::Completed, summary),
            Err(Halt::Failed(stage, why)) => (Name::Failed, stage, why),
            Err(Halt::Cancelled) => {
                (Name::Cancelled, Stage::Cancelled, "Cancelled. Its work has been stopped.".to_owned())
            }
            Err(Halt::Feedback(why)) => (Name::WaitingFeedback, Stage::WaitingFeedback, why),
            Err(Halt::Fenced) => {
                self.fence_off();
                return (None, false);
            }
            Err(Halt::StillWaiting) => return (None, false),
            Err(Halt::Paused) => return (Some(Duration::ZERO), true),
            Err(Halt::Deferred(why)) => {
                self.state.held_up_by = Some(why);
                return (Some(self.service.github.poll_interval), false);
            }
            Err(Halt::Trouble(failure)) => {
                let needs_the_operator = [Code::IsolationUnavailable, Code::NotPermitted, Code::LimitExceeded]
                    .iter()
                    .any(|code| failure.is(*code));
                if is_an_outage(&failure) || (self.state.failures < MAX_FAILURES && !needs_the_operator) {
                    return (Some(self.back_off(&failure)), true);
                }
                (Name::WaitingFeedback, Stage::WaitingFeedback, format!("{}: {}", failure.code(), failure.message))
            }
        };
        self.held.log(&summary);
        (self.state.name, self.state.failures) = (name, 0);
        self.state.set_stage(stage, summary);
        (None, false)
    }

    fn fence_off(&mut self) {
        (self.state.name, self.state.is_unreported) = (Name::Fenced, false);
        "Another installation has taken this task.".clone_into(&mut self.state.summary);
    }

    fn back_off(&mut self, failure: &Failure) -> Duration {
        if self.state.held_up_by.replace(failure.message.clone()).is_none() && self.state.failures == 0 {
            tracing::warn!(run = self.row.run_id(), "a run is held up: {}", failure.message);
            self.held.log(&format!("Held up: {}", failure.message));
        }
        let pause = Duration::from_secs(5 << self.state.failures.min(4)).min(Duration::from_mins(1));
        self.state.failures = self.state.failures.saturating_add(1);
        pause.min(self.service.github.poll_interval)
    }

    /// Stops what must not go on, and only then says so.
    async fn wind_up(&mut self) -> Result<(), Failure> {
        self.save().await;
        let is_at_rest =
            self.state.name.is_final() || matches!(self.state.name, Name::WaitingFeedback | Name::WaitingDecision);
        let is_cut_off = self.service.config.coordination.is_some()
            && self.service.store.orders(self.row.id).await?.lease_has_run_out;
        if is_at_rest || is_cut_off {
            self.stop_child().await?;
            self.release_sandbox().await?;
        }
        if self.state.is_unreported {
            match self.report().await {
                Err(Halt::Fenced) => self.fence_off(),
                // The issue is locked or gone, or the token may not comment.
                Err(Halt::Trouble(failure))
                    if failure.is(Code::GithubFailed)
                        && self.state.name.is_final()
                        && self.state.failures >= MAX_FAILURES =>
                {
                    self.state.held_up_by = Some(failure.message);
                }
                Err(Halt::Trouble(failure)) => return Err(failure),
                Err(_) => return Err(Failure::new(Code::Busy, "Another installation has the task's lease.")),
                Ok(()) if is_at_rest => self.state.held_up_by = None,
                Ok(()) => {}
            }
            self.save().await;
        }
        match self.state.name.is_final() {
            // It would run out by itself.
            true if self.state.failures > MAX_FAILURES => Ok(()),
            true => self.service.release(self.row).await,
            false => Ok(()),
        }
    }

    fn outcome(&self) -> Outcome {
        let failure = |code| Failure::new(code, excerpt(&self.state.summary, 500));
        match self.state.name {
            Name::Completed => Outcome { ending: Ending::Exited.into(), exit_code: Some(0), ..Outcome::default() },
            Name::Cancelled | Name::Fenced => failure(Code::Cancelled).outcome(Ending::Cancelled),
            _ => Outcome { exit_code: Some(1), ..failure(Code::ExitNonzero).outcome(Ending::Exited) },
        }
    }

    async fn save(&self) {
        let State { name, stage, git, .. } = &self.state;
        self.held
            .describe(json!({ "runId": self.row.run_id(), "state": name, "stage": stage, "git": git }).to_string(), 0);
        let save = || self.service.store.save_run(self.row.id, self.held.lease.epoch, &self.state);
        if !persist(Duration::MAX, save).await.unwrap_or(false) {
            superseded::<()>().await;
        }
    }

    /// A step has been made.
    fn note(&mut self, line: &str) {
        let line = excerpt(&self.service.github.redactor().text(line), 300);
        self.held.log(&line);
        self.state.progress.push(line);
        self.state.progress.drain(..self.state.progress.len().saturating_sub(MAX_PROGRESS_LINES));
        self.state.failures = 0;
    }

    /// Halts for what cannot wait until the operation in hand has ended. Returns whether a pause is asked for.
    async fn heed(&self) -> Going<bool> {
        let orders = self.service.store.orders(self.row.id).await?;
        match orders.stop {
            Some(Stop::Fenced) => return Err(Halt::Fenced),
            Some(Stop::Cancelled) => return Err(Halt::Cancelled),
            Some(Stop::Lost) => {
                return Err(failed("The run's job was lost. Edit the issue to run it again.".to_owned()));
            }
            None if self.held.cancelled.is_cancelled() => return Err(Halt::Cancelled),
            None if orders.lease_has_run_out => self.confirm_lease().await?,
            None => {}
        }
        Ok(orders.paused)
    }

    /// Comes before each operation, turn, seal and push.
    async fn safe_point(&self) -> Going<()> {
        if self.heed().await? { Err(Halt::Paused) } else { self.confirm_lease().await }
    }

    async fn confirm_lease(&self) -> Going<()> {
        match self.service.claim(self.row).await? {
            Claim::Held => Ok(()),
            Claim::Deferred(why) => Err(Halt::Deferred(why)),
            Claim::Lost => Err(Halt::Fenced),
        }
    }
}
