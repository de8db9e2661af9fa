//! What controllers write in issues and comments. An error is a sentence for whoever wrote it.

pub mod plan;
pub mod signal;
pub mod task;
#[cfg(test)]
mod tests;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use serde::de::DeserializeOwned;
use serde_json::Value;
use toolyard_catalog::excerpt;

pub type Parsed<T> = Result<T, String>;

const MAX_BODY_BYTES: usize = 96_000;

/// The contents of the three-backtick fences of that name, as GitHub would show them. Quoted ones do not count.
pub fn fences(body: &str, name: &str) -> Vec<String> {
    let (mut found, mut quotes, mut is_inside) = (Vec::<String>::new(), 0, false);
    let body = body.replace("\r\n", "\n");
    for (event, place) in Parser::new(&body).into_offset_iter() {
        match event {
            Event::Start(Tag::BlockQuote(_)) => quotes += 1,
            Event::End(TagEnd::BlockQuote(_)) => quotes -= 1,
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                let ticks = body[place].trim_start().bytes().take_while(|byte| *byte == b'`').count();
                is_inside = quotes == 0 && ticks == 3 && info.trim() == name;
                found.extend(is_inside.then(String::new));
            }
            Event::End(TagEnd::CodeBlock) => is_inside = false,
            Event::Text(text) if is_inside => found.last_mut().into_iter().for_each(|fence| fence.push_str(&text)),
            _ => {}
        }
    }
    found
}

/// The one object in the one fence of that name.
fn envelope(body: &str, name: &str, protocol: &str) -> Parsed<Value> {
    at_most("The body", body, MAX_BODY_BYTES)?;
    let envelope: Value = match &fences(body, name)[..] {
        [json] => serde_json::from_str(json).map_err(|error| format!("The {name} fence is not JSON: {error}."))?,
        [] => {
            return Err(format!("The body has no {name} fence. It takes three backticks, and must not be in a quote."));
        }
        several => return Err(format!("The body has {} {name} fences, and must have one.", several.len())),
    };
    has_protocol(&envelope, "The envelope", protocol).map(|()| envelope)
}

pub fn has_protocol(object: &Value, what: &str, protocol: &str) -> Parsed<()> {
    require(object["protocol"] == protocol, || format!("{what} must be an object whose protocol is \"{protocol}\"."))
}

/// serde would take a list for a struct too.
pub fn shaped<T: DeserializeOwned>(value: &Value, what: &str) -> Parsed<T> {
    require(value.is_object(), || format!("{what} must be an object."))?;
    T::deserialize(value).map_err(|error| format!("{what}: {}.", excerpt(&error.to_string(), 400).replace('`', "\"")))
}

pub fn require(holds: bool, fault: impl FnOnce() -> String) -> Parsed<()> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn at_most(what: &str, text: &str, limit: usize) -> Parsed<()> {
    require(text.len() <= limit, || format!("{what} is {} bytes, and the limit is {limit}.", text.len()))
}

/// Of letters, digits and `more`.
pub fn is_token(text: &str, max_bytes: usize, more: &str) -> bool {
    (1..=max_bytes).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
