//! A GitHub account as a credential: checking a token, a GitHub App's sign-in, and renewing its tokens.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use reqwest::{Client, RequestBuilder, StatusCode, header};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::http;
use toolyard_common::settings::Settings;
use url::Url;

use super::{Secrets, check_secret};
use crate::Service;
use crate::store::CredentialRow;

/// The credential's name.
pub const GITHUB: &str = "github";

const REQUEST_LIMIT: Duration = Duration::from_secs(8);
const MAX_ANSWER_BYTES: usize = 256 << 10;
const RENEW_BEFORE: TimeDelta = TimeDelta::minutes(10);
const WAIT_FOR_A_RENEWAL: Duration = Duration::from_secs(10);

/// Stored beside the token.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    pub host: String,
    pub login: String,
    pub name: String,
    pub no_reply: String,
    /// From the host's git, if the login was copied from there.
    pub git_name: String,
    pub git_email: String,
}

/// What an account is linked with.
#[derive(Default)]
pub struct Linking {
    pub secrets: Secrets,
    pub expires_at: Option<DateTime<Utc>>,
    pub git_name: String,
    pub git_email: String,
}

pub struct Github {
    settings: Arc<Settings>,
    client: OnceLock<Client>,
}

impl Github {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, client: OnceLock::new() }
    }

    pub fn host(&self) -> &str {
        self.settings.github_host()
    }

    fn is_public(&self) -> bool {
        self.host() == "github.com"
    }

    fn client(&self) -> Result<&Client, Failure> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = http::trusted(&self.settings, REQUEST_LIMIT).map_err(|error| self.unreachable(&error))?;
        Ok(self.client.get_or_init(|| client))
    }

    fn unreachable(&self, error: &anyhow::Error) -> Failure {
        Failure::new(Code::Unavailable, format!("The gateway cannot use {}: {error:#}.", self.host()))
    }

    async fn ask<T: serde::de::DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Failure> {
        let response = http::send(request.header(header::ACCEPT, "application/json"))
            .await
            .map_err(|error| self.unreachable(&error))?;
        if response.status() == StatusCode::UNAUTHORIZED {
            return Err(Failure::new(
                Code::GithubFailed,
                format!("{} does not accept the token; it is wrong, expired or revoked.", self.host()),
            ));
        }
        let read = async {
            anyhow::ensure!(response.status().is_success(), "it answered {}", response.status());
            // The parser's own message could quote a token.
            serde_json::from_slice(&http::body(response, MAX_ANSWER_BYTES).await?)
                .map_err(|_| anyhow::anyhow!("its answer is not GitHub's"))
        };
        read.await.map_err(|error| self.unreachable(&error))
    }

    pub async fn account(&self, token: &str) -> Result<Account, Failure> {
        #[derive(Deserialize)]
        struct User {
            id: u64,
            login: String,
            name: Option<String>,
        }
        let url = if self.is_public() {
            "https://api.github.com/user".to_owned()
        } else {
            format!("https://{}/api/v3/user", self.host())
        };
        let User { id, login, name } = self.ask(self.client()?.get(url).bearer_auth(token)).await?;
        let [login, name] =
            [login, name.unwrap_or_default()].map(|text| excerpt(&text.replace(char::is_control, " "), 100));
        let no_reply =
            format!("{id}+{login}@users.noreply.{}", self.settings.github_url.host_str().unwrap_or_default());
        Ok(Account { host: self.host().to_owned(), login, name, no_reply, ..Account::default() })
    }

    /// `None` if there is no GitHub App.
    pub fn authorize_url(&self, state: &str, challenge: &str, back: &str) -> Option<Url> {
        let mut url = self.settings.github_url.join("/login/oauth/authorize").ok()?;
        url.query_pairs_mut().extend_pairs([
            ("client_id", self.settings.github_client_id.as_deref()?),
            ("redirect_uri", back),
            ("state", state),
            ("code_challenge", challenge),
            ("code_challenge_method", "S256"),
        ]);
        Some(url)
    }

    /// Exchanges a code or a refresh token.
    pub async fn exchange(&self, grant: &[(&str, &str)]) -> Result<Linking, Failure> {
        #[derive(Deserialize)]
        struct Tokens {
            access_token: Option<String>,
            refresh_token: Option<String>,
            expires_in: Option<u32>,
            #[serde(default)]
            error: String,
        }
        let (id, secret) = (self.settings.github_client_id.as_deref(), self.settings.github_client_secret.as_ref());
        let app =
            [("client_id", id.unwrap_or_default()), ("client_secret", secret.map_or("", |secret| secret.expose()))];
        let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(app.iter().chain(grant)).finish();
        let request = self.client()?.post(format!("https://{}/login/oauth/access_token", self.host()));
        let tokens: Tokens =
            self.ask(request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)).await?;
        // GitHub sends its errors with status 200.
        let refused =
            || Failure::new(Code::GithubFailed, format!("{} said {}.", self.host(), excerpt(&tokens.error, 100)));
        Ok(Linking {
            secrets: Secrets { secret: tokens.access_token.ok_or_else(refused)?, refresh_token: tokens.refresh_token },
            expires_at: tokens.expires_in.map(|seconds| Utc::now() + TimeDelta::seconds(seconds.into())),
            ..Linking::default()
        })
    }
}

