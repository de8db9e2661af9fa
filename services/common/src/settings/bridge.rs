//! `[bridge]`: whose issues become work, where that runs, and what may be published.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer};
use url::Url;

use super::{Backend, ConfigFile};
use crate::http::is_secure;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bridge {
    pub queues: Vec<String>,
    pub trusted_actors: Vec<i64>,
    pub allowed_owners: Vec<String>,
    pub label: String,
    /// Unset: `TOOLYARD_GITHUB_URL`.
    pub url: Option<Url>,
    pub app_id: Option<u64>,
    pub api_version: String,
    #[serde(deserialize_with = "span")]
    pub poll_interval: Duration,
    #[serde(deserialize_with = "span")]
    pub progress_interval: Duration,
    pub max_comment_bytes: usize,
    pub max_handoff_bytes: usize,
    pub rate_limit: RateLimit,

    pub execute: bool,
    pub plans: bool,
    /// Those that may take a task with no plan. The first is the default.
    pub models: Vec<String>,
    /// Those on which repository code may run. The first is the default.
    pub profiles: Vec<String>,
    pub max_runs: NonZeroU32,
    pub max_turns: NonZeroU32,
    #[serde(deserialize_with = "span")]
    pub turn_timeout: Duration,
    pub channels: BTreeMap<String, String>,
    pub default_channel: Option<String>,
    /// A folder of manifests, and more of them.
    pub manifests: Option<PathBuf>,
    pub operations: Vec<toml::Table>,
    pub checks: BTreeMap<String, Check>,

    pub gates: Gates,
    pub publication: Publication,
    pub coordination: Option<Coordination>,
}

