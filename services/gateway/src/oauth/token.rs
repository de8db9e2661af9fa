//! `/token` and `/revoke`.

use std::net::IpAddr;
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chrono::Utc;
use serde_json::json;
use toolyard_catalog::Scopes;
use url::Url;

use super::params::Params;
use super::problem::{Answer, Problem, within_rate};
use super::{Authorization, Server};
use crate::audit::{self, Entry, Kind};
use crate::identity::{hash, new_secret};
use crate::store::{Credential, NewTokens, SecretKind};
use crate::web::Address;

/// A connection that is not used for this long ends.
const REFRESH_LIFETIME: Duration = Duration::from_hours(7 * 24);

pub async fn token(State(server): State<Server>, Address(address): Address, request: Request) -> Answer {
    server.exchange(request).await.or_else(|problem| server.failed(address, problem))
}

pub async fn revoke(State(server): State<Server>, Address(address): Address, request: Request) -> Answer {
    server.revoke(address, request).await.or_else(|problem| server.failed(address, problem))
}

fn invalid_grant(why: &str) -> Problem {
    Problem::new("invalid_grant", why)
}

impl Server {
    /// A problem that concerns a real grant is always told, since the client must learn that it has to sign in again.
    fn failed(&self, address: IpAddr, problem: Problem) -> Answer {
        if !problem.is_about_someone() {
            within_rate(&self.oauth.failed_exchanges, address, "failed requests")?;
        }
        Err(problem)
    }

    async fn exchange(&self, request: Request) -> Answer {
        let (headers, params) = Params::read(request).await?;
        let (kind, name) = match params.required("grant_type")? {
            "authorization_code" => (SecretKind::Code, "code"),
            "refresh_token" => (SecretKind::Refresh, "refresh_token"),
            _ => {
                return Err(Problem::new(
                    "unsupported_grant_type",
                    "grant_type must be authorization_code or refresh_token.",
                ));
            }
        };
        let (client, uses_key) = self.authenticate_client(&headers, &params).await?;
        let redeem = async {
            params.check_resources(&self.service.base)?;
            let found = self.service.store.credential(hash(params.required(name)?)).await?;
            let found = found.filter(|found| found.secret_kind == kind && found.client.as_ref() == Some(&client.id));
            let found = found.ok_or_else(|| {
                invalid_grant(&format!("The {name} is wrong, revoked or another client's. Sign in again."))
            })?;
            self.redeem(&found, name, &params, uses_key)
                .await
                .map_err(|problem| problem.about(Some(found.principal.who())))
        };
        redeem.await.map_err(|problem| problem.of_client(&client.id))
    }

    async fn redeem(&self, found: &Credential, name: &str, params: &Params, uses_key: bool) -> Answer {
        let (service, settings) = (&self.service, &self.service.settings);
        let (role, _) =
            service.check_credential(found).map_err(|why| invalid_grant(&format!("The {name} is refused: {why}.")))?;
        let asked = found.request.as_deref().ok_or_else(|| invalid_grant("The grant has no request."))?;
        if found.uses_key && !uses_key {
            return Err(Problem::new(
                "invalid_client",
                "This grant was made with private_key_jwt, and needs it still.",
            ));
        }
        let (scopes, grace) = match found.secret_kind {
            SecretKind::Code => check_code(asked, params).map(|()| (found.scopes(), Duration::ZERO))?,
            _ => (narrowed(found.scopes(), asked, params)?, settings.refresh_grace),
        };
        let (now, login_ends) = (Utc::now(), service.login_ends(found));
        let ends = |lifetime| login_ends.into_iter().fold(now + lifetime, Ord::min);
        let (access, refresh) = (new_secret("tya_"), new_secret("tyr_"));
        let scopes = if asked.follows_role() && scopes == Scopes::ALL { scopes } else { scopes.and(role.scopes) };
        if scopes.is_empty() {
            return Err(invalid_grant("Your role no longer has any of this grant's scopes. Sign in again."));
        }
        let new = NewTokens {
            access: (hash(&access), ends(settings.access_token_lifetime)),
            refresh: (hash(&refresh), ends(REFRESH_LIFETIME)),
            scopes,
            uses_key,
        };
        if !service.store.issue(found, grace, &new).await? {
            // Either this caller or the first one stole it, and there is no telling which.
            service.store.revoke_grant(found.grant_id).await?;
            service.spread_revocations(None).await;
            return Err(invalid_grant(&format!(
                "The {name} was used before, so all of its tokens are revoked. Sign in again."
            )));
        }
        let expires_in = (new.access.1 - now).num_seconds().max(1);
        // In the client's own words if it has all that it asked for, or it may warn its user that it has not.
        let scope = if scopes == Scopes::known(&asked.scopes) { asked.scopes.join(" ") } else { scopes.to_string() };
        let tokens = json!({ "access_token": access, "token_type": "bearer", "expires_in": expires_in, "refresh_token": refresh, "scope": scope });
        Ok(Json(tokens).into_response())
    }

    /// A refresh token takes its grant with it. A token that is unknown, or another client's, is no error.
    async fn revoke(&self, address: IpAddr, request: Request) -> Answer {
        let (headers, params) = Params::read(request).await?;
        let (client, _) = self.authenticate_client(&headers, &params).await?;
        let (service, key) = (&self.service, hash(params.required("token")?));
        if let Some(found) =
            service.store.credential(key).await?.filter(|found| found.client.as_ref() == Some(&client.id))
        {
            match found.secret_kind {
                SecretKind::Access => service.store.revoke_secret(key).await?,
                _ => drop(service.store.revoke_grant(found.grant_id).await?),
            }
            service.spread_revocations(None).await;
            let mut entry = Entry::new(Kind::Login, "revoke", audit::OK).of(found.principal.who()).at_address(address);
            (entry.client, entry.client_name) = (found.client, Some(found.label));
            service.audit.record(entry);
        }
        Ok(Json(json!({})).into_response())
    }
}

fn check_code(asked: &Authorization, params: &Params) -> Answer<()> {
    if params.get("redirect_uri").is_some_and(|given| Url::parse(given).ok().as_ref() != Some(&asked.redirect_uri)) {
        return Err(invalid_grant("redirect_uri is not the one that the code was sent to."));
    }
    if BASE64_URL_SAFE_NO_PAD.encode(hash(params.required("code_verifier")?)) != asked.code_challenge {
        return Err(invalid_grant("code_verifier does not match the code_challenge."));
    }
    Ok(())
}

/// Never more than was granted. Clients repeat the scope that they first asked for, so that much is no error.
fn narrowed(granted: Scopes, asked: &Authorization, params: &Params) -> Answer<Scopes> {
    let wanted = Scopes::known(params.get("scope").unwrap_or_default().split([' ', ',']));
    if wanted.is_empty() {
        return Ok(granted);
    }
    if !Scopes::known(&asked.scopes).covers(wanted) || wanted.and(granted).is_empty() {
        return Err(Problem::new("invalid_scope", format!("A refresh cannot widen the scope, which is {granted}.")));
    }
    Ok(wanted.and(granted))
}
