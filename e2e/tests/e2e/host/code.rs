//! Code runs on a worker that has no sandboxes, and importing Codebox's configuration.

use std::fs;

use serde_json::json;
use toolyard_e2e::{Client, Fleet, Folder, Server, is_alive, until};

use crate::assert_has;
use crate::identity::rig::assert_contains;

const CODEBOX: &str = r#"
server: { transport: http, http_port: 8080 }
sandbox:
  backend: local
  enable_local_backend: true
  timeout_sec: 3
  memory_mb: "256"
  network_enable: true
languages:
  python:
    image: "python:3.12-slim"
    postfix_code: |
      print("after")
    environment: { Greeting: "a b", DEPTH: 3 }
    exclude_patterns: ["__pycache__/", "*.pyc", "main.py", "lib/", "cmake-build*/"]
  shell:
    run_cmd: "sh /workdir/main.sh"
"#;

async fn lists_code(client: &Client, path: &str) -> bool {
    client.rpc(path, "tools/list", json!({})).await["result"]["tools"]
        .as_array()
        .unwrap()
        .iter()
        .any(|tool| tool["name"] == "execute_sandboxed_code")
}

#[tokio::test]
async fn code_never_runs_on_the_host_unless_the_operator_has_said_so() {
    let server = Server::start(&[]).await;
    let (client, mark) = (&server.client, server.folder.join("ran"));
    let refused = client.run_code("python", &format!("open({mark:?}, 'w')")).await;
    refused.failed("ISOLATION_UNAVAILABLE", &["DEVBOX_RUNTIME_MODE=docker"]);
    assert!(!mark.exists() && !lists_code(client, "/mcp").await && lists_code(client, "/mcp/core").await);
}

#[tokio::test]
async fn an_imported_codebox_file_runs_code_on_the_host_with_its_limits() {
    let folder = Folder::default();
    fs::write(folder.join("config.yaml"), CODEBOX).unwrap();
    let imported = folder.run(&["import", "codebox", "config.yaml"], &[]).await;
    let [toml, notes] = [imported.stdout, imported.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    for note in [
        "sandbox.network_enable is not a key",
        "on the worker's host",
        "lib/ are no longer excluded",
        "saved as main.sh",
    ] {
        assert_contains(&notes, note);
    }
    let toml =
        toml.replace("[languages.python]", "[languages.python]\nrun = 'python3 main.py'").replace("/workdir/", "");
    fs::write(folder.join("toolyard.toml"), toml).unwrap();
    let fleet = Fleet::start_in(folder, &[("TOOLYARD_PASS_ENV", "PASSED"), ("PASSED", "to commands")]).await;
    let client = &fleet.client;
    assert!(lists_code(client, "/mcp").await);

    let code = format!(
        "import os, socket\nprint(os.environ['Greeting'], os.environ['DEPTH'], 'PASSED' in os.environ, 'NATS_URL' in os.environ)\n\
         print(socket.socket().connect_ex(('127.0.0.1', {})) != 0)\n\
         os.system('mkdir lib sub cmake-build-x; touch lib/f sub/main.py sub/a.pyc')",
        fleet.nats.port
    );
    let answer = client.run_code("python", &code).await.succeeded();
    assert_eq!(answer.stdout(), "a b 3 False False\nTrue\nafter\n", "{}", answer.stderr());
    assert_has!(answer.data(), { "not_in_artifacts": ["cmake-build-x", "main.py", "sub/a.pyc"] });
    assert_contains(client.run_code("python", "x = b'x' * (400 << 20)").await.stderr(), "MemoryError");
    assert_has!(client.run_code("python", "while True: pass").await, { "timed_out": true });
    client.run_code("go", "").await.failed("UNKNOWN_LANGUAGE", &["python, shell"]);

    let left = client.run_code("shell", "setsid sleep 600 > /dev/null 2>&1 & echo $! $PWD").await.succeeded();
    let (pid, folder) = left.stdout().trim().split_once(' ').unwrap();
    until("the run to be cleared away", async || !is_alive(pid.parse().unwrap()) && !fs::exists(folder).unwrap()).await;
    let member = fleet.client_of(&["ann@example.com"]).await;
    assert!(member.run_code("python", "").await.failed("SCOPE_REQUIRED", &["mcp:host:exec"]).is_error);
}

#[tokio::test]
async fn a_codebox_file_that_cannot_be_converted_gets_its_cause() {
    let folder = Folder::default();
    for (yaml, cause) in [
        ("sandbox:\n  backend: local", "enable_local_backend"),
        ("sandbox:\n  backend: lxc", "docker, podman or local"),
        ("sandbox:\n  timeout_sec: 0", "above 0"),
        ("sandbox:\n  memory_mb: 4", "memory must be at least"),
        ("sandbox:\n  timeout_sec: soon", "timeout_sec must be a whole number"),
        ("languages:\n  python: [a\n", "line 2"),
        ("name: something else", "not Codebox's"),
    ] {
        fs::write(folder.join("config.yaml"), yaml).unwrap();
        let output = folder.run(&["import", "codebox", "config.yaml"], &[]).await;
        assert!(!output.status.success() && output.stdout.is_empty(), "{yaml}");
        assert_contains(&String::from_utf8_lossy(&output.stderr), cause);
    }
}
