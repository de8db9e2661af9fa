//! The run's one status comment.

use chrono::Utc;
use serde_json::{Value, json};
use toolyard_catalog::{excerpt, timestamp};

use super::state::{Name, Stage};
use super::{Going, Halt, Run};
use crate::github::{Comment, EFFECT_LINE_BYTES, Urgency};
use crate::protocol::fences;
use crate::sha256;
use crate::store::RunRow;
use crate::text::{fenced, indented};

/// Never shortened: they are small, and a controller needs them whole to answer.
const ESSENTIAL: [&str; 8] =
    ["protocol", "sequence", "task", "handoffSha256", "decisions", "git", "receipt", "compacted"];

fn marker(run: &RunRow) -> String {
    format!("<!-- devbridge-status run={} revision={} sequence=", run.run_id(), run.revision)
}

/// Of any installation.
pub fn is_final_status(body: &str, run: &RunRow) -> bool {
    let heading = body.lines().find(|line| line.starts_with("## ")).unwrap_or_default();
    // A plan that was rejected has failed, under another stage.
    let has_failed = |json: &String| {
        serde_json::from_str::<Value>(json).is_ok_and(|context| context["receipt"]["state"] == "failed")
    };
    body.starts_with(&marker(run))
        && (["COMPLETED", "FAILED", "CANCELLED"].iter().any(|stage| heading.contains(stage))
            || fences(body, "devbridge-context").iter().any(has_failed))
}

