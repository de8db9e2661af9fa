//! Checks arguments against a tool's schema. Callers are models, so whatever has one meaning is understood:
//! null or an empty value for an unused option, `"20"` for 20, a list inside a string.

use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use toolyard_proto::v1::ToolCall;

use crate::{Failure, JsonObject, excerpt, nearest};

/// Other programs' names for our arguments. A row applies to the tools that have the argument meant.
const OTHER_NAMES: &[(&str, &str, IfIgnored)] = &[
    ("cwd", "working_dir", IfIgnored::Harms),
    ("dir", "working_dir", IfIgnored::Harms),
    ("directory", "working_dir", IfIgnored::Harms),
    ("workdir", "working_dir", IfIgnored::Harms),
    ("workingDir", "working_dir", IfIgnored::Harms),
    ("working_directory", "working_dir", IfIgnored::Harms),
    ("mode", "append", IfIgnored::Harms),
    ("offset", "start_line", IfIgnored::WastesACall),
    ("limit", "max_lines", IfIgnored::WastesACall),
    ("include", "glob", IfIgnored::WastesACall),
];

#[derive(PartialEq)]
enum IfIgnored {
    /// It would run in the wrong folder, or overwrite a file.
    Harms,
    WastesACall,
}

/// Devbox's arguments for product offers, which are not provided, each with the value that asks for nothing.
const IDLE: &[(&str, &str)] = &[
    ("view", "\"evidence\""),
    ("offer_offset", "0"),
    ("offer_limit", "20"),
    ("primary_domains", "[]"),
    ("product_targets", "[]"),
];

#[derive(Debug)]
pub struct Checked {
    /// Of the right types, in range, and with defaults filled in.
    pub arguments: JsonObject,
    pub ignored: Ignored,
}

/// Unknown arguments that were left out.
#[derive(Debug, Default)]
pub struct Ignored {
    pub(crate) names: Vec<String>,
    /// Some of those names, each with the argument that was meant.
    pub(crate) meant: Vec<(&'static str, &'static str)>,
}

/// A call's arguments, for its handler.
pub fn arguments_of<T: DeserializeOwned>(call: &ToolCall) -> Result<T, Failure> {
    serde_json::from_slice(&call.arguments)
        .map_err(|error| Failure::invalid(format!("The arguments do not fit: {error}.")))
}

/// An object's schema, ready to check against.
pub(crate) struct Rules {
    properties: Vec<Property>,
}

struct Property {
    name: String,
    required: bool,
    keep_empty: bool,
    default: Option<Value>,
    rule: Rule,
}

struct Rule {
    kind: Kind,
    /// Bounds on a number, on a string's characters or on a list's items.
    least: Option<f64>,
    most: Option<f64>,
}

enum Kind {
    Text(Option<Regex>),
    Choice(Vec<String>),
    Integer,
    Number,
    Flag,
    List(Box<Rule>),
    Object(Rules),
    Anything,
}

impl Rules {
    pub fn of(schema: &JsonObject) -> Self {
        let required = schema.get("required").and_then(Value::as_array);
        let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        let properties = properties.map(|(name, schema)| Property {
            name: name.clone(),
            required: required.is_some_and(|names| names.iter().any(|required| required == name)),
            keep_empty: schema["x-keep-empty"] == true,
            default: schema.get("default").cloned(),
            rule: Rule::of(schema),
        });
        Self { properties: properties.collect() }
    }

    pub fn check(&self, given: JsonObject, strict: bool) -> Result<Checked, Failure> {
        self.check_at("", given, strict)
    }

