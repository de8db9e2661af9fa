//! Starting a workspace's runner or adopting the one that is there, and ending it.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::settings::read_text;
use toolyard_proto::v1::{CommandSpec, Ending, Keep, Outcome, OutputShape, RunnerConfig};
use toolyard_proto::{JobId, millis};

use super::{Workspace, not_held};
use crate::backend::{Berth, Loss, Passing, Purpose, Refused, Sandbox};
use crate::link::{Link, script_failure};

const SET_UP_SECONDS: u32 = 3600;
const HOLD_UP_WITHIN: Duration = Duration::from_secs(2);

/// The script arrives on stdin. One with no `#!` line stops at the first command that fails.
const RUN_SCRIPT: &str = r#"f=$(mktemp) && cat > "$f" && chmod +x "$f" &&
    if [ "$(head -c 2 "$f")" = '#!' ]; then "$f"; else "$SHELL" -e "$f"; fi"#;

/// The link to one berth's runner. Starting, stopping and replacing that runner take turns at its lock.
pub struct Dock {
    pub purpose: Purpose,
    pub(super) link: tokio::sync::Mutex<Option<Arc<Link>>>,
}

impl Dock {
    pub(super) fn new(purpose: Purpose) -> Arc<Self> {
        Arc::new(Self { purpose, link: tokio::sync::Mutex::default() })
    }

    /// `None` also while it is being made.
    pub fn open_link(&self) -> Option<Arc<Link>> {
        self.link.try_lock().ok()?.clone().filter(|link| !link.closed.is_cancelled())
    }
}

pub fn read_script(path: &Path) -> anyhow::Result<String> {
    read_text(path)?.with_context(|| format!("{} is not a file", path.display()))
}

impl Workspace {
    /// Where a command runs.
    pub fn dock_for(&self, job: &JobId, is_read_only: bool) -> Arc<Dock> {
        if is_read_only && self.isolation().is_some() {
            Dock::new(Purpose::ReadOnly(job.clone()))
        } else {
            self.main.clone()
        }
    }

    /// Removes a read-only command's berth.
    pub fn leave(&self, dock: &Dock) {
        if let (Purpose::ReadOnly(job), Some(isolation)) = (&dock.purpose, self.isolation()) {
            isolation.discard(&self.facts, job);
        }
    }

    pub async fn link(&self) -> Result<Arc<Link>, Failure> {
        self.link_at(&self.main).await
    }

    /// The start goes on without the caller.
    pub async fn link_within(&self, limit: Duration) -> Result<Arc<Link>, Failure> {
        if let Ok(linked) = tokio::time::timeout(limit, self.link()).await {
            return linked;
        }
        let before = self.last_failure.lock().as_ref().map(|why| format!(" The last attempt failed. {why}"));
        let state = match self.hold_up(&Purpose::Main).await {
            Some(cause) => format!("has not started, as {cause}. Nothing was done"),
            None => "is still fetching its image or running its set-up script, so nothing was done".to_owned(),
        };
        let message =
            format!("The workspace {:?} {state}. Try again shortly.{}", self.name(), before.unwrap_or_default());
        Err(Failure::new(Code::WorkspaceStarting, message))
    }

    pub async fn hold_up(&self, purpose: &Purpose) -> Option<String> {
        tokio::time::timeout(HOLD_UP_WITHIN, self.isolation()?.hold_up(&self.facts, purpose)).await.ok()?
    }

    /// Why the berth's sandbox ended after `since`, if it did and its back end can tell.
    pub async fn loss(&self, dock: &Dock, since: Instant) -> Option<Loss> {
        self.isolation()?.loss(Sandbox::Of(&self.facts, &dock.purpose), since).await
    }

    /// Puts the cause into the outcome of a command that was interrupted.
    pub async fn explain(&self, dock: &Dock, since: Instant, outcome: &mut Outcome) {
        if outcome.ending() == Ending::Interrupted
            && let Some(loss) = Box::pin(self.loss(dock, since)).await
        {
            *outcome = Outcome { oom_killed: loss.is_out_of_memory, ..loss.failure().outcome(Ending::Interrupted) };
        }
    }

    pub async fn link_at(&self, dock: &Dock) -> Result<Arc<Link>, Failure> {
        self.linked(dock, &mut *dock.link.lock().await).await
    }

    /// Never wakes a workspace that was put to sleep while this waited its turn.
    pub async fn link_if_awake(&self) -> Option<Arc<Link>> {
        let mut current = self.main.link.lock().await;
        if self.is_awake(&current).await { self.linked(&self.main, &mut current).await.ok() } else { None }
    }

    pub(super) async fn is_awake(&self, link: &Option<Arc<Link>>) -> bool {
        let Ok(runtime) = self.runtime() else { return false };
        link.as_ref().is_some_and(|link| !link.closed.is_cancelled())
            || runtime.backend.needs_attention(&self.facts).await
    }

