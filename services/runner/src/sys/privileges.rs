//! Giving up root in a sandbox, and taking it back for one step where the profile allows that.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, getegid, geteuid, getresuid, setgroups, setresgid, setresuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

pub fn host_name() -> String {
    nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

pub fn owner_of(path: &Path) -> io::Result<(u32, u32)> {
    fs::metadata(path).map(|found| (found.uid(), found.gid()))
}

/// Makes the folder, and all in it, the user's. A folder that is theirs already is not looked into.
pub fn give(folder: &Path, uid: u32, gid: u32) -> io::Result<()> {
    if owner_of(folder)?.0 == uid {
        return Ok(());
    }
    let mut walk = ignore::WalkBuilder::new(folder);
    let contents = walk.standard_filters(false).same_file_system(true).build().flatten().skip(1);
    // The folder itself last, so that an interrupted start begins again.
    for path in contents.map(ignore::DirEntry::into_path).chain([folder.to_owned()]) {
        match std::os::unix::fs::lchown(path, Some(uid), Some(gid)) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => break,
            changed => changed?,
        }
    }
    Ok(())
}

/// The executor may be any user. The folders on the way are what keeps others out.
pub fn listen_for_anyone(path: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    // gVisor does not let a socket's mode be changed afterwards.
    let usual = umask(Mode::empty());
    let listener = UnixListener::bind(path);
    umask(usual);
    let listener = listener?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// With `keep_root` the saved user id stays 0. Commands do not inherit that, nor any capability.
pub fn drop_privileges(uid: u32, gid: u32, groups: &[u32], keep_root: bool) -> io::Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let unwanted = if keep_root { CapabilitySet::SETPCAP } else { CapabilitySet::all() };
    let held = thread::capabilities(None)?.permitted;
    (held & unwanted).iter().try_for_each(thread::remove_capability_from_bounding_set)?;
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    setgroups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, if keep_root { Uid::from_raw(0) } else { uid })?;
    let CapabilitySets { effective, permitted, .. } = thread::capabilities(None)?;
    let inheritable = CapabilitySet::empty();
    let kept = CapabilitySets { effective: effective - unwanted, permitted: permitted - unwanted, inheritable };
    Ok(thread::set_capabilities(None, kept)?)
}

pub fn can_become_root() -> bool {
    getresuid().is_ok_and(|ids| ids.saved.is_root() && !ids.effective.is_root())
}

/// Runs `step` with this thread, and no other, as root.
pub fn as_root<T>(step: impl FnOnce() -> T) -> io::Result<T> {
    let (uid, gid) = (thread::Uid::from_raw(geteuid().as_raw()), thread::Gid::from_raw(getegid().as_raw()));
    thread::set_thread_res_uid(thread::Uid::ROOT, thread::Uid::ROOT, None)?;
    let done = thread::set_thread_res_gid(thread::Gid::ROOT, thread::Gid::ROOT, None).map(|()| step());
    let back = thread::set_thread_res_gid(gid, gid, None).and(thread::set_thread_res_uid(uid, uid, None));
    // Going on would run everyone's commands as root. A change of user also resets the other flag.
    if back.is_err() || nix::sys::prctl::set_dumpable(false).is_err() {
        std::process::abort();
    }
    Ok(done?)
}

/// Enters a network namespace with nothing in it, as the same user.
#[expect(unsafe_code, reason = "unshare can split a process's table of descriptors")]
pub fn leave_network() -> io::Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    // SAFETY: these flags leave the descriptors alone.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)? };
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}
