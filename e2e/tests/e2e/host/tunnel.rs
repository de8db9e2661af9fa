//! The `cloudflared` that `serve` runs. A stand-in takes its place, since the real one would call Cloudflare.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use nix::sys::signal::Signal;
use toolyard_e2e::{Folder, Process, Server, eventually, free_port, is_alive, repository, signal, until};

const PUBLIC: (&str, &str) = ("PUBLIC_BASE_URL", "https://tools.example.com");

async fn server_with(token: &str) -> Server {
    let program = repository().join("e2e/clients/false_cloudflared.sh");
    let folder = Folder::default();
    fs::write(folder.join(".env"), "TUNNEL_REGION=us\nTUNNEL_TRANSPORT_PROTOCOL=quic\n").unwrap();
    let settings = [
        PUBLIC,
        ("TOOLYARD_TUNNEL_TOKEN", token),
        ("TOOLYARD_CLOUDFLARED", program.to_str().unwrap()),
        ("TOOLYARD_TOKEN", "the-operators-token"),
        ("TUNNEL_TRANSPORT_PROTOCOL", "http2"),
    ];
    Server::start_in(folder, &settings, |_| {}).await
}

/// The process id of its `number`th start.
async fn start(server: &Server, number: usize) -> u32 {
    eventually("cloudflared to start", async || {
        let starts = fs::read_to_string(server.folder.join("data/cloudflared/starts")).unwrap_or_default();
        starts.lines().nth(number - 1).and_then(|pid| pid.parse().ok()).ok_or(starts)
    })
    .await
}

#[tokio::test]
async fn it_comes_back_when_killed_and_ends_with_the_server() {
    let mut server = server_with("the-tunnels-token").await;
    let first = start(&server, 1).await;
    let environment = fs::read_to_string(server.folder.join("data/cloudflared/environment")).unwrap();
    assert!(
        environment.contains("TUNNEL_TRANSPORT_PROTOCOL=http2") && !environment.contains("operators"),
        "{environment}"
    );
    assert!(
        environment.contains("TUNNEL_REGION=us") && !server.process.log().contains("TUNNEL_REGION"),
        "{environment}"
    );
    assert!(!server.client.sh("env").await.contains("the-tunnels-token"));

    signal(first, Signal::SIGKILL);
    let second = start(&server, 2).await;
    assert_eq!(server.client.sh("echo up").await, "up\n");
    assert!(is_alive(second) && !server.process.log().contains("the-tunnels-token"));
    assert!(server.process.stop().await.success() && !is_alive(second));
    assert!(!server.process.log().contains("cannot reach NATS"));

    server.restart(&[]).await;
    let third = start(&server, 3).await;
    server.process.kill();
    until("cloudflared to end", async || !is_alive(third)).await;
}

#[tokio::test]
async fn one_that_keeps_failing_is_tried_ever_more_slowly_and_the_server_goes_on() {
    let began = std::time::Instant::now();
    let server = server_with("a-wrong-token").await;
    start(&server, 9).await;
    // Eight pauses that double from 20 ms. Load can only make it longer.
    assert!(began.elapsed().as_millis() >= 5100);
    assert_eq!(server.client.sh("echo up").await, "up\n");
    assert!(
        server.process.log().contains("cloudflared has exited") && server.process.log().contains("cloudflared.log")
    );
    assert!(fs::read_to_string(server.folder.join("data/cloudflared.log")).unwrap().contains("token is not valid"));
}

#[tokio::test]
async fn a_tunnel_never_opens_a_server_that_lets_anyone_in() {
    let folder = Folder::default();
    let tunnel = [("PORT", "0"), ("TOOLYARD_TUNNEL_TOKEN", "x"), ("TOOLYARD_CLOUDFLARED", "/bin/true")];
    let open = ("MCP_AUTH_MODE", "none");
    for (more, expected) in [
        (&[open][..], "needs PUBLIC_BASE_URL"),
        (&[open, ("PUBLIC_BASE_URL", "http://localhost")], "needs PUBLIC_BASE_URL"),
        (&[open, PUBLIC], "lets anyone run commands"),
        (&[PUBLIC, ("TOOLYARD_CLOUDFLARED", "/nowhere")], "cloudflared was not found"),
    ] {
        let said = String::from_utf8(folder.run(&["serve"], &[&tunnel, more].concat()).await.stderr).unwrap();
        assert!(said.contains(expected) && !folder.join("data").exists(), "{said}");
    }
}

/// The tunnel's start stands between the gateway's and the notice that commands look for.
#[tokio::test]
async fn commands_can_find_the_server_by_the_time_of_its_first_answer() {
    let (folder, port) = (Folder::default(), free_port());
    let program = repository().join("e2e/clients/false_cloudflared.sh");
    let settings =
        [PUBLIC, ("TOOLYARD_TUNNEL_TOKEN", "the-tunnels-token"), ("TOOLYARD_CLOUDFLARED", program.to_str().unwrap())];
    let mut command = folder.toolyard(&["serve"], &settings);
    command.env("PORT", port.to_string());
    let mut process = Process::start(command, &folder.join("serve.log"));
    let mut early =
        eventually("the port", async || TcpStream::connect(("127.0.0.1", port)).map_err(|error| error.to_string()))
            .await;
    early.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    early.write_all(format!("GET /healthz HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n").as_bytes()).unwrap();
    let mut status = [0; 12];
    early.read_exact(&mut status).unwrap();
    assert!(folder.join("data/serve.json").exists());
    assert_eq!(&status, b"HTTP/1.1 200");
    assert!(process.stop().await.success());
}
