//! What is refused gets a clear error and changes nothing.

use std::fs;

use serde_json::{Value, json};
use toolyard_e2e::model::{KEY, ModelServer, SHELL_HARNESS, Turn, as_script};
use toolyard_e2e::{Client, Engine, Folder, Server, WORKSPACE_IMAGE};

use super::{FINGERPRINT, PROJECT, QUICK_DETACH, Rig, WITH_SHELL, with};
use crate::assert_has;

/// As agentbox does it: an ordinary result with `error`.
async fn refused(client: &Client, tool: &str, arguments: Value, code: &str, words: &str) {
    let answer = client.call(tool, with(json!({ "repo_path": "project" }), arguments)).await.failed(code, &[words]);
    assert!(!answer.is_error && answer["error"].as_str().unwrap().contains(words), "{}", answer.text);
}

#[tokio::test]
async fn bad_requests_change_nothing() {
    let rig = Rig::for_scripts("").await;
    let client = rig.client();
    client.sh("mkdir plain && git init -q empty && git clone -q project taken && git -C taken branch agent").await;
    let before = client.sh(FINGERPRINT).await;
    for (more, code, words) in [
        (json!({ "model": "gpt" }), "UNKNOWN_MODEL", "The models are: shell."),
        (json!({ "repo_path": "plain" }), "NOT_A_REPOSITORY", "plain is in no repository"),
        (json!({ "repo_path": "-nowhere $(touch x)" }), "ENOENT", "-nowhere $(touch x) is not a folder"),
        (json!({ "repo_path": "empty" }), "UNKNOWN_REVISION", "has no commit yet"),
        (json!({ "repo_path": "taken" }), "GIT_FAILED", "A branch named agent"),
        (json!({ "repo_path": "a\nb" }), "INVALID_ARGUMENT", "control character"),
        (json!({ "task": " \n" }), "INVALID_ARGUMENT", "`task`"),
    ] {
        refused(client, "delegate_task", with(as_script("true"), more), code, words).await;
    }
    for (branch, code, words) in [
        ("--output=x", "INVALID_ARGUMENT", "cannot begin with a dash"),
        (" -x", "INVALID_ARGUMENT", "cannot begin with a dash"),
        ("nope", "UNKNOWN_REVISION", "no branch or commit nope"),
        ("main:README", "UNKNOWN_REVISION", "no branch or commit"),
        ("^main", "UNKNOWN_REVISION", "does not name one commit"),
    ] {
        refused(client, "run_checks", json!({ "branch": branch, "command": "true" }), code, words).await;
    }
    assert_eq!(client.sh(FINGERPRINT).await, before);
    assert_eq!(rig.fleet.postgres.sql("SELECT count(*) FROM toolyard.jobs WHERE sort = 'orchestration'").await, "0");
}

#[tokio::test]
async fn cleanup_leaves_what_is_someone_elses_running_or_no_agents() {
    let rig = Rig::start(|_| Turn::Hang, |model| model.entry("shell", "anthropic", WITH_SHELL), &QUICK_DETACH).await;
    let (client, ann) = (rig.client(), rig.fleet.client_of(&["ann@example.com"]).await);
    client
        .ok(
            "devbox_workspace",
            json!({ "action": "share", "name": "default", "with": "ann@example.com", "access": "write" }),
        )
        .await;
    let done = rig.script("touch work", json!({})).await;
    let job = rig.begin(as_script("echo began; sleep 600")).await;
    client.await_output(&job, "began").await;
    let running = format!("agent/{}", client.job(&job).await["delegation"]["task_id"].as_str().unwrap());
    let as_agentbox = "git -c user.name=local-agent -c user.email=agent@localhost commit-tree -p HEAD -m 'delegate_task old-1 (m)' HEAD:";
    client.sh(&format!("cd project && git branch agent/by-hand && git branch agent/old-1 $({as_agentbox})")).await;
    let branches = client.sh("git -C project branch").await;

    let theirs = json!({ "branch": done["branch"], "workspace": "operator/default" });
    refused(&ann, "cleanup_delegation", theirs, "NOT_PERMITTED", "someone else's").await;
    assert_has!(ann.ok("list_models", json!({})).await, { "active_tasks": {} });
    for (branch, code, words) in [
        (running.as_str(), "TASK_RUNNING", job.as_str()),
        ("main", "INVALID_ARGUMENT", "agent/ID"),
        ("agent/../main", "INVALID_ARGUMENT", "agent/ID"),
        ("-D", "INVALID_ARGUMENT", "agent/ID"),
        ("agent/by-hand", "INVALID_ARGUMENT", "no delegation's branch"),
    ] {
        refused(client, "cleanup_delegation", json!({ "branch": branch }), code, words).await;
    }
    assert_eq!(client.sh("git -C project branch").await, branches);
    assert_has!(client.job(&job).await, { "status": "running" });

    client.sh(&format!("git -C project checkout -q {}", done["branch"])).await;
    let cleanup = async |branch: &Value| {
        client.ok("cleanup_delegation", json!({ "repo_path": "project", "branch": branch })).await
    };
    assert_has!(cleanup(&done["branch"]).await, { "branch_deleted": false });
    assert_has!(cleanup(&json!("agent/old-1")).await, { "branch_deleted": true, "scratch_removed": false });
}

