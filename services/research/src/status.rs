//! The values of a document's or a provider's `status`, and the reasons why a page is no source. They are stored.

pub const OK: &str = "ok";
pub const UNAVAILABLE: &str = "unavailable";
pub const INVALID_URL: &str = "invalid_url";
pub const RATE_LIMITED: &str = "rate_limited";
pub const ACCESS_BLOCKED: &str = "access_blocked";
pub const CHALLENGE_REQUIRED: &str = "challenge_required";
pub const ROBOTS_DISALLOWED: &str = "robots_disallowed";
pub const ROBOTS_UNAVAILABLE: &str = "robots_unavailable";
pub const INSUFFICIENT_TEXT: &str = "insufficient_text";
pub const UNSUPPORTED_PDF: &str = "unsupported_pdf";
pub const UNSUPPORTED_CONTENT_TYPE: &str = "unsupported_content_type";
pub const UNSUPPORTED_ENCODING: &str = "unsupported_encoding";
pub const EXTRACTION_ERROR: &str = "extraction_error";

pub const OUTSIDE_DOMAINS: &str = "redirect_outside_domains";
pub const NO_QUERY_TERMS: &str = "no_query_terms";
pub const EXACT_ENTITY_NOT_FOUND: &str = "exact_entity_not_found";
pub const DUPLICATE_CONTENT: &str = "duplicate_content";

pub const EMPTY: &str = "empty";
pub const PARSE_ERROR: &str = "parse_error";

/// Why a page or a search gave nothing.
#[derive(Debug)]
pub struct Miss {
    pub status: String,
    pub error: String,
}

impl Miss {
    pub fn new(status: &str, error: impl Into<String>) -> Self {
        Self { status: status.to_owned(), error: error.into() }
    }
}
