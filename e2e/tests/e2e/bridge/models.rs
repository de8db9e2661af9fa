//! Tasks with no plan. The agent is a script in the task, which finds its prompt in `~/prompt`.

use toolyard_e2e::model::{ModelServer, Turn};

use super::*;
use crate::assert_has;

/// The script asks the model nothing, but it must be there.
async fn with_model(lines: &str) -> (Rig, String, ModelServer) {
    let model = ModelServer::start(|_| Turn::Hang).await;
    let harness = r#"run = 'cat > ~/prompt; sed -n "/^#begin/,/^#end/p" ~/prompt > ~/turn; bash ~/turn'"#;
    let entry = model.entry("shell", "anthropic", "harness = 'shell'");
    let lines = format!("{PUSH}\n{lines}\nmodels = ['shell']\n{entry}\n[harnesses.shell]\n{harness}");
    (Rig::start(&lines).await, lines, model)
}

fn delegate(rig: &Rig, script: &str) -> i64 {
    let report = r#"report() { printf '```devbridge-result\n{"status": "%s", "summary": "%s", "blocker": "%s"}\n```\n' "$1" "$2" "$2"; }"#;
    let envelope = json!({
        "protocol": "devbridge/task-v1", "target": { "repository": TARGET }, "preferredTool": "unknown",
        "instructions": format!("#begin\n{report}\n{script}\n#end"), "context": { "constraints": ["Be brief."] },
    });
    rig.open(&fenced("task", &envelope))
}

fn file(rig: &Rig, status: &Status, path: &str) -> String {
    rig.target.git(&format!("show {}:{path}", status.git("branch")))
}

#[tokio::test]
async fn invariant_09_only_matching_feedback_grants_one_more_window_and_it_opens_no_gate() {
    let (rig, _, _model) = with_model("max_turns = 2").await;
    let script = format!(
        "grep -c -e '^Use the blue one' -e '^- Be brief' ~/prompt >> turns
        [ $(wc -l < turns) -lt 5 ] && report continue more && exit
        mkdir -p .github/workflows; touch {WORKFLOW}; report complete done"
    );
    let issue = delegate(&rig, &script);
    let spent = async |turns: u32| {
        let is_it = |status: &Status| status.stage == "WAITING_FEEDBACK" && status.context["receipt"]["turns"] == turns;
        rig.until(issue, "its turns to be used", is_it).await
    };
    let first = spent(2).await;
    let go_on = first.feedback("continue");
    rig.say(issue, ANN, &go_on.replace(&first.run, "pp-1-0000000000000000"));
    rig.say(issue, ANN, &go_on.replace(&first.revision, &sha256("")));
    [CAROL, STRANGER].into_iter().for_each(|author| rig.say(issue, author, &go_on));
    rig.settle().await;
    assert_eq!(rig.status(issue).body, first.body);

    rig.say(issue, BOB, &go_on);
    let second = spent(4).await;
    rig.say(issue, BOB, "Still there?");
    rig.settle().await;
    assert_eq!(rig.status(issue).body, second.body);
    rig.say(issue, BOB, &go_on);
    let gated = rig.gated(issue).await;
    rig.say(issue, ANN, &go_on);
    assert_eq!(rig.settle().await[0]["state"], "waiting-decision");
    rig.say(issue, ANN, &gated.decision("approve"));
    assert_eq!(file(&rig, &rig.stage(issue, "COMPLETED").await, "turns"), "1\n1\n2\n1\n2\n");
    rig.assert_no_sandbox_is_left().await;
}

