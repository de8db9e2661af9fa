//! A guest's end of a virtio-serial port.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Port {
    file: File,
    input: AsyncFd<Changes>,
    output: AsyncFd<Changes>,
}

/// A port with no host is hung up, which tokio takes to be final. So tokio is given an epoll that watches the port.
struct Changes(Epoll);

impl AsRawFd for Changes {
    fn as_raw_fd(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }
}

impl Changes {
    #[expect(unsafe_code, reason = "tokio cannot see that a descriptor stays open")]
    fn of(file: &File, kind: EpollFlags) -> io::Result<AsyncFd<Self>> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(file.as_fd(), EpollEvent::new(kind | EpollFlags::EPOLLET, 0))?;
        // SAFETY: `Changes` owns the descriptor, and never has another.
        Ok(unsafe { AsyncFd::register_with_interest(Self(epoll), Interest::READABLE) }?)
    }

    async fn next(changes: &AsyncFd<Self>) -> io::Result<()> {
        changes.readable().await?.clear_ready();
        changes.get_ref().0.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO)?;
        Ok(())
    }
}

impl Port {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let (input, output) = (Changes::of(&file, EpollFlags::EPOLLIN)?, Changes::of(&file, EpollFlags::EPOLLOUT)?);
        Ok(Self { file, input, output })
    }

    /// 0 while no host is connected.
    pub async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (&self.file).read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.changed().await?,
                read => return read,
            }
        }
    }

    /// Waits for input, or for a host to come or go.
    pub async fn changed(&self) -> io::Result<()> {
        Changes::next(&self.input).await
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.file).write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Changes::next(&self.output).await?,
                written => bytes = &bytes[written?..],
            }
        }
        Ok(())
    }
}
