//! A relay in front of a container engine's socket, for making the engine slow at one kind of request.

use std::path::PathBuf;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{Engine, Folder, until};

#[derive(Default)]
struct Rule {
    /// Requests with this in their first line wait.
    pattern: Option<String>,
    has_held: bool,
}

pub struct EngineGate {
    /// For `DOCKER_HOST`.
    pub address: String,
    rule: watch::Sender<Rule>,
    _listener: JoinSet<()>,
    _folder: Folder,
}

impl EngineGate {
    pub fn before(engine: &Engine) -> Self {
        let (folder, rule) = (Folder::default(), watch::Sender::default());
        let (socket, target) =
            (folder.join("engine.sock"), PathBuf::from(engine.address.trim_start_matches("unix://")));
        let (listener, shared_rule, mut tasks) = (UnixListener::bind(&socket).unwrap(), rule.clone(), JoinSet::new());
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(relay(near, target.clone(), shared_rule.clone()));
            }
        });
        Self { address: format!("unix://{}", socket.display()), rule, _listener: tasks, _folder: folder }
    }

    /// Lets go of what an earlier pattern held.
    pub fn hold(&self, pattern: &str) {
        self.rule.send_replace(Rule { pattern: Some(pattern.to_owned()), has_held: false });
    }

    pub fn open(&self) {
        self.rule.send_replace(Rule::default());
    }

    pub async fn await_held(&self) {
        until("a request to be held", async || self.rule.borrow().has_held).await;
    }
}

async fn relay(mut near: UnixStream, target: PathBuf, rule: watch::Sender<Rule>) -> std::io::Result<()> {
    let mut far = UnixStream::connect(target).await?;
    let ((mut from_near, mut to_near), (mut from_far, mut to_far)) = (near.split(), far.split());
    let outward = async {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from_near.read(&mut buffer).await? {
            let text = String::from_utf8_lossy(&buffer[..count]);
            let first_line = text.lines().next().unwrap_or_default();
            let holds = |rule: &Rule| rule.pattern.as_ref().is_some_and(|pattern| first_line.contains(pattern));
            rule.send_modify(|rule| rule.has_held |= holds(rule));
            let _ = rule.subscribe().wait_for(|rule| !holds(rule)).await;
            to_far.write_all(&buffer[..count]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = outward => ended,
        ended = tokio::io::copy(&mut from_far, &mut to_near) => ended.map(drop),
    }
}
