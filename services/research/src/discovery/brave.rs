//! Brave's Search API. Its `offset` counts pages.

use std::time::Duration;

use reqwest::Response;
use serde::Deserialize;
use toolyard_common::settings::Secret;

use super::{Asked, Hit, Provider, Results, json, without_markup};
use crate::fetch::response::{bounded, header};
use crate::status::Miss;

pub const PROVIDER: Provider = Provider {
    name: "brave",
    url: |settings| settings.brave_key.as_ref().and(Some(&settings.brave_url)),
    longest_query: (400, 50),
    is_a_web_search: true,
    request: |client, settings, asked| {
        let query = [
            ("q", asked.query),
            ("count", "20"),
            ("offset", asked.cursor.unwrap_or("0")),
            ("result_filter", "web,query"),
        ];
        let request = client.get(asked.at("/res/v1/web/search", &query)).header("accept", "application/json");
        request.header("x-subscription-token", settings.brave_key.as_ref().map_or("", Secret::expose))
    },
    read,
    advice: &[(401, CHECK_THE_KEY), (402, CHECK_THE_KEY), (403, CHECK_THE_KEY), (422, CHECK_THE_KEY)],
};

const CHECK_THE_KEY: &str = "check TOOLYARD_BRAVE_API_KEY and its plan";

#[derive(Deserialize)]
struct Reply {
    query: Query,
    /// Absent if nothing was found.
    web: Option<Web>,
}

#[derive(Deserialize)]
struct Query {
    more_results_available: Option<bool>,
}

#[derive(Deserialize)]
struct Web {
    results: Vec<Found>,
}

#[derive(Deserialize)]
struct Found {
    url: String,
    title: String,
    description: Option<String>,
}

fn read(asked: Asked, body: &[u8]) -> Result<Results, Miss> {
    let Reply { query, web } = json(body)?;
    let hit = |found: Found| Hit {
        url: found.url,
        title: found.title,
        snippet: without_markup(&found.description.unwrap_or_default()),
    };
    Ok(Results {
        hits: web.into_iter().flat_map(|web| web.results).map(hit).collect(),
        cursor: (query.more_results_available == Some(true)).then(|| (asked.number().unwrap_or(0) + 1).to_string()),
    })
}

/// When the last of the limits that are used up starts again. The headers list a second's and then a month's, where a
/// limit of 0 means none.
pub fn reset(response: &Response) -> Option<Duration> {
    let numbers = |name| header(response, name).split(',').map(|number| number.trim().parse::<u64>().ok());
    let limits = numbers("x-ratelimit-limit").zip(numbers("x-ratelimit-remaining")).zip(numbers("x-ratelimit-reset"));
    let used_up = limits.filter(|((limit, remaining), _)| *limit != Some(0) && *remaining == Some(0));
    used_up.filter_map(|(_, seconds)| seconds).max().map(Duration::from_secs).map(bounded)
}
