//! Reading files as text: `devbox_read_file` and `devbox_read_files`.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Value, json};
use toolyard_catalog::args::{ReadFile, ReadFiles};
use toolyard_catalog::text::unfinished_end;
use toolyard_catalog::{Code, Failure, MAX_IMAGE_BYTES, Reply, image_type, object};

use super::{Context, Place, as_command, plural};

struct Excerpt {
    text: String,
    file_size: u64,
    /// Where the excerpt ends in the file. Unknown in UTF-16, which is read through a decoder.
    end_offset: Option<u64>,
    bytes: usize,
    /// How many lines came before it: fewer than asked for if the file ended first.
    lines_skipped: u64,
    line_breaks: u64,
    more: bool,
    not_utf8: bool,
}

fn excerpt(
    context: &Context,
    place: &Place,
    skip_lines: u64,
    max_lines: u64,
    max_bytes: usize,
) -> Result<Excerpt, Failure> {
    let (file, metadata) = place.open()?;
    let read = || -> io::Result<Excerpt> {
        let mut raw = BufReader::new(context.timed(file));
        let is_utf16 = matches!(raw.fill_buf()?, [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]);
        let mut reader: Box<dyn BufRead> =
            if is_utf16 { Box::new(BufReader::new(DecodeReaderBytesBuilder::new().build(raw))) } else { Box::new(raw) };
        let (mut lines_skipped, mut start) = (0, 0);
        while lines_skipped < skip_lines && !reader.fill_buf()?.is_empty() {
            start += reader.skip_until(b'\n')? as u64;
            lines_skipped += 1;
        }
        let (mut bytes, mut line_breaks) = (Vec::new(), 0);
        let mut limited = reader.by_ref().take(max_bytes as u64);
        while (max_lines == 0 || line_breaks < max_lines) && limited.read_until(b'\n', &mut bytes)? > 0 {
            line_breaks += u64::from(bytes.ends_with(b"\n"));
        }
        let more = !reader.fill_buf()?.is_empty();
        bytes.truncate(bytes.len() - if more { unfinished_end(&bytes) } else { 0 });
        let length = bytes.len();
        let (text, not_utf8) = match String::from_utf8(bytes) {
            Ok(text) => (text, false),
            Err(error) => (String::from_utf8_lossy(error.as_bytes()).into_owned(), true),
        };
        let end_offset = (!is_utf16).then_some(start + length as u64);
        Ok(Excerpt {
            text,
            file_size: metadata.len(),
            end_offset,
            bytes: length,
            lines_skipped,
            line_breaks,
            more,
            not_utf8,
        })
    };
    read().map_err(|error| place.failure(error))
}

pub(super) fn read_file(context: &Context, args: ReadFile) -> Result<Reply, Failure> {
    let place = context.place(&args.path)?;
    let max_bytes = args.max_bytes.min(usize::try_from(context.config.max_text_chars).unwrap_or(usize::MAX));
    let start_line = args.start_line.max(1);
    let read = excerpt(context, &place, start_line - 1, args.max_lines, max_bytes)?;
    if read.not_utf8
        && let Some(reply) = as_image(context, &place)?
    {
        return Ok(reply);
    }
    let ends_within_a_line = !read.text.is_empty() && !read.text.ends_with('\n');
    let next_line = start_line + read.line_breaks;
    let end_line = next_line - u64::from(!ends_within_a_line);

    let mut summary = match (read.text.is_empty() && !read.more, start_line) {
        (true, 1) => format!("{} is empty.", place.shown),
        (true, _) => format!("{} has only {}.", place.shown, plural(read.lines_skipped, "line", "lines")),
        (false, _) => format!("Read lines {start_line} to {end_line} of {}.", place.shown),
    };
    if read.more {
        let left = read.end_offset.map(|end| read.file_size.saturating_sub(end)).filter(|left| *left > 0);
        let left = left.map_or("There is more".to_owned(), |left| format!("{left} more bytes follow"));
        let how = match read.end_offset {
            Some(offset) if read.line_breaks == 0 => format!("devbox_read_text_range at offset_bytes {offset}"),
            _ => format!("start_line {next_line}"),
        };
        summary.push_str(&format!(" {left}: continue with {how}, or raise max_bytes or max_lines."));
    }
    let mut notices = Vec::new();
    if read.not_utf8 || read.text.contains('\0') {
        notices.push(
            "This is not all UTF-8 text; other bytes show as U+FFFD. devbox_read_large_file gives the exact bytes."
                .into(),
        );
    }
    let data = object! {
        "file_size": read.file_size,
        "start_line": start_line,
        "end_line": (!read.text.is_empty()).then_some(end_line),
        "next_line": read.more.then_some(next_line),
    };
    Ok(as_command(Reply { truncated: read.more, ..Reply::new(summary, data) }, read.text, &notices, max_bytes as u64))
}

