//! Logs go to stderr, because stdout may be an MCP transport.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::settings::{LogFormat, Settings};

/// A collector wants a line for each call; a person at a terminal does not.
static LOGS_CALLS: AtomicBool = AtomicBool::new(false);

pub fn init_logging(settings: &Settings) {
    LOGS_CALLS
        .store(settings.log_format == LogFormat::Json || settings.log_level == LevelFilter::DEBUG, Ordering::Relaxed);
    // The level applies to our own crates only: libraries print whole requests and credentials at theirs.
    let filter = Targets::new()
        .with_default(LevelFilter::WARN.min(settings.log_level))
        .with_target("rmcp", LevelFilter::OFF)
        .with_target("sqlx", LevelFilter::ERROR)
        .with_target("async_nats", LevelFilter::OFF)
        .with_target("toolyard", settings.log_level);
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let layer = match settings.log_format {
        LogFormat::Text => layer.with_target(false).with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
}

/// Whatever is logged within it has the call's id, and its trace's if it has one.
pub fn call_log(call_id: &str) -> tracing::Span {
    // The highest level, so that it is there whichever lines are.
    tracing::error_span!("call", call_id, trace_id = super::traces::trace_id())
}

/// `code` is absent where the service does not know it.
pub fn log_call(service: &str, tool: &str, code: Option<&str>, began: Instant) {
    if LOGS_CALLS.load(Ordering::Relaxed) {
        tracing::info!(service, tool, code, ms = toolyard_proto::millis(began.elapsed()), "answered");
    }
}
