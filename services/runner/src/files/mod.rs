//! The file tools. They see the same paths as commands do, as the same user.

mod edit;
mod inspect;
pub mod linked;
mod list;
mod place;
mod read;
mod read_bytes;
mod search;
mod substitute;
mod target;
mod wait;
mod write;

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use toolyard_catalog::args::{OnHost, ReadFile};
use toolyard_catalog::text::units;
use toolyard_catalog::{Code, Failure, Reply, ToolId, arguments_of, output_report};
use toolyard_proto::v1::{Keep, OutputShape, RunnerConfig, ShapedOutput, ToolCall};

pub use self::place::Place;
use crate::gate::Attachment;
use crate::sys;

/// Of a file that is being written, and will take another's name.
pub const STAGED_PREFIX: &str = ".toolyard-staged-";
const QUICK_READ_BYTES: u64 = 64 << 10;

pub async fn call(tool: ToolId, call: ToolCall, attachment: Arc<Attachment>) -> Result<Reply, Failure> {
    if tool == ToolId::WaitForFile {
        return wait::wait_for_file(&call, &attachment).await;
    }
    let received = Instant::now();
    // Handing a small read to another thread would take longer than the read.
    let is_quick = tool == ToolId::ReadFile
        && arguments_of::<ReadFile>(&call).and_then(|args| Place::new(&attachment.config, &args.path)).is_ok_and(
            |place| sys::size_if_at_hand(&place.path).is_some_and(|size| (1..=QUICK_READ_BYTES).contains(&size)),
        );
    let work = move || {
        let context = Context { config: &attachment.config, received, patience: call.patience() };
        match tool {
            ToolId::ListFiles => list::list_files(&context, arguments_of(&call)?),
            ToolId::SearchFiles => search::search_files(&context, arguments_of(&call)?),
            ToolId::ReadFile => read::read_file(&context, arguments_of(&call)?),
            ToolId::ReadFiles => read::read_files(&context, arguments_of(&call)?),
            ToolId::ReadTextRange => read_bytes::read_text_range(&context, arguments_of(&call)?),
            ToolId::ReadLargeFile => read_bytes::read_large_file(&context, arguments_of(&call)?),
            ToolId::FileState => read_bytes::file_state(&context, arguments_of(&call)?),
            ToolId::WriteFile => write::write_file(&context, arguments_of(&call)?),
            ToolId::WriteLargeFile => write::write_large_file(&context, arguments_of(&call)?),
            ToolId::WriteFileAtomic => write::write_file_atomic(&context, arguments_of(&call)?),
            ToolId::EditFile => edit::edit_file(&context, arguments_of(&call)?),
            ToolId::Share => linked::describe(&context, arguments_of(&call)?),
            ToolId::HostInspectFile => on_host(&context, &call, inspect::inspect_file),
            ToolId::HostReadLargeFile => on_host(&context, &call, read_bytes::read_large_file),
            ToolId::HostWriteLargeFile => on_host(&context, &call, write::write_large_file),
            _ => Err(Failure::unsupported_tool(&call.tool)),
        }
    };
    if is_quick {
        return work();
    }
    let panicked =
        |_| Err(Failure::new(Code::Internal, "The file tool failed unexpectedly. Check the file before you retry."));
    tokio::task::spawn_blocking(work).await.unwrap_or_else(panicked)
}

/// Runs a tool with `working_dir` in the place of the workspace's folder.
fn on_host<Args: DeserializeOwned>(
    context: &Context,
    call: &ToolCall,
    tool: fn(&Context, Args) -> Result<Reply, Failure>,
) -> Result<Reply, Failure> {
    let args: OnHost<Args> = arguments_of(call)?;
    let root = context.place(&args.working_dir.unwrap_or_default())?.resolved();
    tool(&Context { config: &RunnerConfig { root, ..context.config.clone() }, ..*context }, args.tool)
}

struct Context<'a> {
    config: &'a RunnerConfig,
    received: Instant,
    patience: Option<Duration>,
}

impl Context<'_> {
    fn place(&self, given: &str) -> Result<Place, Failure> {
        Place::new(self.config, given)
    }

    /// When to stop work that was given `limit`.
    fn deadline(&self, limit: Duration) -> Instant {
        self.received + self.patience.map_or(limit, |patience| patience.min(limit))
    }

    /// Makes a pass over a file of any size fail once the call must be answered.
    fn timed<R: Read>(&self, reader: R) -> Timed<R> {
        Timed { reader, deadline: self.deadline(Duration::from_secs(86400)) }
    }

    /// The size and hash of what `reader` gives.
    fn digest(&self, reader: impl Read) -> io::Result<(u64, String)> {
        let mut hasher = Sha256::new();
        let size = io::copy(&mut io::BufReader::with_capacity(256 << 10, self.timed(reader)), &mut hasher)?;
        Ok((size, hex::encode(hasher.finalize())))
    }
}

struct Timed<R> {
    reader: R,
    deadline: Instant,
}

impl<R: Read> Read for Timed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() > self.deadline {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "it is too large to read in one call; use devbox_exec",
            ));
        }
        self.reader.read(buffer)
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Makes `reply` answer like a command: text in `stdout`, notices in `stderr`.
fn as_command(mut reply: Reply, stdout: String, notices: &[String], max_chars: u64) -> Reply {
    let stderr: String = notices.iter().map(|notice| format!("{notice}\n")).collect();
    let shape = OutputShape { keep: Keep::Head.into(), max_chars, max_lines: 0 };
    let sizes = |text: &str, cut: bool| ShapedOutput {
        total_chars: units(text),
        dropped_chars: cut.into(),
        ..ShapedOutput::default()
    };
    reply
        .data
        .insert("output".to_owned(), output_report(&shape, &sizes(&stdout, reply.truncated), &sizes(&stderr, false)));
    let present = |text: String| (!text.is_empty()).then_some(text);
    Reply { stdout: present(stdout), stderr: present(stderr), exit_code: Some(0), ..reply }
}

/// Lines of output, up to a ceiling on their characters.
struct Lines {
    text: String,
    room: u64,
}

impl Lines {
    fn within(max_chars: u64) -> Self {
        Self { text: String::new(), room: max_chars }
    }

    /// False if the line does not fit.
    fn push(&mut self, line: &str) -> bool {
        let Some(room) = self.room.checked_sub(units(line) + 1) else { return false };
        self.room = room;
        self.text.push_str(line);
        self.text.push('\n');
        true
    }
}

fn plural(count: impl TryInto<u64>, one: &str, many: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {one}"),
        count => format!("{count} {many}"),
    }
}
