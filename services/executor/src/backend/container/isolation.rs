//! A container's life besides starting: sleep, replacement, read-only twins, and what is left behind.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use toolyard_catalog::{JsonObject, object};
use toolyard_common::settings::Profile;
use toolyard_proto::JobId;
use toolyard_proto::v1::{Confinement, Workspace, WorkspaceReport};

use super::engine::{self, Labels};
use super::layout::*;
use super::{Containers, images};
use crate::backend::notes::{Note, names_in};
use crate::backend::{Inventory, Isolation, Orphans, Purpose, read_only_twin};
use crate::sys;

/// The runner gives what is left two seconds to stop.
const EXIT_WITHIN: Duration = Duration::from_secs(10);

/// A throwaway's folder is made before its container.
const STARTS_WITHIN: Duration = Duration::from_hours(1);

impl Containers {
    async fn all_of_this_site(&self) -> Result<Vec<(String, Labels)>> {
        self.engine().await?.containers(&[(STORE_LABEL.to_owned(), self.labels[STORE_LABEL].clone())].into()).await
    }
}

#[tonic::async_trait]
impl Isolation for Containers {
    async fn check(&self) -> Result<()> {
        self.engine().await?.docker.ping().await.map(drop).map_err(engine::plain)
    }

    fn keeps_its_container(&self) -> bool {
        true
    }

    async fn has_image(&self, profile: &Profile) -> bool {
        async { images::is_present(&self.engine().await?.docker, self.image(profile)).await }.await.unwrap_or(false)
    }

    async fn fetch_image(&self, profile: &Profile) -> Result<()> {
        self.images.fetch(&self.engine().await?.docker, self.image(profile)).await
    }

    async fn has_storage(&self, workspace: &Workspace) -> bool {
        self.has_storage_of_its_own(workspace) || self.hosts_folder(workspace).is_some()
    }

    async fn has_lost_storage(&self, workspace: &Workspace) -> bool {
        let layout = self.layout(workspace);
        let mut is_lost = self.hosts_folder(workspace).is_some_and(|folder| !folder.is_dir());
        for volume in layout.volumes() {
            is_lost |= async { self.engine().await?.has_volume(&volume).await }.await.is_ok_and(|is_there| !is_there);
        }
        is_lost && self.has_storage_of_its_own(workspace)
    }

    async fn keep_report(&self, workspace: &Workspace, report: &WorkspaceReport) {
        self.layout(workspace).notes().keep_report(report);
    }

    async fn kept_report(&self, workspace: &Workspace) -> Option<WorkspaceReport> {
        self.layout(workspace).notes().kept_report()
    }

    async fn rest(&self, workspace: &Workspace) {
        let layout = self.layout(workspace);
        if async { self.engine().await?.kill(&layout.container(&Purpose::Main), EXIT_WITHIN).await }.await.is_ok() {
            layout.notes().clear(Note::Awake);
        }
    }

    fn read_only_confinement(&self) -> Confinement {
        read_only_twin("a throwaway container of the profile's image, without packages installed since")
    }

    fn read_only_berths(&self, workspace: &Workspace) -> Vec<JobId> {
        self.layout(workspace).notes().read_only_jobs()
    }

    fn discard(&self, workspace: &Workspace, job: &JobId) {
        let (layout, purpose) = (self.layout(workspace), Purpose::ReadOnly(job.clone()));
        drop(self.removal(layout.container(&purpose), &layout.link(&purpose)));
    }

    async fn settle_replacement(&self, workspace: &Workspace, keep: bool) -> Result<()> {
        let (engine, layout) = (self.engine().await?, self.layout(workspace));
        let [old, new] =
            [Purpose::Main, Purpose::Replacement { even_empty: false }].map(|purpose| layout.container(&purpose));
        if !keep {
            engine.remove(&new).await?;
        } else if engine.inspect(&new).await?.is_some() {
            layout.notes().set(Note::Awake)?;
            engine.remove(&old).await?;
            engine.rename(&new, &old).await?;
        }
        layout.notes().clear(Note::Replacing);
        Ok(())
    }

