use serde_json::{Value, json};
use toolyard_e2e::{Answer, Client, Server, until};

use crate::assert_has;
use crate::identity::rig::{assert_contains, merged};

struct Terminal<'a>(&'a Client, Value);

impl<'a> Terminal<'a> {
    async fn open(client: &'a Client, command: &str, prompt: &str) -> Self {
        let opened =
            client.terminal("open", json!({ "command": command, "wait_for": prompt, "timeout_seconds": 40 })).await;
        assert_eq!(opened.data()["waited_for"], "pattern", "{}", opened.text);
        Self(client, opened.data()["terminal_id"].clone())
    }

    async fn call(&self, action: &str, arguments: Value) -> Answer {
        self.0.terminal(action, merged(json!({ "terminal_id": self.1, "timeout_seconds": 40 }), &arguments)).await
    }

    /// The wait must not run out.
    async fn send(&self, arguments: Value) -> Answer {
        let answer = self.call("send", arguments).await.succeeded();
        assert_ne!(answer.data()["waited_for"], "timeout", "{}", answer.text);
        answer
    }
}

#[tokio::test]
async fn a_shell_keeps_its_state_takes_ctrl_c_and_outlives_the_server() {
    let mut server = Server::for_suite(&[]).await;
    let client = &server.client.clone();
    let shell = Terminal::open(client, "", "[$#] $").await;
    let set = shell
        .send(json!({ "input": "kept=yes; stty size; test -t 0 && echo $TERM-ready\n", "wait_for": "-ready" }))
        .await;
    assert_contains(set.stdout(), "30 120\nxterm-256color-ready");
    shell.send(json!({ "input": "sh -c 'echo began; exec sleep 600'", "keys": ["Enter"], "wait_for": "began" })).await;
    assert_has!(shell.call("read", json!({ "wait_for": "never", "timeout_seconds": 1 })).await.data(), { "waited_for": "timeout", "running": true });

    server.process.kill();
    server.restart(&[]).await;
    shell.send(json!({ "keys": ["Ctrl-C"], "wait_for": "[$#] $" })).await;
    assert_contains(
        shell.send(json!({ "input": "echo $kept-$?.\n", "wait_for": r"-\d+\." })).await.stdout(),
        "yes-130.",
    );
    assert_has!(client.terminal("list", json!({})).await.data()["terminals"][0], { "terminal_id": shell.1, "running": true });
    client.call("devbox_stop", json!({})).await.failed("WORKSPACE_BUSY", &["Terminals", "force"]);

    shell.send(json!({ "input": "PS1='in$ '\n", "wait_for": "in$ " })).await;
    let beat = "setsid sh -c 'trap \"\" TERM HUP; echo $$ > beat; echo beating; sleep 600' &\n";
    shell.send(json!({ "input": beat, "wait_for": "beating" })).await;
    assert_has!(shell.call("close", json!({})).await.succeeded().data(), { "running": false });
    assert!(!client.exec("kill -0 $(cat beat)").await.is_ok());
    shell.call("read", json!({})).await.failed("TERMINAL_NOT_FOUND", &["Open another"]);
}

#[tokio::test]
async fn an_agent_drives_a_python_prompt() {
    let server = Server::for_suite(&[]).await;
    let python = Terminal::open(&server.client, "python3 -q", ">>> ").await;
    python.send(json!({ "input": "x = 6\n", "wait_for": ">>> $" })).await;
    assert_contains(
        python.send(json!({ "input": "print('é', x * 7)\n", "wait_for": "42\\s+>>> " })).await.stdout(),
        "\né 42\n",
    );
    assert_contains(python.send(json!({ "keys": ["Up", "Enter"], "wait_for": "42\\s+>>> " })).await.stdout(), "é 42");
    python
        .send(json!({ "input": "import time; print('slee' + 'ping'); time.sleep(600)\n", "wait_for": "sleeping" }))
        .await;
    python.send(json!({ "keys": ["Ctrl-C"], "wait_for": "KeyboardInterrupt\\s+>>> " })).await;
    // Some versions exit by SIGINT if that ended the last statement.
    python.send(json!({ "input": "pass\n", "wait_for": ">>> $" })).await;
    let ended = python.send(json!({ "keys": ["Ctrl-D"], "wait_for": "never" })).await;
    assert_has!(ended.data(), { "running": false, "exit_code": 0, "waited_for": "exit" });
    python.call("send", json!({ "input": "1\n" })).await.failed("TERMINAL_ENDED", &[]);
}

