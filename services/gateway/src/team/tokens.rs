//! `toolyard token`.

use std::time::Duration;

use chrono::Utc;
use toolyard_catalog::{Failure, Scopes, excerpt, object, timestamp};
use toolyard_common::settings::AuthMode;
use toolyard_proto::v1::{CreateToken, TeamReply};
use toolyard_proto::{email_address, member_name};

use super::{Done, listed, noted, users};
use crate::Service;
use crate::identity::{API_TOKEN_PREFIX, Claims, hash, new_secret};
use crate::store::{NewGrant, PrincipalKind, PrincipalRow, SecretKind};

const LONGEST_LIFETIME: Duration = Duration::from_hours(100 * 365 * 24);

pub async fn create(service: &Service, request: &CreateToken) -> Done {
    let asked = Scopes::exactly(&request.scopes).map_err(Failure::invalid)?;
    let owner = match users::find(service, &request.user).await? {
        Some(owner) => owner,
        None => newcomer(service, &request.user).await?,
    };
    let role = service.admit(&owner).map_err(Failure::invalid)?;
    let scopes = if asked.is_empty() { role.scopes } else { asked.and(role.scopes) };
    if asked != Scopes::ALL && !role.scopes.covers(asked) {
        let (name, roles) = (&owner.name, role.roles.join(", "));
        return Err(Failure::invalid(format!("{name} has the role {roles}, whose scopes are only: {}", role.scopes)));
    }
    let token = new_secret(API_TOKEN_PREFIX);
    let expires_at =
        request.lifetime_seconds.map(|seconds| Utc::now() + Duration::from_secs(seconds).min(LONGEST_LIFETIME));
    let label = excerpt(&request.label.replace(char::is_control, " "), 100);
    let grant = NewGrant {
        principal: owner.id,
        label: &label,
        scopes,
        oauth: None,
        secret: (SecretKind::Api, hash(&token)),
        expires_at,
    };
    let id = service.store.create_grant(grant).await?.to_string();
    let expires = expires_at.map(timestamp);
    let until = expires.as_ref().map_or("does not expire".to_owned(), |expiry| format!("expires at {expiry}"));
    let mut notes =
        vec![format!("Made {id} for {}, with {scopes}. It {until}, and cannot be shown again.", owner.name)];
    if owner.kind == PrincipalKind::Person && owner.logged_in_at.is_some() {
        notes.push("It works only while their last sign-in is within TOOLYARD_MAX_LOGIN_AGE.".to_owned());
    }
    if service.settings.auth_mode == AuthMode::None {
        notes.push("With MCP_AUTH_MODE=none, no token is looked at.".to_owned());
    }
    let row = object! { "id": id, "user": owner.name, "scopes": scopes.names(), "expires": expires, "token": token };
    Ok(TeamReply { notes, ..listed([row]) })
}

/// A service is made by its first token. So is a person, where there is no provider to vouch for them.
async fn newcomer(service: &Service, user: &str) -> Result<PrincipalRow, Failure> {
    let name = member_name(user).unwrap_or_default();
    let is_plain = |name: &str| {
        name.len() <= 63 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    let has_provider = service.settings.auth_mode.has_provider();
    let kind = match (name.strip_prefix("service:"), email_address(&name)) {
        (Some(name), _) if is_plain(name) => PrincipalKind::Service,
        (_, Some(_)) if !has_provider => PrincipalKind::Person,
        (_, Some(_)) => {
            let at =
                if service.settings.serves_oauth() { format!(" at {}/login", service.base) } else { String::new() };
            return Err(Failure::invalid(format!("{name} has not signed in yet; they can do so{at}")));
        }
        _ => {
            return Err(Failure::invalid(
                "the user must be an e-mail address, operator, or service:NAME with a plain name",
            ));
        }
    };
    if service.identity.roles.of(kind, &name, &[]).is_none() {
        return Err(Failure::invalid(format!("{name} has no role; list them under `people` of one in toolyard.toml")));
    }
    Ok(service.store.record_principal(&Claims::local(kind, &name)).await?)
}

pub async fn list(service: &Service, user: &str) -> Done {
    let owner = if user.is_empty() { None } else { Some(users::existing(service, user).await?.id) };
    Ok(listed(service.store.live_grants(owner).await?))
}

/// By its id, or by the token itself, for one that has been found where it should not be.
pub async fn revoke(service: &Service, given: &str) -> Done {
    let unknown = || Failure::invalid("there is no such token; `toolyard token list` shows their ids");
    let id = match given.parse() {
        Ok(id) => id,
        Err(_) => service.store.credential(hash(given)).await?.ok_or_else(unknown)?.grant_id,
    };
    let owner = service.store.revoke_grant(id).await?.ok_or_else(unknown)?;
    service.spread_revocations(None).await;
    Ok(noted([format!("Revoked {id}, which was {owner}'s.")]))
}
