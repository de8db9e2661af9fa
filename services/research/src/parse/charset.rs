//! Character sets, in a browser's order: a byte-order mark, the header, the page's own word, and then a guess.

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, REPLACEMENT, UTF_8};

use crate::status::{self, Miss};

/// How far into a page its declaration is looked for.
const HEAD_BYTES: usize = 4096;

pub fn decode(body: &[u8], content_type: &str, is_html: bool) -> Result<String, Miss> {
    let declared = || {
        let head = String::from_utf8_lossy(&body[..body.len().min(HEAD_BYTES)]).to_ascii_lowercase();
        let mut tags = head.split('<').filter_map(|tag| tag.split('>').next()).filter(|_| is_html);
        let named = tags.find_map(|tag| match tag.get(..4)? {
            "meta" => named_after("charset", tag),
            "?xml" => named_after("encoding", tag),
            _ => None,
        });
        // What could be read as ASCII is not UTF-16.
        named.map(Encoding::output_encoding)
    };
    let guessed = || {
        if str::from_utf8(body).is_ok() {
            return UTF_8;
        }
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(body, true);
        detector.guess(None, Utf8Detection::Allow)
    };
    let encoding = named_after("charset", &content_type.to_ascii_lowercase()).or_else(declared).unwrap_or_else(guessed);
    let (text, used, _) = encoding.decode(body);
    let count = |wanted: char| text.matches(wanted).count();
    if count('\0') * 100 > text.len() {
        return Err(Miss::new(status::UNSUPPORTED_CONTENT_TYPE, "It is binary data"));
    }
    if used == REPLACEMENT || count(char::REPLACEMENT_CHARACTER) * 10 > text.chars().count() {
        return Err(Miss::new(status::UNSUPPORTED_ENCODING, format!("It cannot be read as {}", used.name())));
    }
    Ok(text.into_owned())
}

fn named_after(key: &str, text: &str) -> Option<&'static Encoding> {
    let value = text.split_once(key)?.1.trim_start().strip_prefix('=')?.trim_start_matches([' ', '"', '\'']);
    Encoding::for_label(value.split([' ', '"', '\'', ';', '/']).next()?.as_bytes())
}
