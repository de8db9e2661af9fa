//! The private NATS. It cannot listen on a Unix socket, so it has a loopback port and a password that is made at
//! each start and kept in a file that only this user can read.

use std::fs;

use anyhow::Result;
use tokio::process::Command;
use toolyard_common::data_dir;
use toolyard_common::settings::{Secret, Settings};

use super::{Home, Programs, Supervised};
use crate::sys::Signal;

/// Asks NATS to pick a free port.
const ANY_PORT: i32 = -1;

pub async fn start(settings: &Settings, programs: &Programs) -> Result<(Secret, Supervised)> {
    let home = Home::open(&settings.data_dir, "nats", Signal::SIGTERM).await?;
    for stale in fs::read_dir(&home.path)? {
        let _ = fs::remove_file(stale?.path());
    }
    let password = data_dir::random_secret();
    data_dir::write(
        &home.path.join("nats.conf"),
        &format!("authorization {{ user: toolyard, password: \"{password}\" }}"),
    )?;

    let program = programs.nats_server()?;
    let run = move |home: &Home, port: i32| {
        let mut command = Command::new(&program);
        command.arg("--config").arg(home.inside().join("nats.conf")).arg("--ports_file_dir").arg(home.inside());
        command.args(["--addr", "127.0.0.1", &format!("--port={port}")]);
        home.spawn(command)
    };
    let mut child = run(&home, ANY_PORT)?;
    let port = home.await_ready(&mut child, async || announced_port(&home)).await?;
    let url = Secret::new(format!("nats://toolyard:{password}@127.0.0.1:{port}"));
    Ok((url, Supervised::new(home, child, move |home| run(home, port))))
}

/// From a file such as `nats-server_123.ports`, holding `{"nats":["nats://127.0.0.1:4222"]}`.
fn announced_port(home: &Home) -> Option<i32> {
    let file = fs::read_dir(&home.path)
        .ok()?
        .flatten()
        .find(|file| file.path().extension().is_some_and(|kind| kind == "ports"))?;
    let ports: serde_json::Value = serde_json::from_slice(&fs::read(file.path()).ok()?).ok()?;
    ports["nats"][0].as_str()?.rsplit(':').next()?.parse().ok()
}
