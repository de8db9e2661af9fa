//! OAuth's errors. Each is also a refusal for the audit trail and the log.

use std::net::IpAddr;
use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::json;
use toolyard_catalog::excerpt;
use toolyard_proto::OwnerId;

use crate::limits::PerAddress;
use crate::store::Outage;
use crate::web::Refusal;

pub type Answer<T = Response> = Result<T, Problem>;

pub struct Problem {
    pub status: StatusCode,
    pub error: &'static str,
    pub description: String,
    who: Option<Box<(OwnerId, String)>>,
    client: Option<String>,
    retry_after: Option<Duration>,
}

impl Problem {
    pub fn new(error: &'static str, description: impl Into<String>) -> Self {
        let status = match error {
            "invalid_client" => StatusCode::UNAUTHORIZED,
            "access_denied" => StatusCode::FORBIDDEN,
            "temporarily_unavailable" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, error, description: description.into(), who: None, client: None, retry_after: None }
    }

    pub fn invalid_request(description: impl Into<String>) -> Self {
        Self::new("invalid_request", description)
    }

    pub fn unavailable(description: impl Into<String>) -> Self {
        Self { retry_after: Some(Duration::from_secs(5)), ..Self::new("temporarily_unavailable", description) }
    }

    pub fn no_database() -> Self {
        Self::unavailable("Toolyard's database cannot be reached. Try again shortly.")
    }

    pub fn too_many(description: String, wait: Duration) -> Self {
        Self { status: StatusCode::TOO_MANY_REQUESTS, retry_after: Some(wait), ..Self::unavailable(description) }
    }

    pub fn about(self, who: Option<(OwnerId, String)>) -> Self {
        Self { who: self.who.or(who.map(Box::new)), ..self }
    }

    pub fn is_about_someone(&self) -> bool {
        self.who.is_some()
    }

    pub fn of_client(self, id: &str) -> Self {
        Self { client: Some(excerpt(id, 300)), ..self }
    }

    /// In the characters that OAuth allows there.
    pub fn plain_description(&self) -> String {
        self.description.replace('"', "'").replace(|c: char| !matches!(c, ' '..='~') || c == '\\', "?")
    }

    /// Makes `response` the way that this problem is shown.
    pub fn shown_as(self, response: impl IntoResponse) -> Response {
        let mut response = response.into_response();
        let wait = self.retry_after.map(|wait| (header::RETRY_AFTER, HeaderValue::from(wait.as_secs() + 1)));
        response.headers_mut().extend(wait);
        let Self { error, description, who, client, .. } = self;
        response.extensions_mut().insert(Refusal {
            outcome: error.to_owned(),
            cause: description,
            who: who.map(|who| *who),
            client,
        });
        response
    }
}

impl From<Outage> for Problem {
    fn from(outage: Outage) -> Self {
        tracing::debug!("{outage}");
        Self::no_database()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED)
            .then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"toolyard\"")]);
        let shown = (
            self.status,
            challenge,
            Json(json!({ "error": self.error, "error_description": self.plain_description() })),
        );
        self.shown_as(shown)
    }
}

pub fn within_rate(limit: &PerAddress, address: IpAddr, what: &str) -> Answer<()> {
    limit.check(address).map_err(|wait| {
        let description =
            format!("This address is over the limit of {} {what} a minute (TOOLYARD_SIGN_IN_RATE).", limit.per_minute);
        Problem::too_many(description, wait)
    })
}
