//! Snapshots, restores, forks and moves. Each is a job that any replica takes, and begins again after a crash.

mod chunks;
mod contents;
mod run;
mod shelf;

use std::sync::Arc;

use tokio::sync::Semaphore;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::orchestration::Worker;
use toolyard_proto::v1::TransferReport;

pub use self::shelf::Shelf;
use crate::Service;

pub const KIND: &str = "snapshot";
/// For each replica.
const AT_ONCE: usize = 3;

pub async fn start(service: &Arc<Service>) -> anyhow::Result<()> {
    let (bus, tasks, heartbeat) = (service.bus.clone(), service.tasks.clone(), service.settings.heartbeat);
    let (worker, service) =
        (Worker { bus, tasks, kind: KIND, room: Arc::new(Semaphore::new(AT_ONCE)), heartbeat }, service.clone());
    worker.start(move |held| Box::pin(run::run(service.clone(), held))).await
}

pub async fn tidy(service: &Service) -> sqlx::Result<()> {
    service.store.sweep_snapshots(service.settings.snapshot_retention).await?;
    let Some(shelf) = &service.shelf else { return Ok(()) };
    for (owner, pack) in service.store.litter().await? {
        if shelf.delete(owner, pack).await.is_err() {
            break;
        }
        service.store.forget_litter(pack).await?;
    }
    Ok(())
}

pub fn shelf_of(service: &Service) -> Result<&Shelf, Failure> {
    let message = "This server keeps no snapshots until its operator sets TOOLYARD_SNAPSHOT_STORE. fork needs none.";
    service.shelf.as_ref().ok_or_else(|| Failure::new(Code::SnapshotStore, message))
}

pub fn no_such_snapshot() -> Failure {
    Failure::new(
        Code::SnapshotNotFound,
        "You have no such snapshot; old ones are deleted. devbox_workspace_list shows yours.",
    )
}

/// A sentence on what was not copied as it is.
fn flaws(report: &TransferReport) -> Option<String> {
    let named: Vec<_> = report.flaws.iter().take(20).map(|flaw| excerpt(flaw, 300)).collect();
    (report.flaw_count > 0).then(|| format!("Not copied as they are: {}, such as {named:?}.", report.flaw_count))
}
