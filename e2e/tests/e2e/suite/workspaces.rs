use serde_json::{Value, json};
use toolyard_e2e::{Answer, Client, Server, eventually};

use crate::{assert_fields, assert_has};

async fn manage(client: &Client, action: &str, name: &str, more: Value) -> Answer {
    let mut arguments = json!({ "action": action, "name": name });
    arguments.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    client.call("devbox_workspace", arguments).await
}

async fn exec_in(client: &Client, workspace: &str, command: &str) -> Answer {
    client.call("devbox_exec", json!({ "workspace": workspace, "command": command })).await
}

#[tokio::test]
async fn a_new_chat_finds_earlier_work_in_the_list() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    assert_has!(manage(client, "create", "shop", json!({ "description": "Checkout bug" })).await.data(), { "created": true });
    let repositories = r"commit() { git -C $1 -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m x; }
        git init -q -b main origin; commit origin
        git clone -q origin 'clean one'; git clone -q origin a/fix; git -C a/fix checkout -qb topic; commit a/fix; commit a/fix
        head -c 300000 /dev/urandom > a/fix/new; rm -rf origin";
    exec_in(client, "shop", repositories).await.succeeded();
    assert_eq!(client.sh("ls").await, "", "workspaces are apart");
    let job = client.ok("devbox_exec_start", json!({ "workspace": "shop", "command": "exit 2" })).await.job_id();
    client.finished(&job).await;

    let listed = client.ok("devbox_workspace_list", json!({})).await;
    let shop =
        listed.data()["workspaces"].as_array().unwrap().iter().find(|workspace| workspace["name"] == "shop").unwrap();
    assert_has!(shop, { "description": "Checkout bug", "seen_now": true, "repositories_complete": true, "repositories": [
        { "path": "a/fix", "branch": "topic", "dirty": true, "unpushed_commits": 2 },
        { "path": "clean one", "branch": "main", "dirty": false, "unpushed_commits": 0 },
    ] });
    assert!(shop["size_bytes"].as_u64().unwrap() > 300_000 && shop["last_used_at"].is_string());
    assert_has!(shop["recent_jobs"][0], { "id": job, "command": "exit 2", "status": "failed" });
    assert_eq!(
        client.ok("devbox_job_list", json!({})).await.data()["jobs"].as_array().unwrap().len(),
        1,
        "looking makes no job"
    );
}

#[tokio::test]
async fn deleting_refuses_while_work_runs_and_frees_the_name() {
    let server = Server::for_suite(&[("TOOLYARD_MAX_WORKSPACES", "2")]).await;
    let client = &server.client;
    client.sh("true").await;
    manage(client, "create", "../up", json!({})).await.failed("INVALID_ARGUMENT", &["`name`"]);
    manage(client, "create", "w", json!({ "profile": "gpu" })).await.failed("NO_WORKER", &["profiles are"]);
    manage(client, "create", "w", json!({})).await.succeeded();
    assert_has!(manage(client, "create", "w", json!({ "description": "now said" })).await.data(), { "created": false, "description": "now said" });
    manage(client, "create", "w", json!({ "profile": "gpu" })).await.failed("WORKSPACE_EXISTS", &[]);
    manage(client, "create", "third", json!({})).await.failed("WORKSPACE_CAPACITY", &["2"]);
    manage(client, "delete", "default", json!({ "force": true }))
        .await
        .failed("INVALID_ARGUMENT", &["cannot be deleted"]);

    let job = client
        .ok("devbox_exec_start", json!({ "workspace": "w", "command": "touch file; echo began; sleep 600" }))
        .await
        .job_id();
    client.await_output(&job, "began").await;
    manage(client, "delete", "w", json!({})).await.failed("WORKSPACE_BUSY", &["force"]);
    assert_eq!(exec_in(client, "w", "ls").await.stdout(), "file\n");
    manage(client, "delete", "w", json!({ "force": true })).await.succeeded();
    assert_has!(client.job(&job).await, { "status": "cancelled", "workspace": "w" });
    exec_in(client, "w", "ls").await.failed("WORKSPACE_NOT_FOUND", &["devbox_workspace"]);
    manage(client, "delete", "w", json!({})).await.failed("WORKSPACE_NOT_FOUND", &[]);
    manage(client, "create", "w", json!({})).await.succeeded();
    assert_eq!(exec_in(client, "w", "ls").await.succeeded().stdout(), "");
}

