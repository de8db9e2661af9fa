//! The arguments of each tool. A field's comment is its description in the schema, so models read it.
//!
//! `workspace` and `site` belong to the route, which adds them to the schema.
//! Two schema extensions are for the catalog alone and are not advertised. `x-limit` names the setting that
//! lowers the maximum, and `x-keep-empty` marks an optional string whose empty value means something.

mod commands;
mod desktop;
mod files;
mod interactive;
mod jobs;
mod repos;
mod web;

use schemars::JsonSchema;
use serde::Deserialize;

pub use self::commands::*;
pub use self::desktop::*;
pub use self::files::*;
pub use self::interactive::*;
pub use self::jobs::*;
pub use self::repos::*;
pub use self::web::*;

/// The largest whole number that JSON carries exactly.
pub(crate) const MAX_OFFSET: u64 = 9_007_199_254_740_991;

const NAME: &str = "^[a-z0-9_-]+$";

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkspaceAction {
    Create,
    Delete,
    Share,
    Unshare,
    Snapshot,
    Restore,
    Fork,
    DeleteSnapshot,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Sharing {
    #[default]
    Read,
    Write,
}

#[derive(Deserialize, JsonSchema)]
pub struct ManageWorkspace {
    pub action: WorkspaceAction,
    #[schemars(length(min = 1, max = 63), pattern(NAME))]
    pub name: String,
    /// What it is for, to be found again by.
    #[schemars(length(max = 1000))]
    pub description: Option<String>,
    /// One of devbox_capabilities' execution_profiles. Default: the site's own.
    pub profile: Option<String>,
    /// Default: a suitable site with room.
    pub site: Option<String>,
    /// For share and unshare: an e-mail address, group:NAME or service:NAME.
    #[schemars(length(max = 300))]
    pub with: Option<String>,
    /// For share: write also allows commands. Default: read.
    pub access: Option<Sharing>,
    /// An id. Default for restore: the newest.
    #[schemars(length(max = 100))]
    pub snapshot: Option<String>,
    /// For fork: the workspace to copy into name.
    pub from: Option<String>,
    #[serde(flatten)]
    pub forcible: Forcible,
}

#[derive(Deserialize, JsonSchema)]
pub struct Forcible {
    /// Cancel running work rather than refuse.
    #[serde(default)]
    pub force: bool,
}

/// The argument that the route adds to every tool that works in a workspace.
#[derive(Deserialize)]
pub struct InWorkspace {
    workspace: Option<String>,
}

impl InWorkspace {
    pub fn name(&self) -> &str {
        self.workspace.as_deref().unwrap_or(toolyard_proto::DEFAULT_WORKSPACE)
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct NoArguments {}

#[derive(Deserialize, JsonSchema)]
pub struct Capabilities {
    /// Return this tool's definition instead.
    pub tool_name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Wait {
    #[schemars(range(min = 0.05, max = 85), extend("x-limit" = "wait"))]
    pub seconds: f64,
    /// Echoed in the result.
    #[serde(default)]
    #[schemars(length(max = 200))]
    pub reason: String,
}

fn n<const N: u64>() -> u64 {
    N
}

fn count<const N: usize>() -> usize {
    N
}

fn yes() -> bool {
    true
}
