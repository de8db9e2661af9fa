//! The `Guest` service.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status, Streaming};
use toolyard_proto::unix_ms;
use toolyard_proto::v1::guest_server::Guest;
use toolyard_proto::v1::{BerthSpec, Clock, Empty, GuestPiece, Layer, RepairReport, StopBerth, Stored};

use super::berths::Berths;
use super::{disk, errand};
use crate::sys;

type Answer<T> = Result<Response<T>, Status>;
type Pieces = BoxStream<'static, Result<GuestPiece, Status>>;

const PIECE_BYTES: usize = 32 << 10;

/// A message takes its time to arrive, so a smaller difference is none.
const CLOCK_SLACK_MS: u64 = 250;

/// With no berth at this many looks in a row, the VM shuts down by itself.
const IDLE_LOOKS: u32 = 6;
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// A runner gives what is left two seconds to stop.
const EXIT_WITHIN: Duration = Duration::from_secs(3);

pub struct Service {
    has_disk: bool,
    /// Not at boot, so that a damaged disk can be repaired.
    mounted: OnceCell<()>,
    /// It stays so until the VM has shut down.
    is_under_repair: AtomicBool,
    berths: Arc<Berths>,
    errands: TaskTracker,
    leaving: CancellationToken,
}

impl Service {
    pub fn new(has_disk: bool) -> Self {
        let (errands, leaving) = (TaskTracker::new(), CancellationToken::new());
        Self {
            has_disk,
            mounted: OnceCell::new(),
            is_under_repair: AtomicBool::new(false),
            berths: Arc::default(),
            errands,
            leaving,
        }
    }

    pub async fn until_shut_down(&self) {
        let idle = async {
            let mut looks = 0;
            while looks < IDLE_LOOKS {
                tokio::time::sleep(LOOK_EVERY).await;
                looks = if self.berths.any_is_running().await || !self.errands.is_empty() { 0 } else { looks + 1 };
            }
        };
        self.leaving.run_until_cancelled(idle).await;
        self.leaving.cancel();
        self.berths.stop(|_| true, true, EXIT_WITHIN).await;
        disk::unmount();
    }

    /// It blocks, but nothing else can be done before it.
    async fn mount(&self) -> Result<(), Status> {
        if self.leaving.is_cancelled() {
            return Err(Status::unavailable("the VM is shutting down"));
        }
        if self.is_under_repair.load(Ordering::Relaxed) {
            return Err(Status::aborted(
                "its disk is being repaired; if that was interrupted, run `toolyard vm repair` again",
            ));
        }
        let mounted = self.mounted.get_or_try_init(async || disk::mount(self.has_disk)).await;
        mounted.copied().map_err(|error| Status::aborted(format!("{error:#}")))
    }
}

fn done() -> Answer<Empty> {
    Ok(Response::new(Empty {}))
}

async fn on_disk(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> Answer<Empty> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(io::Error::other)?
        .map_err(|error| Status::aborted(error.to_string()))?;
    done()
}

#[tonic::async_trait]
impl Guest for Service {
    async fn set_clock(&self, request: Request<Clock>) -> Answer<Empty> {
        let right = request.get_ref().unix_ms;
        if right.abs_diff(unix_ms()) > CLOCK_SLACK_MS {
            sys::set_clock(Duration::from_millis(right))?;
        }
        done()
    }

    async fn start(&self, request: Request<BerthSpec>) -> Answer<Empty> {
        self.mount().await?;
        let (spec, berths) = (request.into_inner(), self.berths.clone());
        if spec.is_only_layer {
            disk::keep_only_layer(&spec.workspace, &spec.layer)?;
        }
        // A task of its own, since the executor may stop waiting at any step.
        self.errands.spawn(async move { berths.start(spec).await }).await.map_err(io::Error::other)??;
        done()
    }

    async fn stop(&self, request: Request<StopBerth>) -> Answer<Empty> {
        let StopBerth { name, grace_ms } = request.into_inner();
        self.berths.stop(|berth| berth == name, false, Duration::from_millis(grace_ms)).await;
        done()
    }

    type DialStream = Pieces;

    async fn dial(&self, request: Request<Streaming<GuestPiece>>) -> Answer<Pieces> {
        let mut pieces = request.into_inner();
        let name = pieces.message().await?.unwrap_or_default().name;
        let (from_runner, mut to_runner) = self.berths.dial(&name).await?.into_split();
        let mut inbound = StreamReader::new(pieces.map_ok(|piece| piece.data).map_err(io::Error::other));
        tokio::spawn(async move { tokio::io::copy_buf(&mut inbound, &mut to_runner).await });
        let outbound = ReaderStream::with_capacity(from_runner, PIECE_BYTES).map_err(Status::from);
        Ok(Response::new(outbound.map_ok(|data| GuestPiece { data, ..GuestPiece::default() }).boxed()))
    }

    async fn keep_layer(&self, request: Request<Layer>) -> Answer<Empty> {
        self.mount().await?;
        let Layer { workspace, name } = request.into_inner();
        on_disk(move || disk::keep_only_layer(&workspace, &name)).await
    }

    async fn remove(&self, request: Request<Stored>) -> Answer<Empty> {
        let Stored { workspace } = request.into_inner();
        self.mount().await?;
        self.berths.stop(|berth| berth.starts_with(&workspace), false, Duration::ZERO).await;
        on_disk(move || disk::delete(&disk::workspace(&workspace))).await
    }

    type ExportStream = Pieces;

    async fn export(&self, request: Request<Stored>) -> Answer<Pieces> {
        let (workspace, busy) = (&request.get_ref().workspace, self.errands.token());
        self.mount().await?;
        self.berths.stop(|berth| berth.starts_with(workspace), true, EXIT_WITHIN).await;
        Ok(Response::new(errand::export(workspace).await?.inspect(move |_| _ = &busy).boxed()))
    }

    async fn import(&self, request: Request<Streaming<GuestPiece>>) -> Answer<Empty> {
        self.mount().await?;
        self.errands.track_future(errand::import(request.into_inner())).await?;
        done()
    }

    async fn repair(&self, _: Request<Empty>) -> Answer<RepairReport> {
        if self.mounted.initialized() {
            return Err(Status::aborted("the disk is in use"));
        }
        self.is_under_repair.store(true, Ordering::Relaxed);
        Ok(Response::new(self.errands.track_future(errand::repair()).await?))
    }

    async fn power_off(&self, _: Request<Empty>) -> Answer<Empty> {
        self.leaving.cancel();
        done()
    }
}
