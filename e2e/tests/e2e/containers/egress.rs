use std::fs;
use std::net::TcpListener;

use serde_json::json;
use toolyard_e2e::{Engine, Fleet, Folder, WORKSPACE_IMAGE, eventually};

use super::forge::Forge;
use crate::assert_has;

async fn start(toml: impl FnOnce(&Forge) -> String) -> (Forge, Fleet) {
    let (folder, engine) = (Folder::default(), Engine::get());
    let forge = Forge::start(&folder).await;
    fs::write(folder.join("toolyard.toml"), toml(&forge)).unwrap();
    let fleet = Fleet::start_in(folder, &[&engine.settings()[..], &forge.settings()].concat()).await;
    (forge, fleet)
}

#[tokio::test]
async fn an_allowlist_lets_through_what_it_names_and_says_what_to_ask_for() {
    let (forge, fleet) = start(|forge| forge.profile("")).await;
    let (client, Forge { packages, other, .. }) = (&fleet.client, &forge);
    assert_eq!(
        client.sh(&format!("curl -sf https://{packages}/hello http://{packages}/hello")).await,
        "hello\nhello\n"
    );
    let refused = client.exec(&format!("curl -sS https://{other}/hello")).await;
    refused.failed("EXIT_NONZERO", &[&format!("{other} is not on this profile's allowlist; ask an administrator")]);
    assert!(client.sh(&format!("curl -s http://{other}/hello")).await.contains("allowlist"));
    client
        .exec(&format!("curl -sS https://{packages}:8443/"))
        .await
        .failed("EXIT_NONZERO", &[&format!("{packages}:8443 is not on")]);
    let job = client.start_job(&format!("curl -sSf https://{other}/")).await;
    client.finished(&job).await;
    assert!(client.ok("devbox_job_status", json!({ "job_id": job })).await.summary().contains(other));
    assert_eq!(client.exec("true").await.summary(), "Exited with code 0.");

    // Both names are one server, as with a content delivery network.
    let fronted = format!("curl -sS --connect-to {other}:443:{packages}:443 https://{other}/hello");
    client.exec(&fronted).await.failed("EXIT_NONZERO", &["must be for that host"]);
    client.sh(&format!("curl -sf -H 'Host: {other}' http://{packages}/hello")).await;
    assert_eq!(client.sh(&format!("curl -sfp http://{packages}/hello")).await, "hello\n");
    assert!(
        client
            .sh(&format!("curl -sp -H 'Host: {other}' http://{packages}/hello"))
            .await
            .contains("must be for that host")
    );
    assert_eq!(forge.requests_with(other), 0);
    let whole_url = format!("curl -sf --noproxy '*' --request-target https://{packages}/hello $http_proxy");
    assert_eq!(client.sh(&whole_url).await, "hello\n");

    let entries = eventually("the audit entries", async || {
        let entries = fleet.rows(&["audit", "--tool", "egress"]).await;
        if entries.len() == 3 { Ok(entries) } else { Err(entries) }
    })
    .await;
    let entry = entries.iter().find(|entry| entry["arguments"].to_string().contains(other)).unwrap();
    assert_has!(entry, { "kind": "refusal", "name": "operator", "workspace": "default", "outcome": "EGRESS_REFUSED" });

    client.sh("curl -s -o /dev/null 'http://junk-[1-80].test/' > /dev/null").await;
    eventually("an entry that says that there were more", async || {
        let trail = fleet.operate(&["audit", "--tool", "egress", "--json"]).await;
        if trail.contains("More than 50 targets") && trail.lines().count() == 51 { Ok(()) } else { Err(trail) }
    })
    .await;
}

