//! Limits on how much goes on at once: in all, and for one owner or origin.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Places {
    all: Arc<Semaphore>,
    each: usize,
    by_key: Mutex<HashMap<String, Weak<Semaphore>>>,
}

pub type Place = [OwnedSemaphorePermit; 2];

impl Places {
    pub fn new(all: usize, each: usize) -> Self {
        Self { all: Arc::new(Semaphore::new(all)), each, by_key: Mutex::default() }
    }

    pub fn one_each() -> Self {
        Self::new(Semaphore::MAX_PERMITS, 1)
    }

    /// The key's own comes first, so one key's backlog holds no place that another could use.
    pub async fn take(&self, key: &str) -> Place {
        let take = async |from: Arc<Semaphore>| from.acquire_owned().await.expect("nothing closes it");
        [take(self.of(key)).await, take(self.all.clone()).await]
    }

    fn of(&self, key: &str) -> Arc<Semaphore> {
        let mut by_key = self.by_key.lock();
        by_key.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            by_key.retain(|_, places| places.strong_count() > 0);
            let places = Arc::new(Semaphore::new(self.each));
            by_key.insert(key.to_owned(), Arc::downgrade(&places));
            places
        })
    }
}