    async fn image_id(&self, workspace: &Workspace) -> Result<Option<String>> {
        let container = self.engine().await?.inspect(&self.layout(workspace).container(&Purpose::Main)).await?;
        Ok(container.and_then(|container| container.image))
    }

    async fn describe(&self, workspace: &Workspace) -> Result<JsonObject> {
        let name = self.layout(workspace).container(&Purpose::Main);
        let container = self.engine().await?.inspect(&name).await?;
        let (exists, container) = (container.is_some(), container.unwrap_or_default());
        let state = container.state.unwrap_or_default();
        let volumes = container
            .mounts
            .into_iter()
            .flatten()
            .filter(|mount| !mount.destination.as_ref().is_some_and(|path| path.starts_with("/.toolyard")));
        let mounts: Vec<_> = volumes.map(|mount| json!({ "Type": mount.typ, "Name": mount.name, "Destination": mount.destination, "RW": mount.rw })).collect();
        Ok(object! {
            "name": name,
            "exists": exists,
            "id": container.id,
            "image": container.config.and_then(|config| config.image),
            "running": state.running == Some(true),
            "status": state.status.map_or_else(|| "missing".to_owned(), |status| status.to_string()),
            "startedAt": state.started_at,
            "mounts": mounts,
            "limits": container.host_config.map(|made| json!({
                "memoryBytes": made.memory.filter(|bytes| *bytes > 0),
                "cpus": made.cpu_quota.zip(made.cpu_period).filter(|(quota, period)| *quota > 0 && *period > 0).map(|(quota, period)| quota as f64 / period as f64),
                "processes": made.pids_limit.filter(|count| *count > 0),
            })),
            "hostWorkspacePath": self.hosts_folder(workspace),
        })
    }

    async fn inventory(&self) -> Result<Inventory> {
        let mut inventory =
            Inventory { workspaces: names_in(&self.settings.data_dir.join(FOLDER)), executors: Vec::new() };
        for (_, labels) in self.all_of_this_site().await? {
            inventory
                .workspaces
                .extend(labels.get(WORKSPACE_LABEL).and_then(|id| id.parse::<toolyard_proto::WorkspaceId>().ok()));
            inventory
                .executors
                .extend(labels.get(HOLDER_LABEL).and_then(|id| id.parse::<toolyard_proto::ExecutorId>().ok()));
        }
        Ok(inventory)
    }

    async fn remove_orphans(&self, orphans: &Orphans) -> Result<()> {
        let (engine, data_dir) = (self.engine().await?, &self.settings.data_dir);
        for id in &orphans.deleted {
            self.remove_workspace(&id.to_string(), true).await?;
        }
        for id in &orphans.unknown {
            self.remove_workspace(&id.to_string(), false).await?;
        }
        let mut in_use = Vec::new();
        for (container, labels) in self.all_of_this_site().await? {
            let Some(link) =
                labels.get(LINK_LABEL).filter(|link| !link.ends_with("/main")).map(|link| data_dir.join(link))
            else {
                continue;
            };
            let holder = labels.get(HOLDER_LABEL).and_then(|id| id.parse().ok());
            if link.exists() && !holder.is_some_and(|holder| orphans.lost_executors.contains(&holder)) {
                in_use.push(link);
            } else {
                engine.remove(&container).await?;
            }
        }
        let links = std::fs::read_dir(data_dir.join(THROWAWAYS)).into_iter().flatten().flatten();
        for link in links.filter(|link| !in_use.contains(&link.path())) {
            if link.metadata()?.modified()?.elapsed().is_ok_and(|age| age > STARTS_WITHIN) {
                sys::remove_tree(&link.path())?;
            }
        }
        Ok(())
    }

    async fn close(&self) {
        self.removals.close();
        self.removals.wait().await;
    }
}
