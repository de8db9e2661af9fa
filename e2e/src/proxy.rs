//! A TCP relay on loopback, for cutting one process off from another.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::free_port;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Line {
    Open,
    /// Connections stay up, and nothing gets through until the line opens.
    Stalled,
    /// Connections are closed, with whatever was on its way.
    Broken,
}

pub struct Proxy {
    pub port: u16,
    line: watch::Sender<Line>,
    _listener: JoinSet<()>,
}

impl Proxy {
    pub async fn to(target: u16) -> Self {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let (line, state) = watch::channel(Line::Open);
        let mut _listener = JoinSet::new();
        _listener.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(relay(near, target, state.clone()));
            }
        });
        Self { port, line, _listener }
    }

    pub fn set(&self, line: Line) {
        self.line.send_replace(line);
    }
}

async fn relay(near: TcpStream, target: u16, mut state: watch::Receiver<Line>) -> std::io::Result<()> {
    let far = TcpStream::connect(("127.0.0.1", target)).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
    let (outward, inward) = (pass(from_near, to_far, state.clone()), pass(from_far, to_near, state.clone()));
    tokio::select! {
        biased;
        _ = state.wait_for(|line| *line == Line::Broken) => Ok(()),
        ended = outward => ended,
        ended = inward => ended,
    }
}

async fn pass(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut state: watch::Receiver<Line>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = from.read(&mut buffer).await?;
        if state.wait_for(|line| *line == Line::Open).await.is_err() || count == 0 {
            return Ok(());
        }
        to.write_all(&buffer[..count]).await?;
    }
}
