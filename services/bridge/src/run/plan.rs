//! A plan's files as a commit. They go straight into authoritative git, so no sandbox has a say in their bytes.

use toolyard_catalog::Code;
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{EntryKind, FileEdit, MakeCommit, ReadFiles, TreeEntry};

use super::{Going, Run};
use crate::protocol::Parsed;
use crate::protocol::plan::{File, FileAction, Plan};
use crate::sha256;

impl Run<'_> {
    /// The inner error says why the plan does not fit that base.
    pub(super) async fn apply(&self, plan: &Plan, base: &str) -> Going<Parsed<String>> {
        let paths = plan.files.iter().map(|file| file.path.clone()).collect();
        let found = self.git(Step::ReadFiles(ReadFiles { commit: base.to_owned(), paths })).await?.entries;
        let edits: Parsed<Vec<_>> =
            plan.files.iter().zip(&found).filter_map(|(file, now)| edit(file, now).transpose()).collect();
        let edits = match edits {
            Ok(edits) => edits,
            Err(fault) => return Ok(Err(fault)),
        };
        let wanted = MakeCommit {
            parent: base.to_owned(),
            files_of: base.to_owned(),
            edits,
            authorship: Some(self.authorship()),
        };
        match self.git(Step::MakeCommit(wanted)).await {
            Err(failure) if failure.is(Code::InvalidArgument) => Ok(Err(failure.message)),
            made => Ok(Ok(made?.commit)),
        }
    }
}

/// `None` if the commit has nothing to do for it.
fn edit(file: &File, now: &TreeEntry) -> Parsed<Option<FileEdit>> {
    let (path, wanted) = (&file.path, file.content.as_ref().map(sha256));
    let present = match now.kind() {
        EntryKind::Absent => None,
        EntryKind::Blocked => return Err(format!("{path:?} is under a link, a file or a submodule.")),
        _ if file.is_ephemeral() => return Err(format!("{path:?} is in the repository, so it cannot be ephemeral.")),
        EntryKind::File | EntryKind::Executable => Some(now.digest.clone()),
        _ => return Err(format!("{path:?} is a link, a folder or a submodule.")),
    };
    match (file.action(), &present) {
        _ if file.is_ephemeral() || present == wanted => return Ok(None),
        (FileAction::Create, Some(digest)) => {
            return Err(format!("{path:?} exists with other content, whose SHA-256 is {digest}."));
        }
        _ if present == file.expected_sha256 => {}
        (_, Some(digest)) => return Err(format!("expectedSha256 of {path:?} is stale; it is now {digest}.")),
        (_, None) => return Err(format!("{path:?} does not exist, so it cannot be replaced.")),
    }
    let content = file.content.clone().map(Into::into);
    Ok(Some(FileEdit { path: path.clone(), content, is_executable: now.kind() == EntryKind::Executable }))
}
