//! Serves a stdio client by relaying each line to a gateway, so both transports have the same tools and checks.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use serde_json::{Value, json};
use sse_stream::SseStream;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Stdout};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use toolyard_common::settings::Secret;
use url::Url;

use super::PROTOCOL_VERSION;
use crate::web::REFUSED;

#[derive(Clone)]
pub struct Server {
    pub url: Url,
    pub token: Option<Secret>,
}

/// Relays until stdin ends and every request has its answer. `locate` is asked again whenever the server refuses
/// a connection, since it may have moved or need starting.
pub async fn relay(locate: impl AsyncFn() -> Result<Server>) -> Result<()> {
    let server = locate().await?;
    // Plain HTTP needs no root certificates, which a small system may lack.
    let http = if server.url.scheme() == "http" {
        reqwest::Client::builder().no_proxy().tls_certs_only([])
    } else {
        reqwest::Client::builder()
    };
    let relay = Relay {
        http: http.redirect(reqwest::redirect::Policy::none()).build()?,
        locate,
        server: RefCell::new(server),
        negotiated: RefCell::default(),
        in_progress: RefCell::default(),
        stdout: Mutex::new(tokio::io::stdout()),
    };
    let mut lines = BufReader::new(tokio::io::stdin()).split(b'\n');
    let mut pending = FuturesUnordered::new();
    loop {
        tokio::select! {
            line = lines.next_segment() => match line? {
                Some(line) if line.trim_ascii().is_empty() => {}
                Some(line) => pending.push(relay.line(line)),
                None => break,
            },
            Some(written) = pending.next() => written?,
        }
    }
    while pending.next().await.transpose()?.is_some() {}
    Ok(())
}

struct Relay<Locate> {
    http: reqwest::Client,
    locate: Locate,
    server: RefCell<Server>,
    /// The revision that `initialize` settled on.
    negotiated: RefCell<Option<String>>,
    in_progress: RefCell<HashMap<String, CancellationToken>>,
    stdout: Mutex<Stdout>,
}

impl<Locate: AsyncFn() -> Result<Server>> Relay<Locate> {
    /// Fails only if stdout does.
    async fn line(&self, line: Vec<u8>) -> Result<()> {
        // What is not JSON goes on as it is, for the gateway to say what is wrong.
        let message: Value = serde_json::from_slice(&line).unwrap_or_default();
        if message["method"] == "notifications/cancelled" {
            // Closing the request is what cancels it.
            self.in_progress
                .borrow()
                .get(&message["params"]["requestId"].to_string())
                .inspect(|request| request.cancel());
            return Ok(());
        }
        let (id, cancelled) = (&message["id"], CancellationToken::new());
        self.in_progress.borrow_mut().insert(id.to_string(), cancelled.clone());
        let exchanged = self.exchange(&message, line.into(), &cancelled).await;
        self.in_progress.borrow_mut().remove(&id.to_string());
        match exchanged {
            Err(error) if !id.is_null() => {
                self.write(&json!({ "jsonrpc": "2.0", "id": id, "error": { "code": REFUSED, "message": format!("{error:#}") } })).await
            }
            _ => Ok(()),
        }
    }

    /// A cancel takes effect between writes, never within one.
    async fn exchange(&self, message: &Value, line: bytes::Bytes, cancelled: &CancellationToken) -> Result<()> {
        const LOST: &str = "The connection to the Toolyard server broke, and the call may have taken effect";
        let sent = match cancelled.run_until_cancelled(self.post(message, line.clone())).await {
            Some(Err(error)) if error.is_connect() => {
                self.server.replace((self.locate)().await?);
                cancelled.run_until_cancelled(self.post(message, line)).await
            }
            sent => sent,
        };
        let response = match sent {
            None => return Ok(()),
            Some(Err(error)) if error.is_connect() => {
                return Err(error).context("The Toolyard server cannot be reached");
            }
            Some(sent) => sent.context(LOST)?,
        };
        let status = response.status();
        if status == StatusCode::ACCEPTED {
            return Ok(());
        }
        if response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
        {
            let mut events = SseStream::from_bytes_stream(response.bytes_stream());
            while let Some(event) = cancelled.run_until_cancelled(events.next()).await {
                let data = event.context(LOST)?.context(LOST)?.data.unwrap_or_default();
                let Ok(answer) = serde_json::from_str::<Value>(&data) else { continue };
                self.write(&answer).await?;
                if answer.get("method").is_none() {
                    break;
                }
            }
            return Ok(());
        }
        let body = response.bytes().await.context(LOST)?;
        let Some(mut answer) = serde_json::from_slice::<Value>(&body)
            .ok()
            .filter(|answer| answer.is_array() || answer.get("jsonrpc").is_some())
        else {
            bail!("The server answered {status}: {}", toolyard_catalog::excerpt(&String::from_utf8_lossy(&body), 300));
        };
        if message["method"] == "initialize" {
            self.negotiated.replace(answer["result"]["protocolVersion"].as_str().map(String::from));
        }
        // Over HTTP a refusal needs no id. Here nothing else ties it to its request.
        if answer.get("error").is_some() && answer["id"].is_null() {
            answer["id"] = message["id"].clone();
        }
        self.write(&answer).await
    }

    fn post(
        &self,
        message: &Value,
        line: bytes::Bytes,
    ) -> impl Future<Output = reqwest::Result<reqwest::Response>> + use<Locate> {
        let params = &message["params"];
        let negotiated = self.negotiated.borrow();
        let own_version = params["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str();
        let wanted = [
            (header::CONTENT_TYPE, Some("application/json")),
            (header::ACCEPT, Some("application/json, text/event-stream")),
            (PROTOCOL_VERSION, own_version.or(negotiated.as_deref().filter(|_| message["method"] != "initialize"))),
            (HeaderName::from_static("mcp-method"), message["method"].as_str()),
            (
                HeaderName::from_static("mcp-name"),
                ["name", "uri", "taskId"].iter().find_map(|key| params[key].as_str()),
            ),
        ];
        let headers: HeaderMap =
            wanted.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::from_str(value?).ok()?))).collect();
        let server = self.server.borrow();
        let request = self.http.post(server.url.clone()).headers(headers).body(line);
        server.token.iter().fold(request, |request, token| request.bearer_auth(token.expose())).send()
    }

    async fn write(&self, message: &Value) -> Result<()> {
        let mut stdout = self.stdout.lock().await;
        stdout.write_all(format!("{message}\n").as_bytes()).await?;
        Ok(stdout.flush().await?)
    }
}
