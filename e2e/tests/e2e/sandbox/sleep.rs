use serde_json::json;

use super::with_profile;
use crate::assert_has;

#[tokio::test]
async fn a_job_keeps_a_workspace_awake_and_the_next_call_wakes_it() {
    let mut server = with_profile("sleep_after = '5s'").await;
    let client = &server.client.clone();
    let job = client.start_job("sleep 20; echo kept > k; git init -q -b main ~/project; touch ~/project/unsaved").await;
    assert_has!(client.finished(&job).await, { "status": "succeeded" });
    client.await_sleep().await;
    // A call waits until the sleep is complete.
    client.ok("devbox_stop", json!({})).await;
    let slept = client.state().await["startedAt"].take();
    server.process.stop().await;
    server.restart(&[]).await;
    let listed = client.ok("devbox_workspace_list", json!({})).await;
    assert_has!(listed.data()["workspaces"][0]["repositories"][0], { "path": "/home/dev/project", "dirty": true });
    assert_has!(client.state().await, { "running": false, "startedAt": slept });
    let read = client.ok("devbox_read_file", json!({ "path": "k" })).await;
    assert!(read.stdout() == "kept\n" && !read.summary().contains("background"), "{}", read.text);
}

#[tokio::test]
async fn a_stray_process_does_not_keep_it_awake_and_the_waking_call_names_it() {
    let server = with_profile("sleep_after = '2s'").await;
    let client = &server.client;
    client.sh("echo home > ~/h; (trap 'echo told > asked; exit' TERM; sleep 987 & wait) &").await;
    client.await_sleep().await;
    let waking = client.exec("cat ~/h asked; grep -l sleep /proc/[0-9]*/comm; true").await.succeeded();
    assert_eq!(waking.stdout(), "home\ntold\n");
    assert!(waking.summary().contains("\"sleep 987\""), "{}", waking.summary());
    assert!(!client.exec("true").await.summary().contains("sleep 987"));
}

#[tokio::test]
async fn an_open_terminal_keeps_it_awake() {
    let server = with_profile("sleep_after = '2s'").await;
    let client = &server.client;
    let opened = client.terminal("open", json!({ "command": "sleep 8; echo kept > k", "timeout_seconds": 0 })).await;
    assert_has!(opened.data(), { "running": true });
    client.await_sleep().await;
    assert_eq!(client.sh("cat k").await, "kept\n");
}
