//! Runs among bad sites, and through the loss of their replica or their database.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::sync::watch;
use toolyard_e2e::web::{self, Visit, Web, reply};
use toolyard_e2e::{Fleet, eventually, until};

use super::*;
use crate::assert_has;

/// 200 MB in 200 kB.
static BOMB: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    (0..200).for_each(|_| packed.write_all(&vec![b' '; 1 << 20]).unwrap());
    packed.finish().unwrap()
});

/// What each sixth of the bad origins is to be reported as.
const FAULTS: [(&str, &str); 6] = [
    ("unavailable", "WEB_DEADLINE"),
    ("unavailable", "HTTP_500"),
    ("rate_limited", "WEB_RATE_LIMITED"),
    ("robots_disallowed", "robots.txt"),
    ("unavailable", "WEB_REDIRECTS"),
    ("unavailable", "WEB_BYTE_BUDGET"),
];

fn fault_of(origin: usize) -> Option<usize> {
    origin.is_multiple_of(3).then_some(origin / 3 % 6)
}

async fn a_third_are_bad(visit: Visit) -> Response {
    let html = ("content-type", "text/html");
    match (fault_of(visit.origin), visit.path.as_str()) {
        (Some(3), "/robots.txt") => reply(200, &[], "User-agent: *\nDisallow: /"),
        (None, path) | (_, path @ "/robots.txt") => web::document(path),
        (Some(0), _) => {
            let drip = futures::stream::repeat(()).then(|()| tokio::time::sleep(Duration::from_millis(200)));
            reply(200, &[html], Body::from_stream(drip.take(600).map(|()| std::io::Result::Ok("<p>"))))
        }
        (Some(2), _) => reply(429, &[("retry-after", "3600")], ""),
        (Some(4), path) => reply(302, &[("location", path)], ""),
        (Some(5), _) => reply(200, &[html, ("content-encoding", "gzip")], BOMB.clone()),
        _ => web::status(500),
    }
}

#[tokio::test]
async fn with_a_third_of_the_origins_bad_a_run_ends_in_its_budget_and_accounts_for_every_page() {
    LazyLock::force(&BOMB);
    let web = Web::start(36, a_third_are_bad).await;
    let (few, many) = (web.spread(108), web.spread(108).into_iter().rev().collect::<Vec<_>>());
    let provider = Web::searxng(move |_| many.clone()).await;
    let server = serve(&web, &provider, &[("TOOLYARD_PAGE_SECONDS", "8")]).await;
    let job = submit(&server.client, "few", json!({ "urls": few, "discovery": "none" })).await;
    let coverage = completed(&server.client, &job).await;
    assert_has!(coverage, { "coverage_status": "partial", "stop_reason": "candidate_exhaustion", "attempted_urls": 108, "target_met": false });
    let exclusions = listed(&server.client, &job, "exclusions").await;
    for (index, url) in few.iter().enumerate() {
        let found = exclusions.iter().find(|excluded| excluded["url"] == *url);
        match (fault_of(index % 36).map(|fault| FAULTS[fault]), found) {
            (Some((reason, error)), Some(found)) => {
                assert!(found["reason"] == reason && text(found, "error").contains(error), "{found}")
            }
            (expected, found) => assert!(expected.is_none() && found.is_none(), "{url}: {expected:?}, {found:?}"),
        }
    }
    let status = server.client.ok("devbox_job_status", json!({ "job_id": job })).await;
    assert!(status.summary().contains("only 72 of 100 sources, so its coverage is partial"), "{}", status.summary());
    let pages_asked =
        |origin| web.visits().iter().filter(|visit| visit.origin == origin && visit.path != "/robots.txt").count();
    assert_eq!([0, 6, 9, 15].map(pages_asked), [2, 1, 0, 2], "slow, rate-limited, forbidden and over-expanding");

    let enough = submit(&server.client, "enough", json!({ "mode": "fast" })).await;
    assert_has!(completed(&server.client, &enough).await, { "coverage_status": "target_reached" });
}

