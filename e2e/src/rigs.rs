//! A real Postgres and a real NATS on loopback, as an operator would provide them.

use std::fs::DirBuilder;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::signal::Signal;
use nix::unistd::geteuid;

use crate::{Process, descendants, is_alive, signal, until};

/// Below the range of outgoing connections, so that a port stays free while its server restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(rand::random_range(10_000..30_000)));
    let mut candidates = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    // A listener made to try the port could live on in a child that another test forks just then.
    candidates.find(|port| TcpStream::connect(("127.0.0.1", *port)).is_err()).unwrap()
}

pub async fn await_port(port: u16) {
    until("a port to open", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
}

pub struct Postgres {
    pub process: Process,
    pub port: u16,
}

impl Postgres {
    pub async fn start(folder: &Path) -> Self {
        Self::start_with(folder, &[]).await
    }

    pub async fn start_with(folder: &Path, settings: &[String]) -> Self {
        let (data, port) = (folder.join("postgres"), free_port());
        Self::initialise(&data);
        let mut postgres = Self::program("postgres");
        postgres.arg("-D").arg(&data).args(["-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        postgres.args(settings.iter().flat_map(|setting| ["-c", setting]));
        let rig =
            Self { process: Process::start(postgres, &folder.join("postgres.log")).stopped_by(Signal::SIGQUIT), port };
        rig.ready().await;
        rig
    }

    /// Makes `data` a copy of one empty cluster, since `initdb` would take half of most tests' processor time.
    pub(crate) fn initialise(data: &Path) {
        static EMPTY: LazyLock<Vec<u8>> = LazyLock::new(Postgres::archive_of_a_new_cluster);
        DirBuilder::new().recursive(true).mode(0o700).create(data).unwrap();
        let mut tar = Command::new("tar").arg("-xC").arg(data).stdin(Stdio::piped()).spawn().unwrap();
        tar.stdin.take().unwrap().write_all(&EMPTY).unwrap();
        assert!(tar.wait().unwrap().success());
    }

    fn archive_of_a_new_cluster() -> Vec<u8> {
        let printed = |command: &mut Command| {
            let output = command.output().unwrap();
            assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
            output.stdout
        };
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::chown(folder.path(), Self::account(), Self::account()).unwrap();
        let options = ["-U", "toolyard", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"];
        printed(Self::program("initdb").arg("-D").arg(folder.path()).args(options));
        // A killed process loses nothing by this. The benchmarks leave it unset.
        if std::env::var_os("TOOLYARD_E2E_NO_FSYNC").is_some() {
            std::fs::write(folder.path().join("postgresql.auto.conf"), "fsync = off\n").unwrap();
        }
        printed(Command::new("tar").arg("-cC").arg(folder.path()).arg("."))
    }

    /// Postgres refuses to run as root.
    pub fn account() -> Option<u32> {
        geteuid().is_root().then_some(65534)
    }

    fn program(name: &str) -> Command {
        let debian = (13..=30).rev().map(|major| PathBuf::from(format!("/usr/lib/postgresql/{major}/bin/{name}")));
        let mut command = Command::new(debian.into_iter().find(|path| path.exists()).unwrap_or_else(|| name.into()));
        if let Some(account) = Self::account() {
            command.uid(account).gid(account);
        }
        command.current_dir("/").env("HOME", "/nonexistent");
        command
    }

    pub fn url(&self) -> String {
        Self::url_at(self.port)
    }

    pub fn url_at(port: u16) -> String {
        format!("postgres://toolyard@127.0.0.1:{port}/postgres")
    }

    pub async fn ready(&self) {
        until("Postgres", async || self.try_sql("SELECT 1").await.is_ok()).await;
    }

    pub async fn try_sql(&self, sql: &str) -> Result<String, String> {
        let mut psql = tokio::process::Command::from(Self::program("psql"));
        let output = psql.args([&self.url(), "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", sql]).output().await.unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    pub async fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).await.unwrap()
    }

    /// By `pg_dump` and `pg_restore`, as the manual has it.
    pub async fn copy_to(&self, empty: &Self) {
        let mut dump = Self::program("pg_dump");
        dump.args(["--format=custom", "--schema=toolyard", &self.url()]).stdout(std::process::Stdio::piped());
        let mut dump = dump.spawn().unwrap();
        let mut restore = tokio::process::Command::from(Self::program("pg_restore"));
        restore
            .args(["--no-owner", "--single-transaction", "--dbname", &empty.url()])
            .stdin(dump.stdout.take().unwrap());
        assert!(restore.status().await.unwrap().success() && dump.wait().unwrap().success());
    }

    /// Signals the server and each of its processes.
    pub fn signal_all(&mut self, which: Signal) -> Vec<u32> {
        // Stopped first, so that it starts no process that would be missed.
        self.process.signal(Signal::SIGSTOP);
        let children = descendants(self.process.pid());
        children.iter().for_each(|pid| signal(*pid, which));
        self.process.signal(which);
        children
    }

    pub async fn kill(&mut self) {
        let children = self.signal_all(Signal::SIGKILL);
        self.process.kill();
        until("Postgres to be gone", async || !children.iter().any(|pid| is_alive(*pid))).await;
    }

    pub async fn restart(&mut self) {
        self.process.restart(&[]);
        self.ready().await;
    }
}

pub struct Nats {
    pub process: Process,
    pub port: u16,
}

impl Nats {
    pub async fn start(folder: &Path, config: Option<PathBuf>) -> Self {
        let port = free_port();
        let debian = Path::new("/usr/sbin/nats-server");
        let mut command = Command::new(if debian.exists() { debian } else { Path::new("nats-server") });
        command
            .args(["-a", "127.0.0.1", "-p", &port.to_string()])
            .args(config.iter().flat_map(|config| [Path::new("-c"), config]));
        let process = Process::start(command, &folder.join("nats.log"));
        await_port(port).await;
        Self { process, port }
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// Until it has closed its end of a dead client's connection, a request to that client is lost, not refused.
    pub async fn await_hang_ups(&self) {
        crate::until("NATS to notice who has gone", async || {
            !crate::process::holds_a_dead_connection(self.process.pid())
        })
        .await;
    }
}
