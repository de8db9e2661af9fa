//! The shipped route: repository code in a VM, or nowhere.

use toolyard_e2e::{EMULATED_VM, vm_settings};

use super::*;
use crate::assert_has;

async fn in_vms(lines: &str) -> Rig {
    Rig::start_on(
        &vm_settings(),
        &format!("profiles = ['vm']\n{lines}\n[profiles.vm]\n{EMULATED_VM}\nmemory = '512mb'"),
        |_| {},
    )
    .await
}

#[tokio::test]
async fn an_issue_goes_the_whole_way_in_a_vm() {
    let rig = in_vms("publication = { push = true, draft_pull_request = true }").await;
    let mut plan = running(WORKFLOW, "grep -q QEMU /sys/class/dmi/id/sys_vendor && git rev-parse HEAD");
    plan["operations"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "id": "git", "operation": "toolchain.probe", "params": { "name": "git" } }));
    let issue = rig.open(&format!("Please:\n\n{}\n", fenced("task", &task(plan))).replace('\n', "\r\n"));
    let gated = rig.gated(issue).await;
    assert_eq!((gated.tests("exitCode"), rig.target.branches().len()), (json!([0, 0]), 0));
    let tip = rig.target.push("touch moved");
    rig.say(issue, CAROL, &gated.decision("approve"));
    let done = rig.stage(issue, "COMPLETED").await;
    assert_eq!((rig.published(&done), done.git("publicationBaseSha")), (format!("A {WORKFLOW},"), &*tip));
    assert_has!(done.context["tests"][0], { "reused": false, "stdoutSha256": sha256(format!("{}\n", done.git("headSha"))) });

    let sent = |write: &toolyard_e2e::github::Request| {
        Status::of(serde_json::from_str::<Value>(&write.body).ok()?["body"].as_str()?)
    };
    let mut stages: Vec<_> = rig.github.take_requests().iter().filter_map(sent).map(|status| status.stage).collect();
    stages.dedup();
    assert_eq!(stages, ["STARTED", "HARD_GATE_PENDING", "DECISION_ACCEPTED", "REVERIFYING", "COMPLETED"]);
    assert_eq!((rig.comments(issue).len(), rig.github.world().pulls.len()), (1, 1));
    until("the VM to go", async || rig.fleet.folder.vms().is_empty()).await;
}

#[tokio::test]
async fn invariant_08_two_repositories_share_a_vm_and_resetting_one_leaves_the_other() {
    let rig = in_vms(PUSH).await;
    let other = rig.github.create_repository("acme/other", "touch other");
    let first = rig.open_plan(running("a", UNTIL_GO));
    let reset = rig.await_waiting(1).await.remove(0);
    let second = rig.open(
        &fenced("task", &task(running("a", &format!("{UNTIL_GO}; test -e other -a ! -e notes.txt"))))
            .replace(TARGET, "acme/other"),
    );
    let kept = rig.await_waiting(2).await.remove(1);
    let vms = rig.fleet.folder.vms();
    assert!(vms.len() == 1 && reset["workspace"] != kept["workspace"], "{vms:?}");

    let site = rig.fleet.folder.join("site-one");
    let settings = [&rig.fleet.settings()[..], &[("TOOLYARD_DATA_DIR", site.to_str().unwrap())]].concat();
    let (vm, workspace) = (vms[0]["name"].as_str().unwrap(), reset["workspace"].as_str().unwrap());
    rig.fleet.folder.printed(&["vm", "reset", vm, "--workspace", workspace, "--yes", "--force"], &settings).await;
    rig.stage(first, "WAITING_FEEDBACK").await.assert_says("no fault of the task's");
    assert_eq!(rig.fleet.folder.vms()[0]["pid"], vms[0]["pid"]);
    rig.let_go(&kept).await;
    rig.stage(second, "COMPLETED").await;
    assert_eq!((other.branches().len(), rig.target.branches().len()), (1, 0));
}

#[tokio::test]
async fn invariant_06_with_no_vm_worker_repository_code_runs_nowhere() {
    // There is a host worker and a container worker.
    let rig = Rig::start(&format!("{PUSH}\nprofiles = ['vm']")).await;
    let _host = rig.fleet.folder.executor("host", &[("NATS_URL", &rig.fleet.nats.url())]);
    rig.fleet.client.await_workers(2).await;
    let marker = rig.fleet.folder.join("ran");
    let issue = rig.open_plan(running("a", &format!("touch {}; true", marker.display())));
    let waiting = rig.stage(issue, "WAITING_FEEDBACK").await;
    waiting.assert_says("ISOLATION_UNAVAILABLE");
    assert_eq!(rig.command(&["status"]).await["repositoryExecution"], json!([{ "profile": "vm", "available": false }]));
    assert!(!marker.exists() && rig.commands().await.is_empty() && rig.target.branches().is_empty());

    fs::write(rig.fleet.folder.join("vm.toml"), format!("[profiles.vm]\n{EMULATED_VM}\nmemory = '512mb'")).unwrap();
    let url = rig.fleet.nats.url();
    let _vm = rig
        .fleet
        .folder
        .executor("vm", &[&vm_settings()[..], &[("NATS_URL", &url), ("TOOLYARD_CONFIG", "vm.toml")]].concat());
    rig.fleet.client.await_workers(3).await;
    assert_eq!(rig.command(&["status"]).await["repositoryExecution"][0]["available"], true);
    rig.say(issue, ANN, &waiting.feedback("continue"));
    rig.stage(issue, "COMPLETED").await;
    assert!(!marker.exists());
}
