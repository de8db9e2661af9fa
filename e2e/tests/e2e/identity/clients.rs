//! The habits of ChatGPT, Claude, Claude Code, Cursor and VS Code, as their makers document them. A loopback site stands
//! in for the ones that publish a document, and no redirect to them is followed.

use reqwest::Method;
use serde_json::{Value, json};
use toolyard_e2e::Folder;

use super::rig::{App, Key, Reply, Site, TRUSTED_MEMBERS, Team, VERIFIER, assert_contains, header, merged, now};
use crate::assert_has;

const CHATGPT_CALLBACK: &str = "https://chatgpt.com/connector_platform_oauth_redirect";
const CLAUDE_CALLBACK: &str = "https://claude.ai/api/mcp/auth_callback";

async fn team_and_site() -> (Team, Site) {
    let folder = Folder::default();
    let site = Site::start(&folder).await;
    (Team::start_in(folder, TRUSTED_MEMBERS, &[Site::TRUST, ("TOOLYARD_INTERNAL_HOSTS", "localhost")]).await, site)
}

fn publish(site: &Site, path: &str, metadata: Value) -> String {
    site.publish(path, &merged(json!({ "client_id": site.url(path), "client_name": "Published" }), &metadata))
}

fn signed(assertion: &str) -> [(&str, &str); 3] {
    [
        ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
        ("client_assertion", assertion),
        ("client_id", ""),
    ]
}

async fn assert_works(app: &App<'_>, changes: &[(&str, &str)]) {
    let refreshed = app.refresh(&app.connect("ann", changes).await, &[]).await;
    assert_eq!(refreshed.client(app.team).sh("echo hello").await, "hello\n", "{}", app.redirect);
}

#[tokio::test]
async fn chatgpt_signs_in_with_its_document_and_its_key() {
    let (team, mut site) = team_and_site().await;
    let (key, impostor) = tokio::join!(Key::new(&team.fleet.folder, "k"), Key::new(&team.fleet.folder, "k"));
    let own_callback = "https://chatgpt.com/connector/oauth/Ab3dEf";
    let document = json!({
        "client_name": "ChatGPT",
        "redirect_uris": [own_callback, CHATGPT_CALLBACK],
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
        "jwks_uri": site.publish("/oauth/jwks.json", &key.set()),
    });
    let app = App::published(&team, &publish(&site, "/oauth/client.json", document), own_callback);
    let claims = || json!({ "iss": app.id, "sub": app.id, "aud": team.front.url("/token"), "exp": now() + 60, "jti": rand::random::<u64>().to_string() });

    let consent = team.browser().sign_in(&app.url(&[]), "ann").await;
    assert_contains(consent.text(), "<strong>chatgpt.com</strong>");
    let code = app.code("ann", &[]).await;
    for (kind, forged) in key.forgeries(&impostor, "a secret that is long enough for HS256", &claims()) {
        app.exchange(&code, &signed(&forged)).await.failed(
            401,
            "invalid_client",
            kind.trim_start_matches("no ").trim_end_matches("iry").trim_end_matches("ience"),
        );
    }
    team.assert_logged("its signature is wrong");
    let assertion = key.sign(&claims());
    let tokens = app.exchange(&code, &signed(&assertion)).await;
    app.refresh(&tokens, &signed(&assertion)).await.failed(401, "invalid_client", "used before");
    app.refresh(&tokens, &[]).await.failed(401, "invalid_client", "needs it still");
    let tokens = app.refresh(&tokens, &signed(&key.sign(&merged(claims(), &json!({ "aud": team.base }))))).await;
    assert_eq!(tokens.client(&team).sh("echo hello").await, "hello\n");

    let unlisted = app.returning_to("https://chatgpt.com/connector/oauth/other");
    team.browser().open(&unlisted.url(&[])).await.refused(400, "not one that this client lists");
    team.assert_logged("https://chatgpt.com/connector/oauth/other is not one that this client lists");

    // It also lists `none`, and its site being down does not keep a known client out.
    site.process.kill();
    team.fleet.postgres.sql("UPDATE toolyard.clients SET checked_at = now() - interval '1 hour'").await;
    assert_works(&app.returning_to(CHATGPT_CALLBACK), &[]).await;
    team.assert_logged("The last copy serves");
}

