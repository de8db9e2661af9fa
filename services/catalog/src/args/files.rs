use schemars::JsonSchema;
use serde::Deserialize;

use super::{MAX_OFFSET, count, n, yes};

#[derive(Deserialize, JsonSchema)]
pub struct Walk {
    /// Default: the workspace's folder.
    pub path: Option<String>,
    /// Folder names not to enter.
    #[serde(default = "generated_folders")]
    #[schemars(length(max = 32))]
    pub exclude_directories: Vec<String>,
    #[serde(default = "n::<30>")]
    #[schemars(range(min = 1, max = 300))]
    pub timeout_seconds: u64,
}

fn generated_folders() -> Vec<String> {
    [".git", "node_modules", ".cache", ".venv", "venv", "__pycache__"].map(String::from).into()
}

#[derive(Deserialize, JsonSchema)]
pub struct ListFiles {
    #[serde(flatten)]
    pub walk: Walk,
    #[serde(default)]
    pub recursive: bool,
    #[serde(default = "count::<4>")]
    #[schemars(range(min = 1, max = 20))]
    pub max_depth: usize,
    #[serde(default = "count::<5000>")]
    #[schemars(range(min = 1, max = 50000))]
    pub max_entries: usize,
}

#[derive(Deserialize, JsonSchema)]
pub struct SearchFiles {
    /// If it is not a valid regular expression, it is searched as plain text.
    #[schemars(length(min = 1))]
    pub pattern: String,
    #[serde(flatten)]
    pub walk: Walk,
    /// Which files, such as *.py or src/**/*.{ts,tsx}; a leading ! excludes.
    #[serde(default = "every_file")]
    pub glob: String,
    #[serde(default)]
    pub case_sensitive: bool,
    /// Lines to show before and after each match.
    #[serde(default)]
    #[schemars(range(min = 0, max = 50))]
    pub context_lines: usize,
    #[serde(default = "count::<200>")]
    #[schemars(range(min = 1, max = 5000))]
    pub max_matches: usize,
    #[serde(default = "count::<12>")]
    #[schemars(range(min = 1, max = 50))]
    pub max_depth: usize,
    #[serde(default = "n::<2_097_152>")]
    #[schemars(range(min = 1, max = 67_108_864))]
    pub max_file_bytes: u64,
    /// Also search hidden and git-ignored files.
    #[serde(default)]
    pub include_ignored: bool,
}

fn every_file() -> String {
    "*".to_owned()
}

#[derive(Deserialize, JsonSchema)]
pub struct ReadFile {
    #[schemars(length(min = 1))]
    pub path: String,
    /// The first line is 1.
    #[serde(default = "n::<1>")]
    #[schemars(range(min = 0, max = MAX_OFFSET))]
    pub start_line: u64,
    /// 0: no limit.
    #[serde(default)]
    #[schemars(range(min = 0, max = MAX_OFFSET))]
    pub max_lines: u64,
    #[serde(default = "count::<65536>")]
    #[schemars(range(min = 1, max = 4_000_000), extend("x-limit" = "transfer"))]
    pub max_bytes: usize,
}

#[derive(Deserialize, JsonSchema)]
pub struct ReadFiles {
    #[schemars(length(min = 1, max = 16), inner(length(min = 1, max = 4096)))]
    pub paths: Vec<String>,
    #[serde(default = "count::<8192>")]
    #[schemars(range(min = 1, max = 65536))]
    pub max_bytes_per_file: usize,
    #[serde(default = "count::<65536>")]
    #[schemars(range(min = 1, max = 262_144))]
    pub max_total_bytes: usize,
}

#[derive(Deserialize, JsonSchema)]
pub struct ReadTextRange {
    pub path: String,
    #[serde(default)]
    #[schemars(range(min = 0, max = MAX_OFFSET))]
    pub offset_bytes: u64,
    #[serde(default = "count::<16384>")]
    #[schemars(range(min = 4, max = 65536))]
    pub max_bytes: usize,
}

