//! What a run takes and leaves out, and a run as a job among others.

use std::future::ready;

use serde_json::json;
use tokio::sync::watch;
use toolyard_e2e::web::{Web, reply};
use toolyard_e2e::{Fleet, until};

use super::*;
use crate::{UNTIL_GO, assert_has};

#[tokio::test]
async fn copies_are_merged_and_pages_beside_the_point_are_named_with_their_reason() {
    let web = Web::start(2, |visit| {
        let named = |name| article(name).replace("<h1>", "<p>Of the plains  ZEBRA 7.</p><h1>");
        ready(match visit.path.as_str() {
            "/robots.txt" => any_article(&visit),
            "/original" | "/mirror" => html(named("original")),
            "/reprint" => html(named("original").replace("</article>", "<p>Reprinted with thanks.</p></article>")),
            "/other" => html(named("other")),
            "/longer-number" => html(named("longer").replace("ZEBRA 7", "ZEBRA 70")),
            "/away" => reply(302, &[("location", &visit.url(1, "/original"))], ""),
            _ => html(article("cats").replace("Zebras", "Cats")),
        })
    })
    .await;
    let server = serve(&web, &web, &[]).await;
    let client = &server.client;
    let paths = [
        "/original",
        "/original?utm_source=x#top",
        "/mirror",
        "/reprint",
        "/other",
        "/longer-number",
        "/away",
        "/cats",
    ];
    let asked = json!({ "topic": "\"zebra 7\" -\"cats\"", "discovery": "none", "domains": ["127.0.2.1"], "urls": paths.map(|path| web.url(0, path)) });
    let job = submit(client, "exact", asked).await;
    let expected = json!({ "duplicate_content": 2, "exact_entity_not_found": 2, "redirect_outside_domains": 1 });
    assert_has!(completed(client, &job).await, { "usable_sources": 2, "candidate_count": 7, "exclusion_counts": expected });
    let copies = ["/mirror", "/reprint"].map(|path| web.url(0, path));
    assert_has!(listed(client, &job, "sources").await[0], { "duplicate_urls": copies, "matched_exact_terms": ["zebra 7"] });
    assert!(web.visits().iter().all(|visit| visit.origin == 0));
    client
        .call("devbox_web_evidence", json!({ "job_id": job, "source_id": "s3" }))
        .await
        .failed("SOURCE_NOT_FOUND", &["2 sources"]);

    let both = json!({ "exact_terms": ["zebra 7", "reprinted"], "discovery": "none", "urls": [web.url(0, "/original"), web.url(0, "/reprint")] });
    assert_has!(completed(client, &submit(client, "both", merged(both, json!({ "topic": "zebra" }))).await).await, { "usable_sources": 2 });

    let job =
        submit(client, "terms", json!({ "topic": "zebra", "discovery": "none", "urls": [web.url(0, "/cats")] })).await;
    assert_has!(completed(client, &job).await, { "usable_sources": 0, "exclusion_counts": { "no_query_terms": 1 } });
}

#[tokio::test]
async fn relevant_links_are_followed_one_step_and_every_query_gets_its_share() {
    let web = Web::start(10, |visit| {
        let links = format!(
            "<p>See <a href='{0}/on'>more on zebras</a> or <a href='/shop'>our shop</a> for the rest.</p></article>",
            visit.path
        );
        ready(if visit.path == "/robots.txt" {
            any_article(&visit)
        } else {
            html(article(&visit.path).replace("</article>", &links))
        })
    })
    .await;
    let origins: Vec<_> = (0..10).map(|origin| web.url(origin, "")).collect();
    let provider = Web::searxng(move |query| {
        let count = if query == "zebras" { 1 } else { 90 };
        (0..count).map(|index| format!("{}/{query}/{index}", origins[index % 10])).collect()
    })
    .await;
    let server = serve(&web, &provider, &[("TOOLYARD_PROVIDER_INTERVAL_MS", "700")]).await;
    let client = &server.client;
    let job = submit(client, "links", json!({ "topic": "zebras" })).await;
    assert_has!(completed(client, &job).await, { "stop_reason": "candidate_exhaustion", "discovered_candidates": 1, "candidate_count": 2 });
    assert_has!(listed(client, &job, "sources").await[1], { "url": web.url(0, "/zebras/0/on") });

    let queries = ["a", "b", "c", "d", "e"];
    let job = submit(client, "shares", json!({ "topic": "zebras", "mode": "fast", "queries": queries })).await;
    assert_has!(completed(client, &job).await["discovery"], { "status": "complete", "queries_with_results": 5 });
    let sources = listed(client, &job, "sources").await;
    assert!(
        queries.iter().all(|query| sources.iter().any(|source| text(source, "url").contains(&format!("/{query}/"))))
    );
}

