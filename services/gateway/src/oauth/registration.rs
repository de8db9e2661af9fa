//! Dynamic client registration, which is open to anyone and therefore bounded in rate, size and number.

use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::Value;
use toolyard_catalog::object;

use super::clients::AuthMethod;
use super::problem::{Answer, Problem, within_rate};
use super::{ClientMetadata, Server, params};
use crate::identity::{hash, new_secret};
use crate::limits::customer;
use crate::web::Address;

pub async fn register(
    State(Server { service, oauth }): State<Server>,
    Address(address): Address,
    request: Request,
) -> Answer {
    within_rate(&oauth.registrations, address, "registrations")?;
    let given: Value = serde_json::from_slice(&params::body(request.into_body()).await?)
        .map_err(|error| Problem::new("invalid_client_metadata", format!("The body is not valid JSON: {error}.")))?;
    let mut metadata = ClientMetadata::read(&given, AuthMethod::ClientSecretBasic, &service.settings)?;
    metadata.methods.truncate(1);
    let (id, method) = (uuid::Uuid::new_v4().to_string(), metadata.methods[0]);
    let secret = method.uses_secret().then(|| new_secret("tys_"));
    let limit = service.settings.max_clients;
    if !service
        .store
        .register_client(&id, &metadata, secret.as_deref().map(hash), &customer(address).to_string(), limit)
        .await?
    {
        let why = format!(
            "{limit} clients are registered, the limit (MCP_OAUTH_MAX_CLIENTS), and none is idle. Try again later."
        );
        return Err(Problem::too_many(why, Duration::from_mins(5)));
    }
    let mut registered = object! {
        "client_id": id,
        "client_id_issued_at": chrono::Utc::now().timestamp(),
        "client_secret_expires_at": secret.is_some().then_some(0),
        "client_secret": secret,
        "client_name": Some(metadata.name).filter(|name| !name.is_empty()),
        "redirect_uris": metadata.redirects,
        "token_endpoint_auth_method": method,
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "jwks": metadata.jwks,
        "jwks_uri": metadata.jwks_uri,
        "application_type": given["application_type"].as_str().filter(|kind| ["web", "native"].contains(kind)),
        "scope": given["scope"].as_str(),
    };
    registered.retain(|_, value| !value.is_null());
    Ok((StatusCode::CREATED, Json(registered)).into_response())
}