#[derive(Deserialize, JsonSchema)]
pub struct ReadLargeFile {
    #[schemars(length(min = 1))]
    pub path: String,
    #[serde(default)]
    #[schemars(range(min = 0, max = MAX_OFFSET))]
    pub offset_bytes: u64,
    #[serde(default = "count::<262_144>")]
    #[schemars(range(min = 1, max = 4_000_000), extend("x-limit" = "transfer"))]
    pub max_bytes: usize,
}

#[derive(Deserialize, JsonSchema)]
pub struct Destination {
    #[schemars(length(min = 1))]
    pub path: String,
    #[serde(default)]
    pub append: bool,
    #[serde(default = "yes")]
    pub create_dirs: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct WriteFile {
    #[serde(flatten)]
    pub to: Destination,
    pub content: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct WriteLargeFile {
    #[serde(flatten)]
    pub to: Destination,
    /// Give this or content_base64.
    #[schemars(extend("x-keep-empty" = true))]
    pub content: Option<String>,
    #[schemars(extend("x-keep-empty" = true))]
    pub content_base64: Option<String>,
    /// The hash of the bytes in this call, checked before writing.
    #[schemars(pattern("^[A-Fa-f0-9]{64}$"))]
    pub expected_sha256: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct WriteFileAtomic {
    #[serde(flatten)]
    pub to: Destination,
    #[schemars(length(max = 4_000_000), extend("x-limit" = "transfer"))]
    pub content_base64: String,
    /// From devbox_file_state, or "missing" for a new file.
    #[schemars(pattern("^(missing|[a-fA-F0-9]{64})$"))]
    pub expected_file_sha256: String,
    /// With append: the file's present size.
    #[schemars(range(min = 0, max = MAX_OFFSET))]
    pub expected_offset_bytes: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
pub struct FileState {
    #[schemars(length(min = 1))]
    pub path: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct EditFile {
    #[schemars(length(min = 1))]
    pub path: String,
    /// Made in order, each on the result of the one before.
    #[schemars(length(min = 1, max = 200))]
    pub edits: Vec<Edit>,
    /// Edit only if the file has this hash.
    #[schemars(pattern("^[a-fA-F0-9]{64}$"))]
    pub expected_file_sha256: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Edit {
    /// Must occur once, with the same indentation.
    #[schemars(length(min = 1))]
    pub old_text: String,
    pub new_text: String,
    /// Replace every occurrence.
    #[serde(default)]
    pub replace_all: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct WaitForFile {
    #[schemars(length(min = 1))]
    pub path: String,
    /// false: wait for it to disappear.
    #[serde(default = "yes")]
    pub should_exist: bool,
    #[serde(default)]
    #[schemars(range(min = 0, max = MAX_OFFSET))]
    pub min_bytes: u64,
    /// How long it must stay unchanged.
    #[serde(default)]
    #[schemars(range(min = 0, max = 30000))]
    pub stable_ms: u64,
    /// Running out is not an error.
    #[serde(default = "a_minute")]
    #[schemars(range(min = 0.1, max = 85), extend("x-limit" = "wait"))]
    pub timeout_seconds: f64,
    #[serde(default = "n::<250>")]
    #[schemars(range(min = 50, max = 5000))]
    pub poll_ms: u64,
}

fn a_minute() -> f64 {
    60.0
}

/// A file tool's arguments, for a host.
#[derive(Deserialize, JsonSchema)]
pub struct OnHost<Tool> {
    #[serde(flatten)]
    pub tool: Tool,
    /// Where a relative path starts. Default: the host's default folder.
    pub working_dir: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct InspectFile {
    #[schemars(length(min = 1))]
    pub path: String,
    /// How much of its start to examine.
    #[serde(default = "count::<262_144>")]
    #[schemars(range(min = 1, max = 4_000_000), extend("x-limit" = "transfer"))]
    pub max_bytes: usize,
}