#[tokio::test]
async fn a_claim_of_success_is_checked_cheapest_first_and_a_refusal_gets_a_repair_turn() {
    let checks = "checks.a-dear = { command = 'test -e mended', tier = 'full-regression' }
        checks.b-cheap = { command = 'grep -q good work || { echo not good; exit 4; }', tier = 'immediate' }
        checks.elsewhere = { command = 'false', repositories = ['acme/other'] }";
    let (rig, _, _model) = with_model(checks).await;
    let issue = delegate(
        &rig,
        "if grep -q '^not good' ~/prompt; then echo good > work; touch mended
        elif grep -q '^work:1: trailing' ~/prompt; then echo bad > work
        elif grep -q '^Your work.*devbridge may' ~/prompt; then rm -r .devbridge; echo 'bad ' > work
        else mkdir .devbridge; touch .devbridge/state; fi; report complete 'All tests pass.'",
    );
    let done = rig.stage(issue, "COMPLETED").await;
    assert_eq!((rig.published(&done).as_str(), done.tests("id")), ("A mended,A work,", json!(["b-cheap", "a-dear"])));
    assert_eq!(done.context["receipt"]["turns"], 4);
    let commands = rig.commands().await;
    let checks = commands.iter().filter(|job| job["agent"]["operationId"].as_str().unwrap().starts_with("verify"));
    assert_eq!(Value::from_iter(checks.map(|job| job["exitCode"].clone())), json!([4, 0, 0]));
    assert!(rig.github.take_requests().iter().any(|request| request.body.contains("— REPAIRING")));

    let (blocked, failed, broken) =
        (delegate(&rig, "report blocked 'Which one?'"), delegate(&rig, "report failed No."), delegate(&rig, "exit 9"));
    rig.stage(blocked, "WAITING_FEEDBACK").await.assert_says("blocked: Which one?");
    rig.stage(failed, "FAILED").await.assert_says("gave up: No.");
    rig.stage(broken, "WAITING_FEEDBACK").await.assert_says("harness_error");
}

#[tokio::test]
async fn invariant_10_one_changed_byte_voids_an_approval_across_a_restart() {
    let (mut rig, lines, _model) = with_model("").await;
    let script = format!(
        r"if grep -q '^The branch has moved. Resolve.*notes.txt' ~/prompt; then grep -q '^<<<<<<<' notes.txt && echo 2 > notes.txt
        elif grep -q '^The change was redirected.*other way' ~/prompt; then echo 1 > notes.txt
        else mkdir -p .github/workflows; touch {WORKFLOW}; echo 0 > notes.txt; fi"
    );
    let issue = delegate(&rig, &script);
    let next = async |rig: &Rig, last: &Status| {
        rig.until(issue, "a new checkpoint", |status| {
            status.checkpoint()["subjectDigest"] != last.checkpoint()["subjectDigest"]
        })
        .await;
        rig.gated(issue).await
    };
    let first = rig.gated(issue).await;
    rig.say(issue, ANN, &first.decision("redirect"));
    let second = next(&rig, &first).await;
    let tip = rig.target.push("echo theirs > notes.txt; touch moved");
    rig.say(issue, ANN, &second.decision("approve"));
    let third = next(&rig, &second).await;
    assert_has!(third.context["decisions"][1], { "state": "superseded" });

    rig.restart(&lines).await;
    rig.say(issue, ANN, &second.decision("approve"));
    rig.say(
        issue,
        ANN,
        &second.decision("approve").replace(
            second.checkpoint()["checkpointId"].as_str().unwrap(),
            third.checkpoint()["checkpointId"].as_str().unwrap(),
        ),
    );
    assert_eq!((&rig.settle().await[0]["state"], rig.target.branches().len()), (&json!("waiting-decision"), 0));
    rig.say(issue, ANN, &third.decision("approve"));
    let done = rig.stage(issue, "COMPLETED").await;
    assert_eq!((done.git("publicationBaseSha"), file(&rig, &done, "notes.txt").as_str()), (&*tip, "2\n"));
    assert_eq!(rig.published(&done), format!("A {WORKFLOW},M notes.txt,"));
}

#[tokio::test]
async fn cancel_stops_a_model_and_an_operation_in_mid_work() {
    let (mut rig, _, _model) = with_model("").await;
    let issues = [delegate(&rig, UNTIL_GO), rig.open_plan(running("a", UNTIL_GO))];
    rig.await_waiting(2).await;
    for issue in issues {
        rig.say(issue, BOB, &rig.status(issue).feedback("cancel"));
        rig.stage(issue, "CANCELLED").await;
    }
    assert_eq!(
        Value::from_iter(rig.commands().await.iter().map(|job| job["status"].clone())),
        json!(["cancelled", "cancelled"])
    );
    rig.assert_no_sandbox_is_left().await;
    assert!(rig.target.branches().is_empty());

    rig.restart("").await;
    rig.stage(delegate(&rig, "true"), "FAILED").await.assert_says("bridge.models");
}
