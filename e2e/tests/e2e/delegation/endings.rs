//! Each way for a task to end short of success keeps its work, and a task outlives the services.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use toolyard_e2e::model::{Asked, KEY, ModelServer, Turn, as_script};
use toolyard_e2e::{eventually, free_port, until};

use super::{QUICK_DETACH, Rig, WITH_SHELL, assert_noted, assert_usage};
use crate::assert_has;

fn bash(command: &str) -> Turn {
    Turn::Use("Bash", json!({ "command": command, "description": "Work" }))
}

/// Claude Code writes a file, and then gets `next`.
async fn after_some_work(next: Turn, more: &str, toml: &str) -> Rig {
    let script = move |asked: &Asked| if asked.turn() == 0 { bash("echo half > work") } else { next.clone() };
    Rig::start(script, |model| format!("{toml}\n{}", model.entry("coder", "anthropic", more)), &QUICK_DETACH).await
}

async fn assert_ended(rig: &Rig, job: &str, [job_status, code, status]: [&str; 3]) -> Value {
    let ended = rig.client().finished(job).await;
    assert_has!(ended, { "status": job_status, "errorCode": code });
    assert_has!(ended["delegation"], { "status": status });
    assert_eq!(rig.file(&ended["delegation"], "work").await, "half\n");
    ended["delegation"].clone()
}

#[tokio::test]
async fn a_time_out_keeps_the_work() {
    let rig = after_some_work(Turn::Hang, "", "").await;
    let answer = rig
        .client()
        .ok("delegate_task", json!({ "repo_path": "project", "task": "Work.", "timeout_minutes": 0.5 }))
        .await;
    assert_has!(answer, { "status": "running", "job_id": answer.job_id() });
    let result = assert_ended(&rig, &answer.job_id(), ["timed_out", "TIMED_OUT", "timeout"]).await;
    assert_has!(result["usage"], { "requests": 2, "estimated_requests": 1 });
    rig.assert_tidy().await;
}

#[tokio::test]
async fn the_turn_limit_keeps_the_work() {
    let rig = after_some_work(bash("true"), "", "").await;
    let job = rig.begin(json!({ "max_turns": 3, "timeout_minutes": 999 })).await;
    let result = assert_ended(&rig, &job, ["failed", "AGENT_FAILED", "error_max_turns"]).await;
    assert_eq!(rig.model.take_count().requests, 3);
    assert_noted(&result, &["lowered to 240"]);
}

#[tokio::test]
async fn a_spent_budget_keeps_the_work() {
    let rig = after_some_work(bash("true"), "token_budget = 200_000", "").await;
    let result =
        assert_ended(&rig, &rig.begin(json!({})).await, ["failed", "BUDGET_EXHAUSTED", "budget_exhausted"]).await;
    let counted = rig.model.take_count();
    assert!((50_000..=200_000).contains(&(counted.input + counted.output)), "{counted:?}");
    assert_usage(&result, counted);
}

#[tokio::test]
async fn a_model_that_is_down_keeps_the_work_or_costs_no_sandbox() {
    let toml = format!(
        "[harnesses.claude-code.env]\nCLAUDE_CODE_MAX_RETRIES = '1'\n\
         [models.gone]\nbackend = 'openai'\nendpoint = 'http://127.0.0.1:{0}/v1'\n\
         [models.keyless]\nbackend = 'openai'\nendpoint = 'http://127.0.0.1:{0}/v1'\napi_key_env = 'UNSET_KEY'",
        free_port()
    );
    let rig = after_some_work(Turn::Fail(503), "", &toml).await;
    let result =
        assert_ended(&rig, &rig.begin(json!({})).await, ["failed", "MODEL_UNAVAILABLE", "model_unavailable"]).await;
    assert_has!(result["usage"], { "last_error": "HTTP 503: It failed, with [key]", "errors": rig.model.asked().len() - 1 });
    for (model, cause) in [("gone", "cannot be reached"), ("keyless", "UNSET_KEY is not set")] {
        let refused = rig.delegate(json!({ "model": model })).await;
        assert!(refused["error"].as_str().unwrap().contains(cause) && refused.get("branch").is_none(), "{refused}");
        crate::assert_fields(&refused, "task_id notes");
    }
    assert_eq!(rig.fleet.postgres.sql("SELECT count(*) FROM toolyard.workspaces WHERE job IS NOT NULL").await, "1");
}

#[tokio::test]
async fn running_out_of_memory_keeps_the_work() {
    let rig =
        Rig::for_scripts("[delegation]\nprofile = 'small'\n[profiles.small]\nbackend = 'container'\nmemory = '128mb'")
            .await;
    let result = rig.script("echo half > work; exec python3 -c 'x = bytearray(b\"x\") * (1 << 30)'", json!({})).await;
    assert_has!(result, { "status": "out_of_memory", "oom_killed": true });
    assert_eq!(rig.file(&result, "work").await, "half\n");
    let failed = rig.script("echo half > work; echo it broke >&2; exit 3", json!({})).await;
    assert_has!(failed, { "status": "harness_error", "exit_code": 3, "agent_report": "it broke", "num_turns": null });
    assert_has!(rig.script("true", json!({})).await, { "status": "success", "diff": "" });
}

