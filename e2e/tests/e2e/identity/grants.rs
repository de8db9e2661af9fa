//! Consent, codes, refreshes and revocation.

use std::time::{Duration, Instant};

use futures::future::join_all;
use reqwest::Method;
use serde_json::json;
use toolyard_e2e::{Line, Postgres, Proxy, until};

use super::rig::{App, Reply, TRUSTED_MEMBERS, Team, assert_contains, header};
use crate::assert_has;

const DEMO: &[(&str, &str)] = &[("MCP_AUTH_MODE", "demo-oauth")];

#[tokio::test]
async fn tokens_and_a_sign_in_that_is_under_way_survive_a_restart() {
    let mut team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let app = team.app().await;
    let (tokens, mut browser) = (app.connect("ann", &[]).await, team.browser());
    let job = tokens.client(&team).start_job("echo kept").await;
    let (at_provider, id, redirect) = (browser.open(&app.url(&[])).await, app.id, app.redirect);
    team.fleet.postgres.kill().await;
    team.fleet.postgres.restart().await;
    team.restart_gateways(&[]).await;

    let app = App::published(&team, &id, &redirect);
    assert_has!(tokens.client(&team).finished(&job).await, { "status": "succeeded" });
    assert_eq!(app.refresh(&tokens, &[]).await.client(&team).status().await, 200);
    let consent = browser.request(at_provider.url, Some(&[("login", "bob")])).await;
    let code = app.answer(&browser.decide(&consent, "allow").await, "code");
    assert_eq!(app.exchange(&code, &[]).await.client(&team).status().await, 200);
}

#[tokio::test]
async fn a_code_works_once_for_its_own_client_redirect_and_verifier() {
    let team = Team::start("", &[]).await;
    let app = team.app().await;
    let code = app.code("ann", &[]).await;
    app.exchange(&code, &[("code_verifier", &"a".repeat(43))]).await.failed(400, "invalid_grant", "code_verifier");
    app.exchange(&code, &[("code_verifier", "")]).await.failed(400, "invalid_request", "code_verifier");
    app.exchange(&code, &[("redirect_uri", "http://127.0.0.1:9/back")]).await.failed(
        400,
        "invalid_grant",
        "redirect_uri",
    );
    app.exchange(&code, &[("grant_type", "password")]).await.failed(400, "unsupported_grant_type", "");
    app.exchange("", &[("grant_type", "refresh_token"), ("refresh_token", &code)]).await.failed(
        400,
        "invalid_grant",
        "",
    );
    team.app().await.exchange(&code, &[]).await.failed(400, "invalid_grant", "another client");
    assert!(team.all_answer(&code, 401).await);

    let tokens = app.exchange(&code, &[]).await;
    assert!(team.all_answer(tokens.access(), 200).await && team.all_answer(tokens.text("refresh_token"), 401).await);
    app.exchange(&code, &[]).await.failed(400, "invalid_grant", "used before");
    team.await_refusal(tokens.access()).await;
    app.refresh(&tokens, &[]).await.failed(400, "invalid_grant", "revoked");

    let code = app.code("ann", &[]).await;
    let racing = join_all((0..10).map(|_| app.exchange(&code, &[]))).await;
    assert_eq!(racing.iter().filter(|reply| reply.status == 200).count(), 1);

    let code = app.code("ann", &[]).await;
    team.fleet.postgres.sql("UPDATE toolyard.secrets SET expires_at = expires_at - interval '10 minutes'").await;
    app.exchange(&code, &[]).await.failed(400, "invalid_grant", "expired");
}

#[tokio::test]
async fn parallel_refreshes_succeed_but_a_later_replay_ends_the_grant() {
    let team = Team::start("", &[]).await;
    let app = team.app().await;
    let first = app.connect("ann", &[]).await;
    let siblings = join_all((0..6).map(|_| app.refresh(&first, &[]))).await;
    for tokens in &siblings {
        assert_eq!(tokens.client(&team).status().await, 200);
    }
    // Whichever of them the client kept works.
    let latest = app.refresh(&siblings[3], &[]).await;
    assert_ne!(latest["refresh_token"], siblings[3]["refresh_token"]);
    team.fleet.postgres.sql("UPDATE toolyard.grants SET rotated_at = rotated_at - interval '30 s'").await;
    app.refresh(&siblings[1], &[]).await.failed(400, "invalid_grant", "used before");
    team.await_refusal(latest.access()).await;
    app.refresh(&latest, &[]).await.failed(400, "invalid_grant", "revoked");

    // The grace covers only the last rotation.
    let first = app.connect("ann", &[]).await;
    let third = app.refresh(&app.refresh(&first, &[]).await, &[]).await;
    app.refresh(&first, &[]).await.failed(400, "invalid_grant", "used before");
    team.await_refusal(third.access()).await;
    let replays = team.audit(&["--tool", "POST /token", "--user", "ann@example.com"], 2).await;
    assert_has!(replays[0], { "kind": "refusal", "outcome": "invalid_grant", "client": app.id });
}

