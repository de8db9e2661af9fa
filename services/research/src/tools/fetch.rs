//! `devbox_web_fetch`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use toolyard_catalog::args::WebFetch;
use toolyard_catalog::{Failure, JsonObject, Reply, arguments_of, object};
use toolyard_proto::millis;
use toolyard_proto::v1::{Document, ToolCall};

use super::brief::{Shown, offset};
use super::{Room, UNTRUSTED, database_failure, deadline};
use crate::fetch::{Wanted, urls};
use crate::rank::Query;
use crate::run::joined;
use crate::{Service, status};

/// A first document that does not fit has its excerpt halved, down to this.
const SHORTEST_EXCERPT: usize = 100;

struct Fetched {
    request_index: usize,
    url: String,
    document: Document,
    text: String,
}

pub async fn fetch(service: &Arc<Service>, call: &ToolCall) -> Result<Reply, Failure> {
    let (args, began, deadline): (WebFetch, _, _) = (arguments_of(call)?, Instant::now(), deadline(call));
    let urls = urls::all_checked(&service.fetcher.guard, &args.urls)?;
    let unique = urls.iter().enumerate().filter(|(index, url)| !urls[..*index].contains(url));
    let (owner, max_age) = (&call.caller().id, Duration::from_secs(args.max_age_seconds));
    let fetches = unique.map(|(request_index, url)| async move {
        let wanted = Wanted { owner: owner.clone(), url: url.clone(), max_age, domains: Vec::new(), deadline };
        let (document, text) = service.fetcher.fetch(&wanted).await?;
        Ok(Fetched { request_index, url: url.to_string(), document, text })
    });
    let pages = try_join_all(fetches.collect::<Vec<_>>()).await.map_err(database_failure)?;
    let usable = pages.iter().filter(|page| page.document.status == status::OK).count();
    let data = object! {
        "view": "evidence",
        "requested_urls": urls.len(),
        "unique_urls": pages.len(),
        "usable_documents": usable,
        "unavailable_documents": pages.len() - usable,
        "decoded_bytes": pages.iter().map(|page| page.document.decoded_bytes).sum::<u64>(),
        "elapsed_ms": millis(began.elapsed()),
        "content_is_untrusted": true,
        "note": UNTRUSTED,
    };
    let reply = Reply::new(format!("Read {usable} of {} pages.", pages.len()), data);
    Ok(joined(tokio::task::spawn_blocking(move || with_documents(reply, &args, &pages)).await))
}

fn with_documents(mut reply: Reply, args: &WebFetch, pages: &[Fetched]) -> Reply {
    let (query, mut room) =
        (Query::new(args.query.as_deref().unwrap_or_default()), Room::beside(&reply.data, args.max_chars));
    let (mut shown, mut remaining) = (Vec::new(), Vec::new());
    for Fetched { request_index, url, document, text } in pages {
        let (page, mut chars) = (Shown { requested_url: url, document, text }, args.excerpt_chars);
        loop {
            let passages = page.passages(&query, chars);
            let span = page.span(offset(args.text_offset, args.query.as_ref()), passages.first(), chars);
            let mut brief = object! { "request_index": request_index };
            brief.extend(page.brief(&span, &query, &[]));
            if room.takes(&(&brief, Shown::bare_depth())) {
                break shown.push((page, brief, span, passages));
            }
            chars /= 2;
            if !shown.is_empty() || chars < SHORTEST_EXCERPT {
                break remaining.push(*request_index);
            }
        }
    }
    let (count, mut documents) = (shown.len(), Vec::<JsonObject>::new());
    for (page, mut brief, span, passages) in shown {
        let mut share = Room(room.0 / (count - documents.len()));
        room.0 -= share.0;
        page.deepen(&mut brief, &span, &passages, &query, &mut share);
        room.0 += share.0;
        documents.push(brief);
    }
    if documents.iter().any(|brief| brief["excerpt_end"] != brief["text_bytes"] || brief["excerpt_start"] != 0) {
        reply.note(
            "To read on in a page, pass its excerpt_end as text_offset, with max_age_seconds to keep the same copy.",
        );
    }
    reply.truncated = !remaining.is_empty() || documents.iter().any(|brief| brief.contains_key("omitted"));
    if reply.truncated {
        reply
            .note("Not all fits in max_chars: see remaining_url_indexes and omitted. Raise it, or ask for fewer URLs.");
    }
    reply.data.extend(object! {
        "returned_documents": count,
        "remaining_url_indexes": remaining,
        "output_truncated": reply.truncated,
        "documents": documents,
    });
    reply
}
