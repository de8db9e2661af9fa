//! A document as clients see it. An excerpt is always the bytes of the stored text between its two offsets.

use std::ops::Range;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};
use toolyard_catalog::{JsonObject, object, timestamp};
use toolyard_proto::v1::Document;

use super::Room;
use crate::rank::{self, PASSAGE_CHARS, Passage, Query};
use crate::status;

const LINKS: usize = 16;
const OTHER_PASSAGES: usize = 4;

#[derive(Clone, Copy)]
pub struct Shown<'a> {
    pub requested_url: &'a str,
    pub document: &'a Document,
    pub text: &'a str,
}

pub fn time(unix_ms: u64) -> Option<String> {
    (unix_ms > 0).then(|| timestamp(UNIX_EPOCH + Duration::from_millis(unix_ms)))
}

/// Models write out 0 for an option that they do not use, so beside a query it means nothing.
pub fn offset(text_offset: Option<usize>, query: Option<&String>) -> Option<usize> {
    text_offset.filter(|offset| *offset > 0 || query.is_none())
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

impl Shown<'_> {
    pub fn passages(self, query: &Query, chars: usize) -> Vec<Passage> {
        rank::rank(query, &[(self.text, self.document.content())], chars.min(PASSAGE_CHARS))
    }

    /// From `offset`, or else around the best passage, or else from the start.
    pub fn span(self, offset: Option<usize>, best: Option<&Passage>, chars: usize) -> Range<usize> {
        match (offset, best) {
            (None, Some(best)) => rank::around(self.text, &best.core, chars),
            _ => rank::span_from(self.text, offset.unwrap_or(0), chars),
        }
    }

    pub fn excerpt(self, span: &Range<usize>) -> JsonObject {
        let mut excerpt =
            object! { "excerpt": self.text[span.clone()], "excerpt_start": span.start, "excerpt_end": span.end };
        let page = |offset| rank::page_at(self.document.content(), offset);
        if let Some((first, last)) = page(span.start).zip(page(span.end.saturating_sub(1).max(span.start))) {
            excerpt.extend(object! { "page": first, "last_page": last });
        }
        excerpt
    }

    pub fn brief(self, span: &Range<usize>, query: &Query, exact_terms: &[String]) -> JsonObject {
        let (document, content) = (self.document, self.document.content());
        let mut brief = object! { "url": document.url };
        if self.requested_url != document.url {
            brief.extend(object! { "requested_url": self.requested_url });
        }
        brief.extend(object! { "title": given(&content.title) });
        brief.extend(self.excerpt(span));
        brief.extend(object! {
            "status": document.status,
            "http_status": document.http_status,
            "retrieved_at": time(document.retrieved_unix_ms),
            "validated_at": time(document.validated_unix_ms),
            "published_at_reported": given(&content.published),
            "modified_at_reported": given(&content.modified),
            "http_last_modified": given(&document.last_modified),
            "content_sha256": given(&content.sha256),
            "body_sha256": given(&document.body_sha256),
            "cache_status": given(&document.cache_status),
            "cache_age_seconds": document.cache_age_seconds,
            "duration_ms": document.duration_ms,
            "request_attempts": document.request_attempts,
            "decoded_bytes": document.decoded_bytes,
            "source_kind": given(&content.kind),
            "content_truncated": content.truncated,
            "text_chars": content.text_chars,
            "text_bytes": content.text_bytes,
            "has_tables": !content.tables.is_empty(),
            "has_structured_metadata": !content.json_ld.is_empty(),
            "query_term_matches": query.matches(self.text),
            "matched_exact_terms": exact_terms,
            "untrusted_source": true,
            "error": (document.status != status::OK).then_some(&document.error),
        });
        brief.extend(document.retry_after_seconds.map(|seconds| ("retry_after_seconds".to_owned(), seconds.into())));
        brief
    }

    /// The room that [`Self::deepen`] needs even if it can add nothing.
    pub fn bare_depth() -> JsonObject {
        let omitted = json!({ "passages": 1000, "links": 1000, "structured_metadata": 1000, "tables": 1000 });
        object! { "passages": [], "links": [], "structured_metadata": [], "tables": [], "omitted": omitted, "truncated_tables": [0, 1, 2, 3, 4, 5, 6, 7] }
    }

    /// Adds the best `passages` that the excerpt lacks, links, metadata and tables. `omitted` counts what had no room.
    pub fn deepen(
        self,
        brief: &mut JsonObject,
        span: &Range<usize>,
        passages: &[Passage],
        query: &Query,
        room: &mut Room,
    ) {
        let content = self.document.content();
        let others = passages.iter().filter(|other| other.span.start < span.start || other.span.end > span.end);
        let mut links: Vec<_> = content.links.iter().collect();
        links.sort_by_cached_key(|link| std::cmp::Reverse(query.matches(&link.text)));
        let lists: [(_, Vec<Value>); 4] = [
            ("passages", others.take(OTHER_PASSAGES).map(|other| self.excerpt(&other.span).into()).collect()),
            ("links", links.iter().take(LINKS).map(|link| json!({ "url": link.url, "text": link.text })).collect()),
            (
                "structured_metadata",
                content.json_ld.iter().filter_map(|text| serde_json::from_str(text).ok()).collect(),
            ),
            (
                "tables",
                content.tables.iter().map(|table| table.rows.iter().map(|row| json!(row.cells)).collect()).collect(),
            ),
        ];
        let mut omitted = JsonObject::new();
        for (name, items) in lists {
            let (all, kept) = (items.len(), items.into_iter().take_while(|item| room.takes(item)).collect::<Vec<_>>());
            omitted.extend((kept.len() < all).then(|| (name.to_owned(), (all - kept.len()).into())));
            brief.insert(name.to_owned(), kept.into());
        }
        let cut: Vec<_> =
            content.tables.iter().enumerate().filter(|(_, table)| table.truncated).map(|(index, _)| index).collect();
        brief.extend((!cut.is_empty()).then(|| ("truncated_tables".to_owned(), cut.into())));
        brief.extend((!omitted.is_empty()).then(|| ("omitted".to_owned(), omitted.into())));
    }
}
