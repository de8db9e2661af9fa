use serde_json::json;
use toolyard_e2e::{eventually, until};

use super::{Desktop, act, observe, picture};
use crate::{assert_fields, assert_has};

/// What xev has reported of keys and buttons, such as `+Shift_L` or `-1@10,20`.
fn events(desktop: &Desktop) -> String {
    let between = |text: &str, start: &str, end: char| Some(text.split_once(start)?.1.split_once(end)?.0.to_owned());
    let brief = |event: &str| {
        let (kind, _) = event.trim_start().split_once(' ')?;
        let sign = if kind.ends_with("Press") { '+' } else { '-' };
        match kind {
            "KeyPress" | "KeyRelease" => {
                Some(format!("{sign}{}", between(event, "(keysym ", ')')?.split_once(", ")?.1))
            }
            "ButtonPress" | "ButtonRelease" => {
                Some(format!("{sign}{}@{}", between(event, "button ", ',')?, between(event, ", (", ')')?))
            }
            _ => None,
        }
    };
    desktop.file("stdbuf.log").split("\n\n").filter_map(brief).collect::<Vec<_>>().join(" ")
}

async fn await_events(desktop: &Desktop, expected: &str) {
    eventually(expected, async || Some(events(desktop)).filter(|seen| !seen.ends_with(expected)).map_or(Ok(()), Err))
        .await;
}

fn start_xev(desktop: &mut Desktop, geometry: &str) {
    desktop.run("stdbuf", &["-oL", "xev", "-name", "events", "-geometry", geometry]);
}

#[tokio::test]
async fn a_program_under_a_window_manager_gets_what_is_clicked_and_typed() {
    let mut desktop = Desktop::start("900x700").await;
    desktop.run("openbox", &["--startup", "sh -c 'touch ~/managed'"]);
    until("the window manager", async || desktop.server.folder.join("home/managed").exists()).await;
    // It reports a click as text, which cat keeps with what is typed.
    desktop.run(
        "xterm",
        &["-T", "notes", "-geometry", "60x20+40+40", "-e", r"printf '\033[?9h\033[?1006h'; echo > ready; cat > typed"],
    );
    let notes = desktop.window("notes").await;
    until("the terminal", async || desktop.file("ready") == "\n").await;
    desktop.run("xterm", &["-T", "other", "-geometry", "60x20+60+60", "-e", "cat > astray"]);
    let other = desktop.window("other").await;
    let client = &desktop.server.client;
    observe(client, &other).await;

    let seen = observe(client, &notes).await;
    assert_has!(seen.data()["window"], { "title": "notes", "foreground": true });
    assert_fields(
        seen.data(),
        "usage_type expires_after_seconds coordinate_space source_left source_top source_width source_height capture_method instruction",
    );
    let text = "Hello, Wörld! 日本語 $(x) ~|";
    let clicked = act(client, "click", &seen, json!({ "x": 3, "y": 5 })).await.succeeded();
    let typed = act(client, "type", &clicked, json!({ "text": text })).await.succeeded();
    let entered = act(client, "key", &typed, json!({ "keys": ["enter"] })).await.succeeded();
    let expected = format!("\x1b[<0;1;1M{text}\n");
    eventually("the line", async || Some(desktop.file("typed")).filter(|typed| *typed != expected).map_or(Ok(()), Err))
        .await;
    until("the text in the picture", async || picture(&observe(client, &notes).await) != picture(&seen)).await;

    act(client, "type", &entered, json!({ "text": "x" }))
        .await
        .failed("COMPUTER_STALE_OBSERVATION", &["Observe again"]);
    let again = observe(client, &notes).await;
    observe(client, &other).await;
    act(client, "type", &again, json!({ "text": "x" })).await.failed("COMPUTER_FOCUS_CHANGED", &["no input"]);
    let closed =
        act(client, "key", &observe(client, &notes).await, json!({ "keys": ["D", "CTRL"], "settle_ms": 1000 }))
            .await
            .succeeded();
    until("the window to close", async || !client.ok("host_computer_windows", json!({})).await.text.contains("notes"))
        .await;
    assert!(!act(client, "wait", &closed, json!({})).await.is_ok());
    assert_eq!((desktop.file("typed"), desktop.file("astray")), (expected, String::new()));
}

