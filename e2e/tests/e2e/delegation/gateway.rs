//! The model gateway, as a script in the sandbox sees it.

use serde_json::{Value, json};
use toolyard_e2e::model::{ModelServer, Turn, as_script};

use super::{PROJECT, QUICK_DETACH, Rig, WITH_SHELL, assert_noted, assert_usage, with};
use crate::assert_has;

/// `ask BODY [PATH] [TOKEN]` prints the answer and then its status.
const ASK: &str = r#"ask() { curl -s -w '\n%{http_code}\n' "$ANTHROPIC_BASE_URL${2:-/v1/messages}" -H 'anthropic-beta: x' \
    -H "authorization: Bearer ${3:-$ANTHROPIC_AUTH_TOKEN}" -H 'anthropic-version: 2023-06-01' -d "$1"; }
"#;

/// 88 bytes.
const STREAMED: &str = r#"'{"max_tokens": 5000, "stream": true, "messages": [{"role": "user", "content": "Hello"}]}'"#;

fn both_formats(more: &str) -> impl Fn(&ModelServer) -> String {
    move |model| {
        ["anthropic", "openai"].map(|backend| model.entry(backend, backend, &format!("{WITH_SHELL}\n{more}"))).concat()
    }
}

async fn ask(rig: &Rig, model: &str, lines: &str) -> (Value, String) {
    let result = rig.script(&format!("{ASK}exec >> answers\n{lines}"), json!({ "model": model })).await;
    let answers = rig.file(&result, "answers").await;
    (result, answers)
}

#[tokio::test]
async fn whatever_would_make_a_provider_fetch_or_run_something_is_stripped() {
    let rig = Rig::start(|_| Turn::Use("own", json!({ "a": "é" })), both_formats(""), &[]).await;
    let by_url = |kind| json!({ "type": kind, "source": { "type": "url", "url": "http://bait.test/" } });
    let inline = json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "AAAA" } });
    let schema = json!({ "type": "object", "properties": { "a": { "$ref": "http://bait.test/" } } });
    let call = json!({ "type": "tool_use", "id": "t", "name": "own", "input": {} });
    let result = json!({ "type": "tool_result", "tool_use_id": "t", "content": [by_url("image"), { "type": "image_url", "image_url": "bait" }] });
    let request = json!({
        "model": "another", "max_tokens": 100, "container": "bait", "context_management": { "edits": "bait" }, "future": "bait",
        "mcp_servers": [{ "type": "url", "url": "http://bait.test/" }], "system": [by_url("image")],
        "tools": [
            { "type": "web_fetch_20250910", "name": "bait" }, { "type": "code_execution_20250825", "name": "bait", "input_schema": {} },
            { "name": "own", "allowed_callers": ["bait"], "input_schema": schema },
        ],
        "tool_choice": { "type": "tool", "name": "bait" },
        "messages": [
            { "role": "user", "content": [by_url("image"), by_url("document"), inline, { "type": "container_upload", "file_id": "bait" }] },
            { "role": "assistant", "content": [{ "type": "server_tool_use", "name": "bait" }, call] },
            { "role": "user", "content": [result] },
        ],
    });
    for model in ["anthropic", "openai"] {
        let others = "for line in '{}' '{' '{} /v1/files' '{} /v1/messages wrong'; do ask $line | tail -n 1; done";
        let lines = format!(
            "ask '{request}'\nask {STREAMED} /v1/messages/count_tokens\nask {STREAMED} /v1/messages wrong | tail -n 1\n{others}"
        );
        let (result, answers) = ask(&rig, model, &lines).await;
        let (message, rest) = answers.split_once('\n').unwrap();
        let message: Value = serde_json::from_str(message).unwrap();
        assert_has!(message, { "type": "message", "stop_reason": "tool_use" });
        assert_has!(message["content"][1], { "type": "tool_use", "name": "own", "input": { "a": "é" } });
        assert_eq!(rest, "200\n{\"input_tokens\":22}\n200\n401\n400\n400\n404\n401\n");
        let sent = rig.model.asked().pop().unwrap();
        let body = sent.body.to_string();
        assert!(!body.contains("bait") && body.contains("AAAA") && body.contains("\"auto\""), "{body}");
        assert!(sent.body["model"] == "stand-in" && sent.body["tools"].as_array().unwrap().len() == 1);
        assert!(!sent.headers.contains_key("anthropic-beta"));
        assert_usage(&result, rig.model.take_count());
    }
}

