//! `devbox_web_research`.

use prost::Message;
use serde_json::json;
use sha2::{Digest, Sha256};
use toolyard_catalog::args::{Discovery, ResearchMode, WebResearch};
use toolyard_catalog::{Failure, Reply, arguments_of, excerpt, object};
use toolyard_proto::v1::{ResearchSpec, SubmitOrchestration, ToolCall};
use toolyard_proto::{millis, subjects};

use super::jobs_failure;
use crate::fetch::urls;
use crate::parse::one_line;
use crate::run::judge::quoted_phrases;
use crate::{KIND, Service};

const NEXT_ACTION: &str = "Wait with devbox_job_status and wait_seconds, then read devbox_web_evidence.";

pub async fn submit(service: &Service, call: &ToolCall) -> Result<Reply, Failure> {
    let args: WebResearch = arguments_of(call)?;
    let (seeds, domains) = (urls::all_checked(&service.fetcher.guard, &args.urls)?, urls::domains(&args.domains)?);
    if args.discovery == Discovery::None && seeds.is_empty() {
        return Err(Failure::invalid("With discovery \"none\", `urls` must list the pages to read."));
    }
    if let Some(index) = seeds.iter().position(|seed| !urls::is_within(seed, &domains)) {
        return Err(Failure::invalid(format!(
            "`urls[{index}]` is outside `domains`. Add its domain, or leave it out."
        )));
    }
    let topic = worded("topic", vec![args.topic])?;
    let queries = if args.queries.is_empty() { topic.clone() } else { worded("queries", args.queries)? };
    let exact_terms =
        if args.exact_terms.is_empty() { quoted_phrases(&queries) } else { worded("exact_terms", args.exact_terms)? };
    let (mode, target_sources, budget) = match args.mode {
        ResearchMode::Standard => ("standard", 100, service.settings.standard_budget),
        ResearchMode::Fast => ("fast", 50, service.settings.fast_budget),
    };
    // It is stored: what goes into it, and in which order, must not change. No setting may count in it.
    let asked =
        json!([KIND, topic, mode, queries, args.urls, domains, args.discovery, args.max_age_seconds, exact_terms]);
    let spec = ResearchSpec {
        topic: topic.concat(),
        mode: mode.to_owned(),
        target_sources,
        budget_ms: millis(budget),
        search: Some(service.searcher.spec(args.discovery, queries, domains)),
        seeds: seeds.into_iter().map(String::from).collect(),
        exact_terms,
        max_age_seconds: args.max_age_seconds,
    };
    let job = SubmitOrchestration {
        principal: call.principal.clone(),
        kind: KIND.to_owned(),
        title: excerpt(&spec.topic, 200),
        spec: spec.encode_to_vec().into(),
        task_id: args.task_id,
        operation_id: args.operation_id,
        fingerprint: hex::encode(Sha256::digest(asked.to_string())),
    };
    let mut reply =
        Reply::from(service.bus.request(subjects::submit_orchestration(), &job).await.map_err(jobs_failure)?);
    if reply.ok {
        reply.data.extend(object! { "target_sources": target_sources, "mode": mode, "next_action": NEXT_ACTION });
    }
    Ok(reply)
}

/// Each on one line. None may be blank.
pub fn worded(name: &str, texts: Vec<String>) -> Result<Vec<String>, Failure> {
    let texts: Vec<_> = texts.iter().map(|text| one_line(text, usize::MAX)).collect();
    if texts.iter().any(String::is_empty) {
        return Err(Failure::invalid(format!("`{name}` must have words, not only spaces.")));
    }
    Ok(texts)
}