#[tokio::test]
async fn chatgpt_also_registers_with_a_key_or_as_a_public_client() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let key = Key::new(&team.fleet.folder, "k").await;
    let metadata =
        json!({ "client_name": "ChatGPT", "redirect_uris": [CHATGPT_CALLBACK], "token_endpoint_auth_method": "none" });
    assert_works(&App::register(&team, &metadata).await, &[]).await;

    let app = App::register(
        &team,
        &merged(metadata, &json!({ "token_endpoint_auth_method": "private_key_jwt", "jwks": key.set() })),
    )
    .await;
    let code = app.code("ann", &[]).await;
    app.exchange(&code, &[]).await.failed(401, "invalid_client", "private_key_jwt");
    let assertion = key.sign(&json!({ "iss": app.id, "sub": app.id, "aud": team.base, "exp": now() + 60, "jti": "1" }));
    assert_eq!(app.exchange(&code, &signed(&assertion)).await.client(&team).status().await, 200);
}

#[tokio::test]
async fn claude_signs_in_at_the_url_as_it_was_typed() {
    let (team, site) = team_and_site().await;
    let get = async |url: &str| Reply::of(team.front.bare(Method::GET, url.strip_prefix(&team.base).unwrap())).await;
    let published = publish(
        &site,
        "/oauth/mcp-oauth-client-metadata",
        json!({ "redirect_uris": [CLAUDE_CALLBACK], "token_endpoint_auth_method": "none" }),
    );
    let registration = json!({
        "client_name": "Claude",
        "redirect_uris": [CLAUDE_CALLBACK],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "client_secret_post",
        "scope": "claudeai",
    });
    for path in ["/mcp", "/mcp/", "/mcp/core", ""] {
        let typed = team.front.url(path);
        let refusal = team.front.attempt(path, "devbox_status", &json!({})).await;
        assert_eq!(refusal.status(), 401);
        let challenge = header(&refusal, "www-authenticate");
        let resource = get(challenge.split('"').nth(1).unwrap()).await;
        assert_has!(resource, { "resource": typed, "authorization_servers": [team.base] });
        assert!(
            challenge.ends_with("scope=\"mcp:tools\"") && !resource["scopes_supported"].to_string().contains("offline")
        );
        let server = get(&team.front.url(&format!("/.well-known/oauth-authorization-server{path}"))).await;
        assert_has!(server, { "issuer": team.base, "client_id_metadata_document_supported": true });
        assert_eq!(server["token_endpoint_auth_methods_supported"][0], "none");

        for app in [App::published(&team, &published, CLAUDE_CALLBACK), App::register(&team, &registration).await] {
            let code = app.code("ann", &[("resource", &typed), ("scope", "mcp:tools offline_access claudeai")]).await;
            let tokens = app.exchange(&code, &[("resource", &typed)]).await;
            assert_has!(tokens, { "scope": "mcp:tools offline_access" });
            let client = tokens.client(&team);
            assert!(client.rpc(path, "tools/list", json!({})).await["result"]["tools"][0].is_object(), "{path}");
        }
    }

    let app = App::register(&team, &registration).await;
    assert_works(&app.returning_to("https://claude.com/api/mcp/auth_callback"), &[]).await;
    let tokens = app.connect("ann", &[]).await;
    app.refresh(&tokens, &[("client_secret", "wrong")]).await.failed(401, "invalid_client", "secret");
    app.revoke(tokens.text("refresh_token")).await;
    app.refresh(&tokens, &[]).await.failed(400, "invalid_grant", "revoked");
    team.fleet.postgres.sql("DELETE FROM toolyard.grants; DELETE FROM toolyard.clients").await;
    app.refresh(&tokens, &[]).await.failed(401, "invalid_client", "not registered");
}

#[tokio::test]
async fn a_token_for_another_audience_gets_the_metadata_pointer() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let app = team.app().await;
    let tokens = app.connect("ann", &[("resource", &team.front.url("/mcp").replace("http://", "HTTP://"))]).await;
    let (_gateway, other) = team.fleet.another_gateway(&[("PUBLIC_BASE_URL", "https://other.test/tools")]).await;
    let refusal = other.with_token(tokens.access()).attempt("/mcp/", "devbox_status", &json!({})).await;
    assert_eq!(refusal.status(), 401);
    let challenge = header(&refusal, "www-authenticate");
    assert_contains(
        &challenge,
        "resource_metadata=\"https://other.test/tools/.well-known/oauth-protected-resource/mcp/\"",
    );
    assert_contains(&challenge, "error=\"invalid_token\", error_description=\"it was issued for another audience");
    let server = Reply::of(other.bare(Method::GET, "/.well-known/oauth-authorization-server/tools")).await;
    assert_has!(server, { "issuer": "https://other.test/tools", "token_endpoint": "https://other.test/tools/token" });

    for resource in ["https://other.test/mcp", &team.front.url("/mcp/nothing"), &team.front.url("/mcp#a")] {
        let back = team.browser().open(&app.url(&[("resource", resource)])).await;
        assert_eq!(app.answer(&back, "error"), "invalid_target");
        app.refresh(&tokens, &[("resource", resource)]).await.failed(400, "invalid_target", "not this server");
    }
}

