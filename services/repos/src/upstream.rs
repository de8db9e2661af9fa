//! The steps that the bridge asks for, on a repository that is on GitHub.

use std::sync::Arc;

use toolyard_catalog::{Code, Failure};
use toolyard_common::bus::Request;
use toolyard_common::calls::CALLERS_PATIENCE;
use toolyard_common::data_dir;
use toolyard_proto::v1::upstream_request::Step as Asked;
use toolyard_proto::v1::*;

use crate::Service;
use crate::git::{Mirror, Sealing};
use crate::workspace::{Input, Step, Workspace};

pub async fn answer(service: Arc<Service>, request: Request<UpstreamRequest>) -> Result<UpstreamReply, Fault> {
    Ok(Box::pin(take_step(&service, request.body)).await?)
}

async fn take_step(service: &Service, request: UpstreamRequest) -> Result<UpstreamReply, Failure> {
    let (mirror, caller) =
        (Mirror::open(service, &request.repository, request.job).await?, request.principal.unwrap_or_default());
    let sandbox =
        Workspace { service, caller: &caller, name: request.sandbox, logs_in: false, patience: CALLERS_PATIENCE };
    let mut reply = UpstreamReply::default();
    match request.step.ok_or_else(|| Failure::unsupported_tool("this step"))? {
        Asked::ReadRef(name) => (reply.name, reply.commit) = mirror.read_ref(&name).await?,
        Asked::ReadRecord(name) => {
            (reply.name, reply.commit) = mirror.read_ref(&name).await?;
            if !reply.commit.is_empty() {
                (reply.parent, reply.text) = mirror.read_record(&reply.commit).await?;
            }
        }
        Asked::WriteRecord(WriteRecord { name, expected, authorship }) => {
            reply.holds = mirror.write_record(&name, &expected, &authorship.unwrap_or_default()).await?;
        }
        Asked::ReadFiles(ReadFiles { commit, paths }) => reply.entries = mirror.read_files(&commit, paths).await?,
        Asked::MakeCommit(wanted) => reply.commit = mirror.make_commit(wanted).await?,
        Asked::Changes(commit) => (reply.entries, reply.text) = mirror.changes(&commit).await?,
        Asked::Lineage(Lineage { older, newer }) => reply.holds = mirror.descends(&older, &newer).await?,
        Asked::Rebase(wanted) => (reply.commit, reply.changed) = mirror.rebase(wanted).await?,
        Asked::CreateRef(CreateRef { name, commit }) => {
            (_, reply.commit) = mirror.read_ref(&name).await?;
            if reply.commit.is_empty() {
                mirror.obtain(&commit).await?;
                reply.commit = mirror.swap_ref(&name, "", &commit).await?;
            }
        }
        Asked::Patch(commit) => reply.patch = mirror.patch(&commit).await?.into(),
        Asked::StartSandbox(_) => reply.provenance = Some(sandbox.provenance().await?),
        Asked::CheckOut(wanted) => reply.text = check_out(&mirror, &sandbox, wanted).await?,
        Asked::Examine(wanted) => (reply.entries, reply.changed) = examine(&mirror, &sandbox, wanted).await?,
    }
    Ok(reply)
}

async fn check_out(mirror: &Mirror<'_>, sandbox: &Workspace<'_>, wanted: CheckOut) -> Result<String, Failure> {
    let source = match mirror.source(&wanted.commit, true).await {
        Err(failure) if failure.is(Code::LimitExceeded) => mirror.source(&wanted.commit, false).await?,
        packed => packed?,
    };
    let mut step = source.checking_out("repo", "candidate");
    step.variables.push(("RAW", "1".to_owned()));
    let folder = sandbox.printed(step).await?;
    for (path, content) in wanted.files {
        let write = Step::new("writing a file", "f=$1/$2 && mkdir -p \"${f%/*}\" && cat > \"$f\"", &[&folder, &path]);
        sandbox.printed(Step { input: Input::Bytes(content), ..write }).await?;
    }
    Ok(folder)
}

async fn examine(
    mirror: &Mirror<'_>,
    sandbox: &Workspace<'_>,
    Examine { commit, folder, paths }: Examine,
) -> Result<(Vec<TreeEntry>, Vec<String>), Failure> {
    let mut step = Step::new("looking at files", include_str!("../scripts/digests.sh"), &[&folder]);
    step.args.extend(paths.iter().cloned());
    let printed = if paths.is_empty() { String::new() } else { sandbox.printed(step).await? };
    if printed.lines().count() != paths.len() {
        return Err(Failure::new(Code::GitFailed, "The sandbox's account of its files is malformed."));
    }
    let entry = |(path, line): (String, &str)| {
        let (kind, digest) = match line {
            "absent" => (EntryKind::Absent, ""),
            "link" => (EntryKind::Link, ""),
            "other" => (EntryKind::Folder, ""),
            digest => (EntryKind::File, digest),
        };
        TreeEntry { path, kind: kind.into(), digest: digest.to_owned() }
    };
    let entries = paths.into_iter().zip(printed.lines()).map(entry).collect();

    let source = mirror.source(&commit, false).await?;
    let (layout, id) = (source.unpack(&sandbox.service.settings).await?, data_dir::random_secret());
    let how = Sealing {
        sandbox,
        folder: &folder,
        python_env: "",
        layout: &layout,
        id: &id,
        message: "",
        unix_seconds: 0,
        from_scratch: false,
    };
    Ok((entries, source.changed_paths(&how).await?))
}
