//! Two installations on one queue.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use chrono::{DateTime, TimeDelta, Utc};
use nix::sys::signal::Signal;

use super::*;
use crate::assert_has;

/// Each knows the other's key. The second has its own database and worker.
async fn two_installations() -> ([Rig; 2], [Value; 2]) {
    let first = Rig::start("").await;
    let github = first.github.clone();
    let (bridge, repos, fleet) = install(&config(&github, ""), &Engine::get().settings()).await;
    let (queue, target) = (first.queue.clone(), first.target.clone());
    let mut rigs = [first, Rig { bridge, repos, fleet, github, queue, target, _served: Folder::default() }];
    let statuses = [rigs[0].command(&["status"]).await, rigs[1].command(&["status"]).await];
    assert_ne!(statuses[0]["installationTag"], statuses[1]["installationTag"]);
    let keys = statuses.map(|mut status| status["coordination"].take());
    for (rig, peer) in rigs.iter_mut().zip(keys.iter().rev()) {
        let coordination = format!(
            "coordination = {{ lease = '10s', heartbeat = '2s', clock_skew = '3s', peers = [{}] }}",
            peer["publicKey"]
        );
        rig.restart(&format!("{PUSH}\n{coordination}")).await;
    }
    (rigs, keys)
}

/// The records on an issue's ref, the oldest first.
fn records(rig: &Rig, issue: i64) -> Vec<Value> {
    let log =
        rig.queue.git(&format!("log --reverse --format=%s --branches='devbridge-control/leases/issue-{issue}/*'"));
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn time(record: &Value, name: &str) -> DateTime<Utc> {
    record["subject"][name].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn invariant_13_one_of_two_wins_each_revision() {
    let (rigs, keys) = two_installations().await;
    let issues = [(); 4].map(|()| rigs[0].open_plan(writing("a")));
    tokio::join!(rigs[0].settle(), rigs[1].settle());
    for rig in &rigs {
        until("both to be done", async || {
            rig.settle().await.iter().all(|run| ["completed", "fenced"].contains(&run["state"].as_str().unwrap()))
        })
        .await;
    }
    let rig = &rigs[0];
    assert_eq!((issues.map(|issue| rig.comments(issue).len()), rig.target.branches().len()), ([1; 4], 4));
    for issue in issues {
        let (status, records) = (rig.stage(issue, "COMPLETED").await, records(rig, issue));
        let owner =
            keys.iter().find(|key| status.git("branch").contains(key["fingerprint"].as_str().unwrap())).unwrap();
        for (epoch, record) in (1..).zip(&records) {
            assert_has!(record["subject"], { "epoch": epoch, "ownerFingerprint": owner["fingerprint"], "taskRevision": status.revision });
        }
        let last = records.last().unwrap();
        assert_has!(last["subject"], { "state": "released", "expiresAt": null });

        // As another program would check it.
        let spki = BASE64_STANDARD.decode(owner["publicKey"].as_str().unwrap()).unwrap();
        assert_eq!(owner["fingerprint"], sha256(&spki));
        let signature = BASE64_STANDARD.decode(last["signature"].as_str().unwrap()).unwrap();
        for (name, bytes) in [("key", spki), ("signature", signature), ("subject", last["subject"].to_string().into())]
        {
            fs::write(rig.fleet.folder.join(name), bytes).unwrap();
        }
        let verify = "openssl pkeyutl -verify -pubin -keyform DER -inkey key -rawin -in subject -sigfile signature";
        rig.queue.sh(&format!("cd {} && {verify}", rig.fleet.folder.path().display()));
    }
}

#[tokio::test]
async fn invariant_13_a_successor_waits_for_expiry_and_skew_and_the_old_holder_is_fenced() {
    let ([mut old, new], [_, successor]) = two_installations().await;
    new.command(&["pause"]).await;
    let issue = old.open_plan(running("a", UNTIL_GO));
    old.await_waiting(1).await;
    new.command(&["resume"]).await;
    let renewed = records(&old, issue).len() + 2;
    until("renewals", async || records(&old, issue).len() >= renewed).await;
    assert!(new.settle().await[0]["heldUpBy"].as_str().unwrap().contains("has its lease"));

    old.bridge.signal(Signal::SIGSTOP);
    old.say(issue, STRANGER, &old.status(issue).body.replace("RUNNING", "COMPLETED"));
    let job = new.await_waiting(1).await.remove(0);
    let all = records(&old, issue);
    let taken =
        all.iter().position(|record| record["subject"]["ownerFingerprint"] == successor["fingerprint"]).unwrap();
    assert!(time(&all[taken], "issuedAt") >= time(&all[taken - 1], "expiresAt") + TimeDelta::seconds(3));
    let last_word = old.comments(issue).remove(0);
    old.bridge.signal(Signal::SIGCONT);
    until("the old holder to give up", async || old.settle().await[0]["state"] == "fenced").await;
    old.assert_no_sandbox_is_left().await;
    assert_has!(old.commands().await[0], { "status": "cancelled" });

    new.let_go(&job).await;
    let done = new.stage(issue, "COMPLETED").await;
    assert_eq!(
        (old.comments(issue).remove(0), old.target.branches()),
        (last_word, vec![done.git("branch").to_owned()])
    );
    assert!(done.git("branch").contains(successor["fingerprint"].as_str().unwrap()));
}

#[tokio::test]
async fn a_lease_that_does_not_check_out_blocks_and_is_left_alone() {
    let rig = Rig::start("coordination = {}").await;
    let done = rig.open_plan(writing("a"));
    rig.settle().await;
    rig.command(&["pause"]).await;
    // Our own signature, but for another task; and then with the subject changed to fit.
    let sound = records(&rig, done).remove(0);
    let issues = [(); 3].map(|()| rig.open_plan(writing("a")));
    let mut altered = sound.clone();
    altered["subject"]["issueNumber"] = issues[1].into();
    for (issue, record) in issues.iter().zip([sound.to_string(), altered.to_string(), "junk".to_owned()]) {
        let name = format!("refs/heads/devbridge-control/leases/issue-{issue}/{}", rig.status(done).revision);
        rig.queue.sh(&format!("git push -q origin $(git commit-tree -m '{record}' HEAD^{{tree}}):{name}"));
    }
    let refs = rig.queue.git("for-each-ref");
    rig.command(&["resume"]).await;
    let runs = rig.settle().await;
    assert_eq!(
        runs.iter().filter(|run| run["heldUpBy"].as_str().is_some_and(|why| why.contains("malformed"))).count(),
        3
    );
    assert_eq!((rig.queue.git("for-each-ref"), issues.map(|issue| rig.comments(issue).len())), (refs, [0; 3]));
}

#[tokio::test]
async fn a_record_that_is_committed_again_does_not_count() {
    let rig = Rig::start_on(&[], "coordination = {}", |_| {}).await;
    let issue = rig.open_plan(writing(WORKFLOW));
    let (gated, name) = (rig.gated(issue).await, rig.queue.branches().remove(0));
    let again = rig.queue.git(&format!(
        "-c user.name=x -c user.email=x commit-tree -p {name} -m '{}' {name}^{{tree}}",
        records(&rig, issue)[0]
    ));
    rig.queue.git(&format!("update-ref refs/heads/{name} {again}"));
    rig.say(issue, ANN, &gated.decision("approve"));
    assert_eq!((&rig.settle().await[0]["state"], rig.status(issue).body), (&json!("fenced"), gated.body));
}
