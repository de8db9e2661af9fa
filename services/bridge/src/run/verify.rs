//! Verification: the plan's operations and the operator's checks, the cheapest first. Each suite gets a fresh sandbox
//! with the candidate, and one that has passed is not run again while its key is the same.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use toolyard_catalog::{Code, text};
use toolyard_common::settings::bridge::{Check, Tier};
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{CheckOut, EntryKind, Examine, ReadFiles, TreeEntry};

use super::children::{Output, Sandbox};
use super::state::{Evidence, Name, Stage, Test, Verification};
use super::{Going, Halt, Run, assertions, failed};
use crate::operations::Work;
use crate::protocol::plan::{Plan, is_within};
use crate::sha256;

/// Part of every key. Raise it when what a pass means changes.
const POLICY_VERSION: u32 = 1;

const CHECK_TIMEOUT: Duration = Duration::from_mins(30);
const TAIL_CHARS: u64 = 2000;

struct Suite<'a> {
    tier: Tier,
    /// `None` for a check, which passes if it exits with 0.
    plan: Option<&'a Plan>,
    /// Each with its id and its operation.
    steps: Vec<(&'a str, &'a str, Work)>,
}

impl Suite<'_> {
    fn runs_code(&self) -> bool {
        self.steps.iter().any(|(.., work)| matches!(work, Work::Command { .. }))
    }
}

/// Where a suite's commands run.
struct Bench {
    sandbox: String,
    folder: String,
    number: u32,
}

