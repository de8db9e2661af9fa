//! `notifications/cancelled`. It arrives in a request of its own, perhaps at another replica, so it is passed to
//! all of them. It can only ever name a request of the same caller and client. Disabling a principal cancels all
//! of theirs.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use toolyard_common::bus::Bus;
use toolyard_common::lifecycle::Tasks;
use toolyard_proto::subjects;
use toolyard_proto::v1::{CancelCall, Revocations};
use uuid::Uuid;

use super::Visit;

pub struct Cancels {
    bus: Bus,
    in_progress: Mutex<HashMap<String, Vec<CancellationToken>>>,
}

pub struct Cancellable<'a> {
    cancels: &'a Cancels,
    key: String,
    pub token: CancellationToken,
}

impl Cancels {
    pub async fn listen(bus: Bus, tasks: &Tasks) -> anyhow::Result<Arc<Self>> {
        let cancels = Arc::new(Self { bus, in_progress: Mutex::default() });
        let listener = cancels.clone();
        let cancel = move |cancel: CancelCall| {
            // Two clients that sent no session id can share a key. Then neither is guessed at.
            if let Some([only]) = listener.in_progress.lock().get(&cancel.call_id).map(Vec::as_slice) {
                only.cancel();
            }
        };
        cancels.bus.listen(tasks, subjects::request_cancelled(), cancel).await?;
        let listener = cancels.clone();
        let dismiss = move |news: Revocations| {
            let in_progress = listener.in_progress.lock();
            let is_theirs = |key: &String| !news.disabled.is_empty() && key.starts_with(&news.disabled);
            in_progress
                .iter()
                .filter(|(key, _)| is_theirs(key))
                .flat_map(|(_, tokens)| tokens)
                .for_each(CancellationToken::cancel);
        };
        cancels.bus.listen(tasks, subjects::revocations(), dismiss).await?;
        Ok(cancels)
    }

    pub(super) async fn announce(&self, visit: &Visit, request_id: &Value) {
        self.bus.publish(subjects::request_cancelled(), &CancelCall { call_id: key(visit, request_id) }).await;
    }

    pub(super) fn register(
        &self,
        visit: &Visit,
        request_id: &Value,
        disconnected: &CancellationToken,
    ) -> Cancellable<'_> {
        let (key, token) = (key(visit, request_id), disconnected.child_token());
        self.in_progress.lock().entry(key.clone()).or_default().push(token.clone());
        Cancellable { cancels: self, key, token }
    }
}

impl Drop for Cancellable<'_> {
    fn drop(&mut self) {
        let mut in_progress = self.cancels.in_progress.lock();
        if let Some(tokens) = in_progress.get_mut(&self.key) {
            tokens.retain(|token| *token != self.token);
            if tokens.is_empty() {
                in_progress.remove(&self.key);
            }
        }
    }
}

/// Hashed, so that its size is not the client's to choose.
fn key(visit: &Visit, request_id: &Value) -> String {
    format!(
        "{}/{}",
        visit.caller.principal.id,
        Uuid::new_v5(&Uuid::nil(), format!("{request_id} {}", visit.client).as_bytes())
    )
}
