//! `devbox_web_evidence`.

use std::sync::Arc;

use prost::Message;
use serde_json::{Value, json};
use toolyard_catalog::args::{EvidenceView, WebEvidence};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, arguments_of, excerpt, object};
use toolyard_proto::subjects;
use toolyard_proto::v1::{Candidate, Document, FindOrchestration, ResearchSpec, ToolCall};

use super::brief::{Shown, offset, time};
use super::{Room, UNTRUSTED, database_failure, jobs_failure, size};
use crate::rank::{self, PASSAGE_CHARS, Passage, Query};
use crate::run::coverage::Coverage;
use crate::run::joined;
use crate::run::judge::Judge;
use crate::store::Ledger;
use crate::{KIND, Service};

/// Beside the first page of sources, if there is a query.
const BEST_PASSAGES: usize = 5;
const MAX_PASSAGES: usize = 1000;
const EXCLUSION_EXAMPLES: usize = 12;
const MAX_COPIES_NAMED: usize = 3;

pub async fn evidence(service: &Arc<Service>, call: &ToolCall) -> Result<Reply, Failure> {
    let (args, owner): (WebEvidence, _) = (arguments_of(call)?, call.owner()?);
    if args.text_offset.is_some_and(|offset| offset > 0) && args.source_id.is_none() {
        return Err(Failure::invalid("`text_offset` needs a `source_id`. To page through a list, use `offset`."));
    }
    let request = FindOrchestration { owner: owner.to_string(), job_id: args.job_id.clone(), kind: KIND.to_owned() };
    let found = service.bus.request(subjects::find_orchestration(), &request).await.map_err(jobs_failure)?;
    let job: Value = serde_json::from_slice(&found.record).unwrap_or_default();
    let _place = service.rankings.take(&call.caller().id).await;
    let ledger = service.store.ledger(owner, found.job).await.map_err(database_failure)?;
    let Some(ledger) = ledger.filter(|ledger| ledger.state.started_unix_ms > 0) else {
        let summary = format!("The job is {}, and has gathered nothing.", job["status"].as_str().unwrap_or_default());
        return Ok(Reply::new(summary, object! { "job": job, "coverage_status": "not_started", "sources": [] }));
    };
    let count = ledger.candidates.iter().map(|candidate| candidate.source).max().unwrap_or(0);
    let wanted = match &args.source_id {
        None if args.view == EvidenceView::Exclusions => 0..=0,
        None => 1..=count,
        Some(id) => match id.trim_start_matches('s').parse() {
            Ok(number) if number <= count => number..=number,
            _ => {
                return Err(Failure::new(
                    Code::SourceNotFound,
                    format!("There is no {id}: the job has {count} sources, from s1."),
                ));
            }
        },
    };
    let texts =
        service.store.texts(owner, found.job, *wanted.start(), *wanted.end()).await.map_err(database_failure)?;
    let spec = ResearchSpec::decode(found.spec).unwrap_or_default();
    let answer = move || {
        let judge = Judge::new(&spec);
        let asked = args.query.as_deref().map(Query::new);
        let mut sources: Vec<_> = Coverage { spec: &spec, ledger: &ledger }
            .sources()
            .filter(|(candidate, _)| wanted.contains(&candidate.source))
            .collect();
        sources.sort_by_key(|(candidate, _)| candidate.source);
        let sources = sources.into_iter().zip(&texts).map(|((candidate, document), text)| {
            (candidate.source, Shown { requested_url: &candidate.url, document, text })
        });
        let query = asked.as_ref().unwrap_or(&judge.query);
        let evidence = Evidence { args: &args, spec: &spec, ledger: &ledger, query, sources: sources.collect() };
        match (&args.source_id, evidence.sources.first()) {
            (Some(_), Some(source)) => evidence.one_source(job, *source),
            _ => evidence.list(job),
        }
    };
    Ok(joined(tokio::task::spawn_blocking(answer).await))
}

struct Evidence<'a> {
    args: &'a WebEvidence,
    spec: &'a ResearchSpec,
    ledger: &'a Ledger,
    query: &'a Query,
    /// Those whose text was loaded, each with its number.
    sources: Vec<(u32, Shown<'a>)>,
}

