//! The berths that are running.

use std::collections::HashMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use prost::Message;
use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, OnceCell};
use tonic::Status;
use toolyard_proto::v1::BerthSpec;

use super::berth::{EXIT_IF_FILES_ARE_GONE, READY};
use super::{CGROUP, Contained, disk, in_role};
use crate::sys;

#[derive(Default)]
pub struct Berths(Mutex<HashMap<String, Arc<Berth>>>);

struct Berth {
    process: Contained,
    address: SocketAddr,
    output: Mutex<sys::PipeReader>,
    started: OnceCell<Result<(), Status>>,
}

impl Berths {
    pub async fn start(&self, spec: BerthSpec) -> Result<(), Status> {
        let mut all = self.0.lock().await;
        all.retain(|_, berth| !berth.process.has_exited());
        let berth = match all.get(&spec.name) {
            Some(berth) => berth.clone(),
            None => all.entry(spec.name.clone()).or_insert(Arc::new(Berth::launch(spec).await?)).clone(),
        };
        drop(all);
        berth.started.get_or_init(|| berth.await_start()).await.clone()
    }

    pub async fn dial(&self, name: &str) -> Result<tokio::net::UnixStream, Status> {
        let berth = self.0.lock().await.get(name).cloned().ok_or_else(|| Status::unavailable("it is not running"))?;
        let stream = UnixStream::connect_addr(&berth.address)?;
        stream.set_nonblocking(true)?;
        Ok(tokio::net::UnixStream::from_std(stream)?)
    }

    /// Kills those whose names pass, unless they exit within `grace`. With `ask`, they are first told to.
    pub async fn stop(&self, is_meant: impl Fn(&str) -> bool, ask: bool, grace: Duration) {
        let all = self.0.lock().await;
        let meant: Vec<_> = all.iter().filter(|(name, _)| is_meant(name)).map(|(_, berth)| berth.clone()).collect();
        drop(all);
        let stop = async |Berth { process, .. }: &Berth| {
            if ask && !process.has_exited() {
                sys::ask_to_stop(process.pid);
            }
            let _ = tokio::time::timeout(grace, process.exit_code()).await;
            process.kill();
            process.exit_code().await;
        };
        join_all(meant.iter().map(|berth| stop(berth))).await;
    }

    pub async fn any_is_running(&self) -> bool {
        self.0.lock().await.values().any(|berth| !berth.process.has_exited())
    }
}

impl Berth {
    async fn launch(mut spec: BerthSpec) -> std::io::Result<Self> {
        let name = uuid::Uuid::new_v4().to_string();
        let (cgroup, (listener, address)) = (Path::new(CGROUP).join(&name), sys::listen_unseen(&name)?);
        fs::write(Path::new(CGROUP).join("memory.max"), spec.memory_bytes.to_string())?;
        fs::create_dir(&cgroup)?;
        if spec.processes > 0 {
            fs::write(cgroup.join("pids.max"), spec.processes.to_string())?;
        }
        let scratch = spec.layer.is_empty().then(disk::scratch);
        let layer = scratch.clone().unwrap_or_else(|| disk::layers(&spec.workspace).join(&spec.layer));
        spec.layer = layer.display().to_string();

        let (mut command, (output, sink)) = (in_role("berth"), std::io::pipe()?);
        command.arg(&cgroup).arg(hex::encode(spec.encode_to_vec()));
        command.stdin(OwnedFd::from(listener)).stdout(sink.try_clone()?).stderr(sink);
        let clear_up = move || {
            let _ = fs::remove_dir(cgroup);
            scratch.into_iter().for_each(|layer| drop(fs::remove_dir_all(layer)));
        };
        let process = Contained::start(command, clear_up).await?;
        Ok(Self { process, address, output: sys::pipe_reader(output)?.into(), started: OnceCell::new() })
    }

    async fn await_start(&self) -> Result<(), Status> {
        let mut said = Vec::new();
        self.output.lock().await.read_to_end(&mut said).await?;
        if said == READY.as_bytes() {
            return Ok(());
        }
        Err(match self.process.exit_code().await {
            code if code == i32::from(EXIT_IF_FILES_ARE_GONE) => Status::data_loss("its files are gone"),
            _ => Status::aborted(String::from_utf8_lossy(&said).trim()),
        })
    }
}