#[tokio::test]
async fn a_refresh_never_widens_and_a_challenge_names_all_that_is_needed() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let (app, reading) = (team.app().await, "mcp:devbox:read mcp:host:read");
    let tokens = app.connect("ann", &[("scope", reading)]).await;
    for wider in ["mcp:tools", "mcp:devbox:exec", "mcp:devbox:read mcp:admin"] {
        app.refresh(&tokens, &[("scope", wider)]).await.failed(400, "invalid_scope", "cannot widen");
    }
    let narrow = app.refresh(&tokens, &[("scope", "mcp:devbox:read offline_access")]).await;
    assert_has!(narrow, { "scope": "mcp:devbox:read" });
    assert_eq!(narrow.client(&team).attempt("/mcp", "host_status", &json!({})).await.status(), 403);
    let tokens = app.refresh(&narrow, &[]).await;
    assert_has!(tokens, { "scope": reading });

    let refusal = tokens.client(&team).attempt("/mcp/core", "devbox_exec", &json!({ "command": "touch made" })).await;
    let needed = "mcp:devbox:read mcp:devbox:exec mcp:host:read mcp:host:exec";
    let pointer = team.front.url("/.well-known/oauth-protected-resource/mcp/core");
    assert_eq!(refusal.status(), 403);
    assert_eq!(
        header(&refusal, "www-authenticate"),
        format!("Bearer resource_metadata=\"{pointer}\", error=\"insufficient_scope\", scope=\"{needed}\"")
    );
    assert_eq!(app.connect("ann", &[("scope", needed)]).await.client(&team).sh("ls").await, "");
}

#[tokio::test]
async fn only_a_listed_redirect_is_ever_sent_anything() {
    let team = Team::start("", &[]).await;
    let app =
        App::register(&team, &json!({ "redirect_uris": ["https://app.test/back", "http://localhost:5/back"] })).await;
    let unlisted = [
        "https://app.test/back/more",
        "https://app.test/back?to=other",
        "https://app.test/back#part",
        "https://app.test:8443/back",
        "https://app.test.other.test/back",
        "https://app.test@other.test/back",
        "http://app.test/back",
        "http://localhost:5/other",
        "http://localhost.other.test:5/back",
        "javascript:alert(1)",
    ];
    for redirect in unlisted {
        team.browser()
            .open(&app.returning_to(redirect).url(&[("response_type", "token")]))
            .await
            .refused(400, "not one that this client lists");
    }
    team.browser().open(&app.url(&[("client_id", "nobody")])).await.refused(400, "not registered");
    team.browser()
        .open(&format!("{}&redirect_uri=https://other.test/", app.url(&[])))
        .await
        .refused(400, "given twice");
    let mistakes = [
        (("response_type", "token"), "unsupported_response_type"),
        (("code_challenge", ""), "invalid_request"),
        (("code_challenge_method", "plain"), "invalid_request"),
    ];
    for (change, error) in mistakes {
        assert_eq!(app.answer(&team.browser().open(&app.url(&[change])).await, "error"), error);
    }

    let register = async |uris: &[&str]| {
        Reply::of(team.front.bare(Method::POST, "/register").json(&json!({ "redirect_uris": uris }))).await
    };
    let unacceptable = [
        "http://app.test/back",
        "javascript:alert(1)",
        "cursor://other/oauth/callback",
        "https://app.test/#a",
        "/back",
    ];
    register(&unacceptable).await.failed(400, "invalid_redirect_uri", "https, loopback");
    assert_has!(register(&[unacceptable[0], "https://app.test/back"]).await, { "redirect_uris": ["https://app.test/back"] });
}

