//! Manners towards sites, the cache, and the shape of a fetch's reply.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use toolyard_e2e::web::{self, Web, reply};
use toolyard_e2e::{Fleet, until};

use super::*;
use crate::assert_has;

const RULES: &str = "\u{FEFF}User-agent: *\r\nDisallow: /\r\n\r\nUser-agent: toolyard\r\nDisallow: /private\r\nAllow: /private/open\r\nDisallow: /*.cgi$\r\n";

#[tokio::test]
async fn robots_txt_is_obeyed_at_every_step_and_one_that_cannot_be_read_forbids_all() {
    let web = Web::start(6, |visit| {
        ready(match (visit.origin, visit.path.as_str()) {
            (0, "/robots.txt") | (4, "/rules") => reply(200, &[], RULES),
            (1, "/robots.txt") => web::status(503),
            (2, "/robots.txt") => web::status(403),
            (3, "/robots.txt") => web::status(429),
            (4, "/robots.txt") => reply(301, &[("location", "/rules")], ""),
            (5, "/robots.txt") => reply(200, &[], "\u{FEFF}User-agent: *\nDisallow: /"),
            (2, "/hop") => reply(302, &[("location", &visit.url(0, "/private/hop"))], ""),
            _ => any_article(&visit),
        })
    })
    .await;
    let server = serve(&web, &web, &[("TOOLYARD_CONTACT", "team@example.com")]).await;
    let cases = [
        (0, "/public", "ok"),
        (0, "/private/x", "robots_disallowed"),
        (0, "/private/open", "ok"),
        (0, "/run.cgi", "robots_disallowed"),
        (0, "/run.cgi.html", "ok"),
        (1, "/a", "robots_unavailable"),
        (2, "/a", "ok"),
        (2, "/hop", "robots_disallowed"),
        (3, "/a", "rate_limited"),
        (4, "/private/x", "robots_disallowed"),
        (5, "/a", "robots_disallowed"),
    ];
    let answer = server
        .client
        .ok("devbox_web_fetch", json!({ "urls": cases.map(|(origin, path, _)| web.url(origin, path)) }))
        .await;
    for ((origin, path, status), document) in cases.iter().zip(answer.data()["documents"].as_array().unwrap()) {
        assert_eq!(document["status"], *status, "{document}");
        let was_asked = web.visits_to(path).iter().any(|visit| visit.origin == *origin);
        assert_eq!(was_asked, *status == "ok" || *path == "/hop", "{origin} {path}");
    }
    assert_has!(answer.data(), { "returned_documents": 11, "usable_documents": 4, "unavailable_documents": 7 });
    assert!(web.visits_to("/private/hop").is_empty());
    assert_eq!(web.visits_to("/robots.txt").len(), 6);
    let agent = web.visits()[0].header("user-agent").to_owned();
    assert!(agent.starts_with("Toolyard/") && agent.ends_with("(mailto:team@example.com)"), "{agent}");
}

