//! Roles and API tokens.

use serde_json::json;
use toolyard_e2e::{Fleet, Folder, Server, until};

use super::rig::{TRUSTED_MEMBERS, Team, assert_contains};
use crate::assert_has;

pub async fn fleet_with(config: &str, settings: &[(&str, &str)]) -> Fleet {
    let folder = Folder::default();
    std::fs::write(folder.join("toolyard.toml"), config).unwrap();
    Fleet::start_in(folder, settings).await
}

#[tokio::test]
async fn a_member_gets_no_host_whatever_they_ask_for_and_an_admin_does() {
    let team = Team::start("", &[("TOOLYARD_ADMINS", "Bob@Example.com")]).await;
    let (member, admin) =
        (team.connect("ann", "mcp:tools mcp:host:exec").await, team.connect("bob", "mcp:tools").await);
    let calls = [
        ("host_exec", json!({ "command": "true" })),
        ("devbox_exec", json!({ "command": "true" })),
        ("devbox_exec_start", json!({ "command": "true" })),
        ("devbox_read_file", json!({ "path": "/etc/passwd" })),
        ("devbox_status", json!({})),
        ("devbox_workspace", json!({ "action": "create", "name": "w", "profile": "host" })),
    ];
    for (tool, arguments) in calls {
        // Not a challenge: signing in again would not help.
        assert_eq!(member.attempt("/mcp", tool, &arguments).await.status(), 200);
        member
            .call(tool, arguments.clone())
            .await
            .failed("SCOPE_REQUIRED", &["mcp:host:", "Your role does not have it"]);
        admin.ok(tool, arguments).await;
    }
    assert_has!(member.ok("devbox_workspace_list", json!({})).await.data(), { "workspaces": [] });
    assert!(member.rpc("/mcp", "tools/list", json!({})).await.to_string().contains("devbox_restart"));
    let app = team.app().await;
    team.browser()
        .sign_in(&app.url(&[("scope", "mcp:host:exec")]), "ann")
        .await
        .refused(400, "your role does not have");
}

#[tokio::test]
async fn a_token_has_no_more_than_its_owners_role_has_now() {
    let mut team = Team::start("", &[("TOOLYARD_ADMINS", "ann@example.com")]).await;
    let (oauth, never_granted) =
        (team.connect("ann", "mcp:tools").await, team.connect("bob", "mcp:admin mcp:host:read").await);
    let follows_role = team.connect("bob", "mcp:tools").await;
    let api = team.fleet.client_of(&["ann@example.com"]).await;
    api.write("kept", "yes").await;
    team.restart_gateways(&[("TOOLYARD_ADMINS", "bob@example.com")]).await;
    for client in [&oauth, &api] {
        client.call("host_status", json!({})).await.failed("SCOPE_REQUIRED", &["Your role"]);
        client.call("devbox_read_file", json!({ "path": "kept" })).await.failed("SCOPE_REQUIRED", &["host back end"]);
        client
            .call("devbox_exec_start", json!({ "command": "true" }))
            .await
            .failed("SCOPE_REQUIRED", &["host back end"]);
    }
    assert_eq!(never_granted.attempt("/mcp", "host_status", &json!({})).await.status(), 403, "it was not his to grant");
    follows_role.ok("host_status", json!({})).await;
}

