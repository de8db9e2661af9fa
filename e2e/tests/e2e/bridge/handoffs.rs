//! Handoffs between chats.

use super::*;
use crate::assert_has;
use crate::identity::rig::assert_contains;

#[tokio::test]
async fn invariant_16_a_stale_or_tampered_handoff_releases_no_next_action() {
    let rig = Rig::start_on(&[], "", |_| {}).await;
    let (head, issue) = (rig.target.push(""), rig.open_plan(writing("a")));
    let run = rig.stage(issue, "COMPLETED").await.run;
    let about = async |command: &str| rig.attempt(&[command, "--repository", TARGET]).await;
    let (code, printed) = about("handoff-seed").await;
    assert_eq!((code, &serde_json::from_str::<Value>(&printed).unwrap()["ready"]), (3, &json!(false)));

    let first = json!({
        "protocol": "devbridge/chat-handoff-v1", "handoffId": "h", "sequence": 1, "repository": TARGET, "baselineSha": head, "headSha": head,
        "branch": "main", "issueNumber": issue, "prNumber": null, "runId": run, "phase": "@octocat ```", "completedActionIds": ["one"],
        "nextActionId": "two", "decisions": [], "blockers": [], "evidenceRefs": [format!("commit:{head}")],
        "governingDocs": [{ "path": "notes.txt", "sha256": sha256("old\n") }], "previousHandoffDigest": null, "createdAt": "2026-01-01T00:00:00Z",
    });
    let try_put = async |handoff: &Value| {
        fs::write(rig.fleet.folder.join("handoff.json"), handoff.to_string()).unwrap();
        rig.attempt(&["handoff-put", "handoff.json"]).await
    };
    // The next in the chain, and its seed.
    let put = async |changes: Value| {
        let latest = rig.command(&["handoff-status", "--repository", TARGET]).await;
        let mut next = first.clone();
        next["sequence"] = (latest["handoff"]["sequence"].as_u64().unwrap_or_default() + 1).into();
        next["previousHandoffDigest"] = latest["digest"].clone();
        next.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        assert_eq!(try_put(&next).await.0, 0);
        about("handoff-seed").await.1.trim().to_owned()
    };
    let resume = async |seed: &str, status: &str| {
        let (code, printed) = rig.attempt(&["handoff-resume", seed]).await;
        let is_ready = status == "ready";
        assert_has!(serde_json::from_str::<Value>(&printed).unwrap(), { "status": status, "nextActionId": is_ready.then_some("two") });
        assert_eq!(code, if is_ready { 0 } else { 3 });
    };
    let (seed, mut sorted) = (put(json!({})).await, first.clone());
    sorted.sort_all_objects();
    assert_eq!(seed, format!("DEVBRIDGE-RESUME v1 repo={TARGET} handoff=h sha256={}", sha256(sorted.to_string())));
    for (key, value, fault) in [
        ("sequence", json!(2), "previousHandoffDigest"),
        ("more", json!(1), "unknown field"),
        ("evidenceRefs", json!(["trust me"]), "commit:"),
    ] {
        let mut wrong = first.clone();
        wrong[key] = value;
        assert_contains(&try_put(&wrong).await.1, fault);
    }
    resume(&seed, "ready").await;
    about("handoff-project").await;

    resume(&put(json!({ "nextActionId": "one" })).await, "checkpoint-required").await;
    resume(&seed, "stale").await;
    resume(
        &put(json!({ "governingDocs": [{ "path": "notes.txt", "sha256": sha256("older") }] })).await,
        "reread-required",
    )
    .await;
    resume(&put(json!({ "headSha": "0".repeat(40) })).await, "stale").await;
    put(json!({ "blockers": [format!("It needs {TOKEN}")] })).await;
    assert_contains(&about("handoff-project").await.1, "looks like a secret");

    let seed = put(json!({})).await;
    assert_eq!(about("handoff-project").await.0, 0);
    let [_, projected] = &rig.comments(issue)[..] else { panic!("{:?}", rig.comments(issue)) };
    let posted_seed =
        projected.lines().find(|line| line.contains("DEVBRIDGE-RESUME-GITHUB v1 mailbox=acme/queue issue=1 ")).unwrap();
    resume(posted_seed, "ready").await;
    assert!(!projected.contains("@octocat"));

    let client = rig.client().await;
    let task_id = client.ok("devbox_task_list", json!({})).await.data()["tasks"][0]["task_id"].clone();
    let mut record = client.ok("devbox_task_get", json!({ "task_id": task_id })).await.data()["record"].clone();
    record["state"]["handoff"]["nextActionId"] = "other".into();
    client
        .ok(
            "devbox_task_put",
            json!({ "task_id": task_id, "expected_revision": record["revision"], "state": record["state"] }),
        )
        .await;
    resume(&seed, "stale").await;
    assert_contains(&about("handoff-seed").await.1, "tampered");

    let seed = put(json!({})).await;
    resume(&seed, "ready").await;
    rig.github.world().issue(QUEUE, issue).edit(ANN, &fenced("task", &task(writing("b"))));
    rig.settle().await;
    resume(&seed, "stale").await;
}