#[tokio::test]
async fn an_origin_gets_one_request_at_a_time_and_the_pauses_that_it_asks_for() {
    let (now, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    let web = Web::start(4, move |visit| {
        let (now, most) = (now.clone(), most.clone());
        async move {
            match (visit.origin, visit.path.as_str()) {
                (0, _) => {
                    most.fetch_max(now.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    now.fetch_sub(1, Ordering::SeqCst);
                    any_article(&visit)
                }
                (1, "/robots.txt") => reply(200, &[], "User-agent: *\nCrawl-delay: 60"),
                (2, "/soon") if visit.earlier == 0 => reply(503, &[("retry-after", "1")], ""),
                (3, "/late") => reply(429, &[("retry-after", "Fri, 31 Dec 2100 23:59:59 GMT")], ""),
                _ => any_article(&visit),
            }
        }
    })
    .await;
    let fleet = Fleet::start(&with(&settings_for(&web, &web), &[])).await;
    let (client, mut research) = (&fleet.client, fleet.research().await);
    let urls: Vec<_> = (0..8).map(|index| web.url(0, &format!("/{index}"))).collect();
    assert_has!(client.ok("devbox_web_fetch", json!({ "urls": urls })).await.data(), { "usable_documents": 8 });
    assert_eq!(seen.load(Ordering::SeqCst), 1);
    assert_has!(fetch(client, &web.url(1, "/first"), json!({})).await, { "status": "ok" });
    assert_has!(fetch(client, &web.url(2, "/soon"), json!({})).await, { "status": "ok", "request_attempts": 2 });
    assert!(web.visits_to("/soon")[1].at - web.visits_to("/soon")[0].at >= Duration::from_millis(990));
    assert_has!(fetch(client, &web.url(3, "/late"), json!({})).await, { "status": "rate_limited", "http_status": 429, "request_attempts": 1 });

    research.kill();
    let _another = fleet.research().await;
    for origin in [1, 3] {
        assert_has!(fetch(client, &web.url(origin, "/next"), json!({})).await, { "status": "rate_limited", "request_attempts": 0 });
    }
    assert!(web.visits_to("/next").is_empty());
}

#[tokio::test]
async fn a_copy_is_revalidated_or_used_as_it_is_on_any_replica_and_the_cache_is_bounded() {
    const DATE: &str = "Mon, 01 Jan 2024 00:00:00 GMT";
    let web = Web::start(1, |visit| {
        let page = |name, header| reply(200, &[("content-type", "text/html"), header], article(name));
        ready(match visit.path.as_str() {
            "/tagged" if visit.earlier >= 3 => page("changed", ("etag", "\"2\"")),
            "/tagged" if visit.header("if-none-match") == "\"1\"" => web::status(304),
            "/tagged" => page("tagged", ("etag", "\"1\"")),
            "/dated" if visit.header("if-modified-since") == DATE => web::status(304),
            "/dated" => page("dated", ("last-modified", DATE)),
            "/moved" => reply(301, &[("location", "/dated")], ""),
            "/unkept" => page("unkept", ("cache-control", "No-Store")),
            _ => any_article(&visit),
        })
    })
    .await;
    let fleet = Fleet::start(&with(&settings_for(&web, &web), &[("TOOLYARD_MAINTENANCE_SECONDS", "1")])).await;
    let (client, mut research) = (&fleet.client, fleet.research().await);
    let get =
        async |path: &str, max_age: u32| fetch(client, &web.url(0, path), json!({ "max_age_seconds": max_age })).await;
    let first = get("/tagged", 0).await;
    assert_has!(first, { "cache_status": "network" });
    research.kill();
    let mut research = fleet.research().await;
    for _ in 0..2 {
        let (excerpt, time) = (&first["excerpt"], &first["retrieved_at"]);
        assert_has!(get("/tagged", 0).await, { "cache_status": "revalidated", "excerpt": excerpt, "retrieved_at": time, "decoded_bytes": 0 });
    }
    assert_has!(get("/tagged", 600).await, { "cache_status": "fresh_cache", "request_attempts": 0, "content_sha256": first["content_sha256"] });
    assert_has!(get("/tagged", 0).await, { "cache_status": "network", "title": "changed" });
    assert_has!(get("/moved", 0).await, { "url": web.url(0, "/dated"), "requested_url": web.url(0, "/moved"), "http_last_modified": DATE });
    assert_has!(get("/moved", 0).await, { "cache_status": "revalidated" });
    for _ in 0..2 {
        assert_has!(get("/unkept", 600).await, { "cache_status": "network" });
    }
    let pages = "SELECT count(*) FROM toolyard.research_cache WHERE length(value) > 0";
    assert_eq!(fleet.postgres.sql(pages).await, "2");
    research.kill();
    research.restart(&[("TOOLYARD_WEB_CACHE_BYTES", "3kb")]);
    until("the cache to shrink", async || fleet.postgres.sql(pages).await == "1").await;
}

#[tokio::test]
async fn a_challenge_or_a_refusal_is_reported_as_that_and_not_asked_again() {
    let web = Web::start(1, |visit| {
        ready(match visit.path.as_str() {
            "/marked" => reply(403, &[("cf-mitigated", "challenge")], ""),
            "/captcha" => reply(503, &[], "<div class=g-reCAPTCHA></div>"),
            "/quiet" => html("<title>Just a moment...</title><p>Enable JavaScript and cookies to continue"),
            "/about" => html(
                article("about").replace("</article>", &"<p>Sites ask you to verify you are human.</p>".repeat(30)),
            ),
            "/closed" => web::status(403),
            "/script" => html("<title>App</title><div id=root></div><script src=app.js></script>"),
            _ => web::status(404),
        })
    })
    .await;
    let server = serve(&web, &web, &[]).await;
    let challenges = ["/marked", "/captcha", "/quiet"].map(|path| (path, "challenge_required"));
    let others =
        [("/about", "ok"), ("/closed", "access_blocked"), ("/script", "insufficient_text"), ("/gone", "unavailable")];
    for (path, status) in challenges.into_iter().chain(others) {
        assert_has!(fetch(&server.client, &web.url(0, path), json!({})).await, { "status": status });
        assert_eq!(web.visits_to(path).len(), 1, "{path}");
    }
}

#[tokio::test]
async fn a_reply_keeps_to_max_chars_names_what_it_left_out_and_can_be_read_on() {
    let web = Web::start(1, |visit| ready(web::document(&visit.path))).await;
    let server = serve(&web, &web, &[]).await;
    let urls = ["/postgresql/limits.html", "/postgresql/limits.html#end", "/python/gc.html", "/python/json.html"]
        .map(|path| web.url(0, path));
    let asked = json!({ "urls": urls, "max_chars": 4000, "excerpt_chars": 8000, "max_age_seconds": 600 });
    let cut = server.client.ok("devbox_web_fetch", asked.clone()).await;
    assert_has!(cut.data(), { "requested_urls": 4, "unique_urls": 3, "remaining_url_indexes": [2, 3], "output_truncated": true });
    assert!(
        cut.data().to_string().encode_utf16().count() <= 4000 && cut.summary().contains("max_chars"),
        "{}",
        cut.text
    );
    let all = server.client.ok("devbox_web_fetch", merged(asked, json!({ "max_chars": 64000 }))).await;
    assert_has!(all.data(), { "returned_documents": 3, "output_truncated": false });
    assert_has!(all.data()["documents"][2], { "request_index": 3 });

    let (described, mut whole) = (&all.data()["documents"][1], String::new());
    while whole.len() < number(described, "text_bytes") {
        whole.push_str(text(
            &fetch(&server.client, &urls[2], json!({ "text_offset": whole.len(), "max_age_seconds": 600 })).await,
            "excerpt",
        ));
    }
    assert_eq!(hex::encode(Sha256::digest(&whole)), described["content_sha256"]);
    assert_verbatim(
        &whole,
        &fetch(&server.client, &urls[2], json!({ "query": "freeze before fork", "excerpt_chars": 200 })).await,
    );
    assert_has!(fetch(&server.client, &urls[2], json!({ "text_offset": 1_000_000 })).await, { "excerpt": "", "excerpt_end": whole.len() });
}
