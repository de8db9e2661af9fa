//! `host_status`, and this executor's part of `devbox_status`. Neither starts a process.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use toolyard_catalog::{Failure, JsonObject, Reply, object};
use toolyard_proto::millis;
use toolyard_proto::v1::DiskPressure;

use crate::admission::Load;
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
pub fn runtime(worker: &Worker, workspace: &Workspace) -> Result<JsonObject, Failure> {
    let runtime = workspace.runtime()?;
    let config = runtime.backend.runner_config(&workspace.facts, &runtime.profile);
    Ok(object! {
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
    })
}

pub fn workspace_status(worker: &Worker, workspace: &Workspace) -> Result<Reply, Failure> {
    let mut data = runtime(worker, workspace)?;
    let (path, versions) = (data["workspacePath"].as_str().unwrap_or_default().to_owned(), workspace.seen.versions());
    let (size, quota) = (workspace.seen.size(), worker.quota(workspace));
    let warnings = [
        (worker.disk.state().0 != DiskPressure::Normal, "disk-pressure"),
        (quota.is_some() && size > quota, "workspace-over-quota"),
        (worker.draining.load(Ordering::Relaxed), "site-draining"),
    ];
    let warnings: Vec<_> = warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning).collect();
    data.extend(object! {
        "hostWorkspacePath": path,
        "devboxWorkspacePath": path,
        "workspaceBytes": size,
        "workspaceQuotaBytes": quota,
        "hostExecEnabled": worker.settings.host_exec,
        "allowlist": worker.policy.workspace_allowlist,
        "execution": execution(&worker.admission.load()),
        "executionStore": worker.disk.report(),
        "operationalWarnings": warnings,
        "versionsCached": versions.is_some(),
        "versions": versions.unwrap_or_default(),
    });
    let mut reply =
        Reply::new(format!("The workspace {:?} is ready in {path}. {NO_ISOLATION}", workspace.name()), data);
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
