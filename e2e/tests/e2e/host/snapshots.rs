//! Snapshots through crashes, damage and limits, and workspaces that move between sites.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use toolyard_e2e::{Client, Fleet, Server, eventually, signal, until};

use crate::assert_has;
use crate::identity::rig::assert_contains;
use crate::suite::snapshots::{fingerprint, sh_in, snapshot, with_odd_tree};

const QUICK: [(&str, &str); 3] =
    [("MCP_JOB_HEARTBEAT_MS", "250"), ("MCP_JOB_ORPHAN_STALE_MS", "6000"), ("TOOLYARD_MAINTENANCE_SECONDS", "1")];

fn packs(data: &Path) -> Vec<PathBuf> {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries(data.join("snapshots")).flat_map(entries).collect()
}

/// Starts it without waiting for the answer.
fn begin(client: &Client, arguments: Value) {
    let client = client.clone();
    tokio::spawn(async move { client.try_call("devbox_workspace", arguments).await.map(drop) });
}

async fn newest_job(client: &Client) -> Value {
    let listed = client.ok("devbox_job_list", json!({ "order": "newest", "limit": 1 })).await;
    listed.data()["jobs"][0].clone()
}

#[tokio::test]
async fn a_kill_in_mid_snapshot_or_in_mid_restore_loses_nothing() {
    let mut fleet = Fleet::start(&QUICK).await;
    let (client, data) = (&fleet.client.clone(), &fleet.folder.join("data"));
    with_odd_tree(client, json!({ "name": "w" })).await;
    let folder = PathBuf::from(sh_in(client, "w", "head -c 120000000 /dev/urandom > large; printf %s \"$PWD\"").await);
    let before = fingerprint(client, "w").await;
    begin(client, json!({ "action": "snapshot", "name": "w" }));
    until("a first pack", async || !packs(data).is_empty()).await;
    fleet.jobs.kill();
    assert_eq!(fleet.postgres.sql("SELECT count(*) FROM toolyard.snapshots WHERE recipe IS NULL").await, "1");
    fleet.jobs.restart(&[]);
    client.await_workers(1).await;
    assert_has!(client.finished(newest_job(client).await["id"].as_str().unwrap()).await, { "status": "succeeded" });

    sh_in(client, "w", "rm -r large src; echo new > new").await;
    let damaged = fingerprint(client, "w").await;
    let interrupt_a_restore = async || {
        begin(client, json!({ "action": "restore", "name": "w" }));
        until("the new tree", async || folder.join(".toolyard-restore/new/large").exists()).await;
    };
    // With the job service stopped the restore cannot go on, and shows what a failed one leaves.
    interrupt_a_restore().await;
    fleet.jobs.signal(Signal::SIGSTOP);
    fleet.folder.runners().into_iter().for_each(|runner| signal(runner, Signal::SIGKILL));
    let read = async || client.call("devbox_read_file", json!({ "workspace": "w", "path": "new" })).await;
    until("the old tree", async || read().await.stdout() == "new\n" && !folder.join(".toolyard-restore").exists())
        .await;
    fleet.kill_jobs().await;
    let write = json!({ "workspace": "w", "path": "lost", "content": "x" });
    client.call("devbox_write_file", write.clone()).await.failed("WORKSPACE_BUSY", &["restored"]);
    fleet.jobs.restart(&[]);
    client.await_workers(1).await;
    assert_has!(client.finished(newest_job(client).await["id"].as_str().unwrap()).await, { "status": "succeeded" });
    assert_ne!(damaged, before);
    assert_eq!(fingerprint(client, "w").await, before);
    client.ok("devbox_write_file", write).await;
}

#[tokio::test]
async fn a_damaged_snapshot_leaves_the_workspace_as_it_was() {
    let server = Server::start(&QUICK).await;
    let client = &server.client;
    with_odd_tree(client, json!({ "name": "w" })).await;
    let id = snapshot(client, "w").await["snapshot"].take();
    sh_in(client, "w", "echo since > tool").await;
    let before = fingerprint(client, "w").await;
    let pack = packs(&server.folder.join("data")).remove(0);
    let sound = std::fs::read(&pack).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    for content in [None, Some(&sound[..sound.len() / 2]), Some(&flipped[..])] {
        content.map_or_else(|| std::fs::remove_file(&pack), |content| std::fs::write(&pack, content)).unwrap();
        for (action, name) in [("restore", "w"), ("fork", "x")] {
            let attempt =
                client.call("devbox_workspace", json!({ "action": action, "name": name, "snapshot": id })).await;
            attempt.failed("SNAPSHOT_STORE_FAILED", &["nothing was changed"]);
        }
        eventually("the same tree", async || {
            Some(fingerprint(client, "w").await).filter(|now| *now != before).map_or(Ok(()), Err)
        })
        .await;
    }
    let folders = || std::fs::read_dir(server.folder.join("data/workspaces")).unwrap().count();
    until("the forks' remains to go", async || folders() == 1).await;
    // What the store has spoilt is stored again.
    snapshot(client, "w").await;
    client.workspace_job(json!({ "action": "restore", "name": "w" })).await;
    assert_eq!(fingerprint(client, "w").await, before);
}

