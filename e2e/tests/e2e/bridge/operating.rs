//! The operator's side: starting, pausing, and DevBridge's configuration.

use toolyard_e2e::Server;

use super::*;
use crate::assert_has;
use crate::identity::rig::assert_contains;

#[tokio::test]
async fn invariant_15_a_pause_is_acknowledged_at_a_safe_point_and_then_nothing_is_claimed() {
    let mut rig = Rig::start(&format!("{PUSH}\nmax_runs = 2")).await;
    let mut plan = running("a", UNTIL_GO);
    plan["operations"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "id": "then", "operation": "node.syntax-check", "params": { "path": "lib/a.js" } }));
    let issues = [rig.open_plan(plan.clone()), rig.open_plan(plan), rig.open_plan(writing("b"))];
    let jobs = rig.await_waiting(2).await;
    let (code, printed) = rig.attempt(&["pause", "--wait", "0"]).await;
    assert_eq!(code, 3);
    assert_has!(serde_json::from_str::<Value>(&printed).unwrap(), { "pauseRequested": true, "paused": false, "queued": 1 });
    for job in &jobs {
        rig.let_go(job).await;
    }
    let paused = rig.command(&["pause"]).await;
    assert_has!(paused, { "paused": true, "queued": 1 });
    rig.github.take_requests();

    let late = rig.open_plan(writing("c"));
    assert!(rig.bridge.stop().await.success());
    rig.restart(PUSH).await;
    assert_eq!(rig.attempt(&["run-once"]).await.0, 3);
    let tag = paused["installationTag"].as_str().unwrap();
    assert_has!(rig.command(&["status"]).await, { "paused": true, "queued": 1, "installationTag": tag });
    assert!(tag.len() == 15 && tag.strip_prefix("DB-").unwrap().chars().all(|c| matches!(c, '0'..='9' | 'A'..='F')));
    assert_eq!((rig.commands().await.len(), rig.github.take_requests().len(), rig.target.branches().len()), (2, 0, 0));

    rig.command(&["resume"]).await;
    for issue in issues.into_iter().chain([late]) {
        rig.stage(issue, "COMPLETED").await;
    }
    assert_eq!((rig.commands().await.len(), rig.target.branches().len()), (4, 4));
}

#[tokio::test]
async fn cancelling_a_waiting_runs_job_ends_the_run() {
    let rig = Rig::start_on(&[], "", |_| {}).await;
    let issue = rig.open_plan(writing(WORKFLOW));
    rig.gated(issue).await;
    let (client, job) = (rig.client().await, rig.settle().await[0]["jobId"].take());
    rig.fleet.client.call("devbox_job_cancel", json!({ "job_id": job })).await.failed("JOB_NOT_FOUND", &[]);
    client.ok("devbox_job_cancel", json!({ "job_id": job })).await;
    rig.stage(issue, "CANCELLED").await;
}