#[tokio::test]
async fn consent_counts_only_from_its_own_page_and_browser_and_once() {
    let team = Team::start("", &[("TOOLYARD_ALLOWED_ORIGINS", "https://allowed.test")]).await;
    let (app, mut browser) = (team.app().await, team.browser());
    let consent = browser.sign_in(&app.url(&[]), "ann").await;
    assert_contains(consent.headers["content-security-policy"].to_str().unwrap(), "frame-ancestors 'none'");
    assert!(
        consent.text().contains("mcp:devbox:exec") && !consent.text().contains("mcp:host"),
        "it shows what the role has"
    );
    let foreign = [
        ("origin", "https://other.test"),
        ("origin", "https://allowed.test"),
        ("origin", "http://127.0.0.1:9"),
        ("origin", "null"),
        ("sec-fetch-site", "same-site"),
    ];
    for (name, value) in foreign {
        browser.headers = vec![(name, value.to_owned())];
        browser.decide(&consent, "allow").await.refused(403, "another origin");
    }
    team.browser().decide(&consent, "allow").await.refused(400, "expired or has been answered");
    browser.headers = vec![("origin", "null".to_owned()), ("sec-fetch-site", "same-origin".to_owned())];
    let cookies = browser.cookies.clone();
    let dropped = app.answer(&browser.decide(&consent, "allow").await, "code");
    // A double click: the browser drops the first answer and follows the second.
    browser.cookies.clone_from(&cookies);
    let followed = app.answer(&browser.decide(&consent, "allow").await, "code");
    assert_eq!((app.exchange(&dropped, &[]).await.status, app.exchange(&followed, &[]).await.status), (400, 200));
    browser.cookies = cookies;
    browser.decide(&consent, "allow").await.refused(400, "has been answered");

    // The provider remembers the person by now, and Toolyard still asks.
    browser.headers.clear();
    let again = browser.open(&app.url(&[])).await;
    assert_eq!(app.answer(&browser.decide(&again, "deny").await, "error"), "access_denied");

    // Someone else's half-finished sign-in cannot be finished in this browser.
    let mut stranger = team.browser();
    let at_provider = stranger.open(&app.url(&[])).await;
    stranger.ports.retain(|port| *port != team.front.port);
    let callback = stranger.request(at_provider.url, Some(&[("login", "bob")])).await;
    browser.open(callback.url.as_str()).await.refused(400, "another browser");
}

#[tokio::test]
async fn a_revoked_token_stops_on_every_replica_even_one_that_is_cut_off_from_postgres() {
    let team = Team::start("", &[]).await;
    let relay = Proxy::to(team.fleet.postgres.port).await;
    let (_gateway, third) = team.fleet.another_gateway(&[("DATABASE_URL", &Postgres::url_at(relay.port))]).await;
    let app = team.app().await;
    let [by_client, by_operator, by_hand, kept] = [
        app.connect("ann", &[]).await,
        app.connect("ann", &[]).await,
        app.connect("bob", &[]).await,
        app.connect("cy", &[]).await,
    ];
    let api = team.fleet.client_of(&["service:ci"]).await.token.unwrap();
    let timed = async |token: &str, revoke: futures::future::LocalBoxFuture<'_, ()>| {
        assert!(team.all_answer(token, 200).await);
        revoke.await;
        let began = Instant::now();
        team.await_refusal(token).await;
        assert!(began.elapsed() < Duration::from_secs(5));
    };
    timed(by_client.access(), Box::pin(app.revoke(by_client.access()))).await;
    let listed = team.fleet.rows(&["token", "list", "ann@example.com"]).await;
    let revoke = async |id: &str| drop(team.fleet.operate(&["token", "revoke", id]).await);
    timed(by_operator.access(), Box::pin(revoke(listed[1]["id"].as_str().unwrap()))).await;
    timed(&api, Box::pin(revoke(&api))).await;
    // With no gateway to announce it, each finds out for itself.
    let sql = "UPDATE toolyard.principals SET disabled_at = now() WHERE name = 'bob@example.com'";
    timed(by_hand.access(), Box::pin(async { drop(team.fleet.postgres.sql(sql).await) })).await;
    assert_eq!(app.refresh(&by_client, &[]).await.status, 200, "revoking an access token leaves its grant");
    team.app().await.revoke(kept.access()).await;

    let third = third.with_token(kept.access());
    assert_eq!(third.status().await, 200, "another client cannot revoke it");
    relay.set(Line::Broken);
    assert_eq!(third.status().await, 200);
    app.revoke(kept.access()).await;
    until("the cut-off replica to stop taking the token", async || third.status().await == 503).await;
}

