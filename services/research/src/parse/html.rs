//! A page's main text, and what it says of itself.

use dom_query::{Document, NodeRef};
use serde_json::Value;
use toolyard_proto::v1::{Content, Link, Table, TableRow};
use url::Url;

use super::document::{MAX_TEXT_BYTES, tidy};
use super::protect;
use super::render::{self, one_line};

const MAX_TABLES: usize = 8;
const MAX_ROWS: usize = 40;
const MAX_CELLS: usize = 12;
const MAX_CELL_CHARS: usize = 200;
const MAX_TABLES_BYTES: usize = 32 << 10;
const MAX_JSON_LD_BYTES: usize = 16 << 10;
/// JSON parsers have a limit, and a reply adds its own levels.
const MAX_JSON_LD_DEPTH: usize = 32;
const MAX_LINKS: usize = 64;
const MAX_LINK_BYTES: usize = 500;

const PUBLISHED: &str =
    "article:published_time datepublished citation_publication_date citation_date dcterms.issued dc.date date";
const MODIFIED: &str = "article:modified_time datemodified og:updated_time dcterms.modified last-modified";

pub fn read(html: &str, url: &str) -> (Content, String) {
    let page = Document::from(html);
    let (mut content, base) = (metadata(&page), page.select("base[href]").attr("href").unwrap_or_default().to_string());
    let html = protect::html(page);
    let options = rs_trafilatura::Options {
        include_links: true,
        include_title_in_content: true,
        url: Some(url.to_owned()),
        max_extracted_len: 2 * MAX_TEXT_BYTES,
        ..rs_trafilatura::Options::default()
    };
    let found = rs_trafilatura::extract_with_options(&html, &options).unwrap_or_default();
    let main = Document::from(found.content_html.unwrap_or_default());
    let mut text = render::text(&main.root());
    // Its fallbacks give text alone.
    if text.len() < found.content_text.len() / 2 {
        text = found.content_text;
    }
    if content.title.trim().is_empty() {
        content.title = found.metadata.title.unwrap_or_default();
    }
    content.tables = tables(&main);
    if let Ok(url) = Url::parse(url) {
        content.links = links(&main, &url.join(&base).unwrap_or(url));
    }
    (content, tidy(&text))
}

fn metadata(page: &Document) -> Content {
    let scripts = page.select(r#"script[type="application/ld+json" i]"#);
    let json_ld: Vec<Value> = scripts
        .nodes()
        .iter()
        .filter_map(|script| serde_json::from_str(&script.text()).ok())
        .filter(|value| depth(value) <= MAX_JSON_LD_DEPTH)
        .collect();
    let tags = page.select("meta[content], time[itemprop][datetime]");
    let tagged = |wanted: &str| {
        let is_wanted = |tag: &&NodeRef| {
            ["property", "name", "itemprop"]
                .iter()
                .filter_map(|key| tag.attr(key))
                .any(|name| name.eq_ignore_ascii_case(wanted))
        };
        tags.nodes().iter().find(is_wanted).and_then(|tag| tag.attr("content").or_else(|| tag.attr("datetime")))
    };
    // As the page gives it: nothing is guessed from its text.
    let date = |key, names: &str| {
        let found = json_ld.iter().find_map(|value| member(value, key)).map(String::from);
        one_line(&found.or_else(|| Some(names.split(' ').find_map(tagged)?.to_string())).unwrap_or_default(), 60)
    };
    let mut room = MAX_JSON_LD_BYTES;
    let fits = |text: &String| room.checked_sub(text.len()).map(|left| room = left).is_some();
    Content {
        kind: "html".to_owned(),
        title: page.select("head > title").first().text().to_string(),
        published: date("datePublished", PUBLISHED),
        modified: date("dateModified", MODIFIED),
        json_ld: json_ld.iter().map(Value::to_string).filter(fits).collect(),
        ..Content::default()
    }
}

fn depth(value: &Value) -> usize {
    let inside =
        value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|object| object.values()));
    1 + inside.map(depth).max().unwrap_or(0)
}

/// Of the things that the page describes, not of those inside them, such as its comments.
fn member<'a>(value: &'a Value, key: &str) -> Option<&'a str> {
    match value {
        Value::Array(items) => items.iter().find_map(|item| member(item, key)),
        Value::Object(object) => object.get(key).and_then(Value::as_str).or_else(|| member(object.get("@graph")?, key)),
        _ => None,
    }
}

fn tables(main: &Document) -> Vec<Table> {
    let mut room = MAX_TABLES_BYTES;
    let read = |table: dom_query::Selection| {
        let (mut rows, mut truncated) = (Vec::new(), false);
        for all in table.nodes().iter().flat_map(render::rows) {
            let cells: Vec<_> = all.iter().take(MAX_CELLS).map(|cell| one_line(cell, MAX_CELL_CHARS)).collect();
            let left = room.checked_sub(cells.iter().map(String::len).sum()).filter(|_| rows.len() < MAX_ROWS);
            truncated |= left.is_none() || cells != all;
            let Some(left) = left else { break };
            room = left;
            rows.push(TableRow { cells });
        }
        Table { rows, truncated }
    };
    main.select("table").iter().map(read).filter(|table| !table.rows.is_empty()).take(MAX_TABLES).collect()
}

fn links(main: &Document, base: &Url) -> Vec<Link> {
    let mut links: Vec<Link> = Vec::new();
    for anchor in main.select("a[href]").nodes() {
        let href = anchor.attr("href").filter(|href| !href.starts_with('#'));
        let Some(mut url) = href.and_then(|href| base.join(&href).ok()) else { continue };
        url.set_fragment(None);
        let is_new = url != *base && links.iter().all(|link| link.url != url.as_str());
        if is_new && matches!(url.scheme(), "http" | "https") && url.as_str().len() <= MAX_LINK_BYTES {
            links.push(Link { url: url.into(), text: one_line(&anchor.text(), 100) });
        }
        if links.len() == MAX_LINKS {
            break;
        }
    }
    links
}
