//! The gRPC service: checks each request at the gate and hands it on.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::future::{BoxFuture, Shared};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status, Streaming};
use toolyard_catalog::{Failure, Reply, Tool, ToolId};
use toolyard_proto::v1::runner_server::Runner;
use toolyard_proto::v1::*;
use toolyard_proto::{JobId, MAX_HELD_JOB_BYTES, TIMING_HEADER, unix_ms};

use crate::commands::Commands;
use crate::gate::{self, Attachment, Gate};
use crate::sandbox::Sandbox;
use crate::state_dir::StateDir;
use crate::transfers::Transfers;
use crate::{files, snapshots, sys, trees, tunnel};

type Answer<T> = Result<Response<T>, Status>;

pub struct Service {
    state: Arc<StateDir>,
    info: RunnerInfo,
    /// With the proxy's port.
    sandbox: Option<(Sandbox, TcpListener)>,
    gate: Mutex<Gate>,
    commands: Arc<Commands>,
    transfers: Arc<Transfers>,
    has_recovered: tokio::sync::OnceCell<()>,
    set_up: Mutex<Option<Shared<BoxFuture<'static, RunReply>>>>,
    /// Calls in progress, running commands, and pipes that a background process still holds.
    work: TaskTracker,
    /// Requests whose answer an executor is waiting for. It is in contact for as long as there is one.
    awaited: TaskTracker,
    retired: CancellationToken,
}

impl Service {
    pub async fn recover(state: StateDir, build: String, mut sandbox: Option<Sandbox>) -> anyhow::Result<Self> {
        let work = TaskTracker::new();
        let memory = sandbox.as_mut().map(|sandbox| std::mem::take(&mut sandbox.memory)).unwrap_or_default();
        let commands = Commands::recover(&state, work.clone(), memory).await.context("cannot read the job records")?;
        let info = RunnerInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            build: sandbox.as_ref().and_then(|sandbox| sandbox.build.clone()).unwrap_or(build),
            store_id: state.store_id()?,
            instance: uuid::Uuid::new_v4().to_string(),
            pid: std::process::id(),
            ..RunnerInfo::default()
        };
        let proxy = sandbox.as_ref().map(|sandbox| TcpListener::from_std(sandbox.proxy.try_clone()?)).transpose()?;
        Ok(Self {
            gate: Mutex::new(Gate::new(state.epoch())),
            transfers: Transfers::new(),
            has_recovered: tokio::sync::OnceCell::new(),
            state: Arc::new(state),
            info,
            sandbox: sandbox.zip(proxy),
            commands: Arc::new(commands),
            set_up: Mutex::default(),
            work,
            awaited: TaskTracker::new(),
            retired: CancellationToken::new(),
        })
    }

    pub async fn until_retired(&self, is_disposable: bool) -> std::io::Result<()> {
        let owns_its_processes = self.sandbox.is_some() || is_disposable;
        let mut stop_requests = owns_its_processes.then(|| sys::stop_requests(self.sandbox.is_some())).transpose()?;
        loop {
            tokio::select! {
                () = self.retired.cancelled() => break,
                Some(()) = async { stop_requests.as_mut()?.recv().await } => break,
                () = tokio::time::sleep(Duration::from_secs(5)) => {}
            }
            let is_idle = if owns_its_processes { !self.commands.any_is_running() } else { self.work.is_empty() };
            let mut gate = self.gate.lock();
            gate.forget_expired();
            if !self.awaited.is_empty() {
                gate.note_contact();
            }
            if (is_idle && gate.is_alone()) || self.state.is_gone() {
                break;
            }
            if is_idle {
                sys::give_back_free_memory();
            }
        }
        self.retired.cancel();
        if self.sandbox.is_some() {
            self.state.note_ended_by_sleep(&self.commands.strays().await);
            self.commands.end_every_process().await;
        } else if is_disposable || (self.state.is_gone() && self.commands.any_is_running()) {
            self.commands.end_all().await;
        }
        // Or the path may be the next runner's by now.
        if !self.state.is_gone() {
            self.state.close();
        }
        Ok(())
    }

    /// The runner before this one may have been lost in the middle of a restore.
    async fn recover_files(&self, config: &RunnerConfig) {
        let Ok(roots) = snapshots::Roots::of(config) else { return };
        if let Ok(Ok(clean_up)) = tokio::task::spawn_blocking(move || snapshots::recover(&roots)).await {
            tokio::task::spawn_blocking(clean_up);
        }
    }

    /// Without its folder a runner can record nothing, so it makes way for a new one.
    fn refuse_if_exiting(&self) -> Result<(), Status> {
        if self.state.is_gone() {
            self.retired.cancel();
        }
        if self.retired.is_cancelled() { Err(Status::unauthenticated("this runner is exiting")) } else { Ok(()) }
    }

    fn admit(&self, epoch: u64) -> Result<Arc<Attachment>, Status> {
        self.refuse_if_exiting()?;
        self.gate.lock().admit(epoch)
    }
}

