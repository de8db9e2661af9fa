//! The one table of tools. Schemas, validation, authorisation, routing and the reference page all come from it.
//! Beside it: the result envelope and the error codes, which every handler uses.

pub mod access;
pub mod args;
mod arguments;
pub mod capture;
mod classify;
pub mod code_result;
mod codes;
pub mod command;
pub mod command_result;
mod envelope;
#[cfg(test)]
mod fuzz;
mod reference;
pub mod repos_result;
mod schema;
mod scopes;
pub mod text;
mod tools;
mod twins;

pub use arguments::{Checked, Ignored, arguments_of};
pub use codes::Code;
pub use envelope::{Envelope, Failure, MAX_IMAGE_BYTES, Reply, image_type, output_report, timestamp};
pub use reference::reference_page;
pub use schema::{Catalog, Definition, Limits};
pub use scopes::{ALL_SCOPES, Scope, Scopes};
pub use tools::{Route, Tool, ToolId, Toolset};

pub type JsonObject = serde_json::Map<String, serde_json::Value>;

/// `json!` for the objects that results are made of.
#[macro_export]
macro_rules! object {
    ($($members:tt)*) => {
        match ::serde_json::json!({ $($members)* }) {
            ::serde_json::Value::Object(members) => members,
            _ => unreachable!("braces make an object"),
        }
    };
}

/// Up to three of `candidates` that `wanted` could be a slip for, the likeliest first.
pub fn nearest<'a>(wanted: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let wanted = excerpt(wanted, 255).to_lowercase();
    let mut scored: Vec<_> = candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&wanted, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness >= 0.75)
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.into_iter().take(3).map(|(_, candidate)| candidate).collect()
}

/// The start of `text`, with an ellipsis if there is more.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
