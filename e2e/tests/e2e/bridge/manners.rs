//! What GitHub asks of a client, and the two kinds of credential.

use std::time::Duration;

use toolyard_e2e::github::now;

use super::*;
use crate::identity::rig::assert_contains;

#[tokio::test]
async fn routine_requests_stop_at_the_reserve_and_a_final_report_goes_into_it() {
    let rig = Rig::start("poll_interval = '1h'").await;
    let issue = rig.open_plan(running("a", UNTIL_GO));
    rig.attempt(&["run-once", "--wait", "0"]).await;
    let job = rig.await_waiting(1).await.remove(0);
    rig.github.world().used.insert("core", 4990);
    rig.attempt(&["run-once", "--wait", "0"]).await;
    rig.github.take_requests();
    assert_contains(&rig.attempt(&["run-once"]).await.1, "rate limit");
    assert_contains(rig.command(&["status"]).await["queues"][0]["error"].as_str().unwrap(), "rate limit");
    rig.let_go(&job).await;
    rig.stage(issue, "COMPLETED").await;
    let sent = rig.github.take_requests().into_iter().filter(|request| request.path.starts_with("/api/"));
    assert_eq!(Vec::from_iter(sent.map(|request| request.method)), ["PATCH"]);
}

#[tokio::test]
async fn it_waits_as_long_as_it_is_told_to_and_spaces_its_writes() {
    let rig = Rig::start_on(&[], "rate_limit.write_interval_ms = 400", |_| {}).await;
    let _replica = rig.fleet.bridge(&[("TOOLYARD_BRIDGE_TOKEN", TOKEN)]).await;
    // How long after the first request with that status the next one came.
    let pause_after = async |status: u16| {
        let pause = || {
            let world = rig.github.world();
            world.requests.windows(2).find(|pair| pair[0].status == status).map(|pair| pair[1].at - pair[0].at)
        };
        let pause = eventually("two requests", async || pause().ok_or(())).await;
        rig.github.take_requests();
        pause
    };
    rig.github.world().retry_after = Some(3);
    assert!(pause_after(403).await >= Duration::from_secs(3));
    {
        let mut world = rig.github.world();
        (world.used, world.resets_at) = ([("core", 5000)].into(), now() + 6);
    }
    assert!(pause_after(403).await >= Duration::from_secs(2));
    rig.github.world().poll_interval = Some(3);
    rig.github.take_requests();
    assert!(pause_after(304).await >= Duration::from_secs(3));
    rig.github.world().poll_interval = None;

    let issues = [(); 3].map(|()| rig.open_plan(writing("a")));
    for issue in issues {
        rig.stage(issue, "COMPLETED").await;
    }
    let writes: Vec<_> =
        rig.github.take_requests().into_iter().filter(|request| request.is_a_write()).map(|write| write.at).collect();
    // Each replica's are apart exactly, and the two replicas' to within the time that a request takes to arrive.
    assert!(writes.len() == 6 && writes[5] - writes[0] >= Duration::from_millis(4 * 400), "{writes:?}");
}

#[tokio::test]
async fn a_status_comment_that_someone_deleted_is_posted_again() {
    let rig = Rig::start_on(&[], "", |_| {}).await;
    let issue = rig.open_plan(writing(WORKFLOW));
    let gated = rig.gated(issue).await;
    rig.github.world().posts.retain(|post| !post.is_a_comment);
    // An issue that has lost its label is still listened to.
    rig.github.world().issue(QUEUE, issue).labels.clear();
    rig.say(issue, ANN, &gated.decision("approve"));
    rig.stage(issue, "COMPLETED").await;
    assert_eq!(rig.comments(issue).len(), 1);
}

#[tokio::test]
async fn a_github_app_gets_a_token_for_each_repository() {
    let mut rig = Rig::start_on(&[], "", |_| {}).await;
    rig.bridge.kill();
    let key = rig.fleet.folder.join("app.pem").display().to_string();
    rig.github.world().app_key =
        Some(rig.queue.sh(&format!("openssl genrsa -traditional -out {key} 2048; openssl rsa -in {key} -pubout")));
    fs::write(rig.fleet.folder.join("toolyard.toml"), config(&rig.github, &format!("{PUSH}\napp_id = 7"))).unwrap();
    rig.bridge = rig.fleet.bridge(&[("TOOLYARD_BRIDGE_APP_KEY_FILE", &key)]).await;
    assert_eq!(rig.published(&rig.stage(rig.open_plan(writing("a")), "COMPLETED").await), "A a,");
    assert_eq!(Vec::from_iter(rig.github.world().app_tokens.iter().map(|(_, name)| name.as_str())), [QUEUE, TARGET]);
}
