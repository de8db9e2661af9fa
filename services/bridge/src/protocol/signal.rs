//! `devbridge/feedback-v1` and `devbridge/decision-v1`.

use serde::{Deserialize, Serialize};

use super::{Parsed, at_most, envelope, fences, is_hex, is_token, require, shaped};

const FEEDBACK: &str = "devbridge-feedback";
const DECISION: &str = "devbridge-decision";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Continue,
    Cancel,
    Approve,
    Reject,
    Redirect,
}

/// Also stored.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Signal {
    pub run_id: String,
    pub task_revision: String,
    pub action: Action,
    pub checkpoint_id: Option<String>,
    pub subject_digest: Option<String>,
    pub instructions: Option<String>,
}

impl Signal {
    /// `None` for a comment that is neither.
    pub fn parse(body: &str) -> Option<Parsed<Self>> {
        match [FEEDBACK, DECISION].map(|name| fences(body, name).is_empty()) {
            [true, true] => None,
            [false, false] => Some(Err("A comment has feedback or a decision, not both.".to_owned())),
            [false, true] => Some(Self::read(body, FEEDBACK, "devbridge/feedback-v1")),
            [true, false] => Some(Self::read(body, DECISION, "devbridge/decision-v1")),
        }
    }

    fn read(body: &str, fence: &str, protocol: &str) -> Parsed<Self> {
        let signal: Self = shaped(&envelope(body, fence, protocol)?, "The envelope")?;
        require(signal.is_a_decision() == (fence == DECISION), || format!("That action is not one of {protocol}."))?;
        let names_it = |id: Option<&str>, digest: Option<&str>| {
            id.is_some_and(|id| is_token(id, 128, "_.:-")) && digest.is_some_and(|digest| is_hex(digest, 64))
        };
        require(names_it(Some(&signal.run_id), Some(&signal.task_revision)), || {
            "runId and taskRevision must be as the status comment has them.".to_owned()
        })?;
        require(
            fence == FEEDBACK || names_it(signal.checkpoint_id.as_deref(), signal.subject_digest.as_deref()),
            || "checkpointId and subjectDigest must be as the status comment has them.".to_owned(),
        )?;
        let instructions = signal.instructions.as_deref().unwrap_or_default();
        at_most("instructions", instructions, 32_000)?;
        let needs_them = matches!(signal.action, Action::Continue | Action::Redirect);
        require(!needs_them || !instructions.trim().is_empty(), || "That action needs instructions.".to_owned())?;
        Ok(signal)
    }

    pub fn is_a_decision(&self) -> bool {
        !matches!(self.action, Action::Continue | Action::Cancel)
    }
}
