//! An agent's request, rebuilt from what is known to be harmless. A provider must not be made to fetch or run
//! anything, and an allowlist also holds for what providers add later.

use serde_json::{Value, json};
use toolyard_catalog::JsonObject;

const PLAIN_FIELDS: [&str; 6] = ["stream", "temperature", "top_p", "top_k", "stop_sequences", "thinking"];

/// No tokeniser makes more than a token of a byte. These cover what a provider adds for tools and for an image,
/// which can be tiny as a file.
const MOST_FOR_THE_FRAME: u64 = 1000;
const MOST_FOR_AN_IMAGE: u64 = 50_000;
const LIKELY_FOR_AN_IMAGE: u64 = 1500;

/// The least that thinking can be given.
const LEAST_THINKING: u64 = 1024;

pub struct Asked {
    /// With no `model` and no `max_tokens`.
    body: JsonObject,
    pub max_tokens: u64,
    pub most_input: u64,
    pub likely_input: u64,
}

#[derive(Default)]
struct Images {
    count: u64,
    bytes: u64,
}

impl Asked {
    pub fn read(bytes: &[u8], is_count: bool) -> Result<Self, String> {
        let mut given: JsonObject =
            serde_json::from_slice(bytes).map_err(|error| format!("The body is no JSON object: {error}."))?;
        let max_tokens = given.get("max_tokens").and_then(Value::as_u64).filter(|count| (1..1 << 32).contains(count));
        let max_tokens = max_tokens.or(is_count.then_some(0)).ok_or("max_tokens must be a whole number above 0.")?;
        let Some(Value::Array(messages)) = given.remove("messages") else {
            return Err("messages must be a list.".to_owned());
        };
        let (mut body, mut images) = (pick(&mut given, &PLAIN_FIELDS), Images::default());
        let messages = messages.into_iter().map(|mut message| {
            let [role, content] =
                ["role", "content"].map(|name| message.get_mut(name).map(Value::take).unwrap_or_default());
            json!({ "role": role.as_str(), "content": cleaned(content, &mut images) })
        });
        body.insert("messages".to_owned(), messages.collect());
        body.extend(given.remove("system").map(|system| ("system".to_owned(), cleaned(system, &mut images))));
        if let Some(Value::Object(mut config)) = given.remove("output_config") {
            config.values_mut().for_each(drop_remote_references);
            body.insert("output_config".to_owned(), pick(&mut config, &["effort", "format"]).into());
        }
        let tools = if let Some(Value::Array(tools)) = given.remove("tools") { tools } else { Vec::new() };
        let tools: Vec<_> = tools.into_iter().filter_map(own_tool).collect();
        if !tools.is_empty() {
            if let Some(Value::Object(mut choice)) = given.remove("tool_choice") {
                let is_gone = choice.get("name").is_some_and(|name| tools.iter().all(|tool| tool["name"] != *name));
                let choice = pick(&mut choice, &["type", "name", "disable_parallel_tool_use"]);
                body.insert("tool_choice".to_owned(), if is_gone { json!({ "type": "auto" }) } else { choice.into() });
            }
            body.insert("tools".to_owned(), tools.into());
        }
        let text_bytes = (bytes.len() as u64).saturating_sub(images.bytes);
        Ok(Self {
            body,
            max_tokens,
            most_input: text_bytes + MOST_FOR_THE_FRAME + images.count * MOST_FOR_AN_IMAGE,
            likely_input: text_bytes.div_ceil(4) + images.count * LIKELY_FOR_AN_IMAGE,
        })
    }

    /// With less than this left, a budget counts as spent.
    pub fn least_output(&self) -> u64 {
        self.max_tokens.min(LEAST_THINKING + 1)
    }

    pub fn is_streamed(&self) -> bool {
        self.body.get("stream") == Some(&Value::Bool(true))
    }

    pub fn for_model(self, name: &str, max_tokens: u64) -> JsonObject {
        let mut body = self.body;
        if body.get("thinking").and_then(|thinking| thinking["budget_tokens"].as_u64()) >= Some(max_tokens) {
            body.remove("thinking");
            let less = json!({ "type": "enabled", "budget_tokens": max_tokens - 1 });
            body.extend((max_tokens > LEAST_THINKING).then(|| ("thinking".to_owned(), less)));
        }
        body.extend([("model".to_owned(), name.into()), ("max_tokens".to_owned(), max_tokens.into())]);
        body
    }
}

fn pick(from: &mut JsonObject, names: &[&str]) -> JsonObject {
    names.iter().filter_map(|name| from.remove_entry(*name)).collect()
}

/// One that the agent runs itself.
fn own_tool(tool: Value) -> Option<Value> {
    let Value::Object(mut tool) = tool else { return None };
    drop_remote_references(tool.get_mut("input_schema")?);
    let is_own = tool.get("type").is_none_or(|kind| kind.is_null() || kind == "custom");
    is_own.then(|| pick(&mut tool, &["name", "description", "input_schema", "cache_control"]).into())
}

/// A server that constrains its output by a schema may fetch what that refers to.
fn drop_remote_references(schema: &mut Value) {
    match schema {
        Value::Object(members) => {
            let is_reference = |name: &str| ["$ref", "$dynamicRef", "$recursiveRef", "$id", "$schema"].contains(&name);
            members.retain(|name, value| !is_reference(name) || value.as_str().is_none_or(|to| to.starts_with('#')));
            members.values_mut().for_each(drop_remote_references);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_remote_references),
        _ => {}
    }
}

fn cleaned(content: Value, images: &mut Images) -> Value {
    match content {
        Value::Array(blocks) => blocks.into_iter().map(|block| cleaned_block(block, images)).collect(),
        Value::String(_) => content,
        _ => "".into(),
    }
}

fn cleaned_block(block: Value, images: &mut Images) -> Value {
    let removed =
        || json!({ "type": "text", "text": "[Removed: only text, tool calls and inline images are passed on.]" });
    let Value::Object(mut block) = block else { return removed() };
    let mut kept = pick(&mut block, &["type", "cache_control"]);
    match kept.get("type").and_then(Value::as_str).unwrap_or_default() {
        "text" => kept.extend(pick(&mut block, &["text"])),
        "thinking" => kept.extend(pick(&mut block, &["thinking", "signature"])),
        "redacted_thinking" => kept.extend(pick(&mut block, &["data"])),
        "tool_use" => kept.extend(pick(&mut block, &["id", "name", "input"])),
        "tool_result" => {
            kept.extend(pick(&mut block, &["tool_use_id", "is_error"]));
            kept.extend(block.remove("content").map(|content| ("content".to_owned(), cleaned(content, images))));
        }
        "image" => {
            let source = block.remove("source").unwrap_or_default();
            let kind = ["image/png", "image/jpeg", "image/gif", "image/webp"]
                .into_iter()
                .find(|kind| source["media_type"] == *kind);
            let is_base64 =
                |data: &&str| data.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
            let data = source["data"].as_str().filter(is_base64).filter(|_| source["type"] == "base64");
            let Some((kind, data)) = kind.zip(data) else { return removed() };
            (images.count, images.bytes) = (images.count + 1, images.bytes + data.len() as u64);
            kept.insert("source".to_owned(), json!({ "type": "base64", "media_type": kind, "data": data }));
        }
        _ => return removed(),
    }
    kept.into()
}
