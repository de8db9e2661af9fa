//! Carries a transfer between a service and a runner, without looking into it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;
use toolyard_catalog::{Code, Failure, Scope};
use toolyard_common::settings::{Settings, SnapshotStore};
use toolyard_proto::v1::transfer::Kind;
use toolyard_proto::v1::{StreamRef, Transfer, TransferPiece, TransferRequest};
use toolyard_proto::{PIPE_PIECE_BYTES, subjects};

use crate::link::in_time;
use crate::pipe::{link, lost, refusal, until_broken};
use crate::workspace::{Workspace, not_held};
use crate::{Worker, lifecycle};

/// A browser or a store can stall for long. A service that has gone is noticed sooner, by its input.
const READER_PATIENCE: Duration = Duration::from_mins(5);

pub async fn start(worker: Arc<Worker>, request: TransferRequest) -> Result<StreamRef, Failure> {
    let workspace = worker.holding(&request.hold.unwrap_or_default()).await.ok_or_else(not_held)?;
    let kind = request.transfer.and_then(|transfer| transfer.kind).ok_or_else(|| Failure::unsupported_tool("this"))?;
    workspace.check_isolation()?;
    if let Kind::Pack(_) | Kind::Unpack(_) = kind {
        check_holds_nothing_of_ours(&worker.settings, &workspace)?;
    } else {
        workspace.admit(&request.principal.unwrap_or_default(), Scope::Exec)?;
        worker.check_thawed(&workspace).await?;
    }
    if !matches!(kind, Kind::Pack(_) | Kind::Download(_)) {
        worker.policy.allow_change(&workspace)?;
    }
    if let Kind::Upload(upload) = &kind {
        worker.allow_growth(&workspace, upload.expected_bytes).await?;
    }
    if request.halt {
        lifecycle::halt(&workspace, request.force).await?;
    }
    workspace.used.store(true, Ordering::Relaxed);
    let (link, realm) = (link(&worker, &workspace).await?, subjects::realm_of(&worker.site.id));
    let rest = worker.bus.open_messages(&realm, request.input.unwrap_or_default()).map_err(|_| lost())?;
    // A connection can stay open for days, so a stop does not wait for it.
    let over = if let Kind::Port(_) = kind { worker.intake.stopping().child_token() } else { CancellationToken::new() };
    let (on_break, changes_files) = (over.clone(), matches!(kind, Kind::Upload(_) | Kind::Unpack(_)));
    let first =
        TransferPiece { transfer: Some(Transfer { epoch: link.epoch, kind: Some(kind) }), ..TransferPiece::default() };
    let input = until_broken(stream::iter([Ok(first)]).chain(rest.inspect_err(move |_| on_break.cancel())));
    let mut client = link.client().max_decoding_message_size(PIPE_PIECE_BYTES + (16 << 10));
    let output =
        in_time(Duration::ZERO, client.transfer(input)).await.map_err(|status| refusal(&workspace, &link, &status))?;
    let offer = worker.bus.offer_messages(&realm, until_broken(output.into_inner()));
    let reference = offer.reference();
    worker.intake.spawn(async move {
        let (_active, _link) = (workspace.activity.begin(), link);
        over.run_until_cancelled(offer.until_closed(READER_PATIENCE)).await;
        if changes_files {
            workspace.seen.changed();
        }
    });
    Ok(reference)
}

/// The operator's default workspace can be any folder of the host, such as their home.
fn check_holds_nothing_of_ours(settings: &Settings, workspace: &Workspace) -> Result<(), Failure> {
    let real = |path: &Path| std::fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let Some(folder) = settings.host_workspace_path.as_deref().filter(|_| workspace.facts.is_operators_default())
    else {
        return Ok(());
    };
    let setting = match &settings.snapshot_store {
        _ if real(&settings.data_dir).starts_with(real(folder)) => "TOOLYARD_DATA_DIR",
        Some(SnapshotStore::Folder(store)) if real(store).starts_with(real(folder)) => "TOOLYARD_SNAPSHOT_STORE",
        _ => return Ok(()),
    };
    let message =
        format!("{} is not copied or replaced while {setting} is inside it. Use another workspace.", folder.display());
    Err(Failure::new(Code::NotPermitted, message))
}
