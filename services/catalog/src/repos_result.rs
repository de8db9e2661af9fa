//! The results of the delegation tools: agentbox's fields, beside the envelope's.
//!
//! On the bus they travel in `data.result`. A reply that has one is an ordinary result, as all of agentbox's are, so it
//! is no tool error even if it failed.

use serde_json::{Value, json};
use toolyard_proto::v1::ModelReply;

use crate::{Envelope, Failure, JsonObject, Reply, object, schema};

const RESULT: &str = "result";

pub fn with_fields(mut reply: Reply, fields: JsonObject) -> Reply {
    reply.data.insert(RESULT.to_owned(), fields.into());
    reply
}

pub fn refusal(failure: Failure) -> Reply {
    let fields = object! { "error": failure.message };
    with_fields(failure.into(), fields)
}

pub fn envelope(mut reply: Reply) -> Envelope {
    let (is_error, fields) = match reply.data.shift_remove(RESULT) {
        Some(Value::Object(fields)) => (false, fields),
        _ => (true, object! { "error": reply.summary }),
    };
    let mut members = reply.into_members();
    members.extend(fields);
    let structured = Value::Object(members);
    Envelope { text: structured.to_string(), structured, is_error }
}

pub(crate) fn output_schema() -> JsonObject {
    let mut schema = schema::output_schema();
    schema["properties"]["error"] = json!({ "type": "string" });
    schema["additionalProperties"] = true.into();
    schema
}

/// An error of the model gateway, as the Messages API gives one.
pub fn model_error(status: u16, message: &str) -> ModelReply {
    let kind = match status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        400..500 => "invalid_request_error",
        529 => "overloaded_error",
        _ => "api_error",
    };
    model_json(status, &json!({ "type": "error", "error": { "type": kind, "message": message } }))
}

pub fn model_json(status: u16, body: &Value) -> ModelReply {
    let headers = [("content-type".to_owned(), "application/json".to_owned())].into();
    ModelReply { status: status.into(), headers, body: body.to_string().into(), rest: None }
}
