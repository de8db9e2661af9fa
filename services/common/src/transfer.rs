//! A service's end of a transfer: a file, a connection or a whole tree, on its way into or out of a workspace.

use bytes::Bytes;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tokio::sync::mpsc;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::PIPE_PIECE_BYTES;
use toolyard_proto::subjects::{self, Executor};
use toolyard_proto::v1::{TransferPiece, TransferReport, TransferRequest};

use crate::bus::{Bus, BusError, Offer};
use crate::calls::bus_failure;

/// Dropping it before [`Input::finish`] tells the runner that the input was cut short.
pub struct Input(mpsc::Sender<TransferPiece>);

/// Dropping it ends the transfer.
pub struct Output {
    /// The runner's first report, and once there is no more data, its last.
    pub report: TransferReport,
    pieces: BoxStream<'static, Result<TransferPiece, BusError>>,
    _input: Offer,
}

impl Bus {
    /// Returns once the runner has agreed. Until input is sent, a failure has changed no file.
    pub async fn transfer(&self, executor: Executor<'_>, request: TransferRequest) -> Result<(Input, Output), Failure> {
        let (realm, (sender, mut receiver)) = (subjects::realm_of(executor.0), mpsc::channel(2));
        let input = self.offer_messages(&realm, futures::stream::poll_fn(move |context| receiver.poll_recv(context)));
        let output =
            self.ask(executor.transfer(), &TransferRequest { input: Some(input.reference()), ..request }).await?;
        let pieces = self.open_messages(&realm, output).map_err(bus_failure)?;
        let mut output = Output { report: TransferReport::default(), pieces, _input: input };
        output.report = output.piece().await?.opened.ok_or_else(broken)?;
        Ok((Input(sender), output))
    }
}

impl Input {
    /// Waits while the runner is behind. Only the [`Output`] tells whether it is still there.
    pub async fn send(&self, mut bytes: Bytes) {
        while !bytes.is_empty() {
            let data = bytes.split_to(bytes.len().min(PIPE_PIECE_BYTES));
            let _ = self.0.send(TransferPiece { data, ..TransferPiece::default() }).await;
        }
    }

    pub async fn finish(self) {
        let _ = self.0.send(TransferPiece { end: Some(TransferReport::default()), ..TransferPiece::default() }).await;
    }
}

impl Output {
    /// `None` at the end of a transfer that succeeded.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let piece = self.piece().await?;
        let Some(report) = piece.end else { return Ok(Some(piece.data)) };
        self.report = report;
        Ok(None)
    }

    /// For a transfer that only takes input, which `feed` gives it.
    pub async fn result_of(
        mut self,
        feed: impl Future<Output = Result<(), Failure>>,
    ) -> Result<TransferReport, Failure> {
        let ended = async { self.next().await?.map_or(Ok(()), |_| Err(broken())) };
        tokio::select! {
            biased;
            Err(failure) = feed => return Err(failure),
            ended = ended => ended?,
        }
        Ok(self.report)
    }

    async fn piece(&mut self) -> Result<TransferPiece, Failure> {
        let mut piece = self.pieces.try_next().await.ok().flatten().ok_or_else(broken)?;
        let Some(fault) = piece.end.as_mut().and_then(|end| end.fault.take()) else { return Ok(piece) };
        Err(Failure::new(Code::named(&fault.code).unwrap_or(Code::Io), excerpt(&fault.message, 2000)))
    }
}

fn broken() -> Failure {
    Failure::new(Code::Unavailable, "The connection to the workspace was lost on the way. Try again.")
}
