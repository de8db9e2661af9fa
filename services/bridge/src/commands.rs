//! What `toolyard bridge …` asks of the running service.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use toolyard_catalog::{Code, Failure, excerpt, timestamp};
use toolyard_proto::subjects;
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{BridgeReply, BridgeRequest, Fault, OverviewRequest, UpstreamRequest};

use crate::github::{Comment, Urgency};
use crate::store::RunRow;
use crate::text::fenced;
use crate::{Service, intake, schedule};

const ENDED_RUNS_SHOWN: i64 = 50;
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub async fn answer(service: Arc<Service>, request: BridgeRequest) -> Result<BridgeReply, Fault> {
    let answer = service.tasks.stopping().run_until_cancelled(Box::pin(carry_out(&service, &request))).await;
    Ok(answer.unwrap_or_else(|| Err(Failure::new(Code::Unavailable, "The bridge is stopping. Try again.")))?)
}

async fn carry_out(service: &Service, request: &BridgeRequest) -> Result<BridgeReply, Failure> {
    let (store, until) = (&service.store, Instant::now() + Duration::from_secs(request.wait_seconds.into()));
    let issue = request.issue.map(u64::cast_signed);
    let plain = |output: Vec<u8>| Ok(BridgeReply { output: output.into(), is_not_ready: false });
    let (output, is_ready) = match request.command.as_str() {
        "status" => (status(service).await?, true),
        "poll-once" => {
            let mut found = Vec::new();
            for queue in &service.config.queues {
                found.extend(intake::survey(service, queue).await?);
            }
            let (rejected, tasks): (Vec<_>, Vec<_>) = found.into_iter().partition(|row| row.get("reason").is_some());
            (json!({ "tasks": tasks, "rejected": rejected }), true)
        }
        "run-once" => {
            let has_settled = !store.is_paused().await? && run_once(service, until).await?;
            (status(service).await?, has_settled)
        }
        "pause" => {
            store.set_paused(true).await?;
            while is_at_work(service).await? && Instant::now() < until {
                tokio::time::sleep(LOOK_EVERY).await;
            }
            let status = status(service).await?;
            let is_acknowledged = status["paused"] == true;
            (status, is_acknowledged)
        }
        "resume" => {
            store.set_paused(false).await?;
            service.news.notify_one();
            (status(service).await?, true)
        }
        "inventory" => (inventory(service, request, issue).await?, true),
        "export" | "export-candidate" => return plain(export(service, request).await?),
        "handoff-put" => (service.put_handoff(&request.text).await?.describe(), true),
        "handoff-resume" => {
            let resumed = service.resume_handoff(&request.text).await?;
            let is_ready = resumed["ready"] == true;
            (resumed, is_ready)
        }
        command @ ("handoff-status" | "handoff-seed" | "handoff-project") => {
            let repository = if request.repository.is_empty() { queue(service, request)? } else { &request.repository };
            match (service.latest_handoff(repository).await?.0, command) {
                (Err(reason), _) => (json!({ "ready": false, "reason": reason }), command == "handoff-status"),
                (Ok(handoff), "handoff-status") => (handoff.describe(), true),
                (Ok(handoff), "handoff-seed") => return plain(format!("{}\n", handoff.seed()).into()),
                (Ok(handoff), _) => (service.project_handoff(&handoff, queue(service, request)?, issue).await?, true),
            }
        }
        other => return Err(Failure::unsupported_tool(other)),
    };
    Ok(BridgeReply { output: format!("{output:#}\n").into(), is_not_ready: !is_ready })
}

/// The one that is named, the one that is the repository, or the only one.
fn queue<'a>(service: &'a Service, request: &BridgeRequest) -> Result<&'a String, Failure> {
    let queues = &service.config.queues;
    let named = |name: &str| queues.iter().find(|queue| queue.eq_ignore_ascii_case(name));
    let implied = named(&request.repository).or(queues.first().filter(|_| queues.len() == 1));
    let found = if request.queue.is_empty() { implied } else { named(&request.queue) };
    found.ok_or_else(|| Failure::invalid(format!("Give --queue, which is one of {}.", queues.join(", "))))
}

async fn is_at_work(service: &Service) -> Result<bool, Failure> {
    Ok(service.store.count_open().await?.contains_key("active"))
}

