//! The rig's Kubernetes, through `kubectl`.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{Folder, WORKSPACE_IMAGE, repository};

/// Toolyard's own image, with the binaries under test.
pub const SERVICES_IMAGE: &str = "toolyard-test/services";

pub fn is_on_kubernetes() -> bool {
    std::env::var("TOOLYARD_E2E_BACKEND").is_ok_and(|backend| backend == "kubernetes")
}

/// What a command prints, or else what it complains of.
pub fn attempt(program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|_| panic!("this test needs {program}; run it with e2e/test.sh"));
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_owned());
    std::thread::spawn(move || stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    if output.status.success() { Ok(stdout) } else { Err(format!("{program} {arguments:?}: {stdout}\n{stderr}")) }
}

#[derive(Clone)]
pub struct Namespace(pub String);

impl Namespace {
    /// `line` is split at spaces.
    pub fn attempt(&self, line: &str, input: &str) -> Result<String, String> {
        attempt("kubectl", &["--namespace", &self.0].into_iter().chain(line.split(' ')).collect::<Vec<_>>(), input)
    }

    pub fn run(&self, line: &str) -> String {
        self.attempt(line, "").unwrap()
    }

    pub fn list(&self, what: &str) -> Vec<Value> {
        let listed: Value = serde_json::from_str(&self.run(&format!("get {what} --output json"))).unwrap();
        listed["items"].as_array().unwrap().clone()
    }

    pub fn names(&self, what: &str) -> Vec<String> {
        self.list(what).iter().map(|object| object["metadata"]["name"].as_str().unwrap().to_owned()).collect()
    }

    /// The process ids of the runners in its pods, and of the relays to them.
    pub fn processes(&self, argument: &str) -> Vec<u32> {
        let uids = self.run("get pods --output jsonpath={.items[*].metadata.uid}");
        let is_one = |pid: &u32| {
            let [line, group] =
                ["cmdline", "cgroup"].map(|file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default());
            line.starts_with("/.toolyard/kit/")
                && line.split('\0').any(|word| word == argument)
                && uids.split_whitespace().any(|uid| group.contains(uid))
        };
        fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(is_one)
            .collect()
    }
}

impl Folder {
    /// `None` unless a site has been given one.
    pub fn namespace(&self) -> Option<Namespace> {
        fs::read_to_string(self.join("namespace")).ok().map(Namespace)
    }

    /// Makes a namespace as the chart does, and returns the settings of a worker with only the chart's rights in it.
    pub fn make_namespace(&self) -> Vec<(&'static str, String)> {
        let name = format!("toolyard-{:08x}", rand::random::<u32>());
        let (chart, values) = (
            repository().join("charts/toolyard"),
            format!("image.repository=x,workspaces.image=x,workspaces.namespace={name}"),
        );
        let only = ["--namespace", "default", "--show-only", "templates/workspaces.yaml", "--set", &values];
        let objects =
            attempt("helm", &[&["template", &name, chart.to_str().unwrap()], &only[..]].concat(), "").unwrap();
        attempt("kubectl", &["create", "--validate=false", "--filename", "-"], &objects).unwrap();
        fs::write(self.join("namespace"), &name).unwrap();
        let admins = fs::read_to_string(std::env::var("KUBECONFIG").unwrap()).unwrap();
        let workers = admins.replace("token:", &format!("as: 'system:serviceaccount:default:{name}-executor', token:"));
        fs::write(self.join("kubeconfig"), workers).unwrap();
        let fixed = [
            ("DEVBOX_RUNTIME_MODE", "kubernetes"),
            ("DEVBOX_IMAGE_NAME", WORKSPACE_IMAGE),
            ("TOOLYARD_RUNNER_IMAGE", &format!("{SERVICES_IMAGE}:this")),
            ("TOOLYARD_KUBERNETES_NAMESPACE", &name),
            // NATS is on loopback, where no canary could reach it.
            ("TOOLYARD_KUBERNETES_NETWORK_CHECK", "false"),
            ("KUBECONFIG", &self.join("kubeconfig").display().to_string()),
        ];
        fixed.map(|(setting, value)| (setting, value.to_owned())).into()
    }
}
