//! The official SDKs as clients. Their programs are in `e2e/clients`.

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use toolyard_e2e::{Client, Engine, Folder, Process, Server, clients_folder, repository, within};

/// Runs one client to its end, over HTTP to `server` or else over stdio.
pub async fn run_sdk(folder: &Folder, server: Option<&Client>, sdk: &str, mode: &str) {
    let mut command = Command::new(repository().join("e2e/clients/run.sh"));
    command.arg(clients_folder()).args([sdk, mode]).current_dir(folder.path()).env_clear().envs(folder.environment());
    command.envs(match server {
        Some(client) => vec![
            ("TOOLYARD_URL", OsString::from(client.url("/mcp/all"))),
            ("TOOLYARD_TOKEN", client.token.clone().unwrap().into()),
        ],
        None => vec![("TOOLYARD_STDIO", toolyard_e2e::binary().into())],
    });
    let mut process = Process::start(command, &folder.join(&format!("{sdk}-{mode}.log")));
    // A client gives up by itself after two minutes.
    within(Duration::from_secs(130), "a client", async || process.has_exited().then_some(()).ok_or("running")).await;
    assert!(process.exit().await.success(), "{sdk} failed at {mode}");
}

async fn with_each_sdk(mode: &str) {
    let server = if Engine::of_suite().is_some() || toolyard_e2e::is_on_kubernetes() || toolyard_e2e::is_on_vm() {
        crate::sandbox::with_python("").await
    } else {
        let code = "code.sandbox = { backend = 'host', network = 'open' }\nlanguages.python.run = 'python3 main.py'";
        Server::configured(code, &[]).await
    };
    for sdk in ["python", "typescript", "typescript2"] {
        run_sdk(&server.folder, Some(&server.client), sdk, mode).await;
    }
}

#[tokio::test]
async fn each_sdk_finishes_a_coding_task() {
    with_each_sdk("task").await;
}

#[tokio::test]
async fn each_sdk_calls_every_tool_and_accepts_its_result() {
    with_each_sdk("schemas").await;
}
