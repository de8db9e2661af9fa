//! Logs go to stderr, because stdout may be an MCP transport.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::settings::{LogFormat, Settings};

pub fn init(settings: &Settings) {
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
        LogFormat::Json => layer.json().boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
}
