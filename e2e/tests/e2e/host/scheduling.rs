//! Races between replicas, admission, and a second owner.

use futures::StreamExt;
use futures::future::join_all;
use serde_json::json;
use toolyard_e2e::{Fleet, Server, until};

use crate::{UNTIL_GO, assert_has};

#[tokio::test]
async fn of_fifty_racing_puts_one_wins_and_fifty_racing_submits_make_one_job() {
    let fleet = Fleet::start(&[]).await;
    let (_gateway, other) = fleet.another_gateway(&[]).await;
    let jobs = fleet.folder.jobs(&fleet.postgres.url(), &fleet.settings());
    other.await_workers(1).await;
    until("the second job service", async || jobs.log().contains("ready")).await;
    let clients = || [&fleet.client, &other].into_iter().cycle().take(50);

    for revision in 0..2 {
        let put = |writer| json!({ "task_id": "t", "expected_revision": revision, "state": [revision, writer] });
        let answers =
            join_all(clients().enumerate().map(|(writer, client)| client.call("devbox_task_put", put(writer)))).await;
        let (won, lost): (Vec<_>, Vec<_>) = answers.iter().partition(|answer| answer.is_ok());
        assert!(won.len() == 1 && lost.iter().all(|answer| answer.code() == "TASK_CONFLICT"));
        assert_has!(other.ok("devbox_task_get", json!({ "task_id": "t" })).await.data(), { "record": won[0].data()["record"] });
    }

    let answers = join_all(clients().map(|client| client.submit("once", "echo x >> runs"))).await;
    assert!(answers.iter().all(|answer| answer.job_id() == answers[0].job_id()));
    assert_eq!(answers.iter().filter(|answer| answer.data()["replayed"] == false).count(), 1);
    other.finished(&answers[0].job_id()).await;
    assert_eq!(other.sh("cat runs").await, "x\n");
    assert_eq!(fleet.postgres.sql("SELECT count(*) FROM toolyard.jobs").await, "1");
}

#[tokio::test]
async fn with_every_background_slot_taken_a_command_and_a_search_still_run() {
    let server = Server::start(&[
        ("MCP_EXEC_MAX_CONCURRENT", "6"),
        ("MCP_EXEC_IO_HEAVY_CAPACITY", "2"),
        ("MCP_BACKGROUND_QUEUE_TIMEOUT_MS", "8000"),
    ])
    .await;
    let client = &server.client;
    let mut jobs = Vec::new();
    for (class, status) in [
        ("io-heavy", "running"),
        ("io-heavy", "queued"),
        ("light", "running"),
        ("heavy", "running"),
        ("light", "queued"),
    ] {
        jobs.push(
            client.ok("devbox_exec_start", json!({ "command": UNTIL_GO, "resource_class": class })).await.job_id(),
        );
        client.await_status(jobs.last().unwrap(), status).await;
    }
    // Nothing frees a slot before `go`, so an answer at all shows that these did not wait for one.
    for arguments in [
        json!({ "command": "echo needle > file; grep -r needle ." }),
        json!({ "command": "true", "idempotency_key": "k" }),
    ] {
        assert_has!(client.ok("devbox_exec", arguments).await, { "exitCode": 0 });
    }
    client.ok("devbox_search_files", json!({ "pattern": "needle" })).await;
    assert_has!(client.ok("devbox_status", json!({})).await.data()["execution"], { "occupied": 5, "global_queued": 2 });
    assert_has!(client.finished(&jobs[4]).await, { "status": "failed", "errorCode": "QUEUE_TIMEOUT", "startedAtUtc": null });
}

#[tokio::test]
async fn under_constant_foreground_load_a_job_starts_once_it_has_aged() {
    let server = Server::start(&[("MCP_EXEC_MAX_CONCURRENT", "2"), ("MCP_BACKGROUND_PRIORITY_AGE_MS", "2000")]).await;
    let client = &server.client;
    let load =
        futures::stream::repeat(()).take(2000).for_each_concurrent(12, async |()| drop(client.sh("sleep 0.2").await));
    let job = async {
        until("a queue of commands", async || {
            client.ok("devbox_status", json!({})).await.data()["execution"]["global_queued"].as_u64() > Some(6)
        })
        .await;
        client.finished(&client.start_job("true").await).await
    };
    tokio::select! {
        () = load => panic!("the job never started"),
        record = job => assert!(record["queueWaitMs"].as_u64().unwrap() >= 2000, "it did not wait its turn: {record}"),
    }
}

#[tokio::test]
async fn one_owners_five_hundred_jobs_do_not_starve_anothers_one() {
    let fleet = Fleet::start(&[
        ("MCP_EXEC_MAX_CONCURRENT", "3"),
        ("MCP_BACKGROUND_PRIORITY_AGE_MS", "0"),
        ("TOOLYARD_DEFAULT_ROLE", "admin"),
    ])
    .await;
    let (client, order) = (&fleet.client, fleet.folder.join("order"));
    let first =
        json!({ "command": format!("{UNTIL_GO}; echo first >> {order:?}; sleep 1"), "resource_class": "light" });
    futures::stream::repeat(())
        .take(500)
        .for_each_concurrent(8, async |()| drop(client.ok("devbox_exec_start", first.clone()).await))
        .await;
    let colleague = fleet.client_of(&["colleague@example.com"]).await;
    let job = colleague.start_job(&format!("echo colleague >> {order:?}")).await;
    until("both owners' jobs to be queued", async || {
        client.ok("devbox_status", json!({})).await.data()["execution"]["global_queued"] == 499
    })
    .await;
    client.write("go", "").await;
    assert_has!(colleague.finished(&job).await, { "status": "succeeded" });
    let place = std::fs::read_to_string(&order).unwrap().lines().position(|line| line == "colleague").unwrap();
    assert!(place <= 4, "it ran after {place} of the 500");
}
