//! Authoritative git: a bare repository on this service's disk, which no sandbox ever sees. It is made from the
//! caller's repository when it is needed, and only file contents from a sandbox are ever added to it.

mod changes;
mod contents;
mod mirror;
mod seal;

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use toolyard_catalog::{Code, Failure, text};
use toolyard_common::data_dir;
use toolyard_common::settings::Settings;
use toolyard_proto::v1::Authorship;

pub use self::mirror::{Mirror, remove_old_mirrors};
pub use self::seal::{AUTHOR_EMAIL, Sealed, Sealing};
use crate::workspace::{Input, Step, Workspace, disk_failure};

/// Both a pack and a diff can be made to expand without end.
const LIMITS: &str = "ulimit -d 4194304; ulimit -t 1800; exec git \"$@\"";

const MAX_LISTING_BYTES: u64 = 256 << 20;
const MAX_SHALLOW_BYTES: u64 = 64 << 10;

/// About a hundred objects. Up to there git itself stores what it fetches as loose files.
const MAX_INDEX_OF_A_SMALL_PACK: u64 = 4000;

/// A folder that is removed with its task, and by the next replica on this disk if its own is killed.
pub struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    pub fn new(settings: &Settings) -> Result<Self, Failure> {
        let make = || {
            data_dir::create(&scratch_root(settings)).map_err(std::io::Error::other)?;
            let folder = TempDir::new_in(scratch_root(settings))?;
            let lock = File::open(folder.path())?;
            lock.lock().map(|()| Self { folder, _lock: lock })
        };
        make().map_err(disk_failure)
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

fn scratch_root(settings: &Settings) -> PathBuf {
    settings.data_dir.join("repos")
}

pub async fn remove_abandoned(settings: &Settings) {
    let root = scratch_root(settings);
    let is_abandoned = |path: &Path| {
        let folder = File::open(path).ok()?;
        // A new one is not locked yet.
        let age = folder.metadata().ok()?.modified().ok()?.elapsed().ok()?;
        Some(age > Duration::from_mins(1) && folder.try_lock().is_ok())
    };
    let remove = move || {
        let folders = std::fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
        folders.filter(|path| is_abandoned(path) == Some(true)).for_each(|path| drop(std::fs::remove_dir_all(path)));
    };
    let _ = tokio::task::spawn_blocking(remove).await;
}

/// One commit of a caller's repository.
pub struct Source {
    scratch: Scratch,
    pub commit: String,
    /// The commits whose parents are left out, with spaces between them.
    pub shallow: String,
    pub pack: PathBuf,
}

/// What matters of the commit's files.
#[derive(Clone, Default)]
pub struct Layout {
    pub submodules: Vec<Vec<u8>>,
    pub uses_lfs: bool,
    /// The files that are over the limit for new ones, and may yet be moved: their ids, and the largest size.
    large: HashSet<String>,
    largest: u64,
}

impl Source {
    pub async fn fetch(
        from: &Workspace<'_>,
        repository: &str,
        commit: &str,
        with_history: bool,
    ) -> Result<Self, Failure> {
        let settings = &from.service.settings;
        let (scratch, max_bytes) = (Scratch::new(settings)?, settings.file.delegation.max_source());
        let (sent, pack) = (scratch.join("sent"), scratch.join("source.pack"));
        let args = [repository, commit, if with_history { "history" } else { "" }];
        let step = Step::new("reading the repository", include_str!("../../scripts/send.sh"), &args);
        if from.download(step, &sent, max_bytes).await?.is_cut {
            return Err(too_large(settings));
        }
        let split = async {
            let (mut sent, mut shallow) =
                (BufReader::with_capacity(1 << 20, tokio::fs::File::open(&sent).await?), String::new());
            (&mut sent).take(MAX_SHALLOW_BYTES).read_line(&mut shallow).await?;
            tokio::io::copy_buf(&mut sent, &mut tokio::fs::File::create(&pack).await?).await.map(|_| shallow)
        };
        let shallow = split.await.map_err(disk_failure)?;
        let _ = tokio::fs::remove_file(sent).await;
        let shallow = shallow.strip_suffix('\n').ok_or_else(|| too_large(settings))?.trim().to_owned();
        Ok(Self { scratch, commit: commit.to_owned(), shallow, pack })
    }

    pub fn object_format(&self) -> &'static str {
        if self.commit.len() == 64 { "sha256" } else { "sha1" }
    }

    /// `place` is where the checkout would best be. With no branch, HEAD is detached.
    pub fn checking_out(&self, place: &str, branch: &str) -> Step<'_> {
        let args = [place, &self.commit, branch, &self.shallow, self.object_format()];
        let mut step = Step::new("checking out the source", include_str!("../../scripts/check_out.sh"), &args);
        step.variables.extend(branch.is_empty().then(|| ("DETACHED", "1".to_owned())));
        Step { input: Input::File(&self.pack), ..step }
    }

    /// Makes the repository, which the other methods need.
    pub async fn unpack(&self, settings: &Settings) -> Result<Layout, Failure> {
        self.git(&["init", "--quiet", "--bare", "--template=", "--object-format", self.object_format()], b"").await?;
        let place = async {
            tokio::fs::write(self.scratch.join("git/shallow"), format!("{}\n", self.commit)).await?;
            tokio::fs::hard_link(&self.pack, self.scratch.join("git/objects/pack/pack-source.pack")).await
        };
        place.await.map_err(disk_failure)?;
        self.git(&["index-pack", "git/objects/pack/pack-source.pack"], b"").await?;
        let listing = self.git(&["ls-tree", "-r", "-z", "--long", &self.commit], b"").await?;
        let (mut layout, mut attributes) = (Layout::default(), Vec::new());
        for (about, path) in listing.split(|byte| *byte == 0).filter_map(|entry| split_once(entry, b'\t')) {
            let about = String::from_utf8_lossy(about);
            let [_, _, id, size] = about.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            match size.parse() {
                Err(_) => layout.submodules.push(path.to_owned()),
                Ok(size) if size > settings.file.delegation.max_file() => {
                    layout.large.insert(id.to_owned());
                    layout.largest = layout.largest.max(size);
                }
                Ok(_) if path.ends_with(b".gitattributes") => attributes.extend(id.bytes().chain(*b"\n")),
                Ok(_) => {}
            }
        }
        if !attributes.is_empty() {
            let rules = self.git(&["cat-file", "--batch"], &attributes).await?;
            layout.uses_lfs = String::from_utf8_lossy(&rules).contains("filter=lfs");
        }
        Ok(layout)
    }

    /// Adds the branch to the caller's repository, and changes nothing else there.
    pub async fn deliver(
        &self,
        to: &Workspace<'_>,
        repository: &str,
        branch: &str,
        commit: &str,
    ) -> Result<(), Failure> {
        let pack = self.pack_of(commit).await?;
        let index = tokio::fs::metadata(pack.with_extension("idx")).await.map_err(disk_failure)?;
        let args = [repository, branch, commit, if index.len() > MAX_INDEX_OF_A_SMALL_PACK { "large" } else { "" }];
        let step = Step::new("storing the branch", include_str!("../../scripts/deliver.sh"), &args);
        to.printed(Step { input: Input::File(&pack), ..step }).await.map(drop)
    }

    /// What the commit adds to the base.
    pub async fn pack_of(&self, commit: &str) -> Result<PathBuf, Failure> {
        let revisions = format!("{commit}\n^{}\n", self.commit);
        let name =
            self.line(&["pack-objects", "--quiet", "--revs", "--window=0", "sealed"], revisions.as_bytes()).await?;
        Ok(self.scratch.join(&format!("sealed-{name}.pack")))
    }
}

