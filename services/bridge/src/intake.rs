//! The poller. It lists all of a queue's issues by their last change, so that one conditional request shows a new
//! task, an edit, a comment and a removed label alike.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use toolyard_catalog::{Code, Failure};
use url::Url;

use crate::github::{Call, Comment, Provenance, Urgency, Written};
use crate::protocol::Parsed;
use crate::protocol::task::{Task, run_id};
use crate::store::{NewRun, RunRow};
use crate::text::indented;
use crate::{Service, sha256, signals};

/// GitHub's lists can lag behind its writes.
const OVERLAP: TimeDelta = TimeDelta::minutes(5);

#[derive(Deserialize)]
struct Issue {
    #[serde(flatten)]
    written: Written,
    number: i64,
    state: String,
    labels: Vec<Value>,
    comments: u64,
    pull_request: Option<Value>,
}

enum Verdict {
    Ready(Box<Task>, Vec<i64>),
    Malformed(String),
    Untrusted,
    /// Ask again.
    Stale,
}

pub async fn keep_polling(service: Arc<Service>) {
    loop {
        for queue in &service.config.queues {
            if service.store.claim_poll(queue, service.github.poll_interval).await.unwrap_or(false) {
                let _ = poll(&service, queue).await;
            }
        }
        tokio::time::sleep(Duration::from_secs(1).min(service.github.poll_interval / 4)).await;
    }
}

pub async fn poll(service: &Service, queue: &str) -> Result<(), Failure> {
    let _turn = service.store.lock_queue(queue).await?;
    let config = &service.config;
    let policy = json!([
        config.label,
        config.trusted_actors,
        config.allowed_owners,
        config.gates.approvers,
        service.github.clone_url(queue)
    ]);
    let mut poll = Poll {
        service,
        queue,
        policy: sha256(policy.to_string()),
        pause: service.github.poll_interval,
        is_unsettled: false,
    };
    let polled = poll.run().await;
    let error = polled.as_ref().err().map(|failure| failure.message.as_str());
    if let Some(error) = error
        && service.store.health(queue).await?.1.as_deref() != Some(error)
    {
        tracing::warn!(queue, "the queue cannot be polled: {error}");
    }
    service.store.end_poll(queue, poll.pause, error).await?;
    service.news.notify_one();
    polled
}

/// What a poll would find, for the operator. It changes nothing.
pub async fn survey(service: &Service, queue: &str) -> Result<Vec<Value>, Failure> {
    let (mut next, mut found) = (Some(labelled(service, queue)), Vec::new());
    while let Some(url) = next {
        let page = service.github.send(&Call::get(queue, url)).await?.accepted()?;
        let issues: Vec<Issue> = page.read()?;
        let issues: Vec<_> = issues.iter().filter(|issue| issue.is_selected(service)).collect();
        let runs = service.store.runs_of(queue, &Vec::from_iter(issues.iter().map(|issue| issue.number))).await?;
        for (issue, verdict) in issues.iter().zip(judge(service, queue, &issues).await?) {
            let mut row = match verdict {
                Verdict::Ready(task, _) => {
                    let mut started = runs.iter().filter(|run| run.issue == issue.number && run.phase != "queued");
                    let state = match started.clone().find(|run| run.revision == task.revision) {
                        Some(run) => json!(run.state().ok().map(|state| state.name)),
                        None if started.any(|run| run.phase != "ended") => "deferred-active-revision".into(),
                        None => "queued".into(),
                    };
                    let id = run_id(issue.number, &task.revision);
                    json!({ "runId": id, "revision": task.revision, "targetRepository": task.repository, "state": state })
                }
                Verdict::Malformed(fault) => json!({ "reason": "invalid-envelope", "detail": fault }),
                Verdict::Untrusted => json!({ "reason": "untrusted-actor" }),
                Verdict::Stale => json!({ "reason": "changed-while-read" }),
            };
            (row["queueRepository"], row["issueNumber"]) = (queue.into(), issue.number.into());
            found.push(row);
        }
        next = page.next;
    }
    Ok(found)
}

pub enum Standing {
    /// It is open and labelled, and has the run's text.
    Wanted,
    Changed,
    /// Deleted, or moved to another repository. No list shows that.
    Gone,
}

