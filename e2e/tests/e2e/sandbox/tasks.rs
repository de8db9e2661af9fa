//! Delegation and checks, on each back end of sandboxes.

use serde_json::json;
use toolyard_e2e::Server;
use toolyard_e2e::model::{KEY, ModelServer, SHELL_HARNESS, Turn, as_script};

use crate::assert_has;
use crate::delegation::PROJECT;

#[tokio::test]
async fn a_task_is_delegated_and_its_branch_checked() {
    let model = ModelServer::start(|_| Turn::Say("len(values)".to_owned())).await;
    let toml = format!("{SHELL_HARNESS}{}", model.entry("shell", "openai", "harness = 'shell'"));
    let server = Server::configured(&toml, &[("STAND_IN_KEY", KEY)]).await;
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
    let checks = json!({ "repo_path": "project", "branch": result["branch"], "command": "python3 test_stats.py", "reuse": true });
    assert_has!(client.result_of("run_checks", checks.clone()).await, { "passed": true, "reused": false });
    assert_has!(client.result_of("run_checks", checks).await, { "passed": true, "reused": true });
}
