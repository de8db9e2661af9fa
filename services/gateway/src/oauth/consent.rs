//! The consent page. The provider knows only Toolyard, so it is here that a person agrees to each client, every time.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use chrono::Utc;
use http::{HeaderMap, header};
use toolyard_catalog::Scopes;
use toolyard_common::data_dir::random_secret;
use url::Url;

use super::authorize::redirect;
use super::clients::Client;
use super::cookies::Cookie;
use super::params::Params;
use super::problem::{Answer, Problem, within_rate};
use super::{Authorization, STEP_LIMIT, Server, pages};
use crate::audit::{self, Entry, Kind};
use crate::identity::{Grants, Hash, hash, new_secret};
use crate::store::{NewGrant, PrincipalKind, PrincipalRow, SecretKind};
use crate::web::Address;

pub async fn decide(State(server): State<Server>, Address(address): Address, request: Request) -> Response {
    server.decide(address, request).await.unwrap_or_else(|problem| pages::problem(problem, None))
}

/// One half is in the page and the other in a cookie, so that neither is of use alone.
fn consent_secret(ticket: &str, cookie: &str) -> Hash {
    hash(&format!("{ticket}\0{cookie}"))
}

impl Server {
    pub(super) async fn ask_consent(
        &self,
        address: IpAddr,
        person: &PrincipalRow,
        role: &Grants,
        client: &Client,
        asked: &Authorization,
    ) -> Answer {
        let service = &self.service;
        let scopes = Scopes::known(&asked.scopes).and(role.scopes);
        if scopes.is_empty() {
            let why =
                format!("The client asked only for scopes that your role does not have: {}.", asked.scopes.join(" "));
            return Ok(self.turn_away(Problem::new("invalid_scope", why).about(Some(person.who())), Some(asked)));
        }
        if !client.is_stored {
            service.store.store_document(&client.id, &client.metadata).await?;
        }
        let (ticket, cookie) = (random_secret(), random_secret());
        let consent = consent_secret(&ticket, &cookie);
        let grant = NewGrant {
            principal: person.id,
            label: &client.metadata.name,
            scopes: if asked.follows_role() { Scopes::ALL } else { scopes },
            oauth: Some((asked, service.base.as_str(), service.settings.auth_mode.name())),
            secret: (SecretKind::Consent, consent),
            expires_at: Some(Utc::now() + STEP_LIMIT),
        };
        service.store.create_grant(grant).await?;
        // A service sends its credentials itself, and the demo has none: no browser can be tricked into lending them.
        if person.kind != PrincipalKind::Person {
            return self.answer(address, consent, true).await;
        }
        let page =
            pages::consent(&pages::Consent { base: &service.base, person, client, asked, scopes, ticket: &ticket });
        Ok(([Cookie::of(&service.base, &ticket).set(&cookie)], page).into_response())
    }

    async fn decide(&self, address: IpAddr, request: Request) -> Answer {
        let (headers, params) = Params::read(request).await?;
        let decide = async {
            self.check_own_page(&headers)?;
            let ticket = params.required("ticket")?;
            let cookie = Cookie::of(&self.service.base, ticket);
            let consent = consent_secret(ticket, cookie.get(&headers).unwrap_or_default());
            let response = self.answer(address, consent, params.get("decision") == Some("allow")).await?;
            Answer::Ok(([cookie.clear()], response).into_response())
        };
        decide
            .await
            .or_else(|problem| within_rate(&self.oauth.failed_exchanges, address, "failed requests").and(Err(problem)))
    }

    /// Stricter than other routes: the origins that may call tools may not agree for a person.
    fn check_own_page(&self, headers: &HeaderMap) -> Answer<()> {
        let is_own = |origin: &http::HeaderValue| {
            origin
                .to_str()
                .ok()
                .and_then(|origin| Url::parse(origin).ok())
                .is_some_and(|origin| self.service.base.is_origin_of(&origin))
        };
        // Under some referrer policies a browser calls even the page's own origin "null".
        let site = headers.get("sec-fetch-site");
        let is_same = |origin: &http::HeaderValue| is_own(origin) || (origin == "null" && site.is_some());
        if headers.get_all(header::ORIGIN).iter().all(is_same) && site.is_none_or(|site| site == "same-origin") {
            return Ok(());
        }
        Err(Problem::new(
            "access_denied",
            "The answer came from another origin than the consent page's, so it does not count.",
        ))
    }

    async fn answer(&self, address: IpAddr, consent: Hash, is_allowed: bool) -> Answer {
        let (service, store) = (&self.service, &self.service.store);
        let lost = || {
            Problem::invalid_request("This request has expired or has been answered. Start it again from your client.")
        };
        let found = store.credential(consent).await?;
        let found =
            found.filter(|found| found.secret_kind == SecretKind::Consent && service.check_credential(found).is_ok());
        let found = found.ok_or_else(lost)?;
        let asked = found.request.as_deref().ok_or_else(lost)?;
        if !is_allowed {
            store.revoke_grant(found.grant_id).await?;
            let problem = Problem::new("access_denied", "The person declined.").about(Some(found.principal.who()));
            return Ok(asked.refuse(&service.base, problem));
        }
        let code = new_secret("tyc_");
        if !store.approve(consent, hash(&code), Utc::now() + STEP_LIMIT).await? {
            return Err(lost());
        }
        let mut entry = Entry::new(Kind::Login, "consent", audit::OK).of(found.principal.who()).at_address(address);
        (entry.client, entry.client_name) = (found.client.clone(), Some(found.label.clone()));
        service.audit.record(entry.because(&format!("Granted {} to {}", found.scopes(), asked.redirect_uri)));
        Ok(redirect(&asked.answer_url(&service.base, &[("code", &code)])))
    }
}
