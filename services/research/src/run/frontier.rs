//! A run's candidates: which to add, which to try next, and what becomes of each.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use toolyard_common::http::Guarded;
use toolyard_proto::v1::{Candidate, Content, Document, ProviderReport};
use url::Url;

use super::coverage::Coverage;
use super::judge::Verdict;
use crate::fetch::urls;
use crate::parse::sketch;
use crate::rank::Query;
use crate::status;
use crate::store::Ledger;

pub const SEED: &str = "seed";
pub const LINK: &str = "link";

/// Searching stops here. The page that passes it, and the links, still fit under the other.
const ENOUGH_CANDIDATES: usize = 600;
pub const MAX_CANDIDATES: usize = 1000;
const LINKS_OF_A_SOURCE: usize = 8;

/// After this many pages of an origin have timed out, overflowed or lacked a robots.txt, with none read, its others are not tried.
const STRIKES: usize = 2;

impl Ledger {
    /// Returns the positions of those that are new.
    pub fn add(&mut self, urls: impl IntoIterator<Item = String>, found_by: &str, first_rank: u32) -> Range<usize> {
        let first = self.candidates.len();
        for (url, rank) in urls.into_iter().zip(first_rank..) {
            if self.candidates.len() < MAX_CANDIDATES && self.candidates.iter().all(|known| known.url != url) {
                self.candidates.push(Candidate { url, found_by: found_by.to_owned(), rank, ..Candidate::default() });
            }
        }
        first..self.candidates.len()
    }

    /// Unless it is excluded or repeats a source, it becomes the next source. One that has an exact term which the
    /// source lacks is no repeat, however alike they are.
    pub fn settle(&mut self, position: usize, mut document: Document, Verdict { exclusion, exact_terms }: Verdict) {
        self.state.decoded_bytes += document.decoded_bytes;
        let sources = || self.candidates.iter().filter(|known| known.source > 0);
        let repeats = |known: &&Candidate| {
            let adds_nothing = exact_terms.iter().all(|term| known.matched_exact_terms.contains(term));
            known.document.as_ref().is_some_and(|known| {
                let (old, new) = (known.content(), document.content());
                known.url == document.url
                    || old.sha256 == new.sha256
                    || (adds_nothing && sketch::are_near(&old.sketch, &new.sketch))
            })
        };
        let (original, count) = (sources().find(repeats).map(|known| known.source), sources().count());
        let candidate = &mut self.candidates[position];
        match (exclusion, original) {
            (Some(reason), _) => candidate.exclusion = reason,
            (None, Some(original)) => {
                (candidate.exclusion, candidate.duplicate_of) = (status::DUPLICATE_CONTENT.to_owned(), original)
            }
            (None, None) => candidate.source = u32::try_from(count + 1).unwrap_or(u32::MAX),
        }
        if candidate.source == 0 {
            document.content = document.content.map(|content| Content { title: content.title, ..Content::default() });
        }
        (candidate.document, candidate.matched_exact_terms) = (Some(document), exact_terms);
    }

    /// What to record in place of a fetch, if the origin has only wasted the run's time and bytes.
    pub fn given_up_on(&self, url: &Url) -> Option<Document> {
        let origin = urls::origin(url) + "/";
        let tried = self
            .candidates
            .iter()
            .filter_map(|known| known.document.as_ref())
            .filter(|known| known.url.starts_with(&origin));
        let is_costly = |known: &&Document| {
            known.status == status::ROBOTS_UNAVAILABLE
                || (known.request_attempts > 0
                    && ["WEB_DEADLINE", "WEB_BYTE_BUDGET"].iter().any(|code| known.error.starts_with(code)))
        };
        let last = tried
            .clone()
            .filter(is_costly)
            .nth(STRIKES - 1)
            .filter(|_| tried.clone().all(|known| known.content.is_none()))?;
        let error = format!("Not asked for, as the site failed {STRIKES} times and gave no page. {}", last.error);
        Some(Document { url: url.to_string(), status: last.status.clone(), error, ..Document::default() })
    }
}

impl Coverage<'_> {
    pub fn time_left_to_search(self) -> Duration {
        Duration::from_millis((self.spec.budget_ms / 3).saturating_sub(self.ledger.state.discovery_ms))
    }

    /// A later page is asked for only when the run looks likely to need it, since each may cost money.
    pub fn next_search(self, is_idle: bool) -> Option<ProviderReport> {
        let needs_more = (is_idle || self.untried() < self.shortfall() * 3 / 2 + 8)
            && self.ledger.candidates.len() < ENOUGH_CANDIDATES;
        self.discovery().next().filter(|next| next.pages == 0 || needs_more)
    }

    /// Seeds, and then the best ranked of any query, from an origin that is not in use. Until each query has been
    /// asked, none may fill more than its share of the target.
    pub fn next_candidate(self, origins_in_use: &HashMap<usize, String>) -> Option<(usize, Url)> {
        let queries = u32::try_from(self.spec.search().queries.len()).unwrap_or(1).max(1);
        let share =
            if self.discovery().has_first_pages_to_get() { self.spec.target_sources / queries } else { u32::MAX };
        let in_use: Vec<_> = origins_in_use.values().map(|origin| format!("{origin}/")).collect();
        let is_ready = |candidate: &Candidate| {
            candidate.document.is_none()
                && (candidate.found_by == SEED || candidate.rank < share)
                && !in_use.iter().any(|origin| candidate.url.starts_with(origin))
        };
        let ready = self.ledger.candidates.iter().enumerate().filter(|(_, candidate)| is_ready(candidate));
        let (position, best) = ready.min_by_key(|(_, candidate)| (candidate.found_by != SEED, candidate.rank))?;
        Some((position, best.url.parse().ok()?))
    }

    /// The sources' links that have terms of the query, those with the most first. They lead only one step on.
    pub fn relevant_links(self, query: &Query, guard: &Guarded) -> Vec<String> {
        let mut links = Vec::new();
        for (_, document) in self.sources().filter(|(source, _)| source.found_by != LINK) {
            let allowed = document.content().links.iter().filter_map(|link| {
                let url = urls::checked(guard, &link.url)
                    .ok()
                    .filter(|url| urls::is_within(url, &self.spec.search().domains))?;
                Some((query.matches(&format!("{} {}", link.text, url.path())), String::from(url)))
            });
            links.extend(allowed.filter(|(terms, _)| *terms > 0).take(LINKS_OF_A_SOURCE));
        }
        links.sort_by_key(|(terms, _)| std::cmp::Reverse(*terms));
        links.into_iter().map(|(_, url)| url).collect()
    }
}
