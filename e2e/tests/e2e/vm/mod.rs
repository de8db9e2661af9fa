//! Real guests, and stand-ins for hostile ones. These tests work with emulation, so any machine can run them.

mod confinement;
mod hostile;
mod lifecycle;
mod operator;
mod refusals;
mod stand_in;

use std::fs;

use serde_json::json;
use toolyard_e2e::{Answer, Client, EMULATED_VM, Fleet, Folder, Settings, vm_image, vm_settings};

/// The shipped profile, with more lines.
fn profile(lines: &str) -> String {
    format!("[profiles.vm]\n{EMULATED_VM}\nmemory = '512mb'\n{lines}\n")
}

async fn start_fleet(folder: Folder, toml: &str, settings: Settings<'_>) -> Fleet {
    fs::write(folder.join("toolyard.toml"), toml).unwrap();
    Fleet::start_in(folder, &[&vm_settings(), &[("MCP_JOB_HEARTBEAT_MS", "500")][..], settings].concat()).await
}

/// A folder of images that a test may change, with the rig's version under that name. Returns the version's folder.
fn copy_image(folder: &Folder, date: &str) -> std::path::PathBuf {
    let version = vm_image().file_name().unwrap().to_str().unwrap().split_once('-').unwrap().1.to_owned();
    let copy = folder.join(&format!("images/debian/{date}-{version}"));
    fs::create_dir_all(&copy).unwrap();
    for part in ["kernel", "modules.cpio", "SHA256SUMS"] {
        fs::copy(vm_image().join(part), copy.join(part)).unwrap();
    }
    std::os::unix::fs::symlink(vm_image().join("root.squashfs"), copy.join("root.squashfs")).unwrap();
    copy
}

async fn create(client: &Client, name: &str, profile: &str) {
    client.ok("devbox_workspace", json!({ "action": "create", "name": name, "profile": profile })).await;
}

async fn exec_in(client: &Client, workspace: &str, command: &str) -> Answer {
    client.call("devbox_exec", json!({ "workspace": workspace, "command": command })).await
}

async fn sh_in(client: &Client, workspace: &str, command: &str) -> String {
    exec_in(client, workspace, command).await.succeeded().stdout().to_owned()
}

/// Runs `toolyard vm …` beside the fleet's executor. The error is what it says if it fails.
async fn operate(fleet: &Fleet, arguments: &[&str]) -> Result<String, String> {
    let data = fleet.folder.join("site-one");
    let settings = [&fleet.settings()[..], &[("TOOLYARD_DATA_DIR", data.to_str().unwrap())]].concat();
    let output = fleet.folder.run(&[&["vm"], arguments].concat(), &settings).await;
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(stdout) } else { Err(stderr) }
}
