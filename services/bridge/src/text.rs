//! Other people's text in a comment of ours. Controllers find fences, markers and seeds by searching, so none may
//! appear in it even where Markdown would not act on them.

use serde_json::Value;
use toolyard_common::secrets::{self, HIDDEN};

const INVISIBLE: char = '\u{200B}';

pub struct Redactor {
    /// The bridge's own, whatever their shape.
    pub known: Vec<String>,
}

impl Redactor {
    pub fn text(&self, text: &str) -> String {
        secrets::hide(&self.known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN)))
    }

    pub fn value(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item)),
            Value::Object(members) => {
                let redacted = std::mem::take(members).into_iter().map(|(name, mut member)| {
                    self.value(&mut member);
                    (self.text(&name), member)
                });
                *members = redacted.collect();
            }
            _ => {}
        }
    }
}

/// As an indented block, which needs an empty line before it.
pub fn indented(text: &str) -> String {
    let text = text.replace("\r\n", "\n").replace(['\r', '\u{2028}', '\u{2029}'], "\n");
    let text = text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{FFFD}").replace('`', "'");
    let broken = ["@", "<!", "~~", "DEVBRIDGE"]
        .iter()
        .fold(text, |text, start| text.replace(start, &format!("{start}{INVISIBLE}")));
    broken.trim_end().lines().map(|line| format!("    {line}\n")).collect()
}

/// A JSON parser gets the same value back.
pub fn fenced(name: &str, value: &Value) -> String {
    let mut json = format!("{value:#}").replace("DEVBRIDGE-", "DEVBRIDGE\\u002d");
    for risky in ['`', '<', '@', '\u{2028}', '\u{2029}'] {
        json = json.replace(risky, &format!("\\u{:04x}", risky as u32));
    }
    format!("```{name}\n{json}\n```\n")
}

#[cfg(test)]
mod tests {
    use pulldown_cmark::{Event, Parser, Tag};
    use rand::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::protocol::fences;

    #[test]
    fn no_text_leaves_its_block_or_spells_a_marker() {
        let pieces = [
            "```",
            "~~~",
            "devbridge-decision",
            "\n",
            "\r",
            "\u{2028}",
            "<!",
            "--",
            "@ann",
            "DEVBRIDGE",
            "-RESUME",
            "\\",
            "\"",
            "# ",
            "x",
        ];
        for seed in 0..500 {
            let mut rng = StdRng::seed_from_u64(seed);
            let text: String = (0..20).filter_map(|_| pieces.choose(&mut rng).copied()).collect();
            let comment = format!("{}\n{}", indented(&text), fenced("ours", &json!({ &text: text })));
            assert!(!["<!--", "@ann", "DEVBRIDGE-RESUME"].iter().any(|forged| comment.contains(forged)), "{comment}");
            assert_eq!(comment.matches('`').count(), 6);
            assert!(
                Parser::new(&comment)
                    .all(|event| matches!(event, Event::Start(Tag::CodeBlock(_)) | Event::Text(_) | Event::End(_)))
            );
            assert_eq!(serde_json::from_str::<Value>(&fences(&comment, "ours")[0]).unwrap(), json!({ &text: text }));
        }
    }
}
