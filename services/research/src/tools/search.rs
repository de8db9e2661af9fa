//! `devbox_web_search`.

use std::collections::HashSet;

use serde_json::json;
use tokio::time::Instant;
use toolyard_catalog::args::WebSearch;
use toolyard_catalog::{Code, Failure, Reply, arguments_of, object};
use toolyard_proto::v1::ToolCall;

use super::{Room, UNTRUSTED, database_failure, deadline};
use crate::Service;
use crate::discovery::{self, Progress, Seeker};
use crate::fetch::urls;

/// For each query. A call should not spend a provider's quota on results that are nearly all outside its domains.
const MAX_PAGES: u32 = 4;

pub async fn search(service: &Service, call: &ToolCall) -> Result<Reply, Failure> {
    let (args, deadline): (WebSearch, _) = (arguments_of(call)?, deadline(call));
    let spec = service.searcher.spec(
        args.discovery,
        super::research::worded("queries", args.queries)?,
        urls::domains(&args.domains)?,
    );
    let seeker = Seeker { owner: call.caller().id.clone(), spec, deadline, is_a_run: false };
    let spec = &seeker.spec;
    let (mut reports, mut found, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    while let Some(mut report) = (Progress { spec, reports: &reports, is_late: Instant::now() >= deadline }).next()
        && (report.pages == 0 || (found.len() < args.max_results && report.pages < MAX_PAGES))
    {
        let first_rank = report.results + 1;
        let hits =
            service.searcher.page(&seeker, &service.fetcher.guard, &mut report).await.map_err(database_failure)?;
        for (hit, rank) in hits.into_iter().zip(first_rank..).filter(|(hit, _)| seen.insert(hit.url.clone())) {
            let (query_index, provider) = (report.query_index, &report.provider);
            let result = json!({ "url": hit.url, "title": hit.title, "snippet": hit.snippet, "query_index": query_index, "provider": provider });
            found.push((rank, result));
        }
        discovery::record(&mut reports, report);
    }
    let progress = Progress { spec, reports: &reports, is_late: Instant::now() >= deadline };
    let mut data = object! { "discovery": progress.summary(), "content_is_untrusted": true, "note": UNTRUSTED };
    let mut room = Room::beside(&data, args.max_chars);
    let providers: Vec<_> = progress.providers().into_iter().take_while(|report| room.takes(report)).collect();
    data.extend(object! { "providers": providers });
    if progress.has_no_answer() {
        let causes = reports.iter().filter(|report| report.query_index == 0);
        let causes: Vec<_> =
            causes.map(|report| format!("{}: {} ({})", report.provider, report.status, report.error)).collect();
        let message =
            format!("No search was answered. {}. Pages that you know of can still be fetched.", causes.join("; "));
        let mut reply = Reply::from(Failure::new(Code::WebSearchFailed, message));
        reply.data.extend(data);
        return Ok(reply);
    }
    // Each query's best, and then each one's second.
    found.sort_by_key(|(rank, _)| *rank);
    found.truncate(args.max_results);
    let results: Vec<_> = found.iter().map(|(_, result)| result).take_while(|result| room.takes(result)).collect();
    let mut reply = Reply::new(format!("Results: {}.", results.len()), data);
    if progress.status() != "complete" {
        reply.note("Some searches failed or were not made; data.providers says which.");
    }
    reply.truncated = results.len() < found.len();
    if reply.truncated {
        reply.note(&format!("{} more do not fit in max_chars.", found.len() - results.len()));
    }
    reply.data.extend(object! { "returned_results": results.len(), "results": results });
    Ok(reply)
}
