//! Kills and lost replies.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use toolyard_e2e::github::Request;
use toolyard_e2e::signal;

use super::*;

const EVERY_EFFECT: &str = "publication = { push = true, draft_pull_request = true }\ncoordination = {}";

/// The same for a write that is sent again.
fn effect(write: &Request) -> String {
    let comment = serde_json::from_str::<Value>(&write.body).ok().and_then(|sent| Status::of(sent["body"].as_str()?));
    match comment {
        Some(status) => format!("{} {}", status.stage, status.context["receipt"]["state"].as_str().unwrap()),
        None if write.body.contains("devbridge-control") => {
            format!("lease {}", if write.body.contains(&"0".repeat(40)) { "taken" } else { "released" })
        }
        None if write.path.contains("/comments") => "comments".to_owned(),
        None => write.path.rsplit('/').next().unwrap().to_owned(),
    }
}

/// Takes a gated plan and a malformed task through every kind of write, and loses the first reply to each.
async fn lose_each_reply(kills: bool) {
    let mut rig = Rig::start(EVERY_EFFECT).await;
    let (victims, struck) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(HashSet::new())));
    let (living, effects) = (victims.clone(), struck.clone());
    rig.github.world().trap = Some(Box::new(move |write| {
        let is_the_first = effects.lock().unwrap().insert(effect(write));
        // A push is the repos service's, which dies with the bridge.
        let count = usize::from(is_the_first && kills) * if write.path.contains(".git/") { 2 } else { 1 };
        living.lock().unwrap().iter().take(count).for_each(|pid| signal(*pid, Signal::SIGKILL));
        is_the_first
    }));
    *victims.lock().unwrap() = vec![rig.bridge.pid(), rig.repos.pid()];
    let (malformed, issue) = (rig.open("No fence."), rig.open_plan(running(WORKFLOW, "true")));
    let (mut has_approved, mut restarts) = (false, 0);
    let is_over = async || {
        for process in [&mut rig.repos, &mut rig.bridge] {
            if process.has_exited() {
                process.restart(&[]);
                restarts += 1;
            }
        }
        *victims.lock().unwrap() = vec![rig.bridge.pid(), rig.repos.pid()];
        let status = rig.status(issue);
        if status.context["receipt"]["state"] == "waiting-decision" && !std::mem::replace(&mut has_approved, true) {
            rig.target.push("touch moved");
            rig.say(issue, ANN, &status.decision("approve"));
        }
        let jobs = rig.fleet.postgres.sql("SELECT status FROM toolyard.jobs WHERE kind = 'bridge'").await;
        if jobs == "succeeded" { Ok(()) } else { Err((jobs, status.body)) }
    };
    toolyard_e2e::within(std::time::Duration::from_mins(5), "the run to end", is_over).await;

    let mut struck = Vec::from_iter(struck.lock().unwrap().clone());
    struck.sort();
    let kinds: HashSet<_> = struck.iter().map(|effect| effect.split(' ').next().unwrap()).collect();
    let expected =
        "comments lease STARTED HARD_GATE_PENDING DECISION_ACCEPTED REVERIFYING git-receive-pack pulls COMPLETED";
    assert_eq!(kinds, expected.split(' ').collect(), "{struck:?}");
    assert_eq!(restarts, if kills { struck.len() + 3 } else { 0 }, "{struck:?}");
    let done = rig.status(issue);
    assert_eq!((done.stage.as_str(), rig.published(&done)), ("COMPLETED", format!("A {WORKFLOW},")));
    let counts = [
        rig.settle().await.len(),
        rig.comments(issue).len(),
        rig.comments(malformed).len(),
        rig.target.branches().len(),
    ];
    assert_eq!((counts, rig.github.world().pulls.len()), ([1; 4], 1));
    // Once on each baseline.
    assert_eq!(rig.commands().await.len(), 2);
    assert_eq!(rig.queue.git(&format!("rev-list --count {}", rig.queue.branches()[0])), "2\n");
}

#[tokio::test]
async fn invariant_14_a_kill_after_each_outside_effect_gives_one_run_one_comment_and_one_branch() {
    lose_each_reply(true).await;
}

#[tokio::test]
async fn a_lost_reply_to_each_write_gives_one_run_one_comment_and_one_branch() {
    lose_each_reply(false).await;
}

#[tokio::test]
async fn invariant_14_evidence_is_reused_until_a_part_of_its_key_changes() {
    let lines = |check: &str, profile: &str| {
        format!("{PUSH}\nchecks.own.command = '{check}'\n[profiles.container]\nbackend = 'container'\n{profile}")
    };
    let mut rig = Rig::start(&lines("true", "")).await;
    let first = rig.open_plan(running(WORKFLOW, UNTIL_GO));
    let job = rig.await_waiting(1).await.remove(0);
    // Another replica finds the operation that is running.
    let mut other = rig.fleet.bridge(&[("TOOLYARD_BRIDGE_TOKEN", TOKEN)]).await;
    rig.bridge.kill();
    rig.let_go(&job).await;
    rig.gated(first).await;
    let others = [(); 3].map(|()| rig.open_plan(running(WORKFLOW, "true")));
    rig.settle().await;
    other.kill();
    assert_eq!(rig.commands().await.len(), 8);

    let changes = [
        (first, lines("true", ""), [true, true]),
        (others[0], lines("true; true", ""), [true, false]),
        (others[1], lines("true", "env.MODE = \"other\""), [false, false]),
        (others[2], lines("true", "image = 'toolyard-test/toolbox'"), [false, false]),
    ];
    for (issue, lines, reused) in changes {
        let before = rig.commands().await.len();
        rig.restart(&lines).await;
        rig.fleet.executor.stop().await;
        rig.fleet.executor.restart(&[]);
        rig.fleet.client.await_workers(1).await;
        rig.say(issue, ANN, &rig.status(issue).decision("approve"));
        assert_eq!(rig.stage(issue, "COMPLETED").await.tests("reused"), json!(reused));
        assert_eq!(rig.commands().await.len() - before, reused.iter().filter(|was| !**was).count());
        assert_eq!(rig.comments(issue).len(), 1);
    }
}
