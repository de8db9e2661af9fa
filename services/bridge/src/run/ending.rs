//! What follows when a run goes no further: it ends, waits for a person, or is tried again.

use std::time::Duration;

use chrono::Utc;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::calls::persist;
use toolyard_proto::v1::{Ending, Outcome};

use super::state::{Name, Stage};
use super::{Going, Halt, MAX_FAILURES, Run, failed, is_an_outage, withdrawn};
use crate::github::Urgency;
use crate::intake::{self, Standing};

impl Run<'_> {
    pub(super) async fn see_through(&mut self, fault: Option<&String>) -> Option<Outcome> {
        let (mut retry, mut holds_place) = (None, false);
        if !self.state.name.is_final() {
            let went = match fault {
                Some(fault) => Err(failed(fault.clone())),
                None => self.advance().await,
            };
            if matches!(went, Err(Halt::Withdrawn)) {
                let _ = self.service.release(self.row).await;
                let _ = persist(Duration::MAX, || self.service.store.withdraw_run(self.row.id)).await;
                return Some(withdrawn());
            }
            let was_waiting = self.state.name == Name::WaitingFeedback;
            (retry, holds_place) = self.take_in(went);
            if self.state.name == Name::WaitingFeedback && !was_waiting {
                self.set_aside_early_feedback().await;
            }
        }
        match self.wind_up().await {
            Ok(()) if self.state.name.is_final() => {
                let _ = persist(Duration::MAX, || self.service.store.end_run(self.row.id)).await;
                return Some(self.outcome());
            }
            Ok(()) => {}
            Err(failure) => retry = Some(self.back_off(&failure)),
        }
        self.save().await;
        let expiry = self.state.checkpoints.last().filter(|_| self.state.name == Name::WaitingDecision);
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
            Err(Halt::Cancelled | Halt::Withdrawn) => {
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
                Err(Halt::Trouble(failure)) if failure.is(Code::GithubFailed) && self.issue_is_gone().await => {
                    self.stop_child().await?;
                    if !self.state.name.is_final() {
                        self.state.name = Name::Cancelled;
                        self.state.set_stage(Stage::Cancelled, "Its issue was deleted or transferred.".to_owned());
                    }
                }
                // The issue is locked, or the token may not comment.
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

    async fn issue_is_gone(&self) -> bool {
        matches!(intake::standing(self.service, self.row, Urgency::Needed).await, Ok(Standing::Gone))
    }

    pub(super) fn outcome(&self) -> Outcome {
        let failure = |code| Failure::new(code, excerpt(&self.state.summary, 500));
        match self.state.name {
            Name::Completed => Outcome { ending: Ending::Exited.into(), exit_code: Some(0), ..Outcome::default() },
            Name::Cancelled | Name::Fenced => failure(Code::Cancelled).outcome(Ending::Cancelled),
            _ => Outcome { exit_code: Some(1), ..failure(Code::ExitNonzero).outcome(Ending::Exited) },
        }
    }
}
