//! What a container site calls things, in the engine and in its data directory. Both are stored data.

use std::path::{Path, PathBuf};

use crate::backend::Purpose;
use crate::backend::notes::Notes;

/// The site's fingerprint: two installations on one engine may well have the same site id.
pub const STORE_LABEL: &str = "toolyard.store";
pub const SITE_LABEL: &str = "toolyard.site";
pub const WORKSPACE_LABEL: &str = "toolyard.workspace";
/// For people who list containers.
pub const NAME_LABEL: &str = "toolyard.name";
/// The executor that holds a throwaway.
pub const HOLDER_LABEL: &str = "toolyard.holder";
/// The folder of its socket, from the data directory. A container whose folder is gone is of no more use.
pub const LINK_LABEL: &str = "toolyard.link";
pub const TERMS_LABEL: &str = "toolyard.terms";

pub const FOLDER: &str = "containers";
pub const KIT: &str = "containers/kit";
pub const THROWAWAYS: &str = "containers/throwaway";

/// Of one workspace.
pub struct Layout<'a> {
    pub data_dir: &'a Path,
    pub id: &'a str,
}

impl Layout<'_> {
    pub fn container(&self, purpose: &Purpose) -> String {
        match purpose {
            Purpose::Main => format!("toolyard-{}", self.id),
            Purpose::Replacement { .. } => format!("toolyard-{}-new", self.id),
            Purpose::ReadOnly(job) => format!("toolyard-{}-{job}", self.id),
        }
    }

    /// Of the files, and of the home.
    pub fn volumes(&self) -> [String; 2] {
        ["files", "home"].map(|part| format!("toolyard-{}-{part}", self.id))
    }

    pub fn folder(&self) -> PathBuf {
        self.data_dir.join(FOLDER).join(self.id)
    }

    /// From the data directory.
    pub fn link(&self, purpose: &Purpose) -> PathBuf {
        let folder = Path::new(FOLDER).join(self.id);
        match purpose {
            Purpose::Main | Purpose::Replacement { .. } => folder.join("main"),
            Purpose::ReadOnly(job) => folder.join("read-only").join(job.as_str()),
        }
    }

    pub fn notes(&self) -> Notes {
        Notes(self.folder())
    }
}
