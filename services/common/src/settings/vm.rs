//! `[profiles.NAME.vm]`: what only a VM understands.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::Profile;
use super::config_file::size;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vm {
    /// Where there is no KVM, emulate the processor rather than refuse.
    #[serde(default)]
    pub emulation: bool,
    /// One VM for all owners, rather than one each.
    #[serde(default)]
    pub shared: bool,
    #[serde(default, deserialize_with = "size")]
    disk: Option<u64>,
}

impl Vm {
    /// The most that a VM's disk can hold. It takes only the space that it uses.
    pub fn disk(&self) -> u64 {
        self.disk.unwrap_or(64 << 30)
    }

    pub(super) fn check(profile: &Profile) -> Result<()> {
        ensure!(profile.runtime.is_none(), "a VM has no `runtime`; remove it");
        ensure!(profile.memory().is_some(), "a VM must have a size, so memory cannot be 0");
        ensure!((256 << 20..=8 << 40).contains(&profile.vm.disk()), "vm.disk must be from \"256mb\" to \"8192gb\"");
        ensure!(
            profile.image.iter().flat_map(|image| image.splitn(2, ':')).all(is_vm_image_name),
            "a VM's image is NAME or NAME:VERSION, as `toolyard vm image list` shows them"
        );
        Ok(())
    }
}

/// Also of a version.
pub fn is_vm_image_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}
