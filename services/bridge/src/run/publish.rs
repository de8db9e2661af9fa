//! Sealing, and publishing exactly the commit that was verified.

use reqwest::Method;
use serde_json::{Value, json};
use toolyard_catalog::{Code, Failure};
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{CreateRef, TreeEntry};

use super::state::Name;
use super::{Going, Run, failed};
use crate::github::{Call, Urgency};

impl Run<'_> {
    /// From here on the candidate is the run's result, which can be exported or pushed.
    pub(super) async fn seal(&mut self) -> Going<()> {
        self.safe_point().await?;
        (self.state.name, self.state.git.head_sha) = (Name::Publishing, self.state.verified.clone());
        self.save().await;
        Ok(())
    }

    pub(super) async fn publish(&mut self, changes: &[TreeEntry]) -> Going<String> {
        let (publication, run) = (&self.service.config.publication, self.row.run_id());
        if changes.is_empty() && !(publication.push && publication.even_if_unchanged) {
            self.state.git.reason = Some("no-project-diff".to_owned());
            return Ok("Complete. It changes no file, so nothing was pushed.".to_owned());
        }
        if !publication.push {
            self.state.git.reason = Some("push-disabled".to_owned());
            return Ok(format!(
                "Complete, and not pushed, as pushing is off. The operator can get it with: toolyard bridge export {run}"
            ));
        }
        self.safe_point().await?;
        let own = self.service.config.coordination.as_ref().map(|_| self.service.coordinator.fingerprint() + "/");
        let branch = format!(
            "{}/{}issue-{}-{}",
            publication.branch_prefix,
            own.unwrap_or_default(),
            self.row.issue,
            &self.row.revision[..12]
        );
        self.state.git.branch = Some(branch.clone());
        self.save().await;
        let commit = self.state.git.head_sha.clone().unwrap_or_default();
        let now = self
            .git(Step::CreateRef(CreateRef { name: format!("refs/heads/{branch}"), commit: commit.clone() }))
            .await?
            .commit;
        if now != commit {
            self.state.git.reason = Some("branch-taken".to_owned());
            return Err(failed(format!(
                "{branch} is at {now}, which this run did not put there, so it was left alone."
            )));
        }
        self.complete_publication().await
    }

    pub(super) async fn has_pushed(&self) -> Going<bool> {
        match (&self.state.git.branch, &self.state.git.head_sha) {
            _ if self.state.git.published => Ok(true),
            (Some(branch), Some(head)) => match self.git(Step::ReadRef(format!("refs/heads/{branch}"))).await {
                // A run whose remote is lost for good must still be able to end.
                Err(_) if self.state.name == Name::WaitingFeedback && self.heed().await.is_err() => Ok(false),
                read => Ok(read?.commit == *head),
            },
            _ => Ok(false),
        }
    }

    pub(super) async fn complete_publication(&mut self) -> Going<String> {
        let branch = self.state.git.branch.clone().unwrap_or_default();
        self.state.git.published = true;
        self.save().await;
        let pushed =
            format!("Complete. {} is pushed to {branch}.", self.state.git.head_sha.as_deref().unwrap_or_default());
        if !self.service.config.publication.draft_pull_request {
            return Ok(pushed);
        }
        self.confirm_lease().await?;
        match self.open_pull_request(&branch).await {
            Ok(number) => {
                self.state.git.pull_request = number;
                Ok(format!("{pushed} Its draft pull request is number {}.", number.unwrap_or_default()))
            }
            Err(failure) if failure.is(Code::GithubFailed) => {
                Ok(format!("{pushed} No pull request was opened. {}", failure.message))
            }
            Err(failure) => Err(failure.into()),
        }
    }

    /// It has no text of the task's or a guest's.
    async fn open_pull_request(&self, branch: &str) -> Result<Option<u64>, Failure> {
        let (github, repository) = (&self.service.github, &self.task.repository);
        let head = format!("{}:{branch}", repository.split('/').next().unwrap_or_default());
        let list = Call {
            urgency: Urgency::Needed,
            ..Call::get(repository, github.rest(repository, "pulls", &[("head", &head), ("state", "all")]))
        };
        let find = async || Ok::<_, Failure>(github.send(&list).await?.accepted()?.body[0]["number"].as_u64());
        if let Some(number) = find().await? {
            return Ok(Some(number));
        }
        let body: Value = json!({
            "title": self.authorship().message,
            "body": format!("For {}#{}, from the run {}.", self.service.queue_name(&self.row.queue), self.row.issue, self.row.run_id()),
            "head": branch,
            "base": self.state.git.base_ref.trim_start_matches("refs/heads/"),
            "draft": true,
        });
        let open =
            Call { method: Method::POST, url: github.rest(repository, "pulls", &[]), body: Some(body), ..list.clone() };
        match github.write(&open).await?.accepted() {
            Ok(opened) => Ok(opened.body["number"].as_u64()),
            // An earlier attempt may have landed since.
            Err(failure) => find().await?.map(Some).ok_or(failure),
        }
    }
}
