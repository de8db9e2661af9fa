//! Looks into a workspace with fixed shell scripts: its size, its repositories and its tools' versions.
//! Running them through the runner makes them work on every back end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::v1::{CommandSpec, Ending, Keep, OutputShape, Repository, RunRequest, WorkspaceReport};
use toolyard_proto::{CallId, unix_ms};

use crate::Worker;
use crate::calls::send_once;
use crate::workspace::{Link, Workspace};

const MAX_REPOSITORIES: usize = 20;
const LOOK_SECONDS: u32 = 5;
const MEASURE_SECONDS: u32 = 120;

const SIZE: &str = "du -skx . 2>/dev/null; true";

/// Four fields for each repository, each ended by NUL. Shallow ones come first, so that they are there even if
/// time runs out. A stash counts as dirty, and so does a repository on which git fails.
const REPOSITORIES: &str = r#"
search() { find . "$@" \( -name node_modules -o -name .venv -o -name .cache \) -prune -o -name .git -print -prune; }
{ search -maxdepth 3 | sort; search | grep '/.*/.*/.*/'; } 2>/dev/null | while IFS= read -r dot; do (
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
}

impl Worker {
    pub async fn inspect(&self, workspace: &Workspace) -> Result<WorkspaceReport, Failure> {
        let runtime = workspace.runtime()?;
        let (size, listed) =
            tokio::join!(self.measure(workspace, LOOK_SECONDS), self.probe(workspace, REPOSITORIES, LOOK_SECONDS));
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
            path: runtime.backend.runner_config(&workspace.facts, &runtime.profile).root,
            size_bytes: size.or(workspace.seen.size()),
            quota_bytes: self.quota(workspace),
            repositories: found.iter().take(MAX_REPOSITORIES).map(repository).collect(),
            taken_unix_ms: unix_ms(),
            incomplete: !is_whole || found.len() > MAX_REPOSITORIES,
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
                (self.quota(&workspace).is_some(), are_old && !workspace.facts.host_seat)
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
        let text = Box::pin(self.probe(workspace, SIZE, seconds)).await?.0;
        let size = text.split_whitespace().next()?.parse::<u64>().ok()?.min(1 << 50) << 10;
        let mut seen = workspace.seen.0.lock();
        (seen.size, seen.measure_after) = (Some(size), Some(Instant::now() + began.elapsed() * 10));
        Some(size)
    }

    /// The script's output, and whether that is all of it. It is read-only where the runner can enforce that.
    async fn probe(&self, workspace: &Workspace, script: &str, seconds: u32) -> Option<(String, bool)> {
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
            let request = RunRequest {
                epoch: workspace.hold.epoch,
                job_id: CallId::random().to_string(),
                spec: Some(spec),
                shape: Some(OutputShape { keep: Keep::Head.into(), max_chars: 32_000, max_lines: 0 }),
                deadline_unix_ms: unix_ms() + toolyard_proto::millis(Duration::from_secs(30)),
                patience_ms: None,
                is_probe: true,
            };
            let request = &request;
            let reply = send_once(workspace, |link: Arc<Link>| async move { link.client().run(request.clone()).await })
                .await
                .ok()?;
            let (outcome, stdout) = (reply.outcome?, reply.stdout?);
            if outcome.ending() != Ending::NotStarted {
                return Some((stdout.text, outcome.ending() == Ending::Exited && stdout.dropped_chars == 0));
            }
        }
        None
    }
}