/// False if there was still work at `until`.
async fn run_once(service: &Service, until: Instant) -> Result<bool, Failure> {
    for queue in &service.config.queues {
        intake::poll(service, queue).await?;
    }
    loop {
        // In this order, as a run that ends makes room for the next.
        let was_at_work = is_at_work(service).await?;
        if !schedule::step(service).await? && !was_at_work && !is_at_work(service).await? {
            return Ok(true);
        }
        if Instant::now() >= until {
            return Ok(false);
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

async fn status(service: &Service) -> Result<Value, Failure> {
    let (store, config, mut queues) = (&service.store, &service.config, Vec::new());
    for queue in &config.queues {
        let (polled_at, error) = store.health(queue).await?;
        queues.push(json!({ "repository": queue, "polledAt": polled_at.map(timestamp), "error": error }));
    }
    let (is_paused, counts) = (store.is_paused().await?, store.count_open().await?);
    let describe = |run: &RunRow| {
        let state = run.state().unwrap_or_default();
        json!({
            "runId": run.run_id(), "queueRepository": service.queue_name(&run.queue), "issueNumber": run.issue,
            "revision": run.revision, "jobId": run.job_id, "state": state.name, "stage": state.stage,
            "summary": excerpt(&state.summary, 500), "heldUpBy": state.held_up_by, "git": state.git,
        })
    };
    Ok(json!({
        "installationTag": service.tag,
        "pauseRequested": is_paused,
        "paused": is_paused && !counts.contains_key("active"),
        "executionEnabled": config.execute,
        "autoPushTaskBranches": config.publication.push,
        "repositoryExecution": service.routes().await.unwrap_or_default(),
        "coordination": service.coordinator.describe(),
        "queues": queues,
        "queued": counts.get("queued").unwrap_or(&0),
        "runs": store.started(ENDED_RUNS_SHOWN).await?.iter().map(describe).collect::<Value>(),
    }))
}

async fn inventory(service: &Service, request: &BridgeRequest, issue: Option<i64>) -> Result<Value, Failure> {
    let mut inventory = json!({
        "protocol": "devbridge/tool-inventory-v1",
        "operations": service.registry.inventory(),
        "controllerPlans": service.config.plans,
        "adapters": service.config.models,
        "baselineChannels": Vec::from_iter(service.config.channels.keys()),
        "repositoryExecution": service.routes().await?,
    });
    service.github.redactor().value(&mut inventory);
    if let Some(issue) = issue {
        let fence = fenced("devbridge-tool-inventory", &inventory);
        let body = &format!("<!-- devbridge-tool-inventory -->\n## Toolyard {} inventory\n\n{fence}", service.tag);
        let comment =
            Comment { queue: queue(service, request)?, issue, name: "inventory", body, urgency: Urgency::Routine };
        service.github.keep_comment(&comment).await?;
    }
    Ok(inventory)
}

async fn export(service: &Service, request: &BridgeRequest) -> Result<Vec<u8>, Failure> {
    let issue = request.text.split('-').nth(1).and_then(|number| number.parse().ok());
    let runs = service.store.runs_of(queue(service, request)?, issue.as_slice()).await?;
    let state = runs.iter().find(|run| run.run_id() == request.text).and_then(|run| run.state().ok());
    let state = state.ok_or_else(|| Failure::invalid("There is no such run. `toolyard bridge status` lists them."))?;
    let commit = match request.command.as_str() {
        "export" => state.git.head_sha.ok_or("That run has sealed no commit. --candidate gives its work so far."),
        _ => state.candidate.ok_or("That run has no work yet."),
    };
    let commit = commit.map_err(Failure::invalid)?;
    let step = Some(Step::Patch(commit));
    let patch = UpstreamRequest { repository: state.repository, job: state.keeper, step, ..UpstreamRequest::default() };
    Ok(service.bus.ask(subjects::upstream(), &patch).await?.patch.into())
}

impl Service {
    /// Whether a worker that is online offers each of the profiles.
    pub async fn routes(&self) -> Result<Value, Failure> {
        let workers = self.bus.ask(subjects::overview(), &OverviewRequest::default()).await?.workers;
        let facts: Vec<_> =
            workers.iter().filter(|worker| !worker.draining).filter_map(|worker| worker.facts.as_ref()).collect();
        let route = |profile: &String| json!({ "profile": profile, "available": facts.iter().any(|facts| facts.isolated_profiles.contains(profile)) });
        Ok(self.config.profiles.iter().map(route).collect())
    }
}
