//! The audit trail.

use futures::StreamExt;
use serde_json::{Value, json};
use toolyard_e2e::{Fleet, until};

use super::rig::{TRUSTED_MEMBERS, Team, assert_contains};
use crate::assert_has;

#[tokio::test]
async fn calls_refusals_and_logins_are_recorded_without_secrets_or_contents() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let app = team.app().await;
    let ann = app.connect("ann", &[("scope", "mcp:devbox:exec mcp:host:exec")]).await.client(&team);
    let token = ann.token.clone().unwrap();
    ann.exec(&format!("API_KEY=hunter2 sleep 0.7; : {token} \u{1b}[2J; exit 3")).await;
    ann.write("plan.txt", "the contents").await;
    let job = ann.start_job("true").await;
    ann.call("devbox_read_file", json!({ "path": "a\0b", "workspace": "x\0y" })).await;
    ann.rpc("/mcp", "tools/call", json!({ "name": "no\0tool" })).await;
    ann.post("/mcp").body("{").send().await.unwrap();
    team.front.status().await;

    let entries = team.audit(&[], 9).await;
    let outline: Vec<_> = entries
        .iter()
        .map(|entry| json!([entry["kind"], entry["tool"], entry["outcome"], entry["workspace"]]))
        .collect();
    let expected = json!([
        ["login", "oidc", "ok", null],
        ["login", "consent", "ok", null],
        ["call", "devbox_exec", "EXIT_NONZERO", "default"],
        ["call", "devbox_write_file", "ok", "default"],
        ["call", "devbox_exec_start", "ok", "default"],
        ["refusal", "devbox_read_file", "SCOPE_REQUIRED", "x\u{FFFD}y"],
        ["refusal", "no\u{FFFD}tool", "unknown_tool", null],
        ["refusal", "POST /mcp", "http_400", null],
        ["refusal", "POST /mcp", "no_token", null],
    ]);
    assert_eq!(json!(outline), expected);
    for entry in &entries[..8] {
        assert_has!(entry, { "name": "ann@example.com", "client": app.id, "address": "127.0.0.1" });
    }
    assert_has!(entries[2], { "client_name": "Test", "arguments": { "command": "API_KEY=[redacted] sleep 0.7; : [redacted] \u{1b}[2J; exit 3" } });
    assert!(entries[2]["duration_ms"].as_f64().unwrap() >= 700.0);
    assert_has!(entries[3], { "arguments": { "path": "plan.txt", "content": "[12 bytes]" } });
    assert_has!(entries[4], { "job": job });

    let count = async |filter: &[&str]| team.fleet.rows(&[&["audit"], filter].concat()).await.len();
    let filters: [(&[&str], usize); 8] = [
        (&["--user", "ANN@example.com"], 8),
        (&["--user", "' OR true --"], 0),
        (&["--kind", "refusal", "--client", &app.id], 3),
        (&["--workspace", "default", "--outcome", "exit_nonzero"], 1),
        (&["--since", entries[7]["at"].as_str().unwrap()], 2),
        (&["--since", "1h", "--limit", "4"], 4),
        (&["--until", "1h"], 0),
        (&["--until", "2001-02-03"], 0),
    ];
    for (filter, expected) in filters {
        assert_eq!(count(filter).await, expected, "{filter:?}");
    }
    let table = team.fleet.operate(&["audit"]).await;
    assert!(table.lines().count() == 10 && !table.contains('\u{1b}'), "{table}");
    assert_has!(team.fleet.rows(&["usage"]).await[0], { "key": "ann@example.com", "calls": 3, "failed": 1, "refused": 3, "jobs": 1 });
    for (by, key) in [
        ("tool", "devbox_write_file"),
        ("client", "Test"),
        ("workspace", "ann@example.com/default"),
        ("day", &entries[2]["at"].as_str().unwrap()[..10]),
    ] {
        assert_contains(&team.fleet.operate(&["usage", "--by", by]).await, key);
    }
}

