//! Turns what an agent left in its sandbox into one commit on the base.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Write};

use toolyard_catalog::{Code, Failure, text};
use toolyard_proto::v1::Authorship;

use super::changes::{self, Changes, Rules};
use super::{Git, Layout, Source, listed, path_text, run};
use crate::workspace::{Input, Step, Workspace, disk_failure};

pub const AUTHOR_EMAIL: &str = "agent@localhost";
const AUTHOR_NAME: &str = "local-agent";

const ALWAYS_IGNORED: &str =
    "__pycache__/\n*.pyc\n.pytest_cache/\n.mypy_cache/\n.ruff_cache/\nnode_modules/\n.venv/\n.claude/";

const MAX_DIFF_CHARS: u64 = 30_000;
const MAX_STAT_CHARS: u64 = 30_000;

pub struct Sealed {
    pub commit: String,
    pub diff_stat: String,
    pub diff: String,
    pub notes: Vec<String>,
}

pub struct Sealing<'a> {
    pub sandbox: &'a Workspace<'a>,
    pub folder: &'a str,
    /// A path in the sandbox that is not the agent's work.
    pub python_env: &'a str,
    pub layout: &'a Layout,
    /// Unguessable by the repository's authors.
    pub id: &'a str,
    pub message: &'a str,
    pub unix_seconds: u64,
    /// Relies on nothing that was put in the sandbox earlier, and is slower.
    pub from_scratch: bool,
}

impl Source {
    pub async fn seal(&self, how: &Sealing<'_>) -> Result<Sealed, Failure> {
        let (changes, mut notes) = self.collect(how, false).await?;
        let mut import = self.command(&["fast-import", "--quiet", "--export-marks=marks"]);
        run(import.stdin(File::open(self.scratch.join("import")).map_err(disk_failure)?), b"", 0).await?;
        let marks = tokio::fs::read_to_string(self.scratch.join("marks")).await.map_err(disk_failure)?;
        let ids: HashMap<_, _> = marks.lines().filter_map(|line| line.split_once(' ')).collect();

        let (mut entries, none) = (Vec::new(), "0".repeat(self.commit.len()));
        let written = changes
            .written
            .iter()
            .map(|(path, mode, content)| (*mode, ids.get(content.as_str()).copied().unwrap_or(content), path));
        for (mode, id, path) in changes.deleted.iter().map(|path| ("0", none.as_str(), path)).chain(written) {
            entries.extend(format!("{mode} {id}\t").bytes().chain(path.iter().copied()).chain([0]));
        }
        let refused = self.stage(&self.commit, &entries).await?;
        notes.extend(note("Left out, as git allows no such path", &refused));
        if how.layout.uses_lfs {
            notes.extend(note(
                "Committed as they are, though .gitattributes wants them in LFS",
                &self.meant_for_lfs(&changes).await?,
            ));
        }

        let tree = self.line(&["write-tree"], b"").await?;
        let author = format!("{AUTHOR_NAME} <{AUTHOR_EMAIL}>");
        let by = Authorship { author, unix_seconds: how.unix_seconds, message: how.message.to_owned() };
        let commit = self.commit_tree(&tree, &self.commit, &by).await?;
        let (diff_stat, diff) = tokio::join!(
            self.diff(&commit, "--stat=120,80,200", MAX_STAT_CHARS),
            self.diff(&commit, "--patch", MAX_DIFF_CHARS)
        );
        Ok(Sealed { diff_stat: diff_stat?, diff: diff?, commit, notes })
    }

    /// The paths in which a checkout that was made with RAW is no longer the commit.
    pub async fn changed_paths(&self, how: &Sealing<'_>) -> Result<Vec<String>, Failure> {
        let (Changes { deleted, written, nested, too_large, in_submodules, past_the_total, .. }, _) =
            self.collect(how, true).await?;
        let others = [deleted, nested, too_large, in_submodules, past_the_total].into_iter().flatten();
        Ok(written.into_iter().map(|(path, ..)| path).chain(others).map(|path| path_text(&path)).collect())
    }

