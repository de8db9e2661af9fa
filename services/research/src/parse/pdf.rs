//! A PDF's text, page by page.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use pdf_extract::{Document, PlainTextOutput};
use toolyard_proto::v1::Content;

use super::document::{MAX_TEXT_BYTES, tidy};
use crate::status::{self, Miss};

const MAX_PAGES: usize = 10_000;

/// `content.truncated` is set if a page could not be read, or was not reached in `time`.
pub fn read(body: &[u8], time: Duration) -> Result<(Content, String), Miss> {
    let began = Instant::now();
    let unsupported = |why: &str| Miss::new(status::UNSUPPORTED_PDF, why);
    let mut pdf = Document::load_mem(body).map_err(|_| unsupported("The PDF is damaged"))?;
    if pdf.is_encrypted() {
        pdf.decrypt("").map_err(|_| unsupported("The PDF needs a password"))?;
    }
    let stated = |key: &[u8]| {
        let info = pdf.trailer.get_deref(b"Info", &pdf).ok()?.as_dict().ok()?;
        pdf_extract::decode_text_string(info.get_deref(key, &pdf).ok()?).ok()
    };
    let date = |key| stated(key).as_deref().and_then(day).unwrap_or_default();
    let mut content = Content {
        kind: "pdf".to_owned(),
        title: stated(b"Title").unwrap_or_default(),
        published: date(b"CreationDate"),
        modified: date(b"ModDate"),
        ..Content::default()
    };
    let mut text = String::new();
    for number in pdf.get_pages().into_keys() {
        if text.len() >= MAX_TEXT_BYTES || content.page_starts.len() == MAX_PAGES || began.elapsed() > time {
            content.truncated = true;
            break;
        }
        let mut page = String::new();
        let read = || pdf_extract::output_doc_page(&pdf, &mut PlainTextOutput::new(&mut page), number);
        content.truncated |= !matches!(catch_unwind(AssertUnwindSafe(read)), Ok(Ok(())));
        content.page_starts.push(text.len() as u64);
        let page = LIGATURES.iter().fold(tidy(page.trim()), |page, (one, letters)| page.replace(*one, letters));
        text.extend([&page, "\n\n"]);
    }
    if content.truncated && text.trim().is_empty() {
        return Err(unsupported("No page of the PDF could be read"));
    }
    Ok((content, text))
}

/// Left as they are, "ﬁle" would not be found by "file".
const LIGATURES: [(char, &str); 5] = [('ﬀ', "ff"), ('ﬁ', "fi"), ('ﬂ', "fl"), ('ﬃ', "ffi"), ('ﬄ', "ffl")];

/// From such as `D:20190713120000Z`.
fn day(date: &str) -> Option<String> {
    Some(chrono::NaiveDate::parse_from_str(date.trim_start_matches("D:").get(..8)?, "%Y%m%d").ok()?.to_string())
}