/// `None` unless the file is a PNG or a JPEG.
fn as_image(context: &Context, place: &Place) -> Result<Option<Reply>, Failure> {
    let ((mut file, metadata), mut bytes) = (place.open()?, Vec::new());
    let mut read = |count: usize, bytes: &mut Vec<u8>| {
        file.by_ref().take(count as u64).read_to_end(bytes).map_err(|error| place.failure(error))
    };
    read(8, &mut bytes)?;
    let Some(kind) = image_type(&bytes) else { return Ok(None) };
    read(MAX_IMAGE_BYTES, &mut bytes)?;
    if bytes.len() > MAX_IMAGE_BYTES {
        let (shown, size) = (&place.shown, metadata.len());
        let advice = "Scale a copy down with devbox_exec, or give the user a link with devbox_share.";
        let message = format!("{shown} is an image of {size} bytes, and the limit is {MAX_IMAGE_BYTES}. {advice}");
        return Err(Failure::new(Code::LimitExceeded, message));
    }
    let data = object! { "file_size": bytes.len(), "mime_type": kind, "start_line": null, "end_line": null, "next_line": null };
    let reply =
        Reply { image: bytes.into(), ..Reply::new(format!("{} is the image that follows.", place.shown), data) };
    Ok(Some(as_command(reply, String::new(), &[], context.config.max_output_chars)))
}

pub(super) fn read_files(context: &Context, args: ReadFiles) -> Result<Reply, Failure> {
    let mut room = args.max_total_bytes;
    let mut files = Vec::new();
    for path in &args.paths {
        let read = (room > 0).then(|| excerpt(context, &context.place(path)?, 0, 0, args.max_bytes_per_file.min(room)));
        files.push(match read {
            None => json!({ "path": path, "status": "skipped", "error": "max_total_bytes was used up by the files before it." }),
            Some(Err(failure)) => json!({ "path": path, "status": "error", "code": failure.code(), "error": failure.message }),
            Some(Ok(read)) => {
                room -= read.bytes;
                json!({
                    "path": path,
                    "status": "read",
                    "file_size": read.file_size,
                    "bytes_read": read.bytes,
                    "truncated": read.more,
                    "utf8_replaced": read.not_utf8,
                    "text": read.text,
                })
            }
        });
    }
    let count = |key: &str, value: Value| files.iter().filter(|file| file[key] == value).count();
    let (read, cut) = (count("status", "read".into()), count("truncated", true.into()));
    let data = object! {
        "requested_files": files.len(),
        "read_files": read,
        "errors": count("status", "error".into()),
        "skipped_files": count("status", "skipped".into()),
        "truncated_files": cut,
        "bytes_read": args.max_total_bytes - room,
        "max_bytes_per_file": args.max_bytes_per_file,
        "max_total_bytes": args.max_total_bytes,
        "utf8_replaced_files": count("utf8_replaced", true.into()),
        "complete": read == files.len() && cut == 0,
        "atomic_snapshot": false,
        "untrusted": true,
        "files": files,
    };
    let mut reply = Reply::new(format!("Read {read} of {}.", plural(files.len(), "file", "files")), data);
    if cut > 0 {
        reply.truncated = true;
        reply.note(&format!("{cut} had more than was read; devbox_read_text_range goes on from bytes_read."));
    }
    if read < files.len() {
        reply.fail(Code::Incomplete.name());
        reply.note("data.files says why the others were not.");
    }
    Ok(reply)
}
