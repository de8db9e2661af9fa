//! `toolyard stdio`.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use toolyard_e2e::{Folder, Server};

use crate::suite::run_sdk;

struct Session {
    child: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Session {
    fn start(folder: &Folder, settings: &[(&str, &str)]) -> Self {
        let mut command = Command::from(folder.toolyard(&["stdio"], settings));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Self { replies: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    async fn ask(&mut self, line: &str) -> Value {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\r\n").as_bytes()).await.unwrap();
        let reply = tokio::time::timeout(std::time::Duration::from_secs(60), self.replies.next_line()).await;
        serde_json::from_str(&reply.unwrap().unwrap().unwrap()).unwrap()
    }

    async fn exec(&mut self, command: &str) -> Value {
        let params = json!({ "name": "devbox_exec", "arguments": { "command": command } });
        self.ask(&json!({ "jsonrpc": "2.0", "id": 5, "method": "tools/call", "params": params }).to_string()).await
    }

    async fn close(mut self) {
        assert!(self.child.wait().await.unwrap().success());
    }
}

#[tokio::test]
async fn an_sdk_finishes_a_coding_task_with_a_server_of_its_own() {
    run_sdk(&Folder::default(), None, "python", "task").await;
}

#[tokio::test]
async fn an_sdk_finishes_a_coding_task_through_the_running_server() {
    let server = Server::start(&[]).await;
    run_sdk(&server.folder, None, "typescript", "task").await;
    assert_ne!(server.client.sh("ls").await, "");
}

#[tokio::test]
async fn a_client_takes_over_when_the_one_with_the_server_leaves() {
    let folder = Folder::default();
    let (mut first, stdout) =
        (Session::start(&folder, &[]), |reply: Value| reply["result"]["structuredContent"]["stdout"].clone());
    first.exec("echo shared > file").await;
    let mut second = Session::start(&folder, &[]);
    assert_eq!(stdout(second.exec("cat file").await), "shared\n");
    first.close().await;
    assert_eq!(stdout(second.exec("cat file").await), "shared\n");
    assert_eq!(second.ask("{not json").await["error"]["code"], -32700);
    second.close().await;
}

#[tokio::test]
async fn a_refusal_by_a_remote_server_answers_its_request() {
    let server = Server::start(&[]).await;
    let (folder, url) = (Folder::default(), server.client.url("/mcp"));
    let mut session = Session::start(&folder, &[("TOOLYARD_URL", &url), ("TOOLYARD_TOKEN", "wrong")]);
    let reply = session.exec("true").await;
    assert!(reply["id"] == 5 && reply["error"]["message"].as_str().unwrap().contains("it is wrong"), "{reply}");
    session.close().await;
}

#[tokio::test]
async fn another_shell_is_told_how_the_running_server_differs() {
    let settings = [("HOST_WORKSPACE_PATH", "one"), ("TOOLYARD_TOKEN", "chosen")];
    let server = Server::start(&settings).await;
    let said = async |command: &str, settings: &[(&str, &str)]| {
        let output = server.folder.run(&[command], settings).await;
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert!(
        said("stdio", &[("HOST_WORKSPACE_PATH", "two"), settings[1]]).await.contains("another HOST_WORKSPACE_PATH")
    );
    assert!(said("stdio", &[("ENABLE_HOST_EXEC", "false"), settings[1]]).await.contains("ENABLE_HOST_EXEC=false"));
    assert!(said("connect", &[]).await.contains("from TOOLYARD_TOKEN") && !server.folder.join("data/token").exists());
    let printed = said("connect", &[settings[1], ("PUBLIC_BASE_URL", "https://tools.example.com/mcp")]).await;
    assert!(printed.contains(&format!("\"HOST_WORKSPACE_PATH\":{:?}", server.folder.join("one"))), "{printed}");
    assert!(printed.starts_with("URL:   https://tools.example.com/mcp\n"));
}
