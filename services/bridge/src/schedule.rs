//! Gives runs their jobs. Every step looks at what is so and is harmless to repeat, so all replicas do it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use toolyard_catalog::{Code, Failure};
use toolyard_common::calls::succeeded;
use toolyard_proto::subjects;
use toolyard_proto::v1::{FindOrchestration, SubmitOrchestration};

use crate::store::{RunRow, Stop};
use crate::{KIND, Service};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// A run whose jobs keep ending without it is given up.
const MAX_JOBS: i32 = 5;

pub async fn keep_scheduling(service: Arc<Service>, heartbeat: Duration) {
    let (mut reconciled, mut last_error) = (Instant::now(), String::new());
    loop {
        let mut done = step(&service).await.map(drop);
        if reconciled.elapsed() > heartbeat * 4 {
            (done, reconciled) = (done.and(reconcile(&service).await), Instant::now());
        }
        let error = done.err().map(|failure| failure.message).unwrap_or_default();
        if !error.is_empty() && error != last_error {
            tracing::warn!("the bridge's runs are held up: {error}");
        }
        last_error = error;
        let _ = tokio::time::timeout(LOOK_EVERY, service.news.notified()).await;
    }
}

/// Whether any run was due.
pub async fn step(service: &Service) -> Result<bool, Failure> {
    if service.config.execute {
        service.store.admit(&service.config.queues, service.config.max_runs.get()).await?;
    }
    let due = service.store.due().await?;
    for run in &due {
        match &run.job_id {
            Some(job_id) => drop(service.bus.ask(subjects::resume_orchestration(), &find(service, job_id)).await?),
            None => submit(service, run).await?,
        }
    }
    Ok(!due.is_empty())
}

pub fn task_id(run: &RunRow) -> String {
    format!("{KIND}-{}", run.id.simple())
}

fn find(service: &Service, job_id: &str) -> FindOrchestration {
    FindOrchestration { owner: service.caller.id.clone(), job_id: job_id.to_owned(), kind: KIND.to_owned() }
}

async fn submit(service: &Service, run: &RunRow) -> Result<(), Failure> {
    let job = SubmitOrchestration {
        principal: Some(service.caller.clone()),
        kind: KIND.to_owned(),
        spec: run.id.as_bytes().to_vec().into(),
        title: format!("{}#{} {}", run.queue, run.issue, run.run_id()),
        task_id: task_id(run),
        operation_id: format!("run-{}", run.attempt),
        fingerprint: run.revision.clone(),
    };
    service.store.set_job(run, &service.submit(&job).await?).await.map(drop)
}

/// A job that is not in hand can be cancelled, or lost, without its service.
async fn reconcile(service: &Service) -> Result<(), Failure> {
    for run in service.store.started(0).await? {
        let Some(job_id) = &run.job_id else { continue };
        let job: Value = match service.bus.ask(subjects::find_orchestration(), &find(service, job_id)).await {
            Err(failure) if failure.is(Code::JobNotFound) => Value::Null,
            found => serde_json::from_slice(&found?.record).unwrap_or_default(),
        };
        let is_cancelled = job["cancelRequested"] == true;
        match job.is_null() || job["completedAtUtc"].is_string() {
            true if run.attempt >= MAX_JOBS => service.store.end_run(run.id).await?,
            true => {
                service
                    .store
                    .replace_job(run.id, run.attempt, if is_cancelled { Stop::Cancelled } else { Stop::Lost })
                    .await?
            }
            false => is_cancelled && service.store.stop_run(run.id, Stop::Cancelled).await?,
        };
    }
    Ok(())
}

impl Service {
    /// Returns the job's id.
    pub async fn submit(&self, job: &SubmitOrchestration) -> Result<String, Failure> {
        let submitted = succeeded(self.bus.ask(subjects::submit_orchestration(), job).await?.into())?;
        Ok(submitted.data.get("job_id").and_then(Value::as_str).unwrap_or_default().to_owned())
    }
}
