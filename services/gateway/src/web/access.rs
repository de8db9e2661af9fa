//! Who may speak to the gateway: the `Host` and `Origin` checks, which stop a web page from doing so through a
//! browser, and authentication.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use subtle::ConstantTimeEq;
use toolyard_catalog::{ALL_SCOPES, excerpt};
use toolyard_common::settings::Settings;
use toolyard_proto::OwnerId;
use toolyard_proto::v1::Principal;
use url::Url;

use super::{REFUSED, rpc_error};
use crate::Service;

pub async fn check_host_and_origin(State(service): State<Arc<Service>>, request: Request, next: Next) -> Response {
    let (settings, headers) = (&service.settings, request.headers());
    let refuse = |name, advice: &str| {
        let value =
            headers.get(&name).map(|value: &HeaderValue| String::from_utf8_lossy(value.as_bytes())).unwrap_or_default();
        rpc_error(
            StatusCode::FORBIDDEN,
            REFUSED,
            &format!("The {name} {:?} is not allowed. {advice}", excerpt(&value, 200)),
        )
    };
    let Some(host) = host(headers).filter(|host| host_is_allowed(settings, &name_of(host))) else {
        return refuse(header::HOST, "Set PUBLIC_BASE_URL to this address, or add it to TOOLYARD_ALLOWED_HOSTS.");
    };
    if !headers.get_all(header::ORIGIN).iter().all(|origin| origin_is_allowed(settings, &host, origin)) {
        return refuse(header::ORIGIN, "To allow it, add it to TOOLYARD_ALLOWED_ORIGINS.");
    }
    next.run(request).await
}

fn host(headers: &HeaderMap) -> Option<Authority> {
    Authority::try_from(headers.get(header::HOST)?.as_bytes()).ok().filter(|host| !host.as_str().contains('@'))
}

fn name_of(host: &Authority) -> String {
    host.host().trim_matches(['[', ']']).to_ascii_lowercase()
}

fn is_loopback(name: &str) -> bool {
    name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn host_is_allowed(settings: &Settings, name: &str) -> bool {
    // Rebinding needs a name, so a server that listens beyond loopback may be called by any of its addresses.
    let is_own_address = !is_loopback(&settings.host) && name.parse::<IpAddr>().is_ok();
    is_loopback(name)
        || is_own_address
        || name == settings.host
        || settings
            .public_base_url
            .as_ref()
            .and_then(Url::host_str)
            .is_some_and(|public| public.trim_matches(['[', ']']) == name)
        || settings.allowed_hosts.iter().any(|allowed| allowed == name)
}

fn origin_is_allowed(settings: &Settings, host: &Authority, origin: &HeaderValue) -> bool {
    let Some(origin) = origin.to_str().ok().and_then(|origin| Url::parse(origin).ok()) else { return false };
    let own = Url::parse(&format!("{}://{host}", origin.scheme())).ok();
    own.iter()
        .chain(&settings.public_base_url)
        .chain(&settings.allowed_origins)
        .any(|allowed| allowed.origin() == origin.origin())
}

/// From this machine, and not through a proxy on it.
pub fn is_local(peer: SocketAddr, headers: &HeaderMap) -> bool {
    let proxied = ["forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "cf-connecting-ip", "via"];
    peer.ip().to_canonical().is_loopback()
        && host(headers).is_some_and(|host| is_loopback(&name_of(&host)))
        && !proxied.iter().any(|name| headers.contains_key(*name))
}

pub enum Unauthenticated {
    NoToken,
    WrongToken,
}

pub fn authenticate(service: &Service, authorization: Option<&HeaderValue>) -> Result<Principal, Unauthenticated> {
    if let Some(token) = &service.token {
        let credentials = authorization.and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, given) =
            credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or(Unauthenticated::NoToken)?;
        if !bool::from(given.trim().as_bytes().ct_eq(token.expose().as_bytes())) {
            return Err(Unauthenticated::WrongToken);
        }
    }
    Ok(Principal { id: OwnerId::operator().to_string(), scopes: vec![ALL_SCOPES.to_owned()] })
}

impl IntoResponse for Unauthenticated {
    fn into_response(self) -> Response {
        let (challenge, problem) = match self {
            Self::NoToken => ("Bearer realm=\"toolyard\"", "A token is needed"),
            Self::WrongToken => ("Bearer realm=\"toolyard\", error=\"invalid_token\"", "The token is wrong"),
        };
        let advice = "Send `Authorization: Bearer TOKEN`; `toolyard connect` on the server prints the settings.";
        (
            [(header::WWW_AUTHENTICATE, challenge)],
            rpc_error(StatusCode::UNAUTHORIZED, REFUSED, &format!("{problem}. {advice}")),
        )
            .into_response()
    }
}
