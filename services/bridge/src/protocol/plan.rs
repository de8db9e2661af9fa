//! `devbridge/controller-plan-v1`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolyard_catalog::{JsonObject, excerpt};

use super::{Parsed, at_most, has_protocol, is_hex, is_token, require, shaped};

/// At any depth.
pub const FORBIDDEN: &str = "command shell argv executable cwd localPath absolutePath environment env credentials \
                             credential capabilities gitRef gitSha cleanupRoot module plugin faultInjection";
const MAX_NESTING: usize = 8;

#[derive(Debug)]
pub struct Plan {
    pub channel: Option<String>,
    pub files: Vec<File>,
    pub operations: Vec<Operation>,
    pub assertions: Vec<Assertion>,
    pub expected_changes: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Outline {
    #[serde(rename = "protocol")]
    _protocol: String,
    baseline_channel: Option<String>,
    files: Option<Vec<Value>>,
    operations: Option<Vec<Value>>,
    assertions: Option<Vec<Value>>,
    expected_changed_paths: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct File {
    pub path: String,
    scope: Option<Scope>,
    action: Option<FileAction>,
    pub content: Option<String>,
    encoding: Option<String>,
    pub expected_sha256: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scope {
    Persistent,
    Ephemeral,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileAction {
    Create,
    Replace,
    Delete,
    Reserve,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operation {
    pub id: String,
    pub operation: String,
    pub params: Option<JsonObject>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    #[default]
    Stdout,
    Stderr,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", rename_all_fields = "camelCase", deny_unknown_fields)]
pub enum Assertion {
    ExitEquals { operation: String, value: i64 },
    ExitNotEquals { operation: String, value: i64 },
    StdoutEquals { operation: String, value: String },
    StdoutContains { operation: String, value: String },
    StderrEquals { operation: String, value: String },
    StderrContains { operation: String, value: String },
    OutputsEqual { left_operation: String, right_operation: String, stream: Option<Stream> },
    JsonFieldEquals { operation: String, stream: Option<Stream>, field: String, value: Value },
    FileExists { path: String },
    FileAbsent { path: String },
    FileSha256 { path: String, sha256: String },
    WorkspaceClean {},
}

impl Plan {
    pub fn parse(given: &Value) -> Parsed<Self> {
        has_protocol(given, "controllerPlan", "devbridge/controller-plan-v1")?;
        check_keys(given, 0)?;
        let outline: Outline = shaped(given, "controllerPlan")?;
        let plan = Self {
            channel: outline.baseline_channel,
            files: items(outline.files, "files", 256, File::check)?,
            operations: items(outline.operations, "operations", 128, Operation::check)?,
            assertions: items(outline.assertions, "assertions", 256, Assertion::check)?,
            expected_changes: outline.expected_changed_paths,
        };
        require(plan.channel.iter().all(|name| is_token(name, 80, "_.-")), || {
            "baselineChannel must be the name of a channel, not a ref.".to_owned()
        })?;
        plan.check_references().map(|()| plan)
    }

    fn check_references(&self) -> Parsed<()> {
        for (place, File { path, .. }) in self.files.iter().enumerate() {
            let clash =
                self.files[..place].iter().find(|other| is_within(path, &other.path) || is_within(&other.path, path));
            clash.map_or(Ok(()), |other| Err(format!("files has both {:?} and {path:?}.", other.path)))?;
        }
        let ids: Vec<_> = self.operations.iter().map(|operation| operation.id.as_str()).collect();
        for (place, id) in ids.iter().enumerate() {
            require(!ids[..place].contains(id), || format!("Two operations have the id {id:?}."))?;
        }
        for id in self.assertions.iter().flat_map(Assertion::operations) {
            require(ids.contains(&id), || {
                format!("An assertion names {:?}, which is no operation's id.", excerpt(id, 80))
            })?;
        }
        for path in self.expected_changes.iter().flatten() {
            require(self.persistent().any(|file| file.path == *path), || {
                format!("expectedChangedPaths has {:?}, but only persistent files can change.", excerpt(path, 200))
            })?;
        }
        Ok(())
    }

    pub fn persistent(&self) -> impl Iterator<Item = &File> {
        self.files.iter().filter(|file| !file.is_ephemeral())
    }

    pub fn ephemeral(&self) -> impl Iterator<Item = &File> {
        self.files.iter().filter(|file| file.is_ephemeral())
    }
}

fn check_keys(value: &Value, depth: usize) -> Parsed<()> {
    require(depth <= MAX_NESTING, || format!("controllerPlan is nested deeper than the limit of {MAX_NESTING}."))?;
    for (key, member) in value.as_object().into_iter().flatten() {
        require(!FORBIDDEN.split(' ').any(|forbidden| forbidden == key), || {
            format!("A plan cannot have the key {key:?}. It can only name operations that the operator registered.")
        })?;
        check_keys(member, depth + 1)?;
    }
    value.as_array().into_iter().flatten().try_for_each(|item| check_keys(item, depth + 1))
}

fn items<T: DeserializeOwned>(
    given: Option<Vec<Value>>,
    list: &str,
    limit: usize,
    check: fn(&T) -> Parsed<()>,
) -> Parsed<Vec<T>> {
    let given = given.unwrap_or_default();
    require(given.len() <= limit, || format!("{list} has {} items, and the limit is {limit}.", given.len()))?;
    let read = |(place, value)| {
        let item = shaped(value, &format!("{list}[{place}]"))?;
        check(&item).map(|()| item).map_err(|fault| format!("{list}[{place}]: {fault}"))
    };
    given.iter().enumerate().map(read).collect()
}

impl File {
    pub fn is_ephemeral(&self) -> bool {
        self.scope == Some(Scope::Ephemeral)
    }

    pub fn action(&self) -> FileAction {
        self.action.unwrap_or(FileAction::Create)
    }

    fn check(&self) -> Parsed<()> {
        use FileAction::*;
        check_path(&self.path)?;
        let (action, digest) = (self.action(), self.expected_sha256.as_deref());
        let rules = [
            (self.encoding.iter().all(|encoding| encoding == "utf8"), "The only encoding is utf8."),
            (
                !self.is_ephemeral() || matches!(action, Create | Reserve),
                "An ephemeral file can only be created or reserved.",
            ),
            (self.is_ephemeral() || action != Reserve, "Only an ephemeral file can be reserved."),
            (
                self.content.is_some() == matches!(action, Create | Replace),
                "create and replace need content, and the others take none.",
            ),
            (
                digest.is_some() == matches!(action, Replace | Delete),
                "replace and delete need expectedSha256, and the others take none.",
            ),
            (digest.is_none_or(|digest| is_hex(digest, 64)), "expectedSha256 is 64 lower-case hex digits."),
        ];
        rules.into_iter().try_for_each(|(holds, fault)| require(holds, || fault.to_owned()))
    }
}

impl Operation {
    fn check(&self) -> Parsed<()> {
        require(is_token(&self.id, 80, "_.-") && is_token(&self.operation, 80, "_.-"), || {
            "id and operation have up to 80 letters, digits, dots, dashes and underscores.".to_owned()
        })?;
        at_most("params", &serde_json::to_string(&self.params).unwrap_or_default(), 64 << 10)
    }
}

impl Assertion {
    pub fn operations(&self) -> Vec<&str> {
        match self {
            Self::ExitEquals { operation, .. }
            | Self::ExitNotEquals { operation, .. }
            | Self::StdoutEquals { operation, .. }
            | Self::StdoutContains { operation, .. }
            | Self::StderrEquals { operation, .. }
            | Self::StderrContains { operation, .. }
            | Self::JsonFieldEquals { operation, .. } => vec![operation],
            Self::OutputsEqual { left_operation, right_operation, .. } => vec![left_operation, right_operation],
            _ => Vec::new(),
        }
    }

    pub fn path(&self) -> Option<&String> {
        match self {
            Self::FileExists { path } | Self::FileAbsent { path } | Self::FileSha256 { path, .. } => Some(path),
            _ => None,
        }
    }

    fn check(&self) -> Parsed<()> {
        self.path().into_iter().try_for_each(|path| check_path(path))?;
        match self {
            Self::StdoutEquals { value, .. }
            | Self::StdoutContains { value, .. }
            | Self::StderrEquals { value, .. }
            | Self::StderrContains { value, .. } => at_most("value", value, 32 << 10),
            Self::JsonFieldEquals { field, value, .. } => {
                require(!value.is_array() && !value.is_object() && !field.split('.').any(str::is_empty), || {
                    "field is names with dots between them, and value is no list or object.".to_owned()
                })
            }
            Self::FileSha256 { sha256, .. } => {
                require(is_hex(sha256, 64), || "sha256 is 64 lower-case hex digits.".to_owned())
            }
            _ => Ok(()),
        }
    }
}

pub fn check_path(path: &str) -> Parsed<()> {
    // Windows and macOS read these as `.git` too.
    let is_gits = |part: &str| [".git", "git~1"].contains(&part.trim_end_matches(['.', ' ']).to_lowercase().as_str());
    let is_plain = path.chars().count() <= 512
        && !path.contains(|c: char| c.is_control() || c == '\\')
        && path.as_bytes().get(1) != Some(&b':')
        && !path.split('/').any(|part| matches!(part, "" | "." | "..") || is_gits(part));
    require(is_plain && !is_reserved(path), || {
        let rule = "must be relative and normalised, of up to 512 characters, and not under .git or .devbridge";
        format!("The path {:?} {rule}.", excerpt(path, 200))
    })
}

pub fn is_reserved(path: &str) -> bool {
    is_within(&path.to_lowercase(), ".devbridge")
}

/// Or is that very path.
pub fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