    async fn linked(&self, dock: &Dock, current: &mut Option<Arc<Link>>) -> Result<Arc<Link>, Failure> {
        // The connection to a sandbox that is going can outlast its runner, and a call sent then would be lost.
        let is_going = |link: &Link| {
            self.isolation().is_some_and(|isolation| isolation.is_lost_since(&self.facts, &dock.purpose, link.opened))
                || self.is_of_last_owner(link)
        };
        if let Some(link) = current.as_ref().filter(|link| !link.closed.is_cancelled() && !is_going(link)) {
            if let Some(passage) =
                self.passage.as_ref().filter(|passage| dock.purpose == Purpose::Main && passage.keys.are_outdated())
            {
                Box::pin(async {
                    passage.keys.refresh().await;
                    let configured = self.unless_hung(&dock.purpose, link.configure(self.config(&dock.purpose)?)).await;
                    configured.map(|_| passage.keys.mark_applied()).ok_or_else(|| self.hung())
                })
                .await?;
            }
            return Ok(link.clone());
        }
        let began = Instant::now();
        let opened = Box::pin(self.open(&dock.purpose)).await;
        crate::metrics::count_start("workspace", began, opened.is_ok());
        *self.last_failure.lock() = opened.as_ref().err().map(|failure| failure.message.clone());
        Ok(current.insert(Arc::new(opened?)).clone())
    }

    async fn open(&self, purpose: &Purpose) -> Result<Link, Failure> {
        let mut stops = self.stops.subscribe();
        tokio::select! {
            biased;
            _ = async { stops.wait_for(|count| *count > 0).await.is_ok() } => Err(self.unavailable("it was stopped by force")),
            link = self.start_and_attach(purpose) => link,
        }
    }

    async fn start_and_attach(&self, purpose: &Purpose) -> Result<Link, Failure> {
        let (backend, berth) = (&self.runtime()?.backend, self.berth(purpose)?);
        let passage = self.passage.as_ref();
        let keys = passage.map(|passage| &passage.keys).filter(|_| !matches!(purpose, Purpose::ReadOnly(_)));
        let mut attempts = 0..40;
        let mut link = loop {
            if self.lost.is_cancelled() {
                return Err(not_held());
            }
            let (prepared, _) = tokio::join!(
                backend.prepare(berth),
                futures::future::OptionFuture::from(keys.map(|keys| keys.refresh()))
            );
            prepared.map_err(|error| match error.downcast_ref() {
                Some(Refused(code, cause)) => {
                    Failure::new(*code, format!("Nothing was run in {:?}, because {cause}.", self.name()))
                }
                None => self.unavailable(&format!("{error:#}")),
            })?;
            let attach = async {
                let stream = match backend.connect(berth).await {
                    Ok(stream) => stream,
                    Err(error) if error.is::<Passing>() => {
                        return Ok(Err(tonic::Status::unavailable(error.to_string())));
                    }
                    Err(error) => return Err(self.unavailable(&format!("{error:#}"))),
                };
                Ok::<_, Failure>(Link::attach(stream, self.hold.epoch, self.config(purpose)?, &self.lost).await)
            };
            match self.unless_hung(purpose, attach).await.ok_or_else(|| self.hung())?? {
                Ok(link) => break link,
                Err(status) if status.code() == tonic::Code::FailedPrecondition => return Err(self.give_up()),
                // The runner was on its way out.
                Err(_) if attempts.next().is_some() => tokio::time::sleep(Duration::from_millis(75)).await,
                Err(status) => {
                    return Err(
                        self.unavailable(&format!("its runner cannot be reached ({})", excerpt(status.message(), 400)))
                    );
                }
            }
        };
        link.owner = Some(berth.owner);
        if self.is_of_last_owner(&link) {
            return Err(not_held());
        }
        keys.inspect(|keys| keys.mark_applied());
        passage.inspect(|passage| passage.serve(&link, keys.is_some()));
        if !matches!(purpose, Purpose::ReadOnly(_)) {
            self.woke(&link);
            self.set_up(&link, berth).await?;
        }
        Ok(link)
    }

    fn berth<'a>(&'a self, purpose: &'a Purpose) -> Result<Berth<'a>, Failure> {
        Ok(Berth { workspace: &self.facts, owner: self.owner(), profile: &self.runtime()?.profile, purpose })
    }

    fn config(&self, purpose: &Purpose) -> Result<RunnerConfig, Failure> {
        let runtime = self.runtime()?;
        let mut config = runtime.backend.runner_config(&self.facts, &runtime.profile);
        if let Some((passage, isolation)) = self.passage.as_ref().zip(self.isolation()) {
            let is_read_only = matches!(purpose, Purpose::ReadOnly(_));
            passage.furnish(&mut config, !is_read_only);
            let sandbox = config.sandbox.get_or_insert_default();
            sandbox.read_only = is_read_only.then(|| isolation.read_only_confinement());
            // One that has lost its network could not run the script again.
            sandbox.has_set_up_script = runtime.profile.setup.is_some() && !passage.is_cut_off();
            sandbox.sleep_when_alone_ms = millis(self.sleep_after);
        }
        Ok(config)
    }