#[tokio::test]
async fn several_run_at_once_without_a_slot_and_the_rest_wait_their_turn() {
    let (gate, is_open) = watch::channel(false);
    let web = Web::start(4, move |visit| {
        let mut is_open = is_open.clone();
        async move {
            _ = is_open.wait_for(|is_open| *is_open).await;
            any_article(&visit)
        }
    })
    .await;
    let one_slot = [("MCP_EXEC_MAX_CONCURRENT", "1"), ("MCP_EXEC_RESERVED_INTERACTIVE", "0")];
    let server = serve(
        &web,
        &web,
        &[&one_slot[..], &[("TOOLYARD_RESEARCH_RUNS", "3"), ("TOOLYARD_PAGE_SECONDS", "120")]].concat(),
    )
    .await;
    let (client, mut jobs) = (&server.client, Vec::new());
    client.await_status(&client.start_job(UNTIL_GO).await, "running").await;
    for origin in 0..4 {
        let asked = json!({ "topic": "zebras", "discovery": "none", "urls": [web.url(origin, "/")] });
        jobs.push(submit(client, &origin.to_string(), asked).await);
    }
    until("two runs to be fetching", async || web.visits().len() == 2).await;
    assert_has!(evidence(client, &jobs[2], json!({})).await, { "coverage_status": "not_started", "sources": [] });
    assert_has!(client.ok("devbox_job_cancel", json!({ "job_id": jobs[3] })).await.data(), { "status": "cancelled" });
    // The last place is kept for someone else.
    let token = server.folder.printed(&["token", "create", "ann@example.com"], &[]).await;
    let ann = client.with_token(token.trim());
    let hers =
        submit(&ann, "hers", json!({ "topic": "zebras", "discovery": "none", "urls": [web.url(0, "/hers")] })).await;
    ann.await_status(&hers, "running").await;
    assert_has!(client.job(&jobs[2]).await, { "status": "queued" });
    gate.send_replace(true);
    for job in &jobs[..3] {
        assert_has!(completed(client, job).await, { "usable_sources": 1 });
    }
    assert!(web.visits().iter().all(|visit| visit.origin != 3));
}

#[tokio::test]
async fn a_run_is_submitted_once_is_its_owners_alone_and_goes_with_its_job() {
    let web = Web::start(1, |visit| ready(any_article(&visit))).await;
    let fleet = Fleet::start(&with(&settings_for(&web, &web), &[])).await;
    let _research = fleet.research().await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    let asked = json!({ "task_id": "study", "operation_id": "one", "topic": "zebras", "discovery": "none", "urls": [web.url(0, "/")] });
    let first = ann.ok("devbox_web_research", asked.clone()).await;
    assert_has!(first.data(), { "id": first.job_id(), "replayed": false, "target_sources": 100, "mode": "standard" });
    assert_has!(first.data()["agent"], { "taskId": "study", "operationId": "one" });
    let job = first.job_id();
    completed(&ann, &job).await;
    let again = ann.ok("devbox_web_research", asked.clone()).await;
    assert_has!(again.data(), { "job_id": job, "replayed": true });
    assert_eq!(web.visits_to("/").len(), 1);
    let other = ann.call("devbox_web_research", merged(asked.clone(), json!({ "mode": "fast" }))).await;
    assert_has!(other.failed("OPERATION_CONFLICT", &[]).data(), { "job_id": job });
    assert_has!(ann.ok("devbox_job_list", json!({ "task_id": "study" })).await.data()["jobs"][0], { "id": job, "command": "zebras" });
    for (change, words) in [
        (json!({ "urls": [] }), "`urls`"),
        (json!({ "domains": ["a.example"] }), "outside"),
        (json!({ "topic": " " }), "`topic`"),
    ] {
        ann.call("devbox_web_research", merged(asked.clone(), change)).await.failed("INVALID_ARGUMENT", &[words]);
    }

    bob.call("devbox_web_evidence", json!({ "job_id": job })).await.failed("JOB_NOT_FOUND", &[]);
    let his = bob.ok("devbox_web_research", asked).await.job_id();
    assert_ne!(his, job);
    completed(&bob, &his).await;
    let counted = "SELECT bool_and(kept_bytes > 500) FROM toolyard.jobs";
    assert_eq!(fleet.postgres.sql(counted).await, "t", "evidence counts towards the quota");
    fleet.operate(&["user", "delete", "ann@example.com"]).await;
    assert_eq!(fleet.postgres.sql("SELECT count(*) FROM toolyard.research_candidates").await, "1");
}

#[tokio::test]
async fn the_operator_can_turn_the_web_tools_off() {
    let server = Server::start(&[("TOOLYARD_RESEARCH", "false")]).await;
    for path in ["/mcp", "/mcp/core"] {
        let listed = server.client.rpc(path, "tools/list", json!({})).await.to_string();
        assert!(listed.contains("\"devbox_exec\"") && !listed.contains("\"devbox_web_fetch\""));
    }
    server.client.call("devbox_web_search", json!({ "queries": ["zebras"] })).await.failed("RESEARCH_DISABLED", &[]);
}

#[tokio::test]
async fn a_run_waits_out_a_providers_hiccup_and_a_sites_pause_and_says_when_results_were_left() {
    let web = Web::start(1, |visit| {
        ready(match (visit.path.as_str(), visit.earlier, visit.field("utm_source")) {
            ("/2", 0, _) => reply(429, &[("retry-after", "12")], ""),
            ("/3", _, "") => reply(302, &[("location", "/3?utm_source=insisted")], ""),
            _ => any_article(&visit),
        })
    })
    .await;
    let site = web.url(0, "");
    let provider = Web::start(1, move |visit| {
        let endless = json!({ "results": [{ "url": format!("{site}/{}", visit.field("pageno")) }] });
        ready(if visit.earlier == 0 { reply(502, &[], "") } else { reply(200, &[], endless.to_string()) })
    })
    .await;
    let server = serve(&web, &provider, &[]).await;
    let job = submit(&server.client, "patient", json!({ "topic": "zebras" })).await;
    assert_has!(completed(&server.client, &job).await, { "usable_sources": 10, "exclusion_counts": {}, "stop_reason": "discovery_incomplete" });
    let asked = web.visits_to("/2");
    assert!(asked[1].at - asked[0].at >= std::time::Duration::from_secs(12));
}
