//! Clients: those that registered, and those whose id is the URL of a document about them.

use std::time::Duration;

use anyhow::{Context, ensure};
use chrono::Utc;
use http::header;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolyard_catalog::excerpt;
use toolyard_common::http::{self as outgoing, is_loopback, is_secure};
use toolyard_common::settings::Settings;
use url::Url;

use super::Server;
use super::problem::{Answer, Problem};
use crate::identity::Hash;

const MAX_URL_BYTES: usize = 512;
const MAX_REDIRECTS: usize = 20;
const MAX_NAME_CHARS: usize = 80;
const MAX_DOCUMENT_BYTES: usize = 32 << 10;

/// While a document cannot be read, the last copy serves for this long, so that its host's trouble is not ours.
const COPY_USABLE_FOR: Duration = Duration::from_hours(7 * 24);

/// Claude registers one and may come back by the other.
const CLAUDE_TWINS: [&str; 2] = ["https://claude.ai/api/mcp/auth_callback", "https://claude.com/api/mcp/auth_callback"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AuthMethod {
    None,
    ClientSecretPost,
    ClientSecretBasic,
    PrivateKeyJwt,
}

impl AuthMethod {
    pub const ALL: [Self; 4] = [Self::None, Self::ClientSecretPost, Self::ClientSecretBasic, Self::PrivateKeyJwt];

    pub fn uses_secret(self) -> bool {
        matches!(self, Self::ClientSecretPost | Self::ClientSecretBasic)
    }
}

/// What is kept of a client's metadata. This is stored data.
#[derive(Serialize, Deserialize)]
pub struct ClientMetadata {
    pub name: String,
    pub redirects: Vec<String>,
    /// The preferred one first.
    pub methods: Vec<AuthMethod>,
    pub jwks: Option<Value>,
    pub jwks_uri: Option<String>,
}

impl ClientMetadata {
    /// A redirect that cannot be accepted is left out, because clients send all of theirs together.
    pub fn read(given: &Value, default_method: AuthMethod, settings: &Settings) -> Answer<Self> {
        let invalid = |why: &str| Problem::new("invalid_client_metadata", why);
        let texts = |name| given[name].as_array().into_iter().flatten().filter_map(Value::as_str);
        if !given.is_object() {
            return Err(invalid("The metadata must be a JSON object."));
        }
        let is_acceptable =
            |uri: &&str| plain_url(uri).is_some_and(|url| is_secure(&url) || settings.app_redirects.contains(&url));
        let redirects: Vec<_> = texts("redirect_uris").filter(is_acceptable).map(String::from).collect();
        if !(1..=MAX_REDIRECTS).contains(&redirects.len()) {
            let rule = format!(
                "redirect_uris must have 1 to {MAX_REDIRECTS} URIs of at most {MAX_URL_BYTES} bytes, with no fragment or user, \
                 that are https, loopback or in TOOLYARD_APP_REDIRECTS."
            );
            return Err(Problem::new("invalid_redirect_uri", rule));
        }
        for (list, needed) in [("grant_types", "authorization_code"), ("response_types", "code")] {
            if texts(list).next().is_some() && !texts(list).any(|listed| listed == needed) {
                return Err(invalid(&format!("{list} must have {needed}.")));
            }
        }
        let jwks =
            Some(&given["jwks"]).filter(|set| set["keys"].is_array() && !set.to_string().contains("\\u0000")).cloned();
        let jwks_uri =
            given["jwks_uri"].as_str().and_then(plain_url).filter(|url| url.scheme() == "https").map(String::from);
        let mut named: Vec<_> = given["token_endpoint_auth_method"].as_str().into_iter().collect();
        named.extend(texts("token_endpoint_auth_methods_supported"));
        let mut methods: Vec<_> =
            named.iter().filter_map(|name| AuthMethod::deserialize(Value::from(*name)).ok()).collect();
        methods.extend(named.is_empty().then_some(default_method));
        methods.retain(|method| *method != AuthMethod::PrivateKeyJwt || jwks.is_some() || jwks_uri.is_some());
        if methods.is_empty() {
            return Err(invalid(
                "token_endpoint_auth_method must be none, client_secret_post, client_secret_basic, or private_key_jwt with \
                 jwks or an https jwks_uri.",
            ));
        }
        Ok(Self {
            name: visible(given["client_name"].as_str().unwrap_or_default()),
            redirects,
            methods,
            jwks,
            jwks_uri,
        })
    }

    /// Where the answer goes. The port of a loopback redirect is the client's to choose each time.
    pub fn redirect(&self, asked: Option<&str>) -> Answer<Url> {
        let only = (self.redirects.len() == 1).then(|| self.redirects[0].as_str());
        let asked = asked.or(only).ok_or_else(|| Problem::invalid_request("redirect_uri is missing."))?;
        let comparable = |mut url: Url| {
            if url.scheme() == "http" && url.host_str().is_some_and(is_loopback) {
                let _ = url.set_port(None);
            }
            if CLAUDE_TWINS.contains(&url.as_str()) { CLAUDE_TWINS[0].to_owned() } else { url.into() }
        };
        let listed: Vec<_> = self.redirects.iter().filter_map(|uri| plain_url(uri)).map(comparable).collect();
        plain_url(asked).filter(|url| listed.contains(&comparable(url.clone()))).ok_or_else(|| {
            Problem::invalid_request(format!(
                "The redirect_uri {} is not one that this client lists.",
                excerpt(asked, 200)
            ))
        })
    }
}

fn plain_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok().filter(|_| text.len() <= MAX_URL_BYTES && !text.contains(char::is_control))?;
    (url.fragment().is_none() && url.username().is_empty() && url.password().is_none()).then_some(url)
}

