//! Pseudo-terminals.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, Winsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Our side. Dropping it hangs up.
pub struct Pty(AsyncFd<PtyMaster>);

impl Pty {
    /// Makes one, in which `command` will lead a session.
    #[expect(unsafe_code, reason = "a controlling terminal can only be taken between fork and exec")]
    pub fn open_for(command: &mut Command, rows: u16, cols: u16) -> io::Result<Self> {
        let ours = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        grantpt(&ours).and_then(|()| unlockpt(&ours))?;
        let theirs = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&ours)?)?;
        termios::tcsetwinsize(&theirs, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })?;
        let mut modes = termios::tcgetattr(&theirs)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        let lead_a_session = || {
            rustix::process::setsid()?;
            // A server that was started in the background or by nohup ignores these, and so would the program.
            for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTSTP] {
                // SAFETY: the default action runs none of our code.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the hook makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(lead_a_session) };
        // SAFETY: it owns the descriptor, and never gives another.
        Ok(Self(unsafe { AsyncFd::register(ours) }?))
    }

    /// Fails once no program has the terminal open.
    pub async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.async_io(Interest::READABLE, |mut pty| pty.read(buffer)).await
    }

    /// Takes what fits now.
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_ref().write(bytes)
    }

    /// As at a prompt for a password.
    pub fn hides_a_line(&self) -> bool {
        let modes = termios::tcgetattr(self.0.get_ref()).map(|modes| modes.local_modes);
        modes.is_ok_and(|modes| modes.contains(LocalModes::ICANON) && !modes.contains(LocalModes::ECHO))
    }
}
