//! Reads a history and names each guarantee that it breaks. It knows nothing of how Toolyard works.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use super::workload::JobHistory;

const FINAL: [&str; 5] = ["succeeded", "failed", "cancelled", "timed_out", "interrupted"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    NeverAcknowledged,
    Lost,
    TwoIds,
    RanTwice,
    NeverEnded,
    FinalStateChanged,
    SucceededWithoutRunning,
    IncompleteLog,
    FailedWithoutExcuse,
}

/// A time in which a site's jobs may be interrupted: its runner was killed, or it was gone for more than a lease.
pub struct Excuse {
    pub site: usize,
    pub during: Range<Instant>,
}

pub fn check<'a>(jobs: &[&'a JobHistory], ledger: &[String], excuses: &[Excuse]) -> Vec<(Violation, &'a str)> {
    let mut runs = HashMap::<&str, u32>::new();
    ledger.iter().for_each(|name| *runs.entry(name).or_default() += 1);
    let mut violations = Vec::new();
    for job in jobs {
        let runs = runs.get(job.name.as_str()).copied().unwrap_or(0);
        let found: Vec<_> = job.statuses.iter().map(String::as_str).filter(|status| *status != "missing").collect();
        let ended = found.iter().position(|status| FINAL.contains(status)).map(|first| &found[first..]);
        let end = ended.map(|ended| ended[0]);
        let is_lost = found.len() < job.statuses.len() || job.was_forgotten;
        let is_excused = excuses.iter().any(|excuse| {
            excuse.site == job.site
                && job.first_sent < excuse.during.end
                && job.end_seen.is_some_and(|seen| seen > excuse.during.start)
        });
        let has_whole_log = job
            .logs
            .as_ref()
            .is_some_and(|(out, err)| *out == job.expected_stdout && *err == format!("{}\n", job.name));
        let broken = [
            (Violation::NeverAcknowledged, job.acknowledged.is_empty()),
            (Violation::Lost, is_lost),
            (Violation::TwoIds, job.acknowledged.iter().any(|id| *id != job.acknowledged[0])),
            (Violation::RanTwice, runs > 1),
            (Violation::NeverEnded, ended.is_none()),
            (
                Violation::FinalStateChanged,
                ended.is_some_and(|ended| ended.iter().any(|status| *status != ended[0]))
                    || job.endings.iter().any(|ending| *ending != job.endings[0]),
            ),
            (Violation::SucceededWithoutRunning, end == Some("succeeded") && runs == 0),
            (Violation::IncompleteLog, end == Some("succeeded") && !is_lost && !has_whole_log),
            (
                Violation::FailedWithoutExcuse,
                end.is_some_and(|end| end != "succeeded" && !(end == "interrupted" && is_excused)),
            ),
        ];
        violations.extend(
            broken.into_iter().filter(|(_, is_broken)| *is_broken).map(|(violation, _)| (violation, job.name.as_str())),
        );
    }
    violations
}
