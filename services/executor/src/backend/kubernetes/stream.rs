//! The byte stream to a runner: the pipes of a relay in its pod, carried by the API server and the kubelet.

use std::pin::Pin;
use std::task::{Context, Poll};

use anyhow::{Context as _, Result};
use kube::api::AttachedProcess;
use tokio::io::{AsyncRead, ReadBuf};

use super::cluster::Cluster;
use crate::backend::ByteStream;

pub async fn open(cluster: &Cluster, pod: &str) -> Result<Box<dyn ByteStream>> {
    let mut relay = cluster.errand(pod, "relay").await?;
    let (stdout, stdin) = relay.stdout().zip(relay.stdin()).context("the relay has no pipes")?;
    Ok(Box::new(tokio::io::join(Output { stdout, _relay: relay }, stdin)))
}

struct Output<R> {
    stdout: R,
    /// Dropping it closes the connection, at which the relay exits.
    _relay: AttachedProcess,
}

impl<R: AsyncRead + Unpin> AsyncRead for Output<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        Pin::new(&mut self.stdout).poll_read(cx, buffer)
    }
}
