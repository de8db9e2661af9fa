//! Toolyard as it is run: one `serve`, or a process for each service.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::{
    Client, Engine, Nats, Postgres, Process, binary, clients_folder, descendants, eventually, free_port, repository,
    signal, until,
};

pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// A scratch folder that serves as the current folder and the home of all that a test starts.
pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        let permissions = fs::Permissions::from_mode(0o755);
        let folder = tempfile::Builder::new().prefix("toolyard-e2e-").permissions(permissions).tempdir().unwrap();
        fs::create_dir(folder.path().join("home")).unwrap();
        Self(folder)
    }
}

impl Folder {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn environment(&self) -> Vec<(&'static str, std::ffi::OsString)> {
        let path = std::env::var_os("PATH").unwrap();
        // So that no test's search leaves the machine.
        static NO_PROVIDER: LazyLock<String> = LazyLock::new(|| format!("http://127.0.0.1:{}", free_port()));
        let providers =
            ["TOOLYARD_BRAVE_URL", "TOOLYARD_CROSSREF_URL", "TOOLYARD_DUCKDUCKGO_URL", "TOOLYARD_WIKIPEDIA_URL"];
        let own = [("PATH", path), ("HOME", self.join("home").into()), ("TOOLYARD_DATA_DIR", self.join("data").into())];
        own.into_iter().chain(providers.map(|name| (name, NO_PROVIDER.as_str().into()))).collect()
    }

    pub fn toolyard(&self, arguments: &[&str], settings: Settings) -> Command {
        let mut command = Command::new(binary());
        command
            .args(arguments)
            .current_dir(self.path())
            .env_clear()
            .envs(self.environment())
            .envs(settings.iter().copied());
        command
    }

    /// Runs a command that ends by itself.
    pub async fn run(&self, arguments: &[&str], settings: Settings<'_>) -> Output {
        let output = tokio::process::Command::from(self.toolyard(arguments, settings))
            .stdin(std::process::Stdio::null())
            .kill_on_drop(true)
            .output();
        tokio::time::timeout(crate::PATIENCE, output).await.expect("it did not end").unwrap()
    }