#[tokio::test]
async fn an_agent_rebases_in_a_full_screen_editor() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let commits = "git init -q && git config user.name A && git config user.email a@example.com && git config core.editor nano && \
                   for name in one two three; do touch $name; git add $name; git commit -qm $name; done";
    client.sh(commits).await;
    let editor = Terminal::open(client, "git rebase -i HEAD~2", r"(?s)pick \w+ (# )?three.*Exit").await;
    let screen = editor.call("read", json!({})).await;
    assert_has!(screen.data(), { "view": "screen", "cursor": { "row": 2, "col": 1 } });
    assert!(
        screen.stdout().lines().nth(1).unwrap().ends_with(" two") && !screen.stdout().contains('\x1b'),
        "{}",
        screen.text
    );
    assert!(
        !editor.send(json!({ "keys": ["Ctrl-K"], "wait_for": "Modified|todo \\*" })).await.stdout().contains(" two\n")
    );
    let done = editor.send(json!({ "keys": ["Ctrl-O", "Enter", "Ctrl-X"], "wait_for": "never" })).await;
    assert!(done.stdout().contains("Successfully rebased") && !done.stdout().contains("nano"), "{}", done.text);
    assert_eq!(client.sh("git log --format=%s").await, "three\none\n");
}

#[tokio::test]
async fn a_password_is_neither_shown_nor_recorded() {
    let server = Server::for_suite(&[]).await;
    let asks = "python3 -c \"import getpass; print(getpass.getpass('Password: ')[::-1])\" < /dev/null";
    let program = Terminal::open(&server.client, asks, "Password: ").await;
    assert_contains(program.call("read", json!({})).await.summary(), "will not show");
    let answered = program.send(json!({ "input": "tulip-cactus\n", "wait_for": "never" })).await;
    assert_eq!((answered.stdout(), &answered["exitCode"]), ("\nsutcac-pilut\n", &json!(0)));
    let trail = async || server.folder.printed(&["audit", "--json"], &[]).await;
    until("the audit entry", async || trail().await.contains("[13 bytes]")).await;
    assert!(!trail().await.contains("tulip") && !server.process.log().contains("tulip"));
}

#[tokio::test]
async fn floods_and_mistakes_are_bounded_and_named() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let flood = client
        .terminal("open", json!({ "command": "seq 40000; exit 3", "wait_for": "never", "timeout_seconds": 40 }))
        .await;
    let (shown, dropped) = (flood.stdout(), flood.data()["dropped_bytes"].as_u64().unwrap());
    assert!(shown.ends_with("\n40000\n") && shown.len() <= 65536 && flood["truncated"] == true);
    assert_eq!((dropped, &flood["exitCode"]), (268_894 - 65536, &json!(3)));

    let deaf = Terminal::open(client, "stty raw -echo; echo ready; sleep 600", "ready").await;
    deaf.call("send", json!({ "input": "a", "keys": ["Hyper"] }))
        .await
        .failed("INVALID_ARGUMENT", &["Hyper", "nothing was typed"]);
    until("a full buffer", async || {
        deaf.call("send", json!({ "input": "a".repeat(65536), "timeout_seconds": 0 })).await.code() == "BUSY"
    })
    .await;
    client.terminal("read", json!({})).await.failed("INVALID_ARGUMENT", &[deaf.1.as_str().unwrap()]);
    client.terminal("open", json!({ "working_dir": "nowhere" })).await.failed("ENOENT", &[]);
    let open = async || client.terminal("open", json!({ "command": "sleep 600", "timeout_seconds": 0 })).await;
    for _ in 0..7 {
        open().await.succeeded();
    }
    open().await.failed("TERMINAL_CAPACITY", &["8"]);
    client.ok("devbox_restart", json!({ "force": true })).await;
    assert_has!(client.terminal("list", json!({})).await.data(), { "terminals": [] });
}
