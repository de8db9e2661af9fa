//! Durable jobs: how many finish in a second, and whether a long history slows them.

use std::process::Command;
use std::time::Instant;

use futures::StreamExt;
use serde_json::json;
use toolyard_e2e::{Client, Fleet, Server, until};

use crate::{Report, Times};

const AT_ONCE: usize = 16;
const A_ROUND: usize = 800;

/// Callers submit `true` with a receipt, and the clock stops when the last job has ended. The floor starts the same
/// shell as often. A second figure has each caller also wait for each job, which is twice the calls.
pub async fn throughput(report: &mut Report) {
    let server = Server::start(&[]).await;
    let client = &server.client;
    let count = async |statuses: &[&str]| {
        client.ok("devbox_job_list", json!({ "statuses": statuses, "limit": 1 })).await.data()["jobs"]
            .as_array()
            .unwrap()
            .len()
    };
    let [mut batch, mut awaited, mut floor]: [Times; 3] = Default::default();
    for round in 0..5 {
        let submit = async |name: String| client.submit(&format!("{round}-{name}"), "true").await.succeeded().job_id();
        let callers = || futures::stream::iter(0..A_ROUND);
        let submit_all = async {
            callers().for_each_concurrent(AT_ONCE, async |number| drop(submit(format!("b{number}")).await)).await;
            until("the last job to end", async || count(&["queued", "running"]).await == 0).await;
        };
        batch.measure(submit_all).await;
        let await_each = async |number| drop(client.finished(&submit(format!("a{number}")).await).await);
        awaited.measure(callers().for_each_concurrent(AT_ONCE, await_each)).await;
        let spawn = || {
            (0..A_ROUND / AT_ONCE)
                .for_each(|_| assert!(Command::new("bash").args(["-c", "true"]).status().unwrap().success()))
        };
        floor.measure(async { std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(spawn)))) }).await;
    }
    assert_eq!(count(&["failed", "cancelled", "timed_out", "interrupted"]).await, 0);
    let [batch, awaited, floor] = [batch, awaited, floor].map(|mut times| A_ROUND as f64 * 1000.0 / times.median_ms());
    let figure = |rate: f64| format!("{rate:.0} a second, {:.1}% of {floor:.0} bare spawns", rate / floor * 100.0);
    report.target(
        "durable jobs of `true`, 16 callers",
        &format!("{} (target: at least 20%)", figure(batch)),
        batch >= floor * 0.2,
    );
    report.figure("the same, with a status call for each job", &figure(awaited));
}

/// Two installations that differ only in their history take turns.
pub async fn history(report: &mut Report) {
    let sizes = [10_000, 1_000_000];
    let began = Instant::now();
    let fleets = [with_history(sizes[0]).await, with_history(sizes[1]).await];
    report.figure("storing the histories", &format!("{:.0?}", began.elapsed()));
    let mut times: [[Times; 2]; 4] = Default::default();
    for round in 0..10 {
        for (side, (fleet, size)) in fleets.iter().zip(sizes).enumerate() {
            for number in 0..40 {
                let (client, old) = (&fleet.client, stored_id(rand::random_range(1..=size)));
                let id = times[0][side].measure(client.submit(&format!("{round}-{number}"), "true")).await.job_id();
                client.finished(&id).await;
                times[1][side].measure(client.job(&old)).await;
                times[2][side].measure(list(client, json!({ "cursor": old.min(stored_id(size - 100)) }))).await;
                times[3][side].measure(list(client, json!({ "order": "newest" }))).await;
            }
        }
    }
    for (what, times) in ["submit", "status", "list from a cursor", "list newest first"].into_iter().zip(times) {
        let [small, large] = times.map(|mut times| times.median_ms());
        let figure = format!(
            "{large:.2} ms with 1,000,000 stored, {:.2} times the {small:.2} ms with 10,000 (target: at most 1.5)",
            large / small
        );
        report.target(what, &figure, large <= small * 1.5);
    }
}

fn stored_id(number: u32) -> String {
    format!("job-{number:013}-stored")
}

async fn list(client: &Client, arguments: serde_json::Value) {
    assert_eq!(client.ok("devbox_job_list", arguments).await.data()["jobs"].as_array().unwrap().len(), 50);
}

/// Copies one real job, with its receipt and its log, since running a million would take an hour.
async fn with_history(size: u32) -> Fleet {
    let fleet =
        Fleet::start(&[("MCP_JOB_STORE_MAX_TERMINAL_JOBS", "2000000"), ("MCP_JOB_MAX_OPERATION_RECEIPTS", "2000000")])
            .await;
    fleet.client.finished(&fleet.client.submit("model", "echo done").await.job_id()).await;
    let columns = "owner, sort, kind, task_id, operation_id, label, workspace, spec, title, resource_class, read_only, status, epoch,
                   store_id, seat, child_pid, outcome, log_bytes, created_at, started_at, heartbeat_at, completed_at";
    let copy = format!(
        "SET search_path = toolyard; SET session_replication_role = replica;
         INSERT INTO jobs (id, {columns}) SELECT 'job-' || lpad(n::text, 13, '0') || '-stored', {columns} FROM jobs, generate_series(1, {size}) n;
         INSERT INTO receipts SELECT owner, id, repeat('0', 64), seq FROM jobs WHERE seq > 1;
         INSERT INTO job_logs SELECT seq, owner, 0, 0, 'done ' FROM jobs WHERE seq > 1"
    );
    for sql in [copy.as_str(), "VACUUM ANALYZE", "CHECKPOINT"] {
        fleet.postgres.sql(sql).await;
    }
    until("the fleet to be ready", async || fleet.client.ready_with(1).await.is_ok()).await;
    fleet
}
