//! The real Claude Code and opencode, fixing a bug by real tool calls.

use serde_json::{Value, json};
use toolyard_e2e::model::{Asked, KEY, Turn};

use super::{FINGERPRINT, Rig, assert_usage, branch_of};
use crate::{assert_fields, assert_has};

const FILE: &str = "/workspace/project/stats.py";

/// Tests, reads, edits and tests again. It reports what the tests printed.
fn fix_the_bug(asked: &Asked) -> Turn {
    let (tools, (old, new)) = (asked.body["tools"].to_string(), ("(len(values) + 1)", "len(values)"));
    let test = json!({ "command": "python3 test_stats.py; echo exit=$?", "description": "Run the test" });
    let turns = if tools.contains("\"Bash\"") {
        let edit = json!({ "file_path": FILE, "old_string": old, "new_string": new });
        [("Bash", test.clone()), ("Read", json!({ "file_path": FILE })), ("Edit", edit), ("Bash", test)]
    } else if tools.contains("\"bash\"") {
        let edit = json!({ "filePath": FILE, "oldString": old, "newString": new });
        [("bash", test.clone()), ("read", json!({ "filePath": FILE })), ("edit", edit), ("bash", test)]
    } else {
        return Turn::Say("A title".to_owned());
    };
    let said = asked.body["messages"].to_string();
    let report =
        format!("It failed: {}. Then it passed: {}.", said.contains("AssertionError"), said.contains(r"fine\nexit=0"));
    turns.into_iter().nth(asked.turn()).map_or(Turn::Say(report), |(tool, input)| Turn::Use(tool, input))
}

/// Returns the first request that the model got, too.
async fn fixes_the_bug(backend: &str, more: &str) -> (Rig, Value) {
    let rig =
        Rig::start(fix_the_bug, |model| model.entry("coder", backend, more), &[("TOOLYARD_DETACH_SECONDS", "0")]).await;
    let client = rig.client().patient();
    client.sh("cd project && echo draft >> README && echo staged > new && git add new && mkdir docs").await;
    let before = client.sh(FINGERPRINT).await;

    let done = client.ok("delegate_task", json!({ "task": "Fix mean.", "repo_path": "/workspace/project/docs" })).await;
    assert_has!(done, { "status": "success", "exit_code": 0, "oom_killed": false, "num_turns": 5 });
    assert_has!(done, { "agent_report": "It failed: true. Then it passed: true." });
    assert_fields(&done, "untrusted_content_notice wait_seconds wall_seconds diff_stat next_steps");
    assert!(done["diff"].as_str().unwrap().contains("+    return sum(values) / len(values)\n"), "{}", done.text);
    let note = done["notes"][0].as_str().unwrap().replace(|c: char| c.is_ascii_digit(), "0");
    assert_eq!(note, "00:00:00 The repository has uncommitted changes, which are left out.");
    assert_usage(&done, rig.model.take_count());
    let (branch, id) = (branch_of(&done), done["task_id"].as_str().unwrap());
    assert_eq!(rig.changed(&done).await, "M stats.py,");
    let made = client.sh(&format!("git -C project log --format='%an <%ae> %s' main..{branch}")).await;
    assert_eq!(made, format!("local-agent <agent@localhost> delegate_task {id} (coder)\n"));
    assert_eq!(client.sh(FINGERPRINT).await, before);

    let job = client.job(&done.job_id()).await;
    assert_has!(job, { "status": "succeeded", "mode": "delegation" });
    crate::assert_members(&done, &job["delegation"]);
    let log = client.logs(&done.job_id()).await["stdout"].as_str().unwrap().to_lowercase();
    assert!(log.contains("tool: bash python3 test_stats.py") && log.contains("agent: it failed"), "{log}");
    let first = rig.model.asked().into_iter().find(|asked| asked.body.get("tools").is_some()).unwrap();
    let prompt = first.body.to_string();
    assert!(["Fix mean.", "Do not commit.", "How to work here"].iter().all(|part| prompt.contains(part)), "{prompt}");
    for asked in rig.model.asked() {
        assert!(asked.body["model"] == "stand-in" && !format!("{:?}", asked.headers).contains("abx-"));
        assert!(!asked.headers.contains_key("anthropic-beta"));
    }

    assert_has!(rig.checks("main", "python3 test_stats.py", json!({})).await, { "passed": false, "exit_code": 1 });
    let passed = rig.checks(branch, "python3 test_stats.py", json!({})).await;
    assert_has!(passed, { "passed": true, "stdout_tail": "fine\n", "commit": done["commit"] });
    let cleanup = json!({ "repo_path": "project", "branch": branch });
    let cleaned = client.ok("cleanup_delegation", cleanup.clone()).await;
    assert_has!(cleaned, { "scratch_removed": true, "branch_deleted": true, "errors": "" });
    let again = client.ok("cleanup_delegation", cleanup).await;
    assert!(
        again["branch_deleted"] == false && again["errors"].as_str().unwrap().contains("not found"),
        "{}",
        again.text
    );
    assert_eq!(client.sh("git -C project branch").await, "* main\n");
    assert_eq!(rig.fleet.postgres.sql("SELECT count(*) FROM toolyard.repo_tasks WHERE model IS NOT NULL").await, "0");
    rig.assert_tidy().await;
    assert!([&rig.repos, &rig.fleet.executor, &rig.fleet.gateway].iter().all(|process| !process.log().contains(KEY)));
    (rig, first.body)
}

#[tokio::test]
async fn claude_code_fixes_a_bug_through_the_messages_api() {
    let (rig, _) = fixes_the_bug("anthropic", "").await;
    assert!(rig.model.asked().iter().all(|asked| asked.path == "/v1/messages"));
}

#[tokio::test]
async fn claude_code_fixes_a_bug_through_chat_completions() {
    let more = "max_output_tokens = 4096\ntoken_param = 'max_completion_tokens'\nextra_body = { seed = 7 }";
    let (rig, first) = fixes_the_bug("openai", more).await;
    assert_has!(first, { "max_completion_tokens": 4096, "seed": 7 });
    assert!(first.get("max_tokens").is_none() && first.get("system").is_none());
    let last = rig.model.asked().into_iter().max_by_key(Asked::turn).unwrap();
    let messages = last.body["messages"].as_array().unwrap();
    for pair in messages.windows(2).filter(|pair| pair[0]["role"] == "assistant") {
        assert_has!(pair[1], { "role": "tool", "tool_call_id": pair[0]["tool_calls"][0]["id"] });
    }
}

#[tokio::test]
async fn opencode_fixes_a_bug() {
    fixes_the_bug("anthropic", "harness = 'opencode'").await;
}

#[tokio::test]
async fn opencode_is_stopped_when_its_model_ignores_the_turn_limit() {
    let for_ever = |asked: &Asked| {
        Turn::Use("bash", json!({ "command": format!("touch work; sleep 0.{}", asked.turn()), "description": "Work" }))
    };
    let rig = Rig::start(for_ever, |model| model.entry("coder", "anthropic", "harness = 'opencode'"), &[]).await;
    let stopped = rig.delegate(json!({ "max_turns": 2 })).await;
    assert_has!(stopped, { "status": "error_max_turns" });
    assert_eq!(rig.changed(&stopped).await, "A work,");
}
