//! GitHub's API, used as it asks to be: one request at a time, writes apart, and nothing while it says to wait.

mod comments;
mod limits;
mod login;
mod provenance;

use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::header::{self, HeaderMap};
use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::http;
use toolyard_common::settings::Settings;
use toolyard_common::settings::bridge::{Bridge as Config, RateLimit};
use url::Url;

pub use self::comments::{Comment, EFFECT_LINE_BYTES, is_ours};
pub use self::login::Login;
pub use self::provenance::Provenance;
use crate::store::Store;

const REQUEST_LIMIT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 64 << 20;
const MAX_REDIRECTS: usize = 3;

/// What github.com is owed, whatever the settings say.
const PUBLIC_WRITE_INTERVAL: Duration = Duration::from_secs(1);
const PUBLIC_POLL_INTERVAL: Duration = Duration::from_secs(15);

/// How far into the rate limit a request may go.
#[derive(Clone, Copy)]
pub enum Urgency {
    Routine,
    /// Into the reserve: a person is needed.
    Needed,
    /// Into the emergency reserve.
    Final,
}

pub struct Github {
    client: Client,
    login: Login,
    store: Store,
    web: Url,
    api: Url,
    graphql: Url,
    version: String,
    reserves: RateLimit,
    write_interval: Duration,
    pub poll_interval: Duration,
    requests: Mutex<()>,
    writes: Mutex<()>,
}

#[derive(Clone)]
pub struct Call<'a> {
    pub repository: &'a str,
    pub method: Method,
    pub url: Url,
    pub body: Option<Value>,
    pub etag: Option<&'a str>,
    pub urgency: Urgency,
}

impl<'a> Call<'a> {
    pub fn get(repository: &'a str, url: Url) -> Self {
        Self { repository, method: Method::GET, url, body: None, etag: None, urgency: Urgency::Routine }
    }
}

pub struct Answer {
    pub status: StatusCode,
    pub etag: Option<String>,
    pub next: Option<Url>,
    pub poll_interval: Option<Duration>,
    pub body: Value,
    asked: String,
}

impl Answer {
    pub fn accepted(self) -> Result<Self, Failure> {
        if self.status.is_success() {
            return Ok(self);
        }
        let said = excerpt(self.body["message"].as_str().unwrap_or_default(), 300);
        Err(Failure::new(Code::GithubFailed, format!("GitHub answered {} to {}: {said}", self.status, self.asked)))
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let malformed = |_| Failure::new(Code::Unavailable, format!("GitHub's answer to {} is malformed.", self.asked));
        T::deserialize(&self.body).map_err(malformed)
    }
}

/// An issue or a comment, as REST has it.
#[derive(Deserialize)]
pub struct Written {
    pub id: i64,
    pub node_id: String,
    body: Option<String>,
    user: Option<User>,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

#[derive(Deserialize)]
struct User {
    id: i64,
}

impl Written {
    pub fn body(&self) -> &str {
        self.body.as_deref().unwrap_or_default()
    }

    pub fn author(&self) -> Option<i64> {
        self.user.as_ref().map(|user| user.id)
    }
}

impl Github {
    pub fn new(settings: &Settings, config: &Config, store: Store) -> anyhow::Result<Self> {
        let web = config.url.as_ref().unwrap_or(&settings.github_url).clone();
        let is_public = web.domain().is_some_and(|host| host == "github.com" || host.ends_with(".ghe.com"));
        let (api, graphql) = match is_public {
            true => {
                let api: Url = format!("https://api.{}/", web.authority()).parse()?;
                (api.clone(), api.join("graphql")?)
            }
            false => (web.join("api/v3/")?, web.join("api/graphql")?),
        };
        let at_least = |floor| if is_public { floor } else { Duration::ZERO };
        let write_interval = Duration::from_millis(config.rate_limit.write_interval_ms.into());
        Ok(Self {
            client: http::trusted(settings, REQUEST_LIMIT)?,
            login: Login::of(settings, config)?,
            version: config.api_version.clone(),
            reserves: config.rate_limit.clone(),
            write_interval: write_interval.max(at_least(PUBLIC_WRITE_INTERVAL)),
            poll_interval: config.poll_interval.max(at_least(PUBLIC_POLL_INTERVAL)),
            requests: Mutex::default(),
            writes: Mutex::default(),
            store,
            web,
            api,
            graphql,
        })
    }

