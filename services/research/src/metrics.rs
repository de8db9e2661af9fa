//! What the research service counts for `/metrics`.

use toolyard_common::telemetry::metrics::Counter;

pub static PAGES: Counter<1> = Counter::new("web_pages", "Pages asked for, by what came of it", ["status"]);
pub static SEARCHES: Counter<2> = Counter::new("web_searches", "Pages of results asked for", ["provider", "status"]);
