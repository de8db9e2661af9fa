//! The VM's own disk. What is on it is stored data:
//!
//! ```text
//! workspaces/ID/files, home
//! workspaces/ID/layers/NAME/upper, work    changes to the image
//! scratch/                                 emptied at each boot
//! ```

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::sys::{self, MountFlags};

pub const DEVICE: &str = "/dev/vdb";
const DATA: &str = "/data";
const SCRATCH: &str = "/data/scratch";

const DAMAGED: &str = "the disk is damaged; `toolyard vm repair` may mend it";

/// The parts of a workspace that outlast its layers.
pub const KEPT: [&str; 2] = ["files", "home"];

pub fn mount(has_disk: bool) -> Result<()> {
    if has_disk {
        // What programs write reaches the disk within seconds, rather than half a minute.
        for setting in ["dirty_expire_centisecs", "dirty_writeback_centisecs"] {
            fs::write(format!("/proc/sys/vm/{setting}"), "100")?;
        }
        // A sparse file is all zeroes already, and shrinks again by `discard`.
        let options = "commit=1,discard,noinit_itable,no_prefetch_block_bitmaps,errors=remount-ro";
        sys::mount("ext4", DEVICE, DATA, MountFlags::MS_NOATIME, options).context(DAMAGED)?;
    } else {
        sys::mount("tmpfs", "data", DATA, MountFlags::empty(), "")?;
    }
    fs::create_dir_all(SCRATCH)?;
    fs::read_dir(SCRATCH)?.flatten().for_each(|entry| delete_later(entry.path()));
    Ok(())
}

pub fn unmount() {
    // It is busy while something is being deleted, and then at least its journal is written out.
    if sys::unmount(DATA).is_err() {
        let _ = sys::mount("ext4", DEVICE, DATA, MountFlags::MS_REMOUNT | MountFlags::MS_RDONLY, "");
    }
}

pub fn workspace(id: &str) -> PathBuf {
    Path::new(DATA).join("workspaces").join(id)
}

/// A folder that cannot be read is not taken for one that is gone.
pub fn has(workspace_id: &str) -> Result<bool> {
    workspace(workspace_id).try_exists().context(DAMAGED)
}

pub fn layers(workspace_id: &str) -> PathBuf {
    workspace(workspace_id).join("layers")
}

/// A name that is not taken.
pub fn scratch() -> PathBuf {
    Path::new(SCRATCH).join(uuid::Uuid::new_v4().to_string())
}

/// Makes `staged`, which has the kept parts, a workspace's in one lasting step.
pub fn install(staged: &Path, workspace_id: &str) -> io::Result<()> {
    let (folder, all) = (workspace(workspace_id), workspace(""));
    fs::create_dir_all(&all)?;
    fs::rename(staged, folder)?;
    fs::File::open(all)?.sync_all()
}

/// Gone at once. Its space comes back later.
pub fn delete(folder: &Path) -> io::Result<()> {
    let moved = scratch();
    match fs::rename(folder, &moved) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Err(error) if error.kind() == io::ErrorKind::StorageFull => fs::remove_dir_all(folder)?,
        renamed => renamed?,
    }
    fs::File::open(SCRATCH)?.sync_all()?;
    delete_later(moved);
    Ok(())
}

fn delete_later(folder: PathBuf) {
    let _ = std::thread::Builder::new().spawn(|| fs::remove_dir_all(folder));
}

pub fn keep_only_layer(workspace_id: &str, name: &str) -> io::Result<()> {
    let layers = fs::read_dir(layers(workspace_id)).into_iter().flatten().flatten();
    layers.filter(|layer| layer.file_name() != name).try_for_each(|layer| delete(&layer.path()))
}
