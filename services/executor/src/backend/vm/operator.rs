//! `toolyard vm`. It works on the site's data directory, whether or not an executor is running.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use toolyard_catalog::timestamp;
use toolyard_proto::OwnerId;
use toolyard_proto::v1::Empty;

use super::guest::within;
use super::hypervisor::{Hypervisor, is_in_use};
use super::machine::Machine;
use crate::backend::notes::{Note, Notes};
use crate::sys;

const REPAIR_WITHIN: Duration = Duration::from_hours(2);

impl Hypervisor {
    pub fn list(&self) -> Vec<Value> {
        self.machines().iter().map(|machine| self.summary(machine)).collect()
    }

    pub fn show(&self, name: &str) -> Result<Value> {
        let machine = self.find(name)?;
        let mut summary = self.summary(&machine);
        summary["console"] = machine.console().into();
        Ok(summary)
    }

    fn summary(&self, machine: &Machine) -> Value {
        let (record, run) = (machine.record().ok().flatten(), machine.run());
        let owner = record.as_ref().filter(|record| record.holder.is_none()).map(|record| match &record.owner {
            Some(owner) if *owner == OwnerId::operator().to_string() => "operator",
            Some(owner) => owner,
            None => "shared",
        });
        let wanted = self.as_recorded(machine).ok();
        let newest = wanted.and_then(|wanted| self.images.resolve(wanted.profile.image.as_deref()).ok());
        let workspace = |(id, notes): &(String, Notes)| json!({ "id": id, "name": notes.read(Note::Name), "awake": is_in_use(notes) });
        json!({
            "name": machine.name,
            "profile": record.as_ref().map(|record| &record.profile),
            "owner": owner,
            "state": if machine.is_running() { "running" } else { "stopped" },
            "image": record.as_ref().map(|record| &record.image),
            "newer_image": newest.filter(|newest| Some(newest) != record.as_ref().map(|record| &record.image)),
            "accelerator": run.as_ref().map(|run| if run.is_emulated { "emulation" } else { "kvm" }),
            "pid": run.as_ref().map(|run| run.pid),
            "started": run.as_ref().map(|run| timestamp(UNIX_EPOCH + Duration::from_millis(run.started_unix_ms))),
            "memory_mib": run.as_ref().map(|run| run.memory_cost >> 20),
            "disk_mib": machine.disk().metadata().ok().map(|disk| disk.len() >> 20),
            "disk_used_mib": sys::bytes_on_disk(&machine.disk()) >> 20,
            "folder": machine.folder,
            "workspaces": self.tenants(machine).iter().map(workspace).collect::<Vec<_>>(),
        })
    }

    /// By its name, or the start of that.
    fn find(&self, name: &str) -> Result<Arc<Machine>> {
        let mut found: Vec<_> = self.machines().into_iter().filter(|machine| machine.name.starts_with(name)).collect();
        ensure!(found.len() < 2, "{} VMs have names that begin with {name:?}; give more of it", found.len());
        found.pop().filter(|_| !name.is_empty()).with_context(|| {
            format!("{} has no VM {name:?}; `toolyard vm list` shows them", self.settings.data_dir.display())
        })
    }

    /// The VM, with its lock. The executors wait meanwhile, and afterwards start what was awake again.
    async fn take(&self, name: &str) -> Result<(Arc<Machine>, File)> {
        if let Some(owner) = sys::other_owner(&self.folder) {
            bail!("run this as the worker's user, whose id is {owner}");
        }
        let machine = self.find(name)?;
        let alone = machine.take().await?;
        Ok((machine, alone))
    }

    fn check_idle(machine: &Machine, tenants: &[(String, Notes)], force: bool) -> Result<()> {
        let awake = tenants.iter().filter(|(_, notes)| is_in_use(notes) && machine.is_running());
        let awake: Vec<_> = awake.filter_map(|(_, notes)| notes.read(Note::Name)).collect();
        ensure!(
            force || awake.is_empty(),
            "these are awake: {}. With --force, what runs in them is interrupted",
            awake.join(", ")
        );
        Ok(())
    }

