//! A connection to a VM's first process, over a serial port. What comes over it is untrusted.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::transport::Channel;
use tonic::{Response, Status};
use toolyard_catalog::excerpt;
use toolyard_proto::serial::{self, PORTS};
use toolyard_proto::unix_ms;
use toolyard_proto::v1::guest_client::GuestClient;
use toolyard_proto::v1::{Clock, GuestPiece};

use super::qemu::port_name;
use crate::backend::ByteStream;
use crate::{link, sys};

const PIECE_BYTES: usize = 32 << 10;
const MAX_REPLY_BYTES: usize = 128 << 10;

/// Far more than an earlier session can have left on its way.
const MAX_SKIPPED_BYTES: usize = 32 << 20;

/// A guest's clock stops while its machine is suspended, and its runners refuse calls that seem expired.
const SET_CLOCK_EVERY: Duration = Duration::from_secs(10);

pub struct Guest {
    client: GuestClient<Channel>,
    /// Cancelled when the connection ends, and when this is dropped.
    pub closed: CancellationToken,
    _closer: DropGuard,
}

/// A port, which is this process's for as long as the lock is held.
pub struct Claim {
    number: usize,
    _lock: File,
}

impl Claim {
    pub fn take(folder: &Path) -> Result<Self> {
        for number in 1..=PORTS {
            let lock = File::options().create(true).append(true).open(folder.join(format!("port-{number}.lock")))?;
            if lock.try_lock().is_ok() {
                return Ok(Self { number, _lock: lock });
            }
        }
        bail!("its VM has {PORTS} links already; a VM site can have three executors, and `toolyard vm` needs the last")
    }
}

/// Why a guest did not do as it was asked.
#[derive(Debug)]
pub enum Fault {
    Silent,
    /// The connection ended, or the VM is shutting down.
    Gone,
    NoFiles,
    Said(String),
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Silent => f.write_str("its VM did not answer"),
            Self::Gone => f.write_str("its VM stopped, or answered with nonsense"),
            Self::NoFiles => f.write_str("its files are gone from its VM; devbox_recreate with force begins empty"),
            Self::Said(words) => write!(f, "its VM says {words:?}"),
        }
    }
}

impl std::error::Error for Fault {}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        match status.code() {
            tonic::Code::DataLoss => Self::NoFiles,
            tonic::Code::Unavailable | tonic::Code::Cancelled | tonic::Code::Internal => Self::Gone,
            // Only a failure on this side has a source.
            _ if std::error::Error::source(&status).is_some() => Self::Gone,
            _ => Self::Said(excerpt(status.message(), 600)),
        }
    }
}

/// The answer to a request, which every caller gives a limit.
pub async fn within<T>(
    limit: Duration,
    request: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Fault> {
    Ok(tokio::time::timeout(limit, request).await.map_err(|_| Fault::Silent)??.into_inner())
}

impl Guest {
    /// Waits for as long as the guest takes to boot.
    pub async fn connect(folder: &Path, claim: Claim) -> Result<Self> {
        let mut socket = sys::connect(folder, &port_name(claim.number)).await?;
        let early = begin_session(&mut socket).await?;
        let (closed, (near, far)) = (CancellationToken::new(), tokio::io::duplex(PIECE_BYTES * 4));
        let (_closer, ends) = (closed.clone().drop_guard(), closed.clone().drop_guard());
        tokio::spawn(closed.clone().run_until_cancelled_owned(async move {
            let _held = (claim, ends);
            carry(socket, far, &early).await
        }));
        let client = GuestClient::new(link::channel(near).await?).max_decoding_message_size(MAX_REPLY_BYTES);
        let mut clock = client.clone();
        clock.set_clock(Clock { unix_ms: unix_ms() }).await.map_err(Fault::from)?;
        tokio::spawn(closed.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(SET_CLOCK_EVERY).await;
                let _ = within(SET_CLOCK_EVERY, clock.set_clock(Clock { unix_ms: unix_ms() })).await;
            }
        }));
        Ok(Self { client, closed, _closer })
    }

    pub fn client(&self) -> GuestClient<Channel> {
        self.client.clone()
    }

    /// The caller sets the limit.
    pub async fn dial(&self, name: String) -> Result<Box<dyn ByteStream>, Fault> {
        let (near, far) = tokio::io::duplex(PIECE_BYTES * 2);
        let pieces = ReaderStream::with_capacity(far, PIECE_BYTES);
        let pieces = pieces.map(|data| GuestPiece { data: data.unwrap_or_default(), ..GuestPiece::default() });
        let first = futures::stream::iter([GuestPiece { name, ..GuestPiece::default() }]);
        let arriving = self.client().dial(first.chain(pieces)).await?.into_inner();
        let arriving = StreamReader::new(arriving.map_ok(|piece| piece.data).map_err(io::Error::other));
        Ok(Box::new(tokio::io::join(arriving, near)))
    }
}

/// Returns what came after the guest's answer.
async fn begin_session(socket: &mut UnixStream) -> Result<Vec<u8>> {
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    socket.write_all(&[&[serial::BEGIN], nonce.as_bytes()].concat()).await?;
    let (mut seen, mut skipped) = (Vec::with_capacity(PIECE_BYTES), 0);
    loop {
        if let Some(start) = memchr::memmem::find(&seen, nonce.as_bytes()) {
            return Ok(seen.split_off(start + serial::NONCE_BYTES));
        }
        skipped += seen.drain(..seen.len().saturating_sub(serial::NONCE_BYTES)).len();
        ensure!(skipped < MAX_SKIPPED_BYTES, "it sends nonsense");
        socket.read_buf(&mut seen).await.ok().filter(|count| *count > 0).context("it hung up")?;
    }
}

async fn carry(mut socket: UnixStream, connection: DuplexStream, early: &[u8]) -> io::Result<()> {
    let ((from_guest, mut to_guest), (mut requests, mut answers)) = (socket.split(), tokio::io::split(connection));
    let mut from_guest = tokio::io::BufReader::with_capacity(PIECE_BYTES, early.chain(from_guest));
    let send = async {
        let (mut buffer, mut escaped) = (vec![0; PIECE_BYTES], Vec::new());
        while let count @ 1.. = requests.read(&mut buffer).await? {
            escaped.clear();
            serial::escape(&buffer[..count], &mut escaped);
            to_guest.write_all(&escaped).await?;
        }
        Ok(())
    };
    tokio::select! {
        sent = send => sent,
        received = tokio::io::copy_buf(&mut from_guest, &mut answers) => received.map(drop),
    }
}
