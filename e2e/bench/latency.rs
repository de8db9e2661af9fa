//! One call at a time, against a stateless HTTP server on the official Python SDK. The two take turns in short
//! rounds, so that both meet the same machine.

use std::process::Command;

use serde_json::{Value, json};
use toolyard_e2e::{Client, Process, Server, clients_folder, free_port, repository, until};

use crate::{Report, Times};

const ROUNDS: usize = 20;
const CALLS_A_ROUND: usize = 50;

pub async fn run(report: &mut Report) {
    let server = Server::start(&[]).await;
    let port = free_port();
    let mut python = Command::new(clients_folder().join("venv/bin/python"));
    python.arg("-B").arg(repository().join("e2e/bench/baseline.py")).arg(port.to_string());
    let (_baseline, baseline) = (Process::start(python, &server.folder.join("baseline.log")), Client::new(port, None));
    until("the baseline", async || baseline.try_rpc("/mcp", "tools/list", json!({})).await.is_ok()).await;

    let (path, text) = (server.folder.join("sample"), "0123456789abcde\n".repeat(256));
    std::fs::write(&path, &text).unwrap();
    let exec = json!({ "command": "true" });
    compare(report, "run `true`", [(&server.client, "devbox_exec"), (&baseline, "run")], &exec, "0").await;
    let mut floor = Times::default();
    for _ in 0..200 {
        floor.measure(async { Command::new("bash").args(["-c", "true"]).status().unwrap() }).await;
    }
    report.figure("bare `bash -c true`", &format!("{:.2} ms", floor.median_ms()));
    let read = json!({ "path": path });
    compare(report, "read 4 KiB", [(&server.client, "devbox_read_file"), (&baseline, "read")], &read, &text).await;
}

async fn compare(report: &mut Report, what: &str, sides: [(&Client, &str); 2], arguments: &Value, expected: &str) {
    let mut times = [Times::default(), Times::default()];
    for round in 0..=ROUNDS {
        for ((client, tool), times) in sides.iter().zip(&mut times) {
            for _ in 0..CALLS_A_ROUND {
                let reply = times
                    .measure(client.rpc("/mcp", "tools/call", json!({ "name": tool, "arguments": arguments })))
                    .await;
                let result = &reply["result"];
                assert!(
                    result["isError"] == false && result["content"][0]["text"].as_str().unwrap().contains(expected),
                    "{reply}"
                );
            }
            // The first round only warms up.
            if round == 0 {
                times.0.clear();
            }
        }
    }
    let [ours, theirs] = times.map(|mut times| times.median_ms());
    report.target(
        what,
        &format!("{ours:.2} ms, {:.2} of the baseline's {theirs:.2} ms (target: at most 1)", ours / theirs),
        ours <= theirs,
    );
}
