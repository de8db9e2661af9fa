//! A stream of Chat Completions chunks as the Messages API's events.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::openai::{arguments, call_id, empty_message, items, stop_reason, usage};

#[derive(Default)]
pub struct Translator {
    has_begun: bool,
    has_text: bool,
    /// The pieces of several calls can be mixed, while blocks must come whole, so calls are kept until the end.
    calls: BTreeMap<u64, Call>,
    finish_reason: Option<String>,
    usage: Value,
}

#[derive(Default)]
struct Call {
    id: String,
    name: String,
    arguments: String,
}

impl Translator {
    /// `None` is the end of the connection.
    pub fn read(&mut self, data: Option<&str>) -> Vec<Value> {
        let Some(data) = data.filter(|data| data.trim() != "[DONE]") else { return self.finish() };
        let Ok(chunk) = serde_json::from_str::<Value>(data) else { return Vec::new() };
        if let Some(error) = chunk.get("error").filter(|error| !error.is_null()) {
            return vec![
                json!({ "type": "error", "error": { "message": error["message"].as_str().or(error.as_str()) } }),
            ];
        }
        let (choice, mut events) = (&chunk["choices"][0], Vec::new());
        if !std::mem::replace(&mut self.has_begun, true) {
            events.push(json!({ "type": "message_start", "message": empty_message(&chunk) }));
        }
        let said = [&choice["delta"]["content"], &choice["delta"]["refusal"]].into_iter().filter_map(Value::as_str);
        for text in said.filter(|text| !text.is_empty()) {
            if !std::mem::replace(&mut self.has_text, true) {
                events.push(json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }));
            }
            events.push(
                json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": text } }),
            );
        }
        let mut unseen_bytes = ["reasoning_content", "reasoning"]
            .iter()
            .find_map(|name| choice["delta"][name].as_str())
            .map_or(0, str::len);
        for piece in items(&choice["delta"]["tool_calls"]) {
            // With no index, a piece that has a name begins a call.
            let is_named = piece["function"]["name"].as_str().is_some_and(|name| !name.is_empty());
            let count = self.calls.len();
            let index = piece["index"].as_u64().unwrap_or((count + usize::from(is_named)) as u64);
            let call = self
                .calls
                .entry(index)
                .or_insert_with(|| Call { id: call_id(piece, &chunk["id"], count), ..Call::default() });
            if call.name.is_empty() {
                call.name.push_str(piece["function"]["name"].as_str().unwrap_or_default());
            }
            let more = piece["function"]["arguments"].as_str().unwrap_or_default();
            call.arguments.push_str(more);
            unseen_bytes += more.len();
        }
        // It keeps the harness waiting, and tells the meter what a broken stream would have cost.
        events.extend((unseen_bytes > 0).then(|| json!({ "type": "ping", "unseen_bytes": unseen_bytes })));
        self.finish_reason = choice["finish_reason"].as_str().map(String::from).or(self.finish_reason.take());
        if chunk["usage"].is_object() {
            self.usage = chunk["usage"].clone();
        }
        events
    }

    /// Nothing, if the stream was cut short.
    fn finish(&mut self) -> Vec<Value> {
        let Some(finish_reason) = self.finish_reason.take() else { return Vec::new() };
        let mut events = Vec::from_iter(self.has_text.then(|| json!({ "type": "content_block_stop", "index": 0 })));
        for (call, index) in self.calls.values().zip(usize::from(self.has_text)..) {
            let block = json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": {} });
            let delta = json!({ "type": "input_json_delta", "partial_json": Value::Object(arguments(&call.arguments)).to_string() });
            events.extend([
                json!({ "type": "content_block_start", "index": index, "content_block": block }),
                json!({ "type": "content_block_delta", "index": index, "delta": delta }),
                json!({ "type": "content_block_stop", "index": index }),
            ]);
        }
        let delta =
            json!({ "stop_reason": stop_reason(&finish_reason, !self.calls.is_empty()), "stop_sequence": null });
        events.push(json!({ "type": "message_delta", "delta": delta, "usage": usage(&self.usage) }));
        events.push(json!({ "type": "message_stop" }));
        events
    }
}
