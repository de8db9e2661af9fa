//! Deleting a workspace's files from its VM, and moving them to another.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use toolyard_proto::v1::{GuestPiece, Stored};

use super::guest::{Fault, Guest, within};
use super::hypervisor::{Hypervisor, Wanted};
use super::machine::Machine;
use crate::backend::notes::Note;
use crate::sys;

/// For each piece of a move, and for writing it all out.
const PROGRESS_WITHIN: Duration = Duration::from_mins(2);

/// A guest that trickles gets no longer.
const MOVE_WITHIN: Duration = Duration::from_hours(6);

impl Hypervisor {
    /// The VM goes with its last workspace.
    pub(super) async fn vacate(&self, machine: &Arc<Machine>, workspace_id: &str) -> Result<()> {
        let is_last = || self.tenants(machine).iter().all(|(id, _)| id == workspace_id);
        if is_last() {
            let _alone = machine.take().await?;
            if is_last() {
                machine.end(machine.run()).await;
                ensure!(!machine.is_running(), "its VM {} cannot be ended", machine.name);
                return Ok(sys::remove_tree(&machine.folder)?);
            }
        }
        let _shared = machine.share().await?;
        self.delete_files(machine, workspace_id).await
    }

    /// The caller holds the VM's lock.
    pub(super) async fn delete_files(&self, machine: &Arc<Machine>, workspace_id: &str) -> Result<()> {
        if machine.disk().exists() {
            let guest = self.wake(machine, &self.as_recorded(machine)?).await?;
            let request = Stored { workspace: workspace_id.to_owned() };
            within(machine.answer_limit() * 2, guest.client().remove(request)).await?;
        }
        Ok(())
    }

    pub(super) async fn destroy(&self, workspace_id: &str) -> Result<()> {
        let home = self.home_of(workspace_id);
        if let Some(machine) = &home {
            self.vacate(machine, workspace_id).await?;
        }
        sys::remove_tree(&self.notes(workspace_id).0)?;
        if let Some(machine) = home.filter(|machine| machine.is_running()) {
            self.shut_down_unless_needed(&machine).await;
        }
        Ok(())
    }

    /// Makes `machine`, whose lock the caller holds, the one that has the workspace's files. Another has them if the
    /// workspace has changed hands, or its profile has begun or ceased to share a VM.
    pub(super) async fn bring(&self, workspace_id: &str, machine: &Arc<Machine>, wanted: &Wanted) -> Result<()> {
        let notes = self.notes(workspace_id);
        let _turn = super::machine::lock(&notes.0.join("move.lock"), std::fs::File::try_lock).await?;
        let Some(old) = self.home_of(workspace_id).filter(|old| old.name != machine.name) else {
            return notes.write(Note::Machine, &machine.name);
        };
        let shared = old.share().await?;
        if old.disk().exists() {
            let (to, from) = (self.wake(machine, wanted).await?, self.wake(&old, &self.as_recorded(&old)?).await?);
            let copied = tokio::time::timeout(MOVE_WITHIN, copy(workspace_id, &from, &to)).await;
            match copied.unwrap_or(Err(Fault::Silent)) {
                Ok(()) | Err(Fault::NoFiles) => {}
                Err(fault) => return Err(fault).context(format!("its files cannot be moved from the VM {}", old.name)),
            }
        }
        notes.write(Note::Machine, &machine.name)?;
        drop(shared);
        // In a task of its own, since nothing will ask for it again.
        let (this, id) = (self.clone(), workspace_id.to_owned());
        let clear_up = tokio::spawn(async move {
            if let Err(error) = this.vacate(&old, &id).await {
                tracing::warn!(vm = old.name, workspace = id, "a copy of a moved workspace stays: {error:#}");
            }
            this.shut_down_unless_needed(&old).await;
        });
        let _ = tokio::time::timeout(machine.answer_limit(), clear_up).await;
        Ok(())
    }
}

/// The worker only passes the archive on.
async fn copy(workspace_id: &str, from: &Guest, to: &Guest) -> Result<(), Fault> {
    let workspace = workspace_id.to_owned();
    let mut pieces = within(PROGRESS_WITHIN, from.client().export(Stored { workspace: workspace.clone() })).await?;
    let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
    let pass_on = async move {
        let mut piece = GuestPiece { name: workspace, ..GuestPiece::default() };
        loop {
            let is_last = piece.is_last;
            if sender.send(piece).await.is_err() || is_last {
                return Ok(());
            }
            let next = tokio::time::timeout(PROGRESS_WITHIN, pieces.message()).await.map_err(|_| Fault::Silent)?;
            piece = next?.ok_or(Fault::Gone)?;
        }
    };
    let import = async { Ok(to.client().import(futures::stream::poll_fn(move |cx| receiver.poll_recv(cx))).await?) };
    tokio::try_join!(pass_on, import).map(drop)
}
