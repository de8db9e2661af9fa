//! One request that has been granted, from the provider's answer to the settling of its cost.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use sse_stream::SseStream;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use toolyard_catalog::excerpt;
use toolyard_catalog::repos_result::{model_error, model_json};
use toolyard_common::http;
use toolyard_common::settings::{Model, Provider, Secret};
use toolyard_proto::PIPE_PIECE_BYTES;
use toolyard_proto::v1::{ModelPiece, ModelReply};

use super::meter::Meter;
use super::openai_stream::Translator;
use super::providers::ANTHROPIC_VERSION;
use super::request::Asked;
use super::{named, openai};
use crate::store::Tokens;
use crate::{Service, metrics};
use toolyard_common::calls::persist;

const MAX_ANSWER_BYTES: usize = 32 << 20;
const REPORT_EVERY: Duration = Duration::from_secs(5);
const READER_PATIENCE: Duration = Duration::from_secs(20);
const SETTLE_WITHIN: Duration = Duration::from_secs(20);

pub struct Exchange {
    service: Arc<Service>,
    number: i64,
    model: String,
    max_output: u64,
    meter: parking_lot::Mutex<Meter>,
}

/// Why there is no answer, for the agent and for the ledger.
struct Miss {
    reply: ModelReply,
    cause: String,
    /// The provider may have begun on it.
    may_cost: bool,
}

impl Miss {
    fn new(status: u16, cause: String, may_cost: bool) -> Self {
        Self { reply: model_error(status, &cause), cause, may_cost }
    }
}

/// The agent's end: a reply, and for a stream the pieces that follow it.
enum Outlet {
    Waiting(oneshot::Sender<ModelReply>, mpsc::Sender<ModelPiece>, ModelReply),
    Streaming(mpsc::Sender<ModelPiece>),
    Done,
}

impl Outlet {
    /// The first bytes travel with the reply, to save a round trip.
    async fn send(&mut self, mut data: Bytes) {
        match std::mem::replace(self, Self::Done) {
            Self::Waiting(reply, pieces, head) => {
                let _ = reply.send(ModelReply { body: data, ..head });
                *self = Self::Streaming(pieces);
            }
            Self::Streaming(pieces) => {
                while !data.is_empty() {
                    let _ = pieces.send(ModelPiece { data: data.split_to(data.len().min(PIPE_PIECE_BYTES)) }).await;
                }
                *self = Self::Streaming(pieces);
            }
            Self::Done => {}
        }
    }

    /// In a stream that has begun, an error is its last event.
    async fn finish(mut self, whole: ModelReply) {
        match self {
            Self::Waiting(reply, ..) if whole.status != 0 => drop(reply.send(whole)),
            _ if whole.status == 0 => self.send(whole.body).await,
            _ => self.send([b"event: error\ndata: ", &whole.body[..], b"\n\n"].concat().into()).await,
        }
    }
}

impl Exchange {
    pub fn new(service: Arc<Service>, number: i64, model: String, likely_input: u64, max_output: u64) -> Self {
        Self { service, number, model, max_output, meter: Meter::new(likely_input, max_output).into() }
    }

    /// Returns at the answer's first bytes. The rest goes on in a task of its own.
    pub async fn run(self, asked: Asked, version: &str, realm: &str) -> ModelReply {
        let ((reply, replied), (pieces, stream)) = (oneshot::channel(), mpsc::channel(4));
        let offer = self.service.bus.offer_messages(realm, ReceiverStream::new(stream));
        let headers = [("content-type".to_owned(), "text/event-stream".to_owned())].into();
        let head = ModelReply { status: 200, headers, body: Bytes::new(), rest: Some(offer.reference()) };
        let ((begin, begun), tasks) = (oneshot::channel(), self.service.tasks.clone());
        let version = Some(version)
            .filter(|version| version.len() == 10 && version.is_ascii())
            .unwrap_or(ANTHROPIC_VERSION)
            .to_owned();
        tasks.spawn(async move {
            let reader_gone = pieces.clone();
            let read = async move {
                if begun.await == Ok(true) {
                    offer.until_closed(READER_PATIENCE).await;
                }
            };
            tokio::join!(self.see_through(asked, &version, Outlet::Waiting(reply, pieces, head), reader_gone), read);
        });
        let reply: ModelReply = replied.await.unwrap_or_else(|_| model_error(529, "The gateway is restarting."));
        let _ = begin.send(reply.rest.is_some());
        reply
    }

    async fn see_through(&self, asked: Asked, version: &str, mut outlet: Outlet, pieces: mpsc::Sender<ModelPiece>) {
        let keep_reserved = async {
            loop {
                tokio::time::sleep(REPORT_EVERY).await;
                let tokens = self.meter.lock().tokens();
                if self.service.store.meter(self.number, tokens, false, None).await.is_ok_and(|is_alive| !is_alive) {
                    return;
                }
            }
        };
        // Dropping the provider's connection is what stops its work.
        let ended = tokio::select! {
            ended = self.converse(asked, version, &mut outlet) => ended,
            () = pieces.closed() => Ok(ModelReply::default()),
            () = keep_reserved => Ok(model_error(401, "The task has ended.")),
        };
        let (reply, error, may_cost) = match ended {
            Ok(reply) => (reply, None, true),
            Err(Miss { reply, cause, may_cost }) => (reply, Some(cause), may_cost),
        };
        // Before the agent has the end, so that its next request and its task's usage both see the cost.
        let tokens = if may_cost { self.meter.lock().tokens() } else { Tokens::default() };
        let _ = persist(SETTLE_WITHIN, || self.service.store.meter(self.number, tokens, true, error.as_deref())).await;
        metrics::REQUESTS.add([&self.model, if error.is_some() { "error" } else { "ok" }], 1);
        metrics::TOKENS.add([&self.model, "input"], tokens.input);
        metrics::TOKENS.add([&self.model, "output"], tokens.output);
        outlet.finish(reply).await;
    }

