//! All of a workspace's files as one stream, and back. The format is in `snapshots.proto`.

mod pack;
mod staging;
mod unpack;

use std::fs;
use std::path::{Path, PathBuf};

use toolyard_catalog::{Failure, excerpt};
use toolyard_proto::v1::{RunnerConfig, TransferReport};

pub use self::pack::pack;
pub use self::staging::recover;
pub use self::unpack::unpack;
use crate::files::Place;

const MAX_FLAWS_NAMED: usize = 20;

/// The folders that are a workspace's own, under their names in the stream. A host's home is not among them.
pub struct Roots(Vec<(&'static str, PathBuf)>);

impl Roots {
    pub fn of(config: &RunnerConfig) -> Result<Self, Failure> {
        let real = |given| {
            let place = Place::new(config, given)?;
            fs::canonicalize(&place.path).map_err(|error| place.failure(error))
        };
        let (folder, home) = (real("")?, config.sandbox.as_ref().map(|_| real("~")).transpose()?);
        let home = home.filter(|home| !home.starts_with(&folder) && !folder.starts_with(home));
        Ok(Self(Vec::from_iter([("workspace", folder)].into_iter().chain(home.map(|home| ("home", home))))))
    }

    fn folders(&self) -> impl DoubleEndedIterator<Item = &Path> {
        self.0.iter().map(|(_, folder)| folder.as_path())
    }
}

fn note_flaw(report: &mut TransferReport, path: &Path, why: &str) {
    report.flaw_count += 1;
    if report.flaws.len() < MAX_FLAWS_NAMED {
        report.flaws.push(format!("{}: {why}", excerpt(&path.to_string_lossy(), 200)));
    }
}
