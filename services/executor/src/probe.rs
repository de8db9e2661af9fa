//! Looks into a workspace with fixed shell scripts: its size, its repositories and its tools' versions.
//! Running them through the runner makes them work on every back end. In a job's sandbox only the size is looked at:
//! nobody reads the rest, and the programs that it runs could change what the job delivers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::unix_ms;
use toolyard_proto::v1::{CommandSpec, Ending, Keep, OutputShape, Repository, WorkspaceReport};

use crate::Worker;
use crate::calls::{WAIT_FOR_A_START, send_once};
use crate::link::Link;
use crate::workspace::Workspace;

const MAX_REPOSITORIES: usize = 20;
const LOOK_SECONDS: u32 = 5;
const MEASURE_SECONDS: u32 = 120;

const SIZE: &str = "du -skx . 2>/dev/null; true";
/// A sandbox's home is the workspace's own.
const SIZE_WITH_HOME: &str = "du -skxc . ~ 2>/dev/null | tail -n 1";

/// Four fields for each repository, each ended by NUL. Shallow ones come first, so that they are there even if
/// time runs out. A stash counts as dirty, and so does a repository on which git fails.
const REPOSITORIES: &str = r#"
search() { find "$@" \( -name node_modules -o -name .venv -o -name .cache \) -prune -o -name .git -print -prune; }
{ search . -maxdepth 3 | sort; search . | grep '/.*/.*/.*/'; [ -z "$own_home" ] || search ~/*; } 2>/dev/null | while IFS= read -r dot; do (
    cd "${dot%/.git}" || exit
    printf '%s\0' "${dot%/.git}" "$(git symbolic-ref -q --short HEAD)" \
        "$({ git -c core.fsmonitor=false status --porcelain -unormal || echo x; git stash list; } | head -c 1)" \
        "$(git rev-list --count --branches --tags $(git rev-parse -q --verify HEAD) --not --remotes)"
); [ $((found += 1)) -le 20 ] || break; done 2>/dev/null"#;

const VERSIONS: &str = r#"
for tool in git gh node python3 rg cargo; do
    version=$($tool --version 2>/dev/null | grep -Eo '[0-9]+(\.[0-9]+)+' | head -n 1)
    [ -z "$version" ] || echo "$tool=$version"
done"#;

/// What was last seen of a workspace.
#[derive(Default)]
pub struct Sightings(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    size: Option<u64>,
    /// Measuring takes at most a tenth of the time.
    measure_after: Option<Instant>,
    /// Something may have written since the last measurement.
    may_have_changed: bool,
    versions: Option<(Instant, Vec<String>)>,
}

impl Sightings {
    pub fn versions(&self) -> Option<Vec<String>> {
        self.0.lock().versions.as_ref().map(|(_, versions)| versions.clone())
    }

    pub fn size(&self) -> Option<u64> {
        self.0.lock().size
    }

    pub fn changed(&self) {
        self.0.lock().may_have_changed = true;
    }

    pub fn replaced(&self) {
        self.0.lock().versions = None;
    }
}

impl Worker {
    /// A sandbox that is asleep is woken only if it was not seen as it went to sleep, and goes back to sleep.
    pub async fn inspect(&self, workspace: &Workspace) -> Result<WorkspaceReport, Failure> {
        let runtime = workspace.runtime()?;
        let Some(isolation) = workspace.isolation() else { return self.look_inside(workspace).await };
        let (began, is_awake) = (Instant::now(), runtime.backend.needs_attention(&workspace.facts).await);
        if let Some(report) = isolation.kept_report(&workspace.facts).await.filter(|_| !is_awake) {
            return Ok(report);
        }
        if !isolation.has_storage(&workspace.facts).await {
            return Ok(WorkspaceReport { size_bytes: Some(0), ..self.bare_report(workspace)? });
        }
        workspace.link_within(Duration::from_secs(LOOK_SECONDS.into())).await?;
        let report = if is_awake { None } else { self.inspect_and_sleep(workspace, began.elapsed()).await };
        if let Some(report) = report { Ok(report) } else { self.look_inside(workspace).await }
    }

    pub async fn inspect_and_sleep(&self, workspace: &Workspace, idle_for: Duration) -> Option<WorkspaceReport> {
        let (began, report) = (Instant::now(), self.look_inside(workspace).await.ok());
        // An idle workspace's runner that refuses, as a hostile one might, is stopped all the same.
        workspace.sleep(Some(idle_for + began.elapsed()), true, report.as_ref()).await;
        report
    }

    /// For a workspace with no work, whose files are therefore not about to change.
    pub async fn look_inside_if_awake(&self, workspace: &Workspace) -> Option<WorkspaceReport> {
        workspace.main.open_link().filter(|_| workspace.tracked.lock().is_empty())?;
        self.look_inside(workspace).await.ok()
    }

    fn bare_report(&self, workspace: &Workspace) -> Result<WorkspaceReport, Failure> {
        let runtime = workspace.runtime()?;
        let path = runtime.backend.runner_config(&workspace.facts, &runtime.profile).root;
        Ok(WorkspaceReport {
            path,
            quota_bytes: self.quota(workspace),
            taken_unix_ms: unix_ms(),
            ..WorkspaceReport::default()
        })
    }

    async fn look_inside(&self, workspace: &Workspace) -> Result<WorkspaceReport, Failure> {
        if workspace.facts.is_a_jobs {
            return self.bare_report(workspace);
        }
        let script = format!("own_home={}{REPOSITORIES}", if workspace.isolation().is_some() { "yes" } else { "" });
        let (size, listed) =
            tokio::join!(self.measure(workspace, LOOK_SECONDS), self.probe(workspace, &script, LOOK_SECONDS));
        let (text, is_whole) = listed.unwrap_or_default();
        let fields: Vec<_> = text.split('\0').collect();
        let repository = |[path, branch, changes, unpushed]: &[&str; 4]| Repository {
            path: excerpt(path.strip_prefix("./").unwrap_or(path), 300),
            branch: excerpt(branch, 300),
            dirty: !changes.is_empty(),
            unpushed: unpushed.parse().unwrap_or_default(),
        };
        let (found, _) = fields.as_chunks();
        Ok(WorkspaceReport {
            size_bytes: size.or(workspace.seen.size()),
            repositories: found.iter().take(MAX_REPOSITORIES).map(repository).collect(),
            incomplete: !is_whole || found.len() > MAX_REPOSITORIES,
            ..self.bare_report(workspace)?
        })
    }

    pub fn quota(&self, workspace: &Workspace) -> Option<u64> {
        workspace
            .runtime()
            .ok()
            .filter(|_| !workspace.facts.host_seat)?
            .profile
            .disk_quota
            .or(self.settings.workspace_quota)
    }

    /// Refuses work that would take the workspace past its quota. A refusal is never based on an old measurement,
    /// so cleaning up takes effect at once.
    pub async fn allow_growth(&self, workspace: &Workspace, bytes: u64) -> Result<(), Failure> {
        let Some(quota) = self.quota(workspace) else { return Ok(()) };
        let is_over = |size: &u64| size + bytes > quota;
        if workspace.seen.size().is_none_or(|size| is_over(&size))
            && workspace.link_within(WAIT_FOR_A_START).await.is_ok()
            && let Some(size) = self.measure(workspace, LOOK_SECONDS).await.or(workspace.seen.size()).filter(is_over)
        {
            let advice = "Delete something first: rm, du, git clean and read-only commands still run.";
            let message =
                format!("The workspace holds {size} bytes, and its quota of {quota} leaves no room for this. {advice}");
            return Err(Failure::new(Code::QuotaExceeded, message).with("size_bytes", size).with("quota_bytes", quota));
        }
        workspace.seen.0.lock().size.iter_mut().for_each(|size| *size += bytes);
        Ok(())
    }

    /// Keeps the size and the versions of a workspace in use fresh, so that no call has to start a process for them.
    pub async fn keep_sightings(self: Arc<Self>, workspace: Arc<Workspace>) {
        loop {
            tokio::time::sleep(self.settings.heartbeat).await;
            // A sandbox's first commands go first.
            let is_settled = |link: Arc<Link>| link.opened.elapsed() >= self.settings.heartbeat;
            if workspace.isolation().is_some() && !workspace.main.open_link().is_some_and(is_settled) {
                continue;
            }
            let is_busy = !workspace.tracked.lock().is_empty();
            let (size_is_due, versions_are_due) = {
                let mut seen = workspace.seen.0.lock();
                if seen.measure_after.is_some_and(|after| Instant::now() < after) || !(is_busy || seen.may_have_changed)
                {
                    continue;
                }
                seen.may_have_changed = is_busy;
                let are_old =
                    seen.versions.as_ref().is_none_or(|(when, _)| when.elapsed() >= self.settings.version_cache);
                (self.quota(&workspace).is_some(), are_old && !workspace.facts.host_seat && !workspace.facts.is_a_jobs)
            };
            if size_is_due {
                self.measure(&workspace, MEASURE_SECONDS).await;
            }
            if versions_are_due && let Some((text, _)) = self.probe(&workspace, VERSIONS, LOOK_SECONDS * 2).await {
                let versions = text.lines().take(20).map(|line| excerpt(line, 100)).collect();
                workspace.seen.0.lock().versions = Some((Instant::now(), versions));
            }
        }
    }

    async fn measure(&self, workspace: &Workspace, seconds: u32) -> Option<u64> {
        let began = Instant::now();
        let text = Box::pin(self.probe(
            workspace,
            if workspace.isolation().is_some() { SIZE_WITH_HOME } else { SIZE },
            seconds,
        ))
        .await?
        .0;
        let size = text.split_whitespace().next()?.parse::<u64>().ok()?.min(1 << 50) << 10;
        let mut seen = workspace.seen.0.lock();
        (seen.size, seen.measure_after) = (Some(size), Some(Instant::now() + began.elapsed() * 10));
        Some(size)
    }

    /// The script's output, and whether that is all of it. It is read-only where the runner can enforce that, and
    /// wakes no sandbox.
    pub async fn probe(&self, workspace: &Workspace, script: &str, seconds: u32) -> Option<(String, bool)> {
        self.policy.allow_change(workspace).ok()?;
        for read_only in [true, false] {
            let args = vec!["-c".to_owned(), script.to_owned()];
            let spec = CommandSpec {
                program: "sh".to_owned(),
                args,
                timeout_seconds: seconds,
                read_only,
                ..CommandSpec::default()
            };
            let (spec, shape) = (&spec, OutputShape { keep: Keep::Head.into(), max_chars: 32_000, max_lines: 0 });
            let send = |link: Arc<Link>| async move {
                link.client_for(shape.max_chars * 8).run(link.probe(spec.clone(), shape)).await
            };
            let reply = match workspace.isolation() {
                Some(_) => {
                    let limit = Duration::from_secs((seconds + LOOK_SECONDS).into());
                    tokio::time::timeout(limit, send(workspace.link_if_awake().await?)).await.ok()?.ok()?.into_inner()
                }
                None => send_once(workspace, &workspace.main, send).await.ok()?,
            };
            let (outcome, stdout) = (reply.outcome?, reply.stdout?);
            if outcome.ending() != Ending::NotStarted {
                return Some((stdout.text, outcome.ending() == Ending::Exited && stdout.dropped_chars == 0));
            }
        }
        None
    }
}
