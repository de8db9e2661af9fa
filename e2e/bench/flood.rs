//! Memory while a command prints 800 MB, from before the call until its log is committed.

use std::fs;
use std::time::{Duration, Instant};

use toolyard_e2e::{Server, descendants, resident_kib};

use crate::Report;

const FLOOD: &str = r"head -c 800000000 /dev/zero | tr '\0' q";
const TARGET_MIB: f64 = 20.0;

pub async fn run(report: &mut Report) {
    let server = Server::start(&[]).await;
    let client = &server.client;
    client.finished(&client.start_job("true").await).await;
    let own: Vec<_> = server.folder.runners().into_iter().chain([server.process.pid()]).collect();
    let sample = || {
        let is_named = |pid: u32, name: &str| {
            fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|found| found.trim() == name)
        };
        let children = descendants(server.process.pid());
        let private =
            |name| children.iter().filter(|pid| is_named(**pid, name)).map(|pid| proportional_kib(*pid)).sum();
        [own.iter().map(|pid| resident_kib(*pid)).sum::<u64>(), private("nats-server"), private("postgres")]
    };
    let before = sample();
    let mut peak = before;
    let watch = async {
        loop {
            peak.iter_mut().zip(sample()).for_each(|(peak, now)| *peak = now.max(*peak));
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    };
    let flood = async {
        let began = Instant::now();
        let answer = client.exec(FLOOD).await.succeeded();
        let answered = began.elapsed();
        assert_eq!(client.finished(&answer.job_id()).await["logs"]["stdout"]["totalBytes"], 800_000_000);
        (answered, began.elapsed())
    };
    let (answered, committed) = tokio::select! {
        times = flood => times,
        never = watch => never,
    };
    let [own, nats, postgres] = [0, 1, 2].map(|index| (peak[index] - before[index]) as f64 / 1024.0);
    report.target(
        "growth of the server and the runner in an 800 MB flood",
        &format!("{own:.1} MiB (target: under {TARGET_MIB})"),
        own < TARGET_MIB,
    );
    report.figure("growth of NATS and of Postgres meanwhile", &format!("{nats:.1} MiB and {postgres:.1} MiB"));
    report.figure("the flood's reply and its committed log", &format!("{answered:.1?} and {committed:.1?}"));
}

/// Postgres's processes share memory, which their resident sizes would count once each.
fn proportional_kib(pid: u32) -> u64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let size = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok());
    size.unwrap_or_else(|| resident_kib(pid))
}
