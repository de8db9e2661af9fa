//! What commands on the host see, and the settings that limit them.

use serde_json::json;
use toolyard_e2e::{Folder, Server};

use crate::{assert_fields, assert_has};

#[tokio::test]
async fn commands_get_the_login_environment_and_no_secret() {
    let folder = Folder::default();
    let profile = "echo noise; echo login >> ~/logins; export FROM_PROFILE='two\nlines'; PATH=~/bin:$PATH\n";
    std::fs::write(folder.join("home/.profile"), profile).unwrap();
    std::fs::write(folder.join("toolyard.toml"), "[profiles.host]\nbackend = 'host'\nenv = { FROM_TOML = 'yes' }")
        .unwrap();
    let settings = [
        ("TOOLYARD_TOKEN", "hunter2"),
        ("AWS_SECRET", "hunter2"),
        ("WANTED", "yes"),
        ("TOOLYARD_PASS_ENV", "WANTED"),
        ("TOOLYARD_LOG", "debug"),
    ];
    let server = Server::start_in(folder, &settings, |_| {}).await;
    let client = &server.client;
    assert_eq!(client.sh("echo \"$FROM_PROFILE\" $FROM_TOML $WANTED").await, "two\nlines yes yes\n");
    assert!(!client.sh("env; cat /proc/$PPID/environ 2>&1; true").await.contains("hunter2"));
    client.sh("mkdir ~/bin; printf '#!/bin/sh\necho own rg' > ~/bin/rg; chmod +x ~/bin/rg").await;
    assert_eq!(client.ok("devbox_run_program", json!({ "program": "rg" })).await.stdout(), "own rg\n");
    assert_eq!(client.sh("cat ~/logins").await, "login\n", "one login shell serves every call");

    client
        .ok("devbox_write_file", json!({ "path": "~/.profile", "content": "export LATER=1\n", "append": true }))
        .await;
    assert_eq!(client.sh("echo $LATER").await, "1\n");
    client.write("~/.profile", "exit 1\n").await;
    assert!(client.exec("true").await.succeeded().summary().contains("login profile was not applied"));
    assert!(!server.process.log().contains("hunter2"));
}

#[tokio::test]
async fn host_tools_have_their_own_folder_and_allowlist() {
    let folder = Folder::default();
    let (project, elsewhere) = (folder.join("my project"), folder.join("elsewhere"));
    let settings = [
        ("HOST_WORKSPACE_PATH", project.to_str().unwrap()),
        ("HOST_DEFAULT_WORKDIR", elsewhere.to_str().unwrap()),
        ("HOST_PROGRAM_ALLOWLIST", "pwd"),
        ("HOST_PROGRAM_ALLOWLIST_REPLACE", "true"),
        ("DEVBOX_PROGRAM_ALLOWLIST", "true"),
        ("TOOLYARD_SITE", "laptop"),
    ];
    let server = Server::start_in(folder, &settings, |_| {}).await;
    let client = &server.client;
    assert_eq!(client.sh("pwd").await.trim(), project.to_str().unwrap());
    for tool in ["host_run_program", "windows_host_run_program"] {
        let answer = client.ok(tool, json!({ "program": "pwd" })).await;
        assert_eq!((answer.stdout().trim(), &answer.data()["site"]), (elsewhere.to_str().unwrap(), &json!("laptop")));
    }
    client.call("host_run_program", json!({ "program": "git" })).await.failed("PROGRAM_NOT_ALLOWED", &["(pwd)"]);
    client.call("devbox_run_program", json!({ "program": "pwd" })).await.failed("PROGRAM_NOT_ALLOWED", &["(true)"]);
    client.ok("host_exec", json!({ "command": "true", "site": "laptop" })).await;
    client
        .call("host_exec", json!({ "command": "true", "site": "lab" }))
        .await
        .failed("NO_WORKER", &["\"lab\"", "laptop"]);

    let status = client.ok("host_status", json!({})).await;
    assert_has!(status.data(), { "enabled": true, "allowlist": ["pwd"], "defaultWorkdir": elsewhere, "powerShellExe": null });
    let status = client.ok("devbox_status", json!({})).await;
    assert_has!(status.data(), { "mode": "host", "status": "ready", "workspacePath": project, "degradedSubsystems": [] });
    assert_fields(
        status.data(),
        "exists running name platform hostDefaultWorkdir hostShell hostShellFallback hostWorkspacePath devboxWorkspacePath
         hostExecEnabled guardian startup jobMaintenance jobQuota execution capabilities performance backgroundTasks
         executionStore operationalWarnings usageTelemetry activeRequestsIncludingCurrent activeRequests versions versionsCached",
    );

    std::fs::remove_dir(&project).unwrap();
    client.exec("ls").await.failed("ENOENT", &["my project does not exist"]);
    client.call("devbox_write_file", json!({ "path": "a", "content": "" })).await.failed("ENOENT", &["my project"]);
    assert!(!project.exists(), "a folder that has gone is not silently made again");
}

#[tokio::test]
async fn with_host_execution_off_nothing_runs_or_is_written() {
    let server = Server::start(&[("ENABLE_HOST_EXEC", "false")]).await;
    let client = &server.client;
    for tool in ["devbox_exec", "devbox_exec_readonly", "host_exec"] {
        client.call(tool, json!({ "command": "touch ran" })).await.failed("HOST_EXEC_DISABLED", &["ENABLE_HOST_EXEC"]);
    }
    client.call("devbox_write_file", json!({ "path": "ran", "content": "" })).await.failed("HOST_EXEC_DISABLED", &[]);
    assert_has!(client.finished(&client.start_job("touch ran").await).await, { "errorCode": "HOST_EXEC_DISABLED" });
    assert_eq!(client.ok("devbox_list_files", json!({})).await.stdout(), "");
    assert_has!(client.ok("host_status", json!({})).await.data(), { "enabled": false });
}

#[tokio::test]
async fn a_queued_job_does_not_run_in_another_project() {
    let mut server = Server::start(&[("MCP_EXEC_MAX_CONCURRENT", "1")]).await;
    let client = server.client.clone();
    let blocker =
        client.ok("devbox_exec_start", json!({ "command": crate::UNTIL_GO, "resource_class": "light" })).await.job_id();
    client.await_status(&blocker, "running").await;
    let queued = client.start_job("touch ran").await;
    server.process.stop().await;
    server.restart(&[("HOST_WORKSPACE_PATH", "other")]).await;
    std::fs::write(server.folder.join("data/workspace/go"), "").unwrap();
    assert_has!(client.finished(&queued).await, { "status": "failed", "errorCode": "WORKSPACE_UNAVAILABLE" });
    assert_has!(client.finished(&client.start_job("[ ! -e ran ]").await).await, { "status": "succeeded" });
}
