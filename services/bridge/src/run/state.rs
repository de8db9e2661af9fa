//! What a replica that takes a run over goes on from. It is stored as JSON, so a field is never renamed.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Name {
    #[default]
    Preparing,
    ControllerPlan,
    Invoking,
    Verifying,
    Publishing,
    WaitingFeedback,
    WaitingDecision,
    Completed,
    Failed,
    Cancelled,
    /// Another installation has the task.
    Fenced,
}

impl Name {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled | Self::Fenced)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Stage {
    Started,
    Running,
    Repairing,
    Reverifying,
    WaitingFeedback,
    HardGatePending,
    DecisionAccepted,
    DecisionRejected,
    DecisionRedirected,
    Completed,
    Failed,
    Cancelled,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct State {
    pub name: Name,
    pub repository: String,
    /// The job with which its commits are kept.
    pub keeper: i64,
    pub began_at: DateTime<Utc>,
    pub git: Git,
    /// One commit on `publication_base_sha`.
    pub candidate: Option<String>,
    /// The tip that took the baseline's place, and whether a person has said to go on with it.
    pub rewrite: Option<(String, bool)>,

    pub turns: u32,
    /// Those granted by feedback and decisions.
    pub turn_limit: Option<u32>,
    pub turn: Option<Turn>,
    /// For the next turn.
    pub guidance: Vec<String>,
    /// Counts turns and verifications, so that each has jobs of its own.
    pub children: u32,
    /// The job that is being waited for.
    pub child: Option<String>,

    pub verification: Option<Verification>,
    /// Its sandbox may be half gone.
    pub is_releasing: bool,
    pub evidence: Vec<Evidence>,
    /// The candidate that has evidence for every suite.
    pub verified: Option<String>,
    pub checkpoints: Vec<Checkpoint>,
    /// By their comments' ids.
    pub used_signals: Vec<i64>,
    /// In a row.
    pub failures: u32,
    pub held_up_by: Option<String>,

    pub stage: Option<Stage>,
    pub summary: String,
    pub sequence: u64,
    pub is_unreported: bool,
    pub reported_at: DateTime<Utc>,
    pub changed_files: Vec<String>,
    pub changed_count: usize,
    pub progress: Vec<String>,
    pub tests: Vec<Test>,
    pub next_step: Option<String>,
    pub output_tail: Option<String>,
}

/// As controllers see it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Git {
    pub base_ref: String,
    pub base_sha: String,
    pub publication_base_sha: String,
    /// Only once it is sealed.
    pub head_sha: Option<String>,
    /// Only once a push is intended.
    pub branch: Option<String>,
    pub published: bool,
    /// Why not.
    pub reason: Option<String>,
    pub pull_request: Option<u64>,
}

/// A model's turn that is due, or under way.
#[derive(Clone, Serialize, Deserialize)]
pub struct Turn {
    /// The commit that the model is given, and the one that its work goes on.
    pub start: String,
    pub base: String,
    /// Once it has been counted.
    pub number: Option<u32>,
}

/// A suite that is under way.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verification {
    pub key: String,
    pub number: u32,
    pub sandbox_id: String,
    /// Once all is ready for its operations.
    pub folder: Option<String>,
}

/// That a suite passed.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub key: String,
    pub tests: Vec<Test>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Test {
    pub id: String,
    pub operation: String,
    /// exited, timeout or killed.
    pub outcome: String,
    pub exit_code: Option<i64>,
    pub duration_ms: i64,
    pub stdout_sha256: String,
    pub stderr_sha256: String,
    pub output_truncated: bool,
    pub reused: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Pending,
    Approved,
    Rejected,
    Redirected,
    Superseded,
    Expired,
}

/// As controllers see it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub checkpoint_id: String,
    pub subject_digest: String,
    pub binding_mode: String,
    pub decision_classes: Vec<String>,
    pub state: Standing,
    pub created_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
    /// Who wrote and edited the decision.
    pub actor_ids: Vec<i64>,
}

impl State {
    pub fn live_checkpoint(&mut self) -> Option<&mut Checkpoint> {
        self.checkpoints.last_mut().filter(|last| matches!(last.state, Standing::Pending | Standing::Approved))
    }

    pub fn awaits_decision(&self) -> bool {
        self.checkpoints.last().is_some_and(|last| last.state == Standing::Pending)
    }

    pub fn set_candidate(&mut self, commit: String, base: String) {
        if self.candidate.as_ref() != Some(&commit) {
            (self.git.head_sha, self.git.branch, self.verified) = (None, None, None);
            self.evidence.clear();
            self.tests.clear();
        }
        (self.candidate, self.git.publication_base_sha) = (Some(commit), base);
    }

    pub fn set_stage(&mut self, stage: Stage, summary: String) {
        (self.stage, self.summary, self.is_unreported) = (Some(stage), summary, true);
    }
}
