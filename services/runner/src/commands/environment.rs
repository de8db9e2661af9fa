//! The environment of commands: what a login shell would have, without starting one for every call.
//! It is read once, and again whenever one of the usual profile files changes.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use anyhow::{Context, bail, ensure};
use tokio::sync::Mutex;
use toolyard_proto::v1::RunnerConfig;

use super::processes::{self, Processes};
use crate::sys;

const LOGIN_TIME_LIMIT: Duration = Duration::from_secs(10);

const SYSTEM_PROFILES: &[&str] = &["/etc/profile", "/etc/profile.d"];
const SYSTEM_FOLDERS: &str = "/usr/local/sbin /usr/local/bin /usr/sbin /usr/bin /sbin /bin /usr/local/games /usr/games";
const USER_PROFILES: &[&str] = &[".bash_profile", ".bash_login", ".profile", ".bashrc", ".zprofile", ".zshenv"];

/// So that no command waits for a pager, an editor or a prompt. `true` as git's editor accepts a prepared
/// message, as in a merge, and aborts on an empty one.
const UNATTENDED: &[(&str, &str)] = &[
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GH_PAGER", "cat"),
    ("MANPAGER", "cat"),
    ("SYSTEMD_PAGER", "cat"),
    ("AWS_PAGER", ""),
    ("EDITOR", "false"),
    ("VISUAL", "false"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("GH_PROMPT_DISABLED", "1"),
    ("SSH_ASKPASS_REQUIRE", "never"),
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("PIP_NO_INPUT", "1"),
    ("TERM", "dumb"),
];

const DUMP_VARIABLE: &str = "TOOLYARD_ENVIRONMENT_FILE";

pub type Variables = BTreeMap<OsString, OsString>;

pub struct Environment {
    pub variables: Variables,
    /// In a terminal, where someone answers prompts.
    pub attended: Variables,
    /// Why the login shell's variables are missing, if they are.
    pub problem: Option<String>,
    config: RunnerConfig,
    profiles: Vec<Option<(SystemTime, u64)>>,
}

pub struct LoginEnvironment {
    as_root: bool,
    cached: Mutex<Option<Arc<Environment>>>,
}

impl LoginEnvironment {
    pub fn new(as_root: bool) -> Self {
        Self { as_root, cached: Mutex::default() }
    }

    pub async fn current(&self, config: &RunnerConfig, processes: &Processes, scratch: &Path) -> Arc<Environment> {
        let mut cached = self.cached.lock().await;
        let profiles = profile_stamps(config);
        if let Some(environment) =
            cached.as_ref().filter(|cached| cached.profiles == profiles && cached.config == *config)
        {
            return environment.clone();
        }
        let mut base: Variables = config.base_env.iter().map(|(name, value)| (name.into(), value.into())).collect();
        if self.as_root {
            base.extend(
                [("HOME", "/root"), ("USER", "root"), ("LOGNAME", "root")]
                    .map(|(name, value)| (name.into(), value.into())),
            );
        }
        let (mut variables, problem) = match log_in(config, &base, self.as_root, processes, scratch).await {
            Ok(login) => (with_base_path(login, &base, config.sandbox.is_some()), None),
            Err(error) => (base, Some(format!("The login profile was not applied: {error:#}."))),
        };
        let mut attended = variables.clone();
        attended.insert("TERM".into(), "xterm-256color".into());
        variables.extend(UNATTENDED.iter().map(|(name, value)| (name.into(), value.into())));
        for variables in [&mut variables, &mut attended] {
            variables.extend(config.extra_env.iter().map(|(name, value)| (name.into(), value.into())));
        }
        cached.insert(Arc::new(Environment { variables, attended, problem, config: config.clone(), profiles })).clone()
    }
}

fn profile_stamps(config: &RunnerConfig) -> Vec<Option<(SystemTime, u64)>> {
    let home = Path::new(config.base_env.get("HOME").map_or("/", String::as_str));
    let files = SYSTEM_PROFILES.iter().map(PathBuf::from).chain(USER_PROFILES.iter().map(|name| home.join(name)));
    files
        .map(|file| fs::metadata(file).ok().and_then(|metadata| Some((metadata.modified().ok()?, metadata.len()))))
        .collect()
}

async fn log_in(
    config: &RunnerConfig,
    base: &Variables,
    as_root: bool,
    processes: &Processes,
    scratch: &Path,
) -> anyhow::Result<Variables> {
    // A file, not a pipe: a profile may print, or start an agent that holds the pipe.
    fs::create_dir_all(scratch)?;
    let dump = tempfile::NamedTempFile::new_in(scratch)?;
    let mut command = Command::new(&config.shell);
    command.args(["-l", "-c", &format!("command -p env -0 >> \"${DUMP_VARIABLE}\"")]);
    command.env_clear().envs(base).env(DUMP_VARIABLE, dump.path());
    command.current_dir(if Path::new(&config.root).is_dir() { &config.root } else { "/" });
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let started = processes.spawn(&mut command, as_root).with_context(|| format!("cannot start {}", config.shell))?;
    if tokio::time::timeout(LOGIN_TIME_LIMIT, started.exit).await.is_err() {
        processes::end(started.kin, Duration::ZERO).await;
        bail!("`{} -l` took more than {} s", config.shell, LOGIN_TIME_LIMIT.as_secs());
    }
    let mut variables: Variables = sys::parse_environment(&fs::read(dump.path())?).collect();
    ensure!(!variables.is_empty(), "`{} -l` exited before it ran a command", config.shell);
    for of_that_shell in [DUMP_VARIABLE, "_", "SHLVL", "PWD", "OLDPWD"] {
        variables.remove(OsStr::new(of_that_shell));
    }
    Ok(variables)
}

/// Debian's profile replaces `PATH`. Programs that the server could find stay findable, after the login ones. An
/// image's order, as with a virtual environment first, also holds against the system's folders.
fn with_base_path(mut login: Variables, base: &Variables, is_an_images: bool) -> Variables {
    let folders = |variables: &Variables| -> Vec<PathBuf> {
        variables.get(OsStr::new("PATH")).map(|path| env::split_paths(path).collect()).unwrap_or_default()
    };
    let is_systems = |folder: &PathBuf| SYSTEM_FOLDERS.split(' ').any(|system| folder == Path::new(system));
    let (last, mut path): (Vec<_>, Vec<_>) =
        folders(&login).into_iter().partition(|folder| is_an_images && is_systems(folder));
    for folder in folders(base).into_iter().chain(last) {
        if !path.contains(&folder) {
            path.push(folder);
        }
    }
    login.extend(env::join_paths(path).ok().map(|path| ("PATH".into(), path)));
    login
}
