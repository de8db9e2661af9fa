//! A container engine of the rig's, through the `docker` command.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// The shipped workspace image, built on a local Debian.
pub const WORKSPACE_IMAGE: &str = "toolyard-test/workspace";

pub struct Engine {
    pub address: String,
}

impl Engine {
    /// The one that `TOOLYARD_E2E_BACKEND` names. `None` for the other back ends.
    pub fn of_suite() -> Option<Self> {
        let backend = std::env::var("TOOLYARD_E2E_BACKEND")
            .ok()
            .filter(|backend| ["docker", "podman"].contains(&backend.as_str()))?;
        let address = std::env::var(format!("TOOLYARD_E2E_{}", backend.to_uppercase()));
        Some(Self { address: address.expect("the engines are started by e2e/rig/engines.sh") })
    }

    pub fn get() -> Self {
        Self::of_suite().expect("this test needs an engine; run it with e2e/test.sh")
    }

    /// What makes a worker use it.
    pub fn settings(&self) -> [(&str, &str); 3] {
        [("DEVBOX_RUNTIME_MODE", "docker"), ("DOCKER_HOST", &self.address), ("DEVBOX_IMAGE_NAME", WORKSPACE_IMAGE)]
    }

    pub fn attempt(&self, arguments: &[&str]) -> Output {
        Command::new("docker").args(["--host", &self.address]).args(arguments).output().unwrap()
    }

    /// What a command that must succeed prints.
    pub fn run(&self, arguments: &[&str]) -> String {
        let output = self.attempt(arguments);
        assert!(output.status.success(), "docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    pub fn inspect(&self, container: &str) -> Value {
        serde_json::from_str::<Value>(&self.run(&["container", "inspect", container])).unwrap()[0].take()
    }

    /// The names of a site's containers, running or not.
    pub fn containers(&self, data_dir: &Path) -> Vec<String> {
        self.list(&["ps", "--all", "--format", "{{.Names}}"], &fingerprint(data_dir))
    }

    pub fn volumes(&self, data_dir: &Path) -> Vec<String> {
        self.list(&["volume", "ls", "--quiet"], &fingerprint(data_dir))
    }

    /// The process ids of a site's runners.
    pub fn runners(&self, data_dir: &Path) -> Vec<u32> {
        let pid = |name: String| {
            String::from_utf8(self.attempt(&["container", "inspect", "-f", "{{.State.Pid}}", &name]).stdout)
        };
        self.containers(data_dir)
            .into_iter()
            .filter_map(|name| pid(name).ok()?.trim().parse().ok())
            .filter(|pid| *pid > 0)
            .collect()
    }

    pub fn list(&self, command: &[&str], fingerprint: &str) -> Vec<String> {
        let listed = self.attempt(&[command, &["--filter", &format!("label=toolyard.store={fingerprint}")]].concat());
        String::from_utf8_lossy(&listed.stdout).lines().map(String::from).collect()
    }

    pub fn remove_site(&self, fingerprint: &str) {
        for (list, remove) in [(&["ps", "-aq"][..], &["rm", "-fv"][..]), (&["volume", "ls", "-q"], &["volume", "rm"])] {
            let found = self.list(list, fingerprint);
            if !found.is_empty() {
                self.attempt(&[remove, &found.iter().map(String::as_str).collect::<Vec<_>>()].concat());
            }
        }
    }
}

pub fn fingerprint(data_dir: &Path) -> String {
    std::fs::read_to_string(data_dir.join("site/fingerprint")).unwrap_or_else(|_| "none".to_owned()).trim().to_owned()
}
