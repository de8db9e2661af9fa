//! `devbox_list_files`.

use std::collections::BinaryHeap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use toolyard_catalog::args::ListFiles;
use toolyard_catalog::{Failure, Reply, object};

use super::{Context, Lines, Place, as_command, plural};

pub(super) fn list_files(context: &Context, args: ListFiles) -> Result<Reply, Failure> {
    let root = context.place(args.walk.path.as_deref().unwrap_or_default())?;
    let is_folder = root.metadata()?.is_dir();
    let ceiling = context.config.max_output_chars;
    let mut listing = Listing {
        root: &root,
        excluded: args.walk.exclude_directories.iter().map(|name| name.to_lowercase()).collect(),
        deadline: context.deadline(Duration::from_secs(args.walk.timeout_seconds)),
        max_entries: args.max_entries,
        lines: Lines::within(ceiling),
        count: 0,
        not_entered: 0,
        unreadable: 0,
        skipped: Vec::new(),
    };
    if is_folder {
        fs::read_dir(&root.path).map_err(|error| root.failure(error))?;
    }
    let walked = (|| {
        if args.recursive || !is_folder {
            listing.print(if is_folder { 'd' } else { 'f' }, &root.path)?;
        }
        if is_folder { listing.enter(&root.path, if args.recursive { args.max_depth } else { 1 }) } else { Ok(()) }
    })();

    let mut notices = Vec::new();
    if let Err(limit) = &walked {
        notices.push(format!("The listing stops at {limit}; there is more. List a subfolder, or lower max_depth."));
    }
    if args.recursive && listing.not_entered > 0 {
        notices.push(format!("Not entered, at max_depth: {}.", plural(listing.not_entered, "folder", "folders")));
    }
    if listing.unreadable > 0 {
        notices.push(format!("Not readable: {}.", plural(listing.unreadable, "folder", "folders")));
    }
    if !listing.skipped.is_empty() {
        notices.push(format!("Left out by exclude_directories: {}.", listing.skipped.join(", ")));
    }
    let summary = format!("Listed {} of {}.", plural(listing.count, "entry", "entries"), root.shown);
    let reply = Reply { truncated: walked.is_err(), ..Reply::new(summary, object! { "entries": listing.count }) };
    Ok(as_command(reply, listing.lines.text, &notices, ceiling))
}

struct Listing<'a> {
    root: &'a Place,
    excluded: Vec<String>,
    deadline: Instant,
    max_entries: usize,
    lines: Lines,
    count: usize,
    not_entered: usize,
    unreadable: usize,
    skipped: Vec<String>,
}

/// The limit that ended a listing.
type Limit = String;

impl Listing<'_> {
    fn enter(&mut self, folder: &Path, depth: usize) -> Result<(), Limit> {
        for (_, path, kind) in self.first_entries(folder)? {
            self.print(kind, &path)?;
            match kind {
                'd' if depth > 1 => self.enter(&path, depth - 1)?,
                'd' => self.not_entered += 1,
                _ => {}
            }
        }
        Ok(())
    }

    /// In order, and no more than could be printed, so that a huge folder needs no more memory than a small one.
    fn first_entries(&mut self, folder: &Path) -> Result<Vec<(String, PathBuf, char)>, Limit> {
        let mut first = BinaryHeap::new();
        for entry in fs::read_dir(folder).inspect_err(|_| self.unreadable += 1).into_iter().flatten().flatten() {
            if Instant::now() > self.deadline {
                return Err("the time limit".to_owned());
            }
            let kind = match entry.file_type() {
                Ok(kind) if kind.is_dir() => 'd',
                Ok(kind) if kind.is_file() => 'f',
                Ok(kind) if kind.is_symlink() => 'l',
                _ => '?',
            };
            let name = entry.file_name().to_string_lossy().to_lowercase();
            if kind != 'd' || !self.excluded.contains(&name) {
                first.push((name, entry.path(), kind));
            } else if !self.skipped.contains(&name) {
                self.skipped.push(name);
            }
            if first.len() > self.max_entries - self.count + 1 {
                first.pop();
            }
        }
        Ok(first.into_sorted_vec())
    }

    fn print(&mut self, kind: char, path: &Path) -> Result<(), Limit> {
        if self.count == self.max_entries {
            return Err(format!("max_entries ({})", self.max_entries));
        }
        if !self.lines.push(&format!("{kind}\t{}", self.root.show(path))) {
            return Err("the output limit".to_owned());
        }
        self.count += 1;
        Ok(())
    }
}
