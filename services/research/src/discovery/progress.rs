//! How far a search has come, worked out from its reports alone.

use serde_json::{Value, json};
use toolyard_proto::v1::{ProviderReport, SearchSpec};

use crate::status;

const MAX_PAGES: u32 = 10;

#[derive(Clone, Copy)]
pub struct Progress<'a> {
    pub spec: &'a SearchSpec,
    pub reports: &'a [ProviderReport],
    /// Its time is up.
    pub is_late: bool,
}

/// Replaces the earlier report on that query and provider.
pub fn record(reports: &mut Vec<ProviderReport>, report: ProviderReport) {
    match reports.iter_mut().find(|old| (old.query_index, &old.provider) == (report.query_index, &report.provider)) {
        Some(old) => *old = report,
        None => reports.push(report),
    }
}

fn has_failed(report: &ProviderReport) -> bool {
    report.status != status::OK && report.status != status::EMPTY
}

fn is_blocked(report: &ProviderReport) -> bool {
    [status::CHALLENGE_REQUIRED, status::ACCESS_BLOCKED, status::RATE_LIMITED].contains(&report.status.as_str())
}

impl<'a> Progress<'a> {
    /// Each query's reports, in the order of the providers.
    fn by_query(self) -> impl Iterator<Item = (u32, Vec<&'a ProviderReport>)> {
        let queries = (0..).take(if self.spec.providers.is_empty() { 0 } else { self.spec.queries.len() });
        queries.map(move |index| (index, self.reports.iter().filter(|report| report.query_index == index).collect()))
    }

    /// The page to ask for next. Every query has its first before any has its second. A query goes to the next provider
    /// if one fails or has nothing.
    pub fn next(self) -> Option<ProviderReport> {
        self.open().filter(|_| !self.is_late)
    }

    fn open(self) -> Option<ProviderReport> {
        let next = |(query_index, reports): (u32, Vec<&ProviderReport>)| match reports.last() {
            Some(last) if last.cursor.is_some() && last.pages < MAX_PAGES => Some((*last).clone()),
            Some(last) if last.status == status::OK => None,
            _ => {
                let provider = self.spec.providers.get(reports.len())?.clone();
                Some(ProviderReport { query_index, provider, ..ProviderReport::default() })
            }
        };
        self.by_query().filter_map(next).min_by_key(|report| report.pages)
    }

    pub fn has_first_pages_to_get(self) -> bool {
        self.next().is_some_and(|report| report.pages == 0)
    }

    pub fn has_no_answer(self) -> bool {
        self.reports.iter().all(|report| report.pages == 0)
    }

    pub fn status(self) -> &'static str {
        let ended_well =
            |(_, reports): (u32, Vec<&ProviderReport>)| reports.last().is_some_and(|last| !has_failed(last));
        match () {
            () if self.spec.providers.is_empty() => "disabled",
            () if self.has_no_answer() && self.reports.iter().any(is_blocked) => "blocked",
            () if self.has_no_answer() && !self.reports.is_empty() => "unavailable",
            () if self.is_late && self.open().is_some() => "budget_exhausted",
            () if self.by_query().all(ended_well) => "complete",
            () => "partial",
        }
    }

    /// `data.discovery`.
    pub fn summary(self) -> Value {
        let indexes = |is_counted: fn(&[&ProviderReport]) -> bool| -> Vec<_> {
            self.by_query().filter(|(_, reports)| is_counted(reports)).map(|(index, _)| index).collect()
        };
        let failed = indexes(|reports| !reports.is_empty() && reports.iter().all(|report| report.pages == 0));
        json!({
            "status": self.status(),
            "queries_total": self.by_query().count(),
            "queries_completed": indexes(|reports| reports.iter().any(|report| report.pages > 0)).len(),
            "queries_with_results": indexes(|reports| reports.iter().any(|report| report.results > 0)).len(),
            "queries_failed": failed.len(),
            "queries_unattempted": indexes(|reports| reports.is_empty()).len(),
            "fallback_queries": indexes(|reports| reports.len() > 1).len(),
            "provider_attempts": self.reports.len(),
            "http_attempts": self.reports.iter().map(|report| report.http_attempts).sum::<u32>(),
            "failed_query_indexes": failed,
            "blocked_provider_attempts": self.reports.iter().filter(|report| is_blocked(report)).count(),
        })
    }

    /// `data.providers`.
    pub fn providers(self) -> Vec<Value> {
        let row = |report: &ProviderReport| {
            json!({
                "query_index": report.query_index,
                "query": toolyard_catalog::excerpt(&self.spec.queries[report.query_index as usize], 100),
                "query_shortened": report.query_shortened,
                "provider": report.provider,
                "status": report.status,
                "results": report.results,
                "dropped_results": report.dropped,
                "pages": report.pages,
                "http_status": report.http_status,
                "error": has_failed(report).then_some(&report.error),
            })
        };
        self.reports.iter().map(row).collect()
    }
}
