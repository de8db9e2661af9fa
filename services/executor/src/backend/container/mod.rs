//! The container back end, for Docker and Podman. A workspace is a container and two volumes; asleep, the container
//! is stopped. Its runner's socket is in a folder of the site's data directory, so no call passes through the engine.

mod blueprint;
mod engine;
mod images;
mod isolation;
mod layout;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::net::UnixStream;
use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;
use toolyard_common::data_dir;
use toolyard_common::settings::{Profile, Settings};
use toolyard_proto::v1::{RunnerConfig, Workspace};
use toolyard_proto::{ExecutorId, runner_dir};

use self::blueprint::{Blueprint, Storage};
use self::engine::{Engine, Labels};
use self::images::Images;
use self::layout::*;
use super::notes::Note;
use super::{Backend, Berth, ByteStream, CODE_FOLDER, Isolation, Passing, Purpose, Vacant, id_of, kit, sandbox_config};
use crate::site::Site;
use crate::sys;

/// The first start after a change of user gives every file to the new one.
const LISTEN_WITHIN: Duration = Duration::from_mins(5);
const LOOK_AT_THE_CONTAINER_EVERY: Duration = Duration::from_millis(250);

pub struct Containers {
    settings: Arc<Settings>,
    /// What marks this site's containers and volumes.
    labels: Labels,
    engine: OnceCell<Arc<Engine>>,
    images: Images,
    removals: TaskTracker,
}

/// The profile's image and whether the engine has it, or why the engine could not run it.
pub async fn examine(settings: &Settings, profile: &Profile) -> Result<(String, bool)> {
    let (engine, image) = (Engine::connect(settings).await?, image_of(settings, profile));
    engine.check_limits(profile)?;
    Ok((image.to_owned(), images::is_present(&engine.docker, image).await?))
}

fn image_of<'a>(settings: &'a Settings, profile: &'a Profile) -> &'a str {
    profile.image.as_ref().or(settings.image.as_ref()).unwrap_or(&images::SHIPPED)
}

impl Containers {
    pub fn check(settings: &Settings) -> Result<()> {
        kit::find_runner(settings)?;
        Engine::named_socket(settings)?;
        let mounted = [&settings.data_dir, &settings.main_folder()].map(|path| path.display().to_string());
        ensure!(
            !mounted.concat().contains(':'),
            "a container cannot mount a path that has a colon: {}",
            mounted.join(", ")
        );
        Ok(())
    }

    pub fn new(settings: Arc<Settings>, site: &Site) -> Result<Self> {
        kit::install(&settings.data_dir.join(KIT), &kit::find_runner(&settings)?).context("cannot store the runner")?;
        let labels =
            [(STORE_LABEL.to_owned(), site.fingerprint.clone()), (SITE_LABEL.to_owned(), site.id.to_string())].into();
        Ok(Self { settings, labels, engine: OnceCell::new(), images: Images::default(), removals: TaskTracker::new() })
    }

    /// An engine that is down now may be up at the next call.
    async fn engine(&self) -> Result<&Arc<Engine>> {
        self.engine.get_or_try_init(async || Engine::connect(&self.settings).await.map(Arc::new)).await
    }

    fn layout<'a>(&'a self, workspace: &'a Workspace) -> Layout<'a> {
        Layout { data_dir: &self.settings.data_dir, id: id_of(workspace) }
    }

    fn image<'a>(&'a self, profile: &'a Profile) -> &'a str {
        image_of(&self.settings, profile)
    }

    fn labels_with<const N: usize>(&self, more: [(&str, &str); N]) -> Labels {
        self.labels.clone().into_iter().chain(more.map(|(name, value)| (name.to_owned(), value.to_owned()))).collect()
    }

    /// The operator's default workspace is a folder of the host if one is named, or if it was one before.
    fn hosts_folder(&self, workspace: &Workspace) -> Option<PathBuf> {
        let was_on_host = workspace.profile == toolyard_common::settings::Backend::Host.name();
        (workspace.is_operators_default() && (self.settings.host_workspace_path.is_some() || was_on_host))
            .then(|| self.settings.main_folder())
    }

    fn has_storage_of_its_own(&self, workspace: &Workspace) -> bool {
        workspace.has_storage || self.layout(workspace).notes().has(Note::HasVolumes)
    }