#[tokio::test]
async fn a_role_limits_profiles_workspaces_jobs_and_calls() {
    let config = "
        [profiles.small]
        backend = 'host'
        env = { SIZE = 'small' }
        [roles.intern]
        people = ['ann@example.com', 'bob@example.com']
        scopes = ['mcp:tools']
        profiles = ['small']
        max_workspaces = 2
        max_jobs = 1
        [roles.busy]
        people = ['bob@example.com']
        max_jobs = 2
        [roles.slow]
        people = ['service:bot']
        calls_per_minute = 3";
    let fleet = fleet_with(config, &[]).await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    let create = |name: &str, profile: Option<&str>| json!({ "action": "create", "name": name, "profile": profile });
    assert_eq!(ann.sh("echo $SIZE").await, "small\n", "her default workspace has a profile that she may use");
    ann.call("devbox_workspace", create("a", Some("host"))).await.failed("NOT_PERMITTED", &["small"]);
    ann.ok("devbox_workspace", create("a", None)).await;
    ann.call("devbox_workspace", create("b", None)).await.failed("WORKSPACE_CAPACITY", &["2", "max_workspaces"]);
    ann.start_job("sleep 600").await;
    ann.submit("o", "true").await.failed("JOB_CAPACITY", &["1", "max_jobs"]);

    // Two roles allow what either does.
    bob.ok("devbox_workspace", create("a", Some("host"))).await;
    bob.ok("devbox_workspace", json!({ "action": "share", "name": "a", "with": "ann@example.com", "access": "write" }))
        .await;
    ann.call("devbox_exec", json!({ "command": "true", "workspace": "bob@example.com/a" }))
        .await
        .failed("NOT_PERMITTED", &["profile"]);
    bob.start_job("sleep 600").await;
    bob.start_job("sleep 600").await;
    bob.submit("o", "true").await.failed("JOB_CAPACITY", &["2"]);

    let (one, other) = (fleet.client_of(&["service:bot"]).await, fleet.client_of(&["service:bot"]).await);
    for client in [&one, &other, &one] {
        client.ok("devbox_task_list", json!({})).await;
    }
    let limited = other.call("devbox_task_put", json!({ "task_id": "t", "expected_revision": 0, "state": 1 })).await;
    assert!(limited.failed("RATE_LIMITED", &["3 calls a minute"]).data()["retry_after_ms"].as_u64().unwrap() <= 20_001);
    assert_eq!(fleet.postgres.sql("SELECT count(*) FROM toolyard.checkpoints").await, "0");
    bob.ok("devbox_task_list", json!({})).await;
}

#[tokio::test]
async fn api_tokens_are_made_listed_and_revoked_on_a_laptop_too() {
    let server = Server::start(&[]).await;
    let operate = async |arguments: &[&str]| server.folder.printed(arguments, &[]).await;
    let token = operate(&[
        "token",
        "create",
        "operator",
        "--scope",
        "mcp:devbox:read",
        "--label",
        "a\u{1b}[2Jb",
        "--expires",
        "never",
    ])
    .await;
    let reader = server.client.with_token(token.trim());
    server.client.write("shared", "text").await;
    assert_eq!(reader.bytes("shared").await, b"text");
    let refusal = reader.exec("true").await.failed("SCOPE_REQUIRED", &["Use a token that has it"]);
    let id = refusal.data()["clientId"].as_str().unwrap();
    let listed = operate(&["token", "list"]).await;
    assert!(listed.contains(id) && !listed.contains(token.trim()) && !listed.contains('\u{1b}'), "{listed}");
    operate(&["token", "revoke", id]).await;
    assert_eq!((reader.status().await, server.client.status().await), (401, 200));

    let brief = server.client.with_token(operate(&["token", "create", "service:ci", "--expires", "4s"]).await.trim());
    assert_eq!(brief.status().await, 200);
    until("the token to expire", async || brief.status().await == 401).await;
    assert_eq!(operate(&["token", "list", "--json"]).await, "");
}

#[tokio::test]
async fn a_mistaken_token_command_says_what_to_do() {
    let team = Team::start(&format!("{TRUSTED_MEMBERS}[roles.bot]\npeople = ['service:bot']"), &[]).await;
    team.connect("ann", "").await;
    let mistakes: [(&[&str], &str); 8] = [
        (&["token", "create", "bob@example.com"], "/login"),
        (&["token", "create", "ci"], "service:NAME"),
        (&["token", "create", "service:a b"], "plain name"),
        (&["token", "create", "service:bot", "--scope", "mcp:host:exec"], "whose scopes are only"),
        (&["token", "create", "service:bot", "--scope", "read"], "mcp:devbox:read"),
        (&["token", "create", "service:bot", "--expires", "30"], "unit"),
        (&["token", "revoke", "nothing"], "token list"),
        (&["token", "list", "anne@example.com"], "did you mean ann@example.com"),
    ];
    for (arguments, advice) in mistakes {
        assert_contains(&team.fleet.refused(arguments).await, advice);
    }
    assert_eq!(team.fleet.rows(&["token", "list"]).await.len(), 1);
}
