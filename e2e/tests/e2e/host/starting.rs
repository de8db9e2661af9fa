//! `toolyard serve`: what it prints, what it refuses, and its private Postgres and NATS.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;
use toolyard_e2e::{Folder, Server, binary, descendants, free_port, is_alive, repository, signal, until};

use crate::{UNTIL_GO, assert_has};

async fn refusal(folder: &Folder, command: &str, settings: &[(&str, &str)]) -> String {
    let output = folder.run(&[command], &[&[("PORT", "0")], settings].concat()).await;
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

/// The first of the server's descendants with that program name.
fn child_named(server: &Server, name: &str) -> u32 {
    let is_named = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|found| found.trim() == name);
    descendants(server.process.pid()).into_iter().find(is_named).unwrap()
}

#[tokio::test]
async fn a_bad_start_names_its_cause_and_creates_nothing() {
    let folder = Folder::default();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let address = format!("127.0.0.1:{port}");
    let health = [("PORT", "0"), ("TOOLYARD_HEALTH_LISTEN", address.as_str())];
    for command in ["serve", "gateway", "jobs", "executor", "research", "repos", "bridge"] {
        assert!(refusal(&folder, command, &health).await.contains(&format!("{address} (TOOLYARD_HEALTH_LISTEN)")));
        assert!(!folder.join("data").exists(), "{command} left a data directory");
    }
    for (command, settings, expected) in [
        ("serve", &[("PORT", port.as_str())][..], format!("port {port} on 127.0.0.1 is in use").as_str()),
        ("serve", &[("PORT", "http")], "PORT must be a whole number"),
        ("serve", &[("MCP_AUTH_MODE", "open")], "MCP_AUTH_MODE must be one of token"),
        ("serve", &[("MCP_AUTH_MODE", "none"), ("HOST", "0.0.0.0")], "TOOLYARD_ALLOW_UNAUTHENTICATED"),
        ("serve", &[("TOOLYARD_TOOLSETS", "core,fils")], "not \"fils\""),
        ("serve", &[("TOOLYARD_CONFIG", "absent.toml")], "absent.toml"),
        ("serve", &[("HOST_WORKSPACE_PATH", "typo/project")], "typo/project, which is not a folder"),
        ("serve", &[("HOST_SHELL", "/no/such/shell")], "HOST_SHELL"),
        ("serve", &[("TOOLYARD_POSTGRES_BIN", "/nowhere")], "sudo apt-get install postgresql"),
        ("serve", &[("TOOLYARD_NATS_SERVER", "/nowhere")], "sudo apt-get install nats-server"),
        ("gateway", &[], "set NATS_URL"),
        ("migrate", &[], "set DATABASE_URL"),
    ] {
        let message = refusal(&folder, command, settings).await;
        assert!(message.contains(expected), "{settings:?}: {message}");
        assert!(!folder.join("data").exists(), "{settings:?} left a data directory");
    }
    fs::write(folder.join(".env"), "HOST=127.0.0.1\r\nTOOLYARD_TOKN=abc\r\n").unwrap();
    assert!(
        refusal(&folder, "serve", &[])
            .await
            .contains(".env, line 2: TOOLYARD_TOKN is not a setting; did you mean TOOLYARD_TOKEN?")
    );
}

#[tokio::test]
async fn settings_work_as_people_save_them() {
    let folder = Folder::default();
    let env = "\u{FEFF}export TOOLYARD_SITE = \"desk\"\r\nHOST_PROGRAM_ALLOWLIST_REPLACE=TRUE\r\nHOST_PROGRAM_ALLOWLIST='git, pwd'\r\n\
               PUBLIC_BASE_URL=\r\nMCP_AUTH_MOD=none\r\nNODE_EXE=node";
    fs::write(folder.join(".env"), env).unwrap();
    let toml = "\u{FEFF}default_profile='dev'\r\n[profiles.dev]\r\nbackend = \"host\"\r\nenv.GREETING = 'hello'\r\n";
    fs::write(folder.join("toolyard.toml"), toml).unwrap();
    let server = Server::start_in(folder, &[], |_| {}).await;
    assert_has!(server.client.ok("host_status", json!({})).await.data(), { "site": "desk", "allowlist": ["git", "pwd"] });
    assert_eq!(server.client.sh("echo $GREETING").await, "hello\n");
    let log = server.process.log();
    assert!(
        log.contains("line 5: MCP_AUTH_MOD is not a setting; did you mean MCP_AUTH_MODE?")
            && log.contains("line 6: NODE_EXE"),
        "{log}"
    );
}

#[tokio::test]
async fn it_prints_client_settings_and_keeps_the_token_out_of_logs() {
    let server = Server::start(&[]).await;
    let (url, token) = (server.client.url("/mcp"), server.client.token.clone().unwrap());
    until("the banner", async || server.process.log().contains("trusted people")).await;
    let log = server.process.log();
    assert!(
        log.contains(&format!("ready at {url}")) && log.contains(&format!("{url}/core")) && !log.contains(&token),
        "{log}"
    );

    let printed = String::from_utf8(server.folder.run(&["connect"], &[]).await.stdout).unwrap();
    let pasted: serde_json::Value = printed.lines().find_map(|line| serde_json::from_str(line).ok()).unwrap();
    assert_has!(pasted["servers"]["toolyard"], { "url": url, "headers": { "Authorization": format!("Bearer {token}") } });
    assert!(
        refusal(&server.folder, "serve", &[])
            .await
            .contains(&format!("already running on {}, at {url}", server.folder.join("data").display()))
    );
}