    async fn storage(&self, engine: &Engine, Berth { workspace, purpose, .. }: Berth<'_>) -> Result<Storage<'_>> {
        let (layout, folder) = (self.layout(workspace), self.hosts_folder(workspace));
        let (is_new, [files, home]) = (
            !self.has_storage_of_its_own(workspace) || *purpose == Purpose::Replacement { even_empty: true },
            layout.volumes(),
        );
        let lost =
            |what: &str| format!("{what} is gone; restore it, or call devbox_recreate with force to begin empty");
        for volume in [&files, &home] {
            if is_new {
                engine
                    .create_volume(
                        volume,
                        self.labels_with([(WORKSPACE_LABEL, layout.id), (NAME_LABEL, &workspace.folder)]),
                    )
                    .await?;
            } else {
                // The engine would make an empty one.
                ensure!(engine.has_volume(volume).await?, lost(&format!("its volume {volume}")));
            }
        }
        if let Some(folder) = folder.as_ref().filter(|folder| !folder.is_dir()) {
            ensure!(is_new, lost(&format!("its folder {}", folder.display())));
            std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        layout.notes().set(Note::HasVolumes)?;
        let outside = |folder: &PathBuf| {
            folder
                .strip_prefix(&self.settings.data_dir)
                .map_or_else(|_| folder.clone(), |inside| engine.data_dir.join(inside))
        };
        Ok(Storage {
            files: folder.as_ref().map_or(files, |folder| outside(folder).display().to_string()),
            is_hosts: folder.is_some(),
            is_in_data_dir: folder.is_some_and(|folder| folder.starts_with(&self.settings.data_dir)),
            mounted_at: &self.settings.container_folder,
            home,
            is_read_only: matches!(purpose, Purpose::ReadOnly(_)),
        })
    }

    /// Makes the container if there is none, and starts it. `link` is from the data directory.
    async fn launch(
        &self,
        name: &str,
        link: &Path,
        profile: &Profile,
        labels: Labels,
        storage: Option<Storage<'_>>,
    ) -> Result<()> {
        let engine = self.engine().await?;
        engine.check_limits(profile)?;
        let [kit, outside] = [Path::new(KIT), link].map(|path| engine.data_dir.join(path));
        let mut blueprint =
            Blueprint { profile, image: self.image(profile), labels, kit: &kit, link: &outside, storage };
        let terms = blueprint.fixed_terms();
        match engine.inspect(name).await? {
            Some(container) if engine::is_running(&container) => return Ok(()),
            Some(container) => {
                let made_with = container.config.and_then(|config| config.labels?.remove(TERMS_LABEL));
                ensure!(
                    made_with == Some(terms),
                    "its profile's runtime, user, allow_root or folder has changed since its container was made; \
                     devbox_recreate applies that, and keeps the files"
                );
                // Podman 4 has no such call, and takes new limits at the next recreate.
                if let Err(error) =
                    engine::found(engine.docker.update_container(name, blueprint::limits(profile)).await)
                {
                    tracing::warn!(container = name, "it keeps the limits that it had: {error:#}");
                }
            }
            None => {
                self.images.fetch(&engine.docker, blueprint.image).await?;
                blueprint
                    .labels
                    .extend([(TERMS_LABEL.to_owned(), terms), (LINK_LABEL.to_owned(), link.display().to_string())]);
                engine.create(name, blueprint.body()).await?;
                let started = async {
                    engine.check_limits_of(name, profile).await?;
                    engine.start(name).await
                };
                let started = started.await;
                // It holds nothing yet, and a second start would fail with a less telling cause.
                if started.is_err() && !engine.is_running(name).await? {
                    engine.remove(name).await?;
                }
                return started;
            }
        }
        engine.start(name).await
    }

    /// `None` if the container stops instead.
    async fn await_runner(&self, name: &str, link: &Path) -> Result<Option<UnixStream>> {
        let (began, mut looked) = (Instant::now(), Instant::now());
        loop {
            if let Ok(stream) = self.dial(link).await {
                return Ok(Some(stream));
            }
            if looked.elapsed() >= LOOK_AT_THE_CONTAINER_EVERY {
                if !self.engine().await?.is_running(name).await? {
                    return Ok(None);
                }
                let cause = "the engine must share this machine's files, and gVisor needs --host-uds=create";
                ensure!(began.elapsed() < LISTEN_WITHIN, "its runner's socket did not appear; {cause}");
                looked = Instant::now();
            }
            tokio::time::sleep((began.elapsed() / 20).max(Duration::from_millis(1))).await;
        }
    }

    async fn dial(&self, link: &Path) -> std::io::Result<UnixStream> {
        sys::connect(&self.settings.data_dir.join(link), runner_dir::SOCKET).await
    }

    /// The container's root may be another user outside. The data directory keeps everyone else away.
    fn make_link(&self, link: &Path) -> Result<()> {
        let folder = self.settings.data_dir.join(link);
        data_dir::create(&folder)?;
        Ok(sys::set_mode(&folder, 0o777)?)
    }

    async fn start(&self, berth: Berth<'_>) -> Result<()> {
        let (engine, layout) = (self.engine().await?, self.layout(berth.workspace));
        let (name, link) = (layout.container(berth.purpose), layout.link(berth.purpose));
        // Twice, because a container that was found running may have been on its way out.
        for _ in 0..2 {
            let labels = self.labels_with([(WORKSPACE_LABEL, layout.id), (NAME_LABEL, &berth.workspace.folder)]);
            self.launch(&name, &link, berth.profile, labels, Some(self.storage(engine, berth).await?)).await?;
            if self.await_runner(&name, &link).await?.is_some() {
                return Ok(());
            }
        }
        bail!("its runner exited at once: {}", engine.last_words(&name).await)
    }

    fn removal(&self, name: String, link: &Path) -> Removal {
        Removal {
            engine: self.engine.get().cloned(),
            name,
            link: self.settings.data_dir.join(link),
            removals: self.removals.clone(),
        }
    }

    async fn remove_workspace(&self, id: &str, with_files: bool) -> Result<()> {
        let (engine, layout) = (self.engine().await?, Layout { data_dir: &self.settings.data_dir, id });
        let ours = [(STORE_LABEL, self.labels[STORE_LABEL].as_str()), (WORKSPACE_LABEL, id)];
        for (container, _) in
            engine.containers(&ours.map(|(name, value)| (name.to_owned(), value.to_owned())).into()).await?
        {
            engine.remove(&container).await?;
        }
        layout.notes().clear(Note::Awake);
        if with_files {
            for volume in layout.volumes() {
                engine.remove_volume(&volume).await?;
            }
            sys::remove_tree(&layout.folder())?;
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Backend for Containers {
    fn name(&self) -> &'static str {
        "docker"
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(self)
    }

    fn build(&self, _: &Workspace) -> String {
        kit::build(&self.settings.data_dir.join(KIT))
    }

    fn runner_config(&self, _: &Workspace, profile: &Profile) -> RunnerConfig {
        sandbox_config(&self.settings, profile, &self.settings.container_folder)
    }

    async fn needs_attention(&self, workspace: &Workspace) -> bool {
        self.layout(workspace).notes().has(Note::Awake)
    }

    async fn prepare(&self, berth: Berth<'_>) -> Result<()> {
        let layout = self.layout(berth.workspace);
        let link = layout.link(berth.purpose);
        self.make_link(&link)?;
        if !matches!(berth.purpose, Purpose::ReadOnly(_)) && layout.notes().has(Note::Replacing) {
            // An executor was lost in the middle of it. The old container is the last to go.
            let is_past_return = self.engine().await?.inspect(&layout.container(&Purpose::Main)).await?.is_none();
            self.settle_replacement(berth.workspace, is_past_return).await?;
        }
        if !matches!(berth.purpose, Purpose::ReadOnly(_)) {
            layout.notes().clear(Note::LastSeen);
        }
        match berth.purpose {
            Purpose::Main => layout.notes().set(Note::Awake)?,
            Purpose::ReadOnly(_) => {}
            Purpose::Replacement { .. } => {
                self.fetch_image(berth.profile).await?;
                layout.notes().set(Note::Replacing)?;
                self.engine().await?.kill(&layout.container(&Purpose::Main), Duration::ZERO).await?;
            }
        }
        // A runner that is there is adopted without a word to the engine, which may be restarting.
        if self.dial(&link).await.is_ok() {
            return Ok(());
        }
        let started = self.start(berth).await;
        if started.is_err() && *berth.purpose == Purpose::Main {
            layout.notes().clear(Note::Awake);
        }
        started
    }

    async fn connect(&self, berth: Berth<'_>) -> Result<Box<dyn ByteStream>> {
        let dialled = self.dial(&self.layout(berth.workspace).link(berth.purpose)).await;
        // The runner that `prepare` found may have been on its way out.
        Ok(Box::new(dialled.map_err(|error| Passing(error.into()))?))
    }

    async fn stop(&self, berth: Berth<'_>) {
        let name = self.layout(berth.workspace).container(berth.purpose);
        if let Err(error) = async { self.engine().await?.kill(&name, Duration::ZERO).await }.await {
            tracing::warn!(container = name, "cannot stop it: {error:#}");
        }
    }

    async fn destroy(&self, workspace: &Workspace) -> Result<()> {
        self.remove_workspace(id_of(workspace), true).await
    }

    async fn throwaway(&self, profile: &Profile, holder: ExecutorId) -> Result<Vacant> {
        self.fetch_image(profile).await?;
        let id = uuid::Uuid::new_v4();
        let (name, link) = (format!("toolyard-throwaway-{id}"), Path::new(THROWAWAYS).join(id.to_string()));
        let guard = self.removal(name.clone(), &link);
        self.make_link(&link)?;
        self.launch(&name, &link, profile, self.labels_with([(HOLDER_LABEL, &holder.to_string())]), None).await?;
        let stream = self.await_runner(&name, &link).await?.context("its runner exited at once")?;
        let config = sandbox_config(&self.settings, profile, CODE_FOLDER);
        Ok(Vacant { name, stream: Box::new(stream), config, guard: Box::new(guard) })
    }
}

/// Dropping it removes a container and its socket's folder. If that fails, the container is an orphan by its label.
struct Removal {
    engine: Option<Arc<Engine>>,
    name: String,
    link: PathBuf,
    removals: TaskTracker,
}

impl Drop for Removal {
    fn drop(&mut self) {
        let _ = sys::remove_tree(&self.link);
        if let Some(engine) = self.engine.take() {
            let name = std::mem::take(&mut self.name);
            self.removals.spawn(async move { engine.remove(&name).await });
        }
    }
}
