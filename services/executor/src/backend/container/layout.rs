//! What a container site calls things, in the engine and in its data directory. Both are stored data.

use std::fs;
use std::path::{Path, PathBuf};

use toolyard_proto::JobId;

use crate::backend::Purpose;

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

/// A fact about a workspace, which holds while a file of that name is in its folder.
#[derive(Clone, Copy)]
pub enum Note {
    /// Its volumes were made. If they are missing now, they were lost.
    HasVolumes,
    Awake,
    Replacing,
    /// It holds a `WorkspaceReport`.
    LastSeen,
}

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

    pub fn read_only_jobs(&self) -> Vec<JobId> {
        names_in(&self.folder().join("read-only"))
    }

    pub fn has(&self, note: Note) -> bool {
        self.path_of(note).exists()
    }

    pub fn set(&self, note: Note) -> std::io::Result<()> {
        fs::write(self.path_of(note), "")
    }

    pub fn clear(&self, note: Note) {
        let _ = fs::remove_file(self.path_of(note));
    }

    pub fn path_of(&self, note: Note) -> PathBuf {
        self.folder().join(match note {
            Note::HasVolumes => "has-volumes",
            Note::Awake => "awake",
            Note::Replacing => "replacing",
            Note::LastSeen => "last-seen",
        })
    }
}

/// Those of a folder's names that are ids.
pub fn names_in<Id: std::str::FromStr>(folder: &Path) -> Vec<Id> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}
