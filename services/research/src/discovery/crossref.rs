//! Crossref's REST API: scholarly works, by their metadata.

use serde::Deserialize;
use serde_json::Value;

use super::{Asked, Hit, Provider, Results, json, without_markup};
use crate::status::Miss;

const ROWS: u32 = 100;

pub const PROVIDER: Provider = Provider {
    name: "crossref",
    url: |settings| Some(&settings.crossref_url),
    longest_query: (1000, 200),
    is_a_web_search: false,
    request: |client, _, asked| {
        let (rows, offset) = (ROWS.to_string(), asked.cursor.unwrap_or("0"));
        let query =
            [("query", asked.query), ("rows", &rows), ("offset", offset), ("select", "URL,resource,title,abstract")];
        client.get(asked.at("/works", &query))
    },
    read,
    advice: &[(429, "with TOOLYARD_CONTACT set it allows more")],
};

#[derive(Deserialize)]
struct Reply {
    message: Works,
}

#[derive(Deserialize)]
struct Works {
    #[serde(rename = "total-results")]
    total: u64,
    items: Vec<Value>,
}

fn read(asked: Asked, body: &[u8]) -> Result<Results, Miss> {
    let Works { total, items } = json::<Reply>(body)?.message;
    let text = |value: &Value| without_markup(&value.as_str().unwrap_or_default().replace("</jats:", " </jats:"));
    // The publisher's own page, since every DOI would go through one origin.
    let hit = |work: &Value| Hit {
        url: work["resource"]["primary"]["URL"].as_str().or(work["URL"].as_str()).unwrap_or_default().to_owned(),
        title: text(&work["title"][0]),
        snippet: text(&work["abstract"]),
    };
    let next = asked.number().unwrap_or(0) + ROWS;
    Ok(Results { hits: items.iter().map(hit).collect(), cursor: (u64::from(next) < total).then(|| next.to_string()) })
}
