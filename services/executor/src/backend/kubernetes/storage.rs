//! A workspace's volume claim, and its record: a config map that says that the claim was made, so that one which has
//! gone is never replaced by an empty one in silence.

use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use prost::Message;
use serde_json::json;
use toolyard_proto::v1::{Workspace, WorkspaceReport};

use super::blueprint::{NAME_NOTE, WORKSPACE_LABEL, metadata, name_of};
use super::cluster::{Cluster, answer};
use crate::backend::{Berth, Purpose, id_of};

const LAST_SEEN: &str = "last-seen";
/// The class that the profile asked for. The claim's own field also holds the cluster's default.
const CLASS_NOTE: &str = "toolyard.class";

pub struct Storage {
    pub claim: Option<PersistentVolumeClaim>,
    record: Option<ConfigMap>,
    /// By the job service, which a restore of the namespace does not touch.
    is_remembered: bool,
}

impl Storage {
    pub async fn of(cluster: &Cluster, workspace: &Workspace) -> Result<Self> {
        let name = name_of(id_of(workspace));
        // In the reverse of the order in which they are made, so that a new workspace never looks lost.
        let record = cluster.get(&name).await?;
        Ok(Self { claim: cluster.get(&name).await?, record, is_remembered: workspace.has_storage })
    }

    pub fn was_made(&self) -> bool {
        self.claim.is_some() || self.record.is_some() || self.is_remembered
    }

    pub fn is_lost(&self) -> bool {
        self.claim.as_ref().map_or(self.was_made(), |claim| {
            let phase = claim.status.as_ref().and_then(|status| status.phase.as_deref());
            claim.metadata.deletion_timestamp.is_some() || phase == Some("Lost")
        })
    }

    /// A claim cannot change its class, so one that never got a volume of the wrong class has to make way.
    fn is_stillborn(&self, class: Option<&String>) -> bool {
        self.claim.as_ref().and_then(|claim| claim.spec.as_ref()).is_some_and(|spec| {
            !self.is_remembered
                && spec.volume_name.is_none()
                && spec.data_source_ref.is_none()
                && self.claim.as_ref().is_some_and(|claim| claim.annotations().get(CLASS_NOTE) != class)
        })
    }

    pub fn last_seen(&self) -> Option<WorkspaceReport> {
        let bytes = self.record.as_ref()?.binary_data.as_ref()?.get(LAST_SEEN)?;
        WorkspaceReport::decode(bytes.0.as_slice()).ok()
    }
}

/// Before a pod of the workspace is made.
pub async fn provide(cluster: &Cluster, Berth { workspace, profile, purpose, .. }: Berth<'_>) -> Result<()> {
    let (name, mut storage) = (name_of(id_of(workspace)), Storage::of(cluster, workspace).await?);
    let mut metadata = metadata(&name, (WORKSPACE_LABEL, id_of(workspace)));
    metadata["annotations"] = json!({ NAME_NOTE: workspace.folder });
    if let Some(class) = &profile.pod.storage_class {
        metadata["annotations"][CLASS_NOTE] = class.as_str().into();
    }
    if storage.is_stillborn(profile.pod.storage_class.as_ref()) {
        cluster.delete::<ConfigMap>(&name, None).await?;
        cluster.delete::<PersistentVolumeClaim>(&name, storage.claim.and_then(|claim| claim.metadata.uid)).await?;
        bail!("its volume claim, which never got a volume, is being replaced; try again shortly");
    }
    if storage.is_lost() {
        ensure!(
            *purpose == Purpose::Replacement { even_empty: true },
            "its volume claim {name} or that claim's volume is gone; restore it, or call devbox_recreate with force \
             to begin empty"
        );
        if let Some(claim) = storage.claim.take() {
            cluster.delete::<PersistentVolumeClaim>(&name, claim.metadata.uid).await?;
            bail!("its old volume claim is still being deleted; try again shortly");
        }
    }
    if storage.claim.is_none() {
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": profile.pod.storage_class,
            "resources": { "requests": { "storage": profile.pod.storage().to_string() } },
        });
        cluster.create::<PersistentVolumeClaim>(json!({ "metadata": metadata, "spec": spec })).await?;
    }
    if storage.record.is_none() {
        cluster.create::<ConfigMap>(json!({ "metadata": metadata })).await?;
    } else if storage.last_seen().is_some() && !matches!(purpose, Purpose::ReadOnly(_)) {
        set_last_seen(cluster, workspace, None).await?;
    }
    Ok(())
}

pub async fn set_last_seen(cluster: &Cluster, workspace: &Workspace, report: Option<&WorkspaceReport>) -> Result<()> {
    let bytes = report.map(|report| BASE64_STANDARD.encode(report.encode_to_vec()));
    let (name, change) = (name_of(id_of(workspace)), Patch::Merge(json!({ "binaryData": { LAST_SEEN: bytes } })));
    answer(cluster.api::<ConfigMap>().patch(&name, &PatchParams::default(), &change)).await.map(drop)
}

pub async fn remove(cluster: &Cluster, id: &str) -> Result<()> {
    cluster.delete::<PersistentVolumeClaim>(&name_of(id), None).await?;
    cluster.delete::<ConfigMap>(&name_of(id), None).await
}
