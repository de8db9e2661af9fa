//! Starts one command: its user, folder, program, environment and confinement.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tempfile::TempDir;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::v1::{CommandSpec, Confinement, RunnerConfig};

use super::environment::{Environment, LoginEnvironment, Variables};
use super::processes::{Processes, Started};
use crate::files::Place;
use crate::sys;

pub struct Launcher {
    pub processes: Arc<Processes>,
    /// The runner is ending every command, so how a command ends now is not its own doing.
    pub is_stopping: AtomicBool,
    login: LoginEnvironment,
    root_login: LoginEnvironment,
    scratch: PathBuf,
}

pub struct Launched {
    pub started: Started,
    /// For a read-only command: what was enforced, and a folder that it may write.
    pub confinement: Option<Confinement>,
    pub scratch: Option<TempDir>,
}

impl Launcher {
    pub fn new(processes: Arc<Processes>, scratch: PathBuf) -> Self {
        Self {
            processes,
            is_stopping: AtomicBool::new(false),
            login: LoginEnvironment::new(false),
            root_login: LoginEnvironment::new(true),
            scratch,
        }
    }

    pub async fn environment(&self, spec: &CommandSpec, config: &RunnerConfig) -> Arc<Environment> {
        let login = if needs_root(spec) { &self.root_login } else { &self.login };
        login.current(config, &self.processes, &self.scratch).await
    }

    pub fn launch(
        &self,
        spec: &CommandSpec,
        config: &RunnerConfig,
        variables: &Variables,
        has_input: bool,
    ) -> Result<Launched, Failure> {
        let (mut command, as_root) = (prepare(spec, config, variables)?, needs_root(spec));
        command.stdin(if has_input { Stdio::piped() } else { Stdio::null() });
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let not_started = |error| not_started(spec, config, &error);
        if spec.read_only {
            command.env("TMPDIR", "/tmp").env("GIT_OPTIONAL_LOCKS", "0").env("PYTHONDONTWRITEBYTECODE", "1");
        }
        let confinement = config.sandbox.as_ref().and_then(|sandbox| sandbox.read_only.clone());
        if !spec.read_only || confinement.is_some() {
            let started = self.processes.spawn(&mut command, as_root).map_err(not_started)?;
            return Ok(Launched { started, confinement, scratch: None });
        }

        let scratch = std::fs::create_dir_all(&self.scratch)
            .and_then(|()| TempDir::new_in(&self.scratch))
            .map_err(not_started)?;
        command.env("TMPDIR", scratch.path());
        // Confinement is for good, so a thread takes it on, starts the command and ends.
        let confine_and_start = || {
            let confinement = sys::confine_this_thread(scratch.path()).map_err(|error| {
                let advice = "It needs Linux 5.13 or newer with Landlock on. Use devbox_exec if writing is acceptable.";
                Failure::new(
                    Code::IsolationUnavailable,
                    format!("Read-only mode cannot be enforced: {error}. {advice}"),
                )
            })?;
            Ok::<_, Failure>((confinement, self.processes.spawn(&mut command, as_root).map_err(not_started)?))
        };
        let (confinement, started) = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, confine_and_start).map_err(not_started)?;
            thread.join().unwrap_or_else(|_| Err(Failure::new(Code::Internal, "Confining the command failed.")))
        })?;
        Ok(Launched { started, confinement: Some(confinement), scratch: Some(scratch) })
    }

    pub fn launch_in_terminal(
        &self,
        spec: &CommandSpec,
        config: &RunnerConfig,
        variables: &Variables,
        (rows, cols): (u16, u16),
    ) -> Result<(Started, sys::Pty), Failure> {
        let mut command = prepare(spec, config, variables)?;
        let pty = sys::Pty::open_for(&mut command, rows, cols);
        let started = pty.and_then(|pty| Ok((self.processes.spawn_leader(&mut command, needs_root(spec))?, pty)));
        started.map_err(|error| not_started(spec, config, &error))
    }
}

fn prepare(spec: &CommandSpec, config: &RunnerConfig, variables: &Variables) -> Result<Command, Failure> {
    if !needs_root(spec) {
        check_user(&spec.user, config)?;
    }
    let folder = Place::new(config, &spec.working_dir)?.folder()?;
    let mut command = Command::new(find_program(program(spec, config), variables, &folder)?);
    if !spec.shell_line.is_empty() {
        // `--` keeps a line that begins with a dash from being read as the shell's own options.
        command.arg("-c").args(spec.shell_line.starts_with(['-', '+']).then_some("--")).arg(&spec.shell_line);
    }
    command.args(&spec.args).env_clear().envs(variables).env("PWD", &folder).current_dir(&folder);
    Ok(command)
}

fn program<'a>(spec: &'a CommandSpec, config: &'a RunnerConfig) -> &'a str {
    if spec.program.is_empty() { &config.shell } else { &spec.program }
}

fn not_started(spec: &CommandSpec, config: &RunnerConfig, error: &io::Error) -> Failure {
    let advice = match error.kind() {
        io::ErrorKind::WouldBlock => " The limit on processes is reached; devbox_restart with force ends them all.",
        _ => "",
    };
    Failure::new(Code::LaunchFailed, format!("Cannot start {}: {error}.{advice}", program(spec, config)))
}

fn needs_root(spec: &CommandSpec) -> bool {
    spec.wants_root() && sys::can_become_root()
}

fn check_user(wanted: &str, config: &RunnerConfig) -> Result<(), Failure> {
    let own = config.base_env.get("USER").map_or("", String::as_str);
    if wanted.is_empty() || wanted == own || wanted.parse() == Ok(sys::user_id()) {
        return Ok(());
    }
    let or_root = if sys::can_become_root() { " or root" } else { "" };
    let message = format!(
        "This workspace runs commands as {own}{or_root}, and cannot as {}. Leave `user` out.",
        excerpt(wanted, 60)
    );
    Err(Failure::new(Code::UserNotAvailable, message))
}

fn find_program(name: &str, variables: &Variables, folder: &Path) -> Result<PathBuf, Failure> {
    if Path::new(name).is_absolute() {
        return Ok(name.into());
    }
    which::which_in(name, variables.get(OsStr::new("PATH")), folder).map_err(|_| {
        Failure::new(Code::LaunchFailed, format!("{name} is not on the workspace's PATH. Install it first."))
    })
}
