//! What a service asks of a workspace beside jobs: to run a script of its own there, and what the sandbox is made from.

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt, stream};
use sha2::{Digest, Sha256};
use tokio_stream::wrappers::ReceiverStream;
use toolyard_catalog::{Code, Failure, Scope};
use toolyard_proto::v1::{CommandSpec, Hold, PipeInput, PipeRequest, PipeStarted, Provenance, Script};
use toolyard_proto::{PIPE_PIECE_BYTES, subjects};

use crate::Worker;
use crate::link::{Link, in_time};
use crate::workspace::{Setback, Workspace, not_held, read_script};

/// A reader that is there pulls far more often.
const READER_PATIENCE: Duration = Duration::from_secs(30);

/// A script is harmless to repeat, so whatever loses one is [`Code::Unavailable`].
pub async fn start(worker: Arc<Worker>, request: PipeRequest) -> Result<PipeStarted, Failure> {
    let (caller, mut script) = (request.principal.unwrap_or_default(), request.script.unwrap_or_default());
    let workspace = worker.holding(&request.hold.unwrap_or_default()).await.ok_or_else(not_held)?;
    workspace.admit(&caller, Scope::Exec)?;
    worker.check_thawed(&workspace).await?;
    worker
        .allow_script(&workspace, &CommandSpec { user: script.user.clone(), owner: caller.id, ..Default::default() })?;
    if workspace.isolation().is_none() {
        let limits = [("REPOS_ROOT", &worker.settings.repos_root), ("VENVS", &worker.settings.venvs_root)];
        let limits =
            limits.map(|(name, folder)| Some((name.to_owned(), folder.as_ref()?.to_string_lossy().into_owned())));
        script.variables.extend(limits.into_iter().flatten());
    }
    workspace.used.store(true, std::sync::atomic::Ordering::Relaxed);
    workspace.seen.changed();
    let link = link(&worker, &workspace).await?;

    let realm = subjects::realm_of(&worker.site.id);
    let rest = worker.bus.open_messages::<PipeInput>(&realm, request.input.unwrap_or_default()).map_err(|_| lost())?;
    let may_take = Duration::from_secs(script.timeout_seconds.into());
    let first = PipeInput { script: Some(Script { epoch: link.epoch, ..script }), ..PipeInput::default() };
    let input = until_broken(stream::iter([Ok(first)]).chain(rest));
    let mut client = link.client().max_decoding_message_size(PIPE_PIECE_BYTES + (16 << 10));
    let output =
        in_time(Duration::ZERO, client.pipe(input)).await.map_err(|status| refusal(&workspace, &link, &status))?;
    let offer = worker.bus.offer_messages(&realm, until_broken(output.into_inner()));
    let started = PipeStarted { output: Some(offer.reference()) };
    worker.intake.spawn(async move {
        let (_active, _link) = (workspace.activity.begin(), link);
        let _ = in_time(may_take, offer.until_closed(READER_PATIENCE).map(Ok)).await;
    });
    Ok(started)
}

pub async fn provenance(worker: Arc<Worker>, hold: Hold) -> Result<Provenance, Failure> {
    let workspace = worker.holding(&hold).await.ok_or_else(not_held)?;
    let no_sandbox = || Failure::new(Code::IsolationUnavailable, "The profile is not one of a sandbox at this site.");
    let (isolation, profile) = (workspace.isolation().ok_or_else(no_sandbox)?, &workspace.runtime()?.profile);
    workspace.check_isolation()?;
    let _link = link(&worker, &workspace).await?;
    let unavailable = |error: anyhow::Error| workspace.unavailable(&format!("{error:#}"));
    let set_up = profile.setup.as_deref().map(read_script).transpose().map_err(unavailable)?;
    Ok(Provenance {
        image: isolation.image_id(&workspace.facts).await.map_err(unavailable)?.unwrap_or_default(),
        terms: hex::encode(Sha256::digest(format!("{profile:?} {set_up:?}"))),
    })
}

/// Of a stream that has carried nothing yet.
pub fn refusal(workspace: &Workspace, link: &Link, status: &tonic::Status) -> Failure {
    match workspace.setback(link, status) {
        Setback::Failed(failure) if !failure.is(Code::OutcomeUnknown) => failure,
        _ => lost(),
    }
}

pub fn lost() -> Failure {
    Failure::new(Code::Unavailable, "The runner was lost.")
}

/// If this executor stops meanwhile, the next one goes on waiting.
pub async fn link(worker: &Worker, workspace: &Workspace) -> Result<Arc<Link>, Failure> {
    let _active = workspace.activity.begin();
    worker.intake.stopping().run_until_cancelled(workspace.link()).await.ok_or_else(not_held)?
}

/// Both directions mark their last piece, so whoever reads knows a stream that stops early.
pub fn until_broken<T: Send + 'static, E>(
    pieces: impl Stream<Item = Result<T, E>> + Send + 'static,
) -> ReceiverStream<T> {
    let (sender, receiver) = tokio::sync::mpsc::channel(1);
    let pieces = pieces.scan((), |(), piece| std::future::ready(piece.ok()));
    tokio::spawn(async move {
        let mut pieces = std::pin::pin!(pieces);
        while let Some(piece) = tokio::select! { piece = pieces.next() => piece, () = sender.closed() => None } {
            let _ = sender.send(piece).await;
        }
    });
    ReceiverStream::new(receiver)
}