#[tokio::test]
async fn an_access_token_expires_and_an_outage_makes_no_client_discard_one() {
    let mut team = Team::start(TRUSTED_MEMBERS, &[("TOOLYARD_ACCESS_TOKEN_LIFETIME", "5s")]).await;
    let app = team.app().await;
    let tokens = app.connect("ann", &[]).await;
    assert!(team.all_answer(tokens.access(), 200).await);
    team.await_refusal(tokens.access()).await;
    let refusal = tokens.client(&team).attempt("/mcp", "devbox_status", &json!({})).await;
    assert_contains(&header(&refusal, "www-authenticate"), "it has expired");

    let (id, redirect) = (app.id, app.redirect);
    let (seen, unseen) = (team.fleet.client_of(&["service:a"]).await, team.fleet.client_of(&["service:b"]).await);
    seen.sh("true").await;
    team.fleet.postgres.kill().await;
    assert_eq!((seen.sh("echo on").await.as_str(), unseen.status().await), ("on\n", 503));
    App::published(&team, &id, &redirect).refresh(&tokens, &[]).await.failed(
        503,
        "temporarily_unavailable",
        "database",
    );
    team.fleet.postgres.restart().await;
    assert_eq!(App::published(&team, &id, &redirect).refresh(&tokens, &[]).await.status, 200);
}

#[tokio::test]
async fn no_secret_is_stored_or_logged() {
    let team = Team::start("", &[("TOOLYARD_LOG", "debug")]).await;
    let app = App::register(&team, &json!({ "redirect_uris": ["https://app.test/back"] })).await;
    let code = app.code("ann", &[]).await;
    let tokens = app.exchange(&code, &[]).await;
    let api = team.fleet.client_of(&["service:ci"]).await.token.unwrap();
    assert!(team.all_answer(tokens.access(), 200).await && team.all_answer(&api, 200).await);
    app.exchange(&code, &[("code_verifier", "wrong")]).await.failed(400, "invalid_grant", "");
    team.fleet.operate(&["token", "revoke", &api]).await;
    team.audit(&["--tool", "token revoke"], 1).await;
    let tables = ["principals", "clients", "grants", "secrets", "audit"]
        .map(|table| format!("SELECT t::text FROM toolyard.{table} t"));
    let kept = team.fleet.postgres.sql(&tables.join(" UNION ALL ")).await + &team.gateway_logs();
    assert_contains(&kept, &app.id);
    for secret in [&app.secret, &code, tokens.access(), tokens.text("refresh_token"), &api, "the provider's secret"] {
        assert!(!kept.contains(&secret[4..]) && !kept.contains(&hex::encode(secret)), "{secret}");
    }
}

#[tokio::test]
async fn rotating_the_signing_key_loses_no_sign_in_unless_asked_to() {
    let team = Team::start("", &[]).await;
    let app = team.app().await;
    let tokens = app.connect("ann", &[]).await;
    for (flags, survives) in [(&[][..], true), (&["--discard-old"], false)] {
        let mut browser = team.browser();
        let at_provider = browser.open(&app.url(&[])).await;
        team.fleet.operate(&[&["key", "rotate"], flags].concat()).await;
        let page = browser.request(at_provider.url, Some(&[("login", "bob")])).await;
        assert_eq!(page.status, if survives { 200 } else { 400 }, "{}", page.text());
        assert_eq!(app.connect("bob", &[]).await.status, 200);
    }
    assert!(team.all_answer(tokens.access(), 200).await);
}

#[tokio::test]
async fn the_demo_approves_anyone_as_the_operator_and_its_tokens_die_with_the_mode() {
    let mut team = Team::start("", DEMO).await;
    let app = team.app().await;
    let code = app.answer(&team.browser().open(&app.url(&[("scope", "mcp:devbox:exec")])).await, "code");
    let client = app.exchange(&code, &[]).await.client(&team);
    assert!(client.sh("pwd").await.ends_with("/workspace\n"), "the one principal needs no host scope");
    assert_eq!(client.status().await, 403);
    let root = team.front.bare(Method::GET, "/").send().await.unwrap().json::<serde_json::Value>().await.unwrap();
    assert_has!(root["oauth"], { "issuer": team.base });

    team.restart_gateways(&[("MCP_AUTH_MODE", "oidc")]).await;
    assert_eq!(client.status().await, 401);
    assert!(team.all_answer(toolyard_e2e::Fleet::TOKEN, 401).await, "the operator's token is only for the token mode");
}
