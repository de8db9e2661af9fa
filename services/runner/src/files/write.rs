//! `devbox_write_file`, `devbox_write_large_file` and `devbox_write_file_atomic`.

use std::io::{self, Read, Seek, SeekFrom, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use toolyard_catalog::args::{Destination, WriteFile, WriteFileAtomic, WriteLargeFile};
use toolyard_catalog::{Code, Failure, Reply, object};

use super::read_bytes::state_of;
use super::target::{Refusal, Target, read_and_change};
use super::{Context, Place, as_command, sha256};

/// Returns the file's size after the write.
fn put(target: &Target, to: &Destination, bytes: &[u8]) -> Result<u64, Failure> {
    if to.append { target.append(bytes) } else { target.overwrite(bytes).map(|()| bytes.len() as u64) }
}

fn written(to: &Destination, place: &Place, bytes: &[u8]) -> String {
    format!("{} {} bytes to {}.", if to.append { "Appended" } else { "Wrote" }, bytes.len(), place.shown)
}

pub(super) fn write_file(context: &Context, WriteFile { to, content }: WriteFile) -> Result<Reply, Failure> {
    let place = context.place(&to.path)?;
    let size = put(&Target::lock(context, &place, to.create_dirs)?, &to, content.as_bytes())?;
    let data = object! { "path": place.resolved(), "bytes_written": content.len(), "file_size": size };
    let reply = Reply::new(written(&to, &place, content.as_bytes()), data);
    Ok(as_command(reply, String::new(), &[], context.config.max_output_chars))
}

pub(super) fn write_large_file(context: &Context, args: WriteLargeFile) -> Result<Reply, Failure> {
    let bytes = match (args.content, args.content_base64) {
        (Some(text), None) => text.into_bytes(),
        (Some(text), Some(unused)) if unused.is_empty() => text.into_bytes(),
        (unused, Some(encoded)) if unused.as_ref().is_none_or(String::is_empty) => {
            decode(&encoded.split_ascii_whitespace().collect::<String>())?
        }
        _ => return Err(Failure::invalid("Give exactly one of `content` and `content_base64`.")),
    };
    let hash = sha256(&bytes);
    if args.expected_sha256.as_ref().is_some_and(|expected| !expected.eq_ignore_ascii_case(&hash)) {
        let message =
            format!("The content has the SHA-256 {hash}, not expected_sha256. Nothing was written; send it again.");
        return Err(Failure::new(Code::HashMismatch, message));
    }
    let (to, place) = (&args.to, context.place(&args.to.path)?);
    let target = Target::lock(context, &place, to.create_dirs)?;
    let size = put(&target, to, &bytes)?;

    let read_back = || {
        let mut file = target.reopen()?;
        file.seek(SeekFrom::Start(size - bytes.len() as u64))?;
        context.digest(file.take(if to.append { bytes.len() as u64 } else { u64::MAX }))
    };
    if !read_back().is_ok_and(|(_, found)| found == hash) {
        let message =
            format!("{} was written but reads back differently: a conflict with another writer.", place.shown);
        return Err(Failure::new(Code::Io, message));
    }
    let data = object! {
        "path": place.resolved(),
        "append": to.append,
        "previous_file_size": target.size().unwrap_or(0),
        "final_file_size": size,
        "bytes_written": bytes.len(),
        "content_sha256": hash,
        "verification_mode": if to.append { "suffix-bytes" } else { "whole-file-sha256" },
        "verified": true,
        "expected_sha256_verified": args.expected_sha256.map(|_| true),
        "target_existed": target.size().is_some(),
        "file_sha256": (!to.append).then_some(&hash),
    };
    Ok(Reply::new(written(to, &place, &bytes), data))
}

pub(super) fn write_file_atomic(context: &Context, args: WriteFileAtomic) -> Result<Reply, Failure> {
    let (to, place) = (&args.to, context.place(&args.to.path)?);
    let bytes = decode(&args.content_base64)?;
    let expected = Some(args.expected_file_sha256.to_ascii_lowercase()).filter(|hash| hash != "missing");
    // How much of the present file stays in front of the new bytes.
    let kept = match (to.append, args.expected_offset_bytes) {
        (true, Some(offset)) => offset,
        (false, None | Some(0)) => 0,
        (true, None) => {
            return Err(Failure::invalid("`append` needs `expected_offset_bytes`, the file's present size."));
        }
        (false, Some(_)) => return Err(Failure::invalid("`expected_offset_bytes` goes only with `append`.")),
    };
    let is_new = expected.is_none() && kept == 0;
    if !is_new && !place.path.exists() {
        return Err(conflict(&place, None));
    }
    let failed = |error| Refusal::from(place.failure(error));
    read_and_change(context, &place, to.create_dirs && is_new, |target| {
        let previous =
            target.content().and_then(|file| file.map(|file| context.digest(file)).transpose()).map_err(failed)?;
        let (size, hash) = previous.as_ref().map_or((0, None), |(size, hash)| (*size, Some(hash)));
        let replayed = hash != expected.as_ref() || (to.append && size != kept);
        let current = if replayed {
            let before = to.append.then(|| expected.clone().unwrap_or_else(|| sha256(&[])));
            if !is_result_of(context, target, kept, before, &bytes).map_err(failed)? {
                return Err(conflict(&place, previous.as_ref()).into());
            }
            previous.clone()
        } else {
            let mut current = None;
            target.swap(|file| {
                if let Some(old) = target.content()? {
                    io::copy(&mut old.take(kept), file)?;
                }
                file.write_all(&bytes)?;
                file.rewind()?;
                context.digest(&*file).map(|digest| current = Some(digest))
            })?;
            current
        };
        let summary =
            if replayed { format!("{} already has this content.", place.shown) } else { written(to, &place, &bytes) };
        let (previous, current) = (state_of(previous.as_ref()), state_of(current.as_ref()));
        Ok(Reply::new(
            summary,
            object! { "path": place.resolved(), "previous": previous, "current": current, "replayed": replayed },
        ))
    })
}

/// Whether the file is `kept` bytes with the hash `before`, and then exactly `bytes`.
fn is_result_of(
    context: &Context,
    target: &Target,
    kept: u64,
    before: Option<String>,
    bytes: &[u8],
) -> io::Result<bool> {
    let Some(file) = target.content()?.filter(|_| target.size() == Some(kept + bytes.len() as u64)) else {
        return Ok(false);
    };
    let front = context.digest(file.take(kept))?.1;
    Ok(before.is_none_or(|before| before == front) && context.digest(file)?.1 == sha256(bytes))
}

pub(super) fn conflict(place: &Place, current: Option<&(u64, String)>) -> Failure {
    let state =
        current.map_or("does not exist".to_owned(), |(size, hash)| format!("has {size} bytes and the SHA-256 {hash}"));
    let message = format!("Version conflict: {} {state}. Nothing was written; read it again first.", place.shown);
    Failure::new(Code::FileConflict, message).with("current", state_of(current))
}

fn decode(encoded: &str) -> Result<Vec<u8>, Failure> {
    let invalid = |error| Failure::invalid(format!("`content_base64` must be standard, padded base64: {error}"));
    BASE64_STANDARD.decode(encoded).map_err(invalid)
}