#[tokio::test]
async fn devbridges_configuration_is_imported_and_served_in_one_process() {
    let folder = Folder::default();
    let github = Github::start(folder.join("git")).await;
    let target = github.create_repository(TARGET, FILES);
    let theirs = json!({
        "version": 1,
        "github": { "queueRepository": QUEUE, "trustedActorIds": ["1", 2], "taskLabel": "go", "pollIntervalMs": 500, "rateLimit": { "mutationIntervalMs": 1000 } },
        "workspace": { "root": "~/.devbridge/workspaces", "allowedOwners": ["acme"], "defaultBaselineChannel": null },
        "execution": { "enabled": true, "modelAdaptersEnabled": true, "architectureOwnerThreshold": 1, "decisionAuthorities": { "architectural-change": ["2"] } },
        "coordination": { "enabled": false, "leaseTtlMs": 1_200_000 },
        "publication": { "autoPushTaskBranches": true, "branchPrefix": "db" },
        "git": { "cloneBaseUrl": github.url },
    });
    fs::write(folder.join("theirs.json"), theirs.to_string()).unwrap();
    let imported = folder.run(&["import", "devbridge", "theirs.json"], &[]).await;
    let notes = String::from_utf8(imported.stderr).unwrap();
    ["workspace.root", "bridge.models", "TOOLYARD_BRIDGE_TOKEN"]
        .iter()
        .for_each(|words| assert_contains(&notes, words));
    fs::write(folder.join("toolyard.toml"), imported.stdout).unwrap();
    assert_contains(
        &String::from_utf8(folder.run(&["serve"], &[]).await.stderr).unwrap(),
        "needs TOOLYARD_BRIDGE_TOKEN",
    );

    let health = Client::new(toolyard_e2e::free_port(), None);
    let listen = format!("127.0.0.1:{}", health.port);
    let server =
        Server::start_in(folder, &[("DEVBRIDGE_GITHUB_TOKEN", TOKEN), ("TOOLYARD_HEALTH_LISTEN", &listen)], |_| {})
            .await;
    let issue =
        github.open_issue(QUEUE, ANN, &fenced("task", &task(writing("a"))), |post| post.labels = vec!["Go".to_owned()]);
    let status = async || {
        server.folder.printed(&["bridge", "run-once"], &[]).await;
        Status::of(&github.bots_comments(QUEUE, issue)[0]).unwrap()
    };
    let gated = status().await;
    let metrics = health.bare(reqwest::Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    assert_contains(&metrics, r#"toolyard_bridge_runs{phase="parked"} 1"#);
    github.comment(QUEUE, issue, BOB, &gated.decision("approve"), |_| {});
    let done = status().await;
    assert_eq!(target.branches(), [format!("db/issue-1-{}", &done.revision[..12])]);
    assert!(!server.client.sh("env").await.contains(TOKEN) && !server.process.log().contains("Violation"));
}

#[tokio::test]
async fn a_wrong_configuration_is_refused_before_anything_starts() {
    let folder = Folder::default();
    let github = Github::start(folder.join("git")).await;
    let faults = [
        ("trusted_actors = ['octocat']", "line"),
        ("trusted_actors = []", "numeric ids"),
        ("queues = ['https://github.com/acme/queue']", "OWNER/NAME"),
        ("profiles = ['host']", "never runs on a host"),
        ("url = 'http://github.example.com'", "https://"),
        ("models = ['absent']", "[models.absent]"),
        ("gates.approvers = { workflows = [1] }", "the classes are"),
        ("coordination.peers = ['x']", "publicKey"),
        ("operations = [{ operation = 'node.test', executable = 'rm' }]", "tool.NAME"),
        ("manifests = 'absent'", "cannot read manifests"),
        ("app_id = 7", "go together"),
    ];
    for (line, fault) in faults {
        fs::write(folder.join("toolyard.toml"), config(&github, line)).unwrap();
        let output = folder.run(&["serve"], &[("TOOLYARD_BRIDGE_TOKEN", TOKEN)]).await;
        assert_contains(&String::from_utf8(output.stderr).unwrap(), fault);
        assert!(!output.status.success() && !folder.join("data").exists());
    }
}

#[tokio::test]
async fn what_happened_on_github_during_a_pause_comes_before_a_start_or_a_push() {
    let lines = format!("{PUSH}\npoll_interval = '1h'\nmax_runs = 1");
    let mut rig = Rig::start(&lines).await;
    let issues = [rig.open_plan(running("a", UNTIL_GO)), rig.open_plan(writing("b")), rig.open_plan(writing("c"))];
    rig.attempt(&["run-once", "--wait", "0"]).await;
    let job = rig.await_waiting(1).await.remove(0);
    rig.attempt(&["pause", "--wait", "0"]).await;
    rig.let_go(&job).await;
    rig.command(&["pause"]).await;
    rig.say(issues[0], ANN, &rig.status(issues[0]).feedback("cancel"));
    rig.github.world().issue(QUEUE, issues[1]).labels.clear();
    rig.github.world().delete_issue(issues[2]);
    rig.command(&["resume"]).await;
    rig.stage(issues[0], "CANCELLED").await;
    until("the others to be dropped", async || {
        let status = rig.command(&["status"]).await;
        status["queued"] == 0 && status["runs"].as_array().unwrap().len() == 1
    })
    .await;
    assert!(rig.target.branches().is_empty() && rig.comments(issues[1]).is_empty());

    // The one that lost its label can have it back, and one that is deleted at a gate ends.
    rig.restart(&format!("{PUSH}\ngates.lifetime = '2s'")).await;
    rig.github.world().issue(QUEUE, issues[1]).labels.push(toolyard_e2e::github::LABEL.to_owned());
    rig.stage(issues[1], "COMPLETED").await;
    let gated = rig.open_plan(writing(WORKFLOW));
    rig.gated(gated).await;
    rig.github.world().delete_issue(gated);
    until("it to end", async || rig.settle().await[0]["state"] == "cancelled").await;
}