#[tokio::test]
async fn each_action_arrives_at_its_point_in_a_scaled_picture() {
    let mut desktop = Desktop::start("1400x400").await;
    start_xev(&mut desktop, "1280x200+50+60");
    let (client, window) = (&desktop.server.client, desktop.window("events").await);
    let mut last = client
        .ok("host_computer_use", json!({ "action": "observe", "window_id": window["window_id"], "max_width": 640 }))
        .await;
    assert_eq!(picture(&last).dimensions(), (640, 100));
    let steps = [
        ("click", json!({ "x": 100, "y": 50, "button": "right" }), "+3@201,101 -3@201,101"),
        ("double_click", json!({ "x": 639, "y": 99 }), "+1@1279,199 -1@1279,199 +1@1279,199 -1@1279,199"),
        (
            "drag",
            json!({ "path": [{ "x": 100, "y": 60 }, { "x": 110, "y": 70 }, { "x": 120, "y": 80 }] }),
            "+1@201,121 -1@241,161",
        ),
        (
            "scroll",
            json!({ "x": 90, "y": 90, "scroll_y": 1, "scroll_x": -1 }),
            "+5@181,181 -5@181,181 +6@181,181 -6@181,181",
        ),
        ("key", json!({ "keys": ["f5", "Shift"] }), "+Shift_L +F5 -F5 -Shift_L"),
        (
            "key_sequence",
            json!({ "sequence": [{ "keys": ["W"], "duration_ms": 10 }, { "keys": ["W", "A"], "duration_ms": 10 }, { "keys": ["A"], "duration_ms": 10 }] }),
            "+w +a -w -a",
        ),
        ("move", json!({ "x": 1, "y": 1 }), "-a"),
    ];
    for (action, arguments, expected) in steps {
        last = act(client, action, &last, arguments).await.succeeded();
        await_events(&desktop, expected).await;
    }
    let before = events(&desktop);
    let refusals = [
        ("click", json!({ "x": 640, "y": 0 }), "COORDINATES_OUTSIDE_IMAGE"),
        ("click", json!({ "x": 1 }), "COORDINATES_REQUIRED"),
        ("click", json!({ "x": 1, "y": 1, "text": "a" }), "ARGUMENTS_INVALID"),
        ("click", json!({ "x": 1, "y": 1, "window_id": "x11-1-1-1" }), "WINDOW_MISMATCH"),
        ("scroll", json!({ "x": 1, "y": 1 }), "SCROLL_INVALID"),
        ("drag", json!({}), "DRAG_PATH_INVALID"),
        ("type", json!({ "text": "a\nb" }), "TEXT_INVALID"),
        ("key", json!({ "keys": ["SUPER"] }), "KEY_UNSUPPORTED"),
        ("key", json!({ "keys": ["CTRL", "control"] }), "DUPLICATE_KEY"),
        ("key", json!({ "keys": ["ALT", "TAB"] }), "SYSTEM_SHORTCUT_DENIED"),
        ("key", json!({ "keys": ["CTRL", "ALT", "F2"] }), "SYSTEM_SHORTCUT_DENIED"),
        (
            "key_sequence",
            json!({ "sequence": [{ "keys": [], "duration_ms": 5000 }, { "keys": ["A"], "duration_ms": 1 }] }),
            "SEQUENCE_DURATION",
        ),
        ("observe", json!({}), "WINDOW_ID"),
        ("observe", json!({ "window_id": "x11-1-1-1" }), "WINDOW_UNAVAILABLE"),
    ];
    for (action, arguments, code) in refusals {
        act(client, action, &last, arguments).await.failed(&format!("COMPUTER_{code}"), &[]);
    }
    desktop.run("xterm", &["-T", "cover", "-geometry", "30x10+60+70"]);
    desktop.window("cover").await;
    let client = &desktop.server.client;
    act(client, "click", &last, json!({ "x": 40, "y": 30 })).await.failed("COMPUTER_POINT_OCCLUDED", &[]);
    let xid = format!("0x{}", window["window_id"].as_str().unwrap().split('-').nth(1).unwrap());
    desktop.run("xprop", &["-id", &xid, "-set", "WM_NAME", "renamed"]);
    desktop.window("renamed").await;
    act(&desktop.server.client, "click", &last, json!({ "x": 600, "y": 30 }))
        .await
        .failed("COMPUTER_WINDOW_CHANGED", &[]);
    assert_eq!(events(&desktop), before);
}

#[tokio::test]
async fn keys_are_let_go_when_the_caller_leaves_and_after_a_kill() {
    let mut desktop = Desktop::start("640x480").await;
    start_xev(&mut desktop, "300x200+0+0");
    let (client, window) = (&desktop.server.client.clone(), desktop.window("events").await);
    let hold = |seen: toolyard_e2e::Answer| {
        let (client, id) = (client.clone(), seen.data()["observation_id"].clone());
        let hold = json!({ "action": "key", "observation_id": id, "keys": ["CTRL", "SHIFT"], "hold_ms": 5000 });
        tokio::spawn(async move { client.try_call("host_computer_use", hold).await.map(drop) })
    };
    let call = hold(observe(client, &window).await);
    await_events(&desktop, "+Control_L +Shift_L").await;
    call.abort();
    await_events(&desktop, "-Shift_L -Control_L").await;

    hold(observe(client, &window).await);
    await_events(&desktop, "+Control_L +Shift_L").await;
    desktop.server.process.kill();
    desktop.server.restart(&[]).await;
    await_events(&desktop, "+Shift_L -Control_L -Shift_L").await;
}
