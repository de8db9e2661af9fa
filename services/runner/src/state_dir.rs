//! The runner's own folder, which lies outside the workspace.
//!
//! Nothing here is synced to disk. A killed process loses no write, and a restarted machine gets a new store id,
//! under which no earlier job may start.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tokio::net::UnixListener;
use toolyard_proto::runner_dir::{JOBS, LOCK, PID, SOCKET};

use crate::sys;

const FAMILY: &str = "family";
const ENDED_BY_SLEEP: &str = "ended-by-sleep";
const SET_UP: &str = "set-up";
const STORE: &str = "store";

pub struct StateDir {
    path: PathBuf,
    /// Held for life. It is how a back end sees that a runner is alive.
    lock: File,
}

impl StateDir {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        fs::create_dir_all(path.join(JOBS))?;
        // The socket is bound by a relative name, since an absolute one may be too long.
        std::env::set_current_dir(&path)?;
        if !path.join(LOCK).exists() {
            // Job records may have gone with it, and their jobs must not start again.
            let _ = fs::remove_file(path.join(STORE));
        }
        let lock = File::options().create(true).append(true).open(path.join(LOCK))?;
        // A back end takes the lock for a moment to see whether it is free.
        let mut attempts = 0..200;
        while lock.try_lock().is_err() {
            attempts.next().ok_or_else(|| io::Error::other("another runner is using it"))?;
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        let state = Self { path, lock };
        state.write_note(PID, &std::process::id().to_string())?;
        let _ = fs::remove_dir_all(state.scratch());
        Ok(state)
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        let _ = fs::remove_file(SOCKET);
        UnixListener::bind(SOCKET)
    }

    /// The folder was deleted, or with it a whole container that its engine wrongly took for stopped.
    pub fn is_gone(&self) -> bool {
        self.lock.metadata().is_ok_and(|lock| sys::link_count(&lock) == 0)
    }

    /// Marks an orderly exit, after which background processes are left alone.
    pub fn close(&self) {
        for name in [SOCKET, FAMILY, PID] {
            let _ = fs::remove_file(self.path.join(name));
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn note_ended_by_sleep(&self, command_lines: &[String]) {
        let _ = fs::write(self.path.join(ENDED_BY_SLEEP), command_lines.join("\0"));
    }

    pub fn take_ended_by_sleep(&self) -> Vec<String> {
        let noted = fs::read_to_string(self.path.join(ENDED_BY_SLEEP)).unwrap_or_default();
        let _ = fs::remove_file(self.path.join(ENDED_BY_SLEEP));
        noted.split('\0').filter(|line| !line.is_empty()).map(String::from).collect()
    }

    pub fn is_set_up(&self) -> bool {
        self.note(SET_UP).is_some()
    }

    pub fn mark_set_up(&self) {
        let _ = self.write_note(SET_UP, "done");
    }

    pub fn forget_set_up(&self) {
        let _ = fs::remove_file(self.path.join(SET_UP));
    }

    pub fn jobs(&self) -> PathBuf {
        self.path.join(JOBS)
    }

    pub fn scratch(&self) -> PathBuf {
        self.path.join("scratch")
    }

    /// Names this set of job records, for as long as the machine stays up.
    pub fn store_id(&self) -> io::Result<String> {
        let boot = sys::boot_id();
        if let Some(id) = self.note(STORE).filter(|id| !boot.is_empty() && id.starts_with(&boot)) {
            return Ok(id);
        }
        let id = format!("{boot}/{:x}", uuid::Uuid::new_v4().as_u64_pair().1);
        self.write_note(STORE, &id)?;
        Ok(id)
    }

    pub fn epoch(&self) -> u64 {
        self.note("epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or_default()
    }

    pub fn set_epoch(&self, epoch: u64) -> io::Result<()> {
        self.write_note("epoch", &epoch.to_string())
    }

    /// The process family of a runner that did not exit in order.
    pub fn lost_family(&self) -> Option<u32> {
        self.note(FAMILY)?.parse().ok()
    }

    pub fn set_family(&self, family: u32) -> io::Result<()> {
        self.write_note(FAMILY, &family.to_string())
    }

    fn note(&self, name: &str) -> Option<String> {
        sys::read_note(&self.path.join(name))
    }

    fn write_note(&self, name: &str, text: &str) -> io::Result<()> {
        sys::write_note(&self.path.join(name), text)
    }
}
