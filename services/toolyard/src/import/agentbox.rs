//! agentbox's `models.yaml`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value as Json};
use toml::{Table, Value};

use super::{Converted, read_yaml};

const BACKENDS: [&str; 4] = ["anthropic", "openai", "ollama", "vllm"];
const SAME_TEXTS: [&str; 5] = ["description", "endpoint", "model_name", "api_key_env", "token_param"];
const SAME_NUMBERS: [&str; 3] = ["max_agents", "token_budget", "max_output_tokens"];

/// How agentbox started a vLLM container.
const FOR_THE_CONTAINER: [&str; 7] = ["image", "entrypoint", "args", "env", "memory", "shm_size", "ipc_host"];

pub fn convert(yaml: &str) -> Converted {
    let (mut file, mut notes): (Map<String, Json>, _) = (read_yaml(yaml)?, Vec::new());
    let entries = match file.shift_remove("models") {
        Some(Json::Object(entries)) if !entries.is_empty() => entries,
        _ => bail!("it has no `models`, so it is not agentbox's"),
    };
    // Here the default would be the first by id, not by place.
    let default = file.shift_remove("default_model").as_ref().and_then(text).or_else(|| entries.keys().next().cloned());
    notes.extend(file.keys().map(|key| match key.as_str() {
        "paths" => "paths is left out: Toolyard does not start model servers".to_owned(),
        _ => format!("{key} is not a key of agentbox's, and is left out"),
    }));
    let mut models = Table::new();
    for (id, entry) in entries {
        let Json::Object(entry) = entry else { bail!("models.{id} must have keys, such as `backend`") };
        let model = model(entry, &mut |note| notes.push(format!("models.{id}: {note}")));
        models.insert(id.clone(), model.with_context(|| format!("models.{id}"))?.into());
    }
    let delegation = Table::from_iter(default.map(|id| ("default_model".to_owned(), id.into())));
    Ok((Table::from_iter([("delegation".to_owned(), delegation.into()), ("models".to_owned(), models.into())]), notes))
}

fn model(mut entry: Map<String, Json>, note: &mut dyn FnMut(String)) -> Result<Table> {
    entry.retain(|_, value| !value.is_null());
    let mut table = Table::new();
    let backend = entry.shift_remove("backend").as_ref().and_then(text).unwrap_or_default().trim().to_lowercase();
    ensure!(BACKENDS.contains(&backend.as_str()), "`backend` must be one of {}, not {backend:?}", BACKENDS.join(", "));
    table.insert("backend".to_owned(), backend.as_str().into());
    if backend == "vllm" {
        let port = number(&entry.shift_remove("port").context("give `port`")?).context("port")?;
        table.insert("endpoint".to_owned(), format!("http://127.0.0.1:{port}").into());
        table.extend(served_name(entry.get("args")).map(|name| ("model_name".to_owned(), name.into())));
        entry.retain(|key, _| !FOR_THE_CONTAINER.contains(&key.as_str()));
        note(format!(
            "start vLLM yourself, with its image and args. `endpoint` expects it on this machine's port {port}"
        ));
    }
    for (key, value) in entry {
        let as_text = || text(&value).with_context(|| format!("{key} must be text"));
        let (name, converted): (_, Value) = match key.as_str() {
            "ollama_model" => ("model_name", as_text()?.into()),
            "load_timeout_s" => ("load_timeout", format!("{}s", number(&value).context(key.clone())?).into()),
            name if SAME_TEXTS.contains(&name) => (name, as_text()?.into()),
            name if SAME_NUMBERS.contains(&name) => (name, number(&value).context(key.clone())?.into()),
            name @ ("drop_params" | "extra_body") => (
                name,
                Value::try_from(&value).ok().with_context(|| format!("{key} has a null, which TOML cannot hold"))?,
            ),
            // It follows from the back end.
            "remote" => continue,
            _ => bail!("{key} is not a key of agentbox's"),
        };
        table.insert(name.to_owned(), converted);
    }
    Ok(table)
}

fn served_name(args: Option<&Json>) -> Option<String> {
    let args: Vec<_> = args?.as_array()?.iter().filter_map(text).collect();
    let mut words = args.iter().flat_map(|arg| arg.splitn(2, '='));
    words.find(|word| *word == "--served-model-name").and_then(|_| words.next()).map(String::from)
}

/// YAML reads an id such as 4.1 as a number.
fn text(value: &Json) -> Option<String> {
    value.as_str().map(String::from).or_else(|| value.as_number().map(ToString::to_string))
}

fn number(value: &Json) -> Result<i64> {
    let number = text(value).and_then(|text| text.trim().replace('_', "").parse().ok());
    number.filter(|number| *number > 0).context("it must be a whole number above 0")
}