/// Without the characters that hide or reorder the text around them.
fn visible(name: &str) -> String {
    let is_hidden = |c: char| {
        c.is_control() || matches!(c, '\u{200B}'..='\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2060}'..='\u{2069}')
    };
    excerpt(name.replace(is_hidden, " ").trim(), MAX_NAME_CHARS)
}

pub struct Client {
    pub id: String,
    pub metadata: ClientMetadata,
    pub secret_hash: Option<Hash>,
    /// Someone has signed in through it.
    pub is_known: bool,
    pub is_stored: bool,
}

impl Client {
    /// The site that vouches for a client whose id is a URL.
    pub fn publisher(&self) -> Option<String> {
        document_url(&self.id)?.host_str().map(String::from)
    }
}

/// For when their documents cannot be fetched: claude.ai turns away many data centres' addresses.
fn built_in(id: &str) -> Option<ClientMetadata> {
    let (name, redirects) = match id {
        "https://claude.ai/oauth/mcp-oauth-client-metadata" => ("Claude", CLAUDE_TWINS),
        "https://claude.ai/oauth/claude-code-client-metadata" => {
            ("Claude Code", ["http://localhost/callback", "http://127.0.0.1/callback"])
        }
        _ => return None,
    };
    let redirects = redirects.map(String::from).into();
    Some(ClientMetadata {
        name: name.to_owned(),
        redirects,
        methods: vec![AuthMethod::None],
        jwks: None,
        jwks_uri: None,
    })
}

/// An id must be in its one normal spelling, or one document could pass for many clients.
fn document_url(id: &str) -> Option<Url> {
    plain_url(id).filter(|url| url.scheme() == "https" && url.path() != "/" && url.as_str() == id)
}

impl Server {
    /// A stranger's document is fetched only if `may_be_new`, and is not stored until someone signs in through it.
    pub(super) async fn client(&self, id: &str, may_be_new: bool) -> Answer<Client> {
        let (store, settings) = (&self.service.store, &self.service.settings);
        let refuse = |why: String| Problem::new("invalid_client", why).of_client(id);
        let unreadable = |error: anyhow::Error| {
            let advice =
                "If this server cannot reach it, TOOLYARD_CLIENT_DOCUMENTS=false makes clients register instead";
            format!("The client's metadata at {id} cannot be used: {error:#}. {advice}.")
        };
        let url = document_url(id).filter(|_| settings.client_documents);
        let Some(row) = store.client(id).await?.filter(|row| row.fetched_at.is_none() || url.is_some()) else {
            let unknown =
                || refuse("This client is not registered. Remove the server from it, and add it again.".to_owned());
            let url = url.filter(|_| may_be_new).ok_or_else(unknown)?;
            let metadata =
                self.document(&url).await.or_else(|error| built_in(id).ok_or_else(|| refuse(unreadable(error))))?;
            return Ok(Client { id: id.to_owned(), metadata, secret_hash: None, is_known: false, is_stored: false });
        };
        let mut metadata = row.metadata.0;
        if let Some((url, fetched_at)) = url.zip(row.fetched_at) {
            let is_too_old = fetched_at + COPY_USABLE_FOR < Utc::now() && built_in(id).is_none();
            if store.claim_document_check(id).await? || is_too_old {
                match self.document(&url).await {
                    Ok(fresh) => {
                        store.store_document(id, &fresh).await?;
                        metadata = fresh;
                    }
                    Err(error) if is_too_old => return Err(refuse(unreadable(error))),
                    Err(error) => tracing::warn!("{} The last copy serves.", unreadable(error)),
                }
            }
        }
        Ok(Client { id: id.to_owned(), metadata, secret_hash: row.secret_hash, is_known: row.known, is_stored: true })
    }

    async fn document(&self, url: &Url) -> anyhow::Result<ClientMetadata> {
        let request = self.oauth.guarded.get(url)?.header(header::ACCEPT, "application/json");
        let given: Value = serde_json::from_slice(&outgoing::fetch(request, MAX_DOCUMENT_BYTES).await?)
            .ok()
            .context("it is not JSON")?;
        ensure!(given["client_id"] == url.as_str(), "its client_id is not its own URL");
        let metadata = ClientMetadata::read(&given, AuthMethod::None, &self.service.settings);
        let mut metadata =
            metadata.map_err(|problem| anyhow::anyhow!(problem.description.trim_end_matches('.').to_owned()))?;
        metadata.methods.retain(|method| !method.uses_secret());
        ensure!(!metadata.methods.is_empty(), "a published client cannot have a secret");
        Ok(metadata)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_copies_allow_only_their_own_redirects() {
        let allows = |id: &str, redirect| {
            built_in(&format!("https://claude.ai/oauth/{id}")).unwrap().redirect(Some(redirect)).is_ok()
        };
        assert!(allows("claude-code-client-metadata", "http://localhost:60202/callback"));
        assert!(allows("mcp-oauth-client-metadata", CLAUDE_TWINS[1]));
        assert!(!allows("mcp-oauth-client-metadata", "http://localhost:60202/callback"));
        assert!(built_in("https://claude.ai/other").is_none());
    }
}
