//! Runs over Python's and PostgreSQL's manuals and bzip2's PDF.

use std::collections::{HashMap, HashSet};
use std::future::ready;

use serde_json::{Value, json};
use toolyard_e2e::web::{self, Web};

use super::*;
use crate::{assert_fields, assert_has};

/// Model-labelled, and written before any ranking was run. Each names its page, and words that the answer has there.
const QUESTIONS: &str = include_str!("questions.json");

async fn manuals() -> (Web, Web) {
    let web = Web::start(40, |visit| ready(web::document(&visit.path))).await;
    let urls = web.spread(200);
    (web, Web::searxng(move |_| urls.clone()).await)
}

#[tokio::test]
async fn a_standard_run_has_100_distinct_sources_verbatim_excerpts_and_the_answers() {
    let (web, provider) = manuals().await;
    let server = serve(&web, &provider, &[]).await;
    let (client, questions) = (&server.client, serde_json::from_str::<Vec<Value>>(QUESTIONS).unwrap());
    let seeds: Vec<_> =
        questions.iter().zip(0..19).map(|(question, origin)| web.url(origin, text(question, "page"))).collect();
    let job = submit(client, "standard", json!({ "urls": seeds })).await;
    let coverage = completed(client, &job).await;
    assert_has!(coverage, { "phase": "completed", "usable_sources": 100, "coverage_status": "target_reached", "stop_reason": "target_reached" });
    assert_fields(
        &coverage,
        "job version topic mode target_met distinct_domains discovery providers provider_report_count query_count \
         discovered_candidates cache_hits conditional_revalidations network_documents decoded_bytes elapsed_ms started_at \
         updated_at completed_at evidence_quality exclusion_examples exclusion_examples_truncated ledger_fully_returned note",
    );
    assert!(number(&coverage, "distinct_domains") >= 30, "{coverage}");

    let (sources, mut texts) = (listed(client, &job, "sources").await, HashMap::new());
    for field in ["source_id", "url", "content_sha256"] {
        assert_eq!(sources.iter().map(|source| text(source, field)).collect::<HashSet<_>>().len(), 100, "{field}");
    }
    for source in &sources {
        let whole = whole_text(client, &job, source).await;
        assert_verbatim(&whole, source);
        assert!(text(source, "excerpt").encode_utf16().count() <= 500);
        texts.insert(text(source, "source_id"), whole);
    }
    assert_fields(
        &sources[0],
        "title status http_status retrieved_at validated_at published_at_reported modified_at_reported http_last_modified \
         body_sha256 cache_status cache_age_seconds duration_ms request_attempts decoded_bytes source_kind content_truncated \
         text_chars has_tables has_structured_metadata query_term_matches matched_exact_terms untrusted_source error",
    );

    let mut missed = Vec::new();
    for question in &questions {
        let is_on_its_page = |found: &Value| text(found, "url").ends_with(text(question, "page"));
        let has_answer =
            |words: &str| words.split_whitespace().collect::<Vec<_>>().join(" ").contains(text(question, "answer"));
        let source = sources.iter().find(|source| is_on_its_page(source)).unwrap();
        assert!(has_answer(&texts[text(source, "source_id")]), "the text lacks the answer: {question}");
        let asked = json!({ "query": question["question"], "view": "passages", "limit": 5 });
        let passages = evidence(client, &job, asked).await["passages"].as_array().unwrap().clone();
        assert_eq!(passages.len(), 5);
        passages.iter().for_each(|passage| assert_verbatim(&texts[text(passage, "source_id")], passage));
        if !passages.iter().any(|passage| is_on_its_page(passage) && has_answer(text(passage, "excerpt"))) {
            missed.push(question);
        }
        let within = json!({ "query": question["question"], "source_id": source["source_id"], "excerpt_chars": 1000 });
        let document = evidence(client, &job, within).await["document"].take();
        for quoted in document["passages"].as_array().unwrap().iter().chain([&document]) {
            assert_verbatim(&texts[text(source, "source_id")], quoted);
        }
    }
    println!(
        "{} of {} answers are in the top five; not these: {missed:#?}",
        questions.len() - missed.len(),
        questions.len()
    );
    assert!(questions.len() == 20 && missed.len() <= 3);
}

#[tokio::test]
async fn a_fast_run_has_50_sources_and_asks_for_no_more_results_than_it_needs() {
    let (web, provider) = manuals().await;
    let server = serve(&web, &provider, &[]).await;
    let job = submit(&server.client, "fast", json!({ "mode": "fast" })).await;
    assert_has!(completed(&server.client, &job).await, { "usable_sources": 50, "target_met": true, "mode": "fast" });
    let sources = listed(&server.client, &job, "sources").await;
    assert_eq!(sources.iter().map(|source| text(source, "content_sha256")).collect::<HashSet<_>>().len(), 50);
    assert!(provider.visits().len() <= 4, "of 7 pages, {} were asked for", provider.visits().len());
    let asked = evidence(&server.client, &job, json!({ "query": "asyncio event loop", "max_chars": 16000 })).await;
    assert!(text(&asked["passages"][0], "url").contains("asyncio") && asked["sources"][0].is_object(), "{asked}");
    assert!(asked.to_string().encode_utf16().count() <= 16_000);
}

#[tokio::test]
async fn a_page_keeps_its_headings_code_and_tables_and_a_pdf_its_page_numbers() {
    let (web, provider) = manuals().await;
    let server = serve(&web, &provider, &[]).await;
    let page = fetch(&server.client, &web.url(0, "/python/json.html"), json!({ "excerpt_chars": 8000 })).await;
    for kept in
        ["# json — JSON encoder and decoder\n", "\n## Basic Usage\n", "```\n>>> import json\n", "\n    \"4\": 5,\n"]
    {
        assert!(text(&page, "excerpt").contains(kept), "{kept:?} in {}", text(&page, "excerpt"));
    }
    assert!(!text(&page, "excerpt").contains("Previous topic") && !text(&page, "excerpt").contains('¶'));
    assert_eq!(
        (&page["tables"][0][0], &page["tables"][0][1]),
        (&json!(["JSON", "Python"]), &json!(["object", "dict"]))
    );
    assert!(
        page["links"].as_array().unwrap().iter().any(|link| link["url"] == web.url(0, "/python/pickle.html")),
        "{page}"
    );

    let asked = json!({ "query": "BZ2_bzBuffToBuffDecompress source is assumed to hold a complete stream", "excerpt_chars": 400 });
    let found = fetch(&server.client, &web.url(0, "/manual.pdf"), asked).await;
    assert_has!(found, { "status": "ok", "source_kind": "pdf", "content_truncated": false, "page": PDF_PAGE });
    assert!(text(&found, "excerpt").contains("hold a complete"), "{found}");
}

/// As pypdf counts.
const PDF_PAGE: u32 = 30;