    pub fn clone_url(&self, repository: &str) -> String {
        format!("{}{repository}.git", self.web)
    }

    pub fn rest(&self, repository: &str, path: &str, query: &[(&str, &str)]) -> Url {
        let mut url = self.api_url(format!("repos/{repository}/{path}").trim_end_matches('/'));
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        url
    }

    fn api_url(&self, path: &str) -> Url {
        let mut url = self.api.clone();
        url.set_path(&format!("{}{path}", self.api.path()));
        url
    }

    pub async fn send(&self, call: &Call<'_>) -> Result<Answer, Failure> {
        let token = self.token(call.repository).await?;
        let answer = self.send_as(&self.login.account(call.repository), &token, call).await?;
        if answer.status == StatusCode::UNAUTHORIZED {
            self.login.forget(call.repository);
        }
        Ok(answer)
    }

    /// After a failure it may or may not have been carried out.
    pub async fn write(&self, call: &Call<'_>) -> Result<Answer, Failure> {
        let _alone = self.writes.lock().await;
        tokio::time::sleep(self.store.take_write_turn(self.write_interval).await?).await;
        let answer = self.send(call).await;
        let _ = self.store.end_write_turn(self.write_interval).await;
        answer
    }

    async fn graphql(&self, repository: &str, urgency: Urgency, query: Value) -> Result<Value, Failure> {
        let call =
            Call { method: Method::POST, body: Some(query), urgency, ..Call::get(repository, self.graphql.clone()) };
        Ok(self.send(&call).await?.accepted()?.body)
    }

    async fn send_as(&self, account: &str, token: &str, call: &Call<'_>) -> Result<Answer, Failure> {
        let _alone = self.requests.lock().await;
        let limit = format!("{account}/{}", if call.url == self.graphql { "graphql" } else { "core" });
        self.check_limit(account, &limit, call.urgency).await?;
        let (mut url, asked) = (call.url.clone(), format!("{} {}", call.method, call.url.path()));
        let away = |error: anyhow::Error| {
            Failure::new(Code::Unavailable, format!("GitHub did not answer {asked}: {error:#}."))
        };
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.client.request(call.method.clone(), url.clone()).bearer_auth(token);
            request = request
                .header(header::ACCEPT, "application/vnd.github+json")
                .header("x-github-api-version", &self.version);
            request = call.etag.iter().fold(request, |request, etag| request.header(header::IF_NONE_MATCH, *etag));
            let response =
                http::send(call.body.iter().fold(request, |request, body| request.json(body))).await.map_err(away)?;
            let (status, headers) = (response.status(), response.headers().clone());
            let body = serde_json::from_slice(&http::body(response, MAX_ANSWER_BYTES).await.map_err(away)?)
                .unwrap_or_default();
            self.note_limit(account, &limit, status, &headers, &body).await?;
            // The token goes nowhere else.
            let ours = |target: &str| url.join(target).ok().filter(|target| target.origin() == self.api.origin());
            if let Some(moved) = text(&headers, "location").filter(|_| status.is_redirection()).and_then(ours) {
                url = moved;
                continue;
            }
            if status.is_server_error() {
                return Err(away(anyhow::anyhow!(status)));
            }
            let next = next_link(&headers)
                .map(|link| ours(link).ok_or_else(|| away(anyhow::anyhow!("its next page is on another host"))));
            return Ok(Answer {
                etag: text(&headers, "etag").map(String::from),
                next: next.transpose()?,
                poll_interval: number(&headers, "x-poll-interval")
                    .map(|seconds| Duration::from_secs(seconds.clamp(0, 3600).cast_unsigned())),
                asked,
                status,
                body,
            });
        }
        Err(away(anyhow::anyhow!("it keeps redirecting")))
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn number(headers: &HeaderMap, name: &str) -> Option<i64> {
    text(headers, name)?.trim().parse().ok()
}

fn next_link(headers: &HeaderMap) -> Option<&str> {
    let mut links = text(headers, "link")?.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, about)| about.contains("rel=\"next\"")).map(|(url, _)| url)
}