    async fn collect(&self, how: &Sealing<'_>, is_raw: bool) -> Result<(Changes, Vec<String>), Failure> {
        let limits = &how.sandbox.service.settings.file.delegation;
        let (max_file, max_changes) = (limits.max_file(), limits.max_changes());
        let rules = Rules { mark: format!("toolyard-mark-{}", how.id), max_file, base: how.layout.clone() };
        let inside = how.python_env.strip_prefix(how.folder).filter(|rest| rest.starts_with('/'));
        let literally = |path: &str| {
            path.chars().flat_map(|c| "*?[\\".contains(c).then_some('\\').into_iter().chain([c])).collect::<String>()
        };
        let ignored = format!("{ALWAYS_IGNORED}\n{}", inside.map(|path| literally(path) + "/").unwrap_or_default());
        let args = [
            how.folder,
            &self.commit,
            self.object_format(),
            &rules.mark,
            &max_file.max(how.layout.largest).to_string(),
            &ignored,
        ];
        let mut step = Step::new("collecting the changes", include_str!("../../scripts/collect.sh"), &args);
        step.args.extend(rules.base.submodules.iter().map(|path| String::from_utf8_lossy(path).into_owned()));
        if how.from_scratch {
            (step.input, step.variables) = (Input::File(&self.pack), vec![("FROM_SCRATCH", "1".to_owned())]);
        }
        step.variables.extend(is_raw.then(|| ("RAW", "1".to_owned())));
        let (collected, import) = (self.scratch.join("collected"), self.scratch.join("import"));
        let ended = how.sandbox.download(step, &collected, max_changes).await?;
        let read = move || {
            let mut import = BufWriter::new(File::create(import)?);
            let changes = changes::read(BufReader::new(File::open(collected)?), &mut import, &rules)?;
            import.flush().map(|()| changes)
        };
        let changes = tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.into()));
        let changes =
            changes.map_err(|error| Failure::new(Code::GitFailed, format!("The changes cannot be read: {error}.")))?;
        let notes = [
            note(&format!("Left out, as over {max_file} bytes (delegation.max_file), or too deep"), &changes.too_large),
            note(
                &format!(
                    "Left out, as past {max_changes} bytes in all (delegation.max_changes), or in too many folders"
                ),
                &changes.past_the_total,
            ),
            note("Left out is what was written in these submodules", &changes.in_submodules),
            note(
                "Nested repositories, whose files are committed as plain files and whose history is not",
                &changes.nested,
            ),
            note("Links that lead out of the repository, which are committed as links", &changes.links_out),
            (!ended.stderr.is_empty()).then(|| format!("Some files could not be added: {:?}", ended.stderr)),
        ];
        Ok((changes, notes.into_iter().flatten().collect()))
    }

    async fn meant_for_lfs(&self, changes: &Changes) -> Result<Vec<Vec<u8>>, Failure> {
        let paths: Vec<_> = changes.written.iter().flat_map(|(path, ..)| path.iter().copied().chain([0])).collect();
        // A path that git does not allow fails this, and has a note of its own.
        let answer = self.git(&["check-attr", "--cached", "-z", "--stdin", "filter"], &paths).await.unwrap_or_default();
        let fields: Vec<_> = answer.split(|byte| *byte == 0).collect();
        Ok(fields
            .as_chunks()
            .0
            .iter()
            .filter(|[_, _, value]| *value == b"lfs")
            .map(|[path, ..]| path.to_vec())
            .collect())
    }

    async fn diff(&self, commit: &str, form: &str, max_chars: u64) -> Result<String, Failure> {
        let mut command = self.command(&["diff-tree", "-r", "-M", form, &self.commit, commit]);
        let printed = run(&mut command, b"", max_chars * 4).await?;
        let whole = String::from_utf8_lossy(&printed.stdout);
        let kept = text::prefix(&whole, max_chars);
        Ok(if kept.len() < whole.len() { format!("{kept}\n[...truncated]") } else { kept.to_owned() })
    }
}

fn note(what: &str, paths: &[impl AsRef<[u8]>]) -> Option<String> {
    (!paths.is_empty()).then(|| format!("{what}: {}.", listed(paths)))
}
