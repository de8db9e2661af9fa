//! A process that a test started. It is only ever ended by its own id.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::eventually;

pub struct Process {
    command: Command,
    child: Child,
    log: PathBuf,
    stop_signal: Signal,
}

impl Process {
    /// Both streams go to `log`.
    pub fn start(mut command: Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        Self { command, child, log: log.to_owned(), stop_signal: Signal::SIGTERM }
    }

    pub fn stopped_by(mut self, signal: Signal) -> Self {
        self.stop_signal = signal;
        self
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&mut self, which: Signal) {
        if !self.has_exited() {
            signal(self.pid(), which);
        }
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("a process to exit", async || self.child.try_wait().unwrap().ok_or("running")).await
    }

    pub async fn stop(&mut self) -> ExitStatus {
        self.signal(self.stop_signal);
        self.exit().await
    }

    /// Runs the same command again, with `changes` to its environment.
    pub fn restart(&mut self, changes: &[(&str, &str)]) {
        assert!(self.has_exited(), "it is still running");
        self.child = self.command.envs(changes.iter().copied()).spawn().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::SIGCONT);
        self.signal(self.stop_signal);
        let began = Instant::now();
        while !self.has_exited() && began.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {} ends:\n{}", self.log.display(), lines[lines.len().saturating_sub(25)..].join("\n"));
        }
    }
}

pub fn signal(pid: u32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid.cast_signed()), signal);
}

fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next().map(String::from))
}

pub fn is_alive(pid: u32) -> bool {
    status_field(pid, "State:").is_some_and(|state| state != "Z")
}

pub fn resident_kib(pid: u32) -> u64 {
    status_field(pid, "VmRSS:").map_or(0, |size| size.parse().unwrap())
}

/// What is resident, less the files that it maps.
pub fn anonymous_kib(pid: u32) -> u64 {
    status_field(pid, "RssAnon:").map_or(0, |size| size.parse().unwrap())
}

/// Whether it has a socket that is neither listening nor connected. Only for programs with none but IPv4's TCP.
pub fn holds_a_dead_connection(pid: u32) -> bool {
    const ESTABLISHED: &str = "01";
    const LISTENING: &str = "0A";
    let table = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let living: Vec<_> = rows
        .filter(|row| [ESTABLISHED, LISTENING].contains(&row[3]))
        .map(|row| format!("socket:[{}]", row[9]))
        .collect();
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let mut open =
        descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()?.into_os_string().into_string().ok());
    open.any(|name| name.starts_with("socket:") && !living.contains(&name))
}

pub fn descendants(root: u32) -> Vec<u32> {
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let parents: Vec<(u32, u32)> =
        pids.filter_map(|pid| Some((pid, status_field(pid, "PPid:")?.parse().ok()?))).collect();
    let mut found = vec![root];
    let mut next = 0;
    while let Some(parent) = found.get(next).copied() {
        found.extend(parents.iter().filter(|(_, of)| *of == parent).map(|(pid, _)| *pid));
        next += 1;
    }
    found.split_off(1)
}
