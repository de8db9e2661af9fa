//! The harness of the black-box tests and the benchmarks. It starts the real binary, Postgres and NATS, and
//! speaks to them only as a client or an operator would. It imports none of the product's crates.
#![expect(clippy::unwrap_used, reason = "a harness fails by panicking")]

mod balancer;
mod client;
mod cluster;
mod engine;
mod engine_gate;
pub mod github;
mod guests;
pub mod model;
mod network_plugin;
mod process;
mod proxy;
mod rigs;
mod stack;
mod terminal;
pub mod web;

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use crate::balancer::Balancer;
pub use crate::client::{Answer, Client, messages_in};
pub use crate::cluster::{Namespace, SERVICES_IMAGE, attempt, is_on_kubernetes};
pub use crate::engine::{Engine, WORKSPACE_IMAGE};
pub use crate::engine_gate::EngineGate;
pub use crate::guests::{EMULATED_VM, is_on_vm, vm_image, vm_settings};
pub use crate::network_plugin::NetworkPlugin;
pub use crate::process::{Process, anonymous_kib, descendants, is_alive, resident_kib, signal};
pub use crate::proxy::{Line, Proxy};
pub use crate::rigs::{Nats, Postgres, await_port, free_port};
pub use crate::stack::{Fleet, Folder, Server, Settings};
pub use crate::terminal::Terminal;

/// Generous, since only a failing test waits this long, but shorter than a default lease.
const PATIENCE: Duration = Duration::from_secs(110);

/// Polls until `check` succeeds. On giving up, the panic shows what it last saw.
pub async fn eventually<T, Seen: Debug>(what: &str, check: impl AsyncFnMut() -> Result<T, Seen>) -> T {
    within(PATIENCE, what, check).await
}

/// The same, for work that has a longer limit of its own.
pub async fn within<T, Seen: Debug>(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<T, Seen>) -> T {
    let began = Instant::now();
    loop {
        match check().await {
            Ok(found) => return found,
            Err(seen) => assert!(began.elapsed() < limit, "gave up waiting for {what}; last seen: {seen:?}"),
        }
        tokio::time::sleep((began.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(()).ok_or(false)).await;
}

/// `TOOLYARD_E2E_BIN`, or the binary that was built beside this one.
pub fn binary() -> PathBuf {
    let built = || {
        let this = std::env::current_exe().unwrap();
        this.ancestors().skip(1).take(2).map(|folder| folder.join("toolyard")).find(|path| path.is_file())
    };
    std::env::var_os("TOOLYARD_E2E_BIN")
        .map(PathBuf::from)
        .or_else(built)
        .expect("build toolyard first, as e2e/test.sh does")
}

pub fn repository() -> PathBuf {
    std::env::var_os("TOOLYARD_E2E_ROOT")
        .map_or_else(|| PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(".."), PathBuf::from)
}

/// Where `e2e/clients/install.sh` put the SDKs.
pub fn clients_folder() -> PathBuf {
    std::env::var_os("TOOLYARD_E2E_CLIENTS").expect("the SDK clients are installed by e2e/test.sh").into()
}

pub fn chromium() -> String {
    let path = std::env::var_os("PATH").unwrap();
    let found = std::env::split_paths(&path).map(|folder| folder.join("chromium")).find(|path| path.is_file());
    found.expect("chromium is not on PATH").to_str().unwrap().to_owned()
}
