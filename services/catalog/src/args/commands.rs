use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NAME, n};

#[derive(Deserialize, JsonSchema)]
pub struct ShellLine {
    #[schemars(length(min = 1))]
    pub command: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct Program {
    /// A bare name, such as git.
    #[schemars(length(min = 1))]
    pub program: String,
    #[serde(default)]
    pub args: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Launch {
    /// Default: the workspace's folder.
    pub working_dir: Option<String>,
    /// The command is ended after this long. Leave it out for two hours.
    #[schemars(range(min = 1, max = 86400))]
    pub timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
pub struct AsUser {
    /// Default: the workspace's user. A container has no sudo: pass root for apt-get.
    pub user: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OutputMode {
    Head,
    #[default]
    Tail,
    Summary,
}

#[derive(Deserialize, JsonSchema)]
pub struct Shaping {
    /// Which part of long output to keep; summary keeps both ends.
    #[serde(default)]
    pub output_mode: OutputMode,
    /// For each stream.
    #[serde(default = "n::<65536>")]
    #[schemars(range(min = 100, max = 65536), extend("x-limit" = "output"))]
    pub max_output_chars: u64,
    /// 0: no limit.
    #[serde(default)]
    #[schemars(range(min = 0, max = 10000))]
    pub max_output_lines: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ClassChoice {
    #[default]
    Auto,
    Watch,
    Light,
    Heavy,
    IoHeavy,
    Service,
}

#[derive(Deserialize, JsonSchema)]
pub struct Scheduling {
    /// How much of the worker the job needs; auto reads the command. A service takes no slot and has no time limit.
    #[serde(default)]
    pub resource_class: ClassChoice,
}

#[derive(Deserialize, JsonSchema)]
pub struct Keyed {
    /// Your own unique name for this run. A repeat with the same key runs nothing and returns the first result.
    #[schemars(length(max = 200))]
    pub idempotency_key: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct JobSubmit {
    #[schemars(length(min = 1, max = 80), pattern(NAME))]
    pub task_id: String,
    /// Unique within the task.
    #[schemars(length(min = 1, max = 80), pattern(NAME))]
    pub operation_id: String,
    #[serde(default)]
    pub label: String,
    /// A shell line. Give this or program.
    pub command: Option<String>,
    /// An allowlisted program.
    pub program: Option<String>,
    #[serde(default)]
    #[schemars(length(max = 256))]
    pub args: Vec<String>,
    /// Text for the program's stdin.
    pub input: Option<String>,
    #[serde(flatten)]
    pub launch: Launch,
    #[serde(flatten)]
    pub scheduling: Scheduling,
    /// Deny writes, as devbox_exec_readonly does.
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct RunCode {
    /// The whole program.
    #[schemars(length(max = 1_000_000))]
    pub code: String,
    /// python, nodejs, go or cpp, or another that this server has.
    #[schemars(length(min = 1, max = 63))]
    pub language: String,
    /// Files for the working directory: a tar, plain or gzipped, as base64.
    pub workdir_tar: Option<String>,
    #[schemars(length(max = 4_000_000))]
    pub stdin: Option<String>,
}

/// The arguments of a tool that are made of shared parts.
macro_rules! composed {
    ($($name:ident { $($part:ident: $type:ty),+ $(; $($rest:tt)+)? })+) => {$(
        #[derive(Deserialize, JsonSchema)]
        pub struct $name {
            $(#[serde(flatten)] pub $part: $type,)+
            $($($rest)+)?
        }
    )+};
}

composed! {
    Exec { line: ShellLine, launch: Launch, user: AsUser, shaping: Shaping }
    KeyedExec { exec: Exec, key: Keyed }
    RunProgram { program: Program, launch: Launch, user: AsUser, shaping: Shaping }
    HostExec { line: ShellLine, launch: Launch, shaping: Shaping }
    HostRunProgram { program: Program, launch: Launch, shaping: Shaping }
    ExecStart {
        line: ShellLine, launch: Launch, user: AsUser, scheduling: Scheduling, key: Keyed;
        /// Deny writes, as devbox_exec_readonly does.
        #[serde(default)]
        pub read_only: bool,
    }
    RunProgramStart {
        program: Program, launch: Launch, user: AsUser, scheduling: Scheduling, key: Keyed;
        /// Text for stdin.
        pub input: Option<String>,
    }
}