#[tokio::test]
async fn stopping_refuses_while_work_runs_unless_forced_and_keeps_the_files() {
    let server = Server::for_suite(&[("MCP_EXEC_MAX_CONCURRENT", "2")]).await;
    let client = &server.client;
    for tool in ["devbox_stop", "devbox_restart", "devbox_recreate"] {
        client.sh("echo kept > file; setsid sleep 600 > /dev/null 2>&1 & echo $! > stray").await;
        let running = client
            .ok("devbox_exec_start", json!({ "command": "echo began; sleep 600", "resource_class": "light" }))
            .await
            .job_id();
        client.await_output(&running, "began").await;
        let queued = client.start_job("rm file").await;
        client.call(tool, json!({})).await.failed("WORKSPACE_BUSY", &["force"]);
        let forced = client.ok(tool, json!({ "force": true })).await;
        assert_fields(
            forced.data(),
            "mode exists running status name workspacePath platform hostShell controlAction controlMessage",
        );
        for job in [running, queued] {
            assert_has!(client.job(&job).await, { "status": "cancelled" });
        }
        client.ok("devbox_start", json!({})).await;
        assert_eq!(client.sh("cat file; grep -s 60[0] /proc/$(cat stray)/cmdline; true").await, "kept\n");
        client.ok(tool, json!({})).await;
    }
}

#[tokio::test]
async fn a_workspace_over_its_quota_takes_only_reads_and_clean_ups() {
    let server = Server::for_suite(&[("TOOLYARD_WORKSPACE_QUOTA", "1mb"), ("MCP_JOB_HEARTBEAT_MS", "200")]).await;
    let client = &server.client;
    client
        .call("devbox_write_file", json!({ "path": "f", "content": "x".repeat(1 << 20) }))
        .await
        .failed("QUOTA_EXCEEDED", &["1048576"]);
    let filler = client.start_job("head -c 2000000 /dev/urandom > big; seq 100000").await;
    assert_has!(client.finished(&filler).await["logs"]["stdout"], { "totalBytes": 588_895, "truncated": false });
    eventually("the workspace to be measured", async || {
        let status = client.ok("devbox_status", json!({})).await;
        if status.summary().contains("workspace-over-quota") { Ok(()) } else { Err(status) }
    })
    .await;
    client.exec("touch more").await.failed("QUOTA_EXCEEDED", &["Delete something"]);
    client.call("devbox_write_file", json!({ "path": "f", "content": "" })).await.failed("QUOTA_EXCEEDED", &[]);
    assert_has!(client.finished(&client.start_job("touch more").await).await, { "errorCode": "QUOTA_EXCEEDED" });
    assert_eq!(client.ok("devbox_exec_readonly", json!({ "command": "echo *" })).await.stdout(), "big\n");
    client.sh("rm big").await;
    client.sh("touch more").await;
}

#[tokio::test]
async fn status_gives_cached_versions_and_starts_no_process() {
    let server = Server::for_suite(&[("MCP_JOB_HEARTBEAT_MS", "200")]).await;
    let client = &server.client;
    let version = client.sh("git --version | cut -d' ' -f3").await;
    let status = eventually("the versions", async || {
        let status = client.ok("devbox_status", json!({})).await;
        if status.data()["versionsCached"] == true { Ok(status) } else { Err(status) }
    })
    .await;
    assert_eq!(status.data()["versions"][0], format!("git={}", version.trim()));
    assert_fields(
        &status.data()["executionStore"],
        "ok sampledAtUtc durationMs jobsWritable schedulerWritable freeBytes totalBytes freePercent freeBytesTrendPerHour
         freeBytesTrendSampleCount freeBytesTrendWindowSeconds diskPressure warningFreeBytes warningFreePercent minimumFreeBytes error",
    );
    client.ok("devbox_stop", json!({})).await;
    assert_has!(client.ok("devbox_status", json!({})).await.data(), { "versions": status.data()["versions"] });
    toolyard_e2e::until("the stopped runner to be gone, and no other started", async || {
        server.folder.runners().is_empty() && server.folder.qemus().is_empty()
    })
    .await;
}
