//! Operating-system calls.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::alarm;
use tokio::process::{Child, Command};

pub type Channel = tokio::net::UnixStream;

/// Starts this very program, even if its file has been replaced. They talk over its stdin, both ways, since a library
/// may print to stdout.
pub fn start_self(arguments: &[&str]) -> io::Result<(Child, Channel)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = Command::new("/proc/self/exe");
    // In a group of its own, so that Ctrl-C does not pass for a parser's crash.
    command.arg0("toolyard").args(arguments).env_clear().current_dir("/").process_group(0).kill_on_drop(true);
    let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok((child, Channel::from_std(ours)?))
}

pub fn channel_to_parent() -> io::Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Bounds this process's memory and, where the kernel has Landlock, takes away files and TCP.
pub fn confine(memory_bytes: u64) -> anyhow::Result<()> {
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // It fails only under a limit that is lower already.
    let _ = setrlimit(Resource::RLIMIT_DATA, memory_bytes, memory_bytes);
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let rules = Ruleset::default().handle_access(AccessFs::from_all(ABI::V4))?;
    rules.handle_access(AccessNet::from_all(ABI::V4))?.create()?.restrict_self()?;
    Ok(())
}

/// Ends this process unless `work` returns in time, whatever has become of its parent.
pub fn within<T>(seconds: u32, work: impl FnOnce() -> T) -> T {
    alarm::set(seconds);
    let done = work();
    alarm::cancel();
    done
}
