//! The Kubernetes back end. A workspace is a volume claim and, while it is awake, a pod. All that the site has is in
//! its namespace, so any of its executors can adopt a workspace.

mod blueprint;
mod canary;
mod cluster;
mod condition;
mod identity;
mod isolation;
mod roster;
mod storage;
mod stream;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use toolyard_common::lifecycle::Tasks;
use toolyard_common::settings::{Profile, Settings};
use toolyard_proto::ExecutorId;
use toolyard_proto::v1::{RunnerConfig, Workspace};

use self::blueprint::{HOLDER_LABEL, JOB_NOTE, NAME_NOTE, Use, WORKSPACE_LABEL, name_of, pod_name};
use self::canary::Verdict;
use self::cluster::Cluster;
use self::condition::Condition;
use self::roster::Roster;
use super::{Backend, Berth, ByteStream, CODE_FOLDER, Isolation, Passing, Purpose, Vacant, id_of, sandbox_config};
use crate::site::Site;

/// A code run's caller cannot wait for a new node.
const SCHEDULE_A_THROWAWAY_WITHIN: Duration = Duration::from_secs(10);
const PING_WITHIN: Duration = Duration::from_secs(15);
const STOP_WITHIN: Duration = Duration::from_secs(20);

pub struct Pods {
    settings: Arc<Settings>,
    cluster: Cluster,
    roster: Arc<Roster>,
    holder: ExecutorId,
    verdict: watch::Sender<Verdict>,
    /// The images of the throwaways that have been asked for, less those that failed.
    wanted_images: Mutex<HashSet<String>>,
    removals: TaskTracker,
}

impl Pods {
    pub fn check(settings: &Settings, profiles: &[(String, Profile)]) -> Result<()> {
        ensure!(settings.namespace.is_some(), "the kubernetes back end needs TOOLYARD_KUBERNETES_NAMESPACE");
        ensure!(
            settings.runner_image.is_some(),
            "the kubernetes back end needs TOOLYARD_RUNNER_IMAGE, Toolyard's own image"
        );
        for (place, profile) in profiles {
            profile.check_pod().with_context(|| place.clone())?;
            ensure!(
                profile.image.is_some() || settings.image.is_some() || !place.starts_with("profiles"),
                "{place} has no image; push one built from deploy/images/workspace.Dockerfile, and set DEVBOX_IMAGE_NAME"
            );
        }
        Ok(())
    }

    /// Gives `site` the namespace's identity.
    pub async fn start(
        settings: Arc<Settings>,
        site: &mut Site,
        holder: ExecutorId,
        tasks: &Tasks,
    ) -> Result<Arc<Self>> {
        let cluster = Cluster::open(&settings).await?;
        identity::join(&cluster, site).await?;
        let pods = Arc::new(Self {
            verdict: watch::Sender::new((!settings.network_check).then_some(Ok(()))),
            settings,
            cluster,
            roster: Roster::new(),
            holder,
            wanted_images: Mutex::default(),
            removals: TaskTracker::new(),
        });
        tasks.spawn_until_stopping(pods.roster.clone().keep(pods.cluster.api()));
        if pods.settings.network_check {
            tasks.spawn_until_stopping(canary::keep_checking(pods.clone()));
        } else {
            tracing::warn!(
                "TOOLYARD_KUBERNETES_NETWORK_CHECK is off, so sandboxes may be able to reach the cluster's network"
            );
        }
        Ok(pods)
    }

    async fn pod(&self, name: &str) -> Result<Option<Pod>> {
        let pod = self.cluster.get(name).await?;
        pod.iter().for_each(|pod| self.roster.note_loss(pod));
        Ok(pod)
    }

    async fn create(&self, pod: Value) -> Result<Option<Pod>> {
        self.cluster.create(pod).await
    }

    async fn delete(&self, pod: &Pod) -> Result<()> {
        self.cluster.delete::<Pod>(&pod.name_any(), pod.uid()).await
    }

    async fn await_canary(&self) -> Result<()> {
        let verdict = self.verdict.subscribe().wait_for(Option::is_some).await?.clone();
        verdict.transpose().map(drop).map_err(|cause| anyhow!(cause))
    }

