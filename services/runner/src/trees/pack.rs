//! Packs a folder, in the order of its names, and stops as soon as a limit is passed.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use tar::{Builder, EntryType, Header, HeaderMode};
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::v1::{TreeReport, TreeRequest};

use super::{MAX_ENTRIES, over_limit};
use crate::sys;

const MAX_PATHS_NAMED: usize = 20;

pub fn pack(folder: &Path, request: &TreeRequest, sink: impl Write) -> Result<TreeReport, Failure> {
    let mut patterns = GitignoreBuilder::new(".");
    let invalid = |error| Failure::invalid(format!("An exclude is not a pattern: {error}."));
    request.exclude.iter().try_for_each(|line| patterns.add_line(None, line).map(drop)).map_err(invalid)?;
    let packed = Bounded { sink, written: 0, max_bytes: request.max_bytes, note: "" };
    let sink = GzEncoder::new(packed, Compression::default());
    let plain = Bounded { sink, written: 0, max_bytes: request.max_unpacked_bytes, note: " before compression" };
    let packer = Packer {
        root: folder,
        exclude: patterns.build().map_err(invalid)?,
        archive: Builder::new(plain),
        first_names: HashMap::new(),
        report: TreeReport::default(),
    };
    packer.pack().map_err(|error| {
        let code = if error.kind() == io::ErrorKind::FileTooLarge { Code::LimitExceeded } else { Code::Io };
        Failure::new(code, error.to_string())
    })
}

struct Packer<'a, W: Write> {
    root: &'a Path,
    exclude: Gitignore,
    archive: Builder<Bounded<GzEncoder<W>>>,
    /// Of files with several.
    first_names: HashMap<(u64, u64), PathBuf>,
    report: TreeReport,
}

impl<W: Write> Packer<'_, W> {
    fn pack(mut self) -> io::Result<TreeReport> {
        let (mut waiting, mut seen) = (self.names_in(Path::new(""))?, 0);
        while let Some(name) = waiting.pop() {
            seen += 1;
            if seen + waiting.len() as u64 > MAX_ENTRIES {
                return Err(over_limit(format!("more than {MAX_ENTRIES} entries")));
            }
            match self.add(&name) {
                Ok(Some(contents)) => waiting.extend(contents),
                Err(error) if !matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) => {
                    return Err(error);
                }
                Ok(None) | Err(_) => {
                    self.report.left_out_count += 1;
                    if self.report.left_out.len() < MAX_PATHS_NAMED {
                        self.report.left_out.push(excerpt(&name.to_string_lossy(), 200));
                    }
                }
            }
        }
        self.archive.into_inner()?.sink.finish()?.flush()?;
        Ok(self.report)
    }

    /// The last first.
    fn names_in(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.root.join(folder))?.zip(0..=MAX_ENTRIES);
        let mut names: Vec<_> =
            entries.map(|(entry, _)| Ok(folder.join(entry?.file_name()))).collect::<io::Result<_>>()?;
        names.sort_by(|one, other| other.cmp(one));
        Ok(names)
    }

    /// What it contains, or `None` if it is left out.
    fn add(&mut self, name: &Path) -> io::Result<Option<Vec<PathBuf>>> {
        let path = self.root.join(name);
        let metadata = fs::symlink_metadata(&path)?;
        if self.exclude.matched(name, metadata.is_dir()).is_ignore() {
            return Ok(None);
        }
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(&metadata, HeaderMode::Complete);
        header.set_mode(header.mode()? & 0o777);
        if metadata.is_dir() {
            let contents = self.names_in(name)?;
            self.archive.append_data(&mut header, name.join(""), io::empty())?;
            return Ok(Some(contents));
        }
        if metadata.is_symlink() {
            self.archive.append_link(&mut header, name, fs::read_link(path)?)?;
        } else if !metadata.is_file() {
            return Ok(None);
        } else if let Some(first) = self.first_names.get(&sys::identity(&metadata)) {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            self.archive.append_link(&mut header, name, first)?;
        } else {
            // Exactly as long as the header says, even if a background process is changing it.
            let content = sys::open_without_following(&path)?.chain(io::repeat(0)).take(metadata.len());
            self.archive.append_data(&mut header, name, content)?;
            if sys::link_count(&metadata) > 1 {
                self.first_names.insert(sys::identity(&metadata), name.to_owned());
            }
        }
        Ok(Some(Vec::new()))
    }
}

struct Bounded<W> {
    sink: W,
    written: u64,
    max_bytes: u64,
    note: &'static str,
}

impl<W: Write> Write for Bounded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self { written, max_bytes, note, .. } = *self;
        let reached = written + bytes.len() as u64;
        if reached > max_bytes {
            return Err(over_limit(format!("{reached} bytes > {max_bytes} bytes{note}")));
        }
        self.sink.write(bytes).inspect(|count| self.written += *count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