/// Of the run's issue, at this moment.
pub async fn standing(service: &Service, run: &RunRow, urgency: Urgency) -> Result<Standing, Failure> {
    let (github, queue) = (&service.github, run.queue.as_str());
    let get = |path: &str| Call { urgency, ..Call::get(queue, github.rest(queue, path, &[])) };
    let answer = github.send(&get(&format!("issues/{}", run.issue))).await?;
    if matches!(answer.status, StatusCode::GONE | StatusCode::NOT_FOUND) {
        // A token that has lost its access gets 404 too.
        return github.send(&get("issues")).await?.accepted().map(|_| Standing::Gone);
    }
    let issue: Issue = answer.accepted()?.read()?;
    Ok(match issue.is_selected(service) && issue.written.body().as_bytes() == run.body {
        _ if issue.number != run.issue => Standing::Gone,
        true => Standing::Wanted,
        false => Standing::Changed,
    })
}

fn labelled(service: &Service, queue: &str) -> Url {
    let query = [
        ("state", "open"),
        ("labels", &service.config.label),
        ("sort", "created"),
        ("direction", "asc"),
        ("per_page", "100"),
    ];
    service.github.rest(queue, "issues", &query)
}

impl Issue {
    fn is_selected(&self, service: &Service) -> bool {
        let wanted = service.config.label.to_lowercase();
        let is_it =
            |label: &Value| label["name"].as_str().or(label.as_str()).is_some_and(|name| name.to_lowercase() == wanted);
        self.state == "open" && self.pull_request.is_none() && self.labels.iter().any(is_it)
    }
}

/// One for each. Nothing is asked about, or read from, the issue of an author who is not trusted.
async fn judge(service: &Service, queue: &str, issues: &[&Issue]) -> Result<Vec<Verdict>, Failure> {
    let may_be_trusted = |written: &Written| service.trusts(written.author().as_slice());
    let asked: Vec<_> = issues.iter().map(|issue| &issue.written).filter(|written| may_be_trusted(written)).collect();
    let mut answers = service.github.provenance(queue, &asked, Urgency::Routine).await?.into_iter();
    let verdict = |written: &Written| match may_be_trusted(written).then(|| answers.next()).flatten() {
        Some(Provenance::By(actors)) if service.trusts(&actors) => read_task(service, written.body())
            .map_or_else(Verdict::Malformed, |task| Verdict::Ready(task.into(), actors)),
        Some(Provenance::Stale) => Verdict::Stale,
        _ => Verdict::Untrusted,
    };
    Ok(issues.iter().map(|issue| &issue.written).map(verdict).collect())
}

fn read_task(service: &Service, body: &str) -> Parsed<Task> {
    let task = Task::parse(body)?;
    match service.allows(&task.repository) {
        true => Ok(task),
        false => Err(format!(
            "The owner of {} is not one that the operator allows (bridge.allowed_owners).",
            task.repository
        )),
    }
}

struct Poll<'a> {
    service: &'a Service,
    queue: &'a str,
    policy: String,
    /// Until the next.
    pause: Duration,
    /// Something must be looked at again, so the cursor stays.
    is_unsettled: bool,
}