/// Runs from a request's arrival, if the executor asked for that.
struct Stopwatch(Option<Instant>);

impl Stopwatch {
    fn start<T>(request: &Request<T>) -> Self {
        Self(request.metadata().contains_key(TIMING_HEADER).then(Instant::now))
    }

    fn answer<T>(self, reply: T) -> Response<T> {
        let mut response = Response::new(reply);
        if let Some(micros) = self.0.and_then(|began| u64::try_from(began.elapsed().as_micros()).ok()) {
            response.metadata_mut().insert(TIMING_HEADER, micros.into());
        }
        response
    }
}

fn job_id(text: &str) -> Result<JobId, Status> {
    text.parse().map_err(|_| Status::invalid_argument("not a job id"))
}

#[tonic::async_trait]
impl Runner for Service {
    async fn attach(&self, request: Request<AttachRequest>) -> Answer<RunnerInfo> {
        let AttachRequest { epoch, config } = request.into_inner();
        let mut config = config.unwrap_or_default();
        self.refuse_if_exiting()?;
        if let Some((sandbox, _)) = self.sandbox.as_ref().filter(|_| epoch >= self.state.epoch()) {
            if config.sandbox.as_ref().is_some_and(|sandbox| !sandbox.has_set_up_script) {
                self.state.mark_set_up();
            }
            sandbox.complete(&mut config, self.state.path());
        }
        let (shell, user) = (config.shell.clone(), config.base_env.get("USER").cloned().unwrap_or_default());
        self.has_recovered.get_or_init(|| self.recover_files(&config)).await;
        self.gate.lock().attach(epoch, config)?;
        self.state.set_epoch(epoch)?;
        let (ended_by_sleep, is_set_up) = (self.state.take_ended_by_sleep(), self.state.is_set_up());
        Ok(Response::new(RunnerInfo { shell, user, ended_by_sleep, is_set_up, ..self.info.clone() }))
    }

    async fn survey(&self, request: Request<SurveyRequest>) -> Answer<HeldJobs> {
        let SurveyRequest { epoch, followed } = request.into_inner();
        self.admit(epoch)?;
        let (followed, mut room) = (HashSet::<String>::from_iter(followed), MAX_HELD_JOB_BYTES);
        let jobs = self.commands.jobs().into_iter().filter(|job| !followed.contains(&job.id));
        let fits = |job: &HeldJob| room.checked_sub(job.encoded_len() + 4).map(|left| room = left).is_some();
        let jobs = jobs.filter(fits).map(|job| job.encode_to_vec().into()).collect();
        Ok(Response::new(HeldJobs {
            jobs,
            terminals: self.commands.terminals.running().try_into().unwrap_or(u32::MAX),
        }))
    }

    async fn call(&self, request: Request<ToolCall>) -> Answer<ToolResult> {
        let (stopwatch, call) = (Stopwatch::start(&request), request.into_inner());
        let attachment = self.admit(call.hold.as_ref().map_or(0, |hold| hold.epoch))?;
        let _work = (self.work.token(), self.awaited.token());
        let reply = match Tool::named(&call.tool) {
            Some(tool) => {
                if !tool.is_read_only() {
                    self.gate.lock().first_time(&call.id, call.deadline_unix_ms)?;
                }
                match tool.id {
                    ToolId::Terminal => Box::pin(self.commands.terminals.call(&call, &attachment)).await,
                    _ => files::call(tool.id, call, attachment).await,
                }
            }
            None => Err(Failure::unsupported_tool(&call.tool)),
        };
        Ok(stopwatch.answer(reply.unwrap_or_else(Reply::from).into()))
    }

    async fn run(&self, request: Request<RunRequest>) -> Answer<RunReply> {
        let (stopwatch, request) = (Stopwatch::start(&request), request.into_inner());
        let attachment = self.admit(request.epoch)?;
        let _work = (self.work.token(), self.awaited.token());
        let id = job_id(&request.job_id)?;
        self.gate.lock().first_time(id.as_str(), request.deadline_unix_ms)?;
        let reply = self.commands.run(id, request, attachment).await;
        reply.map(|reply| stopwatch.answer(reply)).ok_or_else(|| Status::already_exists("the command has a record"))
    }