impl Run<'_> {
    /// If GitHub does not take it now, the work goes on and it is sent later.
    pub(super) async fn announce(&mut self, stage: Stage, summary: &str) -> Going<()> {
        self.note(summary);
        self.state.set_stage(stage, summary.to_owned());
        self.try_to_report().await
    }

    pub(super) async fn show_life(&mut self) -> Going<()> {
        let (config, github) = (&self.service.config, &self.service.github);
        let interval = if self.state.is_unreported {
            github.poll_interval
        } else {
            config.progress_interval.max(github.poll_interval)
        };
        if Utc::now() < self.state.reported_at + interval { Ok(()) } else { self.try_to_report().await }
    }

    async fn try_to_report(&mut self) -> Going<()> {
        self.state.reported_at = Utc::now();
        self.save().await;
        match self.report().await {
            Err(Halt::Trouble(failure)) => {
                self.held.log(&format!("The status comment is behind. {}", failure.message));
                Ok(())
            }
            reported => reported,
        }
    }

    pub(super) async fn report(&mut self) -> Going<()> {
        self.confirm_lease().await?;
        // Saving also shows that this replica still has the run.
        self.state.sequence += 1;
        self.save().await;
        let urgency = match self.state.stage {
            _ if self.state.name.is_final() => Urgency::Final,
            Some(Stage::WaitingFeedback | Stage::HardGatePending) => Urgency::Needed,
            _ => Urgency::Routine,
        };
        let (RunRow { queue, issue, revision, .. }, body) = (self.row, &self.comment());
        self.service.github.keep_comment(&Comment { queue, issue: *issue, name: revision, body, urgency }).await?;
        (self.state.is_unreported, self.state.reported_at) = (false, Utc::now());
        self.save().await;
        Ok(())
    }

    fn comment(&self) -> String {
        let (state, redactor) = (&self.state, self.service.github.redactor());
        let stage = json!(state.stage);
        let head = format!(
            "{}{} -->\n## Toolyard {} — {}\n\n",
            marker(self.row),
            state.sequence,
            self.service.tag,
            stage.as_str().unwrap_or_default()
        );
        let (summary, mut context) = (redactor.text(&state.summary), self.context());
        redactor.value(&mut context);
        let is_stuck = matches!(state.name, Name::Failed | Name::WaitingFeedback);
        let diagnostics = state.output_tail.as_deref().filter(|_| is_stuck).map(|tail| redactor.text(tail));
        let mut room = 20_000;
        loop {
            let mut body = format!("{head}{}\n{}", indented(&excerpt(&summary, room.max(100))), self.how_to_answer());
            body.push_str(&fenced("devbridge-context", &context));
            if let Some(tail) = diagnostics.as_ref().filter(|tail| tail.len() <= room) {
                body.push_str(&format!("\nThe end of the last output:\n\n{}", indented(tail)));
            }
            if room == 0 || body.len() + EFFECT_LINE_BYTES <= self.service.config.max_comment_bytes {
                return body;
            }
            room /= 2;
            context["compacted"] = true.into();
            for (name, member) in context.as_object_mut().into_iter().flatten() {
                match (name.as_str(), member) {
                    ("decisions", Value::Array(all)) => drop(all.drain(..all.len().saturating_sub(1))),
                    (name, _) if ESSENTIAL.contains(&name) => {}
                    (_, member) if room == 0 => *member = Value::Null,
                    (_, member) => shorten(member, room),
                }
            }
        }
    }

    /// Not as a fence of that name, or quoting this comment would be an answer.
    fn how_to_answer(&self) -> String {
        let names = format!("runId: {}\ntaskRevision: {}", self.row.run_id(), self.row.revision);
        match (self.state.stage, self.state.checkpoints.last()) {
            (Some(Stage::HardGatePending), Some(open)) => {
                let (id, digest, until) = (&open.checkpoint_id, &open.subject_digest, timestamp(open.expires_at));
                let names = indented(&format!("{names}\ncheckpointId: {id}\nsubjectDigest: {digest}"));
                format!(
                    "Answer by {until} with a devbridge-decision envelope: approve, reject or redirect.\n\n{names}\n"
                )
            }
            (Some(Stage::WaitingFeedback), _) => {
                format!("Answer with a devbridge-feedback envelope: continue or cancel.\n\n{}\n", indented(&names))
            }
            _ => String::new(),
        }
    }

    fn context(&self) -> Value {
        let (row, task, state) = (self.row, self.task, &self.state);
        let blockers = matches!(state.name, Name::WaitingFeedback | Name::Failed).then_some(&state.summary);
        json!({
            "protocol": "devbridge/context-v1",
            "sequence": state.sequence,
            "task": {
                "queueRepository": self.service.queue_name(&row.queue), "issueNumber": row.issue, "runId": row.run_id(),
                "revision": row.revision, "targetRepository": task.repository,
            },
            "objective": task.instructions,
            "constraints": task.constraints,
            "priorSummary": task.summary,
            "handoff": task.handoff,
            "handoffSha256": task.handoff.as_ref().map(sha256),
            "decisions": state.checkpoints,
            "progress": state.progress,
            "changedFiles": state.changed_files,
            "tests": state.tests,
            "git": state.git,
            "blockers": Vec::from_iter(blockers),
            "nextStep": state.next_step,
            "outputTail": state.output_tail,
            "provenance": [{ "source": "github-issue", "actorIds": row.actors, "contentSha256": task.content_sha256 }],
            "receipt": {
                "installationTag": self.service.tag, "state": state.name, "stage": state.stage, "turns": state.turns,
                "changedFileCount": state.changed_count, "effectiveBaselineSha": state.git.base_sha,
            },
            "liveness": { "observedAt": timestamp(Utc::now()) },
            "toolInventory": { "protocol": "devbridge/tool-inventory-v1", "operations": self.service.registry.names() },
        })
    }
}

/// Strings to `room` characters, and lists to a matching number of items.
fn shorten(value: &mut Value, room: usize) {
    match value {
        // Digests and ids stay whole.
        Value::String(text) => *text = excerpt(text, room.max(100)),
        Value::Array(items) => {
            items.truncate(room / 40);
            items.iter_mut().for_each(|item| shorten(item, room));
        }
        Value::Object(members) => members.values_mut().for_each(|member| shorten(member, room)),
        _ => {}
    }
}
