//! Running this service's scripts in a workspace: the caller's, or a task's sandbox.

use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::fs::File;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use toolyard_catalog::{Code, Failure, excerpt, text};
use toolyard_proto::subjects::{self, Executor};
use toolyard_proto::v1::place_request::Target;
use toolyard_proto::v1::*;
use toolyard_proto::{ExecutorId, PIPE_PIECE_BYTES, SiteId};

use crate::Service;
use toolyard_common::calls::{bus_failure, persist};

const PRELUDE: &str = include_str!("../scripts/prelude.sh");

/// The exit code of the prelude's `refuse`.
const REFUSED: i32 = 64;
const SCRIPT_SECONDS: u32 = 1800;
const MAX_PRINTED_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub struct Workspace<'a> {
    pub service: &'a Service,
    pub caller: &'a Principal,
    pub name: String,
    /// A person's workspace has git on its login's PATH. In a sandbox the agent has written the login.
    pub logs_in: bool,
    pub patience: Duration,
}

#[derive(Clone, Default)]
pub struct Step<'a> {
    /// For a message, such as "checking out the source".
    pub doing: &'a str,
    pub text: &'a str,
    pub args: Vec<String>,
    pub variables: Vec<(&'a str, String)>,
    pub input: Input<'a>,
    pub as_root: bool,
}

impl<'a> Step<'a> {
    pub fn new(doing: &'a str, text: &'a str, args: &[&str]) -> Self {
        Self { doing, text, args: args.iter().map(ToString::to_string).collect(), ..Self::default() }
    }
}

#[derive(Clone, Default)]
pub enum Input<'a> {
    #[default]
    None,
    Bytes(Bytes),
    File(&'a Path),
}

/// How a script that succeeded, or was stopped for printing too much, ended.
pub struct Ended {
    pub is_cut: bool,
    pub stderr: String,
}

impl Workspace<'_> {
    pub async fn printed(&self, step: Step<'_>) -> Result<String, Failure> {
        let attempt = || async {
            let mut output = Vec::new();
            self.attempt(&step, &mut output, MAX_PRINTED_BYTES).await?;
            Ok(String::from_utf8_lossy(&output).into_owned())
        };
        persist(self.patience, attempt).await
    }

    /// Writes up to `max_bytes` of what it prints to a file.
    pub async fn download(&self, step: Step<'_>, path: &Path, max_bytes: u64) -> Result<Ended, Failure> {
        let attempt = || async {
            let mut file = File::create(path).await.map_err(disk_failure)?;
            let ended = self.attempt(&step, &mut file, max_bytes).await?;
            file.flush().await.map(|()| ended).map_err(disk_failure)
        };
        persist(self.patience, attempt).await
    }

    /// Starts the sandbox, which can take minutes.
    pub async fn provenance(&self) -> Result<Provenance, Failure> {
        let attempt = || async {
            let (site, executor, hold) = self.locate().await?;
            self.service.bus.ask(Executor(&site, executor).provenance(), &hold).await
        };
        persist(self.patience, attempt).await
    }

    async fn locate(&self) -> Result<(SiteId, ExecutorId, Hold), Failure> {
        let request =
            PlaceRequest { principal: Some(self.caller.clone()), target: Some(Target::Workspace(self.name.clone())) };
        let Placement { workspace, site, executor } = self.service.bus.ask(subjects::place(), &request).await?;
        Ok((site.parse()?, executor.parse()?, workspace.and_then(|workspace| workspace.hold).unwrap_or_default()))
    }

    async fn attempt(
        &self,
        step: &Step<'_>,
        output: &mut (impl AsyncWrite + Unpin),
        mut room: u64,
    ) -> Result<Ended, Failure> {
        let ((site, executor, hold), bus) = (self.locate().await?, &self.service.bus);
        let realm = subjects::realm_of(&site);
        let input = bus.offer_messages(&realm, pieces(&step.input).await?);
        let script = Script {
            epoch: 0,
            text: format!("{PRELUDE}{}", step.text),
            args: step.args.clone(),
            variables: step.variables.iter().map(|(name, value)| (name.to_string(), value.clone())).collect(),
            user: if step.as_root { "root" } else { "" }.to_owned(),
            timeout_seconds: SCRIPT_SECONDS,
            logs_in: self.logs_in,
        };
        let request = PipeRequest {
            hold: Some(hold),
            principal: Some(self.caller.clone()),
            script: Some(script),
            input: Some(input.reference()),
        };
        let started = self.service.bus.ask(Executor(&site, executor).pipe(), &request).await?;
        let mut printed = bus.open_messages(&realm, started.output.unwrap_or_default()).map_err(bus_failure)?;
        while let Some(PipeOutput { data, end }) = printed.try_next().await.map_err(bus_failure)? {
            let fits = usize::try_from(room).unwrap_or(usize::MAX).min(data.len());
            output.write_all(&data[..fits]).await.map_err(disk_failure)?;
            room -= fits as u64;
            match end {
                _ if fits < data.len() => return Ok(Ended { is_cut: true, stderr: String::new() }),
                Some(end) => return ending(step, end),
                None => {}
            }
        }
        Err(Failure::new(Code::Unavailable, format!("The workspace's runner was lost while {}.", step.doing)))
    }
}

async fn pieces(input: &Input<'_>) -> Result<BoxStream<'static, PipeInput>, Failure> {
    let data = match input {
        Input::None => stream::empty().boxed(),
        Input::Bytes(bytes) => {
            ReaderStream::with_capacity(std::io::Cursor::new(bytes.clone()), PIPE_PIECE_BYTES).boxed()
        }
        Input::File(path) => {
            ReaderStream::with_capacity(File::open(path).await.map_err(disk_failure)?, PIPE_PIECE_BYTES).boxed()
        }
    };
    let last = stream::iter([Ok(PipeInput { is_last: true, ..PipeInput::default() })]);
    let pieces = data.map_ok(|data| PipeInput { data, ..PipeInput::default() }).chain(last);
    Ok(pieces.scan((), |(), piece| std::future::ready(piece.ok())).boxed())
}

fn ending(step: &Step<'_>, PipeEnd { fault, exit_code, stderr }: PipeEnd) -> Result<Ended, Failure> {
    if let Some(fault) = fault {
        let code = Code::named(&fault.code).unwrap_or(Code::Internal);
        return Err(Failure::new(code, format!("While {}: {}", step.doing, excerpt(&fault.message, 500))));
    }
    let refusal = stderr.lines().last().and_then(|line| line.split_once(' ')).filter(|_| exit_code == REFUSED);
    if let Some((code, message)) = refusal.and_then(|(code, message)| Some((Code::named(code)?, message))) {
        return Err(Failure::new(code, excerpt(message, 2000)));
    }
    let said = text::suffix(stderr.trim(), 1000).to_owned();
    if exit_code == 0 {
        return Ok(Ended { is_cut: false, stderr: said });
    }
    Err(Failure::new(Code::ExitNonzero, format!("Exit code {exit_code} while {}: {said}", step.doing)))
}

pub fn disk_failure(error: std::io::Error) -> Failure {
    Failure::new(Code::Io, format!("The repos service cannot use its scratch space (TOOLYARD_DATA_DIR): {error}."))
}

/// As one word of a shell line.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
