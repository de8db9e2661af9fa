//! Snapshots in S3, between back ends, and of files that the workspace's user cannot read.

use std::process::Command;

use serde_json::json;
use toolyard_e2e::{Folder, Process, Server, await_port, free_port, until};

use crate::assert_has;
use crate::identity::rig::assert_contains;
use crate::suite::snapshots::{fingerprint, snapshot, with_odd_tree};

#[tokio::test]
async fn a_snapshot_in_s3_goes_from_a_container_to_a_host() {
    let (s3, port) = (Folder::default(), free_port());
    std::fs::create_dir_all(s3.join("buckets/team")).unwrap();
    let mut rclone = Command::new(std::env::var_os("TOOLYARD_E2E_RCLONE").expect("e2e/test.sh installs rclone"));
    rclone.args(["serve", "s3", "--auth-key", "the-id,the-s3-secret", "--addr", &format!("127.0.0.1:{port}")]);
    rclone.arg(s3.join("buckets")).env_clear().envs(s3.environment());
    let _rclone = Process::start(rclone, &s3.join("rclone.log"));
    await_port(port).await;
    let settings = [
        ("TOOLYARD_SNAPSHOT_STORE", "s3://team/some/prefix"),
        ("TOOLYARD_S3_ENDPOINT", &format!("http://127.0.0.1:{port}")),
        ("TOOLYARD_S3_ACCESS_KEY_ID", "the-id"),
        ("TOOLYARD_S3_SECRET_ACCESS_KEY", "a-wrong-secret"),
        ("TOOLYARD_MAINTENANCE_SECONDS", "1"),
    ];
    let mut server = Server::configured("[profiles.bare]\nbackend = 'host'", &settings).await;
    let client = &server.client.clone();
    let before = with_odd_tree(client, json!({ "name": "w" })).await;
    client
        .call("devbox_workspace", json!({ "action": "snapshot", "name": "w" }))
        .await
        .failed("SNAPSHOT_STORE_FAILED", &[]);
    assert!(server.process.log().contains("store of snapshots") && !server.process.log().contains("a-wrong-secret"));
    server.process.stop().await;
    server.restart(&[("TOOLYARD_S3_SECRET_ACCESS_KEY", "the-s3-secret")]).await;

    let id = snapshot(client, "w").await["snapshot"].take();
    assert_has!(snapshot(client, "w").await, { "stored_bytes": 0 });
    let forked =
        client.workspace_job(json!({ "action": "fork", "name": "x", "snapshot": id, "profile": "bare" })).await;
    assert_has!(forked, { "profile": "bare", "complete": false });
    assert_eq!(fingerprint(client, "x").await, before);

    let entries = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let objects = || entries(s3.join("buckets/team/some/prefix")).flat_map(entries).count();
    assert!(objects() > 0);
    for each in client.ok("devbox_workspace_list", json!({})).await.data()["snapshots"].as_array().unwrap() {
        client
            .ok("devbox_workspace", json!({ "action": "delete_snapshot", "name": "w", "snapshot": each["id"] }))
            .await;
    }
    until("an empty bucket", async || objects() == 0).await;
}

#[tokio::test]
async fn what_only_root_can_read_or_move_is_named_and_kept() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("echo own > own").await;
    client.as_root("mkdir roots; echo secret > roots/key; chmod 600 roots/key").await.succeeded();
    let saved = client.ok("devbox_workspace", json!({ "action": "snapshot", "name": "default" })).await;
    assert_has!(saved.data(), { "complete": false });
    assert_contains(saved.summary(), "roots/key: left out");
    assert_has!(client.ok("devbox_workspace_list", json!({})).await.data()["snapshots"][0], { "complete": false });
    let fork = json!({ "action": "fork", "name": "x", "snapshot": saved.data()["snapshot"] });
    assert_contains(client.ok("devbox_workspace", fork).await.summary(), "roots/key: left out");
    client.sh("echo since > own").await;
    let restore = json!({ "action": "restore", "name": "default" });
    client.call("devbox_workspace", restore).await.failed("EACCES", &["as it was", "/roots"]);
    assert_eq!(client.as_root("ls -A; cat own roots/key").await.stdout(), "own\nroots\nsince\nsecret\n");
}
