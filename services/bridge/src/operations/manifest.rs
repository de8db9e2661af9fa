//! `devbridge/local-operation-manifest-v1`: an operation that the operator adds.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolyard_catalog::JsonObject;

use super::{Work, project_path, word};
use crate::protocol::plan::FORBIDDEN;
use crate::protocol::{Parsed, has_protocol, is_token, require, shaped};

pub const PROTOCOL: &str = "devbridge/local-operation-manifest-v1";

const MAX_VALUE_BYTES: usize = 4096;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Manifest {
    #[serde(rename = "protocol")]
    _protocol: String,
    #[serde(rename = "source")]
    _source: Option<Value>,
    pub operation: String,
    executable: String,
    #[serde(default)]
    arguments: Vec<Argument>,
    timeout_ms: Option<u64>,
    max_output_bytes: Option<usize>,
    #[serde(default)]
    require_any_parameter: bool,
}

/// What is serialised goes into the inventory.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Argument {
    kind: Kind,
    #[serde(skip_serializing)]
    value: Option<String>,
    #[serde(skip_serializing)]
    flag: Option<String>,
    param: Option<String>,
    #[serde(default)]
    required: bool,
    #[serde(default)]
    repeat: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_items: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_type: Option<ValueType>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    values: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Literal,
    Flag,
    Option,
    Positional,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum ValueType {
    String,
    ProjectPath,
    Integer,
    Enum,
}

impl Manifest {
    pub fn parse(given: &Value) -> Parsed<Self> {
        has_protocol(given, "A manifest", PROTOCOL)?;
        let it: Self = shaped(given, "The manifest")?;
        let names: Vec<_> = it.arguments.iter().filter_map(|argument| argument.param.as_ref()).collect();
        let rules = [
            (
                it.operation.strip_prefix("tool.").is_some_and(|name| is_token(name, 75, "_.-")),
                "operation must be tool.NAME.",
            ),
            (!it.executable.trim().is_empty() && !it.executable.starts_with('-'), "executable must name a program."),
            (it.arguments.len() <= 64, "There are at most 64 arguments."),
            (it.timeout_ms.is_none_or(|limit| (1..=900_000).contains(&limit)), "timeoutMs is from 1 to 900000."),
            (
                it.max_output_bytes.is_none_or(|limit| (1..=4 << 20).contains(&limit)),
                "maxOutputBytes is from 1 to 4194304.",
            ),
            (
                names.iter().enumerate().all(|(place, name)| !names[..place].contains(name)),
                "Two arguments have one param.",
            ),
        ];
        rules.into_iter().try_for_each(|(holds, fault)| require(holds, || fault.to_owned()))?;
        for (place, argument) in it.arguments.iter().enumerate() {
            argument.check().map_err(|fault| format!("arguments[{place}]: {fault}"))?;
        }
        Ok(it)
    }

    pub fn parameters(&self) -> Value {
        let named = self.arguments.iter().filter(|argument| argument.param.is_some());
        named.filter_map(|argument| serde_json::to_value(argument).ok()).collect()
    }

    pub fn work(&self, params: &JsonObject) -> Parsed<Work> {
        let known: Vec<_> = self.arguments.iter().filter_map(|argument| argument.param.as_ref()).collect();
        require(params.keys().all(|name| known.contains(&name)), || format!("Its only parameters are {known:?}."))?;
        let (mut words, mut has_any) = (vec!["exec".to_owned(), word(&self.executable)?], false);
        for argument in &self.arguments {
            let more = argument.words(params)?;
            has_any |= argument.kind != Kind::Literal && !more.is_empty();
            words.extend(more);
        }
        require(has_any || !self.require_any_parameter, || format!("It needs one of {known:?}."))?;
        Ok(Work::Command {
            line: words.join(" "),
            timeout: Duration::from_millis(self.timeout_ms.unwrap_or(120_000)),
            max_output_bytes: self.max_output_bytes.unwrap_or(1 << 20),
        })
    }
}

impl Argument {
    fn check(&self) -> Parsed<()> {
        let is_usable = |name: &String| is_token(name, 80, "_-") && !FORBIDDEN.split(' ').any(|key| key == name);
        let is_a_literal = self.kind == Kind::Literal;
        let rules = [
            (
                self.value.is_some() == is_a_literal && self.param.is_none() == is_a_literal,
                "A literal has a value, and the others a param.",
            ),
            (
                self.flag.is_some() == matches!(self.kind, Kind::Flag | Kind::Option),
                "A flag and an option have a flag, and the others none.",
            ),
            (self.param.iter().all(is_usable), "param must be a plain name, and not a key that plans cannot have."),
            (self.max_items.is_none_or(|most| (1..=32).contains(&most)), "maxItems is from 1 to 32."),
            (
                self.values.is_empty() != (self.value_type == Some(ValueType::Enum)),
                "An enum has values, and the others none.",
            ),
        ];
        rules.into_iter().try_for_each(|(holds, fault)| require(holds, || fault.to_owned()))
    }

    fn words(&self, params: &JsonObject) -> Parsed<Vec<String>> {
        let Some(name) = &self.param else { return self.value.iter().map(|value| word(value)).collect() };
        let (flag, most) = (self.flag.as_deref().map(word).transpose()?, self.max_items.unwrap_or(16));
        let values = match (self.kind, params.get(name).unwrap_or(&Value::Null)) {
            (_, Value::Null) => &[],
            (Kind::Flag, Value::Bool(is_set)) => return Ok(flag.into_iter().filter(|_| *is_set).collect()),
            (Kind::Flag, _) => return Err(format!("{name} must be true or false.")),
            (_, Value::Array(items)) if self.repeat => &items[..],
            (_, one) => std::slice::from_ref(one),
        };
        require(!self.required || !values.is_empty(), || format!("It needs {name}."))?;
        require(values.len() <= most, || format!("{name} has at most {most} items."))?;
        let mut words = Vec::new();
        for value in values {
            words.extend(
                flag.clone().into_iter().chain([self.word(value).map_err(|fault| format!("{name}: {fault}"))?]),
            );
        }
        Ok(words)
    }

    fn word(&self, value: &Value) -> Parsed<String> {
        let text = || value.as_str().ok_or("It must be a string.");
        match self.value_type.unwrap_or(ValueType::String) {
            ValueType::Integer => Ok(value.as_u64().ok_or("It must be a whole number, 0 or more.")?.to_string()),
            ValueType::ProjectPath => project_path(text()?),
            ValueType::Enum if self.values.iter().any(|known| value == known) => word(text()?),
            ValueType::Enum => Err(format!("It must be one of {}.", self.values.join(", "))),
            ValueType::String => {
                let text = text()?;
                let escapes = text.starts_with(['-', '/', '\\']) || text.split(['/', '\\']).any(|part| part == "..");
                require(!escapes && text.len() <= MAX_VALUE_BYTES, || {
                    format!(
                        "It has up to {MAX_VALUE_BYTES} bytes, and cannot begin with a dash, be absolute or have \"..\" in it."
                    )
                })?;
                word(text)
            }
        }
    }
}
