//! What the job service shows at `/metrics`. Its gauges come from Postgres, so every replica has the same.

use std::time::Duration;

use toolyard_common::telemetry::metrics::{Counter, Gauges};

use crate::Service;
use crate::store::SiteLoad;

static ENDED: Counter<1> =
    Counter::new("jobs_ended", "Jobs that ended after an executor took them, or ran out of time", ["status"]);

const READ_WITHIN: Duration = Duration::from_secs(3);

pub fn count_ended(status: &str, count: usize) {
    ENDED.add([status], count as u64);
}

pub async fn gauges(service: &Service) -> Gauges {
    let (store, mut gauges) = (&service.store, Gauges::default());
    let [idle, busy] = store.connections();
    gauges.by("jobs_database_connections", "The job service's pool", "state", [("idle", idle), ("busy", busy)]);
    let sites = tokio::time::timeout(READ_WITHIN, store.site_loads(service.settings.executor_stale)).await;
    let sites = sites.ok().and_then(Result::ok);
    gauges.one("database_up", "1 if Postgres answers", u8::from(sites.is_some()).into());
    gauges.one("bus_up", "1 if NATS answers", u8::from(service.bus.is_connected()).into());
    let Some(sites) = sites else { return gauges };
    let mut by_site = |name, about, value: fn(&SiteLoad) -> f64| {
        gauges.by(name, about, "site", sites.iter().map(|site| (site.id.as_str(), value(site))));
    };
    by_site("queue_depth", "Jobs that wait to start", |site| site.queued);
    by_site("queue_oldest_seconds", "How long the oldest of them has waited", |site| site.oldest_seconds);
    by_site("jobs_running", "Jobs that have started and not ended", |site| site.running);
    by_site("workers", "Executors with a fresh heartbeat", |site| site.workers);
    by_site("workspaces", "Workspaces, awake or not", |site| site.workspaces);
    gauges
}
