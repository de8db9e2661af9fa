use serde_json::{Value, json};
use toolyard_e2e::{Client, Server};

use crate::assert_has;

const ODD_TREE: &str = r#"
mkdir -p src/deep/er empty locked && seq 200000 > src/numbers && head -c 3000000 /dev/urandom > src/deep/random
printf x > a..b; : > src/none; echo run > tool; chmod 755 tool; echo own > src/own; chmod 600 src/own
echo long > "$(printf 'n%.0s' $(seq 250))"; echo odd > "$(printf 'new\nline \377\376 -*')"; echo dash > ./-rf
ln -s src/numbers relative; ln -s nowhere dangling; ln -s /etc outside; ln tool src/deep/same; mkfifo pipe
truncate -s 5000000 sparse; echo in > locked/in; chmod 555 locked; chmod 1777 empty
touch -d '2001-02-03 04:05:06.789' src/numbers src/deep; touch -h -d 2002-01-01 relative"#;

/// Every name with its kind, mode, time, link count and target, and every file's hash.
const FINGERPRINT: &str = r"{ find . -mindepth 1 ! -type d -printf '%p %y %m %T@ %n %s %l\n' -o -printf '%p %m %T@\n'
find . -type f -exec sha256sum {} +; } | LC_ALL=C sort | cat -v";

pub async fn sh_in(client: &Client, workspace: &str, command: &str) -> String {
    client.ok("devbox_exec", json!({ "workspace": workspace, "command": command })).await.stdout().to_owned()
}

pub async fn fingerprint(client: &Client, workspace: &str) -> String {
    sh_in(client, workspace, FINGERPRINT).await
}

/// Makes the workspace, and returns its fingerprint.
pub async fn with_odd_tree(client: &Client, create: Value) -> String {
    let name = create["name"].as_str().unwrap();
    client.ok("devbox_workspace", crate::identity::rig::merged(json!({ "action": "create" }), &create)).await;
    sh_in(client, name, &format!("set -e{ODD_TREE}")).await;
    let made = fingerprint(client, name).await;
    assert!(made.lines().count() > 25, "{made}");
    made
}

pub async fn snapshot(client: &Client, name: &str) -> Value {
    client.workspace_job(json!({ "action": "snapshot", "name": name })).await
}

#[tokio::test]
async fn a_restore_gives_back_the_same_tree_and_a_fork_is_independent() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let before = with_odd_tree(client, json!({ "name": "w" })).await;
    let is_sandbox = client.state().await["mode"] != "host";
    sh_in(client, "w", "echo before > ~/note").await;
    let saved = snapshot(client, "w").await;
    assert_has!(saved, { "complete": true, "workspace": "w" });

    let damage =
        "chmod 755 locked; rm -r src locked pipe; echo broken > tool; chmod 644 tool; mkdir -p extra/x; chmod 500 extra
                  rm relative; mkdir relative; echo after > ~/note";
    sh_in(client, "w", damage).await;
    client.workspace_job(json!({ "action": "restore", "name": "w" })).await;
    assert_eq!(fingerprint(client, "w").await, before);
    assert_eq!(sh_in(client, "w", "cat ~/note").await, if is_sandbox { "before\n" } else { "after\n" });

    client.workspace_job(json!({ "action": "fork", "name": "copy", "from": "w" })).await;
    assert_eq!(fingerprint(client, "copy").await, before);
    sh_in(client, "copy", "echo more >> tool; rm a..b; cmp tool src/deep/same").await;
    assert_eq!(fingerprint(client, "w").await, before);
}

#[tokio::test]
async fn unchanged_content_is_not_stored_again_and_outlives_its_workspace() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.ok("devbox_workspace", json!({ "action": "create", "name": "w" })).await;
    sh_in(client, "w", "mkdir a; head -c 20000000 /dev/urandom | split -b 40000 - a/").await;
    let stored = async || snapshot(client, "w").await["stored_bytes"].as_u64().unwrap();
    assert!(stored().await > 20_000_000);
    assert_eq!(stored().await, 0);
    sh_in(client, "w", "echo more >> a/ca").await;
    assert!((1..1_600_000).contains(&stored().await));
    sh_in(client, "w", "mv a b; touch b/*").await;
    assert!((1..8_000_000).contains(&stored().await));

    let before = fingerprint(client, "w").await;
    client.ok("devbox_workspace", json!({ "action": "delete", "name": "w" })).await;
    let listed = client.ok("devbox_workspace_list", json!({})).await.data()["snapshots"].as_array().unwrap().clone();
    assert_eq!(listed.len(), 4);
    for older in &listed[1..] {
        client
            .ok("devbox_workspace", json!({ "action": "delete_snapshot", "name": "w", "snapshot": older["id"] }))
            .await;
    }
    client.workspace_job(json!({ "action": "fork", "name": "back", "snapshot": listed[0]["id"] })).await;
    assert_eq!(fingerprint(client, "back").await, before);
}

#[tokio::test]
async fn a_restore_ends_work_only_by_force_and_mistakes_change_nothing() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let manage = async |arguments: Value| client.call("devbox_workspace", arguments).await;
    let restore = async |force: bool| manage(json!({ "action": "restore", "name": "default", "force": force })).await;
    client.write("f", "first").await;
    restore(false).await.failed("SNAPSHOT_NOT_FOUND", &["devbox_workspace_list"]);
    let id = snapshot(client, "default").await["snapshot"].take();
    client.write("f", "second").await;
    client.terminal("open", json!({ "command": "sleep 600", "timeout_seconds": 0 })).await.succeeded();
    restore(false).await.failed("WORKSPACE_BUSY", &["Terminals"]);
    let job = client.start_job("echo began; sleep 600").await;
    client.await_output(&job, "began").await;
    restore(false).await.failed("WORKSPACE_BUSY", &["force"]);
    assert_eq!(client.sh("cat f").await, "second");
    restore(true).await.succeeded();
    assert_has!(client.finished(&job).await, { "status": "cancelled" });
    assert_eq!(client.sh("cat f").await, "first");

    manage(json!({ "action": "create", "name": "w" })).await.succeeded();
    manage(json!({ "action": "delete", "name": "w", "snapshot": id }))
        .await
        .failed("INVALID_ARGUMENT", &["delete_snapshot"]);
    for (action, stray) in [("restore", "from"), ("snapshot", "snapshot")] {
        manage(json!({ "action": action, "name": "default", stray: "w" }))
            .await
            .failed("INVALID_ARGUMENT", &["Nothing was done"]);
    }
    manage(json!({ "action": "fork", "name": "w" })).await.failed("WORKSPACE_EXISTS", &["`from`"]);
    manage(json!({ "action": "fork", "name": "x", "from": "y" })).await.failed("WORKSPACE_NOT_FOUND", &[]);
    manage(json!({ "action": "fork", "name": "x", "site": "nowhere" })).await.failed("NO_WORKER", &[]);
    assert_eq!(client.ok("devbox_workspace_list", json!({})).await.data()["workspaces"].as_array().unwrap().len(), 2);
}
