//! A connection to a runner. What comes over it is untrusted.

use std::time::{Duration, Instant, SystemTime};

use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};
use toolyard_catalog::excerpt;
use toolyard_common::telemetry::traces;
use toolyard_proto::v1::runner_client::RunnerClient;
use toolyard_proto::v1::{AttachRequest, CommandSpec, OutputShape, RunRequest, RunnerConfig, RunnerInfo};
use toolyard_proto::{
    CONNECTION_WINDOW_BYTES, CallId, MAX_MESSAGE_BYTES, OwnerId, STREAM_WINDOW_BYTES, TIMING_HEADER, unix_ms,
};

use crate::backend::ByteStream;

/// What any answer may take. Those that can be larger say by how much.
const SMALL_REPLY_BYTES: usize = 64 << 10;

/// How long past the time that a request may take its answer is still waited for.
const OVERTIME: Duration = Duration::from_mins(1);

/// The one connection that a stream can carry.
pub async fn channel(stream: impl ByteStream + 'static) -> Result<Channel, Status> {
    let mut stream = Some(TokioIo::new(stream));
    let once = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the link is closed")));
    let endpoint = Endpoint::from_static("http://runner")
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // A connection across a network can die without a word.
        .http2_keep_alive_interval(Duration::from_secs(10))
        .keep_alive_timeout(Duration::from_secs(30));
    endpoint.connect_with_connector(once).await.map_err(|error| Status::unavailable(error.to_string()))
}

/// Gives up on a request well after the time that it may take.
pub async fn in_time<T>(may_take: Duration, request: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let answer = tokio::time::timeout(may_take.saturating_add(OVERTIME), request).await;
    answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("the runner did not answer")))
}

pub struct Link {
    client: RunnerClient<Channel>,
    pub epoch: u64,
    pub info: RunnerInfo,
    pub opened: Instant,
    /// Whose workspace it was when the runner was started or found.
    pub owner: Option<OwnerId>,
    /// Cancelled when the connection ends, and when this is dropped.
    pub closed: CancellationToken,
    _closer: DropGuard,
}

impl Link {
    /// Cancelling `parent` counts as the end of the connection.
    pub async fn attach(
        stream: Box<dyn ByteStream>,
        epoch: u64,
        config: RunnerConfig,
        parent: &CancellationToken,
    ) -> Result<Self, Status> {
        // The connection owns the stream, so the guard in here is dropped exactly when the connection ends.
        let closed = parent.child_token();
        let guard = closed.clone().drop_guard();
        let channel = channel(InspectReader::new(stream, move |_| _ = &guard)).await?;
        let client = RunnerClient::new(channel).max_decoding_message_size(SMALL_REPLY_BYTES);
        let mut link = Self {
            client,
            epoch,
            info: RunnerInfo::default(),
            opened: Instant::now(),
            owner: None,
            _closer: closed.clone().drop_guard(),
            closed,
        };
        link.info = link.configure(config).await?;
        Ok(link)
    }

    pub async fn configure(&self, config: RunnerConfig) -> Result<RunnerInfo, Status> {
        let request = AttachRequest { epoch: self.epoch, config: Some(config) };
        Ok(self.client().attach(request).await?.into_inner())
    }

    pub fn client(&self) -> RunnerClient<Channel> {
        self.client.clone()
    }

    /// For a request whose answer has up to that much of a payload.
    pub fn client_for(&self, payload_bytes: u64) -> RunnerClient<Channel> {
        let bytes = usize::try_from(payload_bytes).unwrap_or(usize::MAX).saturating_add(SMALL_REPLY_BYTES);
        self.client().max_decoding_message_size(bytes.min(MAX_MESSAGE_BYTES))
    }

    /// For a command of the executor's own, which never becomes a job.
    pub fn probe(&self, spec: CommandSpec, shape: OutputShape) -> RunRequest {
        RunRequest {
            epoch: self.epoch,
            job_id: CallId::random().to_string(),
            spec: Some(spec),
            shape: Some(shape),
            deadline_unix_ms: unix_ms() + 30_000,
            patience_ms: None,
            is_probe: true,
        }
    }
}

/// Sends a request to a runner, with a span for the runner's part if the call is traced.
pub async fn traced<Message, Reply>(
    name: &'static str,
    message: Message,
    send: impl AsyncFnOnce(Request<Message>) -> Result<Response<Reply>, Status>,
) -> Result<Response<Reply>, Status> {
    let mut request = Request::new(message);
    if !traces::is_recording() {
        return send(request).await;
    }
    request.metadata_mut().insert(TIMING_HEADER, 0.into());
    let (sent, answer) = (SystemTime::now(), send(request).await);
    let micros =
        answer.as_ref().ok().and_then(|reply| reply.metadata().get(TIMING_HEADER)?.to_str().ok()?.parse().ok());
    traces::record_runner(name, sent, micros.map(Duration::from_micros));
    answer
}

/// Why one of the executor's own scripts did not succeed, with the last that it said.
pub fn script_failure(reply: &toolyard_proto::v1::RunReply) -> Option<String> {
    let outcome = reply.outcome.clone().unwrap_or_default();
    let ending = match outcome.exit_code {
        Some(0) => return None,
        Some(code) if outcome.error.is_empty() => format!("exit code {code}"),
        _ => excerpt(&outcome.error, 300),
    };
    let said = [&reply.stderr, &reply.stdout]
        .into_iter()
        .flatten()
        .map(|stream| stream.text.trim())
        .find(|text| !text.is_empty());
    Some(format!("{ending}; its output ends with {:?}", excerpt(said.unwrap_or_default(), 1000)))
}
