//! The order of a run's steps, and its baseline.

use chrono::Utc;
use toolyard_catalog::Failure;
use toolyard_proto::subjects;
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{Authorship, Lineage, TreeEntry, UpstreamReply, UpstreamRequest};

use super::gate::Gate;
use super::state::{Name, Stage};
use super::{AUTHOR, Going, Halt, Run, failed};
use crate::github::Call;
use crate::protocol::plan::is_reserved;

const MAX_FILES_LISTED: usize = 200;

impl Run<'_> {
    /// Returns the summary of a run that is complete.
    pub(super) async fn advance(&mut self) -> Going<String> {
        // A push that has landed is the truth, whatever has been asked for since.
        if self.has_pushed().await? {
            return self.complete_publication().await;
        }
        self.safe_point().await?;
        if self.state.stage.is_none() {
            self.check_it_is_wanted().await?;
        }
        if self.state.name == Name::WaitingFeedback {
            self.take_feedback().await?;
        }
        self.check_policy().map_err(failed)?;
        if self.state.git.base_sha.is_empty() {
            self.prepare().await?;
        }
        loop {
            self.make_candidate().await?;
            let changes = match self.inspect().await? {
                Ok(changes) => changes,
                Err(fault) => {
                    self.repair(fault).await?;
                    continue;
                }
            };
            let (gate, is_verified) = (self.gate(&changes).await?, self.state.verified == self.state.candidate);
            match gate {
                Gate::SentBack => continue,
                Gate::Shut if is_verified => return Err(self.await_decision()),
                // Before a sandbox is started for evidence that would be void.
                Gate::Open if is_verified && self.follow_baseline().await? => continue,
                _ => {}
            }
            if let Some(fault) = self.verify(&changes).await? {
                self.repair(fault).await?;
                continue;
            }
            if self.gate(&changes).await? != Gate::Open {
                continue;
            }
            self.seal().await?;
            if self.follow_baseline().await? {
                continue;
            }
            if self.service.config.publication.push {
                self.catch_up().await?;
            }
            if self.gate(&changes).await? == Gate::Open {
                return self.publish(&changes).await;
            }
        }
    }

    /// Every time, since the settings may have changed while it waited.
    fn check_policy(&self) -> Result<(), String> {
        let service = self.service;
        if !service.trusts(&self.row.actors) || !service.allows(&self.task.repository) {
            return Err("The operator no longer trusts the task's authors, or allows its repository.".to_owned());
        }
        self.profile()?;
        match &self.task.plan {
            Some(_) if !service.config.plans => Err("The operator has turned plans off (bridge.plans).".to_owned()),
            Some(plan) => {
                plan.operations.iter().try_for_each(|operation| service.registry.resolve(operation).map(drop))
            }
            None => self.model().map(drop),
        }
    }

    /// A task can only choose among those that the operator allows.
    pub(super) fn profile(&self) -> Result<&str, String> {
        let allowed = &self.service.config.profiles;
        let mut asked: Vec<_> =
            self.task.capabilities.iter().filter_map(|token| token.strip_prefix("profile:")).collect();
        // Every sandbox is Linux.
        if asked.len() > 1 || !allowed.iter().any(|name| name == "linux") {
            asked.retain(|name| *name != "linux");
        }
        let found = allowed.iter().find(|name| asked.iter().all(|asked| asked == name)).map(String::as_str);
        found.ok_or_else(|| {
            format!(
                "The task asks for the profile {}, and those allowed are {}.",
                asked.join(" and "),
                allowed.join(", ")
            )
        })
    }

    /// git serves a repository under its old names too, which would get round its owner's and its checks' rules.
    async fn check_name(&self) -> Going<()> {
        let (github, name) = (&self.service.github, &self.task.repository);
        let answer = github.send(&Call::get(name, github.rest(name, "", &[]))).await?;
        if answer.status == reqwest::StatusCode::NOT_FOUND {
            return Err(failed(format!("There is no repository {name}, or the bridge's credential cannot see it.")));
        }
        match answer.accepted()?.body["full_name"].as_str().unwrap_or_default() {
            now if now.eq_ignore_ascii_case(name) => Ok(()),
            now => Err(failed(format!("{name} is now {now}. Name that in the task."))),
        }
    }

    async fn prepare(&mut self) -> Going<()> {
        self.check_name().await?;
        let config = &self.service.config;
        let channel =
            self.task.plan.as_ref().and_then(|plan| plan.channel.as_ref()).or(config.default_channel.as_ref());
        let unknown = |name| failed(format!("There is no channel {name:?}. These are: {:?}.", config.channels.keys()));
        let branch = channel.map(|name| config.channels.get(name).ok_or_else(|| unknown(name))).transpose()?;
        let tip =
            self.git(Step::ReadRef(branch.map_or("HEAD".to_owned(), |branch| format!("refs/heads/{branch}")))).await?;
        if tip.commit.is_empty() {
            return Err(failed(format!("{} has no commit at {}.", self.task.repository, tip.name)));
        }
        let state = &mut self.state;
        (state.repository, state.keeper, state.began_at) =
            (self.task.repository.clone(), self.held.lease.job, Utc::now());
        (state.git.base_ref, state.git.base_sha, state.git.publication_base_sha) =
            (tip.name, tip.commit.clone(), tip.commit.clone());
        if self.task.plan.is_none() {
            self.ask_for_turn(tip.commit.clone(), tip.commit);
        }
        self.announce(Stage::Started, "The task is accepted.").await
    }

    async fn make_candidate(&mut self) -> Going<()> {
        match &self.task.plan {
            Some(plan) if self.state.candidate.is_none() => {
                self.state.name = Name::ControllerPlan;
                let base = self.state.git.base_sha.clone();
                let commit = self.apply(plan, &base).await?.map_err(failed)?;
                self.state.set_candidate(commit, base);
                self.state.turns += 1;
                self.save().await;
            }
            Some(_) => {}
            None => {
                while self.state.turn.is_some() {
                    self.take_turn().await?;
                }
            }
        }
        Ok(())
    }

    /// The cheapest checks, which run no code.
    async fn inspect(&mut self) -> Going<Result<Vec<TreeEntry>, String>> {
        let UpstreamReply { entries, text, .. } = self.git(Step::Changes(self.candidate())).await?;
        self.state.changed_files = entries.iter().take(MAX_FILES_LISTED).map(|entry| entry.path.clone()).collect();
        self.state.changed_count = entries.len();
        let expected = self.task.plan.as_ref().and_then(|plan| plan.expected_changes.as_ref());
        let changed: Vec<_> = entries.iter().map(|entry| &entry.path).collect();
        let unexpected = expected.and_then(|expected| {
            changed.iter().copied().chain(expected).find(|path| expected.contains(path) != changed.contains(path))
        });
        Ok(match (entries.iter().find(|entry| is_reserved(&entry.path)), unexpected) {
            (Some(reserved), _) => Err(format!("Nothing under .devbridge may change, and {:?} has.", reserved.path)),
            (_, Some(unexpected)) => {
                Err(format!("The changed paths are not expectedChangedPaths; they differ in {unexpected:?}."))
            }
            _ if !text.is_empty() => Err(format!("git diff --check refuses the change:\n{text}")),
            _ => Ok(entries),
        })
    }

    /// A model gets a turn for it, and a plan fails.
    async fn repair(&mut self, fault: String) -> Going<()> {
        if self.task.plan.is_some() {
            return Err(failed(fault));
        }
        let output = self.state.output_tail.as_deref().unwrap_or_default();
        self.state.guidance.push(format!("Your work was refused; mend it. {fault}\n{output}"));
        self.ask_for_turn(self.candidate(), self.state.git.publication_base_sha.clone());
        self.announce(Stage::Repairing, &fault).await?;
        Ok(self.release_sandbox().await?)
    }

    /// Whether it had moved. The candidate is then a new one, or a model's turn is due.
    async fn follow_baseline(&mut self) -> Going<bool> {
        let (name, base) = (self.state.git.base_ref.clone(), self.state.git.publication_base_sha.clone());
        let tip = self.git(Step::ReadRef(name.clone())).await?.commit;
        if tip == base {
            return Ok(false);
        }
        if tip.is_empty() {
            return Err(Halt::Feedback(format!("{name} is gone. Bring it back and say continue, or cancel.")));
        }
        let older =
            self.state.rewrite.clone().filter(|(_, is_accepted)| *is_accepted).map_or(base, |(accepted, _)| accepted);
        if !self.git(Step::Lineage(Lineage { older, newer: tip.clone() })).await?.holds {
            self.state.rewrite = Some((tip.clone(), false));
            return Err(Halt::Feedback(format!(
                "{name} was rewritten, and is now {tip}. The candidate is kept; continue moves it there."
            )));
        }
        self.check_turns()?;
        match &self.task.plan {
            Some(plan) => {
                let conflict = |fault| {
                    Halt::Feedback(format!(
                        "{name} has moved to {tip}, where the plan conflicts. The candidate is kept. {fault}"
                    ))
                };
                let commit = self.apply(plan, &tip).await?.map_err(conflict)?;
                self.state.set_candidate(commit, tip.clone());
                self.state.turns += 1;
            }
            None => self.rebase_for_model(&tip).await?,
        }
        self.state.rewrite = None;
        self.announce(
            Stage::Reverifying,
            &format!("{name} has moved to {tip}, so the work is verified again on that."),
        )
        .await?;
        Ok(true)
    }

    pub(super) fn turns_are_spent(&self) -> bool {
        self.state.turns >= self.state.turn_limit.unwrap_or(self.service.config.max_turns.get())
    }

    pub(super) fn check_turns(&self) -> Going<()> {
        match self.turns_are_spent() {
            true => Err(Halt::Feedback(format!(
                "All {} turns are used. continue grants {} more.",
                self.state.turns, self.service.config.max_turns
            ))),
            false => Ok(()),
        }
    }

    pub(super) fn grant_turns(&mut self) {
        self.state.turn_limit = Some(self.state.turns.saturating_add(self.service.config.max_turns.get()));
    }

    pub(super) fn candidate(&self) -> String {
        self.state.candidate.clone().unwrap_or_default()
    }

    /// The same throughout the run, so that a step that is repeated makes the same commit.
    pub(super) fn authorship(&self) -> Authorship {
        Authorship {
            author: AUTHOR.to_owned(),
            unix_seconds: self.state.began_at.timestamp().cast_unsigned(),
            message: format!("DevBridge issue #{} {}", self.row.issue, &self.row.revision[..12]),
        }
    }

    pub(super) async fn git(&self, step: Step) -> Result<UpstreamReply, Failure> {
        self.git_in("", step).await
    }

    pub(super) async fn git_in(&self, sandbox: &str, step: Step) -> Result<UpstreamReply, Failure> {
        let request = UpstreamRequest {
            repository: self.task.repository.clone(),
            job: self.state.keeper,
            principal: Some(self.service.caller.clone()),
            sandbox: sandbox.to_owned(),
            step: Some(step),
        };
        self.service.bus.ask(subjects::upstream(), &request).await
    }
}
