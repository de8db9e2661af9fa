//! `toolyard stdio`: finds the server for a stdio client, or becomes it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use toolyard_common::settings::Settings;
use toolyard_gateway::{Listening, stdio};

use crate::serve::{Ownership, Server};

/// For another process that has the data directory and is starting or stopping.
const WAIT_FOR_THE_OWNER: Duration = Duration::from_secs(60);

pub async fn run(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let own = Mutex::new(None);
    let relayed = stop.run_until_cancelled(stdio::relay(async || locate(&settings, &own).await)).await;
    if let Some(server) = own.into_inner() {
        server.stop().await;
    }
    relayed.unwrap_or(Ok(()))
}

async fn locate(settings: &Settings, own: &Mutex<Option<Server>>) -> Result<stdio::Server> {
    if let Some(url) = &settings.server_url {
        return Ok(stdio::Server { url: url.clone(), token: settings.token.clone() });
    }
    let mut own = own.lock().await;
    let began = Instant::now();
    loop {
        if let Some(ownership) = Ownership::take(settings)? {
            // Nobody else needs to know the port, so it takes none that something else may want.
            let settings = Arc::new(Settings { host: "127.0.0.1".to_owned(), port: 0, ..settings.clone() });
            let listening = Listening::open(settings.clone()).await?;
            *own = Some(Server::start(settings, ownership, listening).await?);
        }
        if let Some(url) = Ownership::url(settings)
            && tokio::net::TcpStream::connect(&*url.socket_addrs(|| None)?).await.is_ok()
        {
            return Ok(stdio::Server { url, token: toolyard_gateway::token(settings)? });
        }
        ensure!(
            began.elapsed() < WAIT_FOR_THE_OWNER,
            "the Toolyard that has {} does not answer",
            settings.data_dir.display()
        );
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
