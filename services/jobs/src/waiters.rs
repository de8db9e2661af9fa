//! Callers who wait for a job to change. A notice on the bus wakes them; they also look again now and then, in
//! case it was lost.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use toolyard_proto::v1::JobChanged;
use toolyard_proto::{JobId, OwnerId, subjects};

use crate::Service;

const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Waiters {
    by_job: Mutex<HashMap<JobChanged, watch::Sender<()>>>,
    ended: CancellationToken,
}

impl Waiters {
    /// Call this before reading the job, so that no change falls between the read and the wait.
    pub fn watch(&self, owner: OwnerId, id: &JobId, also_its_start: bool) -> Waiter<'_> {
        let job = change_of(owner, id, also_its_start);
        let changes = self.by_job.lock().entry(job.clone()).or_default().subscribe();
        Waiter { waiters: self, job, changes: Some(changes) }
    }

    pub fn wake(&self, job: &JobChanged) {
        let (by_job, for_any_change) = (self.by_job.lock(), JobChanged { only_started: true, ..job.clone() });
        [job, &for_any_change]
            .into_iter()
            .filter_map(|key| by_job.get(key))
            .for_each(|changes| changes.send_replace(()));
    }

    pub fn end_all(&self) {
        self.ended.cancel();
    }
}

pub struct Waiter<'a> {
    waiters: &'a Waiters,
    job: JobChanged,
    changes: Option<watch::Receiver<()>>,
}

impl Waiter<'_> {
    /// Waits until the job is worth another look. False if the wait is over.
    pub async fn pause(&mut self, deadline: Instant) -> bool {
        let Some(changes) = self.changes.as_mut().filter(|_| Instant::now() < deadline) else { return false };
        let change = timeout_at(deadline.min(Instant::now() + LOOK_AGAIN_AFTER), changes.changed());
        self.waiters.ended.run_until_cancelled(change).await.is_some()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut by_job = self.waiters.by_job.lock();
        self.changes = None;
        if by_job.get(&self.job).is_some_and(watch::Sender::is_closed) {
            by_job.remove(&self.job);
        }
    }
}

impl Service {
    pub async fn announce_change(&self, owner: OwnerId, id: &JobId) {
        self.bus.publish(subjects::job_changed(), &change_of(owner, id, false)).await;
    }

    pub async fn announce_start(&self, owner: OwnerId, id: &JobId) {
        self.bus.publish(subjects::job_changed(), &change_of(owner, id, true)).await;
    }
}

fn change_of(owner: OwnerId, id: &JobId, only_started: bool) -> JobChanged {
    JobChanged { owner: owner.to_string(), job_id: id.to_string(), only_started }
}
