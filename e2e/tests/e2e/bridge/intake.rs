//! Which issues and comments count.

use toolyard_e2e::github::{Post, now};

use super::*;
use crate::assert_has;
use crate::identity::rig::assert_contains;

type Adjust = fn(&mut Post);

fn retouch(post: &mut Post, editor: i64) {
    post.edit(editor, &post.body.clone());
}

fn odd(post: &mut Post, place: &'static str, value: Value) {
    retouch(post, ANN);
    post.oddities.push((place, value));
}

const TAINTS: [Adjust; 11] = [
    |post| post.author = STRANGER,
    |post| retouch(post, STRANGER),
    |post| [STRANGER, ANN].into_iter().for_each(|editor| retouch(post, editor)),
    // The stranger's edit has dropped out of the history.
    |post| [STRANGER].into_iter().chain([ANN; 100]).for_each(|editor| retouch(post, editor)),
    |post| odd(post, "/userContentEdits", Value::Null),
    |post| odd(post, "/userContentEdits/pageInfo/hasNextPage", true.into()),
    |post| odd(post, "/userContentEdits/totalCount", 3.into()),
    |post| odd(post, "/userContentEdits/nodes/1/editor", Value::Null),
    |post| odd(post, "/includesCreatedEdit", false.into()),
    |post| odd(post, "/editor/databaseId", BOB.into()),
    // The history stops short of the last edit, so it may lack a stranger's too.
    |post| odd(post, "/lastEditedAt", "2999-01-01T00:00:00Z".into()),
];

#[tokio::test]
async fn invariant_01_whatever_an_untrusted_or_unknown_hand_touched_has_no_effect() {
    let rig = Rig::start("").await;
    let body = fenced("task", &task(writing(WORKFLOW)));
    let tainted = TAINTS.map(|taint| rig.github.open_issue(QUEUE, ANN, &body, taint));
    let unselected: [Adjust; 3] =
        [|post| post.labels.clear(), |post| post.is_closed = true, |post| post.is_a_pull_request = true];
    let unselected = unselected.map(|adjust| rig.github.open_issue(QUEUE, ANN, &body, adjust));
    let sound = rig.github.open_issue(QUEUE, ANN, &body, |post| retouch(post, BOB));
    let status = rig.gated(sound).await;
    assert_eq!(status.context["provenance"][0]["actorIds"], json!([ANN, BOB]));

    for taint in TAINTS {
        for body in [status.decision("approve"), status.feedback("cancel")] {
            rig.github.comment(QUEUE, sound, ANN, &body, taint);
        }
    }
    let runs = rig.settle().await;
    assert_eq!((runs.len(), &runs[0]["state"]), (1, &json!("waiting-decision")));
    assert!(tainted.iter().chain(&unselected).all(|issue| rig.comments(*issue).is_empty()));
    let rejected = rig.command(&["poll-once"]).await["rejected"].take();
    assert_eq!(Vec::from_iter(rejected.as_array().unwrap().iter().map(|row| &row["reason"])), ["untrusted-actor"; 11]);
    rig.github.comment(QUEUE, sound, ANN, &status.decision("approve"), |post| retouch(post, CAROL));
    rig.stage(sound, "COMPLETED").await;
}

#[tokio::test]
async fn a_body_that_graphql_does_not_confirm_is_asked_about_again() {
    let rig = Rig::start("").await;
    let body = fenced("task", &task(writing("a")));
    let stale = rig.github.open_issue(QUEUE, ANN, &body, |post| post.oddities.push(("/body", "other".into())));
    rig.stage(rig.open(&body), "COMPLETED").await;
    assert_eq!(rig.settle().await.len(), 1);
    rig.github.world().issue(QUEUE, stale).oddities.clear();
    rig.stage(stale, "COMPLETED").await;
}

#[tokio::test]
async fn invariant_02_a_malformed_task_starts_nothing_and_only_a_trusted_author_is_told_why() {
    let mut rig = Rig::start("").await;
    let sound = fenced("task", &task(writing("a")));
    let with = |key: &str, value: Value| {
        let mut envelope = task(writing("a"));
        envelope[key] = value;
        fenced("task", &envelope)
    };
    let padded = |bytes: usize| format!("{sound}\n{}", "x".repeat(bytes - sound.len() - 1));
    let faults = [
        (String::new(), "no devbridge-task fence"),
        (format!("{sound}\n\n{sound}"), "2 devbridge-task fences"),
        (sound.lines().map(|line| format!("> {line}\n")).collect(), "no devbridge-task fence"),
        (sound.replace("\"Do it.\"", "“Do it.”"), "not JSON"),
        (with("command", "ls".into()), "\"command\""),
        (with("instructions", ("é".repeat(24_000) + "x").into()), "48001 bytes"),
        (with("target", json!({ "repository": "other/ledger" })), "allowed_owners"),
        (with("preferredTool", "any".into()), "not both"),
        (
            fenced("task", &task(json!({ "operations": [{ "id": "a", "operation": "b", "params": { "env": {} } }] }))),
            "\"env\"",
        ),
        (
            fenced("task", &task(json!({ "files": [{ "path": "a", "contents": "" }] }))),
            "files[0]: unknown field \"contents\"",
        ),
        (padded(96_001), "96001 bytes"),
    ];
    let issues = faults
        .each_ref()
        .map(|(body, _)| [ANN, STRANGER].map(|author| rig.github.open_issue(QUEUE, author, body, |_| {})));
    rig.settle().await;
    issues.iter().for_each(|[own, _]| rig.say(*own, ANN, "Why?"));
    rig.restart("").await;
    assert_eq!(rig.settle().await, [Value::Null; 0]);
    for ([own, strangers], (_, fault)) in issues.into_iter().zip(faults) {
        let [told] = &rig.comments(own)[..] else { panic!("{fault}: {:?}", rig.comments(own)) };
        assert_contains(told, fault);
        assert!(rig.comments(strangers).is_empty() && Status::of(told).is_none());
    }

    let typed_in_a_browser = format!("Hello!\n\n> a quote\n\n{sound}  \n\nThanks.").replace('\n', "\r\n");
    rig.github.world().issue(QUEUE, issues[0][0]).edit(ANN, &typed_in_a_browser);
    for issue in [issues[0][0], rig.open(&padded(96_000))] {
        rig.stage(issue, "COMPLETED").await;
    }
}

