//! Requests that must be refused, by name, before they change anything.

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use toolyard_e2e::Server;

fn touch() -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "devbox_exec", "arguments": { "command": "touch ran" } } })
}

async fn assert_refused(request: RequestBuilder, status: u16, code: i64, cause: &str) {
    let response = request.send().await.unwrap();
    let (found, body) = (response.status(), response.json::<Value>().await.unwrap());
    assert!(found == status && body["error"]["code"] == code, "{cause}: {found} {body}");
    assert!(body["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {body}");
}

#[tokio::test]
async fn a_bad_message_names_its_fault() {
    let server = Server::start(&[("MCP_JSON_BODY_LIMIT", "1mb")]).await;
    let client = &server.client;
    let post = |body: String| client.post("/mcp").body(body);
    let call = touch().to_string();
    assert_refused(post(call[..call.len() - 1].to_owned()), 400, -32700, "not valid JSON").await;
    assert_refused(post(String::new()), 400, -32700, "not valid JSON").await;
    assert_refused(client.post("/mcp").body(b"{\"jsonrpc\":\"\xFF\"}".to_vec()), 400, -32700, "not valid JSON").await;
    assert_refused(post(call.replace("touch ran", r"touch ran \ud800")), 400, -32700, "hex escape").await;
    for not_a_request in
        ["{}", "7", "[]", r#"{"jsonrpc":"1.0","id":1,"method":"ping"}"#, r#"{"jsonrpc":"2.0","id":{},"method":"ping"}"#]
    {
        assert_refused(post(not_a_request.to_owned()), 400, -32600, "JSON-RPC").await;
    }
    assert_refused(post(call.replace("tools/call", "tools/cal")), 200, -32601, "tools/cal").await;
    assert_refused(post(call.replace("devbox_exec", "devbox_exce")), 200, -32602, "Did you mean devbox_exec").await;
    assert_refused(post(call.replace("\"name\"", "\"tool\"")), 200, -32602, "invalid parameters for tools/call").await;
    let bare = || client.bare(Method::POST, "/mcp").bearer_auth(client.token.as_ref().unwrap());
    assert_refused(bare().header("content-type", "text/plain").body(call.clone()), 415, -32000, "application/json")
        .await;
    assert_refused(bare().header("accept", "text/html").json(&touch()), 406, -32000, "application/json").await;

    // The message itself is three levels deep.
    let nested = |levels: usize| {
        call.replace("\"command\"", &format!("\"x\":{}{},\"command\"", "[".repeat(levels), "]".repeat(levels)))
    };
    assert_refused(post(nested(98)), 400, -32700, "limit of 100").await;
    assert_refused(post(nested(400_000)), 400, -32700, "limit of 100").await;
    let padded = |length: usize| format!("{call}{}", " ".repeat(length - call.len()));
    assert_refused(post(padded((1 << 20) + 1)), 413, -32000, "1048576 bytes").await;
    let chunks = futures::stream::iter(vec![padded(1 << 20); 8].into_iter().map(std::io::Result::Ok));
    assert_refused(client.post("/mcp").body(reqwest::Body::wrap_stream(chunks)), 413, -32000, "MCP_JSON_BODY_LIMIT")
        .await;
    assert_eq!(client.sh("ls").await, "");

    for just_within in
        [nested(97), padded(1 << 20), call.replace("touch ran", &format!("touch ran # \\\"{}", "[".repeat(500)))]
    {
        assert_eq!(post(just_within).send().await.unwrap().status(), 200);
        client.sh("rm ran").await;
    }
}

#[tokio::test]
async fn the_token_the_host_and_the_origin_are_checked() {
    let settings =
        [("PUBLIC_BASE_URL", "https://tools.example.com"), ("TOOLYARD_ALLOWED_ORIGINS", "https://app.example.com")];
    let server = Server::start(&settings).await;
    let client = &server.client;
    let bare = || client.bare(Method::POST, "/mcp").json(&touch());
    assert_refused(bare(), 401, -32000, "token is needed").await;
    assert_refused(bare().bearer_auth(&client.token.as_ref().unwrap()[..20]), 401, -32000, "it is wrong").await;
    assert!(bare().send().await.unwrap().headers()["www-authenticate"].to_str().unwrap().starts_with("Bearer"));

    let with = |name: &str, value: &str| client.post("/mcp").header(name, value).json(&touch());
    for host in ["evil.example", "localhost.evil.example", "evil.example@localhost"] {
        assert_refused(with("host", host), 403, -32000, "TOOLYARD_ALLOWED_HOSTS").await;
        assert_refused(client.bare(Method::GET, "/").header("host", host), 403, -32000, host).await;
    }
    for origin in ["https://evil.example", "null", "http://127.0.0.1:1", "http://tools.example.com"] {
        assert_refused(with("origin", origin), 403, -32000, "TOOLYARD_ALLOWED_ORIGINS").await;
    }
    assert_eq!(client.sh("ls").await, "");

    let own = client.url("");
    let allowed = [
        ("host", "Tools.Example.com"),
        ("host", "[::1]:9"),
        ("origin", &own),
        ("origin", "https://tools.example.com"),
        ("origin", "https://app.example.com"),
    ];
    for (name, value) in allowed {
        assert_eq!(with(name, value).send().await.unwrap().status(), 200, "{name}: {value}");
    }
}
