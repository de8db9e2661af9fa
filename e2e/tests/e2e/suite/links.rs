use std::time::Duration;

use futures::{StreamExt, stream};
use rand::{RngCore, SeedableRng};
use reqwest::{Body, Method};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use toolyard_e2e::{Client, Server, free_port, until};

use crate::assert_has;
use crate::identity::rig::{assert_contains, header};

/// Answers with the request that it got, and after an upgrade echoes every byte.
const MIRROR: &str = r#"
import http.server, sys
class Mirror(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'
    def do_GET(self):
        if self.headers['upgrade']:
            self.wfile.write(b'HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n')
            while data := self.rfile.read1(65536):
                self.wfile.write(data)
            return
        body = f'{self.command} {self.path}\n{self.headers}'.encode() + self.rfile.read(int(self.headers['content-length'] or 0))
        self.send_response(302 if self.path == '/old' else 200)
        for name, value in [('Content-Length', len(body)), ('Set-Cookie', 'a=b'), ('Location', f'http://{self.headers["host"]}/new')]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
    do_POST = do_GET
server = http.server.ThreadingHTTPServer(('127.0.0.1', int(sys.argv[1])), Mirror)
print('listening', flush=True)
server.serve_forever()
"#;

async fn serve_mirror(client: &Client, port: u16) {
    client.write("mirror.py", MIRROR).await;
    let job = json!({ "command": format!("python3 mirror.py {port}"), "resource_class": "service" });
    client.await_output(&client.ok("devbox_exec_start", job).await.job_id(), "listening").await;
}

async fn status(client: &Client, url: &str) -> u16 {
    client.visit(Method::GET, url).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_file_goes_up_and_comes_down_unchanged() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client.patient();
    let mut content = vec![0; 5_000_001];
    rand::rngs::StdRng::seed_from_u64(1).fill_bytes(&mut content);
    let (path, hash) = ("in/new/é \"x\".html", hex::encode(Sha256::digest(&content)));
    let up = client.link("upload", json!({ "path": path })).await;
    let stored = client.visit(Method::PUT, &up).body(content.clone()).send().await.unwrap();
    assert_eq!(stored.json::<Value>().await.unwrap(), json!({ "bytes": content.len(), "sha256": hash }));
    assert!(
        client
            .sh("sha256sum in/new/*; rm -r in/new/.toolyard* 2> /dev/null && echo left; true")
            .await
            .starts_with(&hash)
    );
    assert_eq!(client.visit(Method::PUT, &up).body("again").send().await.unwrap().status(), 404);

    let down = client.link("download", json!({ "path": path })).await;
    let whole = client.visit(Method::GET, &down).send().await.unwrap();
    let version = header(&whole, "etag");
    assert_eq!(header(&whole, "content-disposition"), "attachment; filename*=UTF-8''%C3%A9%20%22x%22.html");
    assert_eq!(header(&whole, "content-type"), "application/octet-stream");
    assert!(whole.bytes().await.unwrap() == content);
    let resume = async || {
        client
            .visit(Method::GET, &down)
            .header("range", "bytes=4999000-")
            .header("if-range", &version)
            .send()
            .await
            .unwrap()
    };
    let rest = resume().await;
    assert_eq!(header(&rest, "content-range"), "bytes 4999000-5000000/5000001");
    assert_eq!(rest.bytes().await.unwrap(), content[4_999_000..]);
    client.write(path, "changed").await;
    assert_eq!(resume().await.text().await.unwrap(), "changed");
}

#[tokio::test]
async fn an_upload_that_is_cut_or_too_large_changes_nothing() {
    let server = Server::for_suite(&[("TOOLYARD_MAX_UPLOAD", "1000000")]).await;
    let client = &server.client;
    client.sh("echo before > f; chmod 750 f").await;
    let up = client.link("upload", json!({ "path": "f" })).await;
    let put = |body: Body| client.visit(Method::PUT, &up).body(body).send();
    let pieces = |count| stream::repeat_with(|| std::io::Result::Ok(vec![b'x'; 100_000])).take(count);
    let staged = async || client.sh("ls -A | grep -c toolyard; true").await == "1\n";
    tokio::select! {
        _ = put(Body::wrap_stream(pieces(2).chain(stream::pending()))) => panic!("it was answered"),
        () = async {
            until("the upload to begin", staged).await;
            client.workspace_job(json!({ "action": "fork", "name": "meanwhile" })).await;
        } => {}
    }
    assert_eq!(super::snapshots::sh_in(client, "meanwhile", "ls -A").await, "f\n");
    // A server that refuses early may close the connection before its answer is read.
    for too_large in [Body::wrap_stream(pieces(11)), vec![0; 1_000_001].into()] {
        assert!(put(too_large).await.map_or(true, |refusal| refusal.status() == 413));
    }
    let form = client.visit(Method::POST, &up).header("content-type", "multipart/form-data; boundary=x").body("--x--");
    assert_contains(&form.send().await.unwrap().text().await.unwrap(), "curl -T");
    let tail = client.visit(Method::PUT, &up).header("content-range", "bytes 6-9/10").body("6789");
    for no_whole_file in [tail, client.visit(Method::POST, &up)] {
        assert_eq!(no_whole_file.send().await.unwrap().status(), 400);
    }
    until("the pieces to go", async || client.sh("ls -A; cat f").await == "f\nbefore\n").await;
    assert_eq!(put(Body::wrap_stream(pieces(10))).await.unwrap().status(), 201);
    assert_eq!(client.sh("stat -c '%a %s' f").await, "750 1000000\n");
}

#[tokio::test]
async fn an_expired_revoked_altered_or_redirected_link_is_refused() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("mkdir real other; echo shared > real/f; echo private > other/f").await;
    let share = async |more: Value| {
        client
            .call(
                "devbox_share",
                crate::identity::rig::merged(json!({ "action": "download", "path": "real/f" }), &more),
            )
            .await
    };
    let url = |answer: &toolyard_e2e::Answer| answer.data()["url"].as_str().unwrap().to_owned();
    let (brief, revoked, kept) =
        (url(&share(json!({ "expires_seconds": 1 })).await), share(json!({})).await, url(&share(json!({})).await));
    assert_eq!(status(client, &url(&revoked)).await, 200);
    client.ok("devbox_share", json!({ "action": "revoke", "link_id": revoked.data()["link_id"] })).await;
    assert_eq!(status(client, &url(&revoked)).await, 404);
    until("the link to expire", async || status(client, &brief).await == 404).await;

    let (front, secret) = kept.strip_suffix("/f").unwrap().rsplit_once('/').unwrap();
    let altered = format!("{}{}", &secret[..47], if secret.ends_with('0') { '1' } else { '0' });
    for wrong in [altered.as_str(), &secret[..47], revoked.data()["link_id"].as_str().unwrap()] {
        assert_eq!(status(client, &format!("{front}/{wrong}/f")).await, 404);
    }
    let elsewhere = client.visit(Method::GET, &format!("{front}/{secret}/..%2Fother%2Ff")).send().await.unwrap();
    assert_eq!(elsewhere.text().await.unwrap(), "shared\n");
    assert_eq!(client.visit(Method::PUT, &kept).body("x").send().await.unwrap().status(), 405);

    let up = client.link("upload", json!({ "path": "real/f" })).await;
    client.sh("mv real was; ln -s other real").await;
    assert_eq!(status(client, &kept).await, 403);
    assert_eq!(client.visit(Method::PUT, &up).body("x").send().await.unwrap().status(), 403);
    assert_eq!(client.sh("cat other/f").await, "private\n");
    share(json!({ "path": "other" })).await.failed("NOT_A_FILE", &["tar"]);
    share(json!({ "path": "other/g" })).await.failed("ENOENT", &[]);

    let create = json!({ "action": "create", "name": "w" });
    client.ok("devbox_workspace", create.clone()).await;
    let into_w = client.link("upload", json!({ "workspace": "w", "path": "f" })).await;
    client.ok("devbox_workspace", json!({ "action": "delete", "name": "w" })).await;
    client.ok("devbox_workspace", create).await;
    assert_eq!(client.visit(Method::PUT, &into_w).body("x").send().await.unwrap().status(), 404);

    let trail = async || server.folder.printed(&["audit", "--json"], &[]).await;
    until("the audit entries", async || {
        trail().await.contains("link download") && trail().await.contains("PUT /share/")
    })
    .await;
    assert!(!trail().await.contains(&secret[..40]) && !server.process.log().contains(&secret[..40]));
}

