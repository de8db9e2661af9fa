//! `toolyard stdio`: finds the server for a stdio client, or becomes it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use toolyard_common::settings::Settings;
use toolyard_gateway::{Listening, stdio};

use crate::health::HealthPort;
use crate::ownership::{Owner, Ownership};
use crate::serve::Server;

/// For another process that has the data directory and is starting or stopping.
const WAIT_FOR_THE_OWNER: Duration = Duration::from_secs(60);

struct Session {
    /// With the workspace and the restriction of the first server used, so that a takeover changes neither.
    settings: Settings,
    has_begun: bool,
    own: Option<Server>,
}

pub async fn run(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    // Nobody else needs to know the port of a server of our own, so it takes none that something else may want. No
    // tunnel leads to that port either.
    let settings =
        Settings { host: "127.0.0.1".to_owned(), port: 0, tunnel_token: None, ..Arc::unwrap_or_clone(settings) };
    let session = Mutex::new(Session { settings, has_begun: false, own: None });
    let relayed = stop.run_until_cancelled(stdio::relay(async || session.lock().await.locate().await)).await;
    if let Some(server) = session.into_inner().own {
        server.stop().await;
    }
    relayed.unwrap_or(Ok(()))
}

impl Session {
    async fn locate(&mut self) -> Result<stdio::Server> {
        if let Some(url) = &self.settings.server_url {
            return Ok(stdio::Server { url: url.clone(), token: self.settings.token.clone() });
        }
        let began = Instant::now();
        loop {
            if let Some(ownership) = Ownership::take(&self.settings)? {
                let settings = Arc::new(self.settings.clone());
                let health = HealthPort::take(&settings)?;
                let listening = Listening::open(settings.clone()).await?;
                self.own = Some(Server::start(settings, ownership, listening, health).await?);
            }
            if let Some(owner) = Owner::of(&self.settings)
                && let url = url::Url::parse(&owner.url)?
                && tokio::net::TcpStream::connect(&*url.socket_addrs(|| None)?).await.is_ok()
            {
                self.agree_with(&owner)?;
                return Ok(stdio::Server { url, token: owner.token(&self.settings)? });
            }
            let data_dir = self.settings.data_dir.display();
            ensure!(began.elapsed() < WAIT_FOR_THE_OWNER, "the Toolyard that has {data_dir} does not answer");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// A client that asked for one project, or for no commands, must not silently get another's settings.
    fn agree_with(&mut self, owner: &Owner) -> Result<()> {
        let settings = &mut self.settings;
        let running = format!("the server that is running on {}", settings.data_dir.display());
        let advice = "stop it, or give this client a TOOLYARD_DATA_DIR of its own";
        let minds_the_folder = self.has_begun || settings.host_workspace_path.is_some();
        let folder_is_wrong = minds_the_folder && settings.host_workspace_path != owner.workspace_path;
        ensure!(!folder_is_wrong, "{running} has another HOST_WORKSPACE_PATH; {advice}");
        ensure!(settings.host_exec || !owner.host_exec, "{running} does not have ENABLE_HOST_EXEC=false; {advice}");
        (settings.host_workspace_path, settings.host_exec) = (owner.workspace_path.clone(), owner.host_exec);
        self.has_begun = true;
        Ok(())
    }
}