impl Default for Bridge {
    fn default() -> Self {
        Self {
            queues: Vec::new(),
            trusted_actors: Vec::new(),
            allowed_owners: Vec::new(),
            label: "devbridge:ready".to_owned(),
            url: None,
            app_id: None,
            api_version: "2022-11-28".to_owned(),
            poll_interval: Duration::from_mins(1),
            progress_interval: Duration::from_mins(5),
            max_comment_bytes: 48_000,
            max_handoff_bytes: 32_768,
            rate_limit: RateLimit::default(),
            execute: true,
            plans: true,
            models: Vec::new(),
            profiles: vec![Backend::Vm.name().to_owned()],
            max_runs: const { NonZeroU32::new(4).expect("not 0") },
            max_turns: const { NonZeroU32::new(8).expect("not 0") },
            turn_timeout: Duration::from_mins(30),
            channels: ["production", "testing"].map(|name| (name.to_owned(), "main".to_owned())).into(),
            default_channel: None,
            manifests: None,
            operations: Vec::new(),
            checks: BTreeMap::new(),
            gates: Gates::default(),
            publication: Publication::default(),
            coordination: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RateLimit {
    pub reserve_ratio: f64,
    pub minimum_reserve: u32,
    pub emergency_reserve: u32,
    pub write_interval_ms: u32,
}

impl Default for RateLimit {
    fn default() -> Self {
        Self { reserve_ratio: 0.2, minimum_reserve: 250, emergency_reserve: 25, write_interval_ms: 1100 }
    }
}

/// From the cheapest to the dearest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tier {
    Immediate,
    AffectedArea,
    #[default]
    Integration,
    FullRegression,
    Qualification,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub command: String,
    /// Empty: all.
    #[serde(default)]
    pub repositories: Vec<String>,
    #[serde(default)]
    pub tier: Tier,
    #[serde(default, deserialize_with = "super::config_file::span")]
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gates {
    #[serde(deserialize_with = "span")]
    pub lifetime: Duration,
    /// A change of this many files, or in this many areas, is of the class `architectural-change`.
    pub files: usize,
    pub areas: usize,
    /// By class. Lines of a `.gitignore`, in place of the shipped ones of that class.
    pub paths: BTreeMap<String, Vec<String>>,
    pub approvers: BTreeMap<String, Vec<i64>>,
}

impl Default for Gates {
    fn default() -> Self {
        Self { lifetime: Duration::from_hours(24), files: 20, areas: 4, paths: [].into(), approvers: [].into() }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Publication {
    pub push: bool,
    pub even_if_unchanged: bool,
    pub draft_pull_request: bool,
    pub branch_prefix: String,
}

impl Default for Publication {
    fn default() -> Self {
        Self { push: false, even_if_unchanged: false, draft_pull_request: false, branch_prefix: "devbridge".to_owned() }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Coordination {
    pub handle: String,
    #[serde(deserialize_with = "span")]
    pub lease: Duration,
    #[serde(deserialize_with = "span")]
    pub heartbeat: Duration,
    #[serde(deserialize_with = "span")]
    pub clock_skew: Duration,
    /// Their public keys.
    pub peers: Vec<String>,
}

impl Default for Coordination {
    fn default() -> Self {
        let [lease, heartbeat, clock_skew] = [20, 5, 1].map(Duration::from_mins);
        Self { handle: "agent".to_owned(), lease, heartbeat, clock_skew, peers: Vec::new() }
    }
}

fn span<'de, D: Deserializer<'de>>(value: D) -> Result<Duration, D::Error> {
    super::config_file::span(value).map(Option::unwrap_or_default)
}

/// Of the characters that GitHub allows in an owner's or a repository's name.
pub fn is_name(text: &str) -> bool {
    (1..=100).contains(&text.len())
        && !matches!(text, "." | "..")
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

pub fn is_repository(text: &str) -> bool {
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

pub fn is_branch(text: &str) -> bool {
    let is_a_part = |part: &str| !part.is_empty() && !part.starts_with(['.', '-']) && !part.ends_with(".lock");
    text.split('/').all(is_a_part)
        && !text.ends_with('.')
        && !["..", "@{"].iter().any(|bad| text.contains(bad))
        && !text.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
}

impl Bridge {
    pub(super) fn check(&self, file: &ConfigFile) -> Result<()> {
        let repositories = self.queues.iter().chain(self.checks.values().flat_map(|check| &check.repositories));
        for repository in repositories {
            ensure!(is_repository(repository), "{repository:?} is not a repository's OWNER/NAME");
        }
        ensure!(!self.queues.is_empty(), "give `queues`, the repositories whose issues are tasks");
        ensure!(!self.trusted_actors.is_empty(), "give `trusted_actors`, the numeric ids of those who may write tasks");
        ensure!(
            !self.allowed_owners.is_empty() && self.allowed_owners.iter().all(|owner| is_name(owner)),
            "give `allowed_owners`, the users and organisations whose repositories a task may name"
        );
        ensure!(
            !self.label.trim().is_empty() && !self.label.contains(|c: char| c == ',' || c.is_control()),
            "`label` is one label, on one line and with no comma"
        );
        ensure!(
            self.url
                .iter()
                .all(|url| is_secure(url) && url.as_str() == format!("{}/", url.origin().ascii_serialization())),
            "`url` must be https:// and a host, such as https://github.example.com"
        );
        ensure!(
            self.api_version.bytes().all(|byte| byte.is_ascii_graphic()),
            "`api_version` is a date, such as 2022-11-28"
        );
        ensure!((4096..=60_000).contains(&self.max_comment_bytes), "`max_comment_bytes` is from 4096 to 60000");
        ensure!((1024..=60_000).contains(&self.max_handoff_bytes), "`max_handoff_bytes` is from 1024 to 60000");
        ensure!((0.0..1.0).contains(&self.rate_limit.reserve_ratio), "`reserve_ratio` is at least 0, and under 1");
        ensure!(self.max_runs.get() <= 256, "`max_runs` is at most 256");
        for model in &self.models {
            ensure!(file.models.contains_key(model), "`models` has {model:?}, but there is no [models.{model}]");
        }
        let is_on_host =
            |name: &String| file.profiles.get(name).map_or(name == "host", |profile| profile.backend == Backend::Host);
        ensure!(
            !self.profiles.is_empty() && !self.profiles.iter().any(is_on_host),
            "`profiles` must name profiles of sandboxes; repository code never runs on a host"
        );
        for branch in self.channels.values().chain([&self.publication.branch_prefix]) {
            ensure!(is_branch(branch), "git allows no branch named {branch:?}");
        }
        ensure!(
            self.default_channel.iter().all(|name| self.channels.contains_key(name)),
            "`default_channel` is not one of `channels`"
        );
        let mut timeouts = self.checks.values().filter_map(|check| check.timeout).chain([self.turn_timeout]);
        ensure!(timeouts.all(|limit| limit <= Duration::from_hours(24)), "a timeout is at most 24h");
        for (name, Check { command, .. }) in &self.checks {
            ensure!(
                !command.trim().is_empty() && !command.contains('\0'),
                "checks.{name}: give `command`, a shell line"
            );
        }
        ensure!(self.gates.files > 0 && self.gates.areas > 0, "gates.files and gates.areas are at least 1");
        ensure!(self.publication.push || !self.publication.draft_pull_request, "`draft_pull_request` needs `push`");
        self.coordination.iter().try_for_each(Coordination::check).context("coordination")
    }
}

impl Coordination {
    fn check(&self) -> Result<()> {
        ensure!(is_name(&self.handle), "`handle` has only letters, digits, dots, dashes and underscores");
        ensure!(self.heartbeat < self.lease, "`heartbeat` must be shorter than `lease`");
        Ok(())
    }
}
