//! When a sandboxed workspace counts as idle, and putting it to sleep.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use toolyard_catalog::excerpt;
use toolyard_proto::v1::WorkspaceReport;

use super::Workspace;
use crate::backend::Purpose;
use crate::link::Link;

/// The calls in progress, and when the last one ended.
pub struct Activity(Mutex<(usize, Instant)>);

impl Default for Activity {
    fn default() -> Self {
        Self(Mutex::new((0, Instant::now())))
    }
}

pub struct Active<'a>(&'a Activity);

impl Activity {
    pub fn begin(&self) -> Active<'_> {
        self.0.lock().0 += 1;
        Active(self)
    }

    pub fn touch(&self) {
        self.0.lock().1 = Instant::now();
    }
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        *state = (state.0 - 1, Instant::now());
    }
}

impl Workspace {
    /// Background processes that commands left do not count.
    pub fn is_idle_for(&self, time: Duration) -> bool {
        let (calls, last) = *self.activity.0.lock();
        calls == 0 && last.elapsed() >= time && self.tracked.lock().is_empty()
    }

    /// Whether another executor could take it over with no call or connection broken.
    pub fn is_movable(&self) -> bool {
        self.passage.as_ref().is_some_and(|passage| passage.is_quiet())
            && !self.used.load(Ordering::Relaxed)
            && self.is_idle_for(Duration::ZERO)
            && self.main.link.try_lock().is_ok()
    }

    /// True if it is asleep now. With `idle_for`, only if it has been idle so long; with `force`, even if its runner
    /// does not agree. `last_seen` is kept before any call can wake it again.
    pub async fn sleep(&self, idle_for: Option<Duration>, force: bool, last_seen: Option<&WorkspaceReport>) -> bool {
        let Some(isolation) = self.isolation() else { return false };
        let mut current = self.main.link.lock().await;
        if !self.is_awake(&current).await {
            return true;
        }
        if idle_for.is_some_and(|time| !self.is_idle_for(time)) {
            return false;
        }
        let ask = async {
            let link = current.as_ref()?;
            let answer = self.unless_hung(&Purpose::Main, link.client().sleep(self.fenced())).await?;
            answer.map_err(|status| self.setback(link, &status)).ok().map(|reply| reply.get_ref().retired)
        };
        match (ask.await, force) {
            (Some(true), _) => {}
            // The sandbox is another executor's now.
            _ if self.lost.is_cancelled() => return false,
            (_, true) => self.stop_berth(&Purpose::Main).await,
            (_, false) => return false,
        }
        *current = None;
        isolation.rest(&self.facts).await;
        if let Some(report) = last_seen {
            isolation.keep_report(&self.facts, report).await;
        }
        true
    }

    /// Also gives up a start or a replacement, whose set-up script could run for an hour.
    pub async fn stop_by_force(&self) {
        struct Stopping<'a>(&'a Workspace);
        impl Drop for Stopping<'_> {
            fn drop(&mut self) {
                self.0.stops.send_modify(|count| *count -= 1);
            }
        }
        self.stops.send_modify(|count| *count += 1);
        let _stopping = Stopping(self);
        self.sleep(None, true, None).await;
    }

    pub(super) fn woke(&self, link: &Link) {
        self.has_run.store(self.isolation().is_some(), Ordering::Relaxed);
        let ended: Vec<_> = link.info.ended_by_sleep.iter().take(10).map(|line| excerpt(line, 100)).collect();
        if !ended.is_empty() {
            self.add_notice(format!(
                "The workspace had been stopped, which ended these background processes: {ended:?}. One that is started \
                 by devbox_exec_start keeps it awake."
            ));
        }
    }
}
