//! What people have said since a run was found, as far as it is no decision.

use toolyard_catalog::{Code, Failure};

use super::state::{Name, Stage};
use super::{Going, Halt, Run};
use crate::github::Urgency;
use crate::intake::{self, Standing};
use crate::protocol::signal::Action;
use crate::signals;
use crate::store::Received;

impl Run<'_> {
    /// Several that came together are one answer, and grant one window.
    pub(super) async fn take_feedback(&mut self) -> Going<()> {
        if !self.use_feedback().await? {
            return Err(Halt::StillWaiting);
        }
        if self.turns_are_spent() {
            self.grant_turns();
        }
        self.state.rewrite.iter_mut().for_each(|(_, is_accepted)| *is_accepted = true);
        (self.state.name, self.state.output_tail, self.state.next_step) = (Name::Preparing, None, None);
        self.announce(Stage::Running, "Going on, as asked.").await
    }

    /// What was said before a question was asked does not answer it. A model still gets to read it.
    pub(super) async fn set_aside_early_feedback(&mut self) {
        let _ = signals::read(self.service, &self.row.queue, self.row.issue, Urgency::Routine).await;
        let _ = self.use_feedback().await;
    }

    /// Whether there was any.
    async fn use_feedback(&mut self) -> Result<bool, Failure> {
        let before = self.state.used_signals.len();
        for Received { comment, actors, signal } in self.service.store.signals(self.row.id).await? {
            if signal.action == Action::Continue
                && self.service.trusts(&actors)
                && !self.state.used_signals.contains(&comment)
            {
                self.state.used_signals.push(comment);
                self.state
                    .guidance
                    .push(format!("The task's author says:\n{}", signal.instructions.unwrap_or_default()));
            }
        }
        Ok(self.state.used_signals.len() > before)
    }

    /// The last poll may be long ago, as after a pause.
    pub(super) async fn check_it_is_wanted(&self) -> Going<()> {
        match intake::standing(self.service, self.row, Urgency::Routine).await? {
            Standing::Wanted => Ok(()),
            _ => Err(Halt::Withdrawn),
        }
    }

    /// So that a cancel or a rejection that has been posted comes before the push.
    pub(super) async fn catch_up(&self) -> Going<()> {
        if matches!(intake::standing(self.service, self.row, Urgency::Needed).await?, Standing::Gone) {
            return Err(Halt::Cancelled);
        }
        match signals::read(self.service, &self.row.queue, self.row.issue, Urgency::Needed).await? {
            true => Ok(()),
            false => Err(Failure::new(Code::Busy, "A comment changed while it was read.").into()),
        }
    }
}