    /// What a command that must succeed prints.
    pub async fn printed(&self, arguments: &[&str], settings: Settings<'_>) -> String {
        let output = self.run(arguments, settings).await;
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Starts one of the programs of `e2e/clients`.
    pub fn program(&self, name: &str, arguments: &[&str]) -> Process {
        let mut command = Command::new(repository().join("e2e/clients/start.sh"));
        command.arg(clients_folder()).arg(name).args(arguments);
        command.current_dir(self.path()).env_clear().envs(self.environment());
        command.envs(std::env::vars().filter(|(name, _)| name == "TOOLYARD_E2E_SCREENSHOTS"));
        Process::start(command, &self.new_log(name))
    }

    fn new_log(&self, name: &str) -> PathBuf {
        (1..).map(|number| self.join(&format!("{name}-{number}.log"))).find(|log| !log.exists()).unwrap()
    }

    /// The living runners of every data directory in here.
    pub fn runners(&self) -> Vec<u32> {
        let in_containers = self.container_sites().into_iter().flat_map(|data| Engine::get().runners(&data));
        let in_pods = self.namespace().into_iter().flat_map(|namespace| namespace.processes("--in-pod"));
        self.runners_in("").into_iter().chain(in_containers).chain(in_pods).collect()
    }

    fn container_sites(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(self.path()).into_iter().flatten().flatten().map(|entry| entry.path());
        all.filter(|data| data.join("containers").exists() && Engine::of_suite().is_some()).collect()
    }

    /// Those on the host, of the data directories whose names end so.
    pub fn runners_in(&self, name: &str) -> Vec<u32> {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let states = entries(self.path().to_owned())
            .filter(|data| data.to_str().unwrap().ends_with(name))
            .flat_map(|data| entries(data.join("runners")));
        let is_held = |state: &PathBuf| {
            fs::File::open(state.join("runner.lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
        };
        states
            .filter(is_held)
            .filter_map(|state| fs::read_link(state.join("runner.pid")).ok()?.to_str()?.parse().ok())
            .collect()
    }
}

impl Drop for Folder {
    /// Runners outlive their servers by design.
    fn drop(&mut self) {
        self.container_sites().iter().for_each(|data| Engine::get().remove_site(&crate::engine::fingerprint(data)));
        if let Some(namespace) = self.namespace() {
            let _ = namespace.attempt("delete pods --all --grace-period=1 --wait=false", "");
            let _ = namespace.attempt(&format!("delete namespace {} --wait=false", namespace.0), "");
        }
        self.qemus().into_iter().for_each(|qemu| signal(qemu, Signal::SIGKILL));
        for runner in self.runners_in("") {
            signal(runner, Signal::SIGSTOP);
            descendants(runner).into_iter().chain([runner]).for_each(|pid| signal(pid, Signal::SIGKILL));
        }
    }
}

/// `toolyard serve`, with its private Postgres and NATS.
pub struct Server {
    pub client: Client,
    pub process: Process,
    pub folder: Folder,
}

impl Server {
    pub async fn start(settings: Settings<'_>) -> Self {
        Self::start_in(Folder::default(), settings, |_| {}).await
    }

    /// The server of a test that every back end must pass. Such a test sees the workspace only through the tools.
    pub async fn for_suite(settings: Settings<'_>) -> Self {
        Self::configured("", settings).await
    }

    /// The same, with a `toolyard.toml`.
    pub async fn configured(toml: &str, settings: Settings<'_>) -> Self {
        let (folder, engine) = (Folder::default(), Engine::of_suite());
        Postgres::initialise(&folder.join("data/postgres/data"));
        let needs_profile = crate::is_on_vm() && !toml.contains("[profiles.vm]");
        let profile = needs_profile.then(|| format!("\n[profiles.vm]\n{}\nmemory = '1gb'", crate::EMULATED_VM));
        fs::write(folder.join("toolyard.toml"), toml.to_owned() + &profile.unwrap_or_default()).unwrap();
        let in_vms = if crate::is_on_vm() { crate::vm_settings() } else { Vec::new() };
        let in_pods = if crate::is_on_kubernetes() { folder.make_namespace() } else { Vec::new() };
        let in_pods = in_pods.iter().map(|(name, value)| (*name, value.as_str()));
        let backend: Vec<_> = engine.iter().flat_map(Engine::settings).chain(in_pods).chain(in_vms).collect();
        Self::start_in(folder, &[&backend, settings].concat(), |_| {}).await
    }

    pub async fn start_in(folder: Folder, settings: Settings<'_>, adjust: impl FnOnce(&mut Command)) -> Self {
        let port = free_port();
        let mut command = folder.toolyard(&["serve"], settings);
        adjust(command.env("PORT", port.to_string()));
        let earlier = starts_in(&folder);
        let mut server = Self {
            client: Client::new(port, None),
            process: Process::start(command, &folder.join("serve.log")),
            folder,
        };
        server.ready(earlier).await;
        let chosen = settings.iter().find(|(name, _)| *name == "TOOLYARD_TOKEN").map(|(_, token)| token.to_string());
        server.client.token =
            chosen.or_else(|| Some(fs::read_to_string(server.folder.join("data/token")).ok()?.trim().to_owned()));
        server
    }

    /// The client keeps its token.
    pub async fn restart(&mut self, changes: Settings<'_>) {
        let earlier = starts_in(&self.folder);
        self.process.restart(changes);
        self.ready(earlier).await;
    }

    /// The banner shows that what answers on the port is this start of this server.
    async fn ready(&mut self, earlier_starts: usize) {
        until("the server's banner", async || {
            assert!(!self.process.has_exited(), "the server has exited");
            starts_in(&self.folder) > earlier_starts
        })
        .await;
        eventually("the server", async || self.client.ready_with(1).await).await;
    }
}

fn starts_in(folder: &Folder) -> usize {
    String::from_utf8_lossy(&fs::read(folder.join("serve.log")).unwrap_or_default())
        .matches("Toolyard is ready at")
        .count()
}

/// The services apart, on a Postgres and a NATS of the test's own.
pub struct Fleet {
    pub client: Client,
    pub gateway: Process,
    pub executor: Process,
    pub jobs: Process,
    pub nats: Nats,
    pub postgres: Postgres,
    pub folder: Folder,
    settings: Vec<(String, String)>,
}

impl Fleet {
    pub const TOKEN: &str = "the-fleets-token";

    /// One of each service, with the executor in the site `one`.
    pub async fn start(settings: Settings<'_>) -> Self {
        Self::start_in(Folder::default(), settings).await
    }

    pub async fn start_in(folder: Folder, settings: Settings<'_>) -> Self {
        let (postgres, nats) = tokio::join!(Postgres::start(folder.path()), Nats::start(folder.path(), None));
        let url = nats.url();
        let shared = [&[("NATS_URL", url.as_str())], settings].concat();
        let (gateway, client) = folder.gateway(&postgres.url(), &shared);
        let jobs = folder.jobs(&postgres.url(), &shared);
        let executor = folder.executor("one", &shared);
        let settings = shared.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let fleet = Self { client, gateway, executor, jobs, nats, postgres, folder, settings };
        fleet.client.await_workers(1).await;
        fleet
    }

    /// Returns once no call can be sent to it any more.
    pub async fn kill_executor(&mut self) {
        self.executor.kill();
        self.nats.await_hang_ups().await;
    }

    /// The same for the job service.
    pub async fn kill_jobs(&mut self) {
        self.jobs.kill();
        self.nats.await_hang_ups().await;
    }

    pub async fn another_gateway(&self, changes: Settings<'_>) -> (Process, Client) {
        let (process, client) = self.folder.gateway(&self.postgres.url(), &[&self.settings(), changes].concat());
        client.await_workers(1).await;
        (process, client)
    }

    /// Starts a replica of the research service.
    pub async fn research(&self) -> Process {
        let process = self.folder.service("research", &[("DATABASE_URL", &self.postgres.url())], &self.settings());
        crate::until("the research service", async || process.log().contains("is ready")).await;
        process
    }

    /// Starts a replica of the repos service, which alone is given `keys`.
    pub async fn repos(&self, keys: Settings<'_>) -> Process {
        let process =
            self.folder.service("repos", &[("DATABASE_URL", &self.postgres.url())], &[&self.settings(), keys].concat());
        crate::until("the repos service", async || process.log().contains("is ready")).await;
        process
    }

    /// Starts a replica of the bridge, which alone is given `credential`.
    pub async fn bridge(&self, credential: Settings<'_>) -> Process {
        let process = self.folder.service(
            "bridge",
            &[("DATABASE_URL", &self.postgres.url())],
            &[&self.settings(), credential].concat(),
        );
        crate::until("the bridge", async || process.log().contains("is ready")).await;
        process
    }

    /// Runs one of the operator's commands, which must succeed.
    pub async fn operate(&self, arguments: &[&str]) -> String {
        self.folder.printed(arguments, &[("NATS_URL", &self.nats.url())]).await
    }

    /// The JSON lines that one of the operator's commands prints.
    pub async fn rows(&self, arguments: &[&str]) -> Vec<serde_json::Value> {
        self.operate(&[arguments, &["--json"]].concat())
            .await
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// What one of the operator's commands says when it fails, as it must.
    pub async fn refused(&self, arguments: &[&str]) -> String {
        let output = self.folder.run(arguments, &[("NATS_URL", &self.nats.url())]).await;
        assert!(!output.status.success(), "{arguments:?} succeeded");
        String::from_utf8(output.stderr).unwrap()
    }

    /// A client with a new API token. `user` may be followed by flags.
    pub async fn client_of(&self, user: &[&str]) -> Client {
        let token = self.operate(&[&["token", "create"], user].concat()).await;
        Client::new(self.client.port, Some(token.trim().to_owned()))
    }

    /// What every process of the fleet is given, for starting more of them.
    pub fn settings(&self) -> Vec<(&str, &str)> {
        self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
    }
}

impl Folder {
    pub fn gateway(&self, database_url: &str, settings: Settings) -> (Process, Client) {
        let port = free_port();
        let process = self.service(
            "gateway",
            &[("PORT", &port.to_string()), ("TOOLYARD_TOKEN", Fleet::TOKEN), ("DATABASE_URL", database_url)],
            settings,
        );
        (process, Client::new(port, Some(Fleet::TOKEN.to_owned())))
    }

    pub fn jobs(&self, database_url: &str, settings: Settings) -> Process {
        self.service("jobs", &[("DATABASE_URL", database_url)], settings)
    }

    /// Executors of one site share its data directory.
    pub fn executor(&self, site: &str, settings: Settings) -> Process {
        let data = self.join(&format!("site-{site}"));
        self.service("executor", &[("TOOLYARD_SITE", site), ("TOOLYARD_DATA_DIR", data.to_str().unwrap())], settings)
    }

    fn service(&self, name: &str, own: Settings, settings: Settings) -> Process {
        Process::start(self.toolyard(&[name], &[own, settings].concat()), &self.new_log(name))
    }
}
