use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{MAX_OFFSET, n, yes};

#[derive(Deserialize, JsonSchema)]
pub struct CaptureDisplay {
    /// Has no effect, as the picture is a PNG.
    #[serde(default = "n::<85>")]
    #[schemars(range(min = 1, max = 100))]
    pub quality: u64,
}

#[derive(Deserialize, JsonSchema)]
pub struct CaptureWindow {
    #[schemars(range(min = 1, max = MAX_OFFSET))]
    pub pid: u64,
    #[serde(flatten)]
    pub picture: CaptureDisplay,
    /// Also look among its descendants' windows.
    #[serde(default = "yes")]
    pub include_process_tree: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct ComputerWindows {
    /// Case is ignored.
    #[schemars(length(max = 256))]
    pub title_contains: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ComputerAction {
    Observe,
    Click,
    DoubleClick,
    Move,
    Drag,
    Scroll,
    Type,
    Key,
    KeySequence,
    Wait,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MouseButton {
    #[default]
    Left,
    Right,
    Middle,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
pub struct Point {
    #[schemars(range(min = 0, max = 32767))]
    pub x: u32,
    #[schemars(range(min = 0, max = 32767))]
    pub y: u32,
}

#[derive(Deserialize, JsonSchema)]
pub struct KeySegment {
    /// None is a pause.
    #[schemars(length(max = 5), inner(length(min = 1, max = 24)))]
    pub keys: Vec<String>,
    #[schemars(range(min = 1, max = 5000))]
    pub duration_ms: u64,
}

#[derive(Deserialize, JsonSchema)]
pub struct ComputerUse {
    pub action: ComputerAction,
    /// For observe: from host_computer_windows.
    #[schemars(length(min = 5, max = 100))]
    pub window_id: Option<String>,
    /// For every other action: from the latest result.
    #[schemars(length(min = 1, max = 80))]
    pub observation_id: Option<String>,
    /// For click, double_click, move and scroll: a pixel of the latest picture.
    #[schemars(range(min = 0, max = 32767))]
    pub x: Option<u32>,
    #[schemars(range(min = 0, max = 32767))]
    pub y: Option<u32>,
    #[serde(default)]
    pub button: MouseButton,
    /// For type. No control characters: press ENTER with key.
    #[schemars(length(max = 4096))]
    pub text: Option<String>,
    /// For key: pressed together, such as ["CTRL", "S"].
    #[schemars(length(min = 1, max = 5), inner(length(min = 1, max = 24)))]
    pub keys: Option<Vec<String>>,
    #[serde(default)]
    #[schemars(range(min = 0, max = 5000))]
    pub hold_ms: u64,
    /// For key_sequence: 5000 ms in all. A key that neighbours share stays down.
    #[schemars(length(min = 1, max = 32))]
    pub sequence: Option<Vec<KeySegment>>,
    /// For drag.
    #[schemars(length(min = 2, max = 256))]
    pub path: Option<Vec<Point>>,
    /// For drag and wait.
    #[serde(default = "n::<300>")]
    #[schemars(range(min = 0, max = 5000))]
    pub duration_ms: u64,
    /// Notches of the wheel; positive is down.
    #[serde(default)]
    #[schemars(range(min = -20, max = 20))]
    pub scroll_y: i32,
    /// Positive is right.
    #[serde(default)]
    #[schemars(range(min = -20, max = 20))]
    pub scroll_x: i32,
    /// For observe: a wider window's pictures are scaled down.
    #[serde(default = "n::<1600>")]
    #[schemars(range(min = 640, max = 1920))]
    pub max_width: u64,
    /// Has no effect, as the picture is a PNG.
    #[serde(default = "n::<70>")]
    #[schemars(range(min = 30, max = 90))]
    pub quality: u64,
    /// The pause before the picture is taken.
    #[serde(default = "n::<100>")]
    #[schemars(range(min = 0, max = 1000))]
    pub settle_ms: u64,
}
