//! `toolyard-runner pod …`: what Kubernetes runs in a pod besides the runner itself.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use toolyard_proto::CANARY_GOT_THROUGH;

use crate::sys;

const PATIENCE: Duration = Duration::from_secs(10);
const CONNECT_WITHIN: Duration = Duration::from_secs(3);

#[derive(clap::Parser)]
pub enum Errand {
    /// In the init container: copy this program, and make the user's folders
    Install { kit: PathBuf, build: String, folders: Vec<PathBuf> },
    /// Carry stdin and stdout to the runner and back
    Relay,
    /// Ask the runner to stop
    Stop,
    /// Fail unless the runner answers
    Ping,
    /// Say by the exit code whether one of the addresses can be reached
    Reaches { addresses: Vec<SocketAddr> },
}

pub fn run(errand: Errand) -> Result<ExitCode> {
    match errand {
        Errand::Install { kit, build, folders } => install(&kit, &build, &folders)?,
        Errand::Relay => relay()?,
        Errand::Stop => sys::ask_runner_to_stop()?,
        Errand::Ping => ping()?,
        Errand::Reaches { addresses } => {
            if addresses.iter().any(|address| TcpStream::connect_timeout(address, CONNECT_WITHIN).is_ok()) {
                return Ok(CANARY_GOT_THROUGH.into());
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The kubelet would make the folders root's, and git does not work in another user's folder.
fn install(kit: &Path, build: &str, folders: &[PathBuf]) -> Result<()> {
    fs::copy(std::env::current_exe()?, kit.join("toolyard-runner")).context("cannot copy the runner")?;
    fs::write(kit.join("build"), build)?;
    for folder in folders {
        if !folder.exists() {
            fs::create_dir(folder).and_then(|()| sys::set_mode(folder, 0o755)).context("cannot write to the volume")?;
        }
        let (owner, _) = sys::owner_of(folder)?;
        ensure!(
            owner == sys::user_id(),
            "the volume's files belong to the user {owner}; make that the profile's `user`"
        );
    }
    Ok(())
}

fn relay() -> Result<()> {
    sys::stand_apart()?;
    let began = Instant::now();
    // The container counts as running a moment before the runner listens.
    let runner = loop {
        match sys::connect_in_pod() {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(10)),
            connected => break connected.context("the runner does not listen")?,
        }
    };
    let to_runner = runner.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        let _ = carry(io::stdin(), &to_runner);
        let _ = to_runner.shutdown(Shutdown::Both);
    })?;
    Ok(carry(&runner, sys::raw_stdout()?)?)
}

/// `io::copy` would splice, which holds a pipe's lock while it waits for the socket.
fn carry(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}

/// An HTTP/2 server answers the preface with its settings.
fn ping() -> io::Result<()> {
    let mut runner = sys::connect_in_pod()?;
    runner.set_read_timeout(Some(PATIENCE / 2))?;
    runner.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")?;
    runner.read_exact(&mut [0])
}
