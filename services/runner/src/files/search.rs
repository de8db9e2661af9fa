//! `devbox_search_files`, on ripgrep's crates.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use grep_matcher::{LineTerminator, Matcher};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};
use ignore::overrides::{Override, OverrideBuilder};
use ignore::{DirEntry, WalkBuilder, WalkState};
use parking_lot::Mutex;
use toolyard_catalog::args::SearchFiles;
use toolyard_catalog::text::{unfinished_end, unfinished_start};
use toolyard_catalog::{Failure, Reply, object};

use super::{Context, Lines, Place, Timed, as_command, plural};

/// A longer line is shown as this much round its first match.
const MAX_LINE_BYTES: usize = 500;

const MAX_SEARCHED_LINE_BYTES: usize = 65 << 20;

pub(super) fn search_files(context: &Context, args: SearchFiles) -> Result<Reply, Failure> {
    let root = context.place(args.walk.path.as_deref().unwrap_or_default())?;
    let metadata = root.metadata()?;
    if !metadata.is_dir() {
        root.require_file(&metadata)?;
    }
    let mut notices = Vec::new();
    let ceiling = context.config.max_output_chars;
    let search = Search {
        matcher: matcher(&args, &mut notices)?,
        glob: glob(&args.glob, &root)?,
        args: &args,
        deadline: context.deadline(Duration::from_secs(args.walk.timeout_seconds)),
        // Enough to fill the reply with text of three bytes a character.
        byte_budget: ceiling * 3,
        tally: Tally::default(),
    };
    let mut files = search.walk(&root);
    files.sort_by(|one, other| one.path.cmp(&other.path));

    let (text, shown, all_shown) = render(&files, &root, &args, ceiling);
    let Tally { searched, oversized, unreadable, timed_out, long_lines, .. } = &search.tally;
    if !all_shown {
        let limit = if shown == args.max_matches { "max_matches" } else { "the output limit" };
        notices.push(format!("Stopped at {limit}; there are more matches. Narrow the pattern, path or glob."));
    }
    if timed_out.load(Relaxed) {
        notices.push("Stopped at the time limit; some files were not searched. Narrow the path or glob.".to_owned());
    }
    for (count, what) in [(oversized, "Skipped as larger than max_file_bytes"), (unreadable, "Skipped as not readable")]
    {
        notices.extend(
            (count.load(Relaxed) > 0).then(|| format!("{what}: {}.", plural(count.load(Relaxed), "path", "paths"))),
        );
    }
    if long_lines.load(Relaxed) {
        notices.push("Long lines are cut at […]; devbox_read_file gives them whole.".to_owned());
    }
    let searched = searched.load(Relaxed);
    let mut summary =
        format!("{} in {} searched.", plural(shown, "match", "matches"), plural(searched, "file", "files"));
    if shown == 0 && metadata.is_dir() {
        let ignored = if args.include_ignored { "" } else { "hidden and git-ignored files (see include_ignored), " };
        summary.push_str(&format!(
            " Not searched: {ignored}binary files, those over max_file_bytes, and exclude_directories."
        ));
    }
    let data =
        object! { "matches": shown, "files_searched": searched, "execution": { "queue_wait_ms": 0, "slot": null } };
    let reply = Reply { truncated: !all_shown || timed_out.load(Relaxed), ..Reply::new(summary, data) };
    Ok(as_command(reply, text, &notices, ceiling))
}

fn matcher(args: &SearchFiles, notices: &mut Vec<String>) -> Result<RegexMatcher, Failure> {
    let mut builder = RegexMatcherBuilder::new();
    builder
        .case_insensitive(!args.case_sensitive)
        .multi_line(true)
        .crlf(true)
        .size_limit(16 << 20)
        .dfa_size_limit(16 << 20);
    builder.build(&args.pattern).or_else(|_| {
        notices.push(
            "The pattern is not a valid regular expression for one line, so it was searched as plain text.".into(),
        );
        let unusable = |_| Failure::invalid("`pattern` must fit on one line, since files are searched line by line.");
        builder.fixed_strings(true).build(&args.pattern).map_err(unusable)
    })
}

/// A filter of its own, not the walker's override, which would also bring back ignored files.
fn glob(pattern: &str, root: &Place) -> Result<Override, Failure> {
    if pattern == "*" {
        return Ok(Override::empty());
    }
    let built =
        OverrideBuilder::new(&root.path).add(pattern.trim_start_matches("./")).and_then(|builder| builder.build());
    built.map_err(|error| Failure::invalid(format!("`glob` must be a pattern such as *.py: {error}.")))
}

/// Lines in ripgrep's form, how many matches they hold, and whether that is all that were found.
fn render(files: &[FileHits], root: &Place, args: &SearchFiles, ceiling: u64) -> (String, usize, bool) {
    let (mut lines, mut matches) = (Lines::within(ceiling), 0);
    for file in files {
        let path = root.show(&file.path);
        let mut previous = None;
        for hit in &file.hits {
            let new_group = args.context_lines > 0 && !lines.text.is_empty() && previous != Some(hit.number - 1);
            let mark = if hit.is_match { ':' } else { '-' };
            let line = format!("{}{path}{mark}{}{mark}{}", if new_group { "--\n" } else { "" }, hit.number, hit.text);
            if (matches == args.max_matches && (hit.is_match || new_group)) || !lines.push(&line) {
                return (lines.text, matches, false);
            }
            matches += usize::from(hit.is_match);
            previous = Some(hit.number);
        }
    }
    (lines.text, matches, true)
}

