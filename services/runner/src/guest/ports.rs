//! Serves each session on each serial port as one connection.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use toolyard_proto::serial::{Decoder, PORTS};
use toolyard_proto::v1::guest_server::GuestServer;
use toolyard_proto::{CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES};

use super::service::Service;
use crate::sys::Port;

/// The most that the kernel takes in one write.
const PIECE_BYTES: usize = 32 << 10;

/// The kernel hears that a host came or went apart from its bytes, so a new session can seem hung up at first.
const HANG_UP_IS_DOUBTED_FOR: Duration = Duration::from_secs(5);

/// Ends only on a failure.
pub async fn serve(service: Arc<Service>) -> Result<()> {
    let (arrivals, connections) = mpsc::unbounded_channel();
    let server = tonic::transport::Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(None);
    let connections = UnboundedReceiverStream::new(connections).map(Ok::<_, std::io::Error>);
    tokio::spawn(server.serve_with_incoming(GuestServer::from_arc(service), connections));
    let ports = (1..=PORTS).map(async |number| sessions(open(number).await, &arrivals).await);
    try_join_all(ports).await.map(drop).context("a serial port has failed")
}

/// The kernel learns of a port a moment after it has loaded the driver.
async fn open(number: usize) -> Arc<Port> {
    let suffix = format!("p{number}");
    let is_it =
        |path: &PathBuf| path.to_str().is_some_and(|path| path.starts_with("/dev/vport") && path.ends_with(&suffix));
    loop {
        let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
        if let Some(Ok(port)) = devices.map(|entry| entry.path()).find(is_it).map(|path| Port::open(&path)) {
            return Arc::new(port);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn sessions(port: Arc<Port>, arrivals: &mpsc::UnboundedSender<DuplexStream>) -> std::io::Result<()> {
    let (mut buffer, mut decoder, mut session) = (vec![0; PIECE_BYTES], Decoder::default(), None);
    let mut believed_from = Instant::now();
    loop {
        let count = port.read(&mut buffer).await?;
        if count == 0 {
            if Instant::now() < believed_from {
                timeout_at(believed_from, port.changed()).await.unwrap_or(Ok(()))?;
            } else {
                session = None;
                port.changed().await?;
            }
            continue;
        }
        let decoded = decoder.decode(&buffer[..count]);
        if let Some(nonce) = decoded.nonce {
            believed_from = Instant::now() + HANG_UP_IS_DOUBTED_FOR;
            let (near, far) = tokio::io::duplex(PIECE_BYTES * 4);
            let (answers, requests) = tokio::io::split(near);
            session = Some((requests, AbortOnDropHandle::new(tokio::spawn(answer(port.clone(), nonce, answers)))));
            let _ = arrivals.send(far);
        }
        if let Some((requests, _)) = &mut session {
            let _ = requests.write_all(&decoded.data).await;
        }
    }
}

async fn answer(port: Arc<Port>, nonce: Vec<u8>, mut answers: ReadHalf<DuplexStream>) -> std::io::Result<()> {
    port.write_all(&nonce).await?;
    let mut buffer = vec![0; PIECE_BYTES];
    while let count @ 1.. = answers.read(&mut buffer).await? {
        port.write_all(&buffer[..count]).await?;
    }
    Ok(())
}