#[tokio::test]
async fn claude_code_comes_back_on_any_loopback_port() {
    let (team, site) = team_and_site().await;
    let document = json!({ "redirect_uris": ["http://localhost/callback", "http://127.0.0.1/callback"], "token_endpoint_auth_method": "none" });
    let id = publish(&site, "/oauth/claude-code-client-metadata", document);
    for redirect in ["http://localhost:51873/callback", "http://127.0.0.1:3118/callback"] {
        assert_works(&App::published(&team, &id, redirect), &[]).await;
    }
    let with_header = team.fleet.client_of(&["ann@example.com"]).await;
    assert_eq!(with_header.sh("echo hello").await, "hello\n");
}

#[tokio::test]
async fn cursor_and_vs_code_register_all_their_redirects_at_once() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let cursor = [
        "cursor://anysphere.cursor-mcp/oauth/callback",
        "https://www.cursor.com/agents/mcp/oauth/callback",
        "http://localhost:8787/callback",
    ];
    let vs_code = [
        "https://insiders.vscode.dev/redirect",
        "https://vscode.dev/redirect",
        "http://127.0.0.1/",
        "http://127.0.0.1:33418/",
    ];
    let grant_types = ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"];
    for (redirects, also) in [(&cursor[..], None), (&vs_code, Some("http://127.0.0.1:59656/"))] {
        let metadata = json!({ "redirect_uris": redirects, "token_endpoint_auth_method": "none", "application_type": "native", "grant_types": grant_types });
        let app = App::register(&team, &metadata).await;
        for redirect in redirects.iter().copied().chain(also) {
            assert_works(&app.returning_to(redirect), &[]).await;
        }
    }
}

#[tokio::test]
async fn a_secret_is_taken_by_basic_authentication_too() {
    let team = Team::start("", &[]).await;
    let app = App::register(&team, &json!({ "redirect_uris": ["https://app.test/back?keep=1"] })).await;
    let code = app.code("ann", &[("redirect_uri", "")]).await;
    let fields = [
        ("grant_type", "authorization_code"),
        ("code", &code),
        ("code_verifier", VERIFIER),
        ("client_id", ""),
        ("client_secret", ""),
    ];
    Reply::of(app.request("/token", &fields).basic_auth(&app.id, Some("wrong"))).await.failed(
        401,
        "invalid_client",
        "secret",
    );
    let tokens = Reply::of(app.request("/token", &fields).basic_auth(&app.id, Some(&app.secret))).await;
    assert_has!(tokens, { "token_type": "bearer", "expires_in": 3600, "scope": "mcp:tools" });
}

#[tokio::test]
async fn a_document_is_fetched_only_from_an_allowed_address_and_must_be_its_own() {
    let (team, site) = team_and_site().await;
    let refuses = async |id: &str, why| {
        team.browser().open(&App::published(&team, id, CLAUDE_CALLBACK).url(&[])).await.refused(400, why)
    };
    let good = json!({ "redirect_uris": [CLAUDE_CALLBACK] });
    // The same site of the test's own, by an address that is not listed.
    refuses(&publish(&site, "/guarded", good.clone()).replace("localhost", "127.0.0.1"), "no public address").await;
    assert_eq!(site.requests_for("/guarded"), 0);
    let cases = [
        (json!({ "client_id": "https://other.test/client" }), "not its own URL"),
        (json!({ "token_endpoint_auth_method": "client_secret_post" }), "cannot have a secret"),
        (json!({ "padding": "x".repeat(40_000) }), "limit of 32768 bytes"),
        (json!({ "redirect_uris": ["http://other.test/back"] }), "redirect_uris must"),
    ];
    for (changes, why) in cases {
        refuses(&publish(&site, "/client", merged(good.clone(), &changes)), why).await;
    }
    refuses(&site.url("/missing"), "404").await;
    refuses(&site.url("/a/../client"), "not registered").await;
    assert_eq!(team.fleet.postgres.sql("SELECT count(*) FROM toolyard.clients").await, "0");
}
