//! Configuring models, and importing agentbox's.

use std::fs;

use serde_json::json;
use toolyard_e2e::{Client, Folder, Server};

use crate::assert_has;
use crate::identity::rig::assert_contains;

const AGENTBOX: &str = r#"
paths: { models_dir: /srv/models }
models:
  qwen-3.5:
    backend: vllm
    port: 8001
    image: vllm/vllm-openai
    args: ["--served-model-name=qwen", "--max-model-len", 65536]
    env: { HF_TOKEN: a-secret }
    load_timeout_s: 900
    max_agents: "2"
  gpt:
    backend: openai
    description: 'Quick, "cheap"'
    endpoint: http://127.0.0.1:9/v1
    model_name: 4.1
    api_key_env: OPENAI_API_KEY
    token_budget: 1_000_000
    token_param: max_completion_tokens
    drop_params: [temperature]
    extra_body: { reasoning: { effort: low } }
"#;

async fn lists_delegation(client: &Client, path: &str) -> bool {
    client.rpc(path, "tools/list", json!({})).await.to_string().contains("\"delegate_task\"")
}

#[tokio::test]
async fn the_tools_are_listed_once_an_imported_agentbox_file_gives_them_models() {
    let mut server = Server::start(&[]).await;
    let client = server.client.clone();
    assert!(!lists_delegation(&client, "/mcp").await && lists_delegation(&client, "/mcp/delegate").await);
    assert_has!(client.ok("list_models", json!({})).await, { "default": null, "models": {} });

    fs::write(server.folder.join("models.yaml"), AGENTBOX).unwrap();
    let imported = server.folder.run(&["import", "agentbox", "models.yaml"], &[]).await;
    let [toml, notes] = [imported.stdout, imported.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_contains(&notes, "start vLLM yourself");
    for line in [
        "model_name = \"qwen\"",
        "model_name = \"4.1\"",
        "load_timeout = \"900s\"",
        "127.0.0.1:8001",
        "effort = \"low\"",
    ] {
        assert_contains(&toml, line);
    }
    assert!(!toml.contains("a-secret") && !notes.contains("a-secret"));
    fs::write(server.folder.join("toolyard.toml"), toml).unwrap();
    server.process.stop().await;
    server.restart(&[]).await;
    assert!(lists_delegation(&client, "/mcp").await);
    let listed = client.ok("list_models", json!({})).await;
    assert_has!(listed, { "default": "qwen-3.5" });
    assert_has!(listed["models"]["qwen-3.5"], { "backend": "vllm", "remote": false, "max_concurrent_agents": 2 });
    assert_has!(listed["models"]["gpt"], { "remote": true, "token_budget_per_task": 1_000_000, "description": "Quick, \"cheap\"" });
}

#[tokio::test]
async fn a_mistake_in_a_model_stops_the_start_and_shows_no_key() {
    let (folder, model) = (Folder::default(), "[models.m]\nbackend = 'anthropic'\nendpoint = 'http://127.0.0.1:9'\n");
    for (toml, words) in [
        (format!("{model}api_key_env = 'sk-ant-secret'"), "never the key"),
        (format!("{model}api_key = 'sk-ant-secret'"), "line 4"),
        (model.replace("//", "//a:sk-ant-secret@"), "takes no password"),
        (format!("{model}harness = 'nope'"), "no [harnesses.nope]"),
        (format!("{model}drop_params = ['a']"), "only for backend = \"openai\""),
        (format!("{model}[delegation]\ndefault_model = 'x'"), "no [models.x]"),
        ("[models.m]\nbackend = 'vllm'".to_owned(), "give `endpoint`"),
    ] {
        fs::write(folder.join("toolyard.toml"), toml).unwrap();
        let said = String::from_utf8(folder.run(&["serve"], &[]).await.stderr).unwrap();
        assert!(said.contains(words) && !said.contains("sk-ant-secret"), "{said}");
    }
}