#[tokio::test]
async fn snapshots_are_limited_expire_and_are_their_owners() {
    let limits = [("TOOLYARD_SNAPSHOT_QUOTA", "6000000"), ("TOOLYARD_MAX_SNAPSHOTS", "2")];
    let mut fleet = Fleet::start(&[&QUICK[..], &limits, &[("TOOLYARD_ADMINS", "ann@example.com")]].concat()).await;
    let (client, data) = (&fleet.client.clone(), &fleet.folder.join("data"));
    let take = async || client.call("devbox_workspace", json!({ "action": "snapshot", "name": "default" })).await;
    client.sh("head -c 9000000 /dev/urandom > f").await;
    take().await.failed("SNAPSHOT_CAPACITY", &["TOOLYARD_SNAPSHOT_QUOTA"]);
    client.sh("head -c 5000000 /dev/urandom > f").await;
    let id = take().await.succeeded().data()["snapshot"].clone();
    take().await.succeeded();
    take().await.failed("SNAPSHOT_CAPACITY", &["TOOLYARD_MAX_SNAPSHOTS"]);

    let ann = fleet.client_of(&["ann@example.com"]).await;
    for (action, name) in [("restore", "default"), ("fork", "x"), ("delete_snapshot", "default")] {
        ann.call("devbox_workspace", json!({ "action": action, "name": name, "snapshot": id }))
            .await
            .failed("SNAPSHOT_NOT_FOUND", &[]);
    }
    ann.call("devbox_workspace", json!({ "action": "fork", "name": "x", "from": "operator/default" }))
        .await
        .failed("WORKSPACE_NOT_FOUND", &[]);
    assert_has!(ann.ok("devbox_workspace_list", json!({})).await.data(), { "snapshots": [] });

    fleet.jobs.stop().await;
    fleet.jobs.restart(&[("TOOLYARD_SNAPSHOT_RETENTION", "1s")]);
    until("an empty store", async || packs(data).is_empty()).await;
    fleet.jobs.stop().await;
    fleet.jobs.restart(&[("TOOLYARD_SNAPSHOT_STORE", "off")]);
    client.await_workers(1).await;
    take().await.failed("SNAPSHOT_STORE_FAILED", &["TOOLYARD_SNAPSHOT_STORE"]);
    client.workspace_job(json!({ "action": "fork", "name": "x" })).await;
}

#[tokio::test]
async fn a_folder_with_the_servers_own_data_is_never_replaced() {
    for (inner, setting) in [("", "TOOLYARD_DATA_DIR"), ("project", "TOOLYARD_SNAPSHOT_STORE")] {
        let folder = toolyard_e2e::Folder::default();
        let [workspace, store] = [inner, "project/store"].map(|name| folder.join(name).to_str().unwrap().to_owned());
        let server = Server::start_in(
            folder,
            &[("HOST_WORKSPACE_PATH", &workspace), ("TOOLYARD_SNAPSHOT_STORE", &store)],
            |_| {},
        )
        .await;
        server.client.ok("devbox_workspace", json!({ "action": "create", "name": "empty" })).await;
        let id = snapshot(&server.client, "empty").await["snapshot"].take();
        for attempt in [
            json!({ "action": "snapshot", "name": "default" }),
            json!({ "action": "restore", "name": "default", "snapshot": id }),
        ] {
            server.client.call("devbox_workspace", attempt).await.failed("NOT_PERMITTED", &[setting]);
        }
    }
}

