//! Many sites: whether work grows with their number, and whether idle ones cost a caller anything.

use std::fs;
use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::{Value, json};
use toolyard_e2e::{Client, Folder, Nats, Postgres, Process, descendants, resident_kib, until};

use crate::{Report, Times};

const SLOTS: usize = 8;
const WAVES: usize = 20;
const IDLE_SITES: usize = 200;

/// Host sites, each with one executor. The executors come first, so that they stop while the rest still answers.
struct Installation {
    executors: Vec<Process>,
    client: Client,
    gateway: Process,
    jobs: Process,
    nats: Nats,
    postgres: Postgres,
    folder: Folder,
}

impl Installation {
    async fn start(sites: usize) -> Self {
        let folder = Folder::default();
        let counting = ["shared_preload_libraries=pg_stat_statements".to_owned()];
        let (postgres, nats) =
            tokio::join!(Postgres::start_with(folder.path(), &counting), Nats::start(folder.path(), None));
        postgres.sql("CREATE EXTENSION pg_stat_statements").await;
        let (url, slots) = (nats.url(), SLOTS.to_string());
        let settings = [
            ("NATS_URL", url.as_str()),
            ("MCP_EXEC_MAX_CONCURRENT", &slots),
            ("MCP_EXEC_RESERVED_INTERACTIVE", "0"),
            ("MCP_JOB_MAX_ACTIVE_RUNNERS", "10000"),
            ("TOOLYARD_LOG_RESERVE", "0"),
        ];
        let (gateway, client) = folder.gateway(&postgres.url(), &settings);
        let jobs = folder.jobs(&postgres.url(), &settings);
        client.await_workers(0).await;
        let mut executors = Vec::new();
        for site in 0..sites {
            executors.push(folder.executor(&format!("s{site}"), &settings));
            // Real sites do not all beat at the same moment.
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        client.await_workers(sites as u64).await;
        Self { executors, client, gateway, jobs, nats, postgres, folder }
    }

    /// The CPU milliseconds so far of the gateway, the job service, NATS and Postgres, and the SQL statements.
    async fn costs(&self) -> ([f64; 4], f64) {
        let statements = self.postgres.sql("SELECT sum(calls) FROM pg_stat_statements").await.parse().unwrap();
        let processes = [&self.gateway, &self.jobs, &self.nats.process, &self.postgres.process];
        (
            processes
                .map(|process| cpu_ms(process.pid()) + descendants(process.pid()).into_iter().map(cpu_ms).sum::<f64>()),
            statements,
        )
    }

    /// The same for each of `count` things that `work` does.
    async fn costs_of(&self, count: f64, work: impl Future<Output = ()>) -> ([f64; 4], f64) {
        let before = self.costs().await;
        work.await;
        let after = self.costs().await;
        (std::array::from_fn(|part| (after.0[part] - before.0[part]) / count), (after.1 - before.1) / count)
    }
}

/// With that of the children which have ended.
pub fn cpu_ms(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(4);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap() * 10.0).sum()
}

fn describe(([gateway, jobs, nats, postgres], statements): ([f64; 4], f64)) -> String {
    format!(
        "gateway {gateway:.2} ms, jobs {jobs:.2}, NATS {nats:.2}, Postgres {postgres:.2}; {statements:.2} statements"
    )
}

/// Each site gets as many jobs of `sleep 1` as its slots finish in twenty waves.
pub async fn waiting_jobs(report: &mut Report) {
    let mut results = Vec::new();
    for sites in [1, 8] {
        let installation = Installation::start(sites).await;
        let (client, count) = (&installation.client, (sites * SLOTS * WAVES) as f64);
        for site in (0..sites).map(|site| format!("s{site}")) {
            client.ok("devbox_workspace", json!({ "action": "create", "name": site, "site": site })).await;
            client.ok("devbox_exec", json!({ "workspace": site, "command": "true" })).await;
        }
        let any = async |statuses: &[&str]| {
            client.ok("devbox_job_list", json!({ "statuses": statuses, "limit": 1 })).await.data()["jobs"] != json!([])
        };
        let feed = async |site: usize| {
            let mut last = String::new();
            for _ in 0..SLOTS * WAVES {
                last = client
                    .ok(
                        "devbox_exec_start",
                        json!({ "workspace": format!("s{site}"), "command": "sleep 1", "resource_class": "light" }),
                    )
                    .await
                    .job_id();
            }
            client.finished(&last).await;
        };
        let began = Instant::now();
        let work = async {
            join_all((0..sites).map(feed)).await;
            until("the last job to end", async || !any(&["queued", "running"]).await).await;
        };
        let costs = installation.costs_of(count, work).await;
        let rate = count / began.elapsed().as_secs_f64();
        assert!(!any(&["failed", "cancelled", "timed_out", "interrupted"]).await);
        report.figure(&format!("{sites} of 8 sites, for each job"), &describe(costs));
        results.push((rate, costs.0.iter().sum::<f64>(), costs.1));
    }
    let (one, eight) = (results[0], results[1]);
    let figure = format!(
        "{:.1} a second, {:.2} times the {:.1} of 1 site (target: at least 7)",
        eight.0,
        eight.0 / one.0,
        one.0
    );
    report.target("waiting jobs on 8 sites", &figure, eight.0 >= one.0 * 7.0);
    for (what, eight, one) in [("control-plane CPU ms", eight.1, one.1), ("SQL statements", eight.2, one.2)] {
        let figure = format!("{eight:.2}, {:.2} of the {one:.2} with 1 site (target: at most 1)", eight / one);
        report.target(&format!("{what} for each job"), &figure, eight <= one);
    }
}

