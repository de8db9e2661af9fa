//! A task's sandbox, from its start until all is in it. It loses its network before any of the caller's files arrive.

use std::path::PathBuf;
use std::time::Instant;

use sha2::{Digest, Sha256};
use toolyard_catalog::{Code, Failure};
use toolyard_proto::v1::{AcquireSandbox, Placement, Provenance, TaskSpec};
use toolyard_proto::{millis, subjects};

use crate::git::{Layout, Mirror, Scratch, Source, listed};
use crate::task::Task;
use crate::workspace::{Input, Step, Workspace, disk_failure, quoted};
use toolyard_common::calls::{TASKS_PATIENCE, persist};

/// From the home, as in the scripts.
pub const OWN_FOLDER: &str = ".toolyard-task";

/// Where a harness is installed without root.
pub const WITH_LOCAL_PROGRAMS: &str = "export PATH=\"$HOME/.local/bin:$PATH\"\n";

pub struct Sandbox<'a> {
    pub workspace: Workspace<'a>,
    pub placement: Placement,
}

/// A copy of the caller's virtual environment.
pub struct PythonEnv {
    tar: PathBuf,
    pub sha256: String,
    _scratch: Scratch,
}

impl<'a> Task<'a> {
    /// The one that it has, or a new one.
    pub async fn sandbox(&self, how: AcquireSandbox) -> Result<Sandbox<'a>, Failure> {
        let own = Some(&self.spec.profile).filter(|profile| !profile.is_empty());
        let request = AcquireSandbox {
            lease: Some(self.held.lease.clone()),
            principal: Some(self.caller.clone()),
            profile: own.or(self.service.settings.file.delegation.profile.as_ref()).cloned().unwrap_or_default(),
            like: self.spec.workspace.clone(),
            ..how
        };
        let placement: Placement =
            persist(TASKS_PATIENCE, || self.service.bus.ask(subjects::acquire_sandbox(), &request)).await?;
        let name = placement.workspace.as_ref().map(|workspace| workspace.name.clone()).unwrap_or_default();
        Ok(Sandbox { workspace: Workspace { name, logs_in: false, ..self.callers_workspace() }, placement })
    }

    /// For a task that is prepared.
    pub async fn same_sandbox(&self) -> Result<Sandbox<'a>, Failure> {
        self.sandbox(AcquireSandbox { cut_off: true, ..AcquireSandbox::default() }).await
    }

    /// A running sandbox with no network and none of the caller's files.
    pub async fn start_sandbox(&self, install: Option<&str>) -> Result<(Sandbox<'a>, Provenance), Failure> {
        let mut sandbox = self.sandbox(AcquireSandbox::default()).await?;
        if sandbox.placement.workspace.as_ref().is_some_and(|workspace| workspace.is_cut_off) {
            // An earlier replica had begun to fill it.
            persist(TASKS_PATIENCE, || self.service.bus.ask(subjects::release_sandbox(), &self.held.lease)).await?;
            sandbox = self.sandbox(AcquireSandbox::default()).await?;
        }
        let provenance = sandbox.workspace.provenance().await?;
        if let Some(install) = install.filter(|install| !install.trim().is_empty()) {
            let script = format!("{WITH_LOCAL_PROGRAMS}exec \"$SHELL\" -e -c \"$1\" >&2");
            let step =
                Step::new("installing the harness, which the profile's image could have instead", &script, &[install]);
            Workspace { logs_in: true, ..sandbox.workspace }.printed(step).await?;
        }
        Ok((self.same_sandbox().await?, provenance))
    }

    pub async fn fetch_python_env(&self) -> Result<Option<PythonEnv>, Failure> {
        if self.spec.python_env.is_empty() {
            return Ok(None);
        }
        let settings = &self.service.settings;
        let (scratch, max_bytes) = (Scratch::new(settings)?, settings.file.delegation.max_source());
        let (tar, step) = (
            scratch.join("env.tar"),
            Step::new("reading python_env", "tar -c -f - -C \"$1\" .", &[&self.spec.python_env]),
        );
        if self.callers_workspace().download(step, &tar, max_bytes).await?.is_cut {
            let message = format!("python_env is over the limit of {max_bytes} bytes (delegation.max_source).");
            return Err(Failure::new(Code::LimitExceeded, message));
        }
        let (file, mut digest) = (tar.clone(), Sha256::new());
        let hash =
            move || std::io::copy(&mut std::fs::File::open(file)?, &mut digest).map(|_| hex::encode(digest.finalize()));
        let sha256 =
            tokio::task::spawn_blocking(hash).await.unwrap_or_else(|error| Err(error.into())).map_err(disk_failure)?;
        Ok(Some(PythonEnv { tar, sha256, _scratch: scratch }))
    }

    pub async fn fetch_source(&self, with_history: bool) -> Result<Source, Failure> {
        let TaskSpec { repository, commit, upstream_job, .. } = self.spec;
        if *upstream_job == 0 {
            return Source::fetch(&self.callers_workspace(), repository, commit, with_history).await;
        }
        let mirror = Mirror::open(self.service, repository, *upstream_job).await?;
        persist(TASKS_PATIENCE, || mirror.source(commit, with_history)).await
    }

    /// Returns the checkout's folder too. With no branch, HEAD is detached.
    pub async fn check_out(
        &mut self,
        sandbox: &Workspace<'_>,
        branch: &str,
        python_env: Option<&PythonEnv>,
    ) -> Result<(String, Source, Layout), Failure> {
        let (began, spec) = (Instant::now(), self.spec);
        let source = match self.fetch_source(true).await {
            Err(failure) if failure.is(Code::LimitExceeded) || failure.is(Code::ExitNonzero) => {
                let source = self.fetch_source(false).await?;
                self.note(&format!("The checkout has no history. {}", failure.message));
                source
            }
            fetched => fetched?,
        };
        let step = source.checking_out(&spec.repository, branch);
        let (folder, layout) = tokio::try_join!(sandbox.printed(step), source.unpack(&self.service.settings))?;
        if !layout.submodules.is_empty() {
            self.note(&format!("Submodules are empty folders in the sandbox: {}.", listed(&layout.submodules)));
        }
        if layout.uses_lfs {
            self.note("Files in Git LFS are only their pointers in the sandbox.");
        }
        if let Some(python_env) = python_env {
            self.put_python_env(sandbox, python_env, &folder).await?;
        }
        self.state.prepare_ms = millis(began.elapsed());
        Ok((folder, source, layout))
    }

    /// As root where the profile allows it, so that the task cannot make it writable again.
    async fn put_python_env(&self, sandbox: &Workspace<'_>, env: &PythonEnv, folder: &str) -> Result<(), Failure> {
        let (path, doing) = (self.spec.python_env.as_str(), "copying python_env");
        let as_root = sandbox.printed(Step { as_root: true, ..Step::new(doing, "", &[]) }).await.is_ok();
        if folder != self.spec.repository {
            // For an editable install, and for an environment that is inside the repository.
            let link = "mkdir -p \"${1%/*}/\" && [ ! -e \"$1\" ] && ln -s \"$2\" \"$1\"";
            let _ = sandbox.printed(Step { as_root, ..Step::new(doing, link, &[&self.spec.repository, folder]) }).await;
        }
        // Its parents stay the user's where they can be, since they may be in the checkout.
        sandbox.printed(Step::new(doing, "mkdir -p \"${1%/*}/\" 2> /dev/null || true", &[path])).await?;
        let put = Step::new(doing, include_str!("../scripts/put_python_env.sh"), &[path]);
        sandbox.printed(Step { input: Input::File(&env.tar), as_root, ..put }).await?;
        sandbox.printed(Step::new(doing, include_str!("../scripts/try_python_env.sh"), &[path])).await.map(drop)
    }

    /// Shell lines that go to the checkout, with the virtual environment first on the path.
    pub fn entering(&self, folder: &str) -> String {
        let enter = format!("cd {} || exit\n", quoted(folder));
        match self.spec.python_env.as_str() {
            "" => enter,
            env => format!("{enter}export VIRTUAL_ENV={}\nexport PATH=\"$VIRTUAL_ENV/bin:$PATH\"\n", quoted(env)),
        }
    }
}

impl Workspace<'_> {
    /// `path` is from the home.
    pub async fn put_file(&self, path: &str, content: String) -> Result<(), Failure> {
        let step = Step::new("writing the task's files", "f=$HOME/$1 && mkdir -p \"${f%/*}\" && cat > \"$f\"", &[path]);
        self.printed(Step { input: Input::Bytes(content.into()), ..step }).await.map(drop)
    }
}
