//! The bridge's credential: a token, or a GitHub App that gets one for each repository.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use chrono::{DateTime, TimeDelta, Utc};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;
use toolyard_catalog::{Code, Failure};
use toolyard_common::settings::bridge::Bridge as Config;
use toolyard_common::settings::{Secret, Settings};

use super::{Call, Github, Urgency};
use crate::text::Redactor;

/// A fetch may take most of this.
const RENEW_BEFORE: TimeDelta = TimeDelta::minutes(20);

pub enum Login {
    Token(Secret),
    App { id: u64, key: EncodingKey, tokens: Mutex<HashMap<String, Issued>> },
}

#[derive(Deserialize)]
pub struct Issued {
    token: String,
    expires_at: DateTime<Utc>,
}

impl Login {
    pub fn of(settings: &Settings, config: &Config) -> Result<Self> {
        match (config.app_id, &settings.bridge_app_key, &settings.bridge_token) {
            (Some(id), Some(key), _) => {
                // `.env` has it on one line.
                let key = EncodingKey::from_rsa_pem(key.expose().replace("\\n", "\n").as_bytes()).ok();
                let key = key.context(
                    "TOOLYARD_BRIDGE_APP_KEY must be the RSA private key that GitHub made for the App, as PEM",
                )?;
                Ok(Self::App { id, key, tokens: Mutex::default() })
            }
            (Some(_), None, _) | (None, Some(_), None) => {
                bail!("bridge.app_id and TOOLYARD_BRIDGE_APP_KEY go together")
            }
            (None, _, Some(token)) if token.expose().bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Self::Token(token.clone()))
            }
            (None, _, Some(_)) => bail!("TOOLYARD_BRIDGE_TOKEN has characters that no token has"),
            (None, None, None) => {
                bail!("the bridge needs TOOLYARD_BRIDGE_TOKEN, or bridge.app_id and TOOLYARD_BRIDGE_APP_KEY")
            }
        }
    }

    /// Whose rate limit a request counts against.
    pub fn account(&self, repository: &str) -> String {
        match self {
            Self::Token(_) => "token".to_owned(),
            Self::App { .. } => format!("app:{}", repository.split('/').next().unwrap_or_default().to_lowercase()),
        }
    }

    pub fn forget(&self, repository: &str) {
        if let Self::App { tokens, .. } = self {
            tokens.lock().remove(repository);
        }
    }
}

impl Github {
    pub async fn token(&self, repository: &str) -> Result<String, Failure> {
        let (id, key, tokens) = match &self.login {
            Login::Token(token) => return Ok(token.expose().to_owned()),
            Login::App { id, key, tokens } => (id, key, tokens),
        };
        if let Some(issued) =
            tokens.lock().get(repository).filter(|issued| issued.expires_at - Utc::now() > RENEW_BEFORE)
        {
            return Ok(issued.token.clone());
        }
        // From a minute ago, in case GitHub's clock is behind.
        let now = Utc::now().timestamp();
        let claims = json!({ "iat": now - 60, "exp": now + 480, "iss": id.to_string() });
        let assertion = jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, key)
            .map_err(|_| Failure::new(Code::GithubFailed, "TOOLYARD_BRIDGE_APP_KEY cannot sign."))?;
        let find =
            Call { urgency: Urgency::Final, ..Call::get(repository, self.rest(repository, "installation", &[])) };
        let installation =
            self.send_as("app", &assertion, &find).await?.accepted()?.body["id"].as_u64().unwrap_or_default();
        let issue = Call {
            method: Method::POST,
            url: self.api_url(&format!("app/installations/{installation}/access_tokens")),
            body: Some(json!({ "repositories": [repository.rsplit('/').next()] })),
            ..find
        };
        let issued: Issued = self.send_as("app", &assertion, &issue).await?.accepted()?.read()?;
        let token = issued.token.clone();
        tokens.lock().insert(repository.to_owned(), issued);
        Ok(token)
    }

    pub fn redactor(&self) -> Redactor {
        let known = match &self.login {
            Login::Token(token) => vec![token.expose().to_owned()],
            Login::App { tokens, .. } => tokens.lock().values().map(|issued| issued.token.clone()).collect(),
        };
        Redactor { known }
    }
}