/// The median of each call. Those that change something are undone outside the time.
async fn time_calls(installations: &[&Installation], tool: &str, arguments: &Value) -> Vec<f64> {
    let mut times = Vec::from_iter(installations.iter().map(|_| Times::default()));
    // Long enough for every site to beat.
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(6) {
        for (times, Installation { client, .. }) in times.iter_mut().zip(installations) {
            let answer = times.measure(client.ok(tool, arguments.clone())).await;
            match tool {
                "devbox_exec_start" => drop(client.finished(&answer.job_id()).await),
                "devbox_workspace" => drop(client.ok(tool, json!({ "action": "delete", "name": "new" })).await),
                _ => {}
            }
        }
    }
    times.iter_mut().map(Times::median_ms).collect()
}

/// Two installations take turns call by call. They share the machine, so what the idle executors themselves use of it
/// slows both; the smaller is therefore also measured before the larger starts.
pub async fn idle_sites(report: &mut Report) {
    let calls = [
        ("devbox_exec", json!({ "command": "true" })),
        ("devbox_read_file", json!({ "path": "sample" })),
        ("devbox_exec_start", json!({ "command": "true" })),
        ("devbox_job_list", json!({ "limit": 5 })),
        ("devbox_workspace_list", json!({})),
        ("devbox_status", json!({})),
        ("devbox_workspace", json!({ "action": "create", "name": "new" })),
    ];
    let with_sample = async |sites| {
        let installation = Installation::start(sites).await;
        installation.client.write("sample", &"0123456789abcde\n".repeat(256)).await;
        installation
    };
    let (few, mut alone) = (&with_sample(2).await, Vec::new());
    for (tool, arguments) in &calls {
        alone.extend(time_calls(&[few], tool, arguments).await);
    }
    let many = &with_sample(IDLE_SITES).await;
    for ((tool, arguments), alone) in calls.iter().zip(alone) {
        let times = time_calls(&[few, many], tool, arguments).await;
        let (few, many) = (times[0], times[1]);
        let figure = format!(
            "{many:.2} ms, {:.2} times the {few:.2} ms with 2 (target: at most 1.5), which alone took {alone:.2} ms",
            many / few
        );
        report.target(&format!("{tool} with {IDLE_SITES} idle sites"), &figure, many <= few * 1.5);
    }

    for (tool, arguments) in &calls[..2] {
        let (count, before) = (2000, cpu_ms(few.executors[0].pid()) + cpu_ms(few.executors[1].pid()));
        let work = async {
            for _ in 0..count {
                few.client.ok(tool, arguments.clone()).await;
            }
        };
        let costs = describe(few.costs_of(count.into(), work).await);
        let executor = (cpu_ms(few.executors[0].pid()) + cpu_ms(few.executors[1].pid()) - before) / f64::from(count);
        report.figure(&format!("for each {tool}"), &format!("executor {executor:.2} ms, {costs}"));
    }
    let idle = many.costs_of(20.0, tokio::time::sleep(Duration::from_secs(20))).await;
    report.figure(&format!("each second of {IDLE_SITES} idle sites"), &describe(idle));
    let processes = [&many.gateway, &many.jobs, &many.nats.process, &many.executors[IDLE_SITES / 2]];
    let [gateway, jobs, nats, executor] = processes.map(|process| resident_kib(process.pid()) >> 10);
    report.figure("resident MiB", &format!("gateway {gateway}, jobs {jobs}, NATS {nats}, an executor {executor}"));
    assert!(many.folder.runners().len() <= 2, "an idle site starts no runner");
}
