//! A request's body: its type, size and depth, each refused by name before anything acts on it.

use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::Deserialize;
use tokio::time::timeout;

use crate::web::{REFUSED, rpc_error};

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;

const MAX_DEPTH: usize = 100;
const UPLOAD_LIMIT: Duration = Duration::from_secs(120);

/// A client that is still sending gets a reset, not our answer, so a refused body is read on for a moment.
const DISCARD_FOR: Duration = Duration::from_secs(2);

pub struct Rejection {
    status: StatusCode,
    code: i32,
    message: String,
}

impl Rejection {
    fn refused(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, code: REFUSED, message: message.into() }
    }

    pub fn invalid(cause: &str) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            code: INVALID_REQUEST,
            message: format!("Not a valid JSON-RPC message: {cause}."),
        }
    }

    fn unparsable(message: String) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code: PARSE_ERROR, message }
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        rpc_error(self.status, self.code, &self.message)
    }
}

/// Checks the content type and `Accept`, and says whether the client can take an event stream. rmcp insists on
/// both types by name, but `*/*` or JSON alone will do for a call without progress.
pub fn negotiate(headers: &mut HeaderMap) -> Result<bool, Rejection> {
    let types_in = |name| -> Vec<String> {
        let values = headers.get_all(name).iter().filter_map(|value: &HeaderValue| value.to_str().ok());
        values
            .flat_map(|value| value.split(','))
            .filter_map(|item| item.split(';').next())
            .map(|item| item.trim().to_ascii_lowercase())
            .collect()
    };
    if types_in(header::CONTENT_TYPE) != ["application/json"] {
        return Err(Rejection::refused(StatusCode::UNSUPPORTED_MEDIA_TYPE, "Content-Type must be application/json."));
    }
    let accepted = types_in(header::ACCEPT);
    let accepts = |names: &[&str]| accepted.iter().any(|accepted| names.contains(&accepted.as_str()));
    if !accepted.is_empty() && !accepts(&["application/json", "application/*", "*/*"]) {
        return Err(Rejection::refused(StatusCode::NOT_ACCEPTABLE, "Accept must allow application/json."));
    }
    headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
    Ok(accepts(&["text/event-stream"]))
}

pub async fn read(headers: &HeaderMap, mut body: Body, limit: u64) -> Result<Bytes, Rejection> {
    let declared = headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if declared.is_none_or(|length| length <= limit) {
        match timeout(UPLOAD_LIMIT, Limited::new(&mut body, usize::try_from(limit).unwrap_or(usize::MAX)).collect())
            .await
        {
            Ok(Ok(json)) => return check_depth(json.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {}
            Ok(Err(_)) => return Err(Rejection::refused(StatusCode::BAD_REQUEST, "The body broke off.")),
            Err(_) => {
                return Err(Rejection::refused(
                    StatusCode::REQUEST_TIMEOUT,
                    "The body took more than 120 s to arrive.",
                ));
            }
        }
    }
    if !headers.contains_key(header::EXPECT) {
        let _ = timeout(DISCARD_FOR, async { while let Some(Ok(_)) = body.frame().await {} }).await;
    }
    let message = format!(
        "The body is over the limit of {limit} bytes (MCP_JSON_BODY_LIMIT). Send a large file in pieces, with append."
    );
    Err(Rejection::refused(StatusCode::PAYLOAD_TOO_LARGE, message))
}

fn check_depth(json: Bytes) -> Result<Bytes, Rejection> {
    let (mut depth, mut at) = (0_usize, 0);
    while let Some(byte) = json.get(at) {
        at += 1;
        match byte {
            b'{' | b'[' if depth == MAX_DEPTH => {
                return Err(Rejection::unparsable(format!(
                    "The JSON is nested deeper than the limit of {MAX_DEPTH} levels."
                )));
            }
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            b'"' => at = end_of_string(&json, at),
            _ => {}
        }
    }
    Ok(json)
}

fn end_of_string(json: &[u8], mut at: usize) -> usize {
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if json[at + found] == b'"' {
            return at + found + 1;
        }
        at += found + 2;
    }
    json.len()
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Rejection> {
    serde_json::from_slice(json).map_err(|error| explain(json, &error.to_string()))
}

/// Why `json` could not be read as a message: it is not JSON at all, or else for `cause`.
pub fn explain(json: &[u8], cause: &str) -> Rejection {
    match serde_json::from_slice::<serde_json::Value>(json) {
        Ok(_) => Rejection::invalid(&toolyard_catalog::excerpt(cause, 300)),
        Err(error) => Rejection::unparsable(format!("The body is not valid JSON: {error}.")),
    }
}
