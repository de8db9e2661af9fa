//! Logs, metrics and traces. None of them is ever given a call's arguments, its output or an error's message.

mod logging;
pub mod metrics;
pub mod traces;

pub use self::logging::{call_log, init_logging, log_call};
