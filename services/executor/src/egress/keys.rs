//! A workspace's credentials, as the gateway last gave them. They are kept only in memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use toolyard_proto::subjects::Sites;
use toolyard_proto::v1::{Hold, Keyring, KeyringEntry};

use super::Egress;

/// A credential that has been taken away works for at most this long.
const USABLE_FOR: Duration = Duration::from_secs(3);
/// For when the gateway's word of a change is lost.
const LOOK_EVERY: Duration = Duration::from_mins(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
const NO_TIME: Duration = Duration::from_millis(100);
/// Long enough for the gateway to renew a token at GitHub.
const ANSWER_FOR_A_REQUEST_WITHIN: Duration = Duration::from_secs(15);

pub struct Keys {
    egress: Arc<Egress>,
    hold: Option<Hold>,
    state: Mutex<State>,
    fetching: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    known: Arc<Keyring>,
    /// `None` if the answer must not be relied on.
    fetched: Option<Instant>,
    /// Counts the changes that have been heard of, and is where the count stood at the last look and at the one that
    /// the runner was told of.
    changes: u64,
    looked_at: u64,
    applied: u64,
}

impl Keys {
    pub(super) fn new(egress: Arc<Egress>, hold: Option<Hold>) -> Self {
        Self { egress, hold, state: Mutex::default(), fetching: tokio::sync::Mutex::default() }
    }

    /// Something has changed, so the next use asks again.
    pub fn forget(&self) {
        let mut state = self.state.lock();
        (state.fetched, state.changes) = (None, state.changes + 1);
    }

    /// Whether the runner has yet to be told of a change.
    pub fn are_outdated(&self) -> bool {
        let state = self.state.lock();
        state.applied != state.changes
    }

    /// If no gateway answers, commands go on with the placeholders that they had. While asking costs no time, as when
    /// none is running yet, each use asks again.
    pub async fn refresh(&self) {
        let (changes, began) = (self.state.lock().changes, Instant::now());
        let answer = tokio::time::timeout(ANSWER_WITHIN, self.no_older_than(USABLE_FOR)).await;
        if matches!(answer, Ok(Some(_))) || began.elapsed() > NO_TIME {
            self.state.lock().looked_at = changes;
        }
    }

    pub fn mark_applied(&self) {
        let mut state = self.state.lock();
        state.applied = state.looked_at;
    }

    pub async fn look_for_changes(&self) {
        let _ = tokio::time::timeout(ANSWER_WITHIN, self.no_older_than(LOOK_EVERY)).await;
    }

    /// For what is not secret.
    pub(super) fn known(&self) -> Arc<Keyring> {
        self.state.lock().known.clone()
    }

    /// For putting into a request.
    pub(super) async fn current(&self) -> Option<Arc<Keyring>> {
        tokio::time::timeout(ANSWER_FOR_A_REQUEST_WITHIN, self.no_older_than(USABLE_FOR)).await.ok()?
    }

    async fn no_older_than(&self, age: Duration) -> Option<Arc<Keyring>> {
        let _turn = self.fetching.lock().await;
        let changes = {
            let state = self.state.lock();
            if state.fetched.is_some_and(|when| when.elapsed() < age) {
                return Some(state.known.clone());
            }
            state.changes
        };
        let keyring =
            Arc::new(self.egress.bus.request(Sites::One(&self.egress.site).keyring(), self.hold.as_ref()?).await.ok()?);
        let mut state = self.state.lock();
        state.fetched = (state.changes == changes).then(Instant::now);
        if state.changes == state.looked_at && outline(&state.known) != outline(&keyring) {
            state.changes += 1;
        }
        state.known = keyring.clone();
        Some(keyring)
    }
}

fn outline(keyring: &Keyring) -> Keyring {
    let entries = keyring.entries.iter().map(|entry| KeyringEntry { secret: String::new(), ..entry.clone() }).collect();
    Keyring { entries, ..keyring.clone() }
}

/// It is no secret: the proxy knows whose connection it is, so another workspace gains nothing by sending it.
pub fn placeholder(entry: &KeyringEntry) -> String {
    format!("toolyard.placeholder.{}.key", entry.name)
}
