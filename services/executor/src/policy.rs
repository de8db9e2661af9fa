//! What this worker's settings let run. An allowlist is a guard against slips, not a boundary: it has `bash` on it.

use std::path::Path;
use std::sync::Arc;

use toolyard_catalog::command::{self, program_name};
use toolyard_catalog::{Code, Failure, access};
use toolyard_common::settings::{Backend, Settings};
use toolyard_proto::v1::CommandSpec;

use crate::Worker;
use crate::backend::Isolation;
use crate::workspace::{Workspace, not_held};

const DEFAULT_ALLOWLIST: &[&str] =
    &["bash", "sh", "git", "gh", "node", "npm", "npx", "python", "python3", "pip", "pip3", "rg", "curl"];

pub struct Policy {
    host_exec: bool,
    pub host_allowlist: Vec<String>,
    pub workspace_allowlist: Vec<String>,
}

impl Policy {
    pub fn of(settings: &Settings) -> Self {
        let host_allowlist = if settings.host_allowlist_replace && !settings.host_allowlist.is_empty() {
            names(settings.host_allowlist.iter().map(String::as_str))
        } else {
            let added = settings.host_allowlist.iter().chain(&settings.host_allowlist_extra).map(String::as_str);
            names(DEFAULT_ALLOWLIST.iter().copied().chain(added))
        };
        let workspace_allowlist = match settings.devbox_allowlist.as_slice() {
            [] => host_allowlist.clone(),
            own => names(own.iter().map(String::as_str)),
        };
        Self { host_exec: settings.host_exec, host_allowlist, workspace_allowlist }
    }

    /// Writing a file on the host is as good as running a command there, so one switch covers both.
    pub fn allow_change(&self, workspace: &Workspace) -> Result<(), Failure> {
        if !self.host_exec && workspace.runtime()?.profile.backend == Backend::Host {
            let message = "This worker runs no commands and writes no files on its host (ENABLE_HOST_EXEC=false).";
            return Err(Failure::new(Code::HostExecDisabled, message));
        }
        Ok(())
    }

    fn allow_program(&self, workspace: &Workspace, spec: &CommandSpec) -> Result<(), Failure> {
        self.allow_change(workspace)?;
        let (allowed, shell_tool) = if workspace.facts.host_seat {
            (&self.host_allowlist, "host_exec")
        } else {
            (&self.workspace_allowlist, "devbox_exec")
        };
        if spec.program.is_empty() || allowed.contains(&spec.program) {
            return Ok(());
        }
        let message =
            format!("{} is not on the allowlist ({}). Run it with {shell_tool}.", spec.program, allowed.join(", "));
        Err(Failure::new(Code::ProgramNotAllowed, message))
    }
}

impl Worker {
    /// Only the settings: a quota or a short disk must not keep a finished task's branch from being saved.
    pub fn allow_script(&self, workspace: &Workspace, spec: &CommandSpec) -> Result<(), Failure> {
        self.policy.allow_program(workspace, spec)?;
        workspace.check_isolation()?;
        allow_user(workspace, spec)
    }

    /// The job that froze the workspace may have ended since the last sync.
    pub async fn check_thawed(self: &Arc<Self>, workspace: &Workspace) -> Result<(), Failure> {
        if workspace.is_frozen() && (Box::pin(self.sync()).await.is_err() || workspace.is_frozen()) {
            return Err(if workspace.lost.is_cancelled() { not_held() } else { access::frozen() });
        }
        Ok(())
    }

    /// The settings, the disk and the workspace's quota.
    pub async fn allow_command(self: &Arc<Self>, workspace: &Workspace, spec: &CommandSpec) -> Result<(), Failure> {
        self.allow_script(workspace, spec)?;
        self.check_thawed(workspace).await?;
        let main_folder = self.settings.main_folder();
        if !spec.main_folder.is_empty()
            && main_folder != Path::new(&spec.main_folder)
            && (workspace.facts.host_seat || workspace.facts.is_operators_default())
        {
            let (was, is) = (&spec.main_folder, main_folder.display());
            let message =
                format!("The job was queued for {was}, but HOST_WORKSPACE_PATH is now {is}, so it was not run.");
            return Err(Failure::new(Code::WorkspaceUnavailable, message));
        }
        let (pressure, free_bytes) = self.disk.state();
        command::fits_disk(spec, pressure, free_bytes)?;
        if self.quota(workspace).is_some() && !command::needs_no_space(spec) {
            self.allow_growth(workspace, 0).await?;
        }
        Ok(())
    }
}

/// A guest was let into one workspace, and not into all that are in its VM.
fn allow_user(workspace: &Workspace, spec: &CommandSpec) -> Result<(), Failure> {
    let is_guests = !spec.owner.is_empty() && spec.owner != workspace.owner().to_string();
    if is_guests && spec.wants_root() && workspace.isolation().is_some_and(Isolation::root_reaches_neighbours) {
        let message = "Only its owner can be root in a workspace that is in a VM. Leave `user` out, or ask them.";
        return Err(Failure::new(Code::NotPermitted, message));
    }
    Ok(())
}

fn names<'a>(programs: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut names: Vec<_> = programs.map(program_name).collect();
    names.sort();
    names.dedup();
    names
}
