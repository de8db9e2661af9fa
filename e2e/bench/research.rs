//! A standard run over real pages on 40 origins that each take 300 ms, with the shipped pauses.

use std::time::{Duration, Instant};

use serde_json::json;
use toolyard_e2e::web::{self, TOPIC, Web};
use toolyard_e2e::{Fleet, descendants, resident_kib};

use crate::{Report, Times};

const DELAY: Duration = Duration::from_millis(300);
const ROUNDS: usize = 5;

/// 100 pages, four at a time.
const DEVBOX_FLOOR_SECONDS: f64 = 7.5;

pub async fn run(report: &mut Report) {
    let (mut times, mut peak_kib) = (Times::default(), 0);
    for _ in 0..ROUNDS {
        let web = Web::start(40, async |visit| {
            tokio::time::sleep(DELAY).await;
            web::document(&visit.path)
        })
        .await;
        let urls = web.spread(200);
        let provider = Web::searxng(move |_| urls.clone()).await;
        let fleet =
            Fleet::start(&[("TOOLYARD_INTERNAL_HOSTS", &web.hosts), ("TOOLYARD_SEARXNG_URL", &provider.url(0, ""))])
                .await;
        let (client, research) = (&fleet.client, fleet.research().await);
        let work = async {
            let asked = json!({ "task_id": "bench", "operation_id": "run", "topic": TOPIC });
            let job = times
                .measure(async { client.finished(&client.ok("devbox_web_research", asked).await.job_id()).await })
                .await;
            assert_eq!(job["research"]["usable_sources"], 100, "{job}");
            let (began, asked) = (Instant::now(), json!({ "job_id": job["id"], "query": "How is a task cancelled?" }));
            client.ok("devbox_web_evidence", asked).await;
            began.elapsed()
        };
        let watch = async {
            loop {
                let processes = descendants(research.pid()).into_iter().chain([research.pid()]);
                peak_kib = peak_kib.max(processes.map(resident_kib).sum());
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let ranking = tokio::select! { ranking = work => ranking, never = watch => never };
        report.figure("ranking 100 sources", &format!("{ranking:.0?}"));
    }
    let seconds = times.median_ms() / 1000.0;
    let figure = format!("{seconds:.2} s, {:.2} of what four transfers at a time need", seconds / DEVBOX_FLOOR_SECONDS);
    report.target("100 sources (at most 6 s)", &figure, seconds <= 6.0);
    report.target(
        "the research service and its parsers (under 200 MiB)",
        &format!("{} MiB", peak_kib / 1024),
        peak_kib < 200 << 10,
    );
}
