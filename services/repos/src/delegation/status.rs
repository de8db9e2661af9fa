//! How a delegation ended.

use toolyard_catalog::Code;
use toolyard_common::settings::HarnessOutput;

use super::transcript::Transcript;
use crate::store::Usage;
use crate::task::Ran;

/// The status and, unless that is success, a code and the cause. What was observed goes before what the harness says.
pub fn judge(
    ran: &Ran,
    transcript: &Transcript,
    format: HarnessOutput,
    usage: &Usage,
    was_cancelled: bool,
) -> (String, Option<(Code, String)>) {
    let verdict = transcript.verdict.as_deref();
    // With no account of its own to give, a harness that exits with 0 after a refusal has not finished.
    let says_success = verdict == Some("success") || (format == HarnessOutput::Text && usage.spent_budget.is_none());
    // The kernel counts for the whole sandbox, and an agent goes on when only a test of its is killed.
    let has_no_other_cause = verdict.is_none() && ran.status() != "timed_out";
    let was_killed_for_memory =
        ran.text("errorCode") == Code::OutOfMemory.name() || (ran.oom_killed() && has_no_other_cause);
    let (status, code, cause) = match (ran.status(), usage.spent_budget.as_deref(), verdict) {
        ("succeeded", ..) if says_success => return ("success".to_owned(), None),
        ("cancelled", spent, _) if was_cancelled || (spent.is_none() && !transcript.is_past_its_turns()) => {
            ("cancelled", Code::Cancelled, "Cancelled.".to_owned())
        }
        (_, Some("task"), _) => {
            ("budget_exhausted", Code::BudgetExhausted, "The task's token_budget is spent.".to_owned())
        }
        (_, Some(_), _) => (
            "budget_exhausted",
            Code::BudgetExhausted,
            "Your tokens for 24 hours are spent (delegation.tokens_per_day).".to_owned(),
        ),
        _ if was_killed_for_memory => {
            ("out_of_memory", Code::OutOfMemory, "The agent was killed at its memory limit.".to_owned())
        }
        ("timed_out", ..) => ("timeout", Code::TimedOut, "The agent ran past timeout_minutes.".to_owned()),
        ("interrupted", ..) => ("interrupted", Code::Interrupted, ran.text("error").to_owned()),
        (.., Some(limit @ "error_max_turns")) => (limit, Code::AgentFailed, "The agent reached max_turns.".to_owned()),
        _ if usage.ends_in_error => (
            "model_unavailable",
            Code::ModelUnavailable,
            format!("The model failed: {}.", usage.last_error.trim_end_matches('.')),
        ),
        (.., Some(own)) if own != "success" => (own, Code::AgentFailed, format!("The harness ended with {own}.")),
        _ => (
            "harness_error",
            Code::AgentFailed,
            format!("The harness failed; agent_report has what it said. {}", ran.text("error")).trim_end().to_owned(),
        ),
    };
    (status.to_owned(), Some((code, cause)))
}