    /// Waits until a pod of that name runs, and calls `make` for one if there is none or it has ended.
    async fn bring_up<Made>(&self, name: &str, schedule_within: Duration, make: impl Fn() -> Made) -> Result<()>
    where
        Made: Future<Output = Result<Value>>,
    {
        let (began, mut changes, mut made) = (Instant::now(), self.roster.changes(name), None);
        loop {
            let Some(pod) = self.pod(name).await? else {
                ensure!(made.is_none(), "its pod was deleted as it started");
                self.await_canary().await?;
                made = self.create(make().await?).await?.and_then(|pod| pod.uid());
                continue;
            };
            let is_late = began.elapsed() > self.settings.pod_start_timeout;
            let failure = match Condition::of(&pod) {
                Condition::Running => return Ok(()),
                Condition::Stuck(cause) => Some(cause),
                Condition::Unschedulable(cause) if began.elapsed() > schedule_within && !is_late => Some(cause),
                _ if is_late => Some(self.hold_up(&pod).await),
                Condition::Ended(loss) if pod.uid() == made => Some(loss.cause),
                Condition::Ended(_) if pod.metadata.deletion_timestamp.is_none() => {
                    self.delete(&pod).await.map(|()| None)?
                }
                _ => None,
            };
            if let Some(cause) = failure {
                // It would hold its share of the quota, and the next attempt may be with a mended profile.
                self.delete(&pod).await?;
                bail!(cause);
            }
            changes.next().await;
        }
    }

    /// Why the pod does not run yet. A volume that cannot be made or mounted, or a missing runtime, shows only in events.
    async fn hold_up(&self, pod: &Pod) -> String {
        let (state, about) = match Condition::of(pod) {
            Condition::Unschedulable(cause) | Condition::Stuck(cause) => (cause, self.claim_uid(pod).await),
            Condition::Exiting | Condition::Leaving(_) | Condition::Ended(_) => {
                ("its last pod has not gone yet, as when its node is down".to_owned(), None)
            }
            Condition::Starting | Condition::Running => {
                ("its pod is waiting for its image or its volume".to_owned(), pod.uid())
            }
        };
        match futures::future::OptionFuture::from(
            about.as_deref().map(|uid| self.cluster.last_event(uid, "type=Warning")),
        )
        .await
        {
            Some(Some(warning)) => format!("{state}: {warning}"),
            _ => state,
        }
    }

    async fn claim_uid(&self, pod: &Pod) -> Option<String> {
        let name = name_of(pod.labels().get(WORKSPACE_LABEL)?);
        self.cluster.get::<k8s_openapi::api::core::v1::PersistentVolumeClaim>(&name).await.ok()??.uid()
    }

    /// Deletes the pod, and waits until its processes have ended.
    async fn end(&self, name: &str) -> Result<()> {
        let mut changes = self.roster.changes(name);
        let Some(pod) = self.pod(name).await? else { return Ok(()) };
        self.delete(&pod).await?;
        let ended = async {
            let runs = |now: &Pod| {
                now.uid() == pod.uid()
                    && condition::exit(now).is_none()
                    && !matches!(Condition::of(now), Condition::Ended(_))
            };
            while self.pod(name).await?.as_ref().is_some_and(runs) {
                changes.next().await;
            }
            Ok(())
        };
        tokio::time::timeout(STOP_WITHIN, ended).await.context("its pod was told to stop, but has not")?
    }

    async fn remove_workspace(&self, id: &str, with_files: bool) -> Result<()> {
        for pod in self.cluster.labelled::<Pod>(&format!("{WORKSPACE_LABEL}={id}")).await? {
            self.cluster.delete::<Pod>(&pod.name.unwrap_or_default(), None).await?;
        }
        if with_files { storage::remove(&self.cluster, id).await } else { Ok(()) }
    }

    fn removal(&self, name: String) -> Removal {
        Removal { cluster: self.cluster.clone(), roster: self.roster.clone(), name, removals: self.removals.clone() }
    }

    fn image<'a>(&'a self, profile: &'a Profile) -> &'a str {
        profile.image.as_deref().or(self.settings.image.as_deref()).unwrap_or_default()
    }
}

