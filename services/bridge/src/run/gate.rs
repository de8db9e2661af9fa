//! A human gate, bound to exactly the changes that the person was shown.

use chrono::Utc;
use toolyard_proto::v1::TreeEntry;

use super::state::{Checkpoint, Name, Stage, Standing};
use super::{Going, Halt, Run};
use crate::gates::subject_digest;
use crate::protocol::signal::Action;
use crate::store::Received;

const MAX_CHECKPOINTS_KEPT: usize = 10;

#[derive(PartialEq)]
pub enum Gate {
    Open,
    Shut,
    /// A model's turn is due.
    SentBack,
}

impl Run<'_> {
    pub(super) async fn gate(&mut self, changes: &[TreeEntry]) -> Going<Gate> {
        let (gates, subject) = (&self.service.gates, subject_digest(&self.state.git.base_sha, changes));
        let classes = gates.triggered_by(changes);
        if let Some(live) = self.state.live_checkpoint() {
            let has_lost_authority = live.state == Standing::Approved && !gates.may_decide(&live.actor_ids, &classes);
            if live.subject_digest != subject || live.decision_classes != classes || has_lost_authority {
                live.state = Standing::Superseded;
            } else if live.expires_at <= Utc::now() {
                live.state = Standing::Expired;
            }
        }
        if classes.is_empty() {
            return Ok(Gate::Open);
        }
        if self.state.live_checkpoint().is_none() {
            self.open_checkpoint(subject, classes).await?;
        }
        for received in self.service.store.signals(self.row.id).await? {
            if let Some(gate) = self.decide(received).await? {
                return Ok(gate);
            }
        }
        Ok(if self.state.awaits_decision() { Gate::Shut } else { Gate::Open })
    }

    async fn open_checkpoint(&mut self, subject_digest: String, decision_classes: Vec<String>) -> Going<()> {
        let (checkpoints, created_at) = (&mut self.state.checkpoints, Utc::now());
        checkpoints.drain(..checkpoints.len().saturating_sub(MAX_CHECKPOINTS_KEPT - 1));
        checkpoints.push(Checkpoint {
            checkpoint_id: format!("checkpoint-{}", uuid::Uuid::new_v4().simple()),
            binding_mode: "artifact-exact".to_owned(),
            state: Standing::Pending,
            expires_at: created_at + self.service.config.gates.lifetime,
            actor_ids: Vec::new(),
            subject_digest,
            decision_classes,
            created_at,
        });
        self.state.git.head_sha = None;
        self.announce(Stage::HardGatePending, &self.asking()).await
    }

    fn asking(&self) -> String {
        let classes = self.state.checkpoints.last().map(|last| last.decision_classes.join(", ")).unwrap_or_default();
        format!(
            "This change needs a decision from someone who is listed for each of: {classes}. Until then it is only verified."
        )
    }

    pub(super) fn await_decision(&mut self) -> Halt {
        self.state.name = Name::WaitingDecision;
        if self.state.stage != Some(Stage::HardGatePending) {
            self.state.set_stage(Stage::HardGatePending, self.asking());
        }
        Halt::StillWaiting
    }

    /// `Some` if it ends the checkpoint. An approval can still be followed by a rejection.
    async fn decide(&mut self, Received { comment, actors, signal }: Received) -> Going<Option<Gate>> {
        let (gates, is_used) = (&self.service.gates, self.state.used_signals.contains(&comment));
        let Some(live) = self.state.live_checkpoint().filter(|live| {
            signal.is_a_decision()
                && !is_used
                && signal.checkpoint_id.as_ref() == Some(&live.checkpoint_id)
                && signal.subject_digest.as_ref() == Some(&live.subject_digest)
                && gates.may_decide(&actors, &live.decision_classes)
        }) else {
            return Ok(None);
        };
        let (standing, stage, verb) = match signal.action {
            Action::Approve => (Standing::Approved, Stage::DecisionAccepted, "approved"),
            Action::Reject => (Standing::Rejected, Stage::DecisionRejected, "rejected"),
            _ => (Standing::Redirected, Stage::DecisionRedirected, "redirected"),
        };
        let summary = format!(
            "The change was {verb} by the user with the id {}. {}",
            actors[0],
            signal.instructions.unwrap_or_default()
        );
        (live.state, live.actor_ids) = (standing, actors);
        self.state.used_signals.push(comment);
        self.state.name = Name::Verifying;
        if standing != Standing::Approved {
            self.state.git.head_sha = None;
            if self.task.plan.is_some() {
                return Err(Halt::Failed(stage, summary));
            }
            self.state.guidance.push(summary.clone());
            self.ask_for_turn(self.candidate(), self.state.git.publication_base_sha.clone());
            self.grant_turns();
        }
        self.announce(stage, &summary).await?;
        Ok((standing != Standing::Approved).then_some(Gate::SentBack))
    }
}
