//! How a client proves itself at `/token` and `/revoke`.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Utc};
use http::{HeaderMap, header};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use subtle::ConstantTimeEq;
use toolyard_catalog::JsonObject;

use super::Server;
use super::clients::{AuthMethod, Client};
use super::params::Params;
use super::problem::{Answer, Problem};
use crate::identity::{ASYMMETRIC, Expected, JwtError, KeySet, hash};

const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

/// An assertion's id is remembered until it expires, so it may not last long.
const LONGEST_ASSERTION_SECONDS: i64 = 3700;

const MAX_KEY_SETS: usize = 1000;

fn basic(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let (id, secret) = str::from_utf8(&decoded).ok()?.rsplit_once(':')?;
    let plain = |text| percent_decode_str(text).decode_utf8_lossy().replace('\0', "");
    Some((plain(id), plain(secret)))
}

impl Server {
    /// The client, and whether it proved itself with its key.
    pub(super) async fn authenticate_client(&self, headers: &HeaderMap, params: &Params) -> Answer<(Client, bool)> {
        let (basic_id, basic_secret) = basic(headers).unzip();
        let assertion = params.get("client_assertion");
        let asserted_id = assertion.and_then(|token| {
            let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
            claims["sub"].as_str().map(|id| id.replace('\0', ""))
        });
        let id = basic_id.as_deref().or(params.get("client_id")).or(asserted_id.as_deref());
        let id =
            id.ok_or_else(|| Problem::new("invalid_client", "client_id is missing. The body must be form-encoded."))?;
        let client = self.client(id, false).await?;
        let refuse = |why: &str| Problem::new("invalid_client", why).of_client(id);
        let may_use = |method| client.metadata.methods.contains(&method);
        if let Some(assertion) = assertion {
            if params.get("client_assertion_type") != Some(JWT_BEARER) || !may_use(AuthMethod::PrivateKeyJwt) {
                return Err(refuse("An assertion needs the type jwt-bearer, and a client that lists private_key_jwt."));
            }
            self.check_assertion(&client, assertion).await.map_err(|problem| problem.of_client(id))?;
            return Ok((client, true));
        }
        // A secret is taken in the header or in the form, whichever the client registered for.
        let secret = basic_secret.as_deref().filter(|secret| !secret.is_empty()).or(params.get("client_secret"));
        match (client.secret_hash, secret) {
            (Some(stored), Some(given)) if hash(given).ct_eq(&stored).into() => Ok((client, false)),
            (Some(_), _) => Err(refuse("The client's secret is missing or wrong.")),
            (None, _) if may_use(AuthMethod::None) => Ok((client, false)),
            (None, _) => Err(refuse("This client must prove itself with private_key_jwt.")),
        }
    }

    async fn check_assertion(&self, client: &Client, token: &str) -> Answer<()> {
        let refuse = |why: &str| Problem::new("invalid_client", format!("The client's assertion is refused: {why}."));
        // Nothing is fetched or stored for a client that can have no grant.
        if !client.is_known {
            return Err(Problem::new("invalid_grant", "Nobody has signed in through this client."));
        }
        let claims = self.verified(client, token).await.map_err(|error| match error {
            JwtError::Invalid(why) => refuse(&why),
            JwtError::NoKeys(why) => Problem::unavailable(format!("The client's keys cannot be fetched: {why}.")),
        })?;
        let text = |name| claims.get(name).and_then(Value::as_str);
        let latest = Utc::now().timestamp() + LONGEST_ASSERTION_SECONDS;
        let expiry = claims.get("exp").and_then(Value::as_f64).filter(|expiry| *expiry <= latest as f64);
        let (Some(id), Some(_), true) = (text("jti"), expiry, text("sub") == Some(&client.id)) else {
            return Err(refuse("it needs a jti, the client's id as sub, and an exp within an hour"));
        };
        // With room for the leeway, and for replicas' clocks.
        let forget_at = DateTime::from_timestamp(latest + 300, 0).unwrap_or_default();
        let is_first_use = self.service.store.spend_assertion(hash(&format!("{}\0{id}", client.id)), forget_at).await?;
        if is_first_use { Ok(()) } else { Err(refuse("it has been used before")) }
    }

    async fn verified(&self, client: &Client, token: &str) -> Result<JsonObject, JwtError> {
        let base = &self.service.base;
        let audiences = ["", "/", "/token", "/revoke"].map(|path| format!("{base}{path}"));
        let expected = Expected { algorithms: ASYMMETRIC, issuer: &client.id, audiences: &audiences };
        if let Some(set) = &client.metadata.jwks {
            return KeySet::verify_with(set, token, &expected);
        }
        let url = client.metadata.jwks_uri.clone().unwrap_or_default();
        let keys = {
            let mut sets = self.oauth.client_keys.lock();
            if sets.len() >= MAX_KEY_SETS {
                sets.clear();
            }
            sets.entry(url.clone()).or_default().clone()
        };
        keys.verify(token, &expected, || Ok(self.oauth.guarded.get(&url.parse()?)?)).await
    }
}
