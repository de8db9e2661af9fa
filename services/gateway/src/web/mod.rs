//! The HTTP routes.

mod access;
mod health;

use std::sync::Arc;

use axum::extract::{ConnectInfo, Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use http::{HeaderValue, StatusCode, header};
use serde_json::json;
use toolyard_catalog::{Toolset, excerpt};

use self::health::Readiness;
use crate::Service;
use crate::mcp::Endpoint;

/// JSON-RPC's range for errors of the server's own, which Devbox uses for refusals by HTTP.
pub const REFUSED: i32 = -32000;

struct App {
    service: Arc<Service>,
    mcp: Endpoint,
    readiness: Readiness,
}

pub fn router(service: Arc<Service>, mcp: Endpoint) -> Router {
    let app = Arc::new(App { service: service.clone(), mcp, readiness: Readiness::default() });
    // No redirects between spellings: clients do not follow them.
    Router::new()
        .route("/", post(default_toolsets).get(root).fallback(only_post))
        .route("/mcp", post(default_toolsets).fallback(only_post))
        .route("/mcp/", post(default_toolsets).fallback(only_post))
        .route("/mcp/{toolset}", post(one_toolset).fallback(only_post))
        .route("/mcp/{toolset}/", post(one_toolset).fallback(only_post))
        .route("/healthz", get("ok"))
        .route("/livez", get("ok"))
        .route("/readyz", get(health::ready))
        .fallback(async || {
            rpc_error(StatusCode::NOT_FOUND, REFUSED, "There is nothing here. The MCP endpoint is /mcp.")
        })
        .layer(middleware::from_fn_with_state(service, access::check_host_and_origin))
        .with_state(app)
}

async fn default_toolsets(State(app): State<Arc<App>>, request: Request) -> Response {
    mcp(&app, None, request).await
}

async fn one_toolset(State(app): State<Arc<App>>, Path(name): Path<String>, request: Request) -> Response {
    match Toolset::named(&name) {
        Ok(toolset) => mcp(&app, Some(toolset), request).await,
        Err(names) => {
            let message = format!("There is no toolset {:?}. The toolsets are {names}.", excerpt(&name, 60));
            rpc_error(StatusCode::NOT_FOUND, REFUSED, &message)
        }
    }
}

async fn mcp(app: &App, toolset: Option<Toolset>, mut request: Request) -> Response {
    // Taken out, so that nothing further in can log it.
    let authorization = request.headers_mut().remove(header::AUTHORIZATION);
    match access::authenticate(&app.service, authorization.as_ref()) {
        Ok(caller) => app.mcp.post(caller, toolset, request).await,
        Err(refusal) => refusal.into_response(),
    }
}

async fn root(
    State(app): State<Arc<App>>,
    ConnectInfo(peer): ConnectInfo<std::net::SocketAddr>,
    request: Request,
) -> Response {
    let accepted = request.headers().get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    if accepted.is_some_and(|accepted| accepted.contains("text/event-stream")) {
        return only_post().await;
    }
    let is_trusted = app.service.token.is_none() || access::is_local(peer, request.headers());
    health::describe(&app, is_trusted).await.into_response()
}

async fn only_post() -> Response {
    let message = "This endpoint takes MCP messages by POST. It keeps no session and offers no stream of its own.";
    let mut response = rpc_error(StatusCode::METHOD_NOT_ALLOWED, REFUSED, message);
    response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("POST"));
    response
}

/// An error about a request whose id is not known.
pub fn rpc_error(status: StatusCode, code: i32, message: &str) -> Response {
    (status, Json(json!({ "jsonrpc": "2.0", "id": null, "error": { "code": code, "message": message } })))
        .into_response()
}
