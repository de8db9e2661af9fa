//! Links in Chromium, with Vite as the development server.

use serde_json::json;
use toolyard_e2e::{Client, Server, clients_folder, free_port, within};

const PAGE: &str = "<!doctype html><h1></h1><script type=module src=/main.js></script>";
const SCRIPT: &str = "document.querySelector('h1').textContent = 'first'; import.meta.hot.accept();";

async fn in_chromium(server: &Server, arguments: &[&str]) {
    let chromium = toolyard_e2e::chromium();
    let mut browser = server.folder.program("links.ts", &[&[chromium.as_str()], arguments].concat());
    within(std::time::Duration::from_mins(3), "the browser", async || browser.has_exited().then_some(()).ok_or(()))
        .await;
    assert!(browser.exit().await.success(), "{}", browser.log());
}

async fn serve(client: &Client, command: &str, port: u16, ready: &str) -> String {
    let job = client.ok("devbox_exec_start", json!({ "command": command, "resource_class": "service" })).await.job_id();
    client.await_output(&job, ready).await;
    client.link("port", json!({ "port": port })).await
}

#[tokio::test]
async fn chromium_opens_a_development_server_and_gets_its_updates_by_websocket() {
    let server = Server::start(&[]).await;
    let (client, port, programs) = (&server.client, free_port(), clients_folder().display().to_string());
    client.write("index.html", PAGE).await;
    client.write("main.js", SCRIPT).await;
    let url = serve(
        client,
        &format!("'{programs}/bin/node' '{programs}/node/node_modules/.bin/vite' --port {port}"),
        port,
        "ready in",
    )
    .await;
    in_chromium(&server, &["preview", &url, &client.sh("printf %s \"$PWD/main.js\"").await, &client.url("")]).await;
}

#[tokio::test]
async fn under_the_servers_own_name_nothing_shared_has_its_origin() {
    let server = Server::start(&[("PUBLIC_BASE_URL", "http://git.1.test")]).await;
    let (client, port) = (&server.client, free_port());
    client.write("index.html", &PAGE.replace("/main", "./main")).await;
    client.write("main.js", "document.querySelector('h1').textContent = window.origin").await;
    let preview = serve(client, &format!("python3 -u -m http.server --bind 127.0.0.1 {port}"), port, "Serving").await;
    let links = [
        preview,
        client.link("download", json!({ "path": "index.html" })).await,
        client.link("upload", json!({ "path": "<b>sent" })).await,
    ];
    let links = links.map(|link| link.replace("http://git.1.test", &client.url("")));
    in_chromium(&server, &["own-name", &links[0], &links[1], &links[2]]).await;
    assert_eq!(client.sh("cat '<b>sent'").await, "from a browser");
}
