//! The two documents by which a client finds out how to sign in.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, Uri, header};
use serde_json::json;
use toolyard_catalog::Scopes;

use super::Server;
use super::clients::AuthMethod;
use crate::base::{Base, is_mcp_path};
use crate::identity::ASYMMETRIC;
use crate::web::not_found;

pub const RESOURCE_PATH: &str = "/.well-known/oauth-protected-resource";
pub const SERVER_PATH: &str = "/.well-known/oauth-authorization-server";

/// Every grant has a refresh token, so `offline_access` changes nothing.
pub fn scopes() -> Vec<&'static str> {
    [Scopes::offered(), vec!["offline_access"]].concat()
}

/// The MCP path that follows the well-known one. The base's own path may come between them.
fn endpoint<'a>(base: &Base, uri: &'a Uri, well_known: &str) -> Option<&'a str> {
    let rest = uri.path().strip_prefix(well_known)?;
    rest.strip_prefix(base.path()).into_iter().chain([rest]).find(|path| is_mcp_path(path))
}

pub async fn resource(State(Server { service, .. }): State<Server>, uri: Uri, headers: HeaderMap) -> Response {
    let Some(path) = endpoint(&service.base, &uri, RESOURCE_PATH) else { return not_found() };
    Json(json!({
        "resource": format!("{}{path}", service.base.as_called(headers.get(header::HOST))),
        "resource_name": "Toolyard",
        "authorization_servers": [service.base.as_str()],
        "scopes_supported": Scopes::offered(),
        "bearer_methods_supported": ["header"],
    }))
    .into_response()
}

pub async fn server(State(Server { service, .. }): State<Server>, uri: Uri) -> Response {
    let base = &service.base;
    if endpoint(base, &uri, SERVER_PATH).is_none() {
        return not_found();
    }
    Json(json!({
        "issuer": base.as_str(),
        "authorization_endpoint": format!("{base}/authorize"),
        "token_endpoint": format!("{base}/token"),
        "registration_endpoint": format!("{base}/register"),
        "revocation_endpoint": format!("{base}/revoke"),
        "scopes_supported": scopes(),
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": AuthMethod::ALL,
        "token_endpoint_auth_signing_alg_values_supported": ASYMMETRIC,
        "revocation_endpoint_auth_methods_supported": AuthMethod::ALL,
        "revocation_endpoint_auth_signing_alg_values_supported": ASYMMETRIC,
        "authorization_response_iss_parameter_supported": true,
        "client_id_metadata_document_supported": service.settings.client_documents,
    }))
    .into_response()
}
