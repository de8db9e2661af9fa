//! Each service in its own process.

use std::process::Command;

use futures::future::join_all;
use nix::sys::signal::Signal;
use serde_json::json;
use toolyard_e2e::{Fleet, Folder, Postgres, Process, Server, eventually, is_alive, signal, until};

use crate::suite::run_sdk;
use crate::{UNTIL_GO, assert_has};

#[tokio::test]
async fn the_sdks_finish_a_coding_task() {
    let fleet = Fleet::start(&[]).await;
    for sdk in ["python", "typescript"] {
        run_sdk(&fleet.folder, Some(&fleet.client), sdk, "task").await;
    }
}

#[tokio::test]
async fn a_missing_service_is_named_and_nothing_is_left_to_run_later() {
    let mut fleet = Fleet::start(&[]).await;
    let client = fleet.client.clone();
    // First with no workspace yet, then with one that is placed.
    for _ in 0..2 {
        fleet.kill_executor().await;
        for tool in ["devbox_exec", "devbox_exec_start", "host_exec"] {
            client
                .call(tool, json!({ "command": "touch ran" }))
                .await
                .failed("NO_WORKER", &["No worker is online", "toolyard executor"]);
        }
        assert_has!(client.ok("devbox_status", json!({})).await.data(), { "status": "unavailable", "workers": [] });
        fleet.executor.restart(&[]);
        client.await_workers(1).await;
        assert_eq!(client.sh("ls").await, "");
    }
    assert_has!(client.ok("devbox_job_list", json!({})).await.data(), { "jobs": [] });

    fleet.kill_jobs().await;
    client.call("devbox_job_list", json!({})).await.failed("UNAVAILABLE", &["toolyard jobs"]);
    assert!(client.ready_with(1).await.is_err());
    assert_eq!(client.sh("echo no database on the way").await, "no database on the way\n");
    fleet.nats.process.kill();
    eventually("the outage to be noticed", async || {
        let answer = client.call("devbox_list_files", json!({})).await;
        if answer.summary().contains("NATS cannot be reached") { Ok(()) } else { Err(answer) }
    })
    .await;
}

#[tokio::test]
async fn a_runner_outlives_its_executor_and_is_adopted() {
    let mut fleet = Fleet::start(&[]).await;
    let client = fleet.client.clone();
    let job = client.start_job(&format!("echo job >> mark; {UNTIL_GO}; seq 100000; echo x > ended")).await;
    client.await_file("mark").await;
    let runners = fleet.folder.runners();
    let kill = async {
        client.await_file("foreground").await;
        fleet.executor.kill();
    };
    let command = format!("echo once >> foreground; {UNTIL_GO}; echo done");
    let (lost, ()) = tokio::join!(client.exec(&command), kill);
    let lost = lost.failed("OUTCOME_UNKNOWN", &["may have run"]);

    // The job ends while there is no executor at all.
    let workspace = fleet.folder.join("site-one/workspace");
    std::fs::write(workspace.join("go"), "").unwrap();
    until("the job to end", async || workspace.join("ended").exists()).await;
    fleet.executor.restart(&[]);
    assert_has!(client.finished(&job).await["logs"]["stdout"], { "totalBytes": 588_895 });
    assert_has!(client.finished(&lost.job_id()).await, { "status": "succeeded" });
    assert_has!(client.logs(&lost.job_id()).await, { "stdout": "done\n" });
    assert_eq!(client.sh("cat mark foreground").await, "job\nonce\n");
    assert_eq!(fleet.folder.runners(), runners);
}

#[tokio::test]
async fn a_runner_that_dies_or_hangs_interrupts_its_jobs_and_leaves_no_process() {
    let fleet = Fleet::start(&[("MCP_JOB_HEARTBEAT_MS", "200"), ("MCP_JOB_ORPHAN_STALE_MS", "5000")]).await;
    let client = &fleet.client;
    for fault in [Signal::SIGKILL, Signal::SIGSTOP] {
        let job =
            client.start_job("echo once >> mark; (setsid sleep 600 & echo $! > escapee); echo began; sleep 600").await;
        client.await_output(&job, "began").await;
        let escapee = client.sh("cat escapee").await.trim().parse().unwrap();
        signal(fleet.folder.runners()[0], fault);
        assert_has!(client.finished(&job).await, { "status": "interrupted", "exitCode": null, "interrupted": true });
        assert!(!is_alive(escapee));
        assert_has!(client.logs(&job).await, { "stdout": "began\n" });
        assert_eq!(client.sh("cat mark; rm mark").await, "once\n");
    }
}

#[tokio::test]
async fn a_runner_that_loses_its_folder_interrupts_its_jobs_and_leaves_the_next_alone() {
    let fleet = Fleet::start(&[]).await;
    let client = &fleet.client;
    let job = client.start_job("echo $$ >> started; echo began; sleep 600").await;
    client.await_output(&job, "began").await;
    let (runner, started) = (fleet.folder.runners()[0], client.sh("cat started").await);
    std::fs::remove_dir_all(std::fs::read_link(format!("/proc/{runner}/cwd")).unwrap()).unwrap();
    assert_eq!(client.sh("cat started").await, started);
    assert_has!(client.finished(&job).await, { "status": "interrupted" });
    until("the runner to exit", async || !is_alive(runner)).await;
    assert!(!is_alive(started.trim().parse().unwrap()));
    assert_eq!(fleet.folder.runners().len(), 1);
    assert_eq!(client.sh("cat started").await, started);
}