impl Service {
    /// `holder` says whose it is.
    pub async fn link_github(&self, holder: CredentialRow, linking: Linking) -> Result<Account, Failure> {
        let (github, Linking { secrets, expires_at, git_name, git_email }) = (&self.github, linking);
        check_secret(&secrets.secret)?;
        let account = Account { git_name, git_email, ..github.account(&secrets.secret).await? };
        let (hosts, variable) = match github.host() {
            _ if github.is_public() => {
                (vec!["github.com", "api.github.com", "uploads.github.com", "raw.githubusercontent.com"], "GH_TOKEN")
            }
            host => (vec![host], "GH_ENTERPRISE_TOKEN"),
        };
        let row = CredentialRow {
            name: GITHUB.to_owned(),
            hosts: hosts.into_iter().map(String::from).collect(),
            header: header::AUTHORIZATION.to_string(),
            variables: vec![variable.to_owned()],
            account: Some(Json(account.clone())),
            expires_at,
            ..holder
        };
        self.set_credential(row, &secrets).await.map(|()| account)
    }

    /// Renewed first if they are about to expire. `None` if they cannot be opened, or have expired for good.
    pub(super) async fn usable_secrets(self: &Arc<Self>, row: &CredentialRow) -> Result<Option<Secrets>, Failure> {
        let is_ours = row.account.as_ref().is_some_and(|account| account.host == self.github.host());
        if row.expires_at.is_none_or(|expiry| expiry - RENEW_BEFORE > Utc::now()) || !is_ours {
            return Ok(self.secrets_of(row));
        }
        if self.store.claim_renewal(row).await? {
            // In a task of its own: a new refresh token that is not stored is lost.
            let ((done, renewed), service, old) = (tokio::sync::oneshot::channel(), self.clone(), row.clone());
            self.tasks.spawn(async move { _ = done.send(service.renew(&old).await) });
            if let Ok(Err(failure)) = renewed.await {
                tracing::warn!(holder = row.holder(), "a GitHub token could not be renewed: {}", failure.message);
                return Ok(self.secrets_of(row).filter(|_| row.expires_at > Some(Utc::now())));
            }
        }
        let began = tokio::time::Instant::now();
        loop {
            let now = self.store.credential_row(row.id).await?;
            if now.as_ref().is_none_or(|now| now.sealed != row.sealed) || began.elapsed() > WAIT_FOR_A_RENEWAL {
                return Ok(now
                    .filter(|now| now.expires_at.is_none_or(|expiry| expiry > Utc::now()))
                    .and_then(|now| self.secrets_of(&now)));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn renew(&self, row: &CredentialRow) -> Result<(), Failure> {
        let token = self
            .secrets_of(row)
            .ok_or_else(|| Failure::new(Code::Internal, format!("It {}.", super::WRONG_KEY)))?
            .refresh_token;
        let grant = [("grant_type", "refresh_token"), ("refresh_token", &token.unwrap_or_default())];
        match self.github.exchange(&grant).await {
            Ok(new) => Ok(self.store.reseal(row, &self.seal(row, &new.secrets)?, new.expires_at).await?),
            // The person has revoked the app, or has been away for longer than the refresh token lasts.
            Err(failure) if failure.message.contains("bad_refresh_token") => {
                self.remove_credential(row).await.map(drop)
            }
            Err(failure) => Err(failure),
        }
    }
}