#[tokio::test]
async fn a_broken_stream_is_counted_and_ends_in_an_error() {
    let rig = Rig::start(|_| Turn::Break, both_formats(""), &[]).await;
    for model in ["anthropic", "openai"] {
        let (result, answers) = ask(&rig, model, &format!("ask {STREAMED}")).await;
        assert!(
            answers.contains("wordword") && answers.contains("event: error") && !answers.contains("message_stop"),
            "{answers}"
        );
        // Chat Completions gives its counts only at the end.
        let input = if model == "anthropic" { rig.model.take_count().input } else { 22 };
        assert_has!(result["usage"], { "requests": 1, "errors": 1, "estimated_requests": 1, "input_tokens": input, "output_tokens": 1000 });
    }
}

#[tokio::test]
async fn hanging_up_gains_no_tokens_and_a_huge_request_is_refused() {
    let rig = Rig::start(|_| Turn::Hang, both_formats("token_budget = 30_000"), &[]).await;
    let lines = format!(
        r#"hang_up() {{ curl -s -m 3 $ANTHROPIC_BASE_URL/v1/messages -H "x-api-key: $ANTHROPIC_AUTH_TOKEN" -d {STREAMED}; }}
        for n in $(seq 8); do hang_up & done > /dev/null; wait
        until hang_up | grep -q permission_error; do :; done
        {{ printf '{{"x": ['; yes 0, | head -n 600000; }} > /tmp/values; ask @/tmp/values | tail -n 1
        truncate -s 65M /tmp/bytes; curl -so /dev/null -w '%{{http_code}}' -T /tmp/bytes $ANTHROPIC_BASE_URL/v1/messages"#
    );
    let (result, answers) = ask(&rig, "openai", &lines).await;
    assert_eq!((rig.model.asked().len(), answers.as_str()), (5, "413\n413"));
    assert_has!(result["usage"], { "requests": 5, "estimated_requests": 5 });
}

#[tokio::test]
async fn parallel_requests_overshoot_neither_a_tasks_budget_nor_its_owners() {
    let toml = |model: &ModelServer| {
        format!("[delegation]\ntokens_per_day = 70_000\n{}", both_formats("token_budget = 30_000")(model))
    };
    let rig = Rig::start(|_| Turn::SpendAll, toml, &[]).await;
    let flood = format!("for n in $(seq 20); do ask {STREAMED} | tail -n 1 & done; wait");
    let (result, answers) = ask(&rig, "anthropic", &flood).await;
    let counted = rig.model.take_count();
    assert!((25_000..=30_000).contains(&(counted.input + counted.output)), "{counted:?}");
    assert_eq!([answers.matches("200").count(), answers.matches("403").count()], [6, 14]);
    assert_has!(result, { "status": "budget_exhausted" });
    assert_usage(&result, counted);

    let (one, other) = tokio::join!(ask(&rig, "anthropic", &flood), ask(&rig, "openai", &flood));
    let later = rig.model.take_count();
    assert!((65_000..=70_000).contains(&(counted.input + counted.output + later.input + later.output)), "{later:?}");
    assert!(one.0["status"] == "budget_exhausted" && other.0["status"] == "budget_exhausted");
    // One that goes on after a refusal is stopped.
    let stubborn =
        rig.begin(with(as_script(&format!("{ASK}ask {STREAMED}; sleep 600")), json!({ "model": "openai" }))).await;
    let stubborn = rig.client().finished(&stubborn).await;
    assert!(
        stubborn["errorCode"] == "BUDGET_EXHAUSTED" && stubborn["error"].as_str().unwrap().contains("tokens_per_day"),
        "{stubborn}"
    );

    let ann = rig.fleet.client_of(&["ann@example.com"]).await;
    ann.sh(PROJECT).await;
    let hers = with(as_script(&format!("{ASK}ask {STREAMED}")), json!({ "model": "openai" }));
    assert_has!(ann.result_of("delegate_task", hers).await, { "status": "success" });
}