#[tonic::async_trait]
impl Backend for Pods {
    fn name(&self) -> &'static str {
        "kubernetes"
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(self)
    }

    fn build(&self, _: &Workspace) -> String {
        blueprint::build(&self.settings)
    }

    fn runner_config(&self, _: &Workspace, profile: &Profile) -> RunnerConfig {
        sandbox_config(&self.settings, profile, &self.settings.container_folder)
    }

    async fn needs_attention(&self, workspace: &Workspace) -> bool {
        let name = name_of(id_of(workspace));
        let is_alive =
            |pod: Pod| !matches!(Condition::of(&pod), Condition::Exiting | Condition::Leaving(_) | Condition::Ended(_));
        self.roster.may_be_alive(&name) && self.pod(&name).await.map_or(true, |pod| pod.is_some_and(is_alive))
    }

    async fn prepare(&self, berth: Berth<'_>) -> Result<()> {
        let (Berth { workspace, profile, purpose, .. }, id) = (berth, id_of(berth.workspace));
        let (name, claim) = (pod_name(id, purpose), name_of(id));
        if matches!(purpose, Purpose::Replacement { .. }) {
            self.end(&name).await?;
        }
        let make = || async {
            storage::provide(&self.cluster, berth).await?;
            let mut metadata = blueprint::metadata(&name, (WORKSPACE_LABEL, id));
            metadata["annotations"] = json!({ NAME_NOTE: workspace.folder });
            if let Purpose::ReadOnly(job) = purpose {
                metadata["annotations"][JOB_NOTE] = job.as_str().into();
            }
            let usage = Use::Workspace { claim: &claim, purpose, joins_another: self.roster.node_of(id).is_some() };
            Ok(blueprint::pod(&self.settings, profile, metadata, &usage))
        };
        self.bring_up(&name, Duration::MAX, make).await
    }

    /// A pod's status lags, so one that seems to run may have ended.
    async fn connect(&self, berth: Berth<'_>) -> Result<Box<dyn ByteStream>> {
        stream::open(&self.cluster, &pod_name(id_of(berth.workspace), berth.purpose))
            .await
            .map_err(|error| Passing(error).into())
    }

    async fn stop(&self, berth: Berth<'_>) {
        let name = pod_name(id_of(berth.workspace), berth.purpose);
        if let Err(error) = self.end(&name).await {
            tracing::warn!(pod = name, "cannot stop it: {error:#}");
        }
    }

    /// The silence may be the API server's or the kubelet's, and that must cost no job. So the pod is to blame only if
    /// they take a new request, and it then cannot say that its runner answers.
    async fn hangs(&self, berth: Berth<'_>) -> bool {
        let errand = self.cluster.errand(&pod_name(id_of(berth.workspace), berth.purpose), "ping").await;
        let Ok(mut errand) = errand else { return false };
        let Some(ended) = errand.take_status() else { return false };
        let ended = tokio::time::timeout(PING_WITHIN, ended).await;
        ended.map_or(true, |status| status.is_some_and(|status| status.status.as_deref() != Some("Success")))
    }

    async fn destroy(&self, workspace: &Workspace) -> Result<()> {
        self.remove_workspace(id_of(workspace), true).await
    }

    async fn throwaway(&self, profile: &Profile, holder: ExecutorId) -> Result<Vacant> {
        let name = format!("toolyard-throwaway-{}", uuid::Uuid::new_v4().simple());
        let guard = self.removal(name.clone());
        let metadata = blueprint::metadata(&name, (HOLDER_LABEL, &holder.to_string()));
        let make = || async { Ok(blueprint::pod(&self.settings, profile, metadata.clone(), &Use::Throwaway)) };
        self.wanted_images.lock().insert(self.image(profile).to_owned());
        let started = self.bring_up(&name, SCHEDULE_A_THROWAWAY_WITHIN, make).await;
        started.inspect_err(|_| _ = self.wanted_images.lock().remove(self.image(profile)))?;
        let (stream, config) =
            (stream::open(&self.cluster, &name).await?, sandbox_config(&self.settings, profile, CODE_FOLDER));
        Ok(Vacant { name, stream, config, guard: Box::new(guard) })
    }
}

/// Dropping it deletes a pod. If that fails, its runner exits when it has been alone for long, and it is swept away.
struct Removal {
    cluster: Cluster,
    roster: Arc<Roster>,
    name: String,
    removals: TaskTracker,
}

impl Drop for Removal {
    fn drop(&mut self) {
        let (cluster, roster, name) = (self.cluster.clone(), self.roster.clone(), std::mem::take(&mut self.name));
        roster.set_discarded(&name, true);
        self.removals.spawn(async move {
            if cluster.delete::<Pod>(&name, None).await.is_err() {
                roster.set_discarded(&name, false);
            }
        });
    }
}