    async fn start(&self, request: Request<StartRequest>) -> Answer<Empty> {
        let (stopwatch, request) = (Stopwatch::start(&request), request.into_inner());
        let attachment = self.admit(request.epoch)?;
        gate::in_time(request.deadline_unix_ms)?;
        self.commands.start(job_id(&request.job_id)?, request.spec.unwrap_or_default(), attachment);
        Ok(stopwatch.answer(Empty {}))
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
        // A sandbox's processes would end with its runner.
        if (self.sandbox.is_none() || self.commands.strays().await.is_empty()) && self.work.is_empty() {
            self.retired.cancel();
        }
        Ok(Response::new(RetireReply { retired: self.retired.is_cancelled() }))
    }

    async fn sleep(&self, request: Request<Fenced>) -> Answer<RetireReply> {
        self.admit(request.get_ref().epoch)?;
        if self.sandbox.is_some() && !self.commands.any_is_running() && self.commands.jobs().is_empty() {
            self.retired.cancel();
        }
        Ok(Response::new(RetireReply { retired: self.retired.is_cancelled() }))
    }

    async fn set_up(&self, request: Request<RunRequest>) -> Answer<RunReply> {
        let request = RunRequest { is_probe: true, ..request.into_inner() };
        let (attachment, id) = (self.admit(request.epoch)?, job_id(&request.job_id)?);
        let start = || {
            let (commands, state) = (self.commands.clone(), self.state.clone());
            // A task of its own, so that it goes on when the executor that asked has gone.
            let script = self.work.spawn(async move {
                let reply = commands.run(id, request, attachment).await.unwrap_or_default();
                if reply.outcome.as_ref().is_some_and(|outcome| outcome.exit_code == Some(0)) {
                    // Or a machine that stops now could keep the mark and lose what was installed.
                    let folder = state.path().to_owned();
                    let _ = tokio::task::spawn_blocking(move || sys::sync_disk_of(&folder)).await;
                    state.mark_set_up();
                }
                reply
            });
            script.map(Result::unwrap_or_default).boxed().shared()
        };
        let (script, _awaited) = (self.set_up.lock().get_or_insert_with(start).clone(), self.awaited.token());
        Ok(Response::new(script.await))
    }

    type TunnelStream = BoxStream<'static, Result<TunnelPiece, Status>>;

    async fn tunnel(&self, request: Request<Streaming<TunnelPiece>>) -> Answer<Self::TunnelStream> {
        let mut pieces = request.into_inner();
        let attachment = self.admit(pieces.message().await?.unwrap_or_default().epoch)?;
        let (_, proxy) = self.sandbox.as_ref().ok_or_else(|| Status::unimplemented("a host has no tunnel"))?;
        let (connection, _) =
            attachment.fenced.run_until_cancelled(proxy.accept()).await.ok_or_else(gate::fenced)??;
        Ok(Response::new(tunnel::carry(connection, pieces)))
    }

    async fn put_tree(&self, request: Request<Streaming<TreeUpload>>) -> Answer<TreeReport> {
        let mut pieces = request.into_inner();
        let first = pieces.message().await?.unwrap_or_default();
        let attachment = self.admit(first.target.as_ref().map_or(0, |target| target.epoch))?;
        let _work = (self.work.token(), self.awaited.token());
        Ok(Response::new(trees::put(first, pieces, &attachment.config).await))
    }

    type PipeStream = BoxStream<'static, Result<PipeOutput, Status>>;

    async fn pipe(&self, request: Request<Streaming<PipeInput>>) -> Answer<Self::PipeStream> {
        let mut input = request.into_inner();
        let script = input.message().await?.and_then(|first| first.script).unwrap_or_default();
        let (attachment, awaited) = (self.admit(script.epoch)?, self.awaited.token());
        Ok(Response::new(self.commands.pipe(script, input, attachment).inspect(move |_| _ = &awaited).boxed()))
    }

    type TransferStream = BoxStream<'static, Result<TransferPiece, Status>>;

    async fn transfer(&self, request: Request<Streaming<TransferPiece>>) -> Answer<Self::TransferStream> {
        let mut input = request.into_inner();
        let Transfer { epoch, kind } = input.message().await?.and_then(|first| first.transfer).unwrap_or_default();
        let (attachment, awaited) = (self.admit(epoch)?, self.awaited.token());
        let kind = kind.ok_or_else(|| Status::unimplemented("an unknown kind of transfer"))?;
        let pieces = self.transfers.start(kind, input, attachment.config.clone(), &self.work);
        Ok(Response::new(pieces.inspect(move |_| _ = &awaited).boxed()))
    }

    type GetTreeStream = BoxStream<'static, Result<TreeDownload, Status>>;

    async fn get_tree(&self, request: Request<TreeRequest>) -> Answer<Self::GetTreeStream> {
        let attachment = self.admit(request.get_ref().epoch)?;
        let (pieces, awaited) =
            (trees::get(request.into_inner(), &attachment.config, &self.work), self.awaited.token());
        Ok(Response::new(pieces.inspect(move |_| _ = &awaited).boxed()))
    }
}