    async fn set_up(&self, link: &Link, berth: Berth<'_>) -> Result<(), Failure> {
        let Some(path) = berth.profile.setup.as_ref().filter(|_| !link.info.is_set_up) else { return Ok(()) };
        let ran = async {
            let spec = CommandSpec {
                shell_line: RUN_SCRIPT.to_owned(),
                input: read_script(path).map_err(|error| format!("{error:#}"))?,
                user: if berth.profile.allows_root() { "root" } else { "" }.to_owned(),
                timeout_seconds: SET_UP_SECONDS,
                ..CommandSpec::default()
            };
            let request = link.probe(spec, OutputShape { keep: Keep::Tail.into(), max_chars: 900, max_lines: 0 });
            let limit = Duration::from_secs((SET_UP_SECONDS + 60).into());
            match tokio::time::timeout(limit, link.client().set_up(request)).await {
                Ok(Ok(reply)) => script_failure(reply.get_ref()).map_or(Ok(()), Err),
                _ => Err("its runner was lost".to_owned()),
            }
        };
        let Err(cause) = ran.await else { return Ok(()) };
        // An executor that is fenced must leave the container to the one that has it now.
        if !self.lost.is_cancelled() {
            self.stop_berth(berth.purpose).await;
            if let Some(isolation) = self.isolation().filter(|_| *berth.purpose == Purpose::Main) {
                isolation.rest(&self.facts).await;
            }
        }
        Err(self.unavailable(&format!("its profile's set-up script failed with {cause}")))
    }

    /// Gives a sandbox a new container. If that does not come up, the old one stays.
    pub async fn replace(&self, even_empty: bool) -> Result<(), Failure> {
        let Some(isolation) = self.isolation() else { return Ok(()) };
        let mut current = self.main.link.lock().await;
        *current = None;
        let opened = self.open(&Purpose::Replacement { even_empty }).await;
        let settled = isolation.settle_replacement(&self.facts, opened.is_ok()).await;
        let link = opened.map_err(|mut failure| {
            failure.message.push_str(match isolation.keeps_its_container() {
                true => " Nothing was replaced: the container that it had is kept.",
                false => " Its files are kept.",
            });
            failure
        })?;
        settled.map_err(|error| self.unavailable(&format!("{error:#}")))?;
        *current = Some(Arc::new(link));
        self.seen.replaced();
        Ok(())
    }

    /// Stops the runner if `request` gets no answer. Time is counted in short sleeps, so that a pause of this
    /// process, which would outlast any one deadline, is not held against the runner.
    pub(super) async fn unless_hung<T>(&self, purpose: &Purpose, request: impl Future<Output = T>) -> Option<T> {
        let hung = async {
            for _ in 0..20 {
                tokio::time::sleep(self.hang_limit / 20).await;
            }
        };
        tokio::select! {
            biased;
            answer = request => return Some(answer),
            () = hung => {}
        }
        if self.runtime().ok()?.backend.hangs(self.berth(purpose).ok()?).await {
            tracing::warn!(workspace = %self.id, "the runner does not answer; stopping it");
            self.stop_berth(purpose).await;
        }
        None
    }

    fn hung(&self) -> Failure {
        self.unavailable("its runner did not answer; try again")
    }

    pub async fn stop_berth(&self, purpose: &Purpose) {
        if let (Ok(runtime), Ok(berth)) = (self.runtime(), self.berth(purpose)) {
            runtime.backend.stop(berth).await;
        }
    }

    pub async fn kill_runner(&self) {
        let mut current = self.main.link.lock().await;
        self.stop_berth(&Purpose::Main).await;
        *current = None;
    }

    pub async fn release(&self) {
        let docks: Vec<_> = self.tracked.lock().values().map(|tracking| tracking.dock.clone()).collect();
        let read_only = docks.iter().filter(|dock| dock.purpose != Purpose::Main);
        let main = self.main.link.lock().await.clone();
        for link in main.into_iter().chain(read_only.filter_map(|dock| dock.open_link())) {
            let _ = link.client().release(self.fenced()).await;
        }
    }

    pub async fn retire_if_idle(&self) {
        let mut current = self.main.link.lock().await;
        // No call has the link, and none can get it while the lock is held.
        if let Some(link) = current.as_ref().filter(|link| Arc::strong_count(link) == 1)
            && let Some(Ok(reply)) = self.unless_hung(&Purpose::Main, link.client().retire(self.fenced())).await
            && reply.get_ref().retired
        {
            *current = None;
            if let Some(isolation) = self.isolation() {
                isolation.rest(&self.facts).await;
                self.add_notice("The workspace was restarted for an upgrade, which emptied /tmp.".to_owned());
            }
        }
    }
}
