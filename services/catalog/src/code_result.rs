//! The result of `execute_sandboxed_code`: Codebox's fields, beside the envelope's.
//!
//! On the bus they travel in `data`. A reply that has `success` there is one of the cases that Codebox answers with an
//! ordinary result, so it is no tool error even if it failed.

use serde_json::{Value, json};

use crate::{Envelope, Failure, JsonObject, Reply, excerpt, object, schema};

const OWN_FIELDS: [&str; 6] = ["success", "exit_code", "timed_out", "oom_killed", "error", "artifacts_tar"];

/// How most of Codebox's errors begin.
pub const FAILED: &str = "execution failed:";

/// Other names that models use.
const SYNONYMS: &[(&str, &[&str])] = &[
    ("python", &["py", "python3"]),
    ("nodejs", &["node", "node.js", "js", "javascript"]),
    ("go", &["golang"]),
    ("cpp", &["c++", "cxx"]),
];

/// Which of the `offered` languages the caller means.
pub fn language<'a>(given: &str, offered: impl Iterator<Item = &'a String> + Clone) -> Option<&'a String> {
    let given = given.trim().to_lowercase();
    let usual = SYNONYMS.iter().find(|(_, synonyms)| synonyms.contains(&given.as_str())).map(|(name, _)| *name);
    offered
        .clone()
        .find(|name| **name == given)
        .or_else(|| offered.into_iter().find(|name| Some(name.as_str()) == usual))
}

pub fn unknown_language(given: &str, offered: &[&str]) -> Reply {
    let failure = Failure::new(crate::Code::UnknownLanguage, format!("The languages are: {}.", offered.join(", ")));
    not_run(&format!("invalid language: {}.", excerpt(given, 63)), failure, 0)
}

/// `lead` and `exit_code` are what Codebox gives in the same case.
pub fn not_run(lead: &str, failure: Failure, exit_code: i32) -> Reply {
    let error = format!("{lead} {}", failure.message);
    let mut reply = Reply::from(failure);
    reply.data.extend(object! { "success": false, "exit_code": exit_code, "error": error });
    reply
}

pub fn envelope(mut reply: Reply) -> Envelope {
    let is_error = !reply.data.contains_key("success");
    let mut members = object! { "success": false, "exit_code": 1, "timed_out": false, "oom_killed": false, "stdout": "", "stderr": "" };
    members.extend(is_error.then(|| ("error".to_owned(), reply.summary.clone().into())));
    members.extend(OWN_FIELDS.iter().filter_map(|name| reply.data.shift_remove_entry(*name)));
    let artifacts = members.shift_remove_entry("artifacts_tar");
    // Last, so that a client that cuts long text keeps all the rest.
    members.extend(reply.into_members().into_iter().chain(artifacts));
    let structured = Value::Object(members);
    Envelope { text: structured.to_string(), structured, is_error }
}

pub(crate) fn output_schema() -> JsonObject {
    let mut schema = schema::output_schema();
    let types = ["boolean", "integer", "boolean", "boolean", "string", "string"];
    for (name, kind) in OWN_FIELDS.into_iter().zip(types) {
        schema["properties"][name] = json!({ "type": kind });
    }
    schema["required"] = json!(["success", "exit_code", "stdout", "stderr"]);
    schema
}
