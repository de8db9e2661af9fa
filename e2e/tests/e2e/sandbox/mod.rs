//! What every back end of sandboxes must do, besides the suite. These tests too see one only through the tools.

mod archives;
mod limits;
mod sleep;

use toolyard_e2e::{Server, WORKSPACE_IMAGE};

pub use self::archives::{archive, files_of};

/// A server whose default profile has these lines of TOML.
pub async fn with_profile(lines: &str) -> Server {
    Server::configured(
        &format!("[profiles.container]\nbackend = 'container'\n{lines}"),
        &[("MCP_JOB_HEARTBEAT_MS", "250")],
    )
    .await
}

/// A server that runs Python, with these lines of TOML first.
pub async fn with_python(lines: &str) -> Server {
    Server::configured(&format!("{lines}\n[languages.python]\nimage = '{WORKSPACE_IMAGE}'"), &[]).await
}
