//! What every back end of sandboxes must do, besides the suite. These tests too see one only through the tools.

mod archives;
mod limits;
mod sleep;
mod tasks;

use toolyard_e2e::{Server, WORKSPACE_IMAGE, is_on_kubernetes, is_on_vm};

pub use self::archives::{archive, files_of};

/// A server whose default profile has these lines of TOML.
pub async fn with_profile(lines: &str) -> Server {
    // A pod cannot ask for a limit on processes. The rig's kubelet gives each 128.
    let backend = if is_on_kubernetes() { "kubernetes" } else { "container" };
    let usual = if is_on_vm() {
        "vm]\nbackend = 'vm'\nvm.emulation = true".to_owned()
    } else {
        format!("{backend}]\nbackend = '{backend}'")
    };
    let lines: Vec<_> = lines.lines().filter(|line| !(is_on_kubernetes() && line.starts_with("processes"))).collect();
    Server::configured(&format!("[profiles.{usual}\n{}", lines.join("\n")), &[("MCP_JOB_HEARTBEAT_MS", "250")]).await
}

/// A server that runs Python, with these lines of TOML first.
pub async fn with_python(lines: &str) -> Server {
    let python = match is_on_vm() {
        true => "[code.sandbox]\nbackend = 'vm'\nvm.emulation = true".to_owned(),
        false => format!("[languages.python]\nimage = '{WORKSPACE_IMAGE}'"),
    };
    Server::configured(&format!("{lines}\n{python}"), &[]).await
}
