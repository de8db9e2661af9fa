use schemars::JsonSchema;
use serde::Deserialize;

use super::n;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TerminalAction {
    Open,
    Send,
    Read,
    Close,
    List,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TerminalView {
    Output,
    Screen,
}

#[derive(Deserialize, JsonSchema)]
pub struct Terminal {
    pub action: TerminalAction,
    pub terminal_id: Option<String>,
    /// For open. Default: a shell.
    pub command: Option<String>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    #[schemars(range(min = 5, max = 200))]
    pub rows: Option<u16>,
    #[schemars(range(min = 20, max = 400))]
    pub cols: Option<u16>,
    /// Text to type. A newline is Enter.
    #[serde(default)]
    #[schemars(length(max = 65536))]
    pub input: String,
    /// Pressed after input, such as Enter, Up or Ctrl-C.
    #[serde(default)]
    #[schemars(length(max = 100))]
    pub keys: Vec<String>,
    /// Default: new output, or a full-screen program's screen.
    pub view: Option<TerminalView>,
    /// Wait for this regex instead of for quiet.
    #[schemars(length(max = 1000))]
    pub wait_for: Option<String>,
    #[serde(default = "n::<300>")]
    #[schemars(range(max = 30000))]
    pub quiet_ms: u64,
    #[serde(default = "n::<10>")]
    #[schemars(range(max = 85), extend("x-limit" = "wait"))]
    pub timeout_seconds: u64,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ShareAction {
    Download,
    Upload,
    Port,
    Revoke,
}

#[derive(Deserialize, JsonSchema)]
pub struct Share {
    pub action: ShareAction,
    pub path: Option<String>,
    pub port: Option<u16>,
    #[serde(default = "n::<3600>")]
    #[schemars(range(min = 1, max = 604_800))]
    pub expires_seconds: u64,
    /// For revoke: an id, or all.
    #[schemars(length(max = 100))]
    pub link_id: Option<String>,
}
