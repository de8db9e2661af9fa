//! What the OpenID provider says, and what is not believed.

use serde_json::json;
use toolyard_e2e::{Folder, free_port};

use super::rig::{Key, Site, TRUSTED_MEMBERS, Team, assert_contains, header, merged, now};
use crate::assert_has;

const SECRET: &str = "a client secret that is long enough for HS256";

/// No real provider issues wrong tokens, so a site stands in for one that does.
#[tokio::test]
async fn an_id_token_that_is_wrong_in_any_way_signs_nobody_in() {
    let folder = Folder::default();
    let (site, key, impostor) = tokio::join!(Site::start(&folder), Key::new(&folder, "k"), Key::new(&folder, "k"));
    let discovery = json!({
        "issuer": site.origin,
        "authorization_endpoint": site.url("/auth"),
        "token_endpoint": site.url("/token"),
        "userinfo_endpoint": site.url("/broken"),
        "jwks_uri": site.publish("/keys", &key.set()),
        "response_types_supported": ["code"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["RS256", "HS256", "none"],
    });
    site.publish("/.well-known/openid-configuration", &discovery);
    let settings = [
        Site::TRUST,
        ("TOOLYARD_OIDC_ISSUER", &site.origin),
        ("TOOLYARD_OIDC_CLIENT_SECRET", SECRET),
        ("TOOLYARD_GROUPS_CLAIM", "realm.roles"),
    ];
    let team = Team::start_in(folder, "[roles.viewer]\ngroups = ['contractors']", &settings).await;
    let sign_in = async |forge: &dyn Fn(&serde_json::Value) -> String, extra: &str| {
        let mut browser = team.browser();
        let sent = browser.open(&team.front.url("/login")).await;
        assert_eq!(
            (sent.param("code_challenge_method"), sent.param("scope")),
            ("S256".into(), "openid email profile".into())
        );
        let claims = json!({
            "iss": site.origin, "aud": "toolyard", "sub": "1", "email": "Ann@Example.com", "realm": { "roles": ["ops"] },
            "nonce": sent.param("nonce"), "iat": now(), "exp": now() + 60,
        });
        site.publish("/token", &json!({ "access_token": "a", "token_type": "bearer", "id_token": forge(&claims) }));
        browser.open(&format!("{}?code=c&state={}{extra}", sent.param("redirect_uri"), sent.param("state"))).await
    };
    for index in 0..key.forgeries(&impostor, SECRET, &json!({})).len() {
        let page = sign_in(&|good| key.forgeries(&impostor, SECRET, good).swap_remove(index).1, "").await;
        page.refused(403, "Signing in failed");
    }
    let mistakes = [
        (json!({ "nonce": "another" }), "nonce"),
        (json!({ "aud": ["toolyard", "another"], "azp": "another" }), "another client"),
        (json!({ "realm": null }), "user info"),
        (json!({ "_claim_names": { "realm.roles": "elsewhere" } }), "leaves out the groups"),
    ];
    for (changes, why) in mistakes {
        sign_in(&|good| key.sign(&merged(good.clone(), &changes)), "").await.refused(403, why);
    }
    sign_in(&|good| key.sign(good), "&iss=https://another.test").await.refused(403, "another issuer");
    sign_in(&|good| key.sign(good), "&error=access_denied&error_description=<b>").await.refused(403, "(&lt;b&gt;)");
    assert_eq!(team.fleet.rows(&["user", "list"]).await.len(), 0);

    for fine in [json!({}), json!({ "aud": ["toolyard", "a project"], "azp": "toolyard" })] {
        assert_contains(sign_in(&|good| key.sign(&merged(good.clone(), &fine)), "").await.text(), "You are signed in");
    }
    assert_has!(team.fleet.rows(&["user", "list"]).await[0], { "name": "ann@example.com", "groups": ["ops"], "roles": ["member"] });
}

#[tokio::test]
async fn new_keys_at_the_provider_need_no_restart() {
    let mut team = Team::start("", &[]).await;
    let before = team.connect("ann", "").await;
    team.restart_provider().await;
    for _ in &team.replicas {
        assert_eq!(team.connect("ann", "").await.status().await, 200);
    }
    assert_eq!(before.status().await, 200);
}

#[tokio::test]
async fn a_provider_that_is_down_is_named_and_stops_no_token() {
    let team = Team::start("", &[("TOOLYARD_OIDC_ISSUER", &format!("http://127.0.0.1:{}", free_port()))]).await;
    let app = team.app().await;
    let back = team.browser().open(&app.url(&[])).await;
    assert_eq!(app.answer(&back, "error"), "temporarily_unavailable");
    assert_contains(&back.param("error_description"), "TOOLYARD_OIDC_ISSUER");
    team.assert_logged("nobody can sign in");
    assert_eq!(team.fleet.client_of(&["service:ci"]).await.status().await, 200);
}

#[tokio::test]
async fn only_a_verified_address_in_an_allowed_domain_gets_in() {
    let team = Team::start(
        "",
        &[("TOOLYARD_ALLOWED_EMAIL_DOMAINS", "@Example.com, other.test"), ("TOOLYARD_ADMINS", "kim@example.com")],
    )
    .await;
    let app = team.app().await;
    let refused = [
        (json!({ "email": "eve@notexample.com" }), "not in an e-mail domain"),
        (json!({ "email": "eve@example.com.evil.test" }), "not in an e-mail domain"),
        (json!({ "email": "eve@evil.test@example.com" }), "no verified"),
        (json!({ "email": "kim@example.com", "email_verified": false }), "no verified"),
        (json!({}), "no verified"),
    ];
    for (claims, why) in refused {
        team.set_person("eve", claims);
        let page = team.browser().sign_in(&app.url(&[]), "eve").await;
        page.refused(403, why);
        assert_contains(page.text(), "href=\"http://127.0.0.1/back?error=access_denied");
    }
    assert_eq!(team.fleet.rows(&["user", "list"]).await.len(), 0);
    assert_has!(team.audit(&["--outcome", "access_denied"], 5).await[0], { "name": "eve@notexample.com", "client": app.id });

    // The Kelvin sign is not a k.
    for (person, address, scope) in
        [("eve", "\u{212A}im@example.com", "mcp:admin"), ("kim", "Kim@EXAMPLE.com", "mcp:host:exec mcp:admin")]
    {
        team.set_person(person, json!({ "email": address }));
        assert_has!(app.connect(person, &[("scope", "mcp:admin mcp:host:exec")]).await, { "scope": scope });
    }
}

#[tokio::test]
async fn after_the_login_age_the_provider_is_asked_again_and_groups_are_refreshed() {
    let config = "[roles.ops]\ngroups = ['Site Ops']\nscopes = ['mcp:tools']\n[roles.member]\ngroups = ['staff']";
    let team = Team::start(config, &[("TOOLYARD_MAX_LOGIN_AGE", "1d"), ("TOOLYARD_DEFAULT_ROLE", "none")]).await;
    let (app, join) = (team.app().await, |groups: &[&str]| {
        team.set_person("ann", json!({ "email": "ann@example.com", "groups": groups }))
    });
    join(&["staff", "Site Ops"]);
    let old = app.connect("ann", &[]).await;
    let personal = team.fleet.client_of(&["ann@example.com"]).await;
    let service = team.fleet.refused(&["token", "create", "service:ci"]).await;
    assert_contains(&service, "has no role");

    // Nearly a day passes.
    let earlier = "- interval '23 hours 59 minutes 54 seconds'";
    let sql = format!(
        "UPDATE toolyard.grants SET created_at = now() {earlier}; UPDATE toolyard.principals SET logged_in_at = now() {earlier}"
    );
    team.fleet.postgres.sql(&sql).await;
    let last = app.refresh(&old, &[]).await;
    assert!(last["expires_in"].as_u64().unwrap() <= 6);
    personal.ok("host_status", json!({})).await;
    team.await_refusal(last.access()).await;
    app.refresh(&last, &[]).await.failed(400, "invalid_grant", "sign in again");
    let refusal = personal.attempt("/mcp", "host_status", &json!({})).await;
    assert_contains(&header(&refusal, "www-authenticate"), &format!("sign in again at {}/login", team.base));

    join(&["staff"]);
    let new = app.connect("ann", &[]).await;
    personal.call("host_status", json!({})).await.failed("SCOPE_REQUIRED", &["Your role does not have it"]);
    assert!(team.all_answer(old.access(), 401).await, "a new sign-in does not revive an old grant");

    join(&[]);
    assert!(team.all_answer(new.access(), 200).await);
    team.browser().sign_in(&team.front.url("/login"), "ann").await.refused(403, "no role");
    team.await_refusal(new.access()).await;
}

#[tokio::test]
async fn a_person_is_their_subject_and_not_their_address() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    team.connect("ann", "").await.write("mine", "ann's").await;
    team.set_person("bob", json!({ "email": "ann@example.com" }));
    assert_eq!(team.connect("bob", "").await.sh("ls").await, "");
    assert_contains(&team.fleet.refused(&["user", "disable", "ann@example.com"]).await, "several principals");

    team.set_person("ann", json!({ "email": "renamed@example.com" }));
    let renamed = team.connect("ann", "").await;
    assert_eq!(renamed.sh("cat mine").await, "ann's");
}

#[tokio::test]
async fn a_person_from_before_the_provider_must_sign_in_and_can_be_given_their_work() {
    let mut team = Team::start(TRUSTED_MEMBERS, &[("TOOLYARD_EMAIL_CLAIM", "name")]).await;
    team.restart_gateways(&[("MCP_AUTH_MODE", "token")]).await;
    let before = team.fleet.client_of(&["ann@example.com"]).await;
    before.write("mine", "kept").await;
    let id = team.fleet.rows(&["user", "list"]).await[0]["id"].take();
    team.restart_gateways(&[("MCP_AUTH_MODE", "oidc")]).await;
    assert_eq!(before.status().await, 401);

    team.set_person("ann", json!({ "name": "Ann@example.com", "email_verified": false }));
    let (after, users) = (team.connect("ann", "").await, team.fleet.rows(&["user", "list"]).await);
    assert_has!(users[1], { "name": "ann@example.com", "state": "active" });
    team.fleet.operate(&["workspace", "transfer", id.as_str().unwrap(), users[1]["id"].as_str().unwrap()]).await;
    assert_eq!(
        after.ok("devbox_read_file", json!({ "workspace": "ann-default", "path": "mine" })).await.stdout(),
        "kept"
    );
}