impl Poll<'_> {
    async fn run(&mut self) -> Result<(), Failure> {
        let (Service { github, store, .. }, queue) = (self.service, self.queue);
        let (etag, seen_until) = store.cursor(queue, &self.policy).await?;
        let changes = github.rest(
            queue,
            "issues",
            &[("state", "all"), ("sort", "updated"), ("direction", "desc"), ("per_page", "100")],
        );
        let head = github.send(&Call { etag: etag.as_deref(), ..Call::get(queue, changes) }).await?;
        self.pause = self.pause.max(head.poll_interval.unwrap_or_default());
        if head.status == StatusCode::NOT_MODIFIED {
            return Ok(());
        }
        let head = head.accepted()?;
        let mut issues: Vec<Issue> = head.read()?;
        let newest = issues.iter().map(|issue| issue.written.updated_at).max().unwrap_or(DateTime::<Utc>::UNIX_EPOCH);
        if seen_until.is_none() && head.next.is_some() {
            self.read_all_labelled().await?;
        }
        let mut next = head.next;
        loop {
            let is_recent = |issue: &Issue| seen_until.is_some_and(|time| issue.written.updated_at >= time - OVERLAP);
            let url = next.filter(|_| issues.last().is_some_and(is_recent));
            self.deal_with(issues).await?;
            let Some(url) = url else { break };
            let page = github.send(&Call::get(queue, url)).await?.accepted()?;
            (issues, next) = (page.read()?, page.next);
        }
        let (etag, seen_until) = if self.is_unsettled { (None, seen_until) } else { (head.etag, Some(newest)) };
        store.set_cursor(queue, &self.policy, etag.as_deref(), seen_until).await.map(drop)
    }

    /// An issue that is closed meanwhile moves another to a page that has been read, so this goes on until a whole pass
    /// finds nothing new.
    async fn read_all_labelled(&mut self) -> Result<(), Failure> {
        for _ in 0..3 {
            let (mut next, mut has_news) = (Some(labelled(self.service, self.queue)), false);
            while let Some(url) = next {
                let page = self.service.github.send(&Call::get(self.queue, url)).await?.accepted()?;
                has_news |= self.deal_with(page.read()?).await?;
                next = page.next;
            }
            if !has_news {
                return Ok(());
            }
        }
        self.is_unsettled = true;
        Ok(())
    }

    /// Whether any had changed.
    async fn deal_with(&mut self, mut issues: Vec<Issue>) -> Result<bool, Failure> {
        let (service, store, queue, policy) = (self.service, &self.service.store, self.queue, self.policy.clone());
        issues.sort_by_key(|issue| issue.number);
        let numbers: Vec<_> = issues.iter().map(|issue| issue.number).collect();
        let (marks, runs) = (store.marks(queue, &numbers).await?, store.runs_of(queue, &numbers).await?);
        let mark = |issue: &Issue| {
            sha256(
                json!([
                    policy,
                    issue.written.updated_at,
                    issue.comments,
                    issue.is_selected(service),
                    issue.written.body()
                ])
                .to_string(),
            )
        };
        let matters = |issue: &Issue| issue.is_selected(service) || marks.contains_key(&issue.number);
        issues.retain(|issue| matters(issue) && marks.get(&issue.number) != Some(&mark(issue)));

        let has_started = |issue: &Issue| {
            let mut started = runs.iter().filter(|run| run.issue == issue.number && run.phase != "queued").peekable();
            started.peek().is_some()
                && Task::parse(issue.written.body()).is_ok_and(|task| started.any(|run| run.revision == task.revision))
        };
        let (candidates, others): (Vec<_>, Vec<_>) =
            issues.iter().partition(|issue| issue.is_selected(service) && !has_started(issue));
        let verdicts = judge(service, queue, &candidates).await?.into_iter().map(Some);
        for (issue, verdict) in
            candidates.into_iter().zip(verdicts).chain(others.into_iter().map(|issue| (issue, None)))
        {
            let kept = if let Some(Verdict::Ready(task, _)) = &verdict { task.revision.as_str() } else { "" };
            store.drop_queued(queue, issue.number, kept).await?;
            match &verdict {
                Some(Verdict::Ready(task, actors)) => {
                    let Written { created_at: opened_at, .. } = issue.written;
                    let (revision, body) = (&task.revision, issue.written.body());
                    store.add_run(NewRun { queue, issue: issue.number, revision, body, actors, opened_at }).await?;
                }
                Some(Verdict::Malformed(fault)) => self.refuse(issue, fault).await?,
                Some(Verdict::Untrusted) => {
                    tracing::info!(queue, issue = issue.number, "an issue's authors are not all trusted")
                }
                Some(Verdict::Stale) | None => {}
            }
            let has_read = issue.comments == 0 || signals::read(service, queue, issue.number, Urgency::Routine).await?;
            match has_read && !matches!(verdict, Some(Verdict::Stale)) {
                true => _ = store.set_mark(queue, issue.number, &mark(issue)).await?,
                false => self.is_unsettled = true,
            }
        }
        Ok(!issues.is_empty())
    }

    async fn refuse(&self, issue: &Issue, fault: &str) -> Result<(), Failure> {
        let (github, digest) = (&self.service.github, sha256(issue.written.body()));
        let body = format!(
            "<!-- devbridge-refusal content={digest} reason=invalid-envelope -->\n## Toolyard {} cannot take this task\n\n{}\n\
             Nothing was run. Edit the issue to try again.\n",
            self.service.tag,
            indented(&github.redactor().text(fault))
        );
        let name = &format!("refusal-{digest}");
        let comment = Comment { queue: self.queue, issue: issue.number, name, body: &body, urgency: Urgency::Routine };
        if self.service.store.has_comment(&comment).await? {
            return Ok(());
        }
        match github.keep_comment(&comment).await {
            // A locked issue must not hold up the others.
            Err(failure) if failure.is(Code::GithubFailed) => {
                tracing::warn!(queue = self.queue, "{}", failure.message);
                Ok(())
            }
            kept => kept.map(drop),
        }
    }
}
