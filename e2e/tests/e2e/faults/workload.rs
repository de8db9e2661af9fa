//! Clients that submit a job, retry until it is acknowledged, watch it, and write down all that they are told.

use std::time::{Duration, Instant};

use rand::prelude::*;
use serde_json::{Value, json};
use toolyard_e2e::{Answer, Client};

use super::cluster::SITES;

/// A client gives up on one attempt after this long, and tries either gateway.
const ATTEMPT: Duration = Duration::from_secs(3);
const GIVE_UP_ON_A_JOB: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct JobHistory {
    pub name: String,
    pub site: usize,
    pub expected_stdout: String,
    request: (&'static str, Value),
    pub first_sent: Instant,
    pub end_seen: Option<Instant>,
    pub submits: u32,
    /// The id in each acknowledgement.
    pub acknowledged: Vec<String>,
    /// A submit after the first acknowledgement was taken as new.
    pub was_forgotten: bool,
    /// The exit code and time of each final state seen.
    pub endings: Vec<Value>,
    /// Each status seen, in order. `missing` is the answer that there is no such job.
    pub statuses: Vec<String>,
    /// From the last look.
    pub logs: Option<(String, String)>,
}

pub struct Caller {
    clients: Vec<Client>,
    random: StdRng,
    pub history: JobHistory,
}

impl Caller {
    pub fn new(clients: &[Client], number: usize, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed ^ (number as u64) << 20);
        let (name, site) = (format!("op{number}"), random.random_range(0..SITES.len()));
        // Some logs are large enough to travel as a byte stream, and some jobs long enough to outlast a lease.
        let lines = *[1, 1, 1, 20, 20, 20, 300, 7000].choose(&mut random).unwrap();
        let pause = *[0.0, 0.0, 0.0, 0.0, 0.2, 0.2, 0.5, 1.0, 2.0, 8.0].choose(&mut random).unwrap();
        let command =
            format!("echo {name} >> ledger; seq -f '{name} %g' {lines}; sleep {pause}; echo end; echo {name} >&2");
        let expected_stdout = (1..=lines).map(|line| format!("{name} {line}\n")).chain(["end\n".to_owned()]).collect();
        let mut arguments = json!({ "command": command, "workspace": SITES[site], "resource_class": "light" });
        let tool = if random.random_bool(0.75) {
            (arguments["task_id"], arguments["operation_id"]) = ("faults".into(), name.as_str().into());
            "devbox_job_submit"
        } else {
            arguments["idempotency_key"] = name.as_str().into();
            "devbox_exec_start"
        };
        let history = JobHistory {
            name,
            site,
            expected_stdout,
            request: (tool, arguments),
            first_sent: Instant::now(),
            end_seen: None,
            submits: 0,
            acknowledged: Vec::new(),
            was_forgotten: false,
            endings: Vec::new(),
            statuses: Vec::new(),
            logs: None,
        };
        Self { clients: clients.to_vec(), random, history }
    }

    pub async fn run(mut self) -> Self {
        self.history.first_sent = Instant::now();
        self.submit().await;
        while self.history.end_seen.is_none() && self.history.first_sent.elapsed() < GIVE_UP_ON_A_JOB {
            // Some callers miss the acknowledgement, and ask again at any stage of the job.
            if self.random.random_bool(0.2) {
                self.submit().await;
            }
            self.look(1).await;
        }
        self
    }

    /// After the faults: the submit once more, the status and the log.
    pub async fn look_back(&mut self) {
        self.look(0).await;
        self.submit().await;
        let Some(id) = self.history.acknowledged.first().cloned() else { return };
        let logs = self.until_answered("devbox_job_logs", json!({ "job_id": id, "max_chars": 100_000 })).await;
        let stream = |logs: &Answer, name: &str| logs.data()[name].as_str().unwrap_or_default().to_owned();
        self.history.logs = logs.map(|logs| (stream(&logs, "stdout"), stream(&logs, "stderr")));
    }

    async fn submit(&mut self) {
        let (tool, arguments) = self.history.request.clone();
        if let Some(answer) = self.until_answered(tool, arguments).await {
            self.history.was_forgotten |= !self.history.acknowledged.is_empty() && answer.data()["replayed"] != true;
            self.history.acknowledged.push(answer.succeeded().job_id());
        }
    }

    async fn look(&mut self, wait_seconds: u64) {
        let Some(id) = self.history.acknowledged.first().cloned() else { return };
        let Some(answer) =
            self.until_answered("devbox_job_status", json!({ "job_id": id, "wait_seconds": wait_seconds })).await
        else {
            return;
        };
        self.history.statuses.push(answer.data()["status"].as_str().unwrap_or("missing").to_owned());
        if answer.data()["completedAtUtc"].is_string() {
            self.history.endings.push(json!([answer.data()["exitCode"], answer.data()["completedAtUtc"]]));
        }
        if answer.data()["completedAtUtc"].is_string() || !answer.is_ok() {
            self.history.end_seen.get_or_insert_with(Instant::now);
        }
    }

    /// Retries whatever an outage explains. Any other answer is returned.
    async fn until_answered(&mut self, tool: &str, arguments: Value) -> Option<Answer> {
        let began = Instant::now();
        while began.elapsed() < GIVE_UP_ON_A_JOB {
            self.history.submits += u32::from(tool == self.history.request.0);
            let client = self.clients.choose(&mut self.random).unwrap();
            if let Ok(Ok(answer)) = tokio::time::timeout(ATTEMPT, client.try_call(tool, arguments.clone())).await
                && !["UNAVAILABLE", "NO_WORKER"].contains(&answer.code())
            {
                return Some(answer);
            }
            tokio::time::sleep(Duration::from_millis(self.random.random_range(200..800))).await;
        }
        None
    }
}
