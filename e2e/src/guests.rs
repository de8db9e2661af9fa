//! VMs, from what `e2e/rig/vms.sh` has made.

use std::path::PathBuf;

use serde_json::Value;

use crate::Folder;

/// The keys of a profile that any machine can boot.
pub const EMULATED_VM: &str = "backend = 'vm'\nvm.emulation = true";

pub fn is_on_vm() -> bool {
    std::env::var("TOOLYARD_E2E_BACKEND").is_ok_and(|backend| backend == "vm")
}

fn from_rig(name: &str) -> String {
    std::env::var(name).expect("this test needs a VM image; run it with e2e/test.sh")
}

/// The folder of the one version.
pub fn vm_image() -> PathBuf {
    let mut versions = std::fs::read_dir(from_rig("TOOLYARD_E2E_VM_IMAGES") + "/debian").unwrap();
    versions.next().unwrap().unwrap().path()
}

/// What makes a worker use VMs.
pub fn vm_settings() -> Vec<(&'static str, &'static str)> {
    let own = [("TOOLYARD_VM_IMAGES", "TOOLYARD_E2E_VM_IMAGES"), ("TOOLYARD_RUNNER_BIN", "TOOLYARD_E2E_VM_RUNNER")];
    let own = own.map(|(name, source)| (name, &*from_rig(source).leak()));
    [&[("DEVBOX_RUNTIME_MODE", "vm")], &own[..]].concat()
}

impl Folder {
    /// What `toolyard vm list` says of every data directory in here.
    pub fn vms(&self) -> Vec<Value> {
        let all = std::fs::read_dir(self.path()).into_iter().flatten().flatten().map(|entry| entry.path());
        let list = |data: PathBuf| {
            let mut list = self.toolyard(&["vm", "list", "--json"], &[("TOOLYARD_DATA_DIR", data.to_str().unwrap())]);
            String::from_utf8(list.output().unwrap().stdout).unwrap()
        };
        let listed: String = all.filter(|data| data.join("vms").exists()).map(list).collect();
        listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The process ids of the QEMUs that run.
    pub fn qemus(&self) -> Vec<u32> {
        self.vms().iter().filter_map(|vm| vm["pid"].as_u64()?.try_into().ok()).collect()
    }
}
