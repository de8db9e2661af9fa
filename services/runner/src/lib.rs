//! The program inside a workspace. Every command, file edit and search is implemented here, once, whatever the
//! back end. It holds no secret, and it outlives its executor: jobs and their logs wait here to be collected.

mod commands;
mod files;
mod gate;
mod service;
mod state_dir;
mod sys;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_stream::wrappers::UnixListenerStream;
use toolyard_proto::MAX_MESSAGE_BYTES;
use toolyard_proto::v1::runner_server::RunnerServer;

use crate::service::Service;
use crate::state_dir::StateDir;

/// File tools that may run at once. Each can hold a few megabytes.
const MAX_FILE_THREADS: usize = 32;

/// Serves on `runner.sock` in `state_dir` until retired, or left with no work and no executor for a minute.
/// `build` is the back end's name for this program, by which it later tells an outdated runner.
pub fn run(state_dir: &Path, build: String) -> Result<()> {
    sys::become_runner().context("cannot detach from the executor")?;
    let state = StateDir::open(state_dir).with_context(|| format!("cannot use {}", state_dir.display()))?;
    // One thread does all but the file tools: a hand-over between threads would cost more than most calls.
    let runtime =
        tokio::runtime::Builder::new_current_thread().max_blocking_threads(MAX_FILE_THREADS).enable_all().build()?;
    let served = runtime.block_on(serve(state, build));
    runtime.shutdown_background();
    served
}

async fn serve(state: StateDir, build: String) -> Result<()> {
    let service = Arc::new(Service::recover(state, build).await?);
    let listener = service.state.listen().context("cannot listen on runner.sock")?;
    let grpc = RunnerServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let server = tonic::transport::Server::builder().serve_with_incoming(grpc, UnixListenerStream::new(listener));
    tokio::spawn(server);
    service.until_retired().await;
    service.state.close();
    // Lets the reply to `Retire` out.
    tokio::time::sleep(Duration::from_millis(20)).await;
    Ok(())
}
