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
use toolyard_proto::{CONNECTION_WINDOW_BYTES, CallId, MAX_MESSAGE_BYTES, STREAM_WINDOW_BYTES, TIMING_HEADER, unix_ms};

use crate::backend::ByteStream;

pub struct Link {
    client: RunnerClient<Channel>,
    pub epoch: u64,
    pub info: RunnerInfo,
    pub opened: Instant,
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
        let mut stream = Some(TokioIo::new(InspectReader::new(stream, move |_| _ = &guard)));
        let once =
            tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the link to the runner is closed")));
        let endpoint = Endpoint::from_static("http://runner")
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            // A connection across a network can die without a word.
            .http2_keep_alive_interval(Duration::from_secs(10))
            .keep_alive_timeout(Duration::from_secs(30));
        let channel =
            endpoint.connect_with_connector(once).await.map_err(|error| Status::unavailable(error.to_string()))?;
        let client = RunnerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut link = Self {
            client,
            epoch,
            info: RunnerInfo::default(),
            opened: Instant::now(),
            _closer: closed.clone().drop_guard(),
            closed,
        };
        link.info = link.configure(config).await?;
        Ok(link)
    }

    pub async fn configure(&self, config: RunnerConfig) -> Result<RunnerInfo, Status> {
        let request = AttachRequest { epoch: self.epoch, config: Some(config) };
        Ok(self.client().max_decoding_message_size(16 << 10).attach(request).await?.into_inner())
    }

    pub fn client(&self) -> RunnerClient<Channel> {
        self.client.clone()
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
