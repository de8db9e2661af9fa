//! Disabling and deleting people, and handing their workspaces over.

use std::time::{Duration, Instant};

use serde_json::json;
use toolyard_e2e::{is_alive, until};

use super::rig::{TRUSTED_MEMBERS, Team, assert_contains};
use super::roles::fleet_with;
use crate::assert_has;

#[tokio::test]
async fn disabling_ends_a_persons_tokens_jobs_calls_and_stray_processes() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let (app, bob) = (team.app().await, team.connect("bob", "").await);
    let tokens = app.connect("ann", &[]).await;
    let (ann, api) = (tokens.client(&team), team.fleet.client_of(&["ann@example.com"]).await.token.unwrap());
    bob.ok(
        "devbox_workspace",
        json!({ "action": "share", "name": "default", "with": "ann@example.com", "access": "write" }),
    )
    .await;
    let (his, bystander) = ("bob@example.com/default", bob.start_job("sleep 600").await);
    let pids = team.fleet.folder.join("pids");
    let linger = format!("echo $$ >> {pids:?}; exec sleep 600");
    for workspace in ["default", his] {
        ann.ok("devbox_exec_start", json!({ "command": linger, "workspace": workspace })).await;
    }
    for tool in ["devbox_exec", "host_exec"] {
        ann.ok(tool, json!({ "command": format!("nohup sleep 600 > /dev/null 2>&1 & echo $! >> {pids:?}") })).await;
    }
    let running =
        || std::fs::read_to_string(&pids).unwrap().lines().filter(|pid| is_alive(pid.parse().unwrap())).count();
    let disable = async {
        until("all five to run", async || running() == 5).await;
        assert!(team.all_answer(tokens.access(), 200).await && team.all_answer(&api, 200).await);
        let began = Instant::now();
        let refused = async {
            tokio::join!(team.await_refusal(tokens.access()), team.await_refusal(&api));
            assert!(began.elapsed() < Duration::from_secs(5));
        };
        tokio::join!(team.fleet.operate(&["user", "disable", "ann@example.com"]), refused);
    };
    let in_progress = json!({ "command": linger, "workspace": his });
    tokio::join!(ann.attempt("/mcp", "devbox_exec", &in_progress), disable);
    until("all of hers to end", async || running() == 0).await;
    assert_has!(bob.job(&bystander).await, { "status": "running" });
    app.refresh(&tokens, &[]).await.failed(400, "invalid_grant", "revoked");
    team.browser().sign_in(&app.url(&[]), "ann").await.refused(403, "disabled");
    assert_contains(&team.fleet.refused(&["token", "create", "ann@example.com"]).await, "disabled");
    assert_has!(team.fleet.rows(&["user", "list"]).await[0], { "name": "ann@example.com", "state": "disabled" });

    team.fleet.operate(&["user", "enable", "ann@example.com"]).await;
    assert!(team.all_answer(&api, 401).await, "no token comes back");
    let ann = team.connect("ann", "").await;
    let ended = ann.ok("devbox_job_list", json!({ "statuses": ["cancelled"] })).await;
    assert!(ended.data()["jobs"].as_array().unwrap().len() >= 2, "{}", ended.text);
    assert_has!(ann.finished(&ann.start_job("true").await).await, { "status": "succeeded" });
    assert_contains(&team.fleet.refused(&["user", "disable", "operator"]).await, "cannot be disabled");
}

#[tokio::test]
async fn jobs_on_a_site_that_was_away_are_ended_when_it_returns() {
    let mut fleet = fleet_with(TRUSTED_MEMBERS, &[]).await;
    let ann = fleet.client_of(&["ann@example.com"]).await;
    let job = ann.start_job("echo $$; exec sleep 600").await;
    ann.await_output(&job, "\n").await;
    let pid = ann.logs(&job).await["stdout"].as_str().unwrap().trim().parse().unwrap();
    fleet.kill_executor().await;
    let said = fleet.folder.run(&["user", "disable", "ann@example.com"], &fleet.settings()).await;
    assert_contains(&String::from_utf8_lossy(&said.stderr), "The site one did not confirm");
    assert!(is_alive(pid));
    fleet.executor.restart(&[]);
    until("her job to end", async || !is_alive(pid)).await;
}

