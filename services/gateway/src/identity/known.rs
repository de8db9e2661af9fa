//! The callers that this replica has checked, and how it learns to forget them.
//!
//! Postgres counts revocations. Each replica reads the count every second and tells the others, so one that is cut off
//! from Postgres alone still hears of them. While Postgres is down for all, nothing can be revoked.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::RwLock;
use toolyard_common::lifecycle::Tasks;
use toolyard_proto::v1::Revocations;
use toolyard_proto::{OwnerId, subjects};

use super::{Caller, Hash};
use crate::Service;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Past this the memory starts again, which costs each token one look-up.
const MAX_ENTRIES: usize = 50_000;

#[derive(Default)]
pub struct Known(RwLock<State>);

#[derive(Default)]
struct State {
    revocations: i64,
    callers: HashMap<Hash, (Arc<Caller>, Option<DateTime<Utc>>)>,
}

impl Known {
    pub fn get(&self, key: &Hash) -> Option<Arc<Caller>> {
        let state = self.0.read();
        state
            .callers
            .get(key)
            .filter(|(_, until)| until.is_none_or(|until| until > Utc::now()))
            .map(|(caller, _)| caller.clone())
    }

    /// `revocations` is the count that was read with the caller. One that has been overtaken is not remembered.
    pub fn insert(&self, key: Hash, caller: &Arc<Caller>, until: Option<DateTime<Utc>>, revocations: i64) {
        self.learn(revocations);
        let mut state = self.0.write();
        if state.callers.len() >= MAX_ENTRIES {
            state.callers.clear();
        }
        if state.revocations == revocations {
            state.callers.insert(key, (caller.clone(), until));
        }
    }

    fn learn(&self, revocations: i64) {
        let mut state = self.0.write();
        if revocations > state.revocations {
            *state = State { revocations, callers: HashMap::new() };
        }
    }
}

pub async fn watch_revocations(service: &Arc<Service>, tasks: &Tasks) -> anyhow::Result<()> {
    let (listener, reader) = (service.clone(), service.clone());
    service.bus.listen(tasks, subjects::revocations(), move |news| listener.identity.known.learn(news.count)).await?;
    tasks.spawn_until_stopping(async move {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let _ = tokio::time::timeout(LOOK_EVERY * 2, reader.spread_revocations(None)).await;
        }
    });
    Ok(())
}

impl Service {
    /// Called after access is taken away, so that it counts at once and not a second later.
    pub async fn spread_revocations(&self, disabled: Option<OwnerId>) {
        if let Ok(count) = self.store.revocations().await {
            self.identity.known.learn(count);
            let disabled = disabled.map(|id| id.to_string()).unwrap_or_default();
            self.bus.publish(subjects::revocations(), &Revocations { count, disabled }).await;
        }
    }
}
