use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NAME, count};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Discovery {
    #[default]
    Web,
    Scholarly,
    Encyclopedia,
    None,
}

#[derive(Deserialize, JsonSchema)]
pub struct WebSearch {
    #[schemars(length(min = 1, max = 4), inner(length(min = 1, max = 1000)))]
    pub queries: Vec<String>,
    #[serde(default)]
    #[schemars(extend("enum" = ["web", "scholarly", "encyclopedia"]))]
    pub discovery: Discovery,
    /// Only these, with their subdomains.
    #[serde(default)]
    #[schemars(length(max = 8), inner(length(min = 1, max = 253)))]
    pub domains: Vec<String>,
    #[serde(default = "count::<20>")]
    #[schemars(range(min = 1, max = 40))]
    pub max_results: usize,
    #[serde(default = "count::<16000>")]
    #[schemars(range(min = 4000, max = 64000))]
    pub max_chars: usize,
}

#[derive(Deserialize, JsonSchema)]
pub struct WebFetch {
    #[schemars(length(min = 1, max = 16), inner(length(min = 1, max = 2048)))]
    pub urls: Vec<String>,
    /// The excerpt is taken where this is best answered.
    #[schemars(length(max = 2000))]
    pub query: Option<String>,
    /// Or from this byte: pass excerpt_end to read on.
    #[schemars(range(min = 0, max = 16_777_216))]
    pub text_offset: Option<usize>,
    /// A cached copy this young will do.
    #[serde(default)]
    #[schemars(range(min = 0, max = 3600))]
    pub max_age_seconds: u64,
    #[serde(default = "count::<2000>")]
    #[schemars(range(min = 200, max = 8000))]
    pub excerpt_chars: usize,
    #[serde(default = "count::<32000>")]
    #[schemars(range(min = 4000, max = 64000))]
    pub max_chars: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ResearchMode {
    #[default]
    Standard,
    Fast,
}

#[derive(Deserialize, JsonSchema)]
pub struct WebResearch {
    #[schemars(length(min = 1, max = 80), pattern(NAME))]
    pub task_id: String,
    /// A new one for each new run.
    #[schemars(length(min = 1, max = 80), pattern(NAME))]
    pub operation_id: String,
    #[schemars(length(min = 1, max = 2000))]
    pub topic: String,
    #[serde(default)]
    pub mode: ResearchMode,
    /// What to search for. Default: the topic.
    #[serde(default)]
    #[schemars(length(max = 16), inner(length(min = 1, max = 1000)))]
    pub queries: Vec<String>,
    /// Pages to try first. With discovery "none", the only ones.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(min = 1, max = 2048)))]
    pub urls: Vec<String>,
    /// Only these, with their subdomains.
    #[serde(default)]
    #[schemars(length(max = 16), inner(length(min = 1, max = 253)))]
    pub domains: Vec<String>,
    #[serde(default)]
    pub discovery: Discovery,
    /// A cached copy this young will do.
    #[serde(default)]
    #[schemars(range(min = 0, max = 3600))]
    pub max_age_seconds: u64,
    /// A source must have one of these. Default: the quoted phrases in the queries.
    #[serde(default)]
    #[schemars(length(max = 16), inner(length(min = 1, max = 200)))]
    pub exact_terms: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EvidenceView {
    #[default]
    Sources,
    Passages,
    Exclusions,
}

#[derive(Deserialize, JsonSchema)]
pub struct WebEvidence {
    #[schemars(length(min = 1, max = 100))]
    pub job_id: String,
    /// Open this source, such as s3.
    #[schemars(pattern("^s[1-9][0-9]{0,2}$"))]
    pub source_id: Option<String>,
    /// What to rank passages by. Default: the run's topic and queries.
    #[schemars(length(max = 2000))]
    pub query: Option<String>,
    /// What to list: sources, the best passages of them all, or why other pages are not sources.
    #[serde(default)]
    pub view: EvidenceView,
    /// next_offset of the previous page.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1000))]
    pub offset: usize,
    #[serde(default = "count::<100>")]
    #[schemars(range(min = 1, max = 100))]
    pub limit: usize,
    /// With source_id: the length of the excerpt.
    #[serde(default = "count::<12000>")]
    #[schemars(range(min = 200, max = 16000))]
    pub excerpt_chars: usize,
    /// With source_id: take it from this byte of the text.
    #[schemars(range(min = 0, max = 16_777_216))]
    pub text_offset: Option<usize>,
    #[serde(default = "count::<64000>")]
    #[schemars(range(min = 16000, max = 128_000))]
    pub max_chars: usize,
}