#[tokio::test]
async fn work_that_is_being_saved_is_not_replaced_and_a_cancel_tells_the_truth() {
    let server = Server::start(&[("TOOLYARD_DETACH_SECONDS", "1"), QUICK[0]]).await;
    let client = &server.client;
    client.ok("devbox_workspace", json!({ "action": "create", "name": "w" })).await;
    let run = async |command: &str| {
        let job = client.ok("devbox_exec_start", json!({ "workspace": "w", "command": command })).await.job_id();
        assert_has!(client.finished(&job).await, { "status": "succeeded" });
    };
    run("seq 7500 | xargs touch").await;
    let older = snapshot(client, "w").await["snapshot"].take();
    run("rm ./*; echo work > work").await;
    let restore = json!({ "action": "restore", "name": "w", "snapshot": older, "force": true });

    // A runner that is paused holds the snapshot up.
    let signal_runners = |which| server.folder.runners().into_iter().for_each(|runner| signal(runner, which));
    signal_runners(Signal::SIGSTOP);
    let saving = client.ok("devbox_workspace", json!({ "action": "snapshot", "name": "w" })).await.job_id();
    client
        .call("devbox_workspace", json!({ "action": "delete", "name": "w" }))
        .await
        .failed("WORKSPACE_BUSY", &[&saving]);
    let refused = client.call("devbox_workspace", restore.clone()).await.job_id();
    assert_has!(client.finished(&refused).await, { "errorCode": "WORKSPACE_BUSY" });
    signal_runners(Signal::SIGCONT);
    assert_has!(client.finished(&saving).await["snapshot"], { "entries": 1 });

    begin(client, restore);
    let folder = std::fs::read_dir(server.folder.join("data/workspaces")).unwrap().next().unwrap().unwrap().path();
    until("the restore", async || folder.join(".toolyard-restore/new").exists() || !folder.join("work").exists()).await;
    let job = newest_job(client).await["id"].as_str().unwrap().to_owned();
    client.ok("devbox_job_cancel", json!({ "job_id": job })).await;
    let was_cancelled = client.finished(&job).await["status"] == "cancelled";
    client.ok("devbox_write_file", json!({ "workspace": "w", "path": "after", "content": "" })).await;
    until("the runner to be done", async || !folder.join(".toolyard-restore").exists()).await;
    assert_eq!((folder.join("after").exists(), folder.join("work").exists()), (true, was_cancelled));
}

#[tokio::test]
async fn a_drain_moves_workspaces_whole_and_a_snapshot_is_restored_on_another_site() {
    let fleet = Fleet::start(&[&QUICK[..], &[("TOOLYARD_ADMINS", "ann@example.com,bob@example.com")]].concat()).await;
    let (ann, bob) = (&fleet.client_of(&["ann@example.com"]).await, &fleet.client_of(&["bob@example.com"]).await);
    let before = with_odd_tree(ann, json!({ "name": "w", "description": "mine" })).await;
    let id = snapshot(ann, "w").await["snapshot"].take();
    ann.ok("devbox_workspace", json!({ "action": "share", "name": "w", "with": "bob@example.com", "access": "write" }))
        .await;
    let job = ann.ok("devbox_exec_start", json!({ "workspace": "w", "command": "true" })).await.job_id();
    ann.finished(&job).await;
    let service = ann
        .ok("devbox_exec_start", json!({ "command": "echo up; sleep 600", "resource_class": "service" }))
        .await
        .job_id();
    ann.await_output(&service, "up").await;
    assert_contains(&fleet.refused(&["site", "drain", "one", "--move"]).await, "still at the site one: 2");

    let _two = fleet.folder.executor("two", &fleet.settings());
    ann.await_workers(2).await;
    let partly = fleet.folder.run(&["site", "drain", "one", "--move"], &fleet.settings()).await;
    let printed = String::from_utf8(partly.stdout).unwrap();
    assert!(!partly.status.success() && printed.contains("Moved ") && printed.contains("Unfinished jobs"), "{printed}");
    assert_has!(ann.job(&service).await, { "status": "running" });

    // Each write that is acknowledged during a move is there after it.
    let (mut acknowledged, mut moved) =
        (String::new(), std::pin::pin!(fleet.operate(&["site", "drain", "one", "--move", "--force"])));
    for number in 0.. {
        let line = format!("{number}\n");
        let append = ann.call("devbox_write_file", json!({ "path": "log", "content": line, "append": true })).await;
        if append.is_ok() {
            acknowledged.push_str(&line)
        } else {
            assert_eq!(append.code(), "WORKSPACE_BUSY")
        }
        if futures::poll!(&mut moved).is_ready() {
            break;
        }
    }
    assert_eq!(ann.sh("cat log").await, acknowledged);
    assert_has!(ann.finished(&service).await, { "status": "cancelled" });
    assert_eq!(fingerprint(bob, "ann@example.com/w").await, before);
    let listed = ann.ok("devbox_workspace_list", json!({})).await;
    let w = listed.data()["workspaces"].as_array().unwrap().iter().find(|workspace| workspace["name"] == "w").unwrap();
    assert_has!(w, { "site": "two", "description": "mine" });
    assert_has!(w["recent_jobs"][0], { "id": job });
    until("the old site to be empty", async || {
        std::fs::read_dir(fleet.folder.join("site-one/workspaces")).unwrap().count() == 0
    })
    .await;

    sh_in(ann, "w", "rm -r src").await;
    assert_has!(ann.workspace_job(json!({ "action": "restore", "name": "w" })).await, { "snapshot": id, "site": "two" });
    assert_eq!(fingerprint(ann, "w").await, before);
}