#[tokio::test]
async fn large_and_many_transfers_arrive_whole_and_a_stalled_one_holds_up_no_call() {
    let (forge, mut fleet) = start(|forge| forge.profile("")).await;
    let (client, host) = (fleet.client.clone(), &forge.packages);
    let content: Vec<u8> = (0..20_000_000u32).map(|index| index.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect();
    fs::write(forge.files.join("www/large"), &content).unwrap();
    let stalled = client
        .start_job(&format!(
            "for i in $(seq 8); do curl -sN https://{host}/large | {{ head -c 1; sleep 600; }} & done; wait"
        ))
        .await;
    eventually("eight stalled downloads", async || {
        Some(forge.requests_with("/large")).filter(|count| *count == 8).ok_or(())
    })
    .await;
    let sum = format!("{}  -\n", hex::encode(<sha2::Sha256 as sha2::Digest>::digest(&content)));
    for scheme in ["http", "https"] {
        assert_eq!(client.sh(&format!("curl -sf {scheme}://{host}/large | sha256sum")).await, sum);
    }
    let many = format!(
        "curl -sf --parallel --parallel-max 100 -H 'Connection: close' 'https://{host}/hello?[1-400]' | uniq -c | xargs"
    );
    assert_eq!(client.sh(&many).await, "400 hello\n");

    fleet.executor.kill();
    fleet.executor.restart(&[]);
    client.await_workers(1).await;
    assert_eq!(client.sh(&format!("curl -sf https://{host}/hello")).await, "hello\n");
    assert_has!(client.job(&stalled).await, { "status": "running" });
}

#[tokio::test]
async fn even_an_open_profile_reaches_neither_the_platform_nor_another_persons_workspace() {
    let (forge, fleet) = start(|forge| {
        let open = format!("backend = 'container'\nnetwork = 'open'\n{}", forge.allow_private());
        format!("[profiles.container]\n{open}\n[code.sandbox]\n{open}\n[languages.python]\nimage = '{WORKSPACE_IMAGE}'")
    })
    .await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    ann.sh("echo ANNS > anns-file; echo ANNS > ~/anns-file").await;
    let server = json!({ "command": "python3 -m http.server 8000", "resource_class": "service" });
    ann.ok("devbox_exec_start", server).await;
    ann.sh("curl -sf --retry 30 --retry-connrefused --retry-delay 1 localhost:8000/anns-file").await;
    ann.run_code("python", "open('anns-file', 'w'); open('/tmp/anns-file', 'w')").await.succeeded();

    let watched = TcpListener::bind("127.0.0.1:0").unwrap();
    watched.set_nonblocking(true).unwrap();
    let ports = [fleet.postgres.port, fleet.nats.port, fleet.client.port, watched.local_addr().unwrap().port(), 8000];
    let probe = format!(
        r#"
import os, pathlib, socket
for port in {ports:?}:
    print(socket.socket().connect_ex(("127.0.0.1", port)) != 0, end=" ")
    for host in ["127.0.0.1", "localhost", "0x7f.1", "[::ffff:127.0.0.1]"]:
        proxy = socket.create_connection(("127.0.0.1", 18080))
        proxy.sendall(f"CONNECT {{host}}:{{port}} HTTP/1.1\r\n\r\n".encode())
        print(proxy.recv(12)[9:].decode(), end=" ")
mounted = [pathlib.Path(line.split()[1]) for line in open("/proc/mounts") if "/.toolyard/private" not in line]
devices = [name for _, name in socket.if_nameindex() if name.startswith("eth")]
print(os.path.exists({engine:?}), [path for path in mounted if path.is_socket()], devices, flush=True)
os.system("find / -name anns-file -o -type s -not -path '/.toolyard/private/*' 2>/dev/null")
os.system("curl -sf https://{other}/hello")"#,
        engine = &Engine::get().address[7..],
        other = forge.other,
    );
    let expected = format!("{}False [] []\nhello\n", "True 403 403 403 403 ".repeat(ports.len()));
    bob.write("probe.py", &probe).await;
    for answer in [
        bob.exec("python3 probe.py").await,
        bob.as_root("python3 probe.py").await,
        bob.run_code("python", &probe).await,
    ] {
        assert_eq!(answer.stdout(), expected, "{}", answer.stderr());
        assert!(answer.summary().contains("only private addresses"), "{}", answer.summary());
    }
    assert!(watched.accept().is_err(), "a refused address was connected to");
    let files = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /.toolyard/state/*";
    let found = bob
        .as_root(&format!(
            "grep -ahos -E 'state-di[r]|nats:/[/]|postgres:/[/]|fleets-toke[n]|PRIVATE KE[Y]' {files}; true"
        ))
        .await;
    assert_eq!(found.stdout(), "state-dir\n", "only the runner's own argument");
}