#[tokio::test]
async fn a_run_whose_sites_never_answer_stops_at_its_time_budget() {
    let web =
        Web::start(20, async |visit| if visit.origin < 3 { any_article(&visit) } else { std::future::pending().await })
            .await;
    let limits = [("TOOLYARD_RESEARCH_FAST_SECONDS", "12"), ("TOOLYARD_PAGE_SECONDS", "120")];
    let fleet = Fleet::start(&with(&settings_for(&web, &web), &limits)).await;
    let _research = fleet.research().await;
    let urls: Vec<_> = (0..40).map(|index| web.url(index % 20, &format!("/{index}"))).collect();
    let job =
        submit(&fleet.client, "slow", json!({ "topic": "zebras", "mode": "fast", "discovery": "none", "urls": urls }))
            .await;
    let coverage = completed(&fleet.client, &job).await;
    assert_has!(coverage, { "stop_reason": "time_budget", "coverage_status": "partial", "exclusion_counts": { "unavailable": 16 } });
    assert!(number(&coverage, "usable_sources") >= 3 && number(&coverage, "elapsed_ms") <= 12_000, "{coverage}");
    // By another clock, with room for a busy machine to record the end.
    let took =
        fleet.postgres.sql("SELECT floor(extract(epoch FROM completed_at - started_at)) FROM toolyard.jobs").await;
    assert!((11..20).contains(&took.parse::<u32>().unwrap()), "{took} s");
}

/// Twenty origins, of which the last ten hold their pages back until the gate opens.
struct Gated {
    web: Web,
    _provider: Web,
    gate: watch::Sender<bool>,
    fleet: Fleet,
}

impl Gated {
    async fn start() -> Self {
        let (gate, is_open) = watch::channel(false);
        let web = Web::start(20, move |visit| {
            let mut is_open = is_open.clone();
            async move {
                _ = is_open.wait_for(|is_open| *is_open || visit.origin < 10 || visit.path == "/robots.txt").await;
                any_article(&visit)
            }
        })
        .await;
        let urls: Vec<_> = (0..140).map(|index| web.url(index % 20, &format!("/{index}"))).collect();
        let provider = Web::searxng(move |_| urls.clone()).await;
        let quick =
            [("MCP_JOB_HEARTBEAT_MS", "500"), ("MCP_JOB_ORPHAN_STALE_MS", "4000"), ("TOOLYARD_PAGE_SECONDS", "120")];
        let fleet = Fleet::start(&with(&settings_for(&web, &provider), &quick)).await;
        Self { web, _provider: provider, gate, fleet }
    }

    /// A job that has stored `count` sources or more.
    async fn job_with(&self, count: u64) -> String {
        let job = submit(&self.fleet.client, "run", json!({ "topic": "zebras" })).await;
        until("some sources", async || {
            self.fleet.client.job(&job).await["research"]["usable_sources"].as_u64() >= Some(count)
        })
        .await;
        job
    }

    /// `before` are sources that were seen to be stored before the fault.
    async fn assert_whole(&self, job: &str, before: &[Value]) {
        let client = &self.fleet.client;
        assert_has!(completed(client, job).await, { "usable_sources": 100, "exclusion_counts": {} });
        let after = listed(client, job, "sources").await;
        assert_eq!(after.iter().map(|source| text(source, "url")).collect::<HashSet<_>>().len(), 100);
        let mut requests = HashMap::<_, usize>::new();
        self.web
            .visits()
            .iter()
            .for_each(|visit| *requests.entry(visit.url(visit.origin, &visit.path)).or_default() += 1);
        assert!(!before.is_empty());
        for (old, new) in before.iter().zip(&after) {
            let same = |field: &&str| old[*field] == new[*field];
            assert!(["source_id", "url", "content_sha256", "retrieved_at"].iter().all(same), "{old} became {new}");
            assert_eq!(requests[text(old, "url")], 1, "{old}");
        }
        let stored = "SELECT count(*), count(DISTINCT text) FROM toolyard.research_candidates WHERE text IS NOT NULL";
        assert_eq!(self.fleet.postgres.sql(stored).await, "100|100");
    }
}

