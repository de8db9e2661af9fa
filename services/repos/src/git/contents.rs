//! Reading and making commits in a mirror, with no working tree.

use std::collections::HashMap;

use futures::TryStreamExt;
use sha2::{Digest, Sha256};
use tokio_util::io::ReaderStream;
use toolyard_catalog::{Code, Failure};
use toolyard_proto::v1::{EntryKind, MakeCommit, Rebase, TreeEntry};

use super::{Git, MAX_LISTING_BYTES, Mirror, failed, path_text, run, run_allowing, split_once};

const MAX_COMPLAINT_BYTES: u64 = 4000;
const MAX_PATCH_BYTES: u64 = 128 << 20;

fn kind_of(mode: &str) -> EntryKind {
    match mode {
        "000000" => EntryKind::Absent,
        "040000" => EntryKind::Folder,
        "100755" => EntryKind::Executable,
        "120000" => EntryKind::Link,
        "160000" => EntryKind::Submodule,
        _ => EntryKind::File,
    }
}

fn fields(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split(|byte| *byte == 0)
}

impl Mirror<'_> {
    pub async fn read_files(&self, commit: &str, paths: Vec<String>) -> Result<Vec<TreeEntry>, Failure> {
        self.obtain(commit).await?;
        let listing = self.git(&["ls-tree", "-r", "-t", "-z", commit], b"").await?;
        let about = |(about, path)| {
            let mut words = str::from_utf8(about).ok()?.split(' ');
            Some((path, (kind_of(words.next()?), words.nth(1)?)))
        };
        let all: HashMap<&[u8], _> = fields(&listing).filter_map(|entry| about(split_once(entry, b'\t')?)).collect();
        let mut entries = Vec::new();
        for path in paths {
            let mut above = path.match_indices('/').filter_map(|(end, _)| all.get(&path.as_bytes()[..end]));
            let (kind, digest) = match all.get(path.as_bytes()).copied() {
                Some((kind @ (EntryKind::File | EntryKind::Executable), id)) => (kind, self.sha256(id).await?),
                Some((kind, _)) => (kind, String::new()),
                None if above.any(|(kind, _)| *kind != EntryKind::Folder) => (EntryKind::Blocked, String::new()),
                None => (EntryKind::Absent, String::new()),
            };
            entries.push(TreeEntry { path, kind: kind.into(), digest });
        }
        Ok(entries)
    }

    async fn sha256(&self, blob: &str) -> Result<String, Failure> {
        let hash = async {
            let mut git = self.command(&["cat-file", "blob", blob]).spawn().ok()?;
            let add = async |digest: Sha256, piece| Ok(digest.chain_update(piece));
            let digest = ReaderStream::new(git.stdout.take()?).try_fold(Sha256::new(), add).await.ok()?;
            git.wait().await.ok()?.success().then(|| hex::encode(digest.finalize()))
        };
        hash.await.ok_or_else(|| failed("a file cannot be read"))
    }

    pub async fn make_commit(&self, wanted: MakeCommit) -> Result<String, Failure> {
        self.obtain(&wanted.parent).await?;
        self.obtain(&wanted.files_of).await?;
        let mut entries = String::new();
        for edit in wanted.edits {
            let (mode, id) = match edit.content {
                None => ("0", "0".repeat(wanted.parent.len())),
                Some(content) => (
                    if edit.is_executable { "100755" } else { "100644" },
                    self.line(&["hash-object", "-w", "--no-filters", "--stdin"], &content).await?,
                ),
            };
            entries.push_str(&format!("{mode} {id}\t{}\0", edit.path));
        }
        if let Some(path) = self.stage(&wanted.files_of, entries.as_bytes()).await?.first() {
            return Err(Failure::invalid(format!("git allows no such path as {path:?}.")));
        }
        let tree = self.line(&["write-tree"], b"").await?;
        let commit = self.commit_tree(&tree, &wanted.parent, &wanted.authorship.unwrap_or_default()).await?;
        self.keep(&commit, &wanted.parent).await.map(|()| commit)
    }

    /// And what `git diff --check` has against them.
    pub async fn changes(&self, commit: &str) -> Result<(Vec<TreeEntry>, String), Failure> {
        self.obtain(commit).await?;
        let compare = ["diff-tree", "-r", "--no-renames", "--no-commit-id", commit];
        let listing = self.git(&[&compare[..], &["-z", "--raw"]].concat(), b"").await?;
        let entry = |[about, path]: &[&[u8]; 2]| {
            let [_, mode, _, id, _] = str::from_utf8(about).ok()?.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some(TreeEntry { path: path_text(path), kind: kind_of(mode).into(), digest: id.to_owned() })
        };
        let entries = fields(&listing).collect::<Vec<_>>().as_chunks().0.iter().filter_map(entry).collect();
        let mut check = self.command(&[&["-c", "core.whitespace=cr-at-eol"], &compare[..], &["--check"]].concat());
        let complaints = run_allowing(2, &mut check, b"", MAX_COMPLAINT_BYTES).await?.stdout;
        Ok((entries, String::from_utf8_lossy(&complaints).trim().to_owned()))
    }

    pub async fn descends(&self, older: &str, newer: &str) -> Result<bool, Failure> {
        self.obtain(newer).await?;
        // All of the newer's history is here now.
        if self.line(&["cat-file", "--batch-check"], older.as_bytes()).await?.ends_with("missing") {
            return Ok(false);
        }
        let mut compare = self.command(&["merge-base", "--is-ancestor", "--", older, newer]);
        Ok(run_allowing(1, &mut compare, b"", 0).await?.code == Some(0))
    }

    /// The new commit, and the files in which it has conflicts.
    pub async fn rebase(&self, Rebase { commit, onto, authorship }: Rebase) -> Result<(String, Vec<String>), Failure> {
        let (by, (parent, _)) = (authorship.unwrap_or_default(), self.read_record(&commit).await?);
        self.obtain(&onto).await?;
        // As the commit's sibling, so that only the commit's own changes move, whatever became of its history.
        let files = self.line(&["rev-parse", &format!("{onto}^{{tree}}")], b"").await?;
        let sibling = self.commit_tree(&files, &parent, &by).await?;
        let mut merge =
            self.command(&["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages", &sibling, &commit]);
        let merged = run_allowing(1, &mut merge, b"", MAX_LISTING_BYTES).await?;
        let mut printed = fields(&merged.stdout).filter(|field| !field.is_empty()).map(path_text);
        let tree = printed.next().ok_or_else(|| failed(&merged.stderr))?;
        let mut conflicts: Vec<_> = printed.collect();
        if conflicts.is_empty() && merged.code != Some(0) {
            conflicts.push("(a folder that both sides moved)".to_owned());
        }
        let rebased = self.commit_tree(&tree, &onto, &by).await?;
        self.keep(&rebased, &onto).await.map(|()| (rebased, conflicts))
    }

    pub async fn patch(&self, commit: &str) -> Result<Vec<u8>, Failure> {
        self.obtain(commit).await?;
        let mut format = self.command(&["format-patch", "-1", "--stdout", "--binary", "--always", commit]);
        let printed = run(&mut format, b"", MAX_PATCH_BYTES).await?;
        match printed.is_cut {
            true => Err(Failure::new(Code::LimitExceeded, "The patch is over the limit of 128 MiB.")),
            false => Ok(printed.stdout),
        }
    }
}
