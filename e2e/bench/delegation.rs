//! The model gateway against the model server itself, and a task's git work against a clone and a commit.

use std::time::Duration;

use serde_json::Value;
use toolyard_e2e::model::{KEY, ModelServer, SHELL_HARNESS, Turn, as_script};
use toolyard_e2e::{Client, Server};

use crate::{Report, Times};

const FIRST_BYTE: &str = include_str!("first_byte.py");
const ROUNDS: usize = 11;

/// 5,000 files of about 4 kB, in 100 folders.
const LARGE_PROJECT: &str = "git init -q -b main project && cd project && git config user.name Ann && git config user.email a@example.com
    for folder in $(seq 100); do mkdir $folder && seq -f \"line %.0f of $folder\" 12000 | split -l 240 -d - $folder/file; done
    git add . && git -c gc.auto=0 commit -qm first && git gc -q && [ $(git ls-files | wc -l) = 5000 ]";
const WORK: &str = "for folder in $(seq 10); do echo more >> $folder/file00; done";

pub async fn run(report: &mut Report) {
    let model = ModelServer::start(|_| Turn::Say("Hello.".to_owned())).await;
    let more = "harness = 'shell'\ntoken_budget = 100_000_000";
    let toml =
        [SHELL_HARNESS, &model.entry("shell", "anthropic", more), &model.entry("translated", "openai", more)].concat();
    let server = Server::configured(&toml, &[("STAND_IN_KEY", KEY)]).await;
    let client = &server.client;
    client.sh(LARGE_PROJECT).await;

    // Claude Code's first request is about the larger size.
    for (id, path) in [("shell", "/v1/messages"), ("translated", "/v1/chat/completions")] {
        for size in ["1000", "100000"] {
            let mut direct = tokio::process::Command::new("python3");
            let direct =
                direct.args(["-c", FIRST_BYTE, &model.port.to_string(), path, KEY, size]).output().await.unwrap();
            let floor: f64 = String::from_utf8(direct.stdout).unwrap().trim().parse().unwrap();
            let script = format!("python3 - 18080 /v1/messages $ANTHROPIC_AUTH_TOKEN {size} << 'END'\n{FIRST_BYTE}END");
            let ours: f64 = delegate(client, id, &script).await["agent_report"].as_str().unwrap().parse().unwrap();
            let figure =
                format!("{ours:.2} ms, {:.2} more than the server's own {floor:.2} (target: at most 5)", ours - floor);
            report.target(&format!("first byte from {path}, for {size} bytes"), &figure, ours - floor <= 5.0);
        }
    }

    let [mut prepare, mut seal, mut ours, mut floor] = [(); 4].map(|()| Times::default());
    let by_hand = format!(
        "began=$(date +%s%N); git clone -q project copy && cd copy && {WORK} && git add -A &&
        git -c user.name=a -c user.email=a@b commit -qm work && echo $(($(date +%s%N) - began)) && rm -rf ../copy"
    );
    for _ in 0..ROUNDS {
        let result = delegate(client, "shell", WORK).await;
        assert!(result["diff_stat"].as_str().unwrap().contains("10 files changed"), "{result}");
        let [prepared, sealed] =
            ["prepare_ms", "seal_ms"].map(|name| Duration::from_millis(result[name].as_u64().unwrap()));
        prepare.0.push(prepared);
        seal.0.push(sealed);
        ours.0.push(prepared + sealed);
        floor.0.push(Duration::from_nanos(client.sh(&by_hand).await.trim().parse().unwrap()));
    }
    let (ours, floor) = (ours.median_ms(), floor.median_ms());
    let figure =
        format!("{ours:.0} ms, {:.2} of `git clone` and a commit at {floor:.0} ms (target: at most 3)", ours / floor);
    report.target("preparing and sealing 5,000 files", &figure, ours <= floor * 3.0);
    report.figure("of that", &format!("{:.0} ms to prepare, {:.0} ms to seal", prepare.median_ms(), seal.median_ms()));
}

async fn delegate(client: &Client, model: &str, script: &str) -> Value {
    let mut task = as_script(script);
    task["model"] = model.into();
    let result = client.result_of("delegate_task", task).await;
    assert_eq!(result["status"], "success", "{result}");
    result
}
