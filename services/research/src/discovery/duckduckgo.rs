//! DuckDuckGo's search page for browsers without JavaScript. It is no API, and has no documentation.

use dom_query::{Document, Selection};
use url::{Url, form_urlencoded};

use super::{Asked, Hit, Provider, Results, unreadable};
use crate::status::{self, Miss};

pub const PROVIDER: Provider = Provider {
    name: "duckduckgo_html",
    url: |settings| Some(&settings.duckduckgo_url),
    longest_query: (499, 100),
    is_a_web_search: true,
    request: |client, _, asked| match asked.cursor {
        None => client.get(asked.at("/html/", &[("q", asked.query)])),
        Some(form) => {
            let request = client.post(asked.at("/html/", &[]));
            request.header("content-type", "application/x-www-form-urlencoded").body(form.to_owned())
        }
    },
    read,
    advice: &[(202, ANOTHER), (403, ANOTHER)],
};

const ANOTHER: &str = "the operator can set TOOLYARD_SEARXNG_URL or TOOLYARD_BRAVE_API_KEY instead";
const MAX_FORM_BYTES: usize = 8192;

fn read(asked: Asked, body: &[u8]) -> Result<Results, Miss> {
    let page = Document::from(&*String::from_utf8_lossy(body));
    if page.select("#challenge-form, [class^=anomaly-modal]").exists() {
        return Err(Miss::new(status::CHALLENGE_REQUIRED, format!("It asks for proof of a person: {ANOTHER}")));
    }
    if !page.select(".result__a, .no-results").exists() {
        return Err(unreadable("it has no list of results"));
    }
    let hit = |result: Selection| {
        let link = result.select("a.result__a");
        let url = target(asked.url.join(&link.attr("href")?).ok()?);
        Some(Hit { url, title: link.text().to_string(), snippet: result.select(".result__snippet").text().to_string() })
    };
    let hits = page.select(".result:not(.result--ad):not(.result--no-result)").iter().filter_map(hit).collect();
    let next = page.select("form").iter().find(|form| form.select("input[type=submit][value=Next]").exists());
    let cursor = next.map(|form| {
        let fields = form.select("input[type=hidden]").iter();
        let fields = fields.filter_map(|field| Some((field.attr("name")?, field.attr("value").unwrap_or_default())));
        form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
    });
    Ok(Results { hits, cursor: cursor.filter(|form| form.len() <= MAX_FORM_BYTES) })
}

/// A result may be a link to its redirector.
fn target(link: Url) -> String {
    let inner = link.query_pairs().find(|(name, _)| name == "uddg" && link.path() == "/l/");
    inner.map_or_else(|| link.to_string(), |(_, target)| target.into_owned())
}
