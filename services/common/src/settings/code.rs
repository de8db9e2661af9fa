//! `[code]` and `[languages]`: how `execute_sandboxed_code` runs a program.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::config_file::{SHIPPED, check_variables, size, span};
use super::{Backend, Profile, Settings};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CodeRuns {
    #[serde(default, deserialize_with = "span")]
    timeout: Option<Duration>,
    #[serde(default, deserialize_with = "size")]
    max_artifacts: Option<u64>,
    #[serde(default, deserialize_with = "size")]
    max_input: Option<u64>,
    #[serde(default, deserialize_with = "size")]
    max_output: Option<u64>,
    pub(super) sandbox: Option<Profile>,
}

impl CodeRuns {
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(10))
    }

    /// After compression.
    pub fn max_artifacts(&self) -> u64 {
        self.max_artifacts.unwrap_or(20 << 20)
    }

    /// Once unpacked.
    pub fn max_input(&self) -> u64 {
        self.max_input.unwrap_or(100 << 20)
    }

    /// In characters, for each stream.
    pub fn max_output(&self) -> u64 {
        self.max_output.unwrap_or(1 << 20)
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.max_artifacts() <= 96 << 20, "max_artifacts can be at most \"96mb\"");
        ensure!((100..=16 << 20).contains(&self.max_output()), "max_output must be from 100 to \"16mb\"");
        self.sandbox.iter().try_for_each(|sandbox| sandbox.check(true)).context("sandbox")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Language {
    enabled: Option<bool>,
    pub image: Option<String>,
    pub file: Option<String>,
    /// Runs once, outside the time limit. What it leaves in `/tmp` is copied into every sandbox.
    pub prepare: Option<String>,
    pub build: Option<String>,
    pub run: Option<String>,
    #[serde(default)]
    pub prefix_code: String,
    #[serde(default)]
    pub postfix_code: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub exclude: Option<Vec<String>>,
    /// How many sandboxes each executor keeps ready.
    pub warm: Option<u8>,
}

impl Language {
    /// With what it leaves out taken from the shipped language of that name.
    fn completed(mut self, name: &str) -> Self {
        let mut shipped = SHIPPED.languages.get(name).cloned().unwrap_or_default();
        shipped.env.append(&mut self.env);
        Self {
            image: self.image.or(shipped.image),
            file: self.file.or(shipped.file),
            prepare: self.prepare.or(shipped.prepare),
            build: self.build.or(shipped.build),
            run: self.run.or(shipped.run),
            env: shipped.env,
            exclude: self.exclude.or(shipped.exclude),
            ..self
        }
    }

    pub(super) fn check(&self, name: &str) -> Result<()> {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "+#._-".contains(c);
        ensure!(
            (1..=63).contains(&name.len()) && name.chars().all(is_plain),
            "a language's name is in lower case, with no spaces"
        );
        let Self { file, run, enabled, .. } = self.clone().completed(name);
        let is_complete = run.is_some_and(|run| !run.trim().is_empty()) && file.is_some();
        ensure!(
            is_complete || enabled == Some(false),
            "give `file`, the name that the code is saved under, and `run`, the command"
        );
        let is_inside = |file: &String| file.split('/').all(|part| !matches!(part, "" | "." | ".."));
        ensure!(file.as_ref().is_none_or(is_inside), "`file` must be a name such as main.rb");
        check_variables(&self.env)
    }
}

impl Settings {
    /// `None` if this worker runs no code. That is so with only host and VM profiles, unless `[code.sandbox]` says where.
    pub fn code_sandbox(&self) -> Option<Profile> {
        let runs_images = |backend: &Backend| matches!(backend, Backend::Container | Backend::Kubernetes);
        let backend = self.profiles().iter().map(|(_, profile)| profile.backend).find(runs_images);
        let own = self.file.code.sandbox.clone().or_else(|| backend.map(Profile::on))?;
        Some(own.over(SHIPPED.code.sandbox.as_ref()?))
            .filter(|sandbox| sandbox.backend != Backend::Host || self.host_exec)
    }

    pub fn languages(&self) -> BTreeMap<String, Language> {
        let mut languages = SHIPPED.languages.clone();
        languages.extend(self.file.languages.iter().map(|(name, own)| (name.clone(), own.clone().completed(name))));
        languages.retain(|_, language| language.enabled != Some(false));
        // The shipped images are for containers.
        if self.file.code.sandbox.as_ref().is_some_and(|sandbox| sandbox.backend == Backend::Vm) {
            for (name, language) in &mut languages {
                language.image = self.file.languages.get(name).and_then(|own| own.image.clone());
            }
        }
        languages
    }
}