    /// The whole answer or, with no status, the last events of a stream.
    async fn converse(&self, asked: Asked, version: &str, outlet: &mut Outlet) -> Result<ModelReply, Miss> {
        let (settings, unsent) = (&self.service.settings, |cause: String| Miss::new(529, cause, false));
        let model = named(settings, &self.model).map_err(|failure| unsent(failure.message))?;
        let key = settings.provider_key(model).map_err(|error| unsent(format!("{error:#}")))?;
        let (is_streamed, is_translated) = (asked.is_streamed(), model.backend == Provider::Openai);
        let max_tokens = model.max_output_tokens.map_or(self.max_output, |most| self.max_output.min(most.get()));
        let body = asked.for_model(model.model_name.as_ref().unwrap_or(&self.model), max_tokens);
        let (path, body) =
            if is_translated { ("/chat/completions", openai::request(body, model)) } else { ("/v1/messages", body) };
        let request = self.service.to_provider(model, reqwest::Method::POST, path, key.as_ref(), version).await;
        let response =
            request.map_err(|error| unsent(format!("{error:#}")))?.json(&body).send().await.map_err(|error| {
                let may_cost = !error.is_connect() && !error.is_builder();
                Miss::new(529, format!("{} cannot be reached: {}", self.model, http::innermost(error)), may_cost)
            })?;
        drop(body);
        if !response.status().is_success() {
            return Err(refusal(response, key.as_ref()).await);
        }
        if is_streamed {
            return self.stream(response, model, key.as_ref(), outlet).await;
        }
        let broken = |cause: String| Miss::new(529, format!("the answer of {} is broken: {cause}", self.model), true);
        let body = http::body(response, MAX_ANSWER_BYTES).await.map_err(|error| broken(error.to_string()))?;
        let mut message: Value = serde_json::from_slice(&body).map_err(|error| broken(error.to_string()))?;
        if is_translated {
            message = openai::message(&message).ok_or_else(|| broken("it has no choice".to_owned()))?;
        }
        self.meter.lock().see(&message);
        Ok(model_json(200, &message))
    }

    async fn stream(
        &self,
        response: reqwest::Response,
        model: &Model,
        key: Option<&Secret>,
        outlet: &mut Outlet,
    ) -> Result<ModelReply, Miss> {
        let mut events = SseStream::from_bytes_stream(response.bytes_stream()).fuse().boxed();
        let (mut translator, mut ready) =
            ((model.backend == Provider::Openai).then(Translator::default), BytesMut::new());
        let cause = 'stream: loop {
            // Events that have arrived together leave together.
            let next = match events.next().now_or_never() {
                Some(next) if ready.len() < PIPE_PIECE_BYTES / 2 => next,
                arrived => {
                    if !ready.is_empty() {
                        outlet.send(ready.split().freeze()).await;
                    }
                    match arrived {
                        Some(next) => next,
                        None => events.next().await,
                    }
                }
            };
            let data = next.and_then(Result::ok).map(|event| event.data.unwrap_or_default());
            let translated = match (&mut translator, &data) {
                (Some(translator), data) => translator.read(data.as_deref()),
                (None, data) => data.iter().filter_map(|data| serde_json::from_str(data).ok()).collect(),
            };
            for event in translated {
                let kind = event["type"].as_str().filter(|kind| !kind.contains(char::is_control)).unwrap_or("ping");
                if kind == "error" {
                    break 'stream without(key, event["error"]["message"].as_str().unwrap_or("an error"));
                }
                self.meter.lock().see(&event);
                ready.extend_from_slice(format!("event: {kind}\ndata: {event}\n\n").as_bytes());
                if kind == "message_stop" {
                    return Ok(ModelReply { body: ready.freeze(), ..ModelReply::default() });
                }
            }
            if data.is_none() {
                break "it was cut short".to_owned();
            }
        };
        if !ready.is_empty() {
            outlet.send(ready.freeze()).await;
        }
        Err(Miss::new(529, format!("the stream of {} broke: {cause}", self.model), true))
    }
}

/// The provider's status and message, in the Messages API's form.
async fn refusal(response: reqwest::Response, key: Option<&Secret>) -> Miss {
    let status = response.status();
    let retry_after = response.headers().get("retry-after").and_then(|value| value.to_str().ok()).map(String::from);
    let body = http::body(response, 1 << 20).await.unwrap_or_default();
    let parsed = serde_json::from_slice(&body).unwrap_or(json!(null));
    let said = [&parsed["error"]["message"], &parsed["error"], &parsed["message"]].into_iter().find_map(Value::as_str);
    // A provider quotes a part of a key that it refuses.
    let said = match status.as_u16() {
        401 => "the provider refuses the key".to_owned(),
        _ => without(key, said.unwrap_or(&String::from_utf8_lossy(&body))),
    };
    let passed_on = if status.is_client_error() || status.is_server_error() { status.as_u16() } else { 502 };
    let mut reply = model_error(passed_on, &said);
    reply.headers.extend(retry_after.map(|seconds| ("retry-after".to_owned(), seconds)));
    Miss { reply, cause: format!("HTTP {}: {said}", status.as_u16()), may_cost: false }
}

fn without(key: Option<&Secret>, text: &str) -> String {
    let key = key.map(Secret::expose).filter(|key| !key.is_empty());
    excerpt(&key.map_or_else(|| text.to_owned(), |key| text.replace(key, "[key]")), 1000)
}
