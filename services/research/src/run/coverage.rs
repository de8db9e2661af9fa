//! What a run has and lacks. Every figure is counted from the ledger, so they add up.

use std::collections::{BTreeMap, BTreeSet};

use toolyard_catalog::{JsonObject, object};
use toolyard_proto::v1::{Candidate, Document, ResearchSpec};
use url::Url;

use super::frontier::{LINK, MAX_CANDIDATES, SEED};
use crate::discovery::Progress;
use crate::store::Ledger;

pub const TARGET_REACHED: &str = "target_reached";

#[derive(Clone, Copy)]
pub struct Coverage<'a> {
    pub spec: &'a ResearchSpec,
    pub ledger: &'a Ledger,
}

impl<'a> Coverage<'a> {
    pub fn tried(self) -> impl Iterator<Item = (&'a Candidate, &'a Document)> {
        self.ledger.candidates.iter().filter_map(|candidate| Some((candidate, candidate.document.as_ref()?)))
    }

    pub fn sources(self) -> impl Iterator<Item = (&'a Candidate, &'a Document)> {
        self.tried().filter(|(candidate, _)| candidate.source > 0)
    }

    pub fn excluded(self) -> impl Iterator<Item = (&'a Candidate, &'a Document)> {
        self.tried().filter(|(candidate, _)| candidate.source == 0)
    }

    pub fn untried(self) -> usize {
        self.ledger.candidates.len() - self.tried().count()
    }

    pub fn shortfall(self) -> usize {
        (self.spec.target_sources as usize).saturating_sub(self.sources().count())
    }

    pub fn text_bytes(self) -> u64 {
        self.sources().map(|(_, document)| document.content().text_bytes).sum()
    }

    pub fn discovery(self) -> Progress<'a> {
        Progress {
            spec: self.spec.search(),
            reports: &self.ledger.state.reports,
            is_late: self.time_left_to_search().is_zero(),
        }
    }

    /// The stop reason of a run that has tried all that it found.
    pub fn why_exhausted(self) -> &'static str {
        let was_cut = self.ledger.candidates.len() == MAX_CANDIDATES
            || self.ledger.state.reports.iter().any(|report| report.cursor.is_some());
        match self.discovery().status() {
            "blocked" => "discovery_blocked",
            "unavailable" => "discovery_unavailable",
            "partial" | "budget_exhausted" => "discovery_incomplete",
            _ if was_cut => "discovery_incomplete",
            _ => "candidate_exhaustion",
        }
    }

    fn exclusion_counts(self) -> BTreeMap<&'a str, usize> {
        let mut counts = BTreeMap::new();
        self.excluded().for_each(|(candidate, _)| *counts.entry(candidate.exclusion.as_str()).or_default() += 1);
        counts
    }

    /// The main figures. `ended_as` is the phase of a job that was stopped from outside.
    pub fn counts(self, ended_as: Option<&str>) -> JsonObject {
        let (state, is_met) = (&self.ledger.state, self.shortfall() == 0);
        let stop_reason = Some(&state.stop_reason).filter(|reason| !reason.is_empty());
        let going = if self.tried().next().is_none() && self.discovery().has_first_pages_to_get() {
            "discovering"
        } else {
            "retrieving"
        };
        let hosts = self.sources().filter_map(|(_, document)| {
            Some(Url::parse(&document.url).ok()?.host_str()?.trim_start_matches("www.").to_owned())
        });
        let mut counts = object! {
            "phase": stop_reason.map(|_| "completed").or(ended_as).unwrap_or(going),
            "target_sources": self.spec.target_sources,
            "usable_sources": self.sources().count(),
            "distinct_domains": hosts.collect::<BTreeSet<_>>().len(),
            "target_met": is_met,
            "shortfall": self.shortfall(),
            "stop_reason": stop_reason,
            "candidate_count": self.ledger.candidates.len(),
            "attempted_urls": self.tried().count(),
            "unattempted_urls": self.untried(),
            "exclusion_counts": self.exclusion_counts(),
            "elapsed_ms": state.elapsed_ms,
        };
        if stop_reason.is_some() || ended_as.is_some() {
            counts.extend(object! { "coverage_status": if is_met { TARGET_REACHED } else { "partial" } });
        }
        counts
    }

    /// The rest, for the evidence.
    pub fn details(self) -> JsonObject {
        let from = |wanted: &str| self.tried().filter(|(_, document)| document.cache_status == wanted).count();
        let discovered =
            self.ledger.candidates.iter().filter(|candidate| ![SEED, LINK].contains(&candidate.found_by.as_str()));
        object! {
            "discovery": self.discovery().summary(),
            "provider_report_count": self.ledger.state.reports.len(),
            "query_count": self.spec.search().queries.len(),
            "discovered_candidates": discovered.count(),
            "cache_hits": from("fresh_cache"),
            "conditional_revalidations": from("revalidated"),
            "network_documents": from("network"),
            "decoded_bytes": self.ledger.state.decoded_bytes,
        }
    }

    pub fn sentence(self) -> String {
        let (count, target) = (self.sources().count(), self.spec.target_sources);
        let why = match self.ledger.state.stop_reason.as_str() {
            "" | TARGET_REACHED => return format!("It has {count} of {target} sources."),
            "time_budget" => "its time ran out",
            "byte_budget" => "it reached its limit of bytes",
            "discovery_blocked" => "the search providers refused it",
            "discovery_unavailable" => "the search providers could not be reached",
            "discovery_incomplete" => "some searches failed, or had more results than it may read",
            _ => "it tried every page that it found",
        };
        format!("It has only {count} of {target} sources, so its coverage is partial: {why}.")
    }
}