#[tokio::test]
async fn a_runner_with_no_work_and_no_executor_exits() {
    let mut fleet = Fleet::start(&[]).await;
    fleet.client.sh("true").await;
    fleet.executor.kill();
    let began = std::time::Instant::now();
    until("half of the runner's minute", async || began.elapsed().as_secs() >= 30 || fleet.folder.runners().is_empty())
        .await;
    assert_eq!(fleet.folder.runners().len(), 1, "it waits for a new executor first");
    until("the runner to exit", async || fleet.folder.runners().is_empty()).await;
}

#[tokio::test]
async fn an_empty_disk_cannot_pass_for_a_site() {
    let mut fleet = Fleet::start(&[]).await;
    fleet.executor.stop().await;
    fleet.executor.restart(&[("TOOLYARD_DATA_DIR", fleet.folder.join("new-disk").to_str().unwrap())]);
    assert!(!fleet.executor.exit().await.success());
    assert!(fleet.executor.log().contains("registered from another data directory"));
}

#[tokio::test]
async fn migrations_are_safe_together_and_tolerate_a_newer_schema() {
    let folder = Folder::default();
    let postgres = Postgres::start(folder.path()).await;
    let url = postgres.url();
    let migrate = async || {
        let output = folder.run(&["migrate"], &[("DATABASE_URL", &url)]).await;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    join_all((0..6).map(|_| migrate())).await;
    assert_eq!(postgres.sql("SELECT count(*) FROM toolyard.lease_clock").await, "1");
    assert_eq!(postgres.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await, "0");
    postgres.sql("INSERT INTO toolyard._sqlx_migrations VALUES (9999, 'newer', now(), true, '', 0)").await;
    migrate().await;
}

#[tokio::test]
async fn a_runner_of_another_build_is_replaced_once_it_is_idle() {
    let mut fleet = Fleet::start(&[("MCP_JOB_HEARTBEAT_MS", "200")]).await;
    let client = fleet.client.clone();
    let job = client.start_job(&format!("echo x > began; {UNTIL_GO}")).await;
    client.await_file("began").await;
    let old = fleet.folder.runners();
    fleet.executor.stop().await;

    let upgraded = fleet.folder.join("upgraded");
    assert!(Command::new("cp").arg(toolyard_e2e::binary()).arg(&upgraded).status().unwrap().success());
    let mut command = Command::new(upgraded);
    command
        .arg("executor")
        .current_dir(fleet.folder.path())
        .env_clear()
        .envs(fleet.folder.environment())
        .envs(fleet.settings());
    command.env("TOOLYARD_SITE", "one").env("TOOLYARD_DATA_DIR", fleet.folder.join("site-one"));
    let _executor = Process::start(command, &fleet.folder.join("upgraded.log"));
    client.await_workers(1).await;
    client.sh("true").await;
    assert_eq!(fleet.folder.runners(), old);
    client.write("go", "").await;
    assert_has!(client.finished(&job).await, { "status": "succeeded" });
    until("the old runner to go", async || !is_alive(old[0])).await;
    client.sh("true").await;
}

/// systemd does not run here. The stand-in does what `systemd-run --scope` is documented to: it runs the command
/// that follows `--` itself, or fails.
#[tokio::test]
async fn under_systemd_a_runner_gets_a_scope_of_its_own_or_a_warning() {
    for (ending, warns) in
        [(r#"while [ "$1" != -- ]; do shift; done; shift; exec "$@""#, false), ("echo Access denied >&2; exit 1", true)]
    {
        let folder = Folder::default();
        let script = format!("#!/bin/sh\necho \"$@\" > {:?}\n{ending}\n", folder.join("asked"));
        let install = ["-c", r#"printf %s "$0" > systemd-run; chmod +x systemd-run"#, &script];
        assert!(Command::new("sh").args(install).current_dir(folder.path()).status().unwrap().success());
        let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
        let server = Server::start_in(folder, &[("INVOCATION_ID", "1"), ("PATH", &path)], |_| {}).await;
        server.client.sh("true").await;
        assert!(std::fs::read_to_string(server.folder.join("asked")).unwrap().contains("--scope"));
        assert_eq!(server.process.log().contains("KillMode=process: Access denied"), warns);
    }
}

#[tokio::test]
async fn a_silent_job_that_has_ended_in_the_record_is_stopped_at_the_next_heartbeat() {
    let fleet = Fleet::start(&[("MCP_JOB_HEARTBEAT_MS", "250")]).await;
    let job = fleet.client.start_job("echo $$; exec sleep 600").await;
    fleet.client.await_output(&job, "\n").await;
    let pid = fleet.client.logs(&job).await["stdout"].as_str().unwrap().trim().parse().unwrap();
    // As when its lease has run out while the site was cut off.
    let end =
        "UPDATE toolyard.jobs SET status = 'interrupted', outcome = '', completed_at = now(), lease_until_ms = NULL";
    fleet.postgres.sql(end).await;
    toolyard_e2e::until("the process to end", async || !toolyard_e2e::is_alive(pid)).await;
    assert!(!fleet.jobs.log().contains("a query failed"), "{}", fleet.jobs.log());
}
