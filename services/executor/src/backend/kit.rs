//! A site's copy of the static runner, and the name of its build. Containers mount its folder, and VMs boot into it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use toolyard_common::data_dir;
use toolyard_common::settings::Settings;

use crate::sys;

pub const RUNNER: &str = "toolyard-runner";
const BUILD: &str = "build";

pub fn find_runner(settings: &Settings) -> Result<PathBuf> {
    let beside = || Some(std::env::current_exe().ok()?.with_file_name(RUNNER)).filter(|path| path.is_file());
    settings.runner_bin.clone().or_else(beside).context(
        "containers and VMs need the static runner; build it with `deploy/build-runner.sh --release`, and put it beside \
         this program or set TOOLYARD_RUNNER_BIN",
    )
}

/// A running sandbox keeps the runner that it has, and gets this one when it next starts.
pub fn install(folder: &Path, runner: &Path) -> Result<()> {
    let program = fs::read(runner).with_context(|| format!("cannot read {}", runner.display()))?;
    let name = hex::encode(&Sha256::digest(&program)[..8]);
    if build(folder) != name || !folder.join(RUNNER).is_file() {
        data_dir::create(folder)?;
        sys::set_mode(folder, 0o755)?;
        for (file, content, mode) in [(RUNNER, program, 0o755), (BUILD, name.into_bytes(), 0o644)] {
            let staged = tempfile::NamedTempFile::new_in(folder)?;
            fs::write(&staged, content)?;
            staged.as_file().sync_all()?;
            sys::set_mode(staged.path(), mode)?;
            staged.into_temp_path().persist(folder.join(file))?;
        }
    }
    Ok(())
}

/// Read each time, since a newer executor of the site may have replaced it.
pub fn build(folder: &Path) -> String {
    fs::read_to_string(folder.join(BUILD)).unwrap_or_default()
}
