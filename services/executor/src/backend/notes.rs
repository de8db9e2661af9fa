//! What a site remembers of a workspace, as files in a folder of the workspace's own. Their names are stored data.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use prost::Message;
use toolyard_proto::JobId;
use toolyard_proto::v1::WorkspaceReport;

/// A fact that holds while its file is there.
#[derive(Clone, Copy)]
pub enum Note {
    /// Its storage was made. If that is missing now, it was lost.
    HasVolumes,
    Awake,
    /// In a VM, it names the new layer.
    Replacing,
    /// It holds a `WorkspaceReport`.
    LastSeen,
    /// The rest are of VMs. This names the one that has its files.
    Machine,
    Layer,
    /// For the operator.
    Name,
    /// Its VM has said that it has no files for it.
    Lost,
    /// The operator has deleted its files.
    WasReset,
}

pub struct Notes(pub PathBuf);

impl Notes {
    pub fn has(&self, note: Note) -> bool {
        self.path_of(note).exists()
    }

    pub fn set(&self, note: Note) -> std::io::Result<()> {
        fs::write(self.path_of(note), "")
    }

    pub fn clear(&self, note: Note) {
        let _ = fs::remove_file(self.path_of(note));
    }

    pub fn read(&self, note: Note) -> Option<String> {
        fs::read_to_string(self.path_of(note)).ok().map(|text| text.trim_end().to_owned())
    }

    pub fn write(&self, note: Note, text: &str) -> anyhow::Result<()> {
        if self.read(note).as_deref() == Some(text) {
            return Ok(());
        }
        toolyard_common::data_dir::write(&self.path_of(note), text)
    }

    pub fn path_of(&self, note: Note) -> PathBuf {
        self.0.join(match note {
            Note::HasVolumes => "has-volumes",
            Note::Awake => "awake",
            Note::Replacing => "replacing",
            Note::LastSeen => "last-seen",
            Note::Machine => "machine",
            Note::Layer => "layer",
            Note::Name => "name",
            Note::Lost => "lost",
            Note::WasReset => "was-reset",
        })
    }

    /// It has a folder for each read-only berth.
    pub fn read_only_folder(&self) -> PathBuf {
        self.0.join("read-only")
    }

    pub fn read_only_jobs(&self) -> Vec<JobId> {
        names_in(&self.read_only_folder())
    }

    pub fn keep_report(&self, report: &WorkspaceReport) {
        // A report that is cut short would pass for one with fewer repositories.
        if !self.has(Note::Awake)
            && let Ok(mut staged) = tempfile::NamedTempFile::new_in(&self.0)
            && staged.write_all(&report.encode_to_vec()).is_ok()
        {
            let _ = staged.persist(self.path_of(Note::LastSeen));
        }
    }

    pub fn kept_report(&self) -> Option<WorkspaceReport> {
        let report = WorkspaceReport::decode(fs::read(self.path_of(Note::LastSeen)).ok()?.as_slice());
        report.ok().filter(|report| report.taken_unix_ms > 0)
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
