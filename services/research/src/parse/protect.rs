//! Rewrites what the extractor would drop or run together, so that a quotation says what the page says.

use std::sync::LazyLock;

use dom_query::Document;
use regex::Regex;

use super::render;

/// The extractor takes a name such as "comment", "shared" or "related" for a sign of clutter. On these it is only the subject.
const NAMED_BY_SUBJECT: &str = "section, dl, dt, dd, table, tr, td, th, h1, h2, h3, h4, h5, h6, p *, dt *, \
    div[class*=sect], div.table, div.example, div.figure, div.variablelist, div.refentry, div.chapter";

pub fn html(page: Document) -> String {
    for code in page.select("pre").nodes() {
        code.set_text(render::preformatted(code));
    }
    page.select(NAMED_BY_SUBJECT).remove_attr("id");
    page.select("code *").remove_attr("class");
    for formula in page.select("math").nodes() {
        formula.set_text(formula.attr("alttext").unwrap_or_else(|| formula.text()));
    }
    for (selector, before, after) in [("sup", "^", ""), ("del, s, strike", "~~", "~~")] {
        for node in page.select(selector).nodes().iter().filter(|node| !node.text().trim().is_empty()) {
            node.set_text(format!("{before}{}{after}", node.text().trim()));
        }
    }
    for list in page.select("ol").nodes() {
        let first = list.attr("start").and_then(|start| start.parse::<i32>().ok()).unwrap_or(1);
        for (item, number) in list.element_children().iter().zip(i64::from(first)..) {
            let opening = item
                .first_element_child()
                .filter(|child| child.has_name("p") && item.immediate_text().trim().is_empty());
            opening.unwrap_or(*item).prepend_child(&page.tree.new_text(format!("{number}. ")));
        }
    }
    page.select("math, time, ins, del, s, strike").rename("span");
    page.select("figcaption, summary").rename("p");
    page.select("figure, details, aside.footnote, aside.footnote-list").rename("div");
    static ONLY_SPACE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"<(?:span|em|i|b|strong|code)(?:\s[^<>]*)?>(\s+)</(?:span|em|i|b|strong|code)>")
            .expect("it is a constant")
    });
    ONLY_SPACE.replace_all(&page.html(), "$1").into_owned()
}
