//! Reading files by byte: `devbox_read_text_range`, `devbox_read_large_file` and `devbox_file_state`.

use std::io::{Read, Seek, SeekFrom};

use base64::prelude::{BASE64_STANDARD, Engine};
use toolyard_catalog::args::{FileState, ReadLargeFile, ReadTextRange};
use toolyard_catalog::text::{unfinished_end, unfinished_start};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, object};

use super::{Context, Place, sha256};

struct Range {
    /// The asked offset, or the file's size if that is less.
    offset: u64,
    bytes: Vec<u8>,
    file_size: u64,
}

fn read_range(place: &Place, offset: u64, length: usize) -> Result<Range, Failure> {
    let (mut file, metadata) = place.open()?;
    // Files under /proc claim to be empty.
    let is_sizeless = metadata.len() == 0 && file.read(&mut [0]).is_ok_and(|count| count > 0);
    let offset = if is_sizeless { offset } else { offset.min(metadata.len()) };
    let mut bytes = Vec::new();
    let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.take(length as u64).read_to_end(&mut bytes));
    read.map_err(|error| place.failure(error))?;
    let may_have_more = is_sizeless && bytes.len() == length;
    Ok(Range { offset, file_size: metadata.len().max(offset + bytes.len() as u64 + u64::from(may_have_more)), bytes })
}

fn paging_summary(place: &Place, from: u64, to: u64, file_size: u64) -> String {
    let next = if to < file_size { format!("Continue at offset_bytes {to}.") } else { "That is its end.".to_owned() };
    format!("Read bytes {from} to {to} of {} ({file_size} bytes). {next}", place.shown)
}

pub(super) fn read_large_file(context: &Context, args: ReadLargeFile) -> Result<Reply, Failure> {
    let place = context.place(&args.path)?;
    let Range { offset, bytes, file_size } = read_range(&place, args.offset_bytes, args.max_bytes)?;
    let next = offset + bytes.len() as u64;
    let data = object! {
        "path": place.resolved(),
        "file_size": file_size,
        "offset_bytes_requested": args.offset_bytes,
        "offset_bytes": offset,
        "bytes_requested": args.max_bytes,
        "bytes_returned": bytes.len(),
        "next_offset_bytes": next,
        "eof": next >= file_size,
        "content_sha256": sha256(&bytes),
        "content_base64": BASE64_STANDARD.encode(&bytes),
    };
    Ok(Reply::new(paging_summary(&place, offset, next, file_size), data))
}

pub(super) fn read_text_range(context: &Context, args: ReadTextRange) -> Result<Reply, Failure> {
    let place = context.place(&args.path)?;
    let range = read_range(&place, args.offset_bytes, args.max_bytes + 3)?;
    let skipped = if range.offset == 0 { 0 } else { unfinished_start(&range.bytes) };
    let offset = range.offset + skipped as u64;
    let bytes = &range.bytes[skipped..range.bytes.len().min(skipped + args.max_bytes)];
    let held_back = if offset + (bytes.len() as u64) < range.file_size { unfinished_end(bytes) } else { 0 };
    let bytes = &bytes[..bytes.len() - held_back];
    let text = str::from_utf8(bytes).map_err(|error| {
        let at = offset + error.valid_up_to() as u64;
        Failure::new(Code::NotText, format!("{} is not UTF-8 at byte {at}. Use devbox_read_large_file.", place.shown))
    })?;
    let next = offset + bytes.len() as u64;
    let more = next < range.file_size;
    let data = object! {
        "path": place.resolved(),
        "encoding": "utf-8",
        "sampled_file_bytes": range.file_size,
        "offset_bytes_requested": args.offset_bytes,
        "offset_bytes": offset,
        "bytes_returned": bytes.len(),
        "next_offset_bytes": next,
        "read_bytes_sha256": sha256(bytes),
        "utf8_boundary_adjusted": skipped + held_back > 0,
        "eof": !more,
        "truncated": more,
        "atomic_snapshot": false,
        "untrusted": true,
        "text": text,
    };
    Ok(Reply { truncated: more, ..Reply::new(paging_summary(&place, offset, next, range.file_size), data) })
}

pub(super) fn file_state(context: &Context, args: FileState) -> Result<Reply, Failure> {
    let place = context.place(&args.path)?;
    let (summary, digest) = match place.open() {
        Ok((file, _)) => {
            let digest = context.digest(file).map_err(|error| place.failure(error))?;
            (format!("{} has {} bytes.", place.shown, digest.0), Some(digest))
        }
        Err(failure) if failure.is(Code::NotFound) => (failure.message, None),
        Err(failure) => return Err(failure),
    };
    Ok(Reply::new(summary, state_of(digest.as_ref())))
}

/// `{exists, bytes, sha256}`, from a file's size and hash.
pub(super) fn state_of(digest: Option<&(u64, String)>) -> JsonObject {
    object! {
        "exists": digest.is_some(),
        "bytes": digest.map_or(0, |(size, _)| *size),
        "sha256": digest.map(|(_, hash)| hash),
    }
}
