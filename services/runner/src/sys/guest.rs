//! What only the first process of a VM, and what it starts, asks of the kernel.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
pub use nix::mount::MsFlags as MountFlags;
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

const NONE: Option<&str> = None;

/// Makes the folder if there is none.
pub fn mount(kind: &str, source: &str, target: impl AsRef<Path>, flags: MountFlags, options: &str) -> Result<()> {
    let target = target.as_ref();
    let mounted = fs::create_dir_all(target)
        .and_then(|()| Ok(nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))?));
    mounted.with_context(|| format!("cannot mount {source} on {}", target.display()))
}

pub fn bind(source: &Path, target: &Path, is_read_only: bool) -> Result<()> {
    let mut flags = MountFlags::MS_BIND | MountFlags::MS_REMOUNT | MountFlags::MS_NOSUID | MountFlags::MS_NODEV;
    flags.set(MountFlags::MS_RDONLY, is_read_only);
    let bound = fs::create_dir_all(target).and_then(|()| {
        nix::mount::mount(Some(source), target, NONE, MountFlags::MS_BIND, NONE)?;
        Ok(nix::mount::mount(NONE, target, NONE, flags, NONE)?)
    });
    bound.with_context(|| format!("cannot mount {}", target.display()))
}

pub fn unmount(target: &str) -> io::Result<()> {
    Ok(nix::mount::umount(target)?)
}

pub fn sync_disk_of(path: &Path) -> io::Result<()> {
    Ok(nix::unistd::syncfs(File::open(path)?)?)
}

pub fn load_module(path: &Path) -> io::Result<()> {
    Ok(nix::kmod::finit_module(File::open(path)?, c"", nix::kmod::ModuleInitFlags::empty())?)
}

pub fn set_clock(since_epoch: Duration) -> io::Result<()> {
    Ok(nix::time::clock_settime(nix::time::ClockId::CLOCK_REALTIME, since_epoch.into())?)
}

pub fn power_off() -> ! {
    nix::unistd::sync();
    let _ = nix::sys::reboot::reboot(nix::sys::reboot::RebootMode::RB_POWER_OFF);
    std::process::exit(1)
}

/// The next process that this thread starts is the first of a new process namespace.
pub fn give_children_their_own_pids() -> io::Result<()> {
    Ok(unshare(CloneFlags::CLONE_NEWPID)?)
}

pub fn have_own_mounts() -> io::Result<()> {
    Ok(unshare(CloneFlags::CLONE_NEWNS)?)
}

/// Takes on new namespaces of all other kinds but the users', with a name and a loopback device.
pub fn stand_alone(host_name: &str) -> io::Result<()> {
    use CloneFlags as New;
    unshare(New::CLONE_NEWNS | New::CLONE_NEWNET | New::CLONE_NEWUTS | New::CLONE_NEWIPC | New::CLONE_NEWCGROUP)?;
    nix::unistd::sethostname(host_name)?;
    nix::sys::prctl::set_no_new_privs()?;
    bring_up_loopback()
}

#[expect(unsafe_code, reason = "nix does not have this request")]
fn bring_up_loopback() -> io::Result<()> {
    let (socket, mut ifr_name) = (UnixDatagram::unbound()?, [0; libc::IFNAMSIZ]);
    ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
    let ifru_flags = libc::c_short::try_from(libc::IFF_UP).map_err(io::Error::other)?;
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
    // SAFETY: the request reads one `ifreq`, which outlives the call.
    let done = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) };
    Ok(nix::errno::Errno::result(done).map(drop)?)
}

/// Moves the mount over the old root first, or no process in it could have a user namespace.
pub fn enter_root(root: &Path) -> io::Result<()> {
    std::env::set_current_dir(root)?;
    nix::mount::mount(Some("."), "/", NONE, MountFlags::MS_MOVE, NONE)?;
    std::os::unix::fs::chroot(".")?;
    std::env::set_current_dir("/")
}

pub fn make_device(path: &Path, major: u64, minor: u64) -> io::Result<()> {
    mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))?;
    super::set_mode(path, 0o666)
}

pub fn make_link(target: &str, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

/// It belongs to this network namespace, so no berth can reach it.
pub fn listen_unseen(name: &str) -> io::Result<(UnixListener, SocketAddr)> {
    let address = SocketAddr::from_abstract_name(name)?;
    Ok((UnixListener::bind_addr(&address)?, address))
}

pub fn listener_on_stdin() -> io::Result<UnixListener> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Whoever reads stdout and stderr comes to their end.
pub fn close_output() -> io::Result<()> {
    let nowhere = File::options().write(true).open("/dev/null")?;
    nix::unistd::dup2_stdout(&nowhere)?;
    Ok(nix::unistd::dup2_stderr(&nowhere)?)
}

#[expect(unsafe_code, reason = "nix has no real-time signals")]
pub fn ask_to_stop(runner: u32) {
    // SAFETY: the call takes two integers.
    unsafe { libc::kill(runner.cast_signed(), toolyard_proto::SANDBOX_STOP_SIGNAL) };
}

/// Returns only if it cannot.
pub fn become_program(command: &mut Command) -> io::Error {
    command.exec()
}
