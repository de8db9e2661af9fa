//! `windows_host_inspect_file`: whether a text file is damaged, judged by its start.

use std::io::Read;

use toolyard_catalog::args::InspectFile;
use toolyard_catalog::text::unfinished_end;
use toolyard_catalog::{Code, Failure, JsonObject, Reply, object, timestamp};

use super::Context;

const MAX_HASHED_BYTES: u64 = 8 << 20;
const PREVIEW_CHARS: usize = 400;
const MARKS: &[(&[u8], &str)] = &[(b"\xEF\xBB\xBF", "utf8"), (b"\xFF\xFE", "utf16le"), (b"\xFE\xFF", "utf16be")];
const FORMATS: &[(&[u8], &str)] = &[
    (b"MZ", "pe"),
    (b"\x7FELF", "elf"),
    (b"PK\x03\x04", "zip"),
    (b"\x1F\x8B", "gzip"),
    (b"7z\xBC\xAF\x27\x1C", "7z"),
    (b"Rar!\x1A\x07", "rar"),
];
/// What UTF-8's quotes, dashes, accents and byte-order mark become when it is read as Windows-1252.
const MOJIBAKE: &[&str] =
    &["â€", "Ã©", "Ã¨", "Ã¡", "Ã¤", "Ã¶", "Ã¼", "Ã±", "Ã§", "Ã³", "Ã\u{a0}", "Â\u{a0}", "ðŸ", "ï»¿", "ï¿½"];
const FIELDS: &str = "size_bytes last_modified_utc sampled_bytes sha256 bom binary_format text_inspection_skipped utf8_valid \
                      null_byte_count replacement_character_count suspicious_mojibake_count suspicious_mojibake_markers \
                      line_endings preview syntax_invalid powershell_syntax";

pub(super) fn inspect_file(context: &Context, args: InspectFile) -> Result<Reply, Failure> {
    let place = context.place(&args.path)?;
    let metadata = match place.metadata() {
        Err(failure) if failure.is(Code::NotFound) => None,
        metadata => Some(metadata?),
    };
    let is_file = metadata.as_ref().is_some_and(std::fs::Metadata::is_file);
    let mut data = object! {
        "requested_path": args.path,
        "resolved_path": place.resolved(),
        "extension": place.path.extension().map(|extension| format!(".{}", extension.display()).to_lowercase()).unwrap_or_default(),
        "exists": metadata.is_some(),
        "is_file": is_file,
    };
    data.extend(FIELDS.split_whitespace().map(|field| (field.to_owned(), serde_json::Value::Null)));
    let mut observations = Vec::new();
    if is_file {
        let ((mut file, metadata), mut sample) = (place.open()?, Vec::new());
        let failed = |error| place.failure(error);
        file.by_ref().take(args.max_bytes as u64).read_to_end(&mut sample).map_err(failed)?;
        let hash = (metadata.len() <= MAX_HASHED_BYTES).then(|| context.digest(sample.as_slice().chain(file)));
        let begins = |table: &[(&[u8], &'static str)]| {
            table.iter().find(|(start, _)| sample.starts_with(start)).map(|(_, name)| *name)
        };
        // A text can begin with "MZ" too.
        let (mark, format) = (begins(MARKS), begins(FORMATS).filter(|format| *format != "pe" || sample.contains(&0)));
        data.extend(object! {
            "size_bytes": metadata.len(),
            "last_modified_utc": metadata.modified().ok().map(timestamp),
            "sampled_bytes": sample.len(),
            "sha256": hash.transpose().map_err(failed)?.map(|(_, hash)| hash),
            "bom": mark,
            "binary_format": format,
            "text_inspection_skipped": format.is_some(),
        });
        if format.is_none() {
            observations = examine_text(&sample, mark, (sample.len() as u64) < metadata.len(), &mut data);
        }
    }
    let state = match (&metadata, observations.as_slice()) {
        (None, _) => "does not exist.".to_owned(),
        _ if !is_file => "is not a file.".to_owned(),
        (_, []) => "shows no sign of damage.".to_owned(),
        (_, signs) => format!("may be damaged. {}", signs.join(" ")),
    };
    let hint = "Read its exact bytes with windows_host_read_large_file, and write them mended with windows_host_write_large_file.";
    let hints = Vec::from_iter((!observations.is_empty()).then_some(hint));
    data.extend(object! { "likely_corrupted_on_disk": !observations.is_empty(), "observations": observations, "repair_hints": hints });
    Ok(Reply::new(format!("{} {state}", place.shown), data))
}

/// Returns the signs of damage.
fn examine_text(sample: &[u8], mark: Option<&str>, is_cut: bool, data: &mut JsonObject) -> Vec<String> {
    let is_utf16 = mark.is_some_and(|mark| mark != "utf8");
    let cut_character = if is_utf16 { sample.len() % 2 } else { unfinished_end(sample) };
    let sample = &sample[..sample.len() - if is_cut { cut_character } else { 0 }];
    let mut decoded = Vec::new();
    let _ = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(sample).read_to_end(&mut decoded);
    let (text, is_utf8) = (String::from_utf8_lossy(&decoded), str::from_utf8(sample).is_ok());
    let count = |pattern: &str| text.matches(pattern).count();
    let markers: Vec<_> = MOJIBAKE.iter().copied().filter(|marker| text.contains(marker)).collect();
    let (nulls, replaced, mojibake) = (count("\0"), count("\u{FFFD}"), markers.iter().copied().map(count).sum());
    let line_endings = match (count("\r\n"), count("\n"), count("\r")) {
        (_, 0, 0) => "none",
        (_, _, 0) => "lf",
        (_, 0, _) => "cr",
        (pairs, feeds, returns) if pairs == feeds && pairs == returns => "crlf",
        _ => "mixed",
    };
    data.extend(object! {
        "utf8_valid": is_utf8,
        "null_byte_count": memchr::memchr_iter(0, sample).count(),
        "replacement_character_count": replaced,
        "suspicious_mojibake_count": mojibake,
        "suspicious_mojibake_markers": markers,
        "line_endings": line_endings,
        "preview": text.chars().take(PREVIEW_CHARS).collect::<String>(),
    });
    let counted =
        [(nulls, "NUL characters"), (replaced, "Replacement characters"), (mojibake, "Signs of a wrong decoding")];
    let counted = counted.into_iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{what}: {count}."));
    (!is_utf8 && !is_utf16).then(|| "It is not valid UTF-8.".to_owned()).into_iter().chain(counted).collect()
}
