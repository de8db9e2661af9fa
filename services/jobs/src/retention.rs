//! Applies the retention settings, in steps small enough that no call waits for one.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::Service;

const BETWEEN_STEPS: Duration = Duration::from_millis(20);

pub async fn run(service: Arc<Service>) {
    let period = service.settings.maintenance;
    loop {
        sleep((period / 4).min(Duration::from_secs(10))).await;
        // An outage is the sweep's to report.
        if service.store.begin_maintenance(period).await.unwrap_or(false)
            && let Err(error) = pass(&service).await
        {
            tracing::warn!(%error, "retention did not finish, and will be tried again");
        }
    }
}

async fn pass(service: &Service) -> sqlx::Result<()> {
    let (store, mut deleted) = (&service.store, 0);
    for (owner, cutoff) in store.retention_cutoffs(&service.settings).await? {
        while let count @ 1.. = store.delete_finished(owner, cutoff).await? {
            deleted += count;
            sleep(BETWEEN_STEPS).await;
        }
    }
    while store.delete_receipts(service.settings.receipt_retention).await? > 0 {
        sleep(BETWEEN_STEPS).await;
    }
    store.finish_maintenance(deleted).await?;
    crate::snapshots::tidy(service).await
}
