//! The gRPC service: checks each request at the gate and hands it on.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status};
use toolyard_catalog::{Failure, Reply, Tool};
use toolyard_proto::v1::runner_server::Runner;
use toolyard_proto::v1::*;
use toolyard_proto::{JobId, unix_ms};

use crate::commands::Commands;
use crate::files;
use crate::gate::{self, Attachment, Gate};
use crate::state_dir::StateDir;

const EXIT_WHEN_ALONE_FOR: Duration = Duration::from_secs(60);

type Answer<T> = Result<Response<T>, Status>;

pub struct Service {
    pub state: StateDir,
    info: RunnerInfo,
    gate: Mutex<Gate>,
    commands: Commands,
    /// Calls in progress, running commands, and pipes that a background process still holds.
    work: TaskTracker,
    retired: CancellationToken,
}

impl Service {
    pub async fn recover(state: StateDir, build: String) -> anyhow::Result<Self> {
        let work = TaskTracker::new();
        let commands = Commands::recover(&state, work.clone()).await.context("cannot read the job records")?;
        let info = RunnerInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            build,
            store_id: state.store_id()?,
            instance: uuid::Uuid::new_v4().to_string(),
            pid: std::process::id(),
        };
        Ok(Self {
            gate: Mutex::new(Gate::new(state.epoch())),
            state,
            info,
            commands,
            work,
            retired: CancellationToken::new(),
        })
    }

    pub async fn until_retired(&self) {
        while tokio::time::timeout(Duration::from_secs(5), self.retired.cancelled()).await.is_err() {
            let mut gate = self.gate.lock();
            gate.forget_expired();
            if self.work.is_empty() && gate.silence() >= EXIT_WHEN_ALONE_FOR {
                self.retired.cancel();
            }
        }
    }

    fn admit(&self, epoch: u64) -> Result<Arc<Attachment>, Status> {
        if self.retired.is_cancelled() {
            return Err(Status::unauthenticated("this runner is exiting"));
        }
        self.gate.lock().admit(epoch)
    }
}

fn job_id(text: &str) -> Result<JobId, Status> {
    text.parse().map_err(|_| Status::invalid_argument("not a job id"))
}

#[tonic::async_trait]
impl Runner for Service {
    async fn attach(&self, request: Request<AttachRequest>) -> Answer<RunnerInfo> {
        let AttachRequest { epoch, config } = request.into_inner();
        self.gate.lock().attach(epoch, config.unwrap_or_default())?;
        self.state.set_epoch(epoch)?;
        Ok(Response::new(self.info.clone()))
    }

    async fn survey(&self, request: Request<Fenced>) -> Answer<HeldJobs> {
        self.admit(request.get_ref().epoch)?;
        Ok(Response::new(HeldJobs { jobs: self.commands.jobs() }))
    }

    async fn call(&self, request: Request<ToolCall>) -> Answer<ToolResult> {
        let call = request.into_inner();
        let attachment = self.admit(call.hold.as_ref().map_or(0, |hold| hold.epoch))?;
        let _work = self.work.token();
        let reply = match Tool::named(&call.tool) {
            Some(tool) => {
                if !tool.is_read_only() {
                    self.gate.lock().first_time(&call.id, call.deadline_unix_ms)?;
                }
                files::call(tool.id, call, attachment).await
            }
            None => Err(Failure::unsupported_tool(&call.tool)),
        };
        Ok(Response::new(reply.unwrap_or_else(Reply::from).into()))
    }

    async fn run(&self, request: Request<RunRequest>) -> Answer<RunReply> {
        let request = request.into_inner();
        let attachment = self.admit(request.epoch)?;
        let _work = self.work.token();
        let id = job_id(&request.job_id)?;
        self.gate.lock().first_time(id.as_str(), request.deadline_unix_ms)?;
        let reply = self.commands.run(id, request, attachment).await;
        reply.map(Response::new).ok_or_else(|| Status::already_exists("the command has a record"))
    }

    async fn start(&self, request: Request<StartRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        let attachment = self.admit(request.epoch)?;
        gate::in_time(request.deadline_unix_ms)?;
        self.commands.start(job_id(&request.job_id)?, request.spec.unwrap_or_default(), attachment);
        Ok(Response::new(Empty {}))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Answer<ReadReply> {
        let request = request.into_inner();
        self.admit(request.epoch)?;
        let job =
            self.commands.get(&job_id(&request.job_id)?).ok_or_else(|| Status::not_found("no record of the job"))?;
        let offsets = [request.stdout_offset, request.stderr_offset];
        Ok(Response::new(job.read(offsets, Duration::from_millis(request.wait_ms)).await?))
    }

    async fn cancel(&self, request: Request<JobRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        self.admit(request.epoch)?;
        match self.commands.get(&job_id(&request.job_id)?) {
            Some(execution) => execution.cancel(),
            // The cancel overtook its command, which must now be dropped on arrival.
            None => drop(self.gate.lock().first_time(&request.job_id, unix_ms() + 60_000)),
        }
        Ok(Response::new(Empty {}))
    }

    async fn forget(&self, request: Request<JobRequest>) -> Answer<Empty> {
        self.admit(request.get_ref().epoch)?;
        self.commands.forget(&job_id(&request.get_ref().job_id)?);
        Ok(Response::new(Empty {}))
    }

    async fn release(&self, request: Request<Fenced>) -> Answer<Empty> {
        self.admit(request.get_ref().epoch)?.released.cancel();
        Ok(Response::new(Empty {}))
    }

    async fn retire(&self, request: Request<Fenced>) -> Answer<RetireReply> {
        self.admit(request.get_ref().epoch)?;
        if self.work.is_empty() {
            self.retired.cancel();
        }
        Ok(Response::new(RetireReply { retired: self.retired.is_cancelled() }))
    }
}