#[tokio::test]
async fn an_export_has_every_call_once_and_a_killed_gateways_long_call_is_in_it() {
    let mut fleet = Fleet::start(&[]).await;
    let call = async |number: u32| {
        drop(fleet.client.call("devbox_capabilities", json!({ "tool_name": number.to_string() })).await)
    };
    futures::stream::iter(0..2100).for_each_concurrent(8, call).await;
    let exported = fleet.rows(&["audit"]).await;
    let mut numbers: Vec<u32> =
        exported.iter().map(|entry| entry["arguments"]["tool_name"].as_str().unwrap().parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..2100));
    assert_eq!(fleet.rows(&["audit", "--limit", "1500"]).await, exported[600..]);

    let (client, sql) = (fleet.client.clone(), "SELECT outcome FROM toolyard.audit WHERE tool = 'devbox_exec'");
    let kill = async {
        until("the call's entry", async || fleet.postgres.sql(sql).await == "running").await;
        fleet.gateway.kill();
    };
    assert!(tokio::join!(client.try_call("devbox_exec", json!({ "command": "sleep 30" })), kill).0.is_err());
}

#[tokio::test]
async fn while_postgres_is_down_entries_wait_and_then_calls_are_refused_rather_than_lost() {
    let mut fleet = Fleet::start(&[("TOOLYARD_AUDIT_BUFFER", "64kb")]).await;
    let (client, line) = (fleet.client.clone(), format!("echo x >> tally # {}", "padding ".repeat(400)));
    client.sh("true").await;
    fleet.operate(&["audit"]).await;
    fleet.postgres.kill().await;
    let mut done = 0;
    while client.exec(&line).await.is_ok() {
        done += 1;
        assert!(done < 100, "the buffer has no bound");
    }
    client.exec(&line).await.failed("BUSY", &["TOOLYARD_AUDIT_BUFFER"]);
    fleet.postgres.restart().await;
    let written = "SELECT count(*) FROM toolyard.audit WHERE outcome = 'flood'";
    until("the gateway to catch up unasked", async || fleet.postgres.sql(written).await == "1").await;
    fleet.operate(&["audit"]).await;
    assert!(done > 5 && client.sh("wc -l < tally").await == format!("{done}\n"));
    let entries = fleet.rows(&["audit", "--tool", "devbox_exec", "--outcome", "ok"]).await;
    assert_eq!(entries.len(), done + 2);
    assert_contains(
        &Value::from(fleet.rows(&["audit", "--kind", "refusal"]).await).to_string(),
        "2 more refusals were counted",
    );

    // What a gateway still holds when it is stopped goes to its log.
    fleet.postgres.kill().await;
    client.sh("echo PASSWORD=hunter2 last words").await;
    fleet.gateway.stop().await;
    assert_contains(&fleet.gateway.log(), "PASSWORD=[redacted] last words");
}

#[tokio::test]
async fn old_entries_and_expired_tokens_are_deleted() {
    let team = Team::start("", &[("TOOLYARD_AUDIT_RETENTION", "30d"), ("TOOLYARD_MAINTENANCE_SECONDS", "1")]).await;
    let (kept, _) = (team.connect("ann", "").await, team.connect("bob", "").await);
    let sql = "SET search_path = toolyard;
        INSERT INTO audit (at, id, kind, tool, outcome)
        SELECT now() - days * interval '1 day' - n * interval '1 s', gen_random_uuid(), 'call', days::text, 'ok'
        FROM generate_series(1, 6000) n, (VALUES (29), (31)) age (days);
        UPDATE grants SET expires_at = now() - interval '2 days' WHERE principal = (SELECT id FROM principals WHERE subject = 'bob')";
    team.fleet.postgres.sql(sql).await;
    let left = "SELECT count(*) FILTER (WHERE tool = '29'), count(*) FILTER (WHERE tool = '31'), (SELECT count(*) FROM toolyard.grants) FROM toolyard.audit";
    until("retention", async || team.fleet.postgres.sql(left).await == "6000|0|1").await;
    assert_eq!(kept.status().await, 200);
}
