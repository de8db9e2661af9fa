//! The one way out of a sandbox. The runner only carries bytes; the executor is the proxy and decides.

use std::io;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::net::TcpStream;
use tokio_util::io::{ReaderStream, StreamReader};
use tonic::{Status, Streaming};
use toolyard_proto::v1::TunnelPiece;

const PIECE_BYTES: usize = 32 << 10;

/// Each direction ends by itself, as in TCP.
pub fn carry(
    connection: TcpStream,
    inbound: Streaming<TunnelPiece>,
) -> BoxStream<'static, Result<TunnelPiece, Status>> {
    let _ = connection.set_nodelay(true);
    let (from_program, mut to_program) = connection.into_split();
    let mut inbound = StreamReader::new(inbound.map_ok(|piece| piece.data).map_err(io::Error::other));
    tokio::spawn(async move { tokio::io::copy_buf(&mut inbound, &mut to_program).await });
    let outbound = ReaderStream::with_capacity(from_program, PIECE_BYTES);
    outbound.map_ok(|data| TunnelPiece { epoch: 0, data }).map_err(Status::from).boxed()
}