#[tokio::test]
async fn the_private_servers_are_closed_to_other_users() {
    let folder = Folder::default();
    fs::create_dir(folder.join("data")).unwrap();
    let server = Server::start_in(folder, &[], |_| {}).await;
    for private in ["postgres", "nats", "nats-users", "token"] {
        assert_eq!(
            fs::metadata(server.folder.join("data").join(private)).unwrap().permissions().mode() & 0o077,
            0,
            "{private}"
        );
    }
    let postmaster = fs::read_to_string(server.folder.join("data/postgres/data/postmaster.pid")).unwrap();
    assert_eq!(postmaster.lines().nth(5), Some(""), "Postgres listens on no address");

    let nats = child_named(&server, "nats-server");
    assert!(!String::from_utf8(fs::read(format!("/proc/{nats}/cmdline")).unwrap()).unwrap().contains("pass"));
    let log = fs::read_to_string(server.folder.join("data/nats.log")).unwrap();
    let address = log.lines().find_map(|line| line.split_once("client connections on ")).unwrap().1;
    assert!(address.starts_with("127.0.0.1:"));
    let (mut stranger, mut said) = (TcpStream::connect(address).unwrap(), String::new());
    stranger.write_all(b"CONNECT {}\r\nSUB > 1\r\n").unwrap();
    stranger.read_to_string(&mut said).unwrap();
    assert!(said.contains("Authorization Violation"), "{said}");
}

#[tokio::test]
async fn the_private_servers_are_restarted_and_end_with_the_server() {
    let mut server = Server::start(&[]).await;
    let client = server.client.clone();
    let job = client.start_job(&format!("echo x > began; {UNTIL_GO}; echo end")).await;
    client.await_file("began").await;
    for name in ["postgres", "nats-server"] {
        signal(child_named(&server, name), Signal::SIGKILL);
    }
    fs::write(server.folder.join("data/workspace/go"), "").unwrap();
    assert_has!(client.finished(&job).await, { "status": "succeeded" });

    let private = [child_named(&server, "postgres"), child_named(&server, "nats-server")];
    server.process.kill();
    until("Postgres and NATS to end", async || !private.iter().any(|pid| is_alive(*pid))).await;
}

/// Root runs this as `nobody`. Anyone else is an ordinary user already.
#[tokio::test]
async fn it_works_as_an_ordinary_user_and_in_a_deep_folder() {
    let folder = Folder::default();
    let (program, home) = (folder.join("toolyard"), folder.join("home").join("long name ".repeat(12)));
    // A child, since a descriptor of ours that is open for writing could make the copy busy when it is run.
    assert!(Command::new("cp").arg(binary()).arg(&program).status().unwrap().success());
    fs::create_dir(&home).unwrap();
    let port = free_port();
    let mut command = Command::new(program);
    command.arg("serve").current_dir(&home).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", &home);
    command.env("PORT", port.to_string()).env("TOOLYARD_TOKEN", "token");
    if let Some(nobody) = toolyard_e2e::Postgres::account() {
        std::os::unix::fs::chown(&home, Some(nobody), Some(nobody)).unwrap();
        command.uid(nobody).gid(nobody);
    }
    let mut process = toolyard_e2e::Process::start(command, &folder.join("serve.log"));
    let client = toolyard_e2e::Client::new(port, Some("token".to_owned()));
    client.await_workers(1).await;
    let job = client.start_job("id -u; pwd").await;
    client.finished(&job).await;
    process.kill();
    process.restart(&[]);
    client.await_workers(1).await;
    let log = client.logs(&job).await["stdout"].as_str().unwrap().to_owned();
    assert!(!log.starts_with("0\n") && log.ends_with("/.local/share/toolyard/workspace\n"), "{log}");
    let timed_out = client
        .call("devbox_exec", json!({ "command": "(setsid sleep 60 & echo $! > pid); sleep 60", "timeout_seconds": 1 }))
        .await;
    timed_out.failed("TIMED_OUT", &[]);
    client.exec("kill -0 $(cat pid)").await.failed("EXIT_NONZERO", &[]);
    client
        .call("devbox_exec_readonly", json!({ "command": "rm pid" }))
        .await
        .failed("EXIT_NONZERO", &["Permission denied"]);
}

#[tokio::test]
async fn the_generated_pages_are_current() {
    for page in ["tools", "settings", "routes"] {
        let generated = String::from_utf8(Folder::default().run(&[page], &[]).await.stdout).unwrap();
        let committed = fs::read_to_string(repository().join(format!("docs/{page}.md"))).unwrap();
        assert!(generated.len() > 1000 && generated == committed, "run `toolyard {page} > docs/{page}.md`");
    }
}