    /// Checks its disk, in the guest, and grows it to the profile's size. Returns what the check said.
    pub async fn repair(&self, name: &str, force: bool) -> Result<String> {
        let (machine, _alone) = self.take(name).await?;
        let wanted = self.as_recorded(&machine)?;
        Self::check_idle(&machine, &self.tenants(&machine), force)?;
        machine.shut_down().await;
        let disk = File::options().write(true).open(machine.disk());
        let disk = disk.context("its disk cannot be opened; restore it, or run `toolyard vm reset --all`")?;
        disk.set_len(disk.metadata()?.len().max(wanted.profile.vm.disk()))?;
        let report = within(REPAIR_WITHIN, self.wake(&machine, &wanted).await?.client().repair(Empty {})).await;
        machine.shut_down().await;
        let report = report?;
        ensure!(
            report.is_sound,
            "its disk could not be mended; restore it, or run `toolyard vm reset --all`. The check said: {:?}",
            report.output
        );
        Ok(report.output)
    }

    /// Moves it to its profile's newest image, which it returns. Files and homes are kept, and installed packages are not.
    pub async fn rebuild(&self, name: &str, force: bool) -> Result<String> {
        let (machine, _alone) = self.take(name).await?;
        let (mut wanted, tenants) = (self.as_recorded(&machine)?, self.tenants(&machine));
        Self::check_idle(&machine, &tenants, force)?;
        wanted.record.image = self.images.resolve(wanted.profile.image.as_deref())?;
        self.images.open(&wanted.record.image)?;
        machine.shut_down().await;
        for (_, notes) in &tenants {
            notes.write(Note::Layer, &uuid::Uuid::new_v4().simple().to_string())?;
        }
        machine.set_record(&wanted.record)?;
        Ok(wanted.record.image)
    }

    /// Empties one workspace, named by its name or id, or else all, and returns their names. Unless `is_meant`, it
    /// changes nothing.
    pub async fn reset(&self, name: &str, workspace: Option<&str>, force: bool, is_meant: bool) -> Result<Vec<String>> {
        let (machine, _alone) = self.take(name).await?;
        let mut tenants = self.tenants(&machine);
        if let Some(wanted) = workspace {
            tenants.retain(|(id, notes)| id == wanted || notes.read(Note::Name).as_deref() == Some(wanted));
            let count = tenants.len();
            ensure!(
                count == 1,
                "{count} of its workspaces are called {wanted:?}; `toolyard vm show` has their names and ids"
            );
        }
        let names = tenants.iter().filter_map(|(_, notes)| notes.read(Note::Name)).collect();
        if !is_meant {
            return Ok(names);
        }
        Self::check_idle(&machine, &tenants, force)?;
        for (_, notes) in &tenants {
            notes.write(Note::WasReset, "")?;
            notes.clear(Note::LastSeen);
        }
        if workspace.is_none() {
            machine.end(machine.run()).await;
            ensure!(!machine.is_running(), "it cannot be ended from here; run this where its executor runs");
            sys::remove_tree(&machine.folder)?;
            return Ok(names);
        }
        let was_running = machine.is_running();
        let deleted = self.delete_files(&machine, &tenants[0].0).await;
        if !was_running {
            machine.shut_down().await;
        }
        deleted.map(|()| names)
    }

    /// Each image, with the VMs that are on it.
    pub fn image_list(&self) -> Vec<Value> {
        let machines = self.list();
        let row = |image: String| {
            let users: Vec<_> = machines.iter().filter(|vm| vm["image"] == image).map(|vm| &vm["name"]).collect();
            json!({ "image": image, "size_mib": self.images.size(&image) >> 20, "vms": users })
        };
        self.images.list().into_iter().map(row).collect()
    }

    /// Deletes the versions that are not the newest of their name, and that no VM or profile of this site has.
    pub fn prune_images(&self) -> Result<Vec<String>> {
        let mut kept: Vec<_> = self.settings.profiles().into_iter().filter_map(|(_, profile)| profile.image).collect();
        for machine in self.machines() {
            kept.extend(machine.record()?.map(|record| record.image));
        }
        let mut images = self.images.list();
        images.retain(|image| {
            !kept.contains(image) && self.images.resolve(image.split(':').next()).is_ok_and(|newest| newest != *image)
        });
        images.iter().try_for_each(|image| self.images.remove(image))?;
        Ok(images)
    }
}
