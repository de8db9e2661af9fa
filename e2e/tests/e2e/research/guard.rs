//! The address guard. The rig's namespace is given a public, a private and a link-local address, each with a listener
//! that counts connections, and its resolver is the fake one here.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::http::Uri;
use axum::serve::ListenerExt;
use serde_json::json;
use tokio::net::{TcpListener, UdpSocket};
use toolyard_e2e::web::{self, Web, reply};

use super::*;
use crate::assert_has;

const PUBLIC: Ipv4Addr = Ipv4Addr::new(93, 184, 216, 34);
const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 7);
const LINK_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 7, 7);

/// The records of the `count`th look-up of a name, for IPv4 or for IPv6.
fn records(name: &str, wants_v6: bool, count: usize) -> Vec<Vec<u8>> {
    let v4 = |addresses: &[Ipv4Addr]| addresses.iter().map(|address| address.octets().to_vec()).collect();
    let v6 = |address: Ipv6Addr| vec![address.octets().to_vec()];
    match (name, wants_v6) {
        ("public", false) => v4(&[PUBLIC]),
        ("private" | "wiki", false) => v4(&[PRIVATE]),
        ("link-local", false) => v4(&[LINK_LOCAL]),
        ("loopback", false) => v4(&[Ipv4Addr::LOCALHOST]),
        ("mixed", false) => v4(&[PRIVATE, PUBLIC]),
        ("changing", false) => v4(&[if count == 1 { PUBLIC } else { PRIVATE }]),
        ("mapped", true) => v6(PRIVATE.to_ipv6_mapped()),
        _ => Vec::new(),
    }
}

/// DNS as RFC 1035 has it, by a name's first label.
async fn resolve(socket: UdpSocket) {
    let (mut query, mut counts) = ([0; 512], HashMap::<_, usize>::new());
    while let Ok((_, asker)) = socket.recv_from(&mut query).await {
        let name = String::from_utf8_lossy(&query[13..][..query[12].into()]).into_owned();
        let question = &query[12..][..query[12..].iter().position(|byte| *byte == 0).unwrap() + 5];
        let kind = question[question.len() - 3];
        let count = counts.entry((name.clone(), kind)).and_modify(|count| *count += 1).or_insert(1);
        let found = records(&name, kind == 28, *count);
        let mut answer =
            [&query[..2], &[0x81, 0x80, 0, 1, 0, u8::try_from(found.len()).unwrap(), 0, 0, 0, 0], question].concat();
        for address in found {
            answer.extend(
                [0xC0, 12, 0, kind, 0, 1, 0, 0, 0, 0, 0, u8::try_from(address.len()).unwrap()]
                    .into_iter()
                    .chain(address),
            );
        }
        socket.send_to(&answer, asker).await.unwrap();
    }
}

/// Returns its count of connections.
async fn listen(address: Ipv4Addr) -> Arc<AtomicUsize> {
    let mut add = Command::new("ip");
    add.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin").args(["address", "add", &format!("{address}/32"), "dev", "lo"]);
    assert!(address.is_loopback() || add.status().unwrap().success());
    let answer = async |uri: Uri, headers: axum::http::HeaderMap| {
        let host = headers["host"].to_str().unwrap();
        let mut response = match (uri.path(), uri.query()) {
            ("/robots.txt", _) if host == "public.robots.test" => {
                reply(302, &[("location", "http://private.test/")], "")
            }
            ("/robots.txt", _) => web::status(404),
            (_, Some(target)) => reply(302, &[("location", target)], ""),
            _ => html(article(host)),
        };
        // So that each request needs a new look-up.
        response.headers_mut().insert("connection", "close".parse().unwrap());
        response
    };
    let connections = Arc::new(AtomicUsize::new(0));
    let counted = connections.clone();
    let listener =
        TcpListener::bind((address, 80)).await.unwrap().tap_io(move |_| _ = counted.fetch_add(1, Ordering::SeqCst));
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    connections
}

#[tokio::test]
async fn no_connection_is_tried_to_an_address_that_is_not_public() {
    assert!(std::env::var_os("TOOLYARD_E2E_NO_WAY_OUT").is_some(), "this needs the namespace that e2e/test.sh makes");
    tokio::spawn(resolve(UdpSocket::bind("127.0.0.1:53").await.unwrap()));
    let inside = [listen(PRIVATE).await, listen(LINK_LOCAL).await, listen(Ipv4Addr::LOCALHOST).await];
    let (public, connections_inside) =
        (listen(PUBLIC).await, || inside.each_ref().map(|count| count.load(Ordering::SeqCst)));
    let found = ["http://10.0.0.7/", "http://private.test/found", "http://public.test/found"].map(String::from);
    let provider = Web::searxng(move |_| found.to_vec()).await;
    let server = serve(&provider, &provider, &[("TOOLYARD_INTERNAL_HOSTS", "wiki.test")]).await;
    let client = &server.client;

    let spellings = "10.0.0.7 167772167 0xa000007 012.0.0.7 10.7 0x0a.0.0.07 10.0.0.7. %31%30.0.0.7 ①⓪.0.0.7 169.254.7.7 127.1 0 \
                     localhost a.LOCALHOST. [::1] [::ffff:10.0.0.7] [::ffff:a9fe:707] [64:ff9b::a00:7] [fe80::1]";
    let malformed = [
        "ftp://public.test/",
        "file:///etc/passwd",
        "http://public.test@10.0.0.7/",
        "http://public.test:8080/",
        "two words",
    ];
    let refused = spellings.split(' ').map(|host| (format!("http://{host}/"), "WEB_PRIVATE_ADDRESS"));
    for (url, code) in refused.chain(malformed.map(|url| (url.to_owned(), "WEB_INVALID_URL"))) {
        let urls = ["http://public.test/", &url];
        client.call("devbox_web_fetch", json!({ "urls": urls })).await.failed(code, &["urls[1]"]);
        let run = json!({ "task_id": "a", "operation_id": "b", "topic": "zebras", "urls": urls });
        client.call("devbox_web_research", run).await.failed(code, &["urls[1]"]);
    }
    assert_eq!(public.load(Ordering::SeqCst), 0, "one refused URL fails the whole call");

    let named = ["private", "link-local", "loopback", "mapped", "changing", "public.robots"]
        .map(|name| format!("http://{name}.test/"));
    let targets = ["private.test", "10.0.0.7", "0xa000007", "[::ffff:169.254.7.7]", "public.test/?http://localhost"];
    for url in named.into_iter().chain(targets.map(|target| format!("http://public.test/?http://{target}/"))) {
        let document = fetch(client, &url, json!({})).await;
        assert!(
            document["status"] == "invalid_url" && text(&document, "error").starts_with("WEB_PRIVATE_ADDRESS"),
            "{url}: {document}"
        );
    }
    let before = public.load(Ordering::SeqCst);
    assert_has!(fetch(client, "http://mixed.test/", json!({})).await, { "status": "ok" });
    assert_eq!(public.load(Ordering::SeqCst), before + 2);
    let coverage = completed(client, &submit(client, "found", json!({ "topic": "zebras" })).await).await;
    assert_has!(coverage, { "usable_sources": 1, "exclusion_counts": { "invalid_url": 1 } });
    assert_has!(coverage["providers"][0], { "results": 2, "dropped_results": 1 });
    assert_eq!(connections_inside(), [0, 0, 0]);

    assert_has!(fetch(client, "http://wiki.test/", json!({})).await, { "status": "ok" });
    assert_eq!(connections_inside(), [2, 0, 0], "the listeners do count, and a listed host is reached");
}
