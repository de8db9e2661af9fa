//! A tree's way from a runner into the store, and back.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use toolyard_catalog::{Code, Failure};
use toolyard_common::transfer::{Input, Output};
use toolyard_proto::OwnerId;
use toolyard_proto::v1::{SnapshotRecipe, TransferReport};
use uuid::Uuid;

use super::chunks::{Pack, Packer, unpack_one};
use super::shelf_of;
use crate::Service;
use crate::error::Result;

/// Of a tree before compression. It bounds a runner that never stops, and the size of a recipe.
pub const MAX_TREE_BYTES: u64 = 200 << 30;

pub struct Stored {
    pub recipe: SnapshotRecipe,
    pub report: TransferReport,
    pub added_bytes: u64,
}

/// Reading, packing and storing go on side by side. `usable` are the packs that the snapshot may refer to.
pub async fn store(
    service: &Arc<Service>,
    owner: OwnerId,
    snapshot: &str,
    usable: Vec<Uuid>,
    mut tree: Output,
) -> Result<Stored> {
    let (shelf, mut packer) = (shelf_of(service)?, Packer::new().map_err(internal)?);
    let sizes = shelf.packs_of(owner).await?;
    for some in usable.chunks(200) {
        for (pack, index) in service.store.pack_indexes(some).await? {
            // One whose write was cut off has a row and no object.
            if sizes.get(&pack) == Some(&index.chunks.iter().map(|chunk| u64::from(chunk.length)).sum()) {
                packer.learn(pack, &index);
            }
        }
    }
    let ((to_packer, mut pieces), (to_shelf, mut packs)) =
        (mpsc::channel::<bytes::Bytes>(16), mpsc::channel::<Pack>(1));
    let packing = tokio::task::spawn_blocking(move || {
        while let Some(piece) = pieces.blocking_recv() {
            packer.add(&piece)?.map(|pack| to_shelf.blocking_send(pack));
        }
        let (last, recipe) = packer.finish()?;
        last.map(|pack| to_shelf.blocking_send(pack));
        std::io::Result::Ok(recipe)
    });
    let read = async move {
        let mut total = 0;
        while let Some(piece) = next_within_limit(&mut tree, &mut total).await? {
            let _ = to_packer.send(piece).await;
        }
        Result::Ok(tree.report)
    };
    let write = async {
        let (mut added, quota) = (0, service.settings.snapshot_quota);
        while let Some(Pack { id, index, bytes }) = packs.recv().await {
            if !service.store.add_pack(owner, snapshot, id, &index, quota).await? {
                let advice = "Delete some with delete_snapshot, or clean the workspace up first.";
                let message =
                    format!("Your snapshots would take more than {quota} bytes (TOOLYARD_SNAPSHOT_QUOTA). {advice}");
                return Err(Failure::new(Code::SnapshotCapacity, message).into());
            }
            added += bytes.len() as u64;
            shelf.put(owner, id, bytes.into()).await?;
        }
        Result::Ok(added)
    };
    let (report, added_bytes) = tokio::try_join!(read, write)?;
    Ok(Stored { recipe: packing.await.map_err(internal)?.map_err(internal)?, report, added_bytes })
}

/// Hands the input back only if all was as it had been stored.
pub async fn send_stored(
    service: &Service,
    owner: OwnerId,
    recipe: SnapshotRecipe,
    input: Input,
) -> std::result::Result<Input, Failure> {
    let (shelf, mut digest) = (shelf_of(service)?, blake3::Hasher::new());
    let damaged = async || {
        // Which of its packs is at fault is not known.
        let _ = service.store.stop_reusing(&recipe).await;
        Failure::new(Code::SnapshotStore, "The snapshot is damaged in the store, so nothing was changed.")
    };
    let spans = futures::stream::iter(recipe.spans.clone()).map(|span| async move {
        let (pack, start) = (Uuid::from_slice(&span.pack).unwrap_or_default(), u64::from(span.offset));
        Ok::<_, Failure>((shelf.get(owner, pack, start..start + u64::from(span.length)).await?, span.times))
    });
    let mut spans = spans.buffered(4);
    while let Some((frames, times)) = spans.try_next().await? {
        for _ in 0..times {
            let mut frames = frames.clone();
            while !frames.is_empty() {
                let Some((chunk, hash)) = unpack_one(&mut frames) else { return Err(damaged().await) };
                digest.update(hash.as_bytes());
                input.send(chunk).await;
            }
        }
    }
    if digest.finalize() != recipe.digest[..] {
        return Err(damaged().await);
    }
    Ok(input)
}

/// From one runner to another, past the store. With `must_be_exact`, a tree that has flaws is not completed.
pub async fn send_live(tree: &mut Output, input: Input, must_be_exact: bool) -> std::result::Result<Input, Failure> {
    let mut total = 0;
    while let Some(piece) = next_within_limit(tree, &mut total).await? {
        input.send(piece).await;
    }
    if let Some(flaws) = super::flaws(&tree.report).filter(|_| must_be_exact) {
        return Err(Failure::new(
            Code::Incomplete,
            format!("It stays where it is, since a move would lose files. {flaws}"),
        ));
    }
    Ok(input)
}

async fn next_within_limit(tree: &mut Output, total: &mut u64) -> std::result::Result<Option<bytes::Bytes>, Failure> {
    let piece = tree.next().await?;
    *total += piece.as_ref().map_or(0, |piece| piece.len() as u64);
    if *total > MAX_TREE_BYTES {
        return Err(Failure::new(
            Code::LimitExceeded,
            format!("The workspace's files are over the limit of {MAX_TREE_BYTES} bytes."),
        ));
    }
    Ok(piece)
}

fn internal(error: impl std::fmt::Display) -> Failure {
    Failure::new(Code::Internal, format!("Packing the snapshot failed: {error}."))
}
