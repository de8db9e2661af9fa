//! What the repos service counts for `/metrics`.

use toolyard_common::telemetry::metrics::Counter;

pub static DELEGATIONS: Counter<2> = Counter::new("delegations", "Delegations whose agents ran", ["model", "status"]);
pub static REQUESTS: Counter<2> = Counter::new("model_requests", "Requests to providers", ["model", "outcome"]);
pub static TOKENS: Counter<2> = Counter::new("model_tokens", "Tokens that were metered", ["model", "direction"]);
