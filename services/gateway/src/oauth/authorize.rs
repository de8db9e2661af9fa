//! `/authorize`: checks a client's request, and sends its person on to sign in.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use serde::{Deserialize, Serialize};
use toolyard_catalog::{ALL_SCOPES, Scopes};
use url::Url;

use super::params::Params;
use super::problem::{Answer, Problem, within_rate};
use super::{Server, metadata, pages};
use crate::base::Base;
use crate::web::Address;

const MAX_STATE_BYTES: usize = 1500;

/// A request whose client and redirect have been checked. This is stored data.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authorization {
    pub client_id: String,
    pub redirect_uri: Url,
    pub state: Option<String>,
    pub code_challenge: String,
    pub scopes: Vec<String>,
}

impl Authorization {
    /// `mcp:tools` stands for all that the person's role has, whenever the token is used.
    pub fn follows_role(&self) -> bool {
        self.scopes.iter().any(|scope| scope == ALL_SCOPES)
    }

    pub fn answer_url(&self, base: &Base, answer: &[(&str, &str)]) -> Url {
        let mut url = self.redirect_uri.clone();
        let state = self.state.as_deref().map(|state| ("state", state));
        url.query_pairs_mut().extend_pairs(answer).extend_pairs(state).append_pair("iss", base.as_str());
        url
    }

    pub fn error_url(&self, base: &Base, problem: &Problem) -> Url {
        self.answer_url(base, &[("error", problem.error), ("error_description", &problem.plain_description())])
    }

    pub fn refuse(&self, base: &Base, problem: Problem) -> Response {
        let back = redirect(&self.error_url(base, &problem));
        problem.of_client(&self.client_id).shown_as(back)
    }
}

pub fn redirect(to: &Url) -> Response {
    (StatusCode::FOUND, [(header::LOCATION, to.as_str())]).into_response()
}

pub async fn authorize(State(server): State<Server>, Address(address): Address, request: Request) -> Response {
    server.authorize(address, request).await.unwrap_or_else(|problem| pages::problem(problem, None))
}

impl Server {
    /// Until the redirect is known to be the client's, a problem is shown to the person and sent nowhere.
    async fn authorize(&self, address: IpAddr, request: Request) -> Answer {
        within_rate(&self.oauth.sign_ins, address, "sign-in requests")?;
        let (headers, params) = Params::read(request).await?;
        let client = self.client(params.required("client_id")?, true).await?;
        let named: Vec<_> = params.get("scope").unwrap_or_default().split([' ', ',']).collect();
        // A client that names none of our scopes is offered all that the person has.
        let default = Scopes::known(&named).is_empty().then_some(ALL_SCOPES);
        let asked = metadata::scopes().into_iter().filter(|scope| named.contains(scope) || default == Some(scope));
        let authorization = Authorization {
            client_id: client.id.clone(),
            redirect_uri: client
                .metadata
                .redirect(params.get("redirect_uri"))
                .map_err(|problem| problem.of_client(&client.id))?,
            state: params.get("state").map(String::from),
            code_challenge: params.get("code_challenge").unwrap_or_default().to_owned(),
            scopes: asked.map(String::from).collect(),
        };
        if authorization.state.as_ref().is_some_and(|state| state.len() > MAX_STATE_BYTES) {
            return Err(Problem::invalid_request(format!("state is over the limit of {MAX_STATE_BYTES} bytes."))
                .of_client(&client.id));
        }
        let begin = async {
            check(&params, &self.service.base)?;
            self.service.store.touch_client(&client.id).await?;
            self.begin_login(address, &headers, super::login::Purpose::Consent(Box::new(client), &authorization)).await
        };
        Ok(begin.await.unwrap_or_else(|problem| authorization.refuse(&self.service.base, problem)))
    }
}

fn check(params: &Params, base: &Base) -> Answer<()> {
    if params.get("response_type") != Some("code") {
        return Err(Problem::new("unsupported_response_type", "response_type must be code."));
    }
    let is_digest =
        |text: &str| text.len() == 43 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if params.get("code_challenge_method") != Some("S256") || !params.get("code_challenge").is_some_and(is_digest) {
        return Err(Problem::invalid_request(
            "PKCE is needed: code_challenge_method S256, and a code_challenge of 43 characters.",
        ));
    }
    params.check_resources(base)
}