impl Git for Source {
    fn command(&self, args: &[&str]) -> Command {
        command(&self.scratch.join("git"), &self.scratch, args)
    }
}

/// No variable of this process, and so no provider's key, reaches it.
fn command(repository: &Path, scratch: &Scratch, args: &[&str]) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", LIMITS, "git"]);
    command.args(["core.protectHFS", "core.fsync=none", "core.quotePath=false"].iter().flat_map(|one| ["-c", one]));
    command.args(args).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("GIT_DIR", repository).env("GIT_CONFIG_NOSYSTEM", "1").current_dir(scratch.join(""));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

trait Git {
    fn command(&self, args: &[&str]) -> Command;

    async fn git(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>, Failure> {
        match run(&mut self.command(args), input, MAX_LISTING_BYTES).await? {
            Printed { is_cut: true, .. } => {
                Err(Failure::new(Code::LimitExceeded, "The repository has too many files."))
            }
            printed => Ok(printed.stdout),
        }
    }

    async fn line(&self, args: &[&str], input: &[u8]) -> Result<String, Failure> {
        Ok(String::from_utf8_lossy(&self.git(args, input).await?).trim().to_owned())
    }

    /// Makes the index `base` with `entries` applied. Returns the paths that git left out: those with `..`, or with
    /// `.git` in any spelling.
    async fn stage(&self, base: &str, entries: &[u8]) -> Result<Vec<String>, Failure> {
        self.git(&["read-tree", base], b"").await?;
        let said = run(&mut self.command(&["update-index", "-z", "--index-info"]), entries, 0).await?.stderr;
        Ok(said.lines().filter_map(|line| line.strip_prefix("Ignoring path ")).map(str::to_owned).collect())
    }

    /// With no parent if that is empty.
    async fn commit_tree(&self, tree: &str, parent: &str, by: &Authorship) -> Result<String, Failure> {
        let parent = if parent.is_empty() { String::new() } else { format!("parent {parent}\n") };
        let signature = format!("{} {} +0000", by.author, by.unix_seconds);
        let object = format!("tree {tree}\n{parent}author {signature}\ncommitter {signature}\n\n{}\n", by.message);
        self.line(&["hash-object", "-t", "commit", "-w", "--stdin"], object.as_bytes()).await
    }
}

struct Printed {
    stdout: Vec<u8>,
    stderr: String,
    /// The command was ended there.
    is_cut: bool,
    code: Option<i32>,
}

fn too_large(settings: &Settings) -> Failure {
    let max_bytes = settings.file.delegation.max_source();
    let message = format!("The repository is over the limit of {max_bytes} bytes (delegation.max_source).");
    Failure::new(Code::LimitExceeded, message)
}

fn failed(said: &str) -> Failure {
    Failure::new(Code::GitFailed, format!("git failed in the repos service: {}", text::suffix(said.trim(), 1000)))
}

async fn run(command: &mut Command, input: &[u8], max_bytes: u64) -> Result<Printed, Failure> {
    run_allowing(0, command, input, max_bytes).await
}

/// For a command whose exit code `answer` is no failure.
async fn run_allowing(answer: i32, command: &mut Command, input: &[u8], max_bytes: u64) -> Result<Printed, Failure> {
    let mut child = command.spawn().map_err(|error| failed(&error.to_string()))?;
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (mut printed, mut said) = (Vec::new(), Vec::new());
    let feed = async { stdin?.write_all(input).await.ok() };
    // Closing the pipe at the limit ends git.
    let read = async { stdout?.take(max_bytes + 1).read_to_end(&mut printed).await.ok() };
    let listen = async {
        let mut stderr = stderr?;
        (&mut stderr).take(1 << 20).read_to_end(&mut said).await.ok()?;
        tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await.ok()
    };
    tokio::join!(feed, read, listen);
    let (is_cut, stderr) = (printed.len() as u64 > max_bytes, String::from_utf8_lossy(&said).into_owned());
    let code = child.wait().await.ok().and_then(|status| status.code());
    if !is_cut && code != Some(0) && code != Some(answer) {
        return Err(failed(&stderr));
    }
    Ok(Printed { stdout: printed, stderr, is_cut, code })
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|byte| *byte == separator).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

/// The first few, for a note.
pub fn listed(paths: &[impl AsRef<[u8]>]) -> String {
    let shown =
        paths.iter().take(10).map(|path| toolyard_catalog::excerpt(&String::from_utf8_lossy(path.as_ref()), 200));
    let more = paths.len().checked_sub(10).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    shown.map(|path| format!("{path:?}")).chain(more).collect::<Vec<_>>().join(", ")
}

/// No two paths give the same text, unless one is not UTF-8 and the other spells out its escapes.
pub fn path_text(path: &[u8]) -> String {
    str::from_utf8(path).map_or_else(|_| path.escape_ascii().to_string(), String::from)
}
