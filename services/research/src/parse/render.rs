//! HTML as text that can be quoted. It looks like Markdown, for headings, code, lists and tables, but escapes nothing:
//! a word reads as it does on the page.

use dom_query::NodeRef;
use toolyard_catalog::excerpt;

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

pub fn cells(row: &NodeRef) -> Vec<String> {
    row.element_children().iter().map(|cell| one_line(&text(cell), usize::MAX)).collect()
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
            "br" | "li" | "dt" | "tr" | "caption" => "\n",
            "p" | "div" | "section" | "article" | "main" | "blockquote" | "ul" | "ol" | "dl" | "dd" | "table"
            | "pre" => "\n\n",
            "h1" | "h2" | "h3" | "h4" | "h5" | "h6" => "\n\n",
            _ => "",
        };
        self.widen(gap);
        match str::as_bytes(&name) {
            b"pre" => self.write(&format!("```\n{}\n```", preformatted(node).trim_matches('\n').trim_end())),
            b"tr" => self.write(&format!("| {} |", cells(node).join(" | "))),
            // A link to the heading that it stands in.
            b"a" if matches!(node.text().trim(), "¶" | "#" | "§") => {}
            name => {
                match name {
                    [b'h', level @ b'1'..=b'6'] => self.marker = format!("{} ", "#".repeat((level - b'0').into())),
                    b"li" => self.marker = "- ".to_owned(),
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

fn preformatted(node: &NodeRef) -> String {
    let piece = |part: NodeRef| match part.node_name().as_deref() {
        Some("br") => "\n".into(),
        _ if part.is_text() => part.text(),
        _ => "".into(),
    };
    node.descendants_it().map(piece).fold(String::new(), |code, piece| code + &piece)
}
