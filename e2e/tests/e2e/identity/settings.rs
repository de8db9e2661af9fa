//! The settings of sign-in, and the CORS bridge.

use reqwest::Method;
use serde_json::{Value, json};
use toolyard_e2e::{Client, Folder, Server};

use super::rig::{Reply, assert_contains, header};
use crate::assert_has;

#[tokio::test]
async fn a_mistake_in_the_set_up_is_named_before_anything_starts() {
    let oidc = "MCP_AUTH_MODE=oidc\nTOOLYARD_OIDC_ISSUER=http://127.0.0.1:9\nTOOLYARD_OIDC_CLIENT_ID=a\n";
    let mistakes = [
        ("MCP_AUTH_MODE=oidc", "", "needs TOOLYARD_OIDC_ISSUER and TOOLYARD_OIDC_CLIENT_ID"),
        ("MCP_AUTH_MODE=cloudflare-access\nCLOUDFLARE_ACCESS_TEAM_DOMAIN=team", "", "needs CLOUDFLARE_ACCESS_AUD"),
        ("MCP_AUTH_MODE=demo-oauth\nPUBLIC_BASE_URL=https://tools.test", "", "TOOLYARD_ALLOW_UNAUTHENTICATED"),
        ("MCP_AUTH_MODE=demo-oauth\nHOST=0.0.0.0", "", "TOOLYARD_ALLOW_UNAUTHENTICATED"),
        (&format!("{oidc}HOST=0.0.0.0"), "", "needs PUBLIC_BASE_URL"),
        (&format!("{oidc}PUBLIC_BASE_URL=http://tools.test"), "", "to be https"),
        (&format!("{oidc}TOOLYARD_CA_FILE=.env"), "", "TOOLYARD_CA_FILE"),
        ("TOOLYARD_OIDC_ISSUER=http://idp.test", "", "must be an https URL"),
        ("TOOLYARD_MAX_LOGIN_AGE=7", "", "its unit"),
        ("TOOLYARD_ADMINS=ann", "", "e-mail addresses"),
        ("TOOLYARD_DEFAULT_ROLE=guest", "", "one of admin, member, none"),
        ("", "[roles.a]\nscopes = ['read']", "roles.a in toolyard.toml: \"read\" is not a scope"),
        ("", "[roles.a]\npeople = ['ann']", "e-mail addresses"),
        ("", "[roles.a]\nprofiles = []", "leave it out"),
        ("", "[roles.a]\nmax_job = 1", "line 2: unknown field `max_job`"),
        ("", "[roles.a]\nmax_jobs = 0", "line 2"),
    ];
    for (env, config, advice) in mistakes {
        let folder = Folder::default();
        std::fs::write(folder.join(".env"), env).unwrap();
        std::fs::write(folder.join("toolyard.toml"), config).unwrap();
        let output = folder.run(&["serve"], &[("PORT", "0")]).await;
        assert_contains(&String::from_utf8_lossy(&output.stderr), advice);
        assert!(!output.status.success() && !folder.join("data").exists(), "{env} {config}");
    }
}

#[tokio::test]
async fn with_no_public_url_a_server_is_its_own_issuer_under_either_loopback_name() {
    let server = Server::start(&[("MCP_AUTH_MODE", "demo-oauth")]).await;
    let (client, host) = (&server.client, format!("localhost:{}", server.client.port));
    let resource =
        Reply::of(client.bare(Method::GET, "/.well-known/oauth-protected-resource/mcp").header("host", &host)).await;
    assert_has!(resource, { "resource": format!("http://{host}/mcp"), "authorization_servers": [client.url("")] });
    let mut sdk = server.folder.program("sign-in.ts", &["2", &format!("http://{host}/mcp"), "Demo"]);
    let url = super::sdks::page_for(&mut sdk, "OPEN ").await;
    let mut browser = super::rig::Browser::new(&[client.port]);
    let back = browser.open(&url).await;
    browser.ports.extend(back.url.port());
    browser.open(back.url.as_str()).await;
    assert!(sdk.exit().await.success());

    let printed = server.folder.printed(&["connect"], &[]).await;
    assert!(printed.contains(&client.url("/mcp")) && !printed.contains("Bearer"), "{printed}");
    assert_contains(
        &String::from_utf8_lossy(&server.folder.run(&["stdio"], &[]).await.stderr),
        "toolyard token create",
    );
}

async fn preflight(client: &Client, origin: &str, extra: Option<(&str, &str)>) -> reqwest::Response {
    let request =
        client.bare(Method::OPTIONS, "/mcp").header("origin", origin).header("access-control-request-method", "POST");
    let request = request
        .header("access-control-request-headers", "content-type")
        .header("access-control-request-private-network", "true");
    extra.into_iter().fold(request, |request, (name, value)| request.header(name, value)).send().await.unwrap()
}

async fn post_from(client: &Client, origin: &str) -> reqwest::Response {
    let ping = json!({ "jsonrpc": "2.0", "id": 1, "method": "ping" });
    client.post("/mcp").header("origin", origin).json(&ping).send().await.unwrap()
}

#[tokio::test]
async fn the_bridge_lets_listed_pages_call_a_local_server_that_has_no_sign_in() {
    const PAGE: &str = "https://chatgpt.com";
    let mut server = Server::start(&[("MCP_AUTH_MODE", "none")]).await;
    let client = server.client.clone();
    let granted = preflight(&client, PAGE, None).await;
    assert_eq!(granted.status(), 204);
    let expected = [
        ("allow-origin", PAGE),
        ("allow-headers", "content-type"),
        ("allow-private-network", "true"),
        ("max-age", "600"),
        ("allow-methods", "DELETE, GET, HEAD, OPTIONS, POST"),
    ];
    for (name, value) in expected {
        assert_eq!(header(&granted, &format!("access-control-{name}")), value);
    }
    let answer = post_from(&client, PAGE).await;
    assert_eq!((answer.status().as_u16(), header(&answer, "access-control-allow-origin")), (200, PAGE.to_owned()));
    assert_contains(&header(&answer, "access-control-expose-headers"), "mcp-session-id");
    assert_eq!(preflight(&client, "https://other.test", None).await.status(), 403);
    assert_eq!(preflight(&client, PAGE, Some(("x-forwarded-for", "192.0.2.1"))).await.status(), 405);
    let root: Value = client.bare(Method::GET, "/").send().await.unwrap().json().await.unwrap();
    assert_has!(root["gateway_bridge"], { "enabled": true, "origins": [PAGE, "https://chat.openai.com"] });

    for off in [
        [("ENABLE_GATEWAY_BRIDGE", "false"), ("MCP_AUTH_MODE", "none")],
        [("ENABLE_GATEWAY_BRIDGE", "true"), ("MCP_AUTH_MODE", "token")],
    ] {
        server.process.stop().await;
        server.restart(&off).await;
        assert_eq!(preflight(&client, PAGE, None).await.status(), 405);
        assert_eq!(post_from(&client, PAGE).await.status(), 403);
    }

    // An allowed origin may call in any mode, and can read the challenge.
    server.process.stop().await;
    server.restart(&[("TOOLYARD_ALLOWED_ORIGINS", "https://inspector.test")]).await;
    assert_eq!(preflight(&client, "https://inspector.test", None).await.status(), 204);
    let refusal = post_from(&client, "https://inspector.test").await;
    assert!(refusal.status() == 401 && header(&refusal, "access-control-expose-headers").contains("www-authenticate"));
}
