//! A VM workspace's life besides starting: sleep, replacement, read-only twins, and what is left behind.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use futures::future::join_all;
use serde_json::json;
use toolyard_catalog::{JsonObject, object, timestamp};
use toolyard_common::settings::{Backend, Profile};
use toolyard_proto::v1::{Confinement, Layer, Workspace, WorkspaceReport};
use toolyard_proto::{JobId, millis, unix_ms};

use super::guest::within;
use super::qemu::Hardware;
use super::{Disposal, Vms, berth_name, layer_name};
use crate::backend::notes::Note;
use crate::backend::{Inventory, Isolation, Loss, Orphans, Purpose, Sandbox, id_of, read_only_twin};
use crate::sys;

/// The runner gives what is left two seconds to stop.
const EXIT_WITHIN: Duration = Duration::from_secs(10);

/// A link ends before its QEMU has, and a next QEMU runs before it is recorded.
const END_SEEN_WITHIN: Duration = Duration::from_secs(3);

#[tonic::async_trait]
impl Isolation for Vms {
    async fn check(&self) -> Result<()> {
        for (_, profile) in self.site.settings.profiles().iter().filter(|(_, profile)| profile.backend == Backend::Vm) {
            Hardware::of(&self.site.settings, profile)?;
            self.site.images.resolve(profile.image.as_deref())?;
        }
        Ok(())
    }

