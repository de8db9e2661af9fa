//! `host_status`, and this executor's part of `devbox_status`. Neither starts a process.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use toolyard_catalog::{Failure, JsonObject, Reply, excerpt, object};
use toolyard_proto::millis;
use toolyard_proto::v1::DiskPressure;

use crate::admission::Load;
use crate::backend::Purpose;
use crate::workspace::Workspace;
use crate::{Worker, sys};

const NO_ISOLATION: &str = "Commands run as the worker's user, with no isolation.";

pub fn host_status(worker: &Worker) -> Reply {
    let host = &worker.backends.host;
    let data = object! {
        "enabled": worker.settings.host_exec,
        "platform": sys::PLATFORM,
        "platformDisplayName": sys::PLATFORM_DISPLAY_NAME,
        "shell": host.shell,
        "defaultWorkdir": host.default_workdir().to_string_lossy(),
        "allowlist": worker.policy.host_allowlist,
        "resolvedNodeExe": null,
        "powerShellExe": null,
        "powerShellFallbackExe": null,
        "powerShellFallbackEnabled": null,
        "windowsHostExecDefaultsToAdmin": null,
        "allowWindowsHostExecUac": null,
    };
    let state = if worker.settings.host_exec {
        format!("on. {NO_ISOLATION}")
    } else {
        "off (ENABLE_HOST_EXEC=false).".to_owned()
    };
    Reply::new(format!("Host commands at the site {} are {state}", worker.site.id), data)
}

/// What the lifecycle tools and `devbox_status` all say.
pub async fn runtime(worker: &Worker, workspace: &Workspace) -> Result<JsonObject, Failure> {
    let runtime = workspace.runtime()?;
    let config = runtime.backend.runner_config(&workspace.facts, &runtime.profile);
    let mut data = object! {
        "mode": runtime.backend.name(),
        "exists": true,
        "running": true,
        "status": "ready",
        "name": format!("{}-{}-runtime", sys::PLATFORM, runtime.backend.name()),
        "site": worker.site.id.as_str(),
        "profile": workspace.facts.profile,
        "workspacePath": config.root,
        "platform": sys::PLATFORM,
        "hostDefaultWorkdir": worker.backends.host.default_workdir().to_string_lossy(),
        "hostShell": config.shell,
        "hostShellFallback": null,
        "executor": worker.id.to_string(),
    };
    if let Some(isolation) = workspace.isolation() {
        let (profile, link) = (&runtime.profile, workspace.main.open_link());
        data.extend(
            isolation.describe(&workspace.facts).await.map_err(|error| workspace.unavailable(&format!("{error:#}")))?,
        );
        data.extend(object! {
            "hostDefaultWorkdir": null,
            "hostShell": link.as_ref().map(|link| excerpt(&link.info.shell, 200)),
            "user": link.as_ref().map(|link| excerpt(&link.info.user, 60)),
            "rootAllowed": profile.allows_root(),
            "network": format!("{:?}", profile.network()).to_lowercase(),
        });
    }
    Ok(data)
}

pub async fn workspace_status(worker: &Worker, workspace: &Workspace) -> Result<Reply, Failure> {
    let mut data = runtime(worker, workspace).await?;
    let (path, versions) = (data["workspacePath"].as_str().unwrap_or_default().to_owned(), workspace.seen.versions());
    let (size, quota) = (workspace.seen.size(), worker.quota(workspace));
    let warnings = [
        (worker.disk.state().0 != DiskPressure::Normal, "disk-pressure"),
        (quota.is_some() && size > quota, "workspace-over-quota"),
        (worker.draining.load(Ordering::Relaxed), "site-draining"),
    ];
    let warnings: Vec<_> = warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning).collect();
    data.entry("hostWorkspacePath").or_insert(path.as_str().into());
    data.extend(object! {
        "devboxWorkspacePath": path,
        "workspaceBytes": size,
        "workspaceQuotaBytes": quota,
        "hostExecEnabled": worker.settings.host_exec,
        "allowlist": worker.policy.workspace_allowlist,
        "execution": execution(&worker.admission.load()),
        "warmSandboxes": worker.code.report(),
        "executionStore": worker.disk.report(),
        "operationalWarnings": warnings,
        "versionsCached": versions.is_some(),
        "versions": versions.unwrap_or_default(),
    });
    let state = match (workspace.isolation(), data["running"] == true) {
        (None, _) => format!("is ready in {path}. {NO_ISOLATION}"),
        (Some(isolation), true) => format!("is ready in {path}, in {}.", isolation.place()),
        (Some(_), false) => format!("is asleep. The next call wakes it, with its files in {path}."),
    };
    let mut reply = Reply::new(format!("The workspace {:?} {state}", workspace.name()), data);
    if let Err(refusal) = workspace.check_isolation() {
        reply.note(&refusal.message.replacen("Nothing was done", "It takes no work", 1));
    }
    if let Some(cause) = workspace.hold_up(&Purpose::Main).await.filter(|_| reply.data["status"] == "starting") {
        reply.summary = format!("The workspace {:?} has not started, as {cause}.", workspace.name());
    }
    if workspace.isolation().is_some() && workspace.runtime()?.profile.allows_root() {
        reply.note("To install packages, run apt-get with user \"root\".");
    }
    if !warnings.is_empty() {
        reply.note(&format!("Warnings: {}.", warnings.join(", ")));
    }
    Ok(reply)
}

fn execution(load: &Load) -> Value {
    let capacity = &load.capacity;
    let by_class: JsonObject =
        load.queued.iter().map(|(class, count)| (class.name().to_owned(), (*count).into())).collect();
    json!({
        "max_concurrent": capacity.slots,
        "reserved_interactive": capacity.reserved_interactive,
        "heavy_capacity": capacity.heavy_slots,
        "io_heavy_capacity": capacity.io_heavy_slots,
        "background_priority_age_ms": millis(capacity.ageing),
        "background_capacity": capacity.background_slots(),
        "watch_capacity": capacity.watch_slots,
        "occupied": load.slots.len(),
        "occupied_slots": load.slots,
        "watch_occupied": load.watch_slots.len(),
        "watch_slots": load.watch_slots,
        "global_queued": load.queued.iter().map(|(_, count)| count).sum::<usize>(),
        "global_queued_by_class": by_class,
        "local_process": null,
    })
}
