//! What a gateway shows at `/metrics`.

use std::sync::atomic::Ordering;
use std::time::Instant;

use http::StatusCode;
use toolyard_common::telemetry::metrics::{Counter, Durations, Gauges};

use crate::Service;

static CALLS: Counter<2> = Counter::new("calls", "Tool calls answered", ["tool", "code"]);
static LATENCY: Durations<1> = Durations::new("call_duration", "Time to answer a tool call", ["tool"]);
static REFUSALS: Counter<1> = Counter::new("http_refusals", "Requests refused before they reached a tool", ["status"]);

pub fn count_call(tool: &str, code: &str, began: Instant) {
    CALLS.add([tool, code], 1);
    LATENCY.observe([tool], began.elapsed());
}

pub fn count_refusal(status: StatusCode) {
    REFUSALS.add([status.as_str()], 1);
}

pub fn gauges(service: &Service) -> Gauges {
    let mut gauges = Gauges::default();
    gauges.one(
        "calls_in_progress",
        "Tool calls not yet answered",
        service.calls_in_progress.load(Ordering::Relaxed) as f64,
    );
    gauges.one("audit_buffer_ratio", "The share of TOOLYARD_AUDIT_BUFFER in use", service.audit.share_used());
    gauges
}
