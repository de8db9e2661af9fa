//! What an executor shows at `/metrics`.

use std::time::Instant;

use toolyard_common::telemetry::metrics::{Counter, Durations, Gauges};

use crate::Worker;

static STARTS: Durations<2> = Durations::new(
    "sandbox_start_duration",
    "Time to start or adopt a workspace's runner, or to start a throwaway",
    ["kind", "result"],
);
static CODE_RUNS: Counter<2> = Counter::new("code_runs", "Sandboxed code runs", ["language", "pool"]);

pub fn count_start(kind: &str, began: Instant, succeeded: bool) {
    STARTS.observe([kind, if succeeded { "ok" } else { "failed" }], began.elapsed());
}

pub fn count_code_run(language: &str, was_warm: bool) {
    CODE_RUNS.add([language, if was_warm { "warm" } else { "cold" }], 1);
}

pub fn gauges(worker: &Worker) -> Gauges {
    let (load, held, mut gauges) = (worker.admission.load(), worker.held(), Gauges::default());
    let linked = held.iter().filter(|workspace| workspace.main.open_link().is_some()).count();
    gauges.one("executor_slots", "Slots for commands and jobs", load.capacity.slots.into());
    gauges.one("executor_slots_taken", "Slots in use", load.slots.len() as f64);
    let queued = load.queued.iter().map(|(_, count)| count).sum::<usize>();
    gauges.one("executor_queue_depth", "Commands and jobs that wait for a slot", queued as f64);
    let by_state = [("awake", linked), ("asleep", held.len() - linked)];
    gauges.by("executor_workspaces", "Workspaces held", "state", by_state.map(|(state, count)| (state, count as f64)));
    let ready = worker.code.sizes().map(|(language, size)| (language, size as f64));
    gauges.by("warm_sandboxes", "Sandboxes that wait for a code run", "language", ready);
    gauges.one("executor_disk_free_bytes", "Free space in the data directory", worker.disk.state().1 as f64);
    let refuses = worker.backends.isolations().any(|isolation| isolation.refusal().is_some());
    gauges.one("executor_refusing", "1 while sandboxes are refused for want of isolation", u8::from(refuses).into());
    gauges
}
