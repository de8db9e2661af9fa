//! A disk that is really full: a small tmpfs, in a mount namespace that only the executor is in.

use std::process::Command;

use serde_json::json;
use toolyard_e2e::{Fleet, Process, binary, eventually};

use crate::assert_has;

#[tokio::test]
async fn a_full_disk_gives_clear_errors_tears_nothing_and_can_be_cleaned() {
    let mut fleet = Fleet::start(&[
        ("MCP_JOB_HEARTBEAT_MS", "200"),
        ("TOOLYARD_DISK_FLOOR", "4mb"),
        ("TOOLYARD_LOG_RESERVE", "1mb"),
    ])
    .await;
    fleet.executor.stop().await;
    let mut command = Command::new("unshare");
    let script =
        r#"mkdir "$TOOLYARD_DATA_DIR" && mount -t tmpfs -o size=16m tmpfs "$TOOLYARD_DATA_DIR" && exec "$0" executor"#;
    command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(binary()).current_dir(fleet.folder.path());
    command.env_clear().envs(fleet.folder.environment()).envs(fleet.settings());
    let _executor = Process::start(command, &fleet.folder.join("small-disk.log"));
    let client = &fleet.client;
    client.await_workers(1).await;
    let original = "precious\n".repeat(1000);
    client.write("file", &original).await;

    client.exec("mkdir junk; cat /dev/zero > junk/filler").await.failed("EXIT_NONZERO", &["No space left"]);
    let large = "x".repeat(200_000);
    for (tool, arguments) in [
        ("devbox_write_file", json!({ "path": "file", "content": large })),
        ("devbox_write_file", json!({ "path": "file", "content": large, "append": true })),
        ("devbox_write_large_file", json!({ "path": "new", "content": large, "append": true })),
        (
            "devbox_edit_file",
            json!({ "path": "file", "edits": [{ "old_text": "precious", "new_text": "lost", "replace_all": true }] }),
        ),
    ] {
        client.call(tool, arguments).await.failed("ENOSPC", &["Delete something"]);
    }
    assert_eq!(client.bytes("file").await, original.as_bytes());
    assert_eq!(client.sh("ls -A").await, "file\njunk\n");

    let status = eventually("disk pressure", async || {
        let status = client.ok("devbox_status", json!({})).await;
        if status.data()["workers"][0]["diskPressure"] == "critical" { Ok(status) } else { Err(status) }
    })
    .await;
    assert_has!(status.data(), { "operationalWarnings": ["disk-pressure"] });
    for tool in ["devbox_exec", "devbox_exec_start"] {
        let refusal =
            client.call(tool, json!({ "command": "make all" })).await.failed("DISK_PRESSURE", &["Free some space"]);
        assert_has!(refusal.data(), { "diskPressure": "critical", "resourceClass": "heavy" });
    }

    // A new runner starts, and the reserve gives a job room for its record and its log.
    client.ok("devbox_restart", json!({})).await;
    let job = client.start_job("seq 50000").await;
    assert_has!(client.finished(&job).await["logs"]["stdout"], { "totalBytes": 288_894, "truncated": false });

    client.sh("rm -rf junk").await;
    client.write("file", &large).await;
    eventually("the pressure to end", async || {
        let answer = client.exec("tar --create --file /dev/null file").await;
        if answer.is_ok() { Ok(()) } else { Err(answer) }
    })
    .await;
}