#[tokio::test]
async fn workspaces_change_hands_with_their_files() {
    let fleet = fleet_with(TRUSTED_MEMBERS, &[]).await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    for (client, who, names) in [(&ann, "ann", &["default", "shop", "blog"][..]), (&bob, "bob", &["default", "shop"])] {
        for name in names {
            client.ok("devbox_workspace", json!({ "action": "create", "name": name })).await;
            client
                .ok(
                    "devbox_write_file",
                    json!({ "workspace": name, "path": "whose", "content": format!("{who}'s {name}") }),
                )
                .await;
        }
    }
    // She keeps a way in, and her own name for it must still stop meaning it.
    ann.ok("devbox_workspace", json!({ "action": "share", "name": "blog", "with": "ann@example.com" })).await;
    let job = ann.start_job("sleep 600").await;
    ann.await_status(&job, "running").await;
    assert_contains(
        &fleet.refused(&["workspace", "transfer", "ann@example.com", "nobody@example.com"]).await,
        "no user",
    );
    fleet.operate(&["workspace", "transfer", "ann@example.com", "bob@example.com"]).await;

    let whose = |name: &str| json!({ "workspace": name, "path": "whose" });
    let expected = [
        ("default", "bob's default"),
        ("shop", "bob's shop"),
        ("blog", "ann's blog"),
        ("ann-shop", "ann's shop"),
        ("ann-default", "ann's default"),
    ];
    for (name, content) in expected {
        assert_eq!(bob.ok("devbox_read_file", whose(name)).await.stdout(), content);
    }
    assert_has!(ann.finished(&job).await, { "status": "cancelled" });
    ann.call("devbox_read_file", whose("blog")).await.failed("WORKSPACE_NOT_FOUND", &[]);
    ann.ok("devbox_read_file", whose("bob@example.com/blog")).await;
    ann.ok("devbox_workspace", json!({ "action": "create", "name": "shop" })).await;
    for name in ["default", "shop"] {
        ann.call("devbox_read_file", whose(name)).await.failed("ENOENT", &[]);
    }
    assert_eq!(fleet.operate(&["workspace", "list"]).await.matches("bob@example.com").count(), 5);

    // One that comes back has another name, whatever a gateway remembers.
    fleet.operate(&["workspace", "transfer", "bob@example.com", "ann@example.com", "--name", "default"]).await;
    fleet.operate(&["workspace", "transfer", "ann@example.com", "bob@example.com", "--name", "bob-default"]).await;
    bob.call("devbox_read_file", whose("default")).await.failed("ENOENT", &[]);
}

#[tokio::test]
async fn deleting_takes_no_files_unless_told_to_and_then_leaves_only_the_audit_trail() {
    let fleet = fleet_with(TRUSTED_MEMBERS, &[]).await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    bob.ok("devbox_workspace", json!({ "action": "share", "name": "default", "with": "ann@example.com" })).await;
    let folder = ann.sh("touch hers; printf %s \"$PWD\"").await;
    ann.ok("host_exec", json!({ "command": "touch on-the-host" })).await;
    ann.ok("devbox_task_put", json!({ "task_id": "t", "expected_revision": 0, "state": 1 })).await;
    ann.await_status(&ann.submit("o", "sleep 600").await.job_id(), "running").await;

    assert_contains(&fleet.refused(&["user", "delete", "ann@example.com"]).await, "--with-workspaces");
    assert!(std::path::Path::new(&folder).join("hers").exists());
    fleet.operate(&["user", "delete", "ann@example.com", "--with-workspaces"]).await;
    assert!(!std::path::Path::new(&folder).exists() && fleet.folder.join("site-one/workspace/on-the-host").exists());
    assert_eq!((ann.status().await, fleet.rows(&["user", "list"]).await.len()), (401, 1));
    let left = ["jobs", "receipts", "checkpoints", "barred_owners"]
        .map(|table| format!("(SELECT count(*) FROM toolyard.{table})"));
    assert_eq!(fleet.postgres.sql(&format!("SELECT {}", left.join(" + "))).await, "0");
    assert_has!(bob.ok("devbox_workspace_list", json!({})).await.data()["workspaces"][0], { "shared_with": [] });
    assert_eq!(fleet.rows(&["audit", "--user", "ann@example.com", "--tool", "host_exec"]).await.len(), 1);
    assert_eq!(fleet.client_of(&["ann@example.com"]).await.sh("ls").await, "");
}
