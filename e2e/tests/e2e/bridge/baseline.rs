//! A baseline that moves, and publication.

use super::*;
use crate::assert_has;

#[tokio::test]
async fn invariant_11_what_is_published_was_verified_on_the_new_tip() {
    let rig = Rig::start(PUSH).await;
    let (passes, fails) =
        (rig.open_plan(running(WORKFLOW, "git rev-parse HEAD")), rig.open_plan(running(WORKFLOW, "test ! -e moved")));
    let before = [rig.gated(passes).await, rig.gated(fails).await];
    let tip = rig.target.push("touch moved");
    [passes, fails]
        .into_iter()
        .zip(&before)
        .for_each(|(issue, status)| rig.say(issue, ANN, &status.decision("approve")));
    let done = rig.stage(passes, "COMPLETED").await;
    assert_has!(done.context["git"], { "baseSha": before[0].git("baseSha"), "publicationBaseSha": tip, "published": true });
    assert_eq!(rig.target.git(&format!("rev-parse {}^", done.git("branch"))).trim(), tip);
    assert_has!(done.context["tests"][0], { "reused": false, "stdoutSha256": sha256(format!("{}\n", done.git("headSha"))) });
    rig.stage(fails, "FAILED").await;
    assert_eq!(rig.target.branches(), [done.git("branch")]);
}

#[tokio::test]
async fn invariant_11_a_conflict_or_a_rewrite_waits_with_the_candidate_intact() {
    let mut rig = Rig::start(PUSH).await;
    let mut plan = writing(WORKFLOW);
    let replace =
        json!({ "path": "notes.txt", "action": "replace", "content": "planned\n", "expectedSha256": sha256("old\n") });
    plan["files"].as_array_mut().unwrap().push(replace);
    let issue = rig.open_plan(plan);
    let gated = rig.gated(issue).await;
    let candidate = rig.attempt(&["export", &gated.run, "--candidate"]).await;
    assert!(candidate.1.contains("\n-old\n+planned\n"), "{candidate:?}");
    rig.target.push("echo theirs > notes.txt");
    // Too early to be an answer.
    rig.say(issue, ANN, &gated.feedback("continue"));
    rig.say(issue, ANN, &gated.decision("approve"));
    let conflict = rig.stage(issue, "WAITING_FEEDBACK").await;
    conflict.assert_says("the plan conflicts");
    rig.say(issue, ANN, &gated.decision("approve"));
    rig.settle().await;
    assert_eq!(rig.status(issue).body, conflict.body);

    let tip = rig.target.push("git checkout -q --orphan other; echo old > notes.txt; touch rewritten");
    rig.say(issue, ANN, &conflict.feedback("continue"));
    let rewrite = rig
        .until(issue, "the rewrite", |status| {
            status.body.contains("was rewritten") && status.stage == "WAITING_FEEDBACK"
        })
        .await;
    assert_has!(rewrite.context["git"], { "publicationBaseSha": gated.git("baseSha") });
    assert!(rig.target.branches().is_empty());
    // The repos service's disk is only a cache.
    rig.repos.kill();
    fs::remove_dir_all(rig.fleet.folder.join("data/mirrors")).unwrap();
    rig.repos = rig.fleet.repos(&[]).await;
    assert_eq!(rig.attempt(&["export", &gated.run, "--candidate"]).await, candidate);

    rig.say(issue, ANN, &rewrite.feedback("continue"));
    let done = rig.stage(issue, "COMPLETED").await;
    assert_eq!((done.git("publicationBaseSha"), rig.published(&done)), (&*tip, format!("A {WORKFLOW},M notes.txt,")));
}

#[tokio::test]
async fn invariant_12_nothing_is_pushed_by_default_for_an_empty_diff_or_over_another_commit() {
    let mut rig = Rig::start("").await;
    let unpushed = rig.stage(rig.open_plan(writing("a")), "COMPLETED").await;
    assert_has!(unpushed.context["git"], { "published": false, "reason": "push-disabled" });
    fs::write(rig.fleet.folder.join("patch"), rig.attempt(&["export", &unpushed.run]).await.1).unwrap();
    assert_eq!(
        rig.target
            .sh(&format!("git am -q {}; cat a; git reset -q --hard HEAD^", rig.fleet.folder.join("patch").display())),
        "new\n"
    );

    rig.restart(PUSH).await;
    let unchanged = json!({ "files": [{ "path": "notes.txt", "content": "old\n" }] });
    assert_eq!(rig.stage(rig.open_plan(unchanged.clone()), "COMPLETED").await.git("reason"), "no-project-diff");
    assert!(rig.target.branches().is_empty());

    // An ancestor of the candidate, so that a plain push would go through.
    let issue = rig.open_plan(writing(WORKFLOW));
    let gated = rig.gated(issue).await;
    let branch = format!("devbridge/issue-{issue}-{}", &gated.revision[..12]);
    rig.target.git(&format!("branch {branch} main"));
    rig.say(issue, ANN, &gated.decision("approve"));
    rig.stage(issue, "FAILED").await.assert_says("left alone");
    assert_eq!(rig.target.git(&format!("rev-parse {branch}")).trim(), gated.git("baseSha"));

    let publication = "publication = { push = true, even_if_unchanged = true, draft_pull_request = true, branch_prefix = 'bot/work' }";
    rig.restart(&format!("{publication}\nchannels.testing = 'next'\ndefault_channel = 'testing'")).await;
    let next = rig.target.sh("git commit -q --allow-empty -m next; git push -q origin HEAD:next; git rev-parse HEAD");
    let forced = rig.stage(rig.open_plan(unchanged), "COMPLETED").await;
    assert_eq!((rig.published(&forced).as_str(), forced.git("baseSha")), ("", next.trim()));
    assert!(forced.git("branch").starts_with("bot/work/issue-4-"));
    assert_has!(rig.github.world().pulls[0], { "head": forced.git("branch"), "base": "next", "draft": true, "number": forced.context["git"]["pullRequest"] });
}

#[tokio::test]
async fn a_push_that_landed_just_before_a_long_outage_is_found_again() {
    let rig = Rig::start_on(&[], PUSH, |_| {}).await;
    rig.github.world().trap = Some(Box::new(|write| write.path.ends_with("git-receive-pack")));
    rig.github.world().git_goes_down_with_a_lost_reply = true;
    let issue = rig.open_plan(writing("a"));
    let waiting = rig.stage(issue, "WAITING_FEEDBACK").await;
    rig.target.push("touch moved");
    rig.github.world().is_git_down = false;
    rig.say(issue, ANN, &waiting.feedback("continue"));
    assert_eq!(rig.published(&rig.stage(issue, "COMPLETED").await), "A a,");
}