    fn check_at(&self, prefix: &str, mut given: JsonObject, strict: bool) -> Result<Checked, Failure> {
        let mut arguments = JsonObject::new();
        let mut missing = None;
        for property in &self.properties {
            let path = format!("{prefix}{}", property.name);
            let value = match given.shift_remove(&property.name).filter(|value| !property.is_unused(value)) {
                Some(value) => Some(property.rule.check(&path, value)?),
                None => property.default.clone(),
            };
            if value.is_none() && property.required {
                missing = missing.or(Some((path, &property.rule)));
            }
            arguments.extend(value.map(|value| (property.name.clone(), value)));
        }
        let is_idle = |name: &str, value: &Value| {
            IDLE.iter().any(|(idle, json)| *idle == name && json.parse::<Value>().is_ok_and(|json| json == *value))
        };
        let unknown = given.iter().filter(|(name, value)| !value.is_null() && !is_idle(name, value));
        let ignored: Vec<_> = unknown.take(10).map(|(name, _)| format!("{prefix}{}", excerpt(name, 60))).collect();
        if let Some((path, rule)) = missing {
            let hint = ignored.first().map(|name| format!(" {}", self.unknown(name))).unwrap_or_default();
            return Err(refusal(&path, format!("`{path}` is required: {}.{hint}", rule.expectation())));
        }
        let has = |name: &str| self.properties.iter().any(|property| property.name == name);
        let known =
            OTHER_NAMES.iter().filter(|(stray, meant, _)| ignored.iter().any(|name| name == stray) && has(meant));
        if let Some((stray, meant, _)) = known.clone().find(|(.., if_ignored)| *if_ignored == IfIgnored::Harms) {
            return Err(refusal(stray, format!("`{stray}` is not an argument; did you mean `{meant}`?")));
        }
        let meant = known.map(|(stray, meant, _)| (*stray, *meant)).collect();
        match ignored.first() {
            Some(name) if strict => Err(refusal(name, self.unknown(name))),
            _ => Ok(Checked { arguments, ignored: Ignored { names: ignored, meant } }),
        }
    }

    fn unknown(&self, path: &str) -> String {
        let names = || self.properties.iter().map(|property| property.name.as_str());
        match nearest(path.rsplit('.').next().unwrap_or(path), names()).first() {
            Some(name) => format!("`{path}` is not an argument; did you mean `{name}`?"),
            None => {
                format!("`{path}` is not an argument; the arguments are {}.", names().collect::<Vec<_>>().join(", "))
            }
        }
    }
}

impl Property {
    fn is_unused(&self, value: &Value) -> bool {
        match (value, &self.rule.kind) {
            (Value::Null, Kind::Anything) => !self.required,
            (Value::Null, _) => true,
            _ if self.required => false,
            (Value::String(text), Kind::Text(_) | Kind::Anything) => text.is_empty() && !self.keep_empty,
            (Value::String(text), _) => matches!(text.trim(), "" | "null" | "None"),
            _ => false,
        }
    }
}

impl Rule {
    fn of(schema: &Value) -> Self {
        let kind = match (schema["type"].as_str(), schema["enum"].as_array()) {
            (_, Some(values)) => Kind::Choice(values.iter().filter_map(Value::as_str).map(String::from).collect()),
            (Some("string"), _) => Kind::Text(
                schema["pattern"]
                    .as_str()
                    .map(|pattern| Regex::new(pattern).expect("the patterns are constants, which the tests compile")),
            ),
            (Some("integer"), _) => Kind::Integer,
            (Some("number"), _) => Kind::Number,
            (Some("boolean"), _) => Kind::Flag,
            (Some("array"), _) => Kind::List(Box::new(Self::of(&schema["items"]))),
            (Some("object"), _) => schema.as_object().map_or(Kind::Anything, |schema| Kind::Object(Rules::of(schema))),
            _ => Kind::Anything,
        };
        let bound = |keywords: [&str; 3]| keywords.iter().find_map(|keyword| schema[keyword].as_f64());
        Self {
            kind,
            least: bound(["minimum", "minLength", "minItems"]),
            most: bound(["maximum", "maxLength", "maxItems"]),
        }
    }

