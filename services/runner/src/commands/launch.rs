//! Starts one command: its user, folder, program, environment and confinement.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use tempfile::TempDir;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::v1::{CommandSpec, Confinement, RunnerConfig};

use super::environment::{Environment, LoginEnvironment};
use super::processes::{Processes, Started};
use crate::files::Place;
use crate::sys;

pub struct Launcher {
    processes: Arc<Processes>,
    login: LoginEnvironment,
    scratch: PathBuf,
}

pub struct Launched {
    pub started: Started,
    /// For a read-only command: what was enforced, and the one folder that it may write.
    pub confined: Option<(Confinement, TempDir)>,
}

impl Launcher {
    pub fn new(processes: Arc<Processes>, scratch: PathBuf) -> Self {
        Self { processes, login: LoginEnvironment::default(), scratch }
    }

    pub async fn environment(&self, config: &RunnerConfig) -> Arc<Environment> {
        self.login.current(config, &self.processes, &self.scratch).await
    }

    pub fn launch(
        &self,
        spec: &CommandSpec,
        config: &RunnerConfig,
        environment: &Environment,
    ) -> Result<Launched, Failure> {
        check_user(&spec.user, config)?;
        let folder = Place::new(config, &spec.working_dir)?.folder()?;
        let name = if spec.program.is_empty() { &config.shell } else { &spec.program };
        let mut command = Command::new(find_program(name, environment, &folder)?);
        if spec.program.is_empty() {
            // `--` keeps a line that begins with a dash from being read as the shell's own options.
            command.arg("-c").args(spec.shell_line.starts_with(['-', '+']).then_some("--")).arg(&spec.shell_line);
        }
        command.args(&spec.args).env_clear().envs(&environment.variables).env("PWD", &folder).current_dir(&folder);
        command.stdin(if spec.input.is_empty() { Stdio::null() } else { Stdio::piped() });
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let not_started = |error: io::Error| Failure::new(Code::LaunchFailed, format!("Cannot start {name}: {error}."));
        if !spec.read_only {
            return Ok(Launched { started: self.processes.spawn(&mut command).map_err(not_started)?, confined: None });
        }

        let scratch = std::fs::create_dir_all(&self.scratch)
            .and_then(|()| TempDir::new_in(&self.scratch))
            .map_err(not_started)?;
        command.env("TMPDIR", scratch.path()).env("GIT_OPTIONAL_LOCKS", "0").env("PYTHONDONTWRITEBYTECODE", "1");
        // Confinement is for good, so a thread takes it on, starts the command and ends.
        let confine_and_start = || {
            let confinement = sys::confine_this_thread(scratch.path()).map_err(|error| {
                let advice = "It needs Linux 5.13 or newer with Landlock on. Use devbox_exec if writing is acceptable.";
                Failure::new(
                    Code::IsolationUnavailable,
                    format!("Read-only mode cannot be enforced: {error}. {advice}"),
                )
            })?;
            Ok::<_, Failure>((confinement, self.processes.spawn(&mut command).map_err(not_started)?))
        };
        let (confinement, started) = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, confine_and_start).map_err(not_started)?;
            thread.join().unwrap_or_else(|_| Err(Failure::new(Code::Internal, "Confining the command failed.")))
        })?;
        Ok(Launched { started, confined: Some((confinement, scratch)) })
    }
}

fn check_user(wanted: &str, config: &RunnerConfig) -> Result<(), Failure> {
    let own = config.base_env.get("USER").map_or("", String::as_str);
    if wanted.is_empty() || wanted == own || wanted.parse() == Ok(sys::user_id()) {
        return Ok(());
    }
    let message =
        format!("This workspace runs commands as {own}, and cannot as {}. Leave `user` out.", excerpt(wanted, 60));
    Err(Failure::new(Code::UserNotAvailable, message))
}

fn find_program(name: &str, environment: &Environment, folder: &Path) -> Result<PathBuf, Failure> {
    if Path::new(name).is_absolute() {
        return Ok(name.into());
    }
    which::which_in(name, environment.variables.get(OsStr::new("PATH")), folder).map_err(|_| {
        Failure::new(Code::LaunchFailed, format!("{name} is not on the workspace's PATH. Install it first."))
    })
}