impl<'a> Run<'a> {
    pub(super) fn checks(&self) -> impl Iterator<Item = (&'a String, &'a Check)> + use<'a> {
        let target = &self.task.repository;
        let applies = move |check: &Check| {
            check.repositories.is_empty() || check.repositories.iter().any(|name| name.eq_ignore_ascii_case(target))
        };
        self.service.config.checks.iter().filter(move |(_, check)| applies(check))
    }

    fn suites(&self) -> Going<Vec<Suite<'a>>> {
        let mut suites = Vec::new();
        if let Some(plan) = &self.task.plan {
            let steps = plan
                .operations
                .iter()
                .map(|it| Ok((it.id.as_str(), it.operation.as_str(), self.service.registry.resolve(it)?)));
            suites.push(Suite {
                tier: Tier::AffectedArea,
                plan: Some(plan),
                steps: steps.collect::<Result<_, _>>().map_err(failed)?,
            });
        }
        for (name, check) in self.checks() {
            let line = format!("exec bash -c -- {}", shlex::try_quote(&check.command).unwrap_or_default());
            let work =
                Work::Command { line, timeout: check.timeout.unwrap_or(CHECK_TIMEOUT), max_output_bytes: 4 << 20 };
            suites.push(Suite { tier: check.tier, plan: None, steps: vec![(name, "check", work)] });
        }
        suites.sort_by_key(|suite| (suite.runs_code(), suite.tier));
        Ok(suites)
    }

    /// What is wrong with the candidate, if anything is.
    pub(super) async fn verify(&mut self, changes: &[TreeEntry]) -> Going<Option<String>> {
        let was_verified = self.state.verified.take().is_some();
        self.state.name = Name::Verifying;
        self.state.tests.clear();
        let mut sandbox = None;
        for suite in self.suites()? {
            if suite.runs_code() && sandbox.is_none() {
                self.safe_point().await?;
                sandbox = Some(self.sandbox().await?);
            }
            let key = self.key(&suite, sandbox.as_ref().filter(|_| suite.runs_code()))?;
            if let Some(evidence) = self.state.evidence.iter().find(|evidence| evidence.key == key) {
                self.state.tests.extend(evidence.tests.iter().map(|test| Test { reused: true, ..test.clone() }));
                continue;
            }
            if was_verified && !self.state.awaits_decision() {
                self.announce(Stage::Reverifying, "What it was verified with has changed, so it is verified again.")
                    .await?;
            } else if suite.runs_code() && self.state.stage == Some(Stage::Started) {
                self.announce(Stage::Running, "Its operations are running.").await?;
            }
            let bench = match sandbox.take_if(|_| suite.runs_code()) {
                Some(sandbox) => Some(self.set_up(&suite, sandbox, &key).await?),
                None => None,
            };
            let before = self.state.tests.len();
            if let Some(fault) = self.run_suite(&suite, bench.as_ref(), changes).await? {
                // Its verdict is stored with what follows from it. Until then its jobs can be found again.
                return Ok(Some(fault));
            }
            self.state.evidence.push(Evidence { key, tests: self.state.tests[before..].to_vec() });
            self.state.output_tail = None;
            self.save().await;
            if bench.is_some() {
                self.release_sandbox().await?;
            }
        }
        self.state.verified = self.state.candidate.clone();
        if !was_verified {
            self.note(&format!("Verified; operations and checks: {}.", self.state.tests.len()));
            self.state.is_unreported |= self.state.awaits_decision();
        }
        self.save().await;
        Ok(None)
    }

    fn key(&self, suite: &Suite, sandbox: Option<&Sandbox>) -> Going<String> {
        let step = |(id, _, work): &(&str, &str, Work)| match work {
            Work::Command { line, timeout, max_output_bytes } => json!([id, line, timeout.as_secs(), max_output_bytes]),
            Work::SetupStatus => json!([id]),
        };
        let platform = sandbox.map(|sandbox| [&sandbox.provenance.image, &sandbox.provenance.terms]);
        let (subject, steps) =
            ([&self.candidate(), &self.state.git.publication_base_sha], Value::from_iter(suite.steps.iter().map(step)));
        Ok(sha256(
            json!([POLICY_VERSION, subject, suite.plan.is_some(), steps, self.profile().map_err(failed)?, platform])
                .to_string(),
        ))
    }

    /// Goes on with the one that is under way, if that is this one.
    async fn set_up(&mut self, suite: &Suite<'_>, mut sandbox: Sandbox, key: &str) -> Going<Bench> {
        match self.state.verification.clone().filter(|earlier| earlier.sandbox_id == sandbox.id) {
            Some(Verification { key: earlier, number, folder: Some(folder), .. }) if earlier == key => {
                return Ok(Bench { sandbox: sandbox.name, folder, number });
            }
            Some(_) => {
                self.stop_child().await?;
                self.release_sandbox().await?;
                sandbox = self.sandbox().await?;
            }
            None => {}
        }
        self.state.children += 1;
        let mut verification =
            Verification { key: key.to_owned(), number: self.state.children, sandbox_id: sandbox.id, folder: None };
        self.state.verification = Some(verification.clone());
        self.save().await;
        let ephemeral = suite.plan.into_iter().flat_map(Plan::ephemeral);
        let files = ephemeral.filter_map(|file| Some((file.path.clone(), file.content.clone()?.into()))).collect();
        let folder =
            self.git_in(&sandbox.name, Step::CheckOut(CheckOut { commit: self.candidate(), files })).await?.text;
        verification.folder = Some(folder.clone());
        self.state.verification = Some(verification);
        self.save().await;
        Ok(Bench { sandbox: sandbox.name, folder, number: self.state.children })
    }

    async fn run_suite(
        &mut self,
        suite: &Suite<'_>,
        bench: Option<&Bench>,
        changes: &[TreeEntry],
    ) -> Going<Option<String>> {
        let first = self.state.tests.len();
        for (place, (id, operation, work)) in suite.steps.iter().enumerate() {
            self.safe_point().await?;
            let (job, outputs) = self.carry_out(work, bench, place).await?;
            let test = test_of(id, operation, &job, &outputs)?;
            let redactor = self.service.github.redactor();
            let tails = outputs.each_ref().map(|output| {
                text::suffix(&redactor.text(text::suffix(&output.text, TAIL_CHARS * 8)), TAIL_CHARS).to_owned()
            });
            self.state.output_tail = Some(tails.join("\n").trim().to_owned()).filter(|tail| !tail.is_empty());
            self.state.tests.push(test.clone());
            let fault = match (suite.plan, test.exit_code) {
                _ if test.outcome == "timeout" => Some(format!("{id:?} ran past its time limit.")),
                (_, None) => Some(format!("{id:?} was killed. {}", job["error"].as_str().unwrap_or_default())),
                (Some(plan), _) => assertions::after_operation(&plan.assertions, &self.state.tests[first..], &outputs),
                (None, Some(0)) => None,
                (None, Some(code)) => Some(format!("The check {id:?} exited with {code}.")),
            };
            if fault.is_some() {
                return Ok(fault);
            }
        }
        match suite.plan {
            Some(plan) => self.examine(plan, bench, changes).await,
            None => Ok(None),
        }
    }

    /// Its job's record, its stdout and its stderr.
    async fn carry_out(&mut self, work: &Work, bench: Option<&Bench>, place: usize) -> Going<(Value, [Output; 2])> {
        let (Work::Command { line, timeout, max_output_bytes }, Some(bench)) = (work, bench) else {
            let routes = self.service.routes().await?;
            let is_ready = routes.as_array().into_iter().flatten().any(|route| route["available"] == true);
            let text = format!(
                "{}\n",
                json!({ "ready": is_ready, "installationTag": self.service.tag, "repositoryExecution": routes })
            );
            return Ok((json!({ "exitCode": 0 }), [Output { text, is_cut: false }, Output::default()]));
        };
        let line = format!("cd {} || exit\nexport CI=1\n{line}", shlex::try_quote(&bench.folder).unwrap_or_default());
        let job =
            self.run_command(&format!("verify-{}-{place}", bench.number), &bench.sandbox, &line, *timeout).await?;
        let outputs = [
            self.output(&job, "stdout", *max_output_bytes).await?,
            self.output(&job, "stderr", *max_output_bytes).await?,
        ];
        Ok((job, outputs))
    }

    /// The assertions about files, and that the operations have changed nothing that is to be published.
    async fn examine(&mut self, plan: &Plan, bench: Option<&Bench>, changes: &[TreeEntry]) -> Going<Option<String>> {
        let asserted = plan.assertions.iter().filter_map(|assertion| assertion.path());
        let (commit, paths) =
            (self.candidate(), asserted.chain(plan.persistent().map(|file| &file.path)).cloned().collect());
        let mut found = match bench {
            Some(Bench { sandbox, folder, .. }) => {
                self.git_in(sandbox, Step::Examine(Examine { commit, folder: folder.clone(), paths })).await?
            }
            None => self.git(Step::ReadFiles(ReadFiles { commit, paths })).await?,
        };
        if bench.is_none() {
            let written = plan.ephemeral().filter_map(|file| Some((file.path.clone(), sha256(file.content.as_ref()?))));
            found
                .entries
                .splice(..0, written.map(|(path, digest)| TreeEntry { path, kind: EntryKind::File.into(), digest }));
        }
        let is_as_planned = |path: &String, content: Option<&String>| {
            found
                .entries
                .iter()
                .any(|entry| entry.path == *path && entry.digest == content.map(sha256).unwrap_or_default())
        };
        let altered =
            plan.persistent().filter(|file| !is_as_planned(&file.path, file.content.as_ref())).map(|file| &file.path);
        let is_ephemeral = |path: &&String| plan.ephemeral().any(|file| is_within(path, &file.path));
        let stray = altered.chain(found.changed.iter().filter(|path| !is_ephemeral(path))).next();
        let fault = assertions::at_the_end(&plan.assertions, &found.entries, changes.is_empty() && stray.is_none());
        Ok(fault
            .or(stray
                .map(|path| format!("An operation changed or left {path:?}, which the plan does not provide for."))))
    }
}

