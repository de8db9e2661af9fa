//! Delegation and checks, on each back end of sandboxes.

use serde_json::json;
use toolyard_e2e::model::{KEY, ModelServer, SHELL_HARNESS, Turn, as_script};
use toolyard_e2e::{Server, free_port};

use crate::assert_has;
use crate::delegation::PROJECT;

#[tokio::test]
async fn a_task_is_delegated_and_its_branch_checked() {
    let model = ModelServer::start(|_| Turn::Say("len(values)".to_owned())).await;
    let toml = format!("{SHELL_HARNESS}{}", model.entry("shell", "openai", "harness = 'shell'"));
    let health = format!("127.0.0.1:{}", free_port());
    let server = Server::configured(&toml, &[("STAND_IN_KEY", KEY), ("TOOLYARD_HEALTH_LISTEN", &health)]).await;
    let client = &server.client;
    client.finished(&client.start_job(PROJECT).await).await;
    let task = as_script(
        r#"fix=$(curl -s $ANTHROPIC_BASE_URL/v1/messages -H "x-api-key: $ANTHROPIC_AUTH_TOKEN" -d '{"max_tokens": 9, "messages": []}')
        sed -i "s/(len(values) + 1)/$(echo "$fix" | grep -o 'len(values)')/" stats.py
        curl -s http://other.1.test/"#,
    );
    let result = client.result_of("delegate_task", task).await;
    assert_has!(result, { "status": "success", "agent_report": "other.1.test cannot be reached, as this sandbox has no network." });
    assert_eq!(result["usage"]["input_tokens"], model.take_count().input);
    let scrape = reqwest::Client::builder().no_proxy().build().unwrap().get(format!("http://{health}/metrics"));
    let metrics = scrape.send().await.unwrap().text().await.unwrap();
    for counter in ["delegations", "model_requests", "model_tokens"] {
        assert!(metrics.contains(&format!("toolyard_{counter}_total{{model=\"shell\"")), "{metrics}");
    }
    let checks = json!({ "repo_path": "project", "branch": result["branch"], "command": "python3 test_stats.py", "reuse": true });
    assert_has!(client.result_of("run_checks", checks.clone()).await, { "passed": true, "reused": false });
    assert_has!(client.result_of("run_checks", checks).await, { "passed": true, "reused": true });
}
