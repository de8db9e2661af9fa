//! The runner's socket in a pod, and the processes that the kubelet starts beside the runner.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use nix::sys::signal::{SigSet, Signal};

/// It is no file, so no command can delete it, and it belongs to the pod's network namespace.
fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("toolyard-runner")
}

pub fn listen_in_pod() -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&address()?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn connect_in_pod() -> io::Result<UnixStream> {
    UnixStream::connect_addr(&address()?)
}

/// What the kubelet starts has no parent in the pod. gVisor names the asking process itself, and so tells nothing.
pub fn comes_from_a_command(caller: &tokio::net::UnixStream) -> bool {
    let pid = caller.peer_cred().ok().and_then(|peer| u32::try_from(peer.pid()?).ok());
    pid.filter(|pid| ![0, std::process::id()].contains(pid)).is_some_and(|pid| super::parent_of(pid) != Some(0))
}

/// So that an agent's `pkill` or debugger does not cut the link by accident.
pub fn stand_apart() -> io::Result<()> {
    nix::sys::prctl::set_dumpable(false)?;
    Ok(SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]).thread_block()?)
}

#[expect(unsafe_code, reason = "nix has no real-time signals")]
pub fn ask_runner_to_stop() -> io::Result<()> {
    // SAFETY: the call takes two integers.
    let sent = unsafe { libc::kill(1, toolyard_proto::SANDBOX_STOP_SIGNAL) };
    Ok(nix::errno::Errno::result(sent).map(drop)?)
}

/// Without the line buffer of `std::io::stdout`, which would split and hold back binary data.
pub fn raw_stdout() -> io::Result<std::fs::File> {
    Ok(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?.into())
}
