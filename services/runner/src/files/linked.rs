//! The files behind `devbox_share`'s links. A link names a path with no symbolic link in it, and is refused if one has
//! been put there since, so it never leads to another file than was meant.

use std::fs::{self, File, Metadata};
use std::path::Path;
use std::time::Instant;

use tempfile::NamedTempFile;
use toolyard_catalog::args::{Share, ShareAction};
use toolyard_catalog::{Code, Failure, Reply, object};
use toolyard_proto::v1::RunnerConfig;

use super::target::Target;
use super::{Context, Place};

/// Checks that the link would work now. The gateway makes it.
pub(super) fn describe(context: &Context, args: Share) -> Result<Reply, Failure> {
    if let (ShareAction::Port, Some(port)) = (args.action, args.port) {
        let listens = std::net::TcpStream::connect(&crate::transfers::loopback(port, context.config)?[..]).is_ok();
        let note = if listens { "" } else { " Nothing listens on that port yet." };
        return Ok(Reply::new(note, object! { "port": port, "listening": listens }));
    }
    let place = context.place(&args.path.unwrap_or_default())?;
    let (path, size) = if args.action == ShareAction::Upload {
        let target = Target::lock(context, &place, true)?;
        target.stage_empty()?;
        (target.path.clone(), target.size())
    } else if place.path.is_dir() {
        let message = format!("{} is a folder. Pack it with tar or zip, and share that file.", place.shown);
        return Err(Failure::new(Code::NotAFile, message));
    } else {
        let (_, metadata) = place.open()?;
        (fs::canonicalize(&place.path).map_err(|error| place.failure(error))?, Some(metadata.len()))
    };
    let path = path.to_str().ok_or_else(|| Failure::invalid("Its real path is not UTF-8. Share a copy."))?;
    Ok(Reply::new("", object! { "path": path, "file_size": size }))
}

pub fn open(config: &RunnerConfig, path: &str) -> Result<(File, Metadata), Failure> {
    let place = Place::new(config, path)?;
    // Whoever has the link is not told what else is in the folder.
    let gone = |_| Failure::new(Code::NotFound, "The file is not there any more.");
    check_unmoved(&place, &fs::canonicalize(&place.path).map_err(gone)?)?;
    place.open()
}

/// An empty file beside the one that it is to replace.
pub fn stage(config: &RunnerConfig, path: &str) -> Result<NamedTempFile, Failure> {
    with_target(config, path, |target| target.stage_empty())
}

pub fn adopt(config: &RunnerConfig, path: &str, staged: NamedTempFile) -> Result<(), Failure> {
    with_target(config, path, |target| target.adopt(staged))
}

fn with_target<T>(
    config: &RunnerConfig,
    path: &str,
    work: impl FnOnce(&Target) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let (place, context) = (Place::new(config, path)?, Context { config, received: Instant::now(), patience: None });
    if !place.path.parent().is_some_and(Path::is_dir) {
        return Err(Failure::new(Code::NotFound, "The file's folder is not there any more."));
    }
    let target = Target::lock(&context, &place, false)?;
    check_unmoved(&place, &target.path)?;
    work(&target)
}

fn check_unmoved(place: &Place, real: &Path) -> Result<(), Failure> {
    if place.path == real {
        return Ok(());
    }
    Err(Failure::new(Code::NotPermitted, "The path now leads elsewhere than when it was shared. Ask for a new link."))
}
