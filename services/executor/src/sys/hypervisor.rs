//! What running VMs asks of the machine.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use command_fds::{CommandFdExt, FdMapping};
use nix::unistd::geteuid;

const KVM: &str = "/dev/kvm";

#[derive(Clone, Copy)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
}

/// Whom a root worker runs QEMU as: that user, in the group of KVM's device. `None` for any other worker.
pub fn account_for_qemu(uid: u32) -> Option<Account> {
    let group = fs::metadata(KVM).map(|device| device.gid()).ok().filter(|gid| *gid != 0);
    geteuid().is_root().then(|| Account { uid, gid: group.unwrap_or(uid) })
}

/// Whether QEMU, run as `account` or else as this process's user, could use KVM.
pub fn check_kvm(account: Option<Account>) -> io::Result<()> {
    let device = fs::metadata(KVM)?;
    if device.rdev() != nix::sys::stat::makedev(10, 232) {
        return Err(io::Error::other("it is another device"));
    }
    if let Some(Account { uid, gid }) = account {
        let needed = if device.uid() == uid {
            0o600
        } else if device.gid() == gid {
            0o060
        } else {
            0o006
        };
        if device.mode() & needed != needed {
            return Err(io::Error::other(
                "only root may open it, and QEMU is not run as root; give it a group and mode 660",
            ));
        }
    }
    File::options().read(true).write(true).open(KVM).map(drop)
}

/// Also where only root's `PATH` would look.
pub fn find_system_program(name: &str) -> Option<PathBuf> {
    which::which(name).or_else(|_| which::which_in(name, Some(super::DEFAULT_PATH), "/")).ok()
}

/// A command for a program that outlives this one, and that no signal for this one's group reaches.
pub fn detached(program: &Path, account: Option<Account>, leaves_unit: bool) -> Command {
    let mut command = match super::outside_this_unit(program, account).filter(|_| leaves_unit) {
        Some(command) => command.into_std(),
        None => {
            let mut command = Command::new(program);
            if let Some(Account { uid, gid }) = account {
                command.uid(uid).gid(gid);
            }
            command.env_clear();
            command
        }
    };
    command.current_dir("/").process_group(0);
    command
}

/// Files for a program that could not open them itself.
#[derive(Default)]
pub struct Handed(Vec<FdMapping>);

impl Handed {
    /// The number that the program will have it under.
    pub fn add(&mut self, file: impl Into<OwnedFd>) -> i32 {
        let child_fd = self.0.last().map_or(3, |last| last.child_fd + 1);
        self.0.push(FdMapping { parent_fd: file.into(), child_fd });
        child_fd
    }

    /// For a program that wants a path. Opening that checks the file's own mode, but no folder's.
    pub fn add_by_path(&mut self, file: File) -> String {
        format!("/proc/self/fd/{}", self.add(file))
    }

    pub fn give_to(self, command: &mut Command) -> io::Result<()> {
        command.fd_mappings(self.0).map(drop).map_err(io::Error::other)
    }
}

/// One with no name, which anyone who is handed it can read.
pub fn readable_temporary(folder: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(folder)?;
    file.set_permissions(fs::Permissions::from_mode(0o644))?;
    Ok(file)
}

/// Goes through a descriptor, because a socket's path may be only about 100 bytes long.
pub fn listen(folder: &Path, socket: &str) -> io::Result<UnixListener> {
    let _ = fs::remove_file(folder.join(socket));
    let folder = File::open(folder)?;
    UnixListener::bind(format!("/proc/self/fd/{}/{socket}", folder.as_raw_fd()))
}

/// Whether the id is still of the process that was given this argument.
pub fn was_started_with(pid: u32, argument: &str) -> bool {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split(|byte| *byte == 0).any(|given| given == argument.as_bytes())
}

/// It changes whenever the file does, and nobody can set it back.
pub fn stamp(file: &File) -> io::Result<[u64; 5]> {
    let it = file.metadata()?;
    Ok([it.dev(), it.ino(), it.len(), it.ctime().cast_unsigned(), it.ctime_nsec().cast_unsigned()])
}

/// What a sparse file really takes.
pub fn bytes_on_disk(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |file| file.blocks() * 512)
}

/// The owner's id, if that is not this process's user.
pub fn other_owner(path: &Path) -> Option<u32> {
    fs::metadata(path).ok().map(|found| found.uid()).filter(|uid| *uid != geteuid().as_raw())
}

/// The bytes that the machine, or this container, has in all; and those that the machine could give now.
pub fn memory() -> io::Result<(u64, u64)> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let bytes = |name: &str| {
        let kib = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
        kib.map(|kib| kib << 10).ok_or_else(|| io::Error::other(format!("/proc/meminfo has no {name}")))
    };
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    Ok((limits.fold(bytes("MemTotal:")?, u64::min), bytes("MemAvailable:")?))
}
