//! What one watch shows of the namespace's pods. It spares the API server a request for each idle workspace, and sees
//! why a pod went when that is no longer there to be asked. It lags, so nothing is made or deleted on its word alone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::broadcast;
use toolyard_proto::JobId;

use super::blueprint::{JOB_NOTE, MANAGED, WORKSPACE_LABEL};
use super::condition::Condition;
use crate::backend::Loss;

const REMEMBER_A_LOSS_FOR: Duration = Duration::from_mins(10);

/// In case the watch is broken.
const LOOK_ANYWAY_AFTER: Duration = Duration::from_secs(2);

pub struct Roster {
    state: Mutex<State>,
    /// The name of each pod that changes.
    changes: broadcast::Sender<String>,
}

#[derive(Default)]
struct State {
    pods: HashMap<String, Entry>,
    is_listed: bool,
    /// By the pod's name: its uid, when the loss was last seen, and its first cause.
    losses: HashMap<String, (Option<String>, Instant, Loss)>,
    discarded: HashSet<String>,
}

struct Entry {
    workspace: Option<String>,
    job: Option<JobId>,
    node: Option<String>,
    running_image: Option<String>,
    /// When it was first seen to have ended, or to be leaving.
    lost: Option<Instant>,
}

pub struct Changes<'a>(&'a str, broadcast::Receiver<String>);

impl Changes<'_> {
    pub async fn next(&mut self) {
        let change = async { while self.1.recv().await.is_ok_and(|name| name != self.0) {} };
        let _ = tokio::time::timeout(LOOK_ANYWAY_AFTER, change).await;
    }
}

impl Roster {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), changes: broadcast::Sender::new(256) })
    }

    pub async fn keep(self: Arc<Self>, pods: Api<Pod>) {
        let ours = Config::default().labels(&format!("{}={}", MANAGED.0, MANAGED.1));
        let (mut events, mut listed) = (watcher(pods, ours).default_backoff().boxed(), HashSet::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(pod)) => {
                    listed.insert(pod.name_any());
                    self.update(&pod, false);
                }
                Ok(Event::InitDone) => {
                    let mut state = self.state.lock();
                    state.pods.retain(|name, _| listed.contains(name));
                    state.discarded.retain(|name| listed.contains(name));
                    state.is_listed = true;
                }
                Ok(Event::Apply(pod)) => self.update(&pod, false),
                Ok(Event::Delete(pod)) => self.update(&pod, true),
                Err(error) => tracing::warn!("cannot watch the pods: {error}"),
            }
        }
    }

    fn update(&self, pod: &Pod, is_gone: bool) {
        self.note_loss(pod);
        let (name, condition, mut state) = (pod.name_any(), Condition::of(pod), self.state.lock());
        let before = state.pods.remove(&name);
        if is_gone {
            state.discarded.remove(&name);
        } else {
            let spec = pod.spec.as_ref();
            let image = spec.and_then(|spec| spec.containers.first()?.image.clone());
            let entry = Entry {
                workspace: pod.labels().get(WORKSPACE_LABEL).cloned(),
                job: pod.annotations().get(JOB_NOTE).and_then(|job| job.parse().ok()),
                node: spec.and_then(|spec| spec.node_name.clone()),
                running_image: image.filter(|_| matches!(condition, Condition::Running)),
                lost: condition.loss().map(|_| before.and_then(|before| before.lost).unwrap_or_else(Instant::now)),
            };
            state.pods.insert(name.clone(), entry);
        }
        let _ = self.changes.send(name);
    }

    /// The first cause stays, since a pod that has ended is then deleted.
    pub fn note_loss(&self, pod: &Pod) {
        let Some(loss) = Condition::of(pod).loss() else { return };
        let losses = &mut self.state.lock().losses;
        losses.retain(|_, (_, seen, _)| seen.elapsed() < REMEMBER_A_LOSS_FOR);
        let first = losses.remove(&pod.name_any()).filter(|(uid, ..)| *uid == pod.uid());
        losses.insert(pod.name_any(), (pod.uid(), Instant::now(), first.map_or(loss, |(.., first)| first)));
    }

    /// With the pod's uid.
    pub fn loss_since(&self, name: &str, since: Instant) -> Option<(String, Loss)> {
        let (uid, _, loss) = self.state.lock().losses.get(name).filter(|(_, seen, _)| *seen >= since)?.clone();
        Some((uid?, loss))
    }

    pub fn is_lost_since(&self, name: &str, since: Instant) -> bool {
        self.state.lock().pods.get(name).is_none_or(|pod| pod.lost.is_some()) && self.loss_since(name, since).is_some()
    }

    /// From now on.
    pub fn changes<'a>(&self, name: &'a str) -> Changes<'a> {
        Changes(name, self.changes.subscribe())
    }

    pub fn is_listed(&self) -> bool {
        self.state.lock().is_listed
    }

    pub fn may_be_alive(&self, name: &str) -> bool {
        let state = self.state.lock();
        !state.is_listed || state.pods.get(name).is_some_and(|pod| pod.lost.is_none())
    }

    pub fn node_of(&self, workspace: &str) -> Option<String> {
        let state = self.state.lock();
        let mut theirs = state.pods.values().filter(|pod| pod.workspace.as_deref() == Some(workspace));
        theirs.find_map(|pod| pod.node.clone().filter(|_| pod.lost.is_none()))
    }

    pub fn read_only_jobs(&self, workspace: &str) -> Vec<JobId> {
        let state = self.state.lock();
        let is_theirs = |(name, pod): &(&String, &Entry)| {
            pod.workspace.as_deref() == Some(workspace) && pod.lost.is_none() && !state.discarded.contains(*name)
        };
        state.pods.iter().filter(is_theirs).filter_map(|(_, pod)| pod.job.clone()).collect()
    }

    /// Hides a pod that is about to be deleted, or shows it again.
    pub fn set_discarded(&self, name: &str, is_discarded: bool) {
        let mut state = self.state.lock();
        if is_discarded && state.pods.contains_key(name) {
            state.discarded.insert(name.to_owned());
        } else {
            state.discarded.remove(name);
        }
    }

    pub fn runs_image(&self, image: &str) -> bool {
        self.state.lock().pods.values().any(|pod| pod.running_image.as_deref() == Some(image))
    }

    pub fn lost_for(&self, time: Duration) -> Vec<String> {
        let state = self.state.lock();
        let old = state.pods.iter().filter(|(_, pod)| pod.lost.is_some_and(|lost| lost.elapsed() >= time));
        old.map(|(name, _)| name.clone()).collect()
    }
}
