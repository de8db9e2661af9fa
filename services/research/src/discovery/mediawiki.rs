//! MediaWiki's Action API. It reports errors with a 200.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;

use super::{Asked, Hit, Provider, Results, json, unreadable, without_markup};
use crate::parse::one_line;
use crate::status::{self, Miss};

/// What a title may have that would mean something else in a URL.
const SPECIAL: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b'#').add(b'&').add(b'+').add(b'\\');

pub const PROVIDER: Provider = Provider {
    name: "mediawiki",
    url: |settings| Some(&settings.wikipedia_url),
    longest_query: (300, 100),
    is_a_web_search: false,
    request: |client, _, asked| {
        let query = [
            ("action", "query"),
            ("format", "json"),
            ("formatversion", "2"),
            ("list", "search"),
            ("srsearch", asked.query),
            ("srlimit", "50"),
            ("sroffset", asked.cursor.unwrap_or("0")),
            ("srprop", "snippet"),
            ("meta", "siteinfo"),
        ];
        client.get(asked.at("", &query))
    },
    read,
    advice: &[(403, SET_A_CONTACT), (429, SET_A_CONTACT)],
};

const SET_A_CONTACT: &str = "Wikipedia wants TOOLYARD_CONTACT set";

fn read(asked: Asked, body: &[u8]) -> Result<Results, Miss> {
    let reply: Value = json(body)?;
    if let Some(code) = reply["error"]["code"].as_str() {
        let status = if matches!(code, "ratelimited" | "maxlag") { status::RATE_LIMITED } else { status::UNAVAILABLE };
        return Err(Miss::new(
            status,
            one_line(&format!("{code}: {}", reply["error"]["info"].as_str().unwrap_or_default()), 200),
        ));
    }
    let found = reply["query"]["search"].as_array().ok_or_else(|| unreadable("it has no query.search"))?;
    let path = reply["query"]["general"]["articlepath"].as_str().unwrap_or("/wiki/$1");
    let hit = |page: &Value| {
        let title = page["title"].as_str()?;
        let name = utf8_percent_encode(&title.replace(' ', "_"), SPECIAL).to_string();
        Some(Hit {
            url: asked.url.join(&path.replace("$1", &name)).ok()?.into(),
            title: title.to_owned(),
            snippet: without_markup(page["snippet"].as_str().unwrap_or_default()),
        })
    };
    let cursor = reply["continue"]["sroffset"].as_u64().map(|offset| offset.to_string());
    Ok(Results { hits: found.iter().filter_map(hit).collect(), cursor })
}