impl Evidence<'_> {
    fn coverage(&self) -> Coverage<'_> {
        Coverage { spec: self.spec, ledger: self.ledger }
    }

    fn brief(&self, (number, source): (u32, Shown), span: &std::ops::Range<usize>) -> JsonObject {
        let mut brief = object! { "source_id": format!("s{number}") };
        let own = self.ledger.candidates.iter().find(|candidate| candidate.source == number);
        brief.extend(source.brief(span, self.query, own.map_or(&[], |own| &own.matched_exact_terms)));
        let copies: Vec<_> = self
            .ledger
            .candidates
            .iter()
            .filter(|other| other.duplicate_of == number)
            .map(|other| &other.url)
            .collect();
        if !copies.is_empty() {
            brief.extend(object! { "duplicate_count": copies.len(), "duplicate_urls": copies[..copies.len().min(MAX_COPIES_NAMED)] });
        }
        brief
    }

    fn one_source(&self, job: Value, (number, source): (u32, Shown)) -> Reply {
        let mut reply = Reply::new(
            format!("s{number} has {} bytes of text.", source.text.len()),
            object! { "job": job, "note": UNTRUSTED },
        );
        let (mut room, mut chars) = (Room::beside(&reply.data, self.args.max_chars), self.args.excerpt_chars);
        let passages = source.passages(self.query, chars);
        let (mut document, span) = loop {
            let span = source.span(offset(self.args.text_offset, self.args.query.as_ref()), passages.first(), chars);
            let document = self.brief((number, source), &span);
            if room.takes(&(&document, Shown::bare_depth())) || chars <= PASSAGE_CHARS {
                break (document, span);
            }
            chars = chars * 3 / 4;
        };
        source.deepen(&mut document, &span, &passages, self.query, &mut room);
        if span.len() < source.text.len() {
            reply.note("To read it all, page from text_offset 0 with no query, going on at each excerpt_end.");
        }
        reply.truncated = document.contains_key("omitted") || chars < self.args.excerpt_chars;
        if reply.truncated {
            reply.note("A higher max_chars has room for more.");
        }
        reply.data.insert("document".to_owned(), document.into());
        reply
    }

    fn list(&self, job: Value) -> Reply {
        let (args, coverage) = (self.args, self.coverage());
        let is_going = job["completedAtUtc"].is_null();
        let mut reply = Reply::new(coverage.sentence(), self.overview(job));
        if is_going {
            reply.note("The job has not ended: wait with devbox_job_status.");
        }
        let mut room = Room::beside(&reply.data, args.max_chars);
        let texts: Vec<_> = self.sources.iter().map(|(_, source)| (source.text, source.document.content())).collect();
        let passages = rank::rank(self.query, &texts, PASSAGE_CHARS);
        let (name, total, item): (_, _, &dyn Fn(usize) -> Value) = match args.view {
            EvidenceView::Sources => ("sources", self.sources.len(), &|index| {
                let (source, best) = (self.sources[index], passages.iter().find(|passage| passage.source == index));
                self.brief(source, &source.1.span(None, best, PASSAGE_CHARS)).into()
            }),
            EvidenceView::Passages => {
                ("passages", passages.len().min(MAX_PASSAGES), &|index| self.passage(&passages[index]))
            }
            EvidenceView::Exclusions => ("exclusions", coverage.excluded().count(), &|index| {
                coverage.excluded().nth(index).map(exclusion).into()
            }),
        };
        if args.view == EvidenceView::Sources && args.query.is_some() && args.offset == 0 {
            let mut half = Room(room.0 / 2);
            let best = passages.iter().take(BEST_PASSAGES).map(|passage| self.passage(passage));
            let best: Vec<_> = best.take_while(|passage| half.takes(passage)).collect();
            room.takes(&best);
            reply.data.extend(object! { "passages": best });
        }
        let wanted = args.offset.min(total)..total.min(args.offset + args.limit);
        let items: Vec<_> = wanted.clone().map(item).take_while(|item| room.takes(item)).collect();
        let next_offset = Some(args.offset + items.len()).filter(|next| *next < total);
        if items.is_empty() && !wanted.is_empty() {
            let needed = args.max_chars - room.0 + size(&item(wanted.start));
            reply.data.extend(object! { "minimum_required_chars": needed });
            reply.note(&format!("Not one of the {name} fits: set max_chars to {needed} or more."));
        } else if let Some(next) = next_offset {
            reply.note(&format!("{} more {name} follow: pass offset {next}.", total - next));
        }
        reply.truncated = next_offset.is_some();
        let is_whole = args.view == EvidenceView::Sources && items.len() == total;
        reply.data.extend(object! { "offset": args.offset, "next_offset": next_offset, "ledger_fully_returned": is_whole, name: items });
        reply
    }

    /// The two lists in it take at most a quarter of `max_chars` each.
    fn overview(&self, job: Value) -> JsonObject {
        let (coverage, state) = (self.coverage(), &self.ledger.state);
        let ended_as = match job["status"].as_str() {
            _ if job["completedAtUtc"].is_null() => None,
            _ if job["cancelRequested"] == true => Some("cancelled"),
            _ => Some("failed"),
        };
        let fitting = |items: Vec<Value>| {
            let mut room = Room(self.args.max_chars / 4);
            items.into_iter().take_while(|item| room.takes(item)).collect::<Vec<_>>()
        };
        // One of each reason comes first.
        let mut excluded: Vec<_> = coverage.excluded().collect();
        let mut seen = std::collections::HashSet::new();
        excluded.sort_by_cached_key(|(candidate, _)| !seen.insert(&candidate.exclusion));
        let examples = fitting(excluded.iter().copied().take(EXCLUSION_EXAMPLES).map(exclusion).collect());
        let mut data =
            object! { "job": job, "version": 1, "topic": excerpt(&self.spec.topic, 500), "mode": self.spec.mode };
        data.extend(coverage.counts(ended_as).into_iter().chain(coverage.details()));
        data.extend(object! {
            "providers": fitting(coverage.discovery().providers()),
            "started_at": time(state.started_unix_ms),
            "updated_at": time(state.updated_unix_ms),
            "completed_at": job["completedAtUtc"],
            "evidence_quality": null,
            "exclusion_examples_truncated": examples.len() < excluded.len(),
            "exclusion_examples": examples,
            "note": UNTRUSTED,
        });
        data
    }

    fn passage(&self, passage: &Passage) -> Value {
        let (number, source) = self.sources[passage.source];
        let (document, content) = (source.document, source.document.content());
        let mut shown = object! { "source_id": format!("s{number}"), "url": document.url, "title": content.title };
        shown.extend(source.excerpt(&passage.span));
        shown.extend(object! {
            "score": (passage.score * 100.0).round() / 100.0,
            "retrieved_at": time(document.retrieved_unix_ms),
            "content_sha256": content.sha256,
        });
        shown.into()
    }
}

fn exclusion((candidate, document): (&Candidate, &Document)) -> Value {
    json!({
        "url": candidate.url,
        "reason": candidate.exclusion,
        "http_status": document.http_status,
        "error": Some(&document.error).filter(|error| !error.is_empty()),
        "duplicate_of": (candidate.duplicate_of > 0).then(|| format!("s{}", candidate.duplicate_of)),
    })
}