    fn check(&self, path: &str, given: Value) -> Result<Value, Failure> {
        let wrong =
            |value: &Value| refusal(path, format!("`{path}` must be {}, not {}.", self.expectation(), describe(value)));
        let value = self.understand(&given).unwrap_or(given);
        let size = match (&self.kind, &value) {
            (Kind::Text(pattern), Value::String(text)) if pattern.as_ref().is_none_or(|p| p.is_match(text)) => {
                text.chars().count() as f64
            }
            (Kind::Choice(choices), Value::String(text)) if choices.contains(text) => 0.0,
            (Kind::Integer, Value::Number(number)) if !number.is_f64() => number.as_f64().unwrap_or(f64::MAX),
            (Kind::Number, Value::Number(number)) => number.as_f64().unwrap_or(f64::MAX),
            (Kind::List(_), Value::Array(items)) => items.len() as f64,
            (Kind::Flag, Value::Bool(_)) | (Kind::Object(_), Value::Object(_)) | (Kind::Anything, _) => 0.0,
            _ => return Err(wrong(&value)),
        };
        if self.least.is_some_and(|least| size < least) || self.most.is_some_and(|most| size > most) {
            return Err(wrong(&value));
        }
        match (&self.kind, value) {
            (Kind::List(rule), Value::Array(items)) => {
                let check = |(index, item)| match (&rule.kind, item) {
                    // `["-n", 5]`. A fraction is refused, since 1.10 would arrive as 1.1.
                    (Kind::Text(_), Value::Number(number)) if !number.is_f64() => Ok(number.to_string().into()),
                    (_, item) => rule.check(&format!("{path}[{index}]"), item),
                };
                items.into_iter().enumerate().map(check).collect()
            }
            (Kind::Object(rules), Value::Object(members)) => {
                Ok(rules.check_at(&format!("{path}."), members, true)?.arguments.into())
            }
            (_, value) => Ok(value),
        }
    }

    /// The value in the schema's type, if it came in another and has one meaning.
    fn understand(&self, given: &Value) -> Option<Value> {
        match (&self.kind, given) {
            (Kind::Choice(choices), Value::String(text)) => {
                let plain = |text: &str| text.trim().to_ascii_lowercase().replace('_', "-");
                choices.iter().find(|choice| plain(choice) == plain(text)).map(|choice| choice.as_str().into())
            }
            (Kind::Integer | Kind::Number, Value::String(text)) => {
                let number = Value::Number(text.trim().parse().ok()?);
                Some(self.understand(&number).unwrap_or(number))
            }
            (Kind::Integer, Value::Number(number)) if number.is_f64() => {
                let whole = number.as_f64().filter(|number| number.fract() == 0.0)?;
                format!("{whole:.0}").parse::<i64>().ok().map(Value::from)
            }
            (Kind::Flag, Value::String(_) | Value::Number(_)) => {
                match given.to_string().trim_matches(['"', ' ']).to_ascii_lowercase().as_str() {
                    "true" | "1" => Some(true.into()),
                    "false" | "0" => Some(false.into()),
                    _ => None,
                }
            }
            (Kind::List(_) | Kind::Object(_), Value::String(text)) if text.trim_start().starts_with(['[', '{']) => {
                let inner = serde_json::from_str(text).ok()?;
                Some(self.understand(&inner).unwrap_or(inner))
            }
            // With a space or a comma it could be one item or several.
            (Kind::List(_), Value::String(text)) if !text.contains(|c: char| c == ',' || c.is_whitespace()) => {
                Some(vec![given.clone()].into())
            }
            (Kind::List(rule), Value::Object(_)) if matches!(rule.kind, Kind::Object(_)) => {
                Some(vec![given.clone()].into())
            }
            _ => None,
        }
    }

    fn expectation(&self) -> String {
        let bounds = |unit: &str| match (self.least, self.most) {
            (Some(least), Some(most)) => format!(" of {least} to {most} {unit}"),
            (Some(least), None) => format!(" of {least} or more {unit}"),
            (None, Some(most)) => format!(" of at most {most} {unit}"),
            (None, None) => String::new(),
        };
        let range = match (self.least, self.most) {
            (Some(least), Some(most)) => format!(" from {least} to {most}"),
            (Some(least), None) => format!(" of {least} or more"),
            (None, Some(most)) => format!(" of at most {most}"),
            (None, None) => String::new(),
        };
        match &self.kind {
            Kind::Text(Some(pattern)) => format!("a string{} that matches {pattern}", bounds("characters")),
            Kind::Text(None) => format!("a string{}", bounds("characters")),
            Kind::Choice(choices) => format!("one of {}", choices.join(", ")),
            Kind::Integer => format!("a whole number{range}"),
            Kind::Number => format!("a number{range}"),
            Kind::Flag => "true or false".to_owned(),
            Kind::List(rule) => format!("an array{}, each item {}", bounds("items"), rule.expectation()),
            Kind::Object(rules) => {
                let names: Vec<_> = rules.properties.iter().map(|property| property.name.as_str()).collect();
                format!("an object with {}", names.join(", "))
            }
            Kind::Anything => "any JSON value".to_owned(),
        }
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::String(text) if text.len() > 80 => format!("a string of {} characters", text.chars().count()),
        Value::Array(items) => format!("an array of {} items", items.len()),
        Value::Object(_) => "an object".to_owned(),
        _ => value.to_string(),
    }
}

