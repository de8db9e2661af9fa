//! The runner's children: one place starts them, one reaps them, and one ends a command with all its descendants.

use std::collections::HashMap;
use std::io;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::sys::{self, Kin, Mark, MemoryWatch, Signal};

/// Only a process of another user, or one stuck in the kernel, outlasts SIGKILL for this long.
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

pub struct Processes {
    /// Sets this runner's marks apart from those of every other.
    pub family: u32,
    pub memory: MemoryWatch,
    children: Mutex<Children>,
}

#[derive(Default)]
struct Children {
    started: u32,
    awaited: HashMap<u32, oneshot::Sender<ExitStatus>>,
}

pub struct Started {
    /// For its pipes. Its exit arrives by `exit`.
    pub child: Child,
    pub kin: Kin,
    pub exit: oneshot::Receiver<ExitStatus>,
}

impl Processes {
    pub fn start(memory: MemoryWatch) -> io::Result<Arc<Self>> {
        // Never 0, and never so large that a mark reads as negative or as "unlimited".
        let family = uuid::Uuid::new_v4().as_fields().0 >> 2 | 1 << 30;
        let processes = Arc::new(Self { family, memory, children: Mutex::default() });
        let (mut exits, reaper) = (sys::child_exits()?, processes.clone());
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                let mut children = reaper.children.lock();
                while let Some((pid, status)) = sys::reap_one() {
                    if let Some(waiter) = children.awaited.remove(&pid) {
                        let _ = waiter.send(status);
                    }
                }
            }
        });
        Ok(processes)
    }

    /// Of the commands that have not ended.
    pub fn groups(&self) -> Vec<u32> {
        self.children.lock().awaited.keys().copied().collect()
    }

    pub fn spawn(&self, command: &mut Command, as_root: bool) -> io::Result<Started> {
        self.spawn_leader(sys::in_a_group_of_its_own(command), as_root)
    }

    /// For a command that is set to lead a process group.
    pub fn spawn_leader(&self, command: &mut Command, as_root: bool) -> io::Result<Started> {
        // Locked throughout, so that the child cannot be reaped before it is awaited.
        let mut children = self.children.lock();
        children.started = children.started.wrapping_add(1);
        let mark = Mark { family: self.family, command: children.started };
        let mut start = || self.memory.as_first_victim(|| sys::spawn_marked(command, mark));
        let child = if as_root { sys::as_root(start)?? } else { start()? };
        let (waiter, exit) = oneshot::channel();
        children.awaited.insert(child.id(), waiter);
        Ok(Started { kin: Kin::Command { mark, group: child.id() }, child, exit })
    }
}

pub async fn find(kin: Kin) -> Vec<u32> {
    tokio::task::spawn_blocking(move || sys::find(kin)).await.unwrap_or_default()
}

/// Asks the processes to stop, and after `grace` kills them. Returns those that would not die.
pub async fn end(kin: Kin, grace: Duration) -> Vec<u32> {
    let asked = Instant::now();
    let mut living = find(kin).await;
    living.iter().for_each(|pid| sys::send(*pid, Signal::SIGTERM));
    // A process can fork and exit between two reads of one scan, so it takes two empty scans to be sure.
    let mut empty_scans = 0;
    while empty_scans < 2 && asked.elapsed() < grace + GIVE_UP_AFTER {
        sleep(Duration::from_millis(if living.is_empty() { 2 } else { 10 }).max(asked.elapsed() / 10)).await;
        living = find(kin).await;
        empty_scans = if living.is_empty() { empty_scans + 1 } else { 0 };
        if asked.elapsed() >= grace && !living.is_empty() {
            if let Kin::Command { group, .. } = kin {
                sys::send_to_group(group, Signal::SIGKILL);
            }
            living.iter().for_each(|pid| sys::send(*pid, Signal::SIGKILL));
        }
    }
    living
}