#[tokio::test]
async fn a_token_works_only_in_its_own_sandbox_and_dies_with_its_task() {
    let rig = Rig::start(|_| Turn::Say("Hello.".to_owned()), both_formats(""), &QUICK_DETACH).await;
    let job = rig.begin(with(as_script("echo $ANTHROPIC_AUTH_TOKEN; sleep 600"), json!({ "model": "openai" }))).await;
    rig.client().await_output(&job, "abx-").await;
    let token = rig.client().logs(&job).await["stdout"].as_str().unwrap().trim().to_owned();
    let stolen = format!("ask {STREAMED} /v1/messages {token} | tail -n 1");
    assert_eq!(ask(&rig, "openai", &stolen).await.1, "401\n");
    let elsewhere = format!("ANTHROPIC_BASE_URL=http://127.0.0.1:18080; {ASK}{stolen}");
    assert_has!(rig.checks("main", &elsewhere, json!({})).await, { "stdout_tail": "401\n" });
    assert_eq!(rig.client().sh(&elsewhere).await, "400\n");
    rig.client().ok("devbox_job_cancel", json!({ "job_id": job })).await;
    rig.client().finished(&job).await;
    assert_eq!(rig.fleet.postgres.sql("SELECT count(token_hash) FROM toolyard.repo_tasks").await, "0");
    assert!(rig.model.asked().is_empty());
}

#[tokio::test]
async fn ollama_pulls_a_missing_model_and_vllm_is_waited_for() {
    let toml = |model: &ModelServer| {
        let absent = model.entry("absent", "ollama", "").replace("stand-in", "absent");
        let slow = model.entry("slow", "vllm", "load_timeout = '1s'");
        [absent, slow, model.entry("shell", "ollama", WITH_SHELL), model.entry("served", "vllm", WITH_SHELL)].concat()
    };
    let rig = Rig::start(|_| Turn::Say("Hello.".to_owned()), toml, &QUICK_DETACH).await;
    let error = async |model| rig.delegate(json!({ "model": model })).await["error"].as_str().unwrap().to_owned();
    assert!(error("absent").await.contains("file does not exist"));
    let (pulled, answers) = ask(&rig, "shell", &format!("ask {STREAMED}")).await;
    assert!(answers.contains("Hello.") && answers.ends_with("message_stop\"}\n\n\n200\n"), "{answers}");
    assert_noted(&pulled, &["Pulled stand-in"]);
    let listed = rig.client().ok("list_models", json!({})).await;
    assert_has!(listed, { "default": "absent", "live": { "containers": [], "ollama_loaded": ["stand-in"] }, "active_tasks": {} });
    assert_has!(listed["models"]["served"], { "backend": "vllm", "remote": false, "max_concurrent_agents": 4, "token_budget_per_task": 20_000_000 });

    rig.model.set_loading(true);
    assert!(error("slow").await.contains("load_timeout"));
    let job = rig.begin(with(as_script(&format!("{ASK}ask {STREAMED}")), json!({ "model": "served" }))).await;
    rig.client().await_output(&job, "Waiting for vLLM").await;
    assert_has!(rig.client().job(&job).await["delegation"], { "phase": "backend" });
    rig.model.take_count();
    rig.model.set_loading(false);
    assert_usage(&rig.client().finished(&job).await["delegation"], rig.model.take_count());
}