struct Search<'a> {
    args: &'a SearchFiles,
    matcher: RegexMatcher,
    glob: Override,
    deadline: Instant,
    byte_budget: u64,
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    matches: AtomicUsize,
    bytes: AtomicU64,
    searched: AtomicUsize,
    oversized: AtomicUsize,
    unreadable: AtomicUsize,
    timed_out: AtomicBool,
    long_lines: AtomicBool,
}

struct FileHits {
    path: PathBuf,
    hits: Vec<Hit>,
}

struct Hit {
    number: u64,
    is_match: bool,
    text: String,
}

impl Search<'_> {
    fn walk(&self, root: &Place) -> Vec<FileHits> {
        let (excluded, glob) = (self.args.walk.exclude_directories.clone(), self.glob.clone());
        let is_wanted = move |entry: &DirEntry| {
            let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
            let is_excluded = is_folder && excluded.iter().any(|name| entry.file_name().eq_ignore_ascii_case(name));
            !is_excluded && !glob.matched(entry.path(), is_folder).is_ignore()
        };
        let mut walk = WalkBuilder::new(&root.path);
        walk.standard_filters(!self.args.include_ignored).max_depth(Some(self.args.max_depth)).filter_entry(is_wanted);
        let found = Mutex::new(Vec::new());
        walk.build_parallel().run(|| {
            let mut searcher = SearcherBuilder::new()
                .binary_detection(BinaryDetection::quit(0))
                .line_terminator(LineTerminator::crlf())
                .heap_limit(Some(MAX_SEARCHED_LINE_BYTES))
                .before_context(self.args.context_lines)
                .after_context(self.args.context_lines)
                .build();
            // Its own copy, so that threads do not contend for the matcher's cache.
            let (matcher, found) = (self.matcher.clone(), &found);
            Box::new(move |entry| {
                match entry.map_err(io::Error::other).and_then(|entry| self.search(&mut searcher, &matcher, entry)) {
                    Ok(hits) => found.lock().extend(hits),
                    Err(_) => drop(self.tally.unreadable.fetch_add(1, Relaxed)),
                }
                self.tally.timed_out.fetch_or(Instant::now() > self.deadline, Relaxed);
                if self.has_enough() || self.tally.timed_out.load(Relaxed) {
                    WalkState::Quit
                } else {
                    WalkState::Continue
                }
            })
        });
        found.into_inner()
    }

    fn search(&self, searcher: &mut Searcher, matcher: &RegexMatcher, entry: DirEntry) -> io::Result<Option<FileHits>> {
        // The root may be a link, which is followed.
        let is_file = if entry.depth() == 0 {
            entry.path().is_file()
        } else {
            entry.file_type().is_some_and(|kind| kind.is_file())
        };
        if !is_file {
            return Ok(None);
        }
        let file = crate::sys::open_for_reading(entry.path())?;
        // A file that was asked for by name is searched whatever its size.
        if entry.depth() > 0 && file.metadata()?.len() > self.args.max_file_bytes {
            self.tally.oversized.fetch_add(1, Relaxed);
            return Ok(None);
        }
        let mut collector = Collector { search: self, matcher, hits: Vec::new() };
        match searcher.search_reader(matcher, Timed { reader: file, deadline: self.deadline }, &mut collector) {
            Err(error) if error.kind() != io::ErrorKind::TimedOut => return Err(error),
            _ => {}
        }
        self.tally.searched.fetch_add(1, Relaxed);
        Ok((!collector.hits.is_empty()).then(|| FileHits { path: entry.into_path(), hits: collector.hits }))
    }

    /// One more than is shown, to know that there is more.
    fn has_enough(&self) -> bool {
        self.tally.matches.load(Relaxed) > self.args.max_matches || self.tally.bytes.load(Relaxed) > self.byte_budget
    }
}

struct Collector<'a> {
    search: &'a Search<'a>,
    matcher: &'a RegexMatcher,
    hits: Vec<Hit>,
}

impl Collector<'_> {
    fn add(&mut self, number: Option<u64>, line: &[u8], is_match: bool) -> io::Result<bool> {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let text =
            if line.len() <= MAX_LINE_BYTES { String::from_utf8_lossy(line).into_owned() } else { self.shorten(line) };
        let tally = &self.search.tally;
        tally.bytes.fetch_add(text.len() as u64 + 3, Relaxed);
        tally.matches.fetch_add(is_match.into(), Relaxed);
        self.hits.push(Hit { number: number.unwrap_or(1), is_match, text });
        Ok(!self.search.has_enough())
    }

    fn shorten(&self, line: &[u8]) -> String {
        self.search.tally.long_lines.store(true, Relaxed);
        let first_match = self.matcher.find(line).ok().flatten().map_or(0, |found| found.start());
        let start = first_match.saturating_sub(MAX_LINE_BYTES / 4).min(line.len() - MAX_LINE_BYTES);
        let part = &line[start..start + MAX_LINE_BYTES];
        let part = String::from_utf8_lossy(&part[unfinished_start(part)..part.len() - unfinished_end(part)]);
        let cut = |is_cut| if is_cut { "[…]" } else { "" };
        format!("{}{part}{}", cut(start > 0), cut(start + MAX_LINE_BYTES < line.len()))
    }
}

impl Sink for Collector<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch) -> io::Result<bool> {
        self.add(found.line_number(), found.bytes(), true)
    }

    fn context(&mut self, _: &Searcher, context: &SinkContext) -> io::Result<bool> {
        self.add(context.line_number(), context.bytes(), false)
    }
}
