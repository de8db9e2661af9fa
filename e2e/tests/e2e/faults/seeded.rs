//! Jobs are submitted and retried while every part of a cluster is killed, paused and cut off in turn.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::StreamExt;
use rand::prelude::*;
use tokio::task::JoinSet;
use tokio::time::sleep;
use toolyard_e2e::Line;

use super::checker::{Excuse, Violation, check};
use super::cluster::{Cluster, Harm, LEASE, Part};
use super::workload::Caller;

/// Between faults, so that two short ones do not add up to a long one.
const CALM: Duration = Duration::from_millis(700);

#[derive(Clone, Copy, Debug)]
struct Fault {
    part: Part,
    harm: Harm,
    lasts: Duration,
}

impl Fault {
    /// The site whose jobs this may interrupt. A runner that hangs for long is killed by its executor.
    fn excuses(&self) -> Option<usize> {
        match self.part {
            Part::Runner(site) if self.harm == Harm::Kill || self.lasts > LEASE => Some(site),
            Part::Site(site) if self.lasts > LEASE => Some(site),
            _ => None,
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Each round does every harm to every part. One harm of each part outlasts the lease, a different one each round.
fn plan(random: &mut StdRng, count: usize) -> Vec<Fault> {
    let replicated = [Part::Gateway, Part::Jobs, Part::Sibling, Part::Site, Part::Runner]
        .into_iter()
        .flat_map(|part| [part(0), part(1)]);
    let parts: Vec<_> = replicated.chain([Part::Postgres, Part::Nats]).collect();
    let offset = random.random_range(0..3);
    let round = |round: usize| {
        let mut faults = Vec::new();
        for (index, part) in parts.iter().copied().enumerate() {
            let cut = Harm::Cut(*[Line::Stalled, Line::Broken].choose(random).unwrap());
            let harms = if matches!(part, Part::Runner(_)) {
                &[Harm::Kill, Harm::Pause][..]
            } else {
                &[Harm::Kill, Harm::Pause, cut]
            };
            for (place, harm) in harms.iter().copied().enumerate() {
                let is_long = place == (index + round + offset) % harms.len();
                let lasts = if is_long {
                    LEASE.mul_f64(random.random_range(1.3..1.6))
                } else {
                    LEASE.mul_f64(random.random_range(0.03..0.55))
                };
                faults.push(Fault { part, harm, lasts });
            }
        }
        faults.shuffle(random);
        faults
    };
    (0..).flat_map(round).take(count).collect()
}

async fn look_back(callers: &mut [Caller]) {
    futures::stream::iter(callers).for_each_concurrent(8, Caller::look_back).await;
}

#[tokio::test]
async fn no_job_is_lost_or_repeated() {
    let (seed, jobs, faults) = (setting("FAULT_SEED", 1), setting("FAULT_JOBS", 600), setting("FAULT_COUNT", 34));
    let faults = plan(&mut StdRng::seed_from_u64(seed), usize::try_from(faults).unwrap());
    let mut cluster = Cluster::start().await;
    let (clients, began, faults_done) = (cluster.clients.clone(), Instant::now(), Cell::new(0));

    // Jobs arrive evenly over the faults, and wait when recovery makes those run late.
    let spans: Vec<_> = faults.iter().map(|fault| fault.lasts + CALM).collect();
    let interval = spans.iter().sum::<Duration>().div_f64(jobs as f64);
    let submit = async {
        let mut callers = JoinSet::new();
        for number in 0..u32::try_from(jobs).unwrap() {
            while faults_done.get() < spans.len()
                && interval * number > spans[..=faults_done.get()].iter().sum::<Duration>()
            {
                sleep(Duration::from_millis(20)).await;
            }
            callers.spawn(Caller::new(&clients, number as usize, seed).run());
            sleep(interval).await;
        }
        callers.join_all().await
    };
    let mut excuses = Vec::new();
    let harm = async {
        for fault in &faults {
            sleep(CALM).await;
            let start = Instant::now();
            cluster.harm(fault.part, fault.harm).await;
            sleep(fault.lasts).await;
            cluster.heal(fault.part, fault.harm).await;
            let healed = Instant::now();
            cluster.await_health().await;
            println!("{:6.1?} {fault:.1?}, healthy after {:.1?}", start - began, healed.elapsed());
            let end =
                if fault.harm == Harm::Kill && matches!(fault.part, Part::Runner(_)) { start + CALM } else { healed };
            excuses.extend(fault.excuses().map(|site| Excuse { site, during: start..end }));
            faults_done.set(faults_done.get() + 1);
        }
    };
    let (mut callers, ()) = tokio::join!(submit, harm);
    look_back(&mut callers).await;

    let (histories, ledger): (Vec<_>, _) = (callers.iter().map(|caller| &caller.history).collect(), cluster.ledger());
    let mut ends = BTreeMap::<&str, u32>::new();
    histories
        .iter()
        .for_each(|job| *ends.entry(job.statuses.last().map_or("unseen", String::as_str)).or_default() += 1);
    let violations = check(&histories, &ledger, &excuses);
    println!(
        "seed {seed}: {jobs} jobs, {} submits, {} faults ({} longer than the lease, {} that may interrupt), {} starts, {ends:?}, \
         {} violations, in {:.0?}",
        histories.iter().map(|job| job.submits).sum::<u32>(),
        faults.len(),
        faults.iter().filter(|fault| fault.lasts > LEASE).count(),
        excuses.len(),
        ledger.len(),
        violations.len(),
        began.elapsed(),
    );
    for (violation, name) in violations.iter().take(10) {
        let job = histories.iter().find(|job| job.name == *name).unwrap();
        let record =
            clients[0].call("devbox_job_status", serde_json::json!({ "job_id": job.acknowledged.first() })).await;
        println!(
            "{violation:?}: {name} at site {}, sent at {:.1?}: {}",
            job.site,
            job.first_sent - began,
            record.summary()
        );
    }
    assert_eq!(violations, []);
    assert!(excuses.len() < 4 || ends.contains_key("interrupted"), "the faults had no effect");
}

/// Real jobs, and then real damage to what Postgres holds of them.
#[tokio::test]
async fn the_checker_catches_each_guarantee_that_is_broken_on_purpose() {
    let cluster = Cluster::start().await;
    let mut callers =
        futures::future::join_all((0..9).map(|number| Caller::new(&cluster.clients, number, 0).run())).await;
    let id = |number: usize| format!("'{}'", callers[number].history.acknowledged[0]);
    let damage = format!(
        "SET search_path = toolyard;
         DELETE FROM jobs WHERE id IN ({0}, {1});
         DELETE FROM receipts WHERE job_id = {1};
         DELETE FROM job_logs WHERE stream = 1 AND job = (SELECT seq FROM jobs WHERE id = {2});
         ALTER TABLE jobs DISABLE TRIGGER final_states_stay;
         UPDATE jobs SET status = 'failed' WHERE id = {3}",
        id(0),
        id(1),
        id(2),
        id(3),
    );
    let guarded =
        cluster.postgres.try_sql(&format!("UPDATE toolyard.jobs SET status = 'failed' WHERE id = {}", id(3))).await;
    assert!(guarded.unwrap_err().contains("a final state never changes"));
    cluster.postgres.sql(&damage).await;
    look_back(&mut callers).await;
    cluster.clients[0].finished(&callers[1].history.acknowledged[0]).await;

    // No damage to the database makes a client see the rest, so their histories are altered.
    for number in [4, 8] {
        callers[number].history.statuses = vec!["interrupted".to_owned()];
    }
    callers[6].history.acknowledged.push("another".to_owned());
    callers[7].history.acknowledged.clear();
    let ledger: Vec<_> = cluster.ledger().into_iter().filter(|name| name != "op7").collect();
    // Only the last is excused: the other's excuses are for another site, and for another time.
    let (sent, now, site) = (callers[4].history.first_sent, Instant::now(), callers[4].history.site);
    callers[8].history.site = 1 - site;
    let excuses = [Excuse { site: 1 - site, during: sent..now }, Excuse { site, during: now..now + LEASE }];
    callers[5].history.statuses = vec!["running".to_owned()];
    let histories: Vec<_> = callers.iter().map(|caller| &caller.history).collect();
    let expected = [
        (Violation::Lost, "op0"),
        (Violation::Lost, "op1"),
        (Violation::RanTwice, "op1"),
        (Violation::IncompleteLog, "op2"),
        (Violation::FinalStateChanged, "op3"),
        (Violation::FailedWithoutExcuse, "op4"),
        (Violation::NeverEnded, "op5"),
        (Violation::TwoIds, "op6"),
        (Violation::NeverAcknowledged, "op7"),
        (Violation::SucceededWithoutRunning, "op7"),
    ];
    assert_eq!(check(&histories, &ledger, &excuses), expected);
}
