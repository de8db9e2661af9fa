//! What is deleted when. Age is made by changing the times in Postgres.

use serde_json::json;
use toolyard_e2e::{Fleet, eventually, until};

use crate::{UNTIL_GO, assert_has};

async fn await_jobs(fleet: &Fleet, expected: &[&String]) {
    eventually("retention", async || {
        let listed = fleet.client.ok("devbox_job_list", json!({ "order": "newest" })).await;
        let ids: Vec<_> = listed.data()["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .map(|job| job["id"].as_str().unwrap().to_owned())
            .collect();
        if ids.iter().eq(expected.iter().copied()) { Ok(()) } else { Err(ids) }
    })
    .await;
}

#[tokio::test]
async fn the_oldest_finished_jobs_go_past_each_limit_and_a_live_one_never() {
    let limits = [
        ("TOOLYARD_MAINTENANCE_SECONDS", "1"),
        ("MCP_JOB_STORE_MAX_TERMINAL_JOBS", "3"),
        ("MCP_JOB_STORE_MAX_BYTES", "1mb"),
    ];
    let fleet = Fleet::start(&limits).await;
    let client = &fleet.client;
    let live = client.start_job(&format!("seq 300000; {UNTIL_GO}")).await;
    client.await_output(&live, "300000").await;
    fleet.postgres.sql("UPDATE toolyard.jobs SET created_at = now() - interval '1 year'").await;
    let run = async |command: &str| {
        let job = client.start_job(command).await;
        client.finished(&job).await;
        job
    };
    let small = [run("echo 1").await, run("echo 2").await, run("echo 3").await, run("echo 4").await];
    await_jobs(&fleet, &[&live, &small[1], &small[2], &small[3]]).await;
    let large = [run("seq 100000").await, run("seq 100000").await];
    await_jobs(&fleet, &[&live, &large[1]]).await;
    client.call("devbox_job_logs", json!({ "job_id": large[0] })).await.failed("JOB_NOT_FOUND", &["deleted"]);
    assert_eq!(fleet.postgres.sql("SELECT count(DISTINCT job) FROM toolyard.job_logs").await, "2");
    assert_eq!(
        client.ok("devbox_job_logs", json!({ "job_id": live, "stdout_offset": 0, "max_chars": 100 })).await.data()["logs"]
            ["stdout"]["offset"],
        0
    );
}

#[tokio::test]
async fn a_receipt_outlives_its_job_and_then_makes_room() {
    let fleet = Fleet::start(&[("TOOLYARD_MAINTENANCE_SECONDS", "1"), ("MCP_JOB_MAX_OPERATION_RECEIPTS", "2")]).await;
    let (client, postgres) = (&fleet.client, &fleet.postgres);
    let live = client.submit("live", UNTIL_GO).await.job_id();
    client.finished(&client.submit("old", "echo x >> runs").await.job_id()).await;
    client.submit("third", "true").await.failed("OPERATION_CAPACITY", &["2 receipts"]);

    // The trigger that keeps final states would refuse this.
    postgres.sql("SET session_replication_role = replica; UPDATE toolyard.jobs SET completed_at = completed_at - interval '31 days'").await;
    await_jobs(&fleet, &[&live]).await;
    assert_has!(client.submit("old", "echo x >> runs").await.succeeded().data()["job"], { "status": "result_expired" });
    assert_eq!(client.sh("cat runs").await, "x\n");
    assert!(client.ok("devbox_status", json!({})).await.data()["jobMaintenance"]["lastRunAtUtc"].is_string());

    postgres.sql("UPDATE toolyard.receipts SET created_at = now() - interval '91 days'").await;
    until("room for a receipt", async || client.submit("third", "true").await.is_ok()).await;
    assert_has!(client.submit("live", UNTIL_GO).await.data(), { "replayed": true });
}

#[tokio::test]
async fn at_the_limit_of_tasks_only_a_stale_one_gives_way() {
    let fleet = Fleet::start(&[]).await;
    let put = async |task: &str| {
        fleet.client.call("devbox_task_put", json!({ "task_id": task, "expected_revision": 0, "state": 1 })).await
    };
    put("first").await.succeeded();
    fleet.postgres.sql("INSERT INTO toolyard.checkpoints SELECT owner, n, 1, '1' FROM toolyard.checkpoints, generate_series(2, 10000) n").await;
    put("new").await.failed("TASK_CAPACITY", &["10000"]);
    fleet
        .postgres
        .sql("UPDATE toolyard.checkpoints SET updated_at = now() - interval '31 days' WHERE task_id = '7'")
        .await;
    put("new").await.succeeded();
    assert_has!(fleet.client.ok("devbox_task_get", json!({ "task_id": "7" })).await.data(), { "exists": false });
}