#[tokio::test]
async fn a_killed_replicas_run_goes_on_elsewhere_with_no_document_lost_or_stored_twice() {
    let rig = Gated::start().await;
    let (client, mut first) = (&rig.fleet.client, rig.fleet.research().await);
    let job = rig.job_with(20).await;
    let before = listed(client, &job, "sources").await;
    assert_eq!(evidence(client, &job, json!({})).await.get("coverage_status"), None);
    let mut second = rig.fleet.research().await;
    first.kill();
    client.await_output(&job, "Going on, with").await;
    // The second is killed in the thick of it.
    rig.gate.send_replace(true);
    let stored = "SELECT count(*) > 72 FROM toolyard.research_candidates WHERE source > 0";
    until("more sources", async || rig.fleet.postgres.sql(stored).await == "t").await;
    second.kill();
    let _third = rig.fleet.research().await;
    rig.assert_whole(&job, &before).await;
}

#[tokio::test]
async fn a_replica_that_was_frozen_past_its_lease_writes_nothing_more() {
    let rig = Gated::start().await;
    let (client, mut first) = (&rig.fleet.client, rig.fleet.research().await);
    let job = rig.job_with(20).await;
    let before = listed(client, &job, "sources").await;
    let _second = rig.fleet.research().await;
    first.signal(Signal::SIGSTOP);
    client.await_output(&job, "Going on, with").await;
    rig.gate.send_replace(true);
    first.signal(Signal::SIGCONT);
    until("the first to notice", async || first.log().contains("lease was lost")).await;
    rig.assert_whole(&job, &before).await;
}

#[tokio::test]
async fn a_run_outlives_an_orderly_stop_and_a_restart_of_postgres() {
    let mut rig = Gated::start().await;
    let mut research = rig.fleet.research().await;
    let job = rig.job_with(20).await;
    let before = listed(&rig.fleet.client, &job, "sources").await;
    assert!(research.stop().await.success());
    assert_has!(rig.fleet.client.job(&job).await, { "status": "queued" });
    rig.fleet
        .client
        .call("devbox_web_evidence", json!({ "job_id": job }))
        .await
        .failed("UNAVAILABLE", &["toolyard research"]);
    let _research = rig.fleet.research().await;
    rig.fleet.client.await_output(&job, "Going on, with").await;

    rig.fleet.postgres.process.stop().await;
    rig.gate.send_replace(true);
    let page = json!({ "urls": [rig.web.url(0, "/other")] });
    rig.fleet.client.call("devbox_web_fetch", page).await.failed("UNAVAILABLE", &["Postgres"]);
    rig.fleet.postgres.process.restart(&[]);
    let is_back = async || {
        rig.fleet.client.call("devbox_job_status", json!({ "job_id": job })).await.is_ok().then_some(()).ok_or(())
    };
    eventually("Postgres", is_back).await;
    rig.assert_whole(&job, &before).await;
}

#[tokio::test]
async fn a_cancelled_run_stops_and_keeps_what_it_had() {
    let rig = Gated::start().await;
    let (client, _research) = (&rig.fleet.client, rig.fleet.research().await);
    let job = rig.job_with(20).await;
    client.await_output(&job, "s20: http://").await;
    client.ok("devbox_job_cancel", json!({ "job_id": job })).await;
    assert_has!(client.finished(&job).await, { "status": "cancelled", "mode": "research" });
    let coverage = evidence(client, &job, json!({})).await;
    assert_has!(coverage, { "phase": "cancelled", "coverage_status": "partial", "stop_reason": null });
    assert_has!(coverage["job"]["research"], { "phase": "cancelled", "coverage_status": "partial" });
    assert!((20..=70).contains(&listed(client, &job, "sources").await.len()));
}
