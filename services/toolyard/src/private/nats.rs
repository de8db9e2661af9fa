//! The private NATS. It cannot listen on a Unix socket, so it has a loopback port, and its users' passwords are in
//! files that only this user can read.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use toolyard_common::data_dir;
use toolyard_common::settings::Settings;

use super::{Home, Programs, Supervised, bare};
use crate::sys::{self, Signal};

const NAME: &str = "nats";

/// Asks NATS to pick a free port.
const ANY_PORT: i32 = -1;

/// Returns the address that this machine reaches it at. The users' file must exist.
pub async fn start(settings: &Settings, programs: &Programs) -> Result<(String, Supervised)> {
    let home = Home::open(&settings.data_dir, NAME, Signal::SIGTERM).await?;
    let mut config = "include ../nats-users/users.conf".to_owned();
    if let Some((certificate, key)) = settings.nats_cert.as_ref().zip(settings.nats_key.as_ref()) {
        // Our own services connect within this machine, by an address that the certificate does not name.
        config
            .push_str(&format!("\ntls: {}\nallow_non_tls: true", json!({ "cert_file": certificate, "key_file": key })));
    }
    let config_file = home.path.join("nats.conf");
    data_dir::write(&config_file, &config)?;

    let (program, host) =
        (programs.nats_server()?, settings.nats_listen.map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip()));
    let run = move |home: &Home, port: i32| {
        ports_files(&home.path).for_each(|stale| _ = fs::remove_file(stale));
        let mut command = bare(&program);
        // One thread is ample, and spares each message a hand-over between two.
        command.env("GOMAXPROCS", "1");
        command.arg("--config").arg(&config_file).arg("--ports_file_dir").arg(&home.path);
        command.args([format!("--addr={host}"), format!("--port={port}")]);
        home.spawn(command)
    };
    let mut child = run(
        &home,
        settings.nats_listen.map(|address| address.port().into()).filter(|port| *port > 0).unwrap_or(ANY_PORT),
    )?;
    let running = home.await_ready(&mut child, async || Running::find(settings)).await?;
    let port = running.address.port().into();
    Ok((running.address.to_string(), Supervised::new(home, child, move |home| run(home, port))))
}

/// The private NATS of a `serve` that is running, perhaps in another process.
pub struct Running {
    pid: u32,
    pub address: SocketAddr,
}

impl Running {
    /// From a file such as `nats-server_123.ports`, which holds `{"nats":["nats://127.0.0.1:4222"]}`.
    pub fn find(settings: &Settings) -> Option<Self> {
        let folder = settings.data_dir.join(NAME);
        File::open(&folder).ok()?.try_lock_shared().err()?;
        let file = ports_files(&folder).next()?;
        let ports: serde_json::Value = serde_json::from_slice(&fs::read(&file).ok()?).ok()?;
        let addresses =
            ports["nats"].as_array()?.iter().filter_map(|url| url.as_str()?.split_once("://")?.1.parse().ok());
        let address = addresses.min_by_key(|address: &SocketAddr| !address.ip().is_loopback())?;
        Some(Self { pid: file.file_stem()?.to_str()?.rsplit('_').next()?.parse().ok()?, address })
    }

    pub fn reload_users(&self) {
        sys::send_to(self.pid, Signal::SIGHUP);
    }
}

fn ports_files(folder: &std::path::Path) -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path());
    files.filter(|file| file.extension().is_some_and(|kind| kind == "ports"))
}
