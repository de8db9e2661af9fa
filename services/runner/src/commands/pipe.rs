//! A service's script, with its input and output streamed.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};
use toolyard_catalog::{Code, Failure};
use toolyard_proto::PIPE_PIECE_BYTES;
use toolyard_proto::v1::{CommandSpec, PipeEnd, PipeInput, PipeOutput, RunnerConfig, Script};

use super::Commands;
use super::environment::Variables;
use super::launch::Launcher;
use super::processes::{self, Started};
use crate::gate::Attachment;
use crate::sys;

const MAX_STDERR_BYTES: usize = 4000;

impl Commands {
    pub fn pipe(
        &self,
        script: Script,
        input: Streaming<PipeInput>,
        attachment: Arc<Attachment>,
    ) -> BoxStream<'static, Result<PipeOutput, Status>> {
        let ((output, stream), launcher) = (mpsc::channel(2), self.launcher.clone());
        self.work.spawn(async move {
            let end = run(&launcher, script, &attachment.config, input, &output).await;
            let end = end.unwrap_or_else(|failure| PipeEnd { fault: Some(failure.into()), ..PipeEnd::default() });
            let _ = output.send(PipeOutput { end: Some(end), ..PipeOutput::default() }).await;
        });
        ReceiverStream::new(stream).map(Ok).boxed()
    }
}

async fn run(
    launcher: &Launcher,
    script: Script,
    config: &RunnerConfig,
    input: Streaming<PipeInput>,
    output: &mpsc::Sender<PipeOutput>,
) -> Result<PipeEnd, Failure> {
    let args = ["-c".to_owned(), script.text, "sh".to_owned()].into_iter().chain(script.args).collect();
    let spec = CommandSpec { program: "/bin/sh".to_owned(), args, user: script.user, ..CommandSpec::default() };
    let mut variables: Variables = match script.logs_in {
        true => launcher.environment(&spec, config).await.variables.clone(),
        false => config.base_env.iter().map(|(name, value)| (name.into(), value.into())).collect(),
    };
    variables.extend(script.variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    let Started { mut child, kin, exit } = launcher.launch(&spec, config, &variables, true)?.started;
    let interrupted = || Failure::new(Code::Interrupted, "The script was ended before it was done.");
    let see_through = async {
        let mut open = || {
            let (stdout, stderr) = (sys::pipe_reader(child.stdout.take()?), sys::pipe_reader(child.stderr.take()?));
            Some((sys::pipe_writer(child.stdin.take()?).ok()?, stdout.ok()?, stderr.ok()?))
        };
        let (stdin, stdout, stderr) = open()?;
        let (status, (), stderr) = tokio::select! {
            ended = async { tokio::join!(exit, pass_on(stdout, output), last_words(stderr)) } => ended,
            () = feed(input, stdin) => return None,
            () = output.closed() => return None,
        };
        Some(PipeEnd { fault: None, exit_code: status.ok()?.code()?, stderr })
    };
    let ended = tokio::time::timeout(Duration::from_secs(script.timeout_seconds.into()), see_through).await;
    if !matches!(ended, Ok(Some(_))) {
        processes::end(kin, Duration::from_millis(250)).await;
    }
    let late = |_| Failure::new(Code::TimedOut, format!("It took more than {} s.", script.timeout_seconds));
    ended.map_err(late)?.ok_or_else(interrupted)
}

/// Returns only if the input is cut short. A script need not read all of it.
async fn feed(mut input: Streaming<PipeInput>, mut stdin: impl AsyncWrite + Unpin) {
    while let Ok(Some(piece)) = input.message().await {
        if stdin.write_all(&piece.data).await.is_err() || piece.is_last {
            drop(stdin);
            return std::future::pending().await;
        }
    }
}

async fn pass_on(mut stdout: impl AsyncRead + Unpin, output: &mpsc::Sender<PipeOutput>) {
    loop {
        let mut data = BytesMut::with_capacity(PIPE_PIECE_BYTES);
        let Ok(1..) = stdout.read_buf(&mut data).await else { return };
        let _ = output.send(PipeOutput { data: data.freeze(), end: None }).await;
    }
}

async fn last_words(mut stderr: impl AsyncRead + Unpin) -> String {
    let mut said = Vec::with_capacity(MAX_STDERR_BYTES * 2);
    while let Ok(1..) = stderr.read_buf(&mut said).await {
        said.drain(..said.len().saturating_sub(MAX_STDERR_BYTES));
    }
    String::from_utf8_lossy(&said).into_owned()
}
