//! `host_status`, and this executor's part of `devbox_status`. Neither starts a process.

use serde_json::{Value, json};
use toolyard_catalog::{Failure, JsonObject, Reply, object, timestamp};
use toolyard_proto::millis;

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

pub fn workspace_status(worker: &Worker, workspace: &Workspace) -> Result<Reply, Failure> {
    let (host, runtime) = (&worker.backends.host, workspace.runtime()?);
    let config = runtime.backend.runner_config(&workspace.facts, &runtime.profile);
    let data = object! {
        "mode": runtime.backend.name(),
        "exists": true,
        "running": true,
        "status": "ready",
        "name": format!("{}-{}-runtime", sys::PLATFORM, runtime.backend.name()),
        "site": worker.site.id.as_str(),
        "profile": workspace.facts.profile,
        "workspacePath": config.root,
        "platform": sys::PLATFORM,
        "hostDefaultWorkdir": host.default_workdir().to_string_lossy(),
        "hostShell": config.shell,
        "hostWorkspacePath": config.root,
        "devboxWorkspacePath": config.root,
        "hostExecEnabled": worker.settings.host_exec,
        "allowlist": worker.policy.workspace_allowlist,
        "execution": execution(&worker.admission.load()),
        "executionStore": disk(worker),
    };
    Ok(Reply::new(
        format!("The workspace {:?} is ready in {}. {NO_ISOLATION}", workspace.facts.name, config.root),
        data,
    ))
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

fn disk(worker: &Worker) -> Value {
    let space = sys::disk_space(&worker.settings.data_dir);
    json!({
        "ok": space.is_ok(),
        "sampledAtUtc": timestamp(std::time::SystemTime::now()),
        "freeBytes": space.as_ref().ok().map(|(free, _)| free),
        "totalBytes": space.as_ref().ok().map(|(_, total)| total),
        "error": space.err().map(|error| error.to_string()),
    })
}
