use schemars::JsonSchema;
use serde::Deserialize;

use super::{n, yes};

#[derive(Deserialize, JsonSchema)]
pub struct InRepository {
    /// Any folder of a git repository in the workspace.
    #[schemars(length(min = 1, max = 4096))]
    pub repo_path: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct TaskOptions {
    /// A Python virtual environment in the workspace. The sandbox gets a read-only copy, first on its PATH.
    #[schemars(length(max = 4096))]
    pub python_env: Option<String>,
    /// Repeating the call with the same key returns the first job.
    #[schemars(length(min = 1, max = 200))]
    pub idempotency_key: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct DelegateTask {
    /// All that the agent needs to know: it cannot ask, and has no network.
    #[schemars(length(min = 1, max = 500_000))]
    pub task: String,
    #[serde(flatten)]
    pub repository: InRepository,
    /// An id from list_models. Default: its default.
    pub model: Option<String>,
    #[serde(default = "n::<60>")]
    #[schemars(range(min = 1))]
    pub max_turns: u64,
    /// The agent's own time, up to 240.
    #[serde(default = "minutes::<30>")]
    #[schemars(range(min = 0.01))]
    pub timeout_minutes: f64,
    /// Give the agent a guide to working carefully.
    #[serde(default = "yes")]
    pub use_executor_guide: bool,
    /// false: send the task with nothing before it.
    #[serde(default = "yes")]
    pub preamble: bool,
    #[serde(flatten)]
    pub options: TaskOptions,
}

#[derive(Deserialize, JsonSchema)]
pub struct RunChecks {
    #[serde(flatten)]
    pub repository: InRepository,
    /// Any branch or commit.
    #[schemars(length(min = 1, max = 200))]
    pub branch: String,
    /// Run by bash at the root of the checkout.
    #[schemars(length(min = 1, max = 4000))]
    pub command: String,
    /// Up to 60.
    #[serde(default = "minutes::<15>")]
    #[schemars(range(min = 0.01))]
    pub timeout_minutes: f64,
    /// Return an earlier pass of the same commit, command, image and environment, if there is one.
    #[serde(default)]
    pub reuse: bool,
    #[serde(flatten)]
    pub options: TaskOptions,
}

#[derive(Deserialize, JsonSchema)]
pub struct CleanupDelegation {
    #[serde(flatten)]
    pub repository: InRepository,
    /// As delegate_task gave it: agent/ID.
    #[schemars(length(min = 1, max = 200))]
    pub branch: String,
}

fn minutes<const N: u32>() -> f64 {
    N.into()
}
