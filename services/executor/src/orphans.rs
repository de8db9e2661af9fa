//! Removes the sandboxes that nothing will use again. Only what the job service or the bus says for certain counts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use toolyard_common::bus::BusError;
use toolyard_proto::ExecutorId;
use toolyard_proto::subjects::Executor;
use toolyard_proto::v1::{Empty, WorkspaceIds};

use crate::Worker;
use crate::backend::{Isolation, Orphans};

/// A living executor is off the bus too for a moment, as it starts and when NATS does.
const LOST_AFTER: Duration = Duration::from_secs(10);

/// The executors that are not on the bus, each with the time since when no look has found it.
#[derive(Default)]
struct Missing {
    last_look: BTreeMap<ExecutorId, Instant>,
    this_look: BTreeMap<ExecutorId, Instant>,
}

impl Missing {
    async fn is_lost(&mut self, worker: &Worker, executor: ExecutorId) -> bool {
        let presence = Executor(&worker.site.id, executor).presence();
        let answer = worker.bus.request_within(Duration::from_secs(1), presence, &Empty {}).await;
        if !matches!(answer, Err(BusError::NoResponders)) {
            return false;
        }
        let since = self.last_look.get(&executor).copied().unwrap_or_else(|| {
            tracing::info!(%executor, "an executor is missing; its code sandboxes are removed unless it returns");
            Instant::now()
        });
        self.this_look.insert(executor, since);
        since.elapsed() >= LOST_AFTER
    }

    /// Returns the longest that the next look should wait.
    fn end_look(&mut self) -> Duration {
        let is_in_doubt = self.this_look.keys().any(|executor| !self.last_look.contains_key(executor));
        self.last_look = std::mem::take(&mut self.this_look);
        if is_in_doubt { LOST_AFTER } else { Duration::MAX }
    }
}

pub async fn keep_removing(worker: Arc<Worker>) {
    let (mut reported, mut missing) = (BTreeSet::new(), Missing::default());
    loop {
        for isolation in worker.backends.isolations() {
            match remove(&worker, isolation, &mut missing).await {
                Ok(orphans) => {
                    for workspace in orphans.unknown.into_iter().filter(|id| reported.insert(*id)) {
                        tracing::warn!(%workspace, "the database does not know this workspace; its volumes are kept");
                    }
                }
                Err(error) => tracing::debug!("orphans stay for now: {error:#}"),
            }
        }
        tokio::time::sleep(worker.settings.maintenance.min(missing.end_look())).await;
    }
}

async fn remove(worker: &Worker, isolation: &dyn Isolation, missing: &mut Missing) -> Result<Orphans> {
    // Before the question, so that a workspace made meanwhile is not among them.
    let inventory = isolation.inventory().await?;
    let found = BTreeSet::from_iter(inventory.workspaces);
    let question = WorkspaceIds { ids: found.iter().map(ToString::to_string).collect() };
    let census = worker.bus.request(worker.jobs().census(), &question).await?;
    let not_living = found.into_iter().filter(|id| !census.living.contains(&id.to_string()));
    let (deleted, unknown) = not_living.partition(|id| census.deleted.contains(&id.to_string()));
    let mut orphans = Orphans { deleted, unknown, lost_executors: Vec::new() };
    for executor in BTreeSet::from_iter(inventory.executors).into_iter().filter(|id| *id != worker.id) {
        if missing.is_lost(worker, executor).await {
            orphans.lost_executors.push(executor);
        }
    }
    isolation.remove_orphans(&orphans).await?;
    Ok(orphans)
}
