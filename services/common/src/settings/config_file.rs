//! `toolyard.toml`: the settings that have structure.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::{Settings, read_text};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigFile {
    default_profile: Option<String>,
    #[serde(default)]
    profiles: BTreeMap<String, Profile>,
    #[serde(default)]
    pub roles: BTreeMap<String, Role>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Role {
    #[serde(default)]
    pub people: Vec<String>,
    #[serde(default)]
    pub groups: Vec<String>,
    pub scopes: Option<Vec<String>>,
    pub profiles: Option<Vec<String>>,
    pub max_workspaces: Option<NonZeroU32>,
    pub max_jobs: Option<NonZeroU32>,
    pub calls_per_minute: Option<NonZeroU32>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub backend: Backend,
    pub shell: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "size")]
    pub disk_quota: Option<u64>,
}

/// A number of bytes, or text such as "10gb".
fn size<'de, D: serde::Deserializer<'de>>(value: D) -> Result<Option<u64>, D::Error> {
    let value = toml::Value::deserialize(value)?;
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    super::parse::any_size(&text).map(Some).map_err(|expected| serde::de::Error::custom(format!("expected {expected}")))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Host,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
        }
    }
}

impl ConfigFile {
    pub(super) fn load(named: Option<&Path>, folder: &Path) -> Result<Self> {
        let path = named.map_or_else(|| folder.join("toolyard.toml"), Path::to_owned);
        let Some(text) = read_text(&path)? else {
            ensure!(named.is_none(), "TOOLYARD_CONFIG names {}, which is not a file", path.display());
            return Ok(Self::default());
        };
        let file: Self = toml::from_str(&text).or_else(|error: toml::de::Error| {
            // The error's own rendering quotes the line, which may hold a secret.
            let line =
                text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|byte| *byte == b'\n').count();
            bail!("{}, line {}: {}", path.display(), line + 1, error.message())
        })?;
        file.check().with_context(|| path.display().to_string())?;
        Ok(file)
    }

    fn check(&self) -> Result<()> {
        if let Some(name) = &self.default_profile {
            let known = self.profiles.contains_key(name) || name == Backend::Host.name();
            ensure!(known, "default_profile is {name:?}, but there is no [profiles.{name}]");
        }
        for (name, profile) in &self.profiles {
            for (variable, value) in &profile.env {
                let valid = !variable.is_empty() && !variable.contains(['=', '\0']) && !value.contains('\0');
                ensure!(valid, "profiles.{name}.env cannot set a variable named {variable:?}");
            }
        }
        Ok(())
    }
}

impl Settings {
    /// The profiles that this worker offers, the default first. Each back end has one of its own name.
    pub fn profiles(&self) -> Vec<(String, Profile)> {
        let built_in = Profile { backend: self.runtime_mode, shell: None, env: BTreeMap::new(), disk_quota: None };
        let mut profiles = self.file.profiles.clone();
        profiles.entry(self.runtime_mode.name().to_owned()).or_insert(built_in);
        let default = self.file.default_profile.as_deref().unwrap_or(self.runtime_mode.name());
        let mut profiles: Vec<_> = profiles.into_iter().collect();
        profiles.sort_by_key(|(name, _)| name != default);
        profiles
    }
}