#[tokio::test]
async fn an_agent_that_outlives_a_kill_for_memory_gets_its_own_status() {
    let greedy = bash("python3 -c 'x = bytearray(b\"x\") * (2 << 30)'");
    let rig = after_some_work(greedy, "", "[profiles.container]\nbackend = 'container'\nmemory = '1500mb'").await;
    let job = rig.begin(json!({ "max_turns": 2 })).await;
    assert_has!(assert_ended(&rig, &job, ["failed", "AGENT_FAILED", "error_max_turns"]).await, { "oom_killed": true });
}

#[tokio::test]
async fn work_waits_for_a_repository_that_cannot_take_it_yet() {
    let rig = Rig::start(|_| Turn::Hang, |model| model.entry("shell", "anthropic", WITH_SHELL), &QUICK_DETACH).await;
    let client = rig.client();
    for is_mended in [true, false] {
        client.sh("chmod -R a-w project/.git/refs").await;
        let job = rig.begin(as_script("echo half > work")).await;
        client.await_output(&job, "not saved yet").await;
        if is_mended {
            client.sh("chmod -R u+w project/.git/refs").await;
            assert_eq!(rig.file(&client.finished(&job).await["delegation"], "work").await, "half\n");
        } else {
            client.ok("devbox_job_cancel", json!({ "job_id": job })).await;
            let result = &client.finished(&job).await["delegation"];
            assert!(result["branch"].is_null() && result["diff"].as_str().unwrap().contains("+half"), "{result}");
        }
    }
}

#[tokio::test]
async fn a_cancel_keeps_the_work_even_while_the_service_is_away() {
    let mut rig = after_some_work(Turn::Hang, "", "").await;
    for is_away in [false, true] {
        let before = rig.model.asked().len();
        let job = rig.begin(json!({})).await;
        until("the second request", async || rig.model.asked().len() >= before + 2).await;
        if is_away {
            rig.repos.kill();
            rig.client().await_status(&job, "queued").await;
        }
        rig.client().ok("devbox_job_cancel", json!({ "job_id": job })).await;
        if is_away {
            rig.repos.restart(&[]);
        }
        assert_ended(&rig, &job, ["cancelled", "CANCELLED", "cancelled"]).await;
    }
}

#[tokio::test]
async fn a_task_goes_on_across_restarts_of_the_services() {
    let may_finish = Arc::new(AtomicBool::new(false));
    let is_allowed = may_finish.clone();
    let script = move |asked: &Asked| match asked.turn() {
        0 => bash("echo once >> work"),
        _ if is_allowed.load(Ordering::Relaxed) => Turn::Say("Done.".to_owned()),
        _ => bash("sleep 1"),
    };
    let mut rig = Rig::start(script, |model| model.entry("coder", "anthropic", ""), &QUICK_DETACH).await;
    let asked = json!({ "max_turns": 500, "idempotency_key": "once" });
    let job = rig.begin(asked.clone()).await;
    for disturbance in 0..4 {
        let before = rig.model.asked().len();
        until("the agent to go on", async || rig.model.asked().len() > before + 1).await;
        let process = if disturbance == 2 { &mut rig.fleet.executor } else { &mut rig.repos };
        match disturbance {
            0 => assert!(process.stop().await.success()),
            1 | 2 => process.kill(),
            _ => break,
        }
        process.restart(&[]);
    }
    assert_eq!(rig.begin(asked).await, job);
    may_finish.store(true, Ordering::Relaxed);
    let ended = rig.client().finished(&job).await;
    assert_has!(ended["delegation"], { "status": "success", "agent_report": "Done." });
    assert_eq!(rig.file(&ended["delegation"], "work").await, "once\n");
    let log = rig.client().logs(&job).await;
    assert_eq!(log["stdout"].as_str().unwrap().matches("echo once").count(), 1, "{log}");
    assert_eq!(rig.client().sh("git -C project branch --list 'agent/*' | wc -l").await, "1\n");
}

#[tokio::test]
async fn tasks_past_a_models_limit_wait_their_turn() {
    let toml = |model: &ModelServer| model.entry("shell", "anthropic", &format!("{WITH_SHELL}\nmax_agents = 2"));
    let rig = Rig::start(|_| Turn::Hang, toml, &QUICK_DETACH).await;
    let _second_replica = rig.fleet.repos(&[("STAND_IN_KEY", KEY)]).await;
    let mut jobs = Vec::new();
    for _ in 0..4 {
        jobs.push(rig.begin(as_script("echo began; sleep 600")).await);
    }
    let await_phases = async |expected: &[&str]| {
        eventually("the phases", async || {
            let listed = rig.client().ok("list_models", json!({})).await;
            let active: Vec<_> = listed["active_tasks"].as_object().unwrap().values().cloned().collect();
            let phase = |job: &String| {
                active.iter().find(|task| task["job_id"] == *job).map_or("", |task| task["phase"].as_str().unwrap())
            };
            let phases: Vec<_> = jobs.iter().map(phase).collect();
            if phases == expected { Ok(()) } else { Err(format!("{phases:?}")) }
        })
        .await;
    };
    await_phases(&["running", "running", "queued", "queued"]).await;
    rig.client().ok("devbox_job_cancel", json!({ "job_id": jobs[0] })).await;
    await_phases(&["", "running", "running", "queued"]).await;
    rig.client().ok("devbox_job_cancel", json!({ "job_id": jobs[3] })).await;
    await_phases(&["", "running", "running", ""]).await;
    assert_eq!(
        rig.client().ok("devbox_workspace_list", json!({})).await.data()["workspaces"].as_array().unwrap().len(),
        1
    );
}
