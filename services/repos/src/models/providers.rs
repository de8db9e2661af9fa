//! Reaching a provider, and seeing that its model is ready before a sandbox is started for it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use reqwest::header::HeaderValue;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::http;
use toolyard_common::lifecycle::Backoff;
use toolyard_common::settings::{Model, Provider, Secret};

use crate::Service;

const LONGEST_ANSWER: Duration = Duration::from_hours(1);
const PROBE_WITHIN: Duration = Duration::from_secs(10);
pub const ANTHROPIC_VERSION: &str = "2023-06-01";

type Notes<'a> = &'a mut (dyn FnMut(&str) + Send);

impl Service {
    pub(super) async fn to_provider(
        &self,
        model: &Model,
        method: Method,
        path: &str,
        key: Option<&Secret>,
        version: &str,
    ) -> Result<RequestBuilder> {
        let client = self.http.get_or_try_init(|| async { http::trusted(&self.settings, LONGEST_ANSWER) }).await?;
        let mut request = client.request(method, format!("{}{path}", self.settings.endpoint(model)));
        if model.backend != Provider::Openai {
            request = request.header("anthropic-version", version);
        }
        let Some(key) = key else { return Ok(request) };
        if model.backend != Provider::Anthropic {
            return Ok(request.bearer_auth(key.expose()));
        }
        let mut key = HeaderValue::try_from(key.expose())?;
        key.set_sensitive(true);
        Ok(request.header("x-api-key", key))
    }

    async fn ask_provider(&self, model: &Model, path: &str, body: Option<Value>, limit: Duration) -> Result<Response> {
        let (method, key) =
            (if body.is_some() { Method::POST } else { Method::GET }, self.settings.provider_key(model)?);
        let request = self.to_provider(model, method, path, key.as_ref(), ANTHROPIC_VERSION).await?.timeout(limit);
        http::send(body.iter().fold(request, RequestBuilder::json)).await.context("it cannot be reached")
    }
}

pub async fn make_ready(service: &Service, id: &str, model: &Model, note: Notes<'_>) -> Result<(), Failure> {
    let name = model.model_name.as_deref().unwrap_or(id);
    let ready = async {
        service.settings.provider_key(model)?;
        match model.backend {
            Provider::Anthropic => accepts_the_key(service, model, "/v1/models").await,
            Provider::Openai => accepts_the_key(service, model, "/models").await,
            Provider::Ollama => pull_if_missing(service, model, name, note).await,
            Provider::Vllm => await_loading(service, model, name, note).await,
        }
    };
    let unavailable = |error| {
        Failure::new(Code::ModelUnavailable, format!("The model {id} is unavailable, so nothing ran: {error:#}."))
    };
    ready.await.map_err(unavailable)
}

/// A server or a key that cannot list models may still answer requests.
async fn accepts_the_key(service: &Service, model: &Model, path: &str) -> Result<()> {
    let status = service.ask_provider(model, path, None, PROBE_WITHIN).await?.status();
    ensure!(status != StatusCode::UNAUTHORIZED, "its provider refuses the key");
    ensure!(![502, 503, 504].contains(&status.as_u16()), "its provider answers {status}");
    Ok(())
}

async fn pull_if_missing(service: &Service, model: &Model, name: &str, note: Notes<'_>) -> Result<()> {
    match service.ask_provider(model, "/api/show", Some(json!({ "model": name })), PROBE_WITHIN).await?.status() {
        StatusCode::NOT_FOUND => note(&format!("Pulling {name} into Ollama.")),
        status if status.is_success() => return Ok(()),
        status => bail!("Ollama answers {status}"),
    }
    let progress =
        service.ask_provider(model, "/api/pull", Some(json!({ "model": name })), model.load_timeout()).await?;
    let mut lines = tokio_util::io::StreamReader::new(
        progress.bytes_stream().map_err(|error| std::io::Error::other(error.without_url())),
    )
    .lines();
    while let Some(line) = lines.next_line().await.context("the pull broke off, or took longer than load_timeout")? {
        let step: Value = serde_json::from_str(&line).unwrap_or_default();
        if let Some(error) = step["error"].as_str() {
            bail!("Ollama cannot pull {name}: {}", excerpt(error, 300));
        } else if step["status"] == "success" {
            note(&format!("Pulled {name}."));
            return Ok(());
        }
    }
    bail!("Ollama did not finish pulling {name}")
}

/// vLLM does not even listen until its model is loaded.
async fn await_loading(service: &Service, model: &Model, name: &str, note: Notes<'_>) -> Result<()> {
    let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_secs(5)));
    loop {
        let cause = match service.ask_provider(model, "/health", None, PROBE_WITHIN).await {
            Ok(response) if response.status().is_success() => {
                return accepts_the_key(service, model, "/v1/models").await;
            }
            Ok(response) => format!("it answers {}", response.status()),
            Err(error) => format!("{error:#}"),
        };
        ensure!(
            began.elapsed() < model.load_timeout(),
            "vLLM had not loaded it after {:?} (load_timeout): {cause}",
            model.load_timeout()
        );
        note(&format!("Waiting for vLLM to load {name}."));
        backoff.pause().await;
    }
}

/// Their names, or why that is not known.
pub async fn loaded_in_ollama(service: &Service) -> Value {
    let (mut asked, mut names) = (BTreeSet::new(), Vec::new());
    for model in service.settings.file.models.values().filter(|model| model.backend == Provider::Ollama) {
        if !asked.insert(service.settings.endpoint(model)) {
            continue;
        }
        let loaded = async {
            let response = service.ask_provider(model, "/api/ps", None, Duration::from_secs(3)).await?;
            ensure!(response.status().is_success(), "it answers {}", response.status());
            Ok(serde_json::from_slice::<Value>(&http::body(response, 1 << 20).await?)?)
        };
        match loaded.await {
            Ok(loaded) => names.extend(super::openai::items(&loaded["models"]).map(|model| model["name"].clone())),
            Err(error) => return format!("unreachable: {error:#}").into(),
        }
    }
    names.into()
}
