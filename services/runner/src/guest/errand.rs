//! Work on the disk that a program of the image does: `tar` and `e2fsck`.

use std::fs;
use std::io::PipeReader;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use tonic::{Status, Streaming};
use toolyard_proto::v1::{GuestPiece, RepairReport};

use super::{BASE, Contained, disk, in_role};
use crate::sys;

const PIECE_BYTES: usize = 64 << 10;
const TAR: [&str; 5] = ["tar", "--directory=/mnt", "--numeric-owner", "--xattrs", "--xattrs-include=user.*"];

/// e2fsck exits with 1 or 2 when it has mended something.
const REPAIR: &str = r#"e2fsck -f -y "$0"; [ $? -le 2 ] && resize2fs "$0""#;

/// It sees the image and the one folder, so an archive can reach nothing else.
pub fn run(folder: &Path, command: &[String]) -> Result<ExitCode> {
    let (root, (program, arguments)) = (Path::new("/errand"), command.split_first().context("no program")?);
    sys::have_own_mounts()?;
    sys::bind(BASE.as_ref(), root, true)?;
    if folder == Path::new("/dev") {
        sys::mount("devtmpfs", "dev", root.join("dev"), sys::MountFlags::empty(), "")?;
    } else {
        sys::bind(folder, &root.join("mnt"), false)?;
    }
    sys::enter_root(root)?;
    // There is no table of mounts, and the disk is in none.
    let variables = [("PATH", "/usr/sbin:/usr/bin"), ("EXT2FS_NO_MTAB_OK", "1")];
    Err(sys::become_program(Command::new(program).args(arguments).envs(variables)).into())
}

/// Also returns what it prints on stderr and, unless that is taken, on stdout.
async fn start(
    folder: &Path,
    command: &[&str],
    stdin: Stdio,
    stdout: Option<Stdio>,
) -> std::io::Result<(Contained, PipeReader)> {
    let (mut errand, (said, sink)) = (in_role("errand"), std::io::pipe()?);
    errand.arg(folder).arg("--").args(command).stdin(stdin);
    errand.stdout(stdout.unwrap_or(sink.try_clone()?.into())).stderr(sink);
    Ok((Contained::start(errand, || ()).await?, said))
}

/// Whether it succeeded, and the end of what it said.
async fn finish((process, said): (Contained, PipeReader)) -> std::io::Result<(bool, String)> {
    let (mut said, mut end, mut buffer) = (sys::pipe_reader(said)?, Vec::new(), [0; 4096]);
    while let count @ 1.. = said.read(&mut buffer).await? {
        end.drain(..end.len().saturating_sub(buffer.len()));
        end.extend_from_slice(&buffer[..count]);
    }
    Ok((process.exit_code().await == 0, String::from_utf8_lossy(&end).trim().to_owned()))
}

fn succeeded((has_succeeded, said): (bool, String)) -> Result<(), Status> {
    if has_succeeded { Ok(()) } else { Err(Status::aborted(said)) }
}

pub async fn repair() -> std::io::Result<RepairReport> {
    let errand = start("/dev".as_ref(), &["sh", "-c", REPAIR, disk::DEVICE], Stdio::null(), None).await?;
    finish(errand).await.map(|(is_sound, output)| RepairReport { is_sound, output })
}

pub async fn export(workspace: &str) -> Result<BoxStream<'static, Result<GuestPiece, Status>>, Status> {
    let (folder, (archive, sink)) = (disk::workspace(workspace), std::io::pipe()?);
    if !disk::has(workspace).map_err(|error| Status::aborted(format!("{error:#}")))? {
        return Err(Status::data_loss("its files are gone"));
    }
    let command = [&TAR[..], &["--create", "--sparse"], &disk::KEPT].concat();
    let finished = tokio::spawn(finish(start(&folder, &command, Stdio::null(), Some(sink.into())).await?));
    let last = async {
        succeeded(finished.await.map_err(std::io::Error::other)??)?;
        Ok(GuestPiece { is_last: true, ..GuestPiece::default() })
    };
    let pieces = ReaderStream::with_capacity(sys::pipe_reader(archive)?, PIECE_BYTES);
    let pieces = pieces.map_ok(|data| GuestPiece { data, ..GuestPiece::default() }).map_err(Status::from);
    Ok(pieces.chain(futures::stream::once(last)).boxed())
}

pub async fn import(mut pieces: Streaming<GuestPiece>) -> Result<(), Status> {
    let (workspace, staged) = (pieces.message().await?.unwrap_or_default().name, disk::scratch());
    let (unpacked, (source, archive)) = (staged.join("unpacked"), std::io::pipe()?);
    fs::create_dir_all(&unpacked)?;
    let imported = async {
        let errand = start(&unpacked, &[&TAR[..], &["--extract"]].concat(), source.into(), None).await?;
        let feed = async {
            let mut archive = sys::pipe_writer(archive)?;
            while let Some(piece) = pieces.message().await? {
                if piece.is_last {
                    return Ok(());
                }
                archive.write_all(&piece.data).await?;
            }
            Err(Status::aborted("the archive was cut short"))
        };
        let (fed, finished) = tokio::join!(feed, finish(errand));
        succeeded(finished?).and(fed)?;
        let (unpacked, kept) = (unpacked.clone(), staged.join("kept"));
        let install = move || {
            fs::create_dir(&kept)?;
            for part in disk::KEPT {
                // It came from another guest, whose link would here lead to other workspaces.
                if !fs::symlink_metadata(unpacked.join(part))?.is_dir() {
                    return Err(std::io::ErrorKind::NotADirectory.into());
                }
                fs::rename(unpacked.join(part), kept.join(part))?;
            }
            sys::sync_disk_of(&kept)?;
            disk::delete(&disk::workspace(&workspace))?;
            disk::install(&kept, &workspace)
        };
        Ok::<_, Status>(tokio::task::spawn_blocking(install).await.map_err(std::io::Error::other)??)
    };
    let imported = imported.await;
    let _ = disk::delete(&staged);
    imported
}