/// A command that was lost says nothing about the candidate, and is not run again unasked.
fn test_of(id: &str, operation: &str, job: &Value, [stdout, stderr]: &[Output; 2]) -> Going<Test> {
    let (code, error) = (job["errorCode"].as_str().and_then(Code::named), job["error"].as_str().unwrap_or_default());
    let outcome = match code {
        _ if job["status"] == "timed_out" => "timeout",
        _ if job["exitCode"].is_i64() => "exited",
        Some(Code::Signalled | Code::OutOfMemory) => "killed",
        _ => {
            return Err(Halt::Feedback(format!(
                "{id:?} has no result, through no fault of the task's; continue verifies afresh. {error}"
            )));
        }
    };
    let [began, ended] = ["startedAtUtc", "completedAtUtc"]
        .map(|name| job[name].as_str().and_then(|time| time.parse::<DateTime<Utc>>().ok()));
    Ok(Test {
        id: id.to_owned(),
        operation: operation.to_owned(),
        outcome: outcome.to_owned(),
        exit_code: job["exitCode"].as_i64(),
        duration_ms: began.zip(ended).map_or(0, |(began, ended)| (ended - began).num_milliseconds()),
        stdout_sha256: sha256(&stdout.text),
        stderr_sha256: sha256(&stderr.text),
        output_truncated: stdout.is_cut || stderr.is_cut,
        reused: false,
    })
}
