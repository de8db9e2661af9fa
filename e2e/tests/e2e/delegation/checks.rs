//! `run_checks`, and virtual environments.

use serde_json::json;
use toolyard_e2e::{Engine, WORKSPACE_IMAGE};

use super::{FINGERPRINT, Rig, assert_noted};
use crate::assert_has;

#[tokio::test]
async fn checks_run_on_a_fresh_checkout_and_say_how_they_ended() {
    let rig = Rig::for_scripts("[profiles.container]\nbackend = 'container'\nmemory = '256mb'").await;
    let client = rig.client();
    client.sh("cd project && echo draft > README && touch untracked").await;
    let (before, first) = (client.sh(FINGERPRINT).await, client.sh("git -C project rev-parse HEAD^").await);
    let command = r"ls; git status --short; git rev-parse HEAD; echo 'it'\''s' >&2; rm stats.py; [[ -n $BASH ]]";
    let old = client.ok("run_checks", json!({ "repo_path": "project", "branch": "main~1", "command": command })).await;
    assert_has!(old, {
        "commit": first.trim(), "command": command, "exit_code": 0, "passed": true, "timed_out": false, "oom_killed": false,
        "stdout_tail": format!("stats.py\ntest_stats.py\n{first}"), "stderr_tail": "it's\n", "reused": false,
    });
    crate::assert_fields(&old, "duration_seconds untrusted_content_notice");
    crate::assert_members(&old, &client.job(&old.job_id()).await["checks"]);

    let failed = client
        .call("run_checks", json!({ "repo_path": "project", "branch": "main", "command": "seq 100000; exit 7" }))
        .await;
    assert!(!failed.is_error && failed.get("error").is_none() && failed.code() == "EXIT_NONZERO");
    assert_has!(failed, { "passed": false, "exit_code": 7 });
    let tail = failed["stdout_tail"].as_str().unwrap();
    assert!(tail.len() == 15_000 && tail.ends_with("\n100000\n"));
    assert_noted(&failed, &["left out", failed["output_job_id"].as_str().unwrap()]);
    let late = rig.checks("main", "echo began; sleep 600", json!({ "timeout_minutes": 0.05 })).await;
    assert_has!(late, { "passed": false, "timed_out": true, "exit_code": null, "stdout_tail": "began\n" });
    let greedy = rig.checks("main", "python3 -c 'x = bytearray(b\"x\") * (1 << 30)'", json!({})).await;
    assert_has!(greedy, { "passed": false, "oom_killed": true, "timed_out": false });
    assert_eq!(client.sh(FINGERPRINT).await, before);
    rig.assert_tidy().await;
}

#[tokio::test]
async fn a_pass_is_reused_only_when_asked_and_only_for_the_same_commit_command_image_and_environment() {
    let (engine, tag) = (Engine::get(), format!("toolyard-test/moving:{}", rand::random::<u32>()));
    engine.run(&["tag", "toolyard-test/agents", &tag]);
    let profile =
        format!("[delegation]\nprofile = 'checks'\n[profiles.checks]\nbackend = 'container'\nimage = '{tag}'\n");
    let mut rig = Rig::for_scripts(&profile).await;
    let (command, reuse) = ("date +%N", json!({ "reuse": true }));
    let first = rig.checks("main", command, reuse.clone()).await;
    assert_has!(first, { "passed": true, "reused": false });
    assert_has!(rig.checks("HEAD", command, reuse.clone()).await, { "passed": true, "reused": true, "stdout_tail": first["stdout_tail"] });

    let is_run = async |rig: &Rig, branch, command, more| rig.checks(branch, command, more).await["reused"] == false;
    assert!(is_run(&rig, "main", command, json!({})).await);
    assert!(is_run(&rig, "main^", command, reuse.clone()).await);
    assert!(is_run(&rig, "main", "false", reuse.clone()).await && is_run(&rig, "main", "false", reuse.clone()).await);
    rig.client().sh("python3 -m venv --without-pip env").await;
    let with_env = json!({ "reuse": true, "python_env": "env" });
    assert!(is_run(&rig, "main", command, with_env.clone()).await);
    assert_has!(rig.checks("main", command, with_env.clone()).await, { "reused": true });
    rig.client().sh("touch env/lib/new.py").await;
    assert!(is_run(&rig, "main", command, with_env).await);

    let ann = rig.fleet.client_of(&["ann@example.com"]).await;
    let share = json!({ "action": "share", "name": "default", "with": "ann@example.com", "access": "write" });
    rig.client().ok("devbox_workspace", share).await;
    let hers = json!({ "workspace": "operator/default", "repo_path": "project", "branch": "main", "command": command, "reuse": true });
    assert_has!(ann.result_of("run_checks", hers).await, { "passed": true, "reused": false });

    engine.run(&["tag", WORKSPACE_IMAGE, &tag]);
    assert!(is_run(&rig, "main", command, reuse.clone()).await);
    std::fs::write(rig.fleet.folder.join("toolyard.toml"), profile + "env = { MODE = 'strict' }").unwrap();
    rig.fleet.executor.stop().await;
    rig.fleet.executor.restart(&[]);
    rig.client().await_workers(1).await;
    assert!(is_run(&rig, "main", command, reuse.clone()).await);
    assert_has!(rig.checks("main", command, reuse).await, { "reused": true });
    engine.run(&["rmi", &tag]);
}

#[tokio::test]
async fn a_virtual_environment_is_at_the_same_path_and_read_only() {
    let rig = Rig::for_scripts("").await;
    let make =
        "python3 -m venv --without-pip project/env && cd project/env && rm -f .gitignore && cd lib/*/site-packages
        echo 'N = 7' > helper.py && echo /workspace/project > editable.pth";
    rig.client().sh(make).await;
    let uses = "cd /; python -c 'import helper, stats, sys; print(helper.N, sys.prefix)'; echo $VIRTUAL_ENV
        chmod u+w $VIRTUAL_ENV 2> /dev/null; touch $VIRTUAL_ENV/new 2> /dev/null || echo read-only";
    let (expected, env) =
        ("7 /workspace/project/env\n/workspace/project/env\nread-only", json!({ "python_env": "project/env" }));
    assert_has!(rig.checks("main", uses, env.clone()).await, { "stdout_tail": format!("{expected}\n") });
    let result = rig.script(&format!("touch work; {uses}"), env.clone()).await;
    assert_has!(result, { "agent_report": expected });
    assert_eq!(rig.changed(&result).await, "A work,");

    rig.client()
        .sh("mkdir ~/own && cp /usr/bin/python3 ~/own && cd project/env/bin && rm python && ln -s ~/own/python3 python")
        .await;
    for (path, words) in [
        ("project/env", "is absent from the sandbox"),
        ("project", "no virtual environment"),
        ("nowhere", "not a folder"),
    ] {
        let asked = json!({ "repo_path": "project", "branch": "main", "command": "true", "python_env": path });
        rig.client().call("run_checks", asked).await.failed("INVALID_PYTHON_ENV", &[words]);
    }
}
