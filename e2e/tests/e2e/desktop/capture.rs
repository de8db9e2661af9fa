use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;
use sha2::{Digest, Sha256};
use toolyard_e2e::{Folder, Postgres, Process, Server, eventually, until};

use super::{Desktop, picture};
use crate::identity::rig::assert_contains;
use crate::{assert_fields, assert_has};

const ORANGE: [u8; 3] = [0xFF, 0x80, 0x10];

#[tokio::test]
async fn the_display_and_a_programs_window_are_captured() {
    let mut desktop = Desktop::start("800x600").await;
    let shell = desktop.run(
        "sh",
        &["-c", "xterm -T small -geometry 12x4+600+0 & xterm -T large -bg '#ff8010' -geometry 50x20+100+50; wait"],
    );
    let (client, large) = (&desktop.server.client, desktop.window("LARGE").await);
    desktop.window("small").await;
    let listed = client.rpc("/mcp", "tools/list", json!({})).await.to_string();
    assert!(listed.contains("\"host_capture_display\"") && !listed.contains("\"windows_host_capture_display\""));
    until("the window's colour", async || {
        picture(&client.ok("host_capture_display", json!({})).await).get_pixel(300, 250).0 == ORANGE
    })
    .await;

    let whole = client.ok("windows_host_capture_display", json!({ "quality": 50 })).await;
    assert!(picture(&whole).dimensions() == (800, 600) && picture(&whole).get_pixel(50, 250).0 != ORANGE);
    let hash = hex::encode(Sha256::digest(&whole.image.as_ref().unwrap().1));
    assert_has!(whole.data(), { "capture_mode": "full_display", "quality": 50, "sha256": hash, "capture_attempts": 1 });
    assert_fields(
        whole.data(),
        "capture_method mime_type bytes capture_retried capture_queue_wait_ms capture_attempt_timeout_ms capture_overall_timeout_ms",
    );
    for tool in ["host_capture_window", "host_capture_program", "windows_host_capture_program"] {
        let window = client.ok(tool, json!({ "pid": shell })).await;
        assert_has!(window.data(), { "capture_mode": "program_pid", "process_name": "sh", "window_owner_pid": large["pid"], "process_tree_fallback": true });
        assert_has!(window.data(), { "window_id": large["window_id"], "left": large["left"], "width": picture(&window).width() });
        assert_eq!(picture(&window).get_pixel(200, 200).0, ORANGE);
    }
    client
        .call("host_capture_window", json!({ "pid": shell, "include_process_tree": false }))
        .await
        .failed("NO_WINDOW", &["no visible"]);
    client.call("host_capture_window", json!({ "pid": 1u64 << 40 })).await.failed("NO_WINDOW", &["no such process"]);
    // Neither xterm is this test's own child.
    toolyard_e2e::descendants(shell)
        .into_iter()
        .for_each(|pid| toolyard_e2e::signal(pid, nix::sys::signal::Signal::SIGKILL));
}

#[tokio::test]
async fn with_no_display_the_error_says_so() {
    let mut desktop = Desktop::start("640x480").await;
    let client = &desktop.server.client.clone();
    desktop.programs[0].stop().await;
    // Another test's X server may start now, and must not answer in its place.
    let _neighbour = Desktop::start("640x480").await;
    for cause in ["cannot be opened", "DISPLAY is not set"] {
        client.call("host_capture_display", json!({})).await.failed("NO_DISPLAY", &["no X11 display", cause]);
        let observe = json!({ "action": "observe", "window_id": "x11-1-1-1" });
        client.call("host_computer_use", observe).await.failed("COMPUTER_DESKTOP_UNAVAILABLE", &[cause]);
        let listed = client.ok("host_computer_windows", json!({})).await;
        assert_has!(listed.data(), { "supported": false, "windows": [] });
        assert_contains(listed.data()["reason"].as_str().unwrap(), cause);
        desktop.server.process.stop().await;
        desktop.server.restart(&[("DISPLAY", "")]).await;
    }
}

#[tokio::test]
async fn a_wayland_display_is_captured_by_grim_and_not_controlled() {
    let folder = Folder::default();
    let runtime = folder.join("runtime");
    std::fs::create_dir(&runtime).unwrap();
    std::fs::write(folder.join("sway.conf"), "xwayland disable\noutput * resolution 640x480\n").unwrap();
    let mut sway = Command::new("sway");
    sway.arg("--config")
        .arg(folder.join("sway.conf"))
        .env_clear()
        .envs(folder.environment())
        .env("XDG_RUNTIME_DIR", &runtime);
    sway.envs([("WLR_BACKENDS", "headless"), ("WLR_RENDERER", "pixman"), ("WLR_LIBINPUT_NO_DEVICES", "1")]);
    // Like Postgres, it refuses to run as root.
    if let Some(account) = Postgres::account() {
        std::os::unix::fs::chown(&runtime, Some(account), Some(account)).unwrap();
        sway.uid(account).gid(account);
    }
    let mut sway = Process::start(sway, &folder.join("sway.log"));
    let settings = [("WAYLAND_DISPLAY", "wayland-1"), ("XDG_RUNTIME_DIR", runtime.to_str().unwrap())];
    let server = Server::start_in(folder, &settings, |_| {}).await;
    let capture = async || server.client.call("host_capture_display", json!({})).await;
    let captured = eventually("the compositor", async || {
        let answer = capture().await;
        if answer.data()["image_width"] == 640 { Ok(answer) } else { Err(answer.text) }
    })
    .await;
    assert!(captured.data()["capture_method"] == "grim" && picture(&captured).dimensions() == (640, 480));
    let observe = json!({ "action": "observe", "window_id": "x11-1-1-1" });
    server.client.call("host_computer_use", observe).await.failed("COMPUTER_UNSUPPORTED", &["X11"]);
    sway.stop().await;
    capture().await.failed("CAPTURE_FAILED", &["grim said"]);
}
