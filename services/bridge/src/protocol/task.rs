//! `devbridge/task-v1`.

use serde_json::{Value, json};
use toolyard_common::settings::bridge::is_repository;

use super::plan::Plan;
use super::{Parsed, at_most, envelope, is_token, require};
use crate::sha256;

const PROTOCOL: &str = "devbridge/task-v1";
const FORBIDDEN: [&str; 7] = ["command", "shell", "cwd", "localPath", "executable", "environment", "credentials"];

#[derive(Debug, Default)]
pub struct Task {
    pub revision: String,
    pub content_sha256: String,
    pub repository: String,
    pub instructions: String,
    pub capabilities: Vec<String>,
    pub preferred_tool: Option<String>,
    pub plan: Option<Plan>,
    pub summary: Option<String>,
    pub constraints: Vec<String>,
    pub handoff: Option<String>,
}

pub fn run_id(issue: i64, revision: &str) -> String {
    format!("pp-{issue}-{}", &revision[..16])
}

impl Task {
    pub fn parse(body: &str) -> Parsed<Self> {
        let given = envelope(body, "devbridge-task", PROTOCOL)?;
        if let Some(key) = FORBIDDEN.into_iter().find(|key| given.get(key).is_some()) {
            return Err(format!(
                "A task cannot have the key \"{key}\". It says what to do, and the operator says how."
            ));
        }
        let repository = given["target"]["repository"].as_str().filter(|name| is_repository(name));
        let repository = repository.ok_or("target.repository must be a repository's OWNER/NAME.")?;
        let instructions = text(&given["instructions"], "instructions", 48_000)?.unwrap_or_default();
        require(!instructions.trim().is_empty(), || "instructions must say what to do.".to_owned())?;

        let asked = texts(&given["requestedCapabilities"], "requestedCapabilities")?;
        let is_capability = |token: &String| is_token(token, 80, "_.:+-") && token.starts_with(char::is_alphanumeric);
        require(asked.len() <= 32 && asked.iter().all(is_capability), || {
            "requestedCapabilities has up to 32 tokens, such as \"profile:linux\".".to_owned()
        })?;
        let firsts = asked.iter().enumerate().filter(|(place, token)| !asked[..*place].contains(token));
        let capabilities: Vec<_> = firsts.map(|(_, token)| token.clone()).collect();

        let preferred_tool = text(&given["preferredTool"], "preferredTool", 128)?;
        require(preferred_tool.iter().all(|name| is_token(name, 128, "_.-")), || {
            "preferredTool has only letters, digits, dots, dashes and underscores.".to_owned()
        })?;
        let plan = Some(&given["controllerPlan"]).filter(|plan| !plan.is_null()).map(Plan::parse).transpose()?;
        require(plan.is_none() || preferred_tool.is_none(), || {
            "Give controllerPlan or preferredTool, not both.".to_owned()
        })?;

        let context = &given["context"];
        require(context.is_null() || context.is_object(), || "context must be an object.".to_owned())?;
        at_most("context", &context.to_string(), 32_000)?;

        // Controllers work this out too, so neither the keys nor their order may change.
        let content_sha256 = sha256(body);
        let whole = json!({ "contentSha256": content_sha256, "envelope": {
            "protocol": PROTOCOL,
            "target": { "repository": repository },
            "instructions": instructions,
            "requestedCapabilities": capabilities,
            "preferredTool": preferred_tool,
            "controllerPlan": given["controllerPlan"],
            "context": context,
        } });
        Ok(Self {
            revision: sha256(whole.to_string()),
            repository: repository.to_owned(),
            summary: text(&context["summary"], "context.summary", usize::MAX)?,
            constraints: texts(&context["constraints"], "context.constraints")?,
            handoff: text(&context["handoff"], "context.handoff", 16_000)?,
            content_sha256,
            instructions,
            capabilities,
            preferred_tool,
            plan,
        })
    }
}

fn text(value: &Value, what: &str, limit: usize) -> Parsed<Option<String>> {
    match value {
        Value::Null => Ok(None),
        Value::String(text) => at_most(what, text, limit).map(|()| Some(text.clone())),
        _ => Err(format!("{what} must be a string.")),
    }
}

fn texts(value: &Value, what: &str) -> Parsed<Vec<String>> {
    let list = serde_json::from_value::<Option<_>>(value.clone());
    list.map(Option::unwrap_or_default).map_err(|_| format!("{what} must be a list of strings."))
}