    fn place(&self) -> &'static str {
        "a VM"
    }

    fn root_reaches_neighbours(&self) -> bool {
        true
    }

    fn keeps_its_container(&self) -> bool {
        true
    }

    /// A VM that waits holds its memory, so one is kept ready only if `warm` asks for that.
    async fn has_image(&self, _: &Profile) -> bool {
        false
    }

    async fn fetch_image(&self, profile: &Profile) -> Result<()> {
        Hardware::of(&self.site.settings, profile)?;
        let (images, image) = (self.site.images.clone(), self.site.images.resolve(profile.image.as_deref())?);
        tokio::task::spawn_blocking(move || images.open(&image).map(drop)).await?
    }

    async fn has_storage(&self, workspace: &Workspace) -> bool {
        self.has_had_storage(workspace)
    }

    async fn has_lost_storage(&self, workspace: &Workspace) -> bool {
        let Some(machine) = self.home(workspace) else { return self.has_had_storage(workspace) };
        let had_a_disk = self.has_had_storage(workspace) || machine.folder.exists();
        self.notes(workspace).has(Note::Lost) || had_a_disk && !machine.disk().exists()
    }

    async fn keep_report(&self, workspace: &Workspace, report: &WorkspaceReport) {
        self.notes(workspace).keep_report(report);
    }

    async fn kept_report(&self, workspace: &Workspace) -> Option<WorkspaceReport> {
        self.notes(workspace).kept_report()
    }

    async fn rest(&self, workspace: &Workspace) {
        let home = self.home(workspace);
        if let Some(machine) = &home {
            machine.stop_berth(berth_name(workspace, &Purpose::Main), EXIT_WITHIN).await;
        }
        self.notes(workspace).clear(Note::Awake);
        if let Some(machine) = &home {
            self.site.shut_down_unless_needed(machine).await;
        }
    }

    async fn hold_up(&self, workspace: &Workspace, _: &Purpose) -> Option<String> {
        self.home(workspace)?.is_booting().then(|| "its VM is still booting".to_owned())
    }

    async fn loss(&self, sandbox: Sandbox<'_>, since: Instant) -> Option<Loss> {
        let machine = match sandbox {
            Sandbox::Of(workspace, _) => self.home(workspace)?,
            Sandbox::Throwaway(name) => self.site.machine(name),
        };
        let since = unix_ms().saturating_sub(millis(since.elapsed()));
        let ended = async {
            while machine.run().is_some_and(|run| run.started_unix_ms <= since) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(END_SEEN_WITHIN, ended).await.ok()?;
        Some(Loss { cause: "its VM ended".to_owned(), is_out_of_memory: false })
    }

    fn read_only_confinement(&self) -> Confinement {
        read_only_twin("a throwaway container in the workspace's VM, without root or packages installed since")
    }

    fn read_only_berths(&self, workspace: &Workspace) -> Vec<JobId> {
        self.notes(workspace).read_only_jobs()
    }

    /// The VM stays up for half a minute, since one such command is often followed by another.
    fn discard(&self, workspace: &Workspace, job: &JobId) {
        let _ = sys::remove_tree(&self.notes(workspace).read_only_folder().join(job.as_str()));
        if let Some(machine) = self.home(workspace) {
            let name = berth_name(workspace, &Purpose::ReadOnly(job.clone()));
            self.removals.spawn(async move { machine.stop_berth(name, Duration::ZERO).await });
        }
    }

    async fn settle_replacement(&self, workspace: &Workspace, keep: bool) -> Result<()> {
        let notes = self.notes(workspace);
        let Some(machine) = self.home(workspace).filter(|_| notes.has(Note::Replacing)) else { return Ok(()) };
        if keep {
            notes.set(Note::Awake)?;
            std::fs::rename(notes.path_of(Note::Replacing), notes.path_of(Note::Layer))?;
        } else {
            machine.stop_berth(berth_name(workspace, &Purpose::Main), Duration::ZERO).await;
            notes.clear(Note::Replacing);
        }
        // If this fails, the next start does it.
        if machine.is_running()
            && let Ok(guest) = machine.guest().await
        {
            let name = layer_name(&machine, notes.read(Note::Layer))?;
            let layer = Layer { workspace: id_of(workspace).to_owned(), name };
            let _ = within(machine.answer_limit(), guest.client().keep_layer(layer)).await;
        }
        Ok(())
    }

    async fn image_id(&self, workspace: &Workspace) -> Result<Option<String>> {
        let record = self.home(workspace).map(|machine| machine.record()).transpose()?.flatten();
        Ok(record.map(|record| record.image))
    }

    async fn describe(&self, workspace: &Workspace) -> Result<JsonObject> {
        let (machine, notes) = (self.home(workspace), self.notes(workspace));
        let record = machine.as_ref().map(|machine| machine.record()).transpose()?.flatten();
        let (machine, exists) = (machine.filter(|_| record.is_some()), notes.has(Note::HasVolumes));
        let run = machine.as_ref().and_then(|machine| machine.last_run());
        let vm_is_running = machine.as_ref().is_some_and(|machine| machine.is_running());
        let status = match (vm_is_running && notes.has(Note::Awake), exists) {
            (true, _) if machine.as_ref().is_some_and(|machine| machine.is_booting()) => "starting",
            (true, _) => "running",
            (false, true) => "exited",
            (false, false) => "missing",
        };
        Ok(object! {
            "name": machine.as_ref().map(|machine| &machine.name),
            "exists": exists,
            "id": exists.then(|| format!("{}-{}", id_of(workspace), notes.read(Note::Layer).as_deref().unwrap_or("0"))),
            "image": record.as_ref().map(|record| &record.image),
            "running": status == "running",
            "status": status,
            "startedAt": run.as_ref().map(|run| timestamp(UNIX_EPOCH + Duration::from_millis(run.started_unix_ms))),
            "mounts": null,
            "limits": run.as_ref().map(|run| json!({ "memoryBytes": run.memory_limit, "cpus": run.cpus, "processes": null })),
            "hostWorkspacePath": null,
            "vm": record.as_ref().zip(run.as_ref()).map(|(record, run)| {
                json!({ "running": vm_is_running, "emulated": run.is_emulated, "shared": record.owner.is_none() })
            }),
        })
    }

    async fn inventory(&self) -> Result<Inventory> {
        let holders =
            self.site.machines().into_iter().filter_map(|machine| machine.record().ok()??.holder?.parse().ok());
        Ok(Inventory { workspaces: self.site.workspaces(), executors: holders.collect() })
    }

    async fn remove_orphans(&self, orphans: &Orphans) -> Result<()> {
        for id in orphans.unknown.iter().map(ToString::to_string) {
            let notes = self.site.notes(&id);
            if let Some(machine) = self.site.home_of(&id).filter(|_| notes.has(Note::Awake)) {
                machine.stop_berth(id, Duration::ZERO).await;
                notes.clear(Note::Awake);
            }
        }
        for machine in self.site.machines() {
            let Ok(Some(record)) = machine.record() else { continue };
            match record.holder.and_then(|holder| holder.parse().ok()) {
                Some(holder) if orphans.lost_executors.contains(&holder) => drop(Disposal(machine)),
                Some(_) if machine.last_run().is_some() && !machine.is_running() => drop(Disposal(machine)),
                None if machine.is_running() => self.site.shut_down_unless_needed(&machine).await,
                _ => {}
            }
        }
        let mut destroyed = Ok(());
        for id in &orphans.deleted {
            destroyed = destroyed.and(self.site.destroy(&id.to_string()).await);
        }
        destroyed
    }

    /// The end of a container's first process is the end of its VMs too, so they are given a clean one.
    async fn close(&self) {
        self.removals.close();
        self.removals.wait().await;
        if std::process::id() == 1 {
            join_all(self.site.machines().iter().map(|machine| machine.shut_down())).await;
        }
    }
}
