//! HTML as text that can be quoted. It looks like Markdown, for headings, code, lists and tables, but escapes nothing:
//! a word reads as it does on the page.

use dom_query::NodeRef;
use toolyard_catalog::excerpt;

const MAX_SPAN: usize = 100;

pub fn text(root: &NodeRef) -> String {
    let mut page = Page::default();
    page.add(root);
    page.text
}

/// With single spaces, and an ellipsis if it is cut.
pub fn one_line(text: &str, max_chars: usize) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    excerpt(&words.collect::<Vec<_>>().join(" "), max_chars)
}

/// A cell that spans rows is in each of them, and one that spans columns is followed by empty ones, so that every cell is
/// under its own header.
pub fn rows(table: &NodeRef) -> Vec<Vec<String>> {
    let parts = table
        .element_children()
        .into_iter()
        .flat_map(|part| if part.has_name("tr") { vec![part] } else { part.element_children() });
    let mut above: Vec<(usize, String)> = Vec::new();
    let read = |row: NodeRef| {
        let mut own = row.element_children().into_iter().flat_map(|cell| {
            let span = |name| cell.attr(name).and_then(|span| span.parse().ok()).unwrap_or(1).clamp(1, MAX_SPAN);
            let rows = span("rowspan");
            std::iter::once(one_line(&text(&cell), usize::MAX))
                .chain(vec![String::new(); span("colspan") - 1])
                .map(move |text| (rows, text))
        });
        let carried = std::mem::take(&mut above).into_iter();
        above = carried
            .map(|(rows, text)| if rows > 1 { (rows - 1, text) } else { own.next().unwrap_or_default() })
            .collect();
        above.extend(own);
        above.truncate(above.iter().rposition(|(rows, _)| *rows > 0).map_or(0, |last| last + 1));
        above.iter().map(|(_, text)| text.clone()).collect()
    };
    parts.filter(|part| part.has_name("tr")).map(read).collect()
}

#[derive(Default)]
struct Page {
    text: String,
    /// What goes before the next word: nothing, a space, or one or two line ends.
    gap: &'static str,
    marker: String,
}

impl Page {
    fn add(&mut self, node: &NodeRef) {
        if node.is_text() {
            for (index, word) in node.text().split(char::is_whitespace).enumerate() {
                self.widen(if index > 0 { " " } else { "" });
                self.write(word);
            }
            return;
        }
        let name = node.node_name().unwrap_or_default();
        let gap = match &*name {
            "br" | "li" | "dt" | "caption" => "\n",
            "p" | "div" | "section" | "article" | "main" | "blockquote" | "ul" | "ol" | "dl" | "dd" | "table"
            | "pre" => "\n\n",
            "h1" | "h2" | "h3" | "h4" | "h5" | "h6" => "\n\n",
            _ => "",
        };
        self.widen(gap);
        match str::as_bytes(&name) {
            b"pre" => self.write(&format!("```\n{}\n```", preformatted(node).trim_matches('\n').trim_end())),
            b"table" => {
                node.element_children()
                    .iter()
                    .filter(|part| part.has_name("caption"))
                    .for_each(|caption| self.add(caption));
                self.write(
                    &rows(node).iter().map(|cells| format!("| {} |", cells.join(" | "))).collect::<Vec<_>>().join("\n"),
                );
            }
            // A link to the heading that it stands in.
            b"a" if matches!(node.text().trim(), "¶" | "#" | "§") => {}
            name => {
                match name {
                    [b'h', level @ b'1'..=b'6'] => self.marker = format!("{} ", "#".repeat((level - b'0').into())),
                    // A defined term heads what follows it.
                    b"dt" => self.marker = "###### ".to_owned(),
                    b"li" if !node.parent().is_some_and(|list| list.has_name("ol")) => self.marker = "- ".to_owned(),
                    _ => {}
                }
                node.children_it(false).for_each(|child| self.add(&child));
                if !gap.is_empty() {
                    self.marker.clear();
                }
            }
        }
        self.widen(gap);
    }

    fn widen(&mut self, gap: &'static str) {
        let width = |gap: &str| (gap.len(), gap != " ");
        self.gap = std::cmp::max_by_key(self.gap, gap, |gap| width(gap));
    }

    fn write(&mut self, piece: &str) {
        if piece.is_empty() {
            return;
        }
        let gap = std::mem::take(&mut self.gap);
        self.text.push_str(if self.text.is_empty() { "" } else { gap });
        self.text.extend([&std::mem::take(&mut self.marker), piece]);
    }
}

pub fn preformatted(node: &NodeRef) -> String {
    let piece = |part: NodeRef| match part.node_name().as_deref() {
        Some("br") => "\n".into(),
        _ if part.is_text() => part.text(),
        _ => "".into(),
    };
    node.descendants_it().map(piece).fold(String::new(), |code, piece| code + &piece)
}
