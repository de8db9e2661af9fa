//! One program in a pseudo-terminal.

use std::process::ExitStatus;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use toolyard_catalog::{Code, Failure};

use super::display::Display;
use crate::commands::processes::{self, Started};
use crate::sys::{self, Pty, Signal};

/// Or one that was forgotten would keep its workspace awake for good.
const CLOSE_WHEN_UNUSED_FOR: Duration = Duration::from_hours(24);
const GRACE: Duration = Duration::from_millis(500);
const LAST_WORDS: Duration = Duration::from_millis(100);
const TAKE_INPUT_WITHIN: Duration = Duration::from_secs(3);

pub struct Terminal {
    pub id: String,
    pub owner: String,
    pub command: String,
    pub pid: u32,
    pub opened: SystemTime,
    pub display: Mutex<Display>,
    pub last_used: Mutex<Instant>,
    pub status: OnceLock<ExitStatus>,
    /// Cancelled once the program has gone, and its last output is on the display.
    pub ended: CancellationToken,
    closing: CancellationToken,
    pty: Weak<Pty>,
}

impl Terminal {
    pub fn start(
        owner: &str,
        command: &str,
        display: Display,
        started: Started,
        pty: Pty,
        work: &TaskTracker,
    ) -> Arc<Self> {
        let pty = Arc::new(pty);
        let terminal = Arc::new(Self {
            id: format!("term-{:08x}", uuid::Uuid::new_v4().as_fields().0),
            owner: owner.to_owned(),
            command: toolyard_catalog::excerpt(command, 300),
            pid: started.child.id(),
            opened: SystemTime::now(),
            display: Mutex::new(display),
            last_used: Mutex::new(Instant::now()),
            status: OnceLock::new(),
            ended: CancellationToken::new(),
            closing: CancellationToken::new(),
            pty: Arc::downgrade(&pty),
        });
        work.spawn(terminal.clone().supervise(started, pty));
        terminal
    }

    async fn supervise(self: Arc<Self>, Started { kin, mut exit, .. }: Started, pty: Arc<Pty>) {
        let _ended = self.ended.clone().drop_guard();
        let pump = async {
            self.pump(&pty).await;
            std::future::pending().await
        };
        let unused = async {
            while self.last_used.lock().elapsed() < CLOSE_WHEN_UNUSED_FOR {
                sleep(Duration::from_mins(1)).await;
            }
        };
        let status = tokio::select! {
            status = &mut exit => status.ok(),
            _ = self.closing.run_until_cancelled(unused) => None,
            never = pump => never,
        };
        if status.is_none() {
            // A shell ignores SIGTERM in a terminal.
            sys::send_to_group(self.pid, Signal::SIGHUP);
            processes::end(kin, GRACE).await;
        }
        let _ = timeout(LAST_WORDS, self.pump(&pty)).await;
        status.or_else(|| exit.try_recv().ok()).map(|status| self.status.set(status));
    }

    async fn pump(&self, pty: &Pty) {
        let mut buffer = vec![0; 4096];
        while let Ok(count @ 1..) = pty.read(&mut buffer).await {
            let answer = self.display.lock().show(&buffer[..count]);
            if !answer.is_empty() {
                let _ = pty.write(answer.as_bytes());
            }
            // A flood must not keep this thread from other calls.
            tokio::task::yield_now().await;
        }
    }

    pub async fn type_in(&self, text: &str) -> Result<(), Failure> {
        let (mut rest, mut last_taken) = (text.as_bytes(), Instant::now());
        while !rest.is_empty() {
            let ended =
                || Failure::new(Code::TerminalEnded, "Its program has ended. Read its last output, or open another.");
            if let Ok(count @ 1..) = self.pty.upgrade().ok_or_else(ended)?.write(rest) {
                (rest, last_taken) = (&rest[count..], Instant::now());
            } else if last_taken.elapsed() < TAKE_INPUT_WITHIN {
                sleep(Duration::from_millis(5)).await;
            } else {
                let taken = text.len() - rest.len();
                return Err(Failure::new(
                    Code::Busy,
                    format!("The program reads no input now, and took only {taken} bytes of it."),
                ));
            }
        }
        Ok(())
    }

    pub fn asks_for_a_secret(&self) -> bool {
        self.pty.upgrade().is_some_and(|pty| pty.hides_a_line())
    }

    /// Ends the program and all of its descendants, unless it has ended by itself.
    pub async fn close(&self) {
        self.closing.cancel();
        self.ended.cancelled().await;
    }
}
