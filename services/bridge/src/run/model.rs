//! A task with no plan. Each turn is a delegation, whose sandbox begins with the work so far.

use prost::Message;
use serde_json::Value;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::unix_ms;
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{AgentSpec, MakeCommit, Rebase, SubmitOrchestration, TaskSpec};

use super::state::{Name, Stage, Turn};
use super::{Going, Halt, Run, failed};
use crate::protocol::fences;
use crate::schedule::task_id;

const BRIEF: &str = include_str!("brief.md");
const DELEGATION: &str = "delegation";

/// Of the harness, within one of our turns.
const MAX_STEPS: u32 = 100;

impl Run<'_> {
    /// A name that is not among those allowed gives the default.
    pub(super) fn model(&self) -> Result<&String, String> {
        let models = &self.service.config.models;
        let preferred = models.iter().find(|model| Some(*model) == self.task.preferred_tool.as_ref());
        let off = "The task has no controllerPlan, and the operator has given the bridge no model (bridge.models).";
        preferred.or(models.first()).ok_or_else(|| off.to_owned())
    }

    pub(super) fn ask_for_turn(&mut self, start: String, base: String) {
        self.state.turn = Some(Turn { start, base, number: None });
    }

    pub(super) async fn take_turn(&mut self) -> Going<()> {
        let Some(mut turn) = self.state.turn.clone() else { return Ok(()) };
        self.safe_point().await?;
        if turn.number.is_none() {
            self.check_turns()?;
            (self.state.turns, self.state.children) = (self.state.turns + 1, self.state.children + 1);
            turn.number = Some(self.state.children);
            (self.state.name, self.state.turn) = (Name::Invoking, Some(turn.clone()));
            match self.state.stage {
                Some(Stage::Started) => self.announce(Stage::Running, "A model is working on it.").await?,
                _ => self.save().await,
            }
        }
        let job_id = self.service.submit(&self.delegation(&turn)?).await?;
        let job = self.await_child(job_id).await?;
        let result = &job[DELEGATION];
        let status = result["status"].as_str().unwrap_or_default();
        let error = job["error"].as_str().unwrap_or("The model's turn ended with no result.");
        if let Some(commit) = result["commit"].as_str() {
            let squash = MakeCommit {
                parent: turn.base.clone(),
                files_of: commit.to_owned(),
                edits: Vec::new(),
                authorship: Some(self.authorship()),
            };
            let candidate = self.git(Step::MakeCommit(squash)).await?.commit;
            self.state.set_candidate(candidate.clone(), turn.base.clone());
            turn.start = candidate;
        }
        self.ask_for_turn(turn.start, turn.base);
        if result["commit"].is_null() || matches!(status, "model_unavailable" | "interrupted") {
            // No fault of the model's, so it costs no turn.
            self.state.turns -= 1;
            let code =
                job["errorCode"].as_str().and_then(Code::named).filter(|code| *code == Code::IsolationUnavailable);
            return Err(Failure::new(code.unwrap_or(Code::AgentFailed), error).into());
        }
        self.state.guidance.clear();
        let went = self.read_report(status, error, result["agent_report"].as_str().unwrap_or_default());
        // A halt is stored together with its consequence.
        if went.is_ok() {
            self.save().await;
        }
        went
    }

    fn read_report(&mut self, status: &str, error: &str, report: &str) -> Going<()> {
        let said: Value = fences(report, "devbridge-result")
            .pop()
            .and_then(|json| serde_json::from_str(&json).ok())
            .unwrap_or_default();
        let redactor = self.service.github.redactor();
        let field = |name: &str| said[name].as_str().map(|text| excerpt(&redactor.text(text), 2000));
        let summary = field("summary").unwrap_or_else(|| excerpt(&redactor.text(report.trim()), 2000));
        self.note(&format!("Turn {}: {summary}", self.state.turns));
        (self.state.next_step, self.state.output_tail) = (field("nextStep"), None);
        match (status, said["status"].as_str()) {
            ("success", Some("failed")) => return Err(failed(format!("The model gave up: {summary}"))),
            ("success", Some("blocked")) => {
                return Err(Halt::Feedback(format!("The model is blocked: {}", field("blocker").unwrap_or(summary))));
            }
            ("success", Some("continue")) | ("timeout" | "error_max_turns", _) => {}
            ("success", _) => self.state.turn = None,
            _ => {
                return Err(Halt::Feedback(format!(
                    "The model's turn ended as {status}, and its work is kept. {error}"
                )));
            }
        }
        Ok(())
    }

    fn delegation(&self, turn: &Turn) -> Going<SubmitOrchestration> {
        let name = format!("turn-{}", turn.number.unwrap_or_default());
        let agent = AgentSpec {
            model: self.model().map_err(failed)?.clone(),
            prompt: self.prompt(),
            max_turns: MAX_STEPS,
            has_guide: false,
        };
        let spec = TaskSpec {
            id: format!("{}-{name}", task_id(self.row)),
            principal: Some(self.service.caller.clone()),
            asked_unix_ms: unix_ms(),
            repository: self.task.repository.clone(),
            commit: turn.start.clone(),
            timeout_seconds: self.service.config.turn_timeout.as_secs().try_into().unwrap_or(u32::MAX),
            agent: Some(agent),
            upstream_job: self.state.keeper,
            profile: self.profile().map_err(failed)?.to_owned(),
            ..TaskSpec::default()
        };
        Ok(SubmitOrchestration {
            principal: spec.principal.clone(),
            kind: DELEGATION.to_owned(),
            spec: spec.encode_to_vec().into(),
            title: format!("{} {name}", self.row.run_id()),
            task_id: task_id(self.row),
            fingerprint: turn.start.clone(),
            operation_id: name,
        })
    }

    fn prompt(&self) -> String {
        let (task, state) = (self.task, &self.state);
        let list = |lines: &[String]| lines.iter().map(|line| format!("- {line}\n")).collect::<String>();
        let sections = [
            ("The task", task.instructions.clone()),
            ("Constraints", list(&task.constraints)),
            (
                "Background",
                [&task.summary, &task.handoff].into_iter().flatten().cloned().collect::<Vec<_>>().join("\n\n"),
            ),
            ("So far", list(&state.progress)),
            ("Your last turn's next step", state.next_step.clone().unwrap_or_default()),
            ("For this turn", state.guidance.join("\n\n")),
        ];
        let filled = sections.into_iter().filter(|(_, text)| !text.trim().is_empty());
        filled
            .fold(BRIEF.to_owned(), |prompt, (heading, text)| format!("{prompt}\n# {heading}\n\n{}\n", text.trim_end()))
    }

    /// With conflicts, the candidate stays as it is until a turn has dealt with them.
    pub(super) async fn rebase_for_model(&mut self, tip: &str) -> Going<()> {
        let rebase = Rebase { commit: self.candidate(), onto: tip.to_owned(), authorship: Some(self.authorship()) };
        let rebased = self.git(Step::Rebase(rebase)).await?;
        if rebased.changed.is_empty() {
            self.state.set_candidate(rebased.commit.clone(), tip.to_owned());
            if self.checks().next().is_some() {
                self.state.turns += 1;
                return Ok(());
            }
        }
        self.state.guidance.push(match &rebased.changed[..] {
            [] => "The branch has moved, and your work has been rebased on it. See that it still holds.".to_owned(),
            files => format!("The branch has moved. Resolve the conflicts in: {}.", excerpt(&files.join(", "), 4000)),
        });
        self.ask_for_turn(rebased.commit, tip.to_owned());
        Ok(())
    }
}