#[tokio::test]
async fn on_the_host_the_repos_root_is_the_limit_and_the_agent_still_runs_in_a_sandbox() {
    let (folder, engine, model) = (Folder::default(), Engine::get(), ModelServer::start(|_| Turn::Hang).await);
    let (root, token) = (folder.join("data/workspace/allowed").display().to_string(), "the-token-that-agentbox-had");
    let models = format!("{SHELL_HARNESS}{}", model.entry("shell", "anthropic", WITH_SHELL));
    fs::write(folder.join("toolyard.toml"), &models).unwrap();
    fs::write(
        folder.join(".env"),
        format!("AGENTBOX_MCP_TOKEN={token}\nAGENTBOX_REPOS_ROOT={root}\nSTAND_IN_KEY={KEY}\n"),
    )
    .unwrap();
    let mut server = Server::start_in(folder, &[("DOCKER_HOST", &engine.address)], |_| {}).await;
    let client = server.client.with_token(token);
    assert!(!server.process.log().contains("STAND_IN_KEY") && !client.sh("env").await.contains(KEY));
    let make =
        "git worktree add -q ../allowed/tree && ln -s ../project ../allowed/link && git clone -q . ../allowed/own";
    client.sh(&format!("mkdir allowed; {PROJECT} && {make} && python3 -m venv --without-pip ../env")).await;
    let outside =
        ["project", "allowed/link", "allowed/../project", "allowed/tree"].map(|path| json!({ "repo_path": path }));
    for paths in outside.into_iter().chain([json!({ "repo_path": "allowed/own", "python_env": "env" })]) {
        refused(&client, "delegate_task", with(as_script("true"), paths), "NOT_PERMITTED", "AGENTBOX_REPOS_ROOT").await;
    }
    let marker = server.folder.join("ran-on-the-host").display().to_string();
    let task =
        with(as_script(&format!("touch {marker} work; hostname")), json!({ "repo_path": format!("{root}/own") }));
    refused(&client, "delegate_task", task.clone(), "ISOLATION_UNAVAILABLE", "never runs on a host").await;

    let profile = format!("[profiles.box]\nbackend = 'container'\nimage = '{WORKSPACE_IMAGE}'\nallow_root = true\n");
    fs::write(server.folder.join("toolyard.toml"), models + &profile).unwrap();
    server.process.stop().await;
    server.restart(&[]).await;
    let result = client.result_of("delegate_task", task).await;
    assert!(result["agent_report"].as_str().unwrap().starts_with("workspace"), "{result}");
    assert_eq!(client.sh(&format!("git -C allowed/own diff --name-only HEAD {}", result["branch"])).await, "work\n");
    assert!(!fs::exists(marker).unwrap());

    client.sh("/usr/bin/python3 -m venv --without-pip allowed/own/env").await;
    let command = "python -c 'import sys; print(sys.prefix)'";
    let checks =
        json!({ "repo_path": "allowed/own", "branch": "main", "python_env": "allowed/own/env", "command": command });
    assert_has!(client.result_of("run_checks", checks).await, { "stdout_tail": format!("{root}/own/env\n") });
}