fn refusal(path: &str, message: String) -> Failure {
    Failure::invalid(message).with("argument", path)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Catalog, Limits};

    fn check(tool: &str, arguments: Value) -> Result<Checked, Failure> {
        Catalog::new(Limits::default()).get(tool).unwrap().check(arguments.as_object().unwrap().clone())
    }

    #[test]
    fn what_has_one_meaning_is_understood() {
        for (name, given, understood) in [
            ("timeout_seconds", json!("20"), json!(20)),
            ("timeout_seconds", json!(20.0), json!(20)),
            ("timeout_seconds", json!(" 2e1 "), json!(20)),
            ("timeout_seconds", json!(""), json!(null)),
            ("timeout_seconds", json!("null"), json!(null)),
            ("working_dir", json!(null), json!(null)),
            ("working_dir", json!(""), json!(null)),
            ("working_dir", json!("null"), json!("null")),
            ("output_mode", json!("HEAD"), json!("head")),
            ("output_mode", json!(null), json!("tail")),
            ("args", json!("[\"a\", \"b c\"]"), json!(["a", "b c"])),
            ("args", json!("status"), json!(["status"])),
            ("args", json!(["-n", 5, ""]), json!(["-n", "5", ""])),
            ("args", json!(""), json!([])),
        ] {
            let checked = check("devbox_run_program", json!({ "program": "git", name: given })).unwrap();
            assert_eq!(checked.arguments.get(name).unwrap_or(&Value::Null), &understood, "{name}: {given}");
        }
        let edit =
            json!({ "path": "a", "edits": "{\"old_text\": \"a\", \"new_text\": \"\", \"replace_all\": \"True\"}" });
        let edits = check("devbox_edit_file", edit).unwrap().arguments["edits"].clone();
        assert_eq!(edits, json!([{ "old_text": "a", "new_text": "", "replace_all": true }]));
    }

    #[test]
    fn the_rest_is_refused_with_the_name_and_the_accepted_values() {
        for (arguments, expected) in [
            (
                json!({ "program": "git", "timeout_seconds": "soon" }),
                "`timeout_seconds` must be a whole number from 1 to 86400",
            ),
            (json!({ "program": "git", "timeout_seconds": 0 }), "from 1 to 86400, not 0"),
            (json!({ "program": "git", "timeout_seconds": 1.5 }), "a whole number"),
            (json!({ "program": "git", "timeout_seconds": 1e300 }), "a whole number"),
            (json!({ "program": "git", "output_mode": "all" }), "one of head, tail, summary"),
            (json!({ "program": "git", "args": "status --short" }), "`args` must be an array"),
            (json!({ "program": "git", "args": [1.10] }), "`args[0]` must be a string"),
            (json!({ "program": 7 }), "`program` must be a string"),
            (json!({ "program": "" }), "1 or more characters"),
            (json!({ "programme": "git" }), "`program` is required"),
            (json!({ "programme": "git" }), "did you mean `program`?"),
        ] {
            let message = check("devbox_run_program", arguments).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn unknown_arguments_are_reported_and_only_strict_tools_refuse_them() {
        assert_eq!(
            check("devbox_exec", json!({ "command": "ls", "why": "/", "x": null })).unwrap().ignored.names,
            ["why"]
        );
        let meant =
            |tool| check(tool, json!({ "path": "a", "pattern": "a", "include": "*.rs" })).unwrap().ignored.meant;
        assert_eq!(meant("devbox_search_files"), [("include", "glob")]);
        assert_eq!(meant("devbox_read_file"), []);
        let edit = json!({ "path": "a", "edits": [{ "old_text": "a", "new_text": "b", "replaceAll": true }] });
        let message = check("devbox_edit_file", edit).unwrap_err().message;
        assert_eq!(message, "`edits[0].replaceAll` is not an argument; did you mean `replace_all`?");
        let fetch = |view| check("devbox_web_fetch", json!({ "urls": ["a"], "view": view, "offer_limit": 20 }));
        assert!(fetch("evidence").is_ok() && fetch("offers").is_err());
    }
}
