//! Makes a berth's world out of the image and the workspace's folders, and then is its runner.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use prost::Message;
use toolyard_proto::v1::BerthSpec;

use super::{BASE, disk};
use crate::sys::{self, MountFlags};

/// What it prints, and nothing else, once the runner listens.
pub const READY: &str = "ready";
pub const EXIT_IF_FILES_ARE_GONE: u8 = 44;

const ROOT: &str = "/berth";
const DEVICES: [(&str, u64, u64); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];

/// The spec's `layer` is a path by now.
pub fn run(cgroup: &Path, spec: &str) -> Result<ExitCode> {
    let spec = BerthSpec::decode(hex::decode(spec)?.as_slice())?;
    let stored = Some(disk::workspace(&spec.workspace)).filter(|_| !spec.workspace.is_empty());
    if stored.is_some() && !disk::has(&spec.workspace)? {
        if !spec.may_create {
            return Ok(EXIT_IF_FILES_ARE_GONE.into());
        }
        create(&spec.workspace).context("cannot make its folders")?;
    }
    fs::write(cgroup.join("cgroup.procs"), "0")?;
    sys::stand_alone(if stored.is_some() { "workspace" } else { "sandbox" })?;
    furnish(&spec, stored.as_deref())?;
    sys::enter_root(ROOT.as_ref())?;

    let mut arguments = vec!["", "--in-guest", "--state-dir", "/.toolyard/state", "--build", &spec.build];
    arguments.extend(["--user", &spec.user, "--own", &spec.folder]);
    arguments.extend(stored.iter().flat_map(|_| ["--home", &spec.home, "--own", &spec.home]));
    arguments.extend(spec.keep_root.then_some("--keep-root"));
    let announce = || {
        write!(std::io::stdout(), "{READY}").and_then(|()| std::io::stdout().flush())?;
        sys::close_output()
    };
    crate::run_and_announce(crate::Options::try_parse_from(arguments)?, announce).map(|()| ExitCode::SUCCESS)
}

/// A read-only berth may be doing the same at this moment.
fn create(workspace: &str) -> std::io::Result<()> {
    let staged = disk::scratch();
    disk::KEPT.iter().try_for_each(|part| fs::create_dir_all(staged.join(part)))?;
    disk::install(&staged, workspace)
        .or_else(|error| if disk::workspace(workspace).is_dir() { Ok(()) } else { Err(error) })
}

fn furnish(spec: &BerthSpec, stored: Option<&Path>) -> Result<()> {
    let inside = |path: &str| Path::new(ROOT).join(path.trim_start_matches('/'));
    let (layer, plain) = (&spec.layer, MountFlags::MS_NOSUID | MountFlags::MS_NODEV);
    ["upper", "work"].iter().try_for_each(|part| fs::create_dir_all(format!("{layer}/{part}")))?;
    // Without `redirect_dir`, a folder of the image cannot be renamed.
    let layers = format!("lowerdir={BASE},upperdir={layer}/upper,workdir={layer}/work,redirect_dir=on");
    // Or the end of each read-only command would wait until the whole disk is written out.
    let layers = if spec.read_only { layers + ",volatile" } else { layers };
    sys::mount("overlay", "root", ROOT, MountFlags::MS_NOATIME, &layers)?;
    sys::mount("proc", "proc", inside("proc"), plain, "")?;
    sys::mount("sysfs", "sys", inside("sys"), plain, "")?;
    sys::mount("cgroup2", "cgroup", inside("sys/fs/cgroup"), plain, "")?;

    let devices = inside("dev");
    sys::mount("tmpfs", "dev", &devices, MountFlags::MS_NOSUID, "mode=755,size=1m")?;
    DEVICES.iter().try_for_each(|(name, major, minor)| sys::make_device(&devices.join(name), *major, *minor))?;
    DEVICE_LINKS.iter().try_for_each(|(name, target)| sys::make_link(target, &devices.join(name)))?;
    sys::mount("devpts", "pts", devices.join("pts"), MountFlags::MS_NOSUID, "ptmxmode=666,mode=620,gid=5")?;

    let scratch = |path: &str, mode: &str, bytes: u64| {
        sys::mount("tmpfs", "scratch", inside(path), plain, &format!("mode={mode},size={bytes}"))
    };
    scratch("dev/shm", "1777", spec.scratch_bytes / 4)?;
    scratch("tmp", "1777", spec.scratch_bytes)?;
    let Some(stored) = stored else { return scratch(&spec.folder, "755", spec.scratch_bytes) };
    for (part, path) in disk::KEPT.iter().zip([&spec.folder, &spec.home]) {
        sys::bind(&stored.join(part), &inside(path), spec.read_only)?;
    }
    Ok(())
}
