//! Asking the other services, in an owner's name and through their outages.

use std::time::{Duration, Instant};

use prost::Message;
use serde_json::Value;
use toolyard_catalog::{Code, Failure, JsonObject, Reply};
use toolyard_proto::subjects::{self, Subject};
use toolyard_proto::v1::{Principal, ToolCall};
use toolyard_proto::{CallId, unix_ms};

use crate::bus::{Bus, BusError};
use crate::lifecycle::Backoff;

/// How long a task waits out a worker or a service that is away.
pub const TASKS_PATIENCE: Duration = Duration::from_mins(10);

/// The same for a caller who is waiting.
pub const CALLERS_PATIENCE: Duration = Duration::from_secs(3);

/// Repeats a step that is harmless to repeat, for as long as what stops it may pass.
pub async fn persist<T, Step>(patience: Duration, mut step: impl FnMut() -> Step) -> Result<T, Failure>
where
    Step: Future<Output = Result<T, Failure>>,
{
    let passing = [Code::Unavailable, Code::NotHeld, Code::NoWorker, Code::Busy, Code::OutcomeUnknown];
    let (mut first_failure, mut backoff) = (None, Backoff::up_to(Duration::from_secs(1)));
    loop {
        match step().await {
            Err(failure)
                if passing.iter().any(|code| failure.is(*code))
                    && first_failure.get_or_insert_with(Instant::now).elapsed() < patience =>
            {
                backoff.pause().await;
            }
            done => return done,
        }
    }
}

pub fn bus_failure(error: BusError) -> Failure {
    match error {
        BusError::Refused(fault) => fault.into(),
        error => Failure::new(Code::Unavailable, format!("A worker or a service is away: {error}. Try again.")),
    }
}

impl Bus {
    pub async fn ask<Request: Message, Answer: Message + Default>(
        &self,
        subject: Subject<Request, Answer>,
        request: &Request,
    ) -> Result<Answer, Failure> {
        self.request(subject, request).await.map_err(bus_failure)
    }

    /// The data of one of the job service's tools.
    pub async fn job_tool(&self, caller: &Principal, tool: &str, arguments: &Value) -> Result<JsonObject, Failure> {
        let call = ToolCall {
            id: CallId::random().to_string(),
            principal: Some(caller.clone()),
            tool: tool.to_owned(),
            arguments: arguments.to_string().into(),
            sent_unix_ms: unix_ms(),
            deadline_unix_ms: unix_ms() + 30_000,
            ..ToolCall::default()
        };
        Ok(succeeded(self.ask(subjects::jobs_call(), &call).await?.into())?.data)
    }
}

pub fn succeeded(reply: Reply) -> Result<Reply, Failure> {
    if reply.ok {
        return Ok(reply);
    }
    let message = reply.summary.strip_prefix(reply.code()).unwrap_or(&reply.summary).trim_start_matches([':', ' ']);
    Err(Failure::new(Code::named(reply.code()).unwrap_or(Code::Internal), message))
}