#[tokio::test]
async fn invariant_03_a_revision_runs_once_and_an_edit_is_a_new_one_that_waits_its_turn() {
    let rig = Rig::start(PUSH).await;
    let bodies =
        [running("first", UNTIL_GO), writing("never"), writing("second")].map(|plan| fenced("task", &task(plan)));
    let (issue, edit) = (rig.open(&bodies[0]), |body: &str| rig.github.world().issue(QUEUE, 1).edit(ANN, body));
    let job = rig.await_waiting(1).await.remove(0);
    for body in &bodies[1..] {
        edit(body);
        assert_eq!(rig.attempt(&["run-once", "--wait", "0"]).await.0, 3);
    }
    assert_has!(rig.command(&["poll-once"]).await["tasks"][0], { "state": "deferred-active-revision" });
    assert_eq!((rig.command(&["status"]).await["queued"].take(), rig.comments(issue).len()), (json!(1), 1));
    rig.let_go(&job).await;
    rig.settle().await;

    edit(&format!("{}\nOnce more.", bodies[2]));
    assert_eq!(rig.settle().await.len(), 3);
    let statuses: Vec<_> = rig.comments(issue).iter().filter_map(|body| Status::of(body)).collect();
    assert_eq!(
        Vec::from_iter(statuses.iter().map(|status| rig.published(status))),
        ["A first,", "A second,", "A second,"]
    );
    assert!(statuses.iter().all(|status| status.run == format!("pp-1-{}", &status.revision[..16])));
    for body in [&bodies[0], &bodies[2]] {
        edit(body);
        assert_eq!(rig.settle().await.len(), 3);
    }
    assert_eq!((rig.comments(issue).len(), rig.target.branches().len()), (3, 3));
}

#[tokio::test]
async fn three_hundred_issues_are_found_and_an_idle_poll_is_one_conditional_request_for_each_queue() {
    let body = fenced("task", &task(writing("a")));
    let aged =
        |post: &mut Post| (post.created, post.updated) = (now() - 90_000 + post.number, now() - 90_000 + post.number);
    let fill = |github: &Github, count| (0..count).for_each(|_| _ = github.open_issue(QUEUE, ANN, &body, aged));
    let lines = format!("execute = false\npoll_interval = '1h'\nqueues = ['{QUEUE}', '{TARGET}']");
    let rig = Rig::start_on(&[], &lines, |github| fill(github, 300)).await;
    let queued = async || rig.command(&["run-once"]).await["queued"].take();
    assert_eq!(queued().await, 300);
    assert_eq!(rig.command(&["poll-once"]).await["tasks"].as_array().unwrap().len(), 300);

    let assert_idle = async || {
        rig.github.take_requests();
        let used = rig.github.world().used.clone();
        rig.settle().await;
        let requests: Vec<_> =
            rig.github.take_requests().iter().map(|request| (request.is_conditional, request.status)).collect();
        assert_eq!((requests, &rig.github.world().used), (vec![(true, 304); 2], &used));
    };
    assert_idle().await;
    // More than a page at once, and changes to the oldest.
    (0..130).for_each(|_| _ = rig.open(&body));
    let changes: [Adjust; 3] =
        [|post| post.labels.clear(), |post| post.is_closed = true, |post| retouch(post, STRANGER)];
    for (number, change) in (1..).zip(changes) {
        let mut world = rig.github.world();
        change(world.issue(QUEUE, number));
        world.issue(QUEUE, number).updated = now() - 1;
    }
    assert_eq!(queued().await, 427);
    assert_idle().await;
}

#[tokio::test]
async fn our_query_and_the_stand_ins_answer_both_fit_githubs_schema() {
    let rig = Rig::start_on(&[], "execute = false", |github| {
        _ = github.open_issue(QUEUE, ANN, "", |post| retouch(post, BOB))
    })
    .await;
    rig.settle().await;
    let asked = rig.github.take_requests().into_iter().find(|request| request.path.ends_with("graphql")).unwrap();
    let run = async |request: &str| {
        let mut program = rig.fleet.folder.program("github-schema.ts", &[request, &asked.answer.to_string()]);
        assert!(program.exit().await.success(), "{}", program.log());
        serde_json::from_str::<Value>(&program.log()).unwrap()
    };
    assert_eq!(asked.answer["data"]["nodes"][0]["userContentEdits"]["totalCount"], 2);
    assert_eq!(run(&asked.body).await, asked.answer);
    assert!(run(&asked.body.replace("includesCreatedEdit", "includesAllEdits")).await["errors"].is_array());
}
