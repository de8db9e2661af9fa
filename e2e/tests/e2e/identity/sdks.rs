//! The official SDKs' own OAuth clients, a real browser and the conformance suite.

use serde_json::json;
use toolyard_e2e::{Process, eventually, free_port};

use super::rig::{App, TRUSTED_MEMBERS, Team, assert_contains};

/// The URL that a program asks its person to open.
pub async fn page_for(program: &mut Process, marker: &str) -> String {
    eventually("a URL to open", async || {
        let (has_exited, log) = (program.has_exited(), program.log());
        assert!(!has_exited, "{log}");
        let after = log
            .split_once(marker)
            .and_then(|(_, rest)| rest.split_inclusive('\n').find(|line| line.contains("http://")));
        after.and_then(|line| line.strip_suffix('\n')).map(|url| url.trim().to_owned()).ok_or(log)
    })
    .await
}

/// Plays the person, and takes the browser back to the program's own loopback listener.
async fn sign_in_for(team: &Team, program: &mut Process, marker: &str) {
    let (url, mut browser) = (page_for(program, marker).await, team.browser());
    browser.ports.extend(url.parse::<url::Url>().unwrap().port());
    let consent = browser.sign_in(&url, "ann").await;
    let back = browser.decide(&consent, "allow").await;
    if back.status == 302 {
        browser.ports.extend(back.url.port());
        browser.open(back.url.as_str()).await;
    }
    assert!(program.exit().await.success());
}

#[tokio::test]
async fn each_sdk_goes_from_a_bare_url_to_a_tool_call() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let [mcp, core, slash] = ["/mcp", "/mcp/core", "/mcp/"].map(|path| team.front.url(path));
    let runs: [(&str, &[&str]); 6] = [
        ("sign_in.py", &[&mcp]),
        ("sign_in.py", &[&team.base]),
        ("sign-in.ts", &["1", &mcp, "One"]),
        ("sign-in.ts", &["1", &slash, "One"]),
        ("sign-in.ts", &["2", &mcp, "Two"]),
        ("sign-in.ts", &["2", &core, "Two"]),
    ];
    for (program, arguments) in runs {
        sign_in_for(&team, &mut team.fleet.folder.program(program, arguments), "OPEN ").await;
    }
    let calls = team.audit(&["--tool", "devbox_exec", "--user", "ann@example.com", "--outcome", "ok"], 10).await;
    assert!(["Python SDK", "One", "Two"].iter().all(|name| calls.iter().any(|call| call["client_name"] == *name)));
}

#[tokio::test]
async fn a_person_clicks_through_in_chromium_and_sees_the_clients_name_as_text() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let (folder, name) = (&team.fleet.folder, "<img src=x onerror=alert(1)> &amp; \"Co\"</bdi><script>");
    let mut sdk = folder.program("sign-in.ts", &["2", &team.front.url("/mcp"), name]);
    let (chromium, url) = (toolyard_e2e::chromium(), page_for(&mut sdk, "OPEN ").await);
    let screenshot = std::env::var("TOOLYARD_E2E_SCREENSHOT").unwrap_or_default();
    let mut browser = folder.program("browser.ts", &[&chromium, &url, "ann", name, &screenshot]);
    assert!(browser.exit().await.success());
    assert!(sdk.exit().await.success());
}

#[tokio::test]
async fn the_conformance_suites_authorization_checks_pass() {
    let team = Team::start("", &[]).await;
    // The suite sends no secret to a server that also takes public clients.
    let metadata = json!({ "redirect_uris": ["http://127.0.0.1/callback"], "token_endpoint_auth_method": "none" });
    let (app, port, resource) =
        (App::register(&team, &metadata).await, free_port().to_string(), team.front.url("/mcp"));
    let arguments =
        ["authorization", "--url", &team.base, "--client-id", &app.id, "--port", &port, "--resource", &resource];
    let mut suite = team.fleet.folder.program("conformance", &arguments);
    sign_in_for(&team, &mut suite, "Access the following URL").await;
    assert_contains(&suite.log(), "authorization-server-metadata-endpoint: 2 passed, 0 failed");
    assert_contains(&suite.log(), "authorization-code-grant: 1 passed, 0 failed");
}