#[tokio::test]
async fn a_port_is_previewed_under_a_name_of_its_own_until_its_link_is_revoked() {
    let server = Server::for_suite(&[]).await;
    let (client, port) = (&server.client, free_port());
    let made = client.ok("devbox_share", json!({ "action": "port", "port": port })).await;
    assert_has!(made.data(), { "listening": false });
    let url = made.data()["url"].as_str().unwrap();
    let (secret, host) = url.strip_prefix("http://").unwrap().split_once('.').unwrap();
    assert_eq!(host, format!("localhost:{}/", client.port));
    assert_eq!(status(client, url).await, 502);
    serve_mirror(client, port).await;

    // Under that name even the server's own routes are the program's.
    let request =
        client.visit(Method::POST, &format!("{url}mcp?a=b")).header("cookie", "CF_Authorization=theirs; own=1");
    let answer = request.header("cf-access-jwt-assertion", "theirs").body("the body").send().await.unwrap();
    assert_eq!(header(&answer, "set-cookie"), "a=b");
    let seen = answer.text().await.unwrap();
    assert!(seen.starts_with("POST /mcp?a=b\n") && seen.ends_with("the body") && !seen.contains("theirs"), "{seen}");
    assert!(
        !seen.contains(secret)
            && seen.contains(&format!("host: localhost:{port}\n"))
            && seen.contains("cookie: own=1\n"),
        "{seen}"
    );
    assert_eq!(
        header(&client.visit(Method::GET, &format!("{url}old")).send().await.unwrap(), "location"),
        format!("{url}new")
    );
    assert_eq!(status(client, &client.url(&format!("/share/{secret}/"))).await, 404);

    let mut socket = tokio::net::TcpStream::connect((client.host.as_str(), client.port)).await.unwrap();
    let upgrade =
        format!("GET / HTTP/1.1\r\nHost: {secret}.localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    socket.write_all(upgrade.as_bytes()).await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    assert!(head.starts_with(b"HTTP/1.1 101"));
    for byte in 0..20 {
        socket.write_u8(byte).await.unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), byte);
    }
    client.ok("devbox_share", json!({ "action": "revoke", "link_id": "all" })).await;
    assert_eq!(status(client, url).await, 404);
    tokio::time::timeout(Duration::from_secs(60), socket.read_u8()).await.expect("it stayed open").unwrap_err();
}

#[tokio::test]
async fn with_no_wildcard_a_preview_gets_no_origin_and_no_credential() {
    let mut server = Server::for_suite(&[("PUBLIC_BASE_URL", "https://tools.example.test")]).await;
    let (client, port) = (&server.client.clone(), free_port());
    serve_mirror(client, port).await;
    let url = client.link("port", json!({ "port": port })).await;
    assert!(url.starts_with("https://tools.example.test/share/"), "{url}");
    let request =
        client.visit(Method::GET, &format!("{url}old")).header("cookie", "session=theirs").header("origin", "null");
    let answer = request.bearer_auth("theirs").send().await.unwrap();
    let policy = header(&answer, "content-security-policy");
    assert!(
        policy.starts_with("sandbox ")
            && !policy.contains("same-origin")
            && !answer.headers().contains_key("set-cookie")
    );
    assert_eq!(header(&answer, "location"), format!("{url}new"));
    assert!(!answer.text().await.unwrap().contains("theirs"));

    server.process.stop().await;
    server.restart(&[("TOOLYARD_PREVIEW_URL", "https://*.previews.test")]).await;
    let named = client.link("port", json!({ "port": port })).await;
    assert!(named.ends_with(".previews.test/") && status(client, &named).await == 200, "{named}");
}
