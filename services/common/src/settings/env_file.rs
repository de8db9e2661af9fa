//! Reads `.env`. dotenvy does the parsing, a line at a time, so that every complaint has a line number and a
//! stray quote cannot swallow the lines after it. Values never appear in a message.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::{Sources, is_declared, nearest, read_text, unknown};

/// A variable that is no setting, though `toolyard.toml` may name it as a key.
pub(super) struct Stranger {
    pub name: String,
    pub value: String,
    line: usize,
}

pub(super) fn read(path: &Path, sources: &mut Sources) -> Result<Vec<Stranger>> {
    let Some(text) = read_text(path)? else { return Ok(Vec::new()) };
    // The lines accepted so far, for `${NAME}` to refer to.
    let mut earlier = String::new();
    let mut defined = BTreeSet::new();
    let mut strangers = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let line = without_comment(line).trim();
        if line.is_empty() {
            continue;
        }
        let origin = format!("{}, line {}", path.display(), index + 1);
        let name = leading_name(line.strip_prefix("export ").unwrap_or(line).trim_start_matches([' ', '"', '\'']));
        // The file may also serve another program, whose lines are not ours to refuse.
        let ours = is_declared(name) || name.starts_with("TOOLYARD_");
        let candidate = format!("{earlier}{line}\n");
        let value = match dotenvy::from_read_iter(candidate.as_bytes()).last() {
            Some(Ok((_, value))) => value,
            _ if ours => {
                let advice = "write NAME=value, with the value in single quotes if it has spaces or backslashes";
                sources.errors.push(format!("{origin}: cannot read {name}; {advice}"));
                continue;
            }
            _ => {
                sources.warnings.push(format!("{origin}: not of the form NAME=value, and ignored"));
                continue;
            }
        };
        let quotes = ['\u{2018}', '\u{2019}', '\u{201C}', '\u{201D}'];
        if ours && !is_declared(name) {
            sources.errors.push(format!("{origin}: {}", unknown(name)));
        } else if ours && value.starts_with(quotes) {
            sources.errors.push(format!("{origin}: {name} is in typographic quotes; use straight ones"));
        } else if ours && refers_to_unset(line, &defined) {
            let advice = "put the value in single quotes to keep the $ as it is";
            sources.errors.push(format!("{origin}: {name} refers to a variable that is not set; {advice}"));
        } else if ours || nearest(name).is_some() || super::WITHOUT_EFFECT.contains(&name) {
            if defined.contains(name) {
                sources.warnings.push(format!("{origin}: {name} is set again; this value wins"));
                sources.values.remove(name);
            }
            sources.add(name, &value, origin);
        } else {
            strangers.push(Stranger { name: name.to_owned(), value, line: index + 1 });
        }
        defined.insert(name);
        earlier = candidate;
    }
    Ok(strangers)
}

pub(super) fn ignoring(path: &Path, strangers: &[Stranger]) -> Option<String> {
    let names: Vec<_> = strangers.iter().map(|Stranger { name, line, .. }| format!("{name} (line {line})")).collect();
    (!names.is_empty()).then(|| format!("{}: not Toolyard settings, and ignored: {}", path.display(), names.join(", ")))
}

fn leading_name(text: &str) -> &str {
    &text[..text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len())]
}

/// Each character that is not escaped, with its position and the quote that it is inside.
fn scan(line: &str) -> impl Iterator<Item = (usize, char, Option<char>)> {
    let (mut quote, mut escaped) = (None, false);
    line.char_indices().filter_map(move |(at, c)| {
        if std::mem::take(&mut escaped) {
            return None;
        }
        match c {
            '\\' if quote != Some('\'') => escaped = true,
            '\'' | '"' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        Some((at, c, quote))
    })
}

/// dotenvy takes an apostrophe in a comment for a quote when two spaces precede the `#`.
fn without_comment(line: &str) -> &str {
    let opens_comment = |at: usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    scan(line)
        .find(|(at, c, quote)| *c == '#' && quote.is_none() && opens_comment(*at))
        .map_or(line, |(at, ..)| &line[..at])
}

/// dotenvy replaces an unset variable by nothing, which would silently shorten a password with a `$` in it.
fn refers_to_unset(line: &str, defined: &BTreeSet<&str>) -> bool {
    scan(line).filter(|(_, c, quote)| *c == '$' && *quote != Some('\'')).any(|(at, ..)| {
        let name = match line[at + 1..].strip_prefix('{') {
            Some(braced) => braced.split('}').next().unwrap_or_default(),
            // Without braces, dotenvy ends a name at an underscore.
            None => line[at + 1..].split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default(),
        };
        name.is_empty() || (!defined.contains(name) && std::env::var_os(name).is_none())
    })
}
