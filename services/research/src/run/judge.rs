//! Whether a page is about what a run is looking for.

use toolyard_proto::v1::{Document, ResearchSpec};

use crate::rank::Query;
use crate::status;

pub struct Judge {
    pub query: Query,
    exact_terms: Vec<String>,
}

pub struct Verdict {
    /// Why it is no source, if it is none for a reason of its own.
    pub exclusion: Option<String>,
    pub exact_terms: Vec<String>,
}

impl Judge {
    pub fn new(spec: &ResearchSpec) -> Self {
        let asked = std::iter::once(&spec.topic).chain(&spec.search().queries).flat_map(|text| text.split_whitespace());
        let words: Vec<_> = asked.filter(|word| !word.starts_with("site:") && !word.starts_with("filetype:")).collect();
        Self { query: Query::new(&words.join(" ")), exact_terms: spec.exact_terms.clone() }
    }

    pub fn verdict(&self, document: &Document, text: &str) -> Verdict {
        let whole = format!("{}\n{text}", document.content().title);
        let exact_terms = self.exact_matches(&whole);
        let exclusion = match () {
            () if document.status != status::OK => Some(document.status.as_str()),
            () if !self.exact_terms.is_empty() && exact_terms.is_empty() => Some(status::EXACT_ENTITY_NOT_FOUND),
            () if self.query.len() > 0 && self.query.matches(&whole) == 0 => Some(status::NO_QUERY_TERMS),
            () => None,
        };
        Verdict { exclusion: exclusion.map(String::from), exact_terms }
    }

    /// Case and spacing aside, and not as a part of a longer word or number: "RTX 40" is not in "RTX 4090".
    fn exact_matches(&self, text: &str) -> Vec<String> {
        if self.exact_terms.is_empty() {
            return Vec::new();
        }
        let plain = |text: &str| text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ");
        let text = plain(text);
        let splits_a_word = |at: usize| {
            let is_in_one = |c: char| c.is_ascii_alphanumeric();
            text[..at].ends_with(is_in_one) && text[at..].starts_with(is_in_one)
        };
        let is_there = |term: &&String| {
            text.match_indices(&plain(term)).any(|(at, found)| !splits_a_word(at) && !splits_a_word(at + found.len()))
        };
        self.exact_terms.iter().filter(is_there).cloned().collect()
    }
}

/// Those that a query excludes, as in `-"free trial"`, are left out.
pub fn quoted_phrases(queries: &[String]) -> Vec<String> {
    let mut phrases = Vec::new();
    for query in queries {
        let parts: Vec<_> = query.split(['"', '“', '”']).collect();
        for quoted in parts.windows(3).step_by(2).filter(|parts| !parts[0].ends_with('-')) {
            let phrase = quoted[1].trim().to_owned();
            if !phrase.is_empty() && !phrases.contains(&phrase) {
                phrases.push(phrase);
            }
        }
    }
    phrases
}
