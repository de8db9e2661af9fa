//! Floods of registrations, sign-ins and wrong tokens.

use reqwest::Method;
use serde_json::json;

use super::rig::{Reply, Team, header};

fn registration(team: &Team, address: &str) -> reqwest::RequestBuilder {
    let request = team.replicas[0].bare(Method::POST, "/register").header("x-forwarded-for", address);
    request.json(&json!({ "redirect_uris": ["https://flood.test/back"] }))
}

#[tokio::test]
async fn a_flood_from_many_addresses_evicts_no_client_in_use() {
    let team =
        Team::start("", &[("MCP_OAUTH_MAX_CLIENTS", "10"), ("TOOLYARD_CLIENT_ADDRESS_HEADER", "X-Forwarded-For")])
            .await;
    let (connected, signed_out, signing_in, idle) =
        (team.app().await, team.app().await, team.app().await, team.app().await);
    let tokens = connected.connect("ann", &[]).await;
    signed_out.revoke(signed_out.connect("ann", &[]).await.text("refresh_token")).await;
    let flood = async |round: u32| {
        let mut made = 0;
        for number in 0..60 {
            let reply = Reply::of(registration(&team, &format!("192.0.2.{}", round * 60 + number))).await;
            if reply.status == 201 {
                made += 1
            } else {
                reply.failed(429, "temporarily_unavailable", "MCP_OAUTH_MAX_CLIENTS")
            }
        }
        made
    };
    assert_eq!(flood(0).await, 6);

    // An hour later, one of them is in the middle of a sign-in.
    team.fleet.postgres.sql("UPDATE toolyard.clients SET used_at = used_at - interval '1 hour'").await;
    let mut browser = team.browser();
    let at_provider = browser.open(&signing_in.url(&[])).await;
    assert_eq!(flood(1).await, 7, "only the flood's own clients and the one that was never used made room");
    assert_eq!(team.fleet.postgres.sql("SELECT count(*) FROM toolyard.clients").await, "10");

    let consent = browser.request(at_provider.url, Some(&[("login", "bob")])).await;
    let code = signing_in.answer(&browser.decide(&consent, "allow").await, "code");
    for reply in [
        signing_in.exchange(&code, &[]).await,
        connected.refresh(&tokens, &[]).await,
        signed_out.connect("ann", &[]).await,
    ] {
        assert_eq!(reply.client(&team).status().await, 200);
    }
    team.browser().open(&idle.url(&[])).await.refused(400, "not registered");

    // One address that keeps a hoard fresh cannot keep others out.
    let hoard = "INSERT INTO toolyard.clients (id, metadata, address) SELECT n, '{}', '192.0.2.250' FROM generate_series(1, 101) n";
    team.fleet.postgres.sql(hoard).await;
    for (address, status) in [("192.0.2.250", 429), ("192.0.2.251", 201)] {
        assert_eq!(Reply::of(registration(&team, address)).await.status, status);
    }
}

#[tokio::test]
async fn one_address_is_limited_and_locks_out_nobody_who_has_a_token() {
    let team = Team::start("", &[("TOOLYARD_SIGN_IN_RATE", "8")]).await;
    let app = team.app().await;
    let (tokens, mut browser) = (app.connect("ann", &[]).await, team.browser());
    let at_provider = browser.open(&app.url(&[])).await;
    let authorize = app.url(&[]).replace(&team.base, "");
    // The header is not believed unless a setting says so.
    let floods: [&dyn Fn(u32) -> reqwest::RequestBuilder; 3] = [
        &|number| registration(&team, &format!("192.0.2.{number}")),
        &|_| team.front.bare(Method::GET, &authorize),
        &|_| app.request("/token", &[("grant_type", "refresh_token"), ("refresh_token", "a guess")]),
    ];
    for flood in floods {
        let mut limited = 0;
        for number in 0..60 {
            let response = flood(number).send().await.unwrap();
            if response.status() == 429 {
                assert!(header(&response, "retry-after").parse::<u32>().unwrap() > 0);
                assert!(response.text().await.unwrap().contains("TOOLYARD_SIGN_IN_RATE"));
                limited += 1;
            }
        }
        assert!(limited >= 35, "{limited}");
    }
    assert_eq!(
        team.fleet.postgres.sql("SELECT count(*) FROM toolyard.grants").await,
        "1",
        "a sign-in that is begun stores nothing"
    );
    assert_eq!(app.refresh(&tokens, &[]).await.client(&team).status().await, 200);
    let consent = browser.request(at_provider.url, Some(&[("login", "bob")])).await;
    assert_eq!(app.exchange(&app.answer(&browser.decide(&consent, "allow").await, "code"), &[]).await.status, 200);
}

#[tokio::test]
async fn a_flood_of_wrong_tokens_is_counted_and_fills_no_table() {
    let team = Team::start("", &[("MCP_AUTH_MODE", "demo-oauth")]).await;
    let (guesser, began) = (team.replicas[0].with_token("a guess"), std::time::Instant::now());
    for _ in 0..2000 {
        assert_eq!(guesser.status().await, 401);
    }
    let allowed = 610 + 10 * began.elapsed().as_secs();
    let count =
        |entry: &serde_json::Value| entry["detail"].as_str().unwrap().split(' ').next().unwrap().parse().unwrap_or(1);
    let mut entries = Vec::new();
    toolyard_e2e::until("every refusal to be accounted for", async || {
        entries = team.audit(&["--kind", "refusal"], 1).await;
        entries.iter().map(count).sum::<u64>() == 2000
    })
    .await;
    assert!(entries.iter().filter(|entry| entry["outcome"] == "invalid_token").count() as u64 <= allowed);
    assert!(team.fleet.gateway.log().lines().count() as u64 <= allowed + 30);
}

#[tokio::test]
async fn oversized_and_malformed_requests_are_refused_by_name() {
    let team = Team::start("", &[]).await;
    let register = async |body: String| Reply::of(team.front.bare(Method::POST, "/register").body(body)).await;
    register("x".repeat(40_000)).await.failed(400, "invalid_request", "32768 bytes");
    register("[".repeat(5000)).await.failed(400, "invalid_client_metadata", "JSON");
    register("[]".to_owned()).await.failed(400, "invalid_client_metadata", "object");
    let metadata = json!({ "redirect_uris": ["https://app.test/b"], "token_endpoint_auth_method": "tls_client_auth" });
    register(metadata.to_string()).await.failed(400, "invalid_client_metadata", "token_endpoint_auth_method");
    let named = register(
        json!({ "redirect_uris": ["https://app.test/b"], "client_name": "a\u{0}\u{202E}b".repeat(500) }).to_string(),
    )
    .await;
    assert!(named.text("client_name").starts_with("a  ba") && named.text("client_name").chars().count() == 81);

    let app = team.app().await;
    team.browser().open(&app.url(&[("state", &"s".repeat(2000))])).await.refused(400, "1500 bytes");
    team.browser().open(&app.url(&[("client_id", "a\0b")])).await.refused(400, "NUL");
    let long = "s".repeat(1500);
    assert_eq!(team.browser().approve(&app.url(&[("state", &long)]), "ann").await.param("state"), long);
}
