//! Codebox's `config.yaml`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;
use toml::{Table, Value};

use super::{Converted, read_yaml};

/// Toolyard has these without being told. Codebox has only those that its file lists.
const SHIPPED_LANGUAGES: [&str; 4] = ["python", "nodejs", "go", "cpp"];

/// Folders that are a cache at any depth.
const CACHES: [&str; 2] = ["__pycache__/", "node_modules/"];

/// Codebox's own file drops these, which are as often a project's source.
const OFTEN_SOURCE: [&str; 5] = ["pkg/", "lib/", "bin/", "go.mod", "go.sum"];

type Unknown = BTreeMap<String, Json>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    server: Option<Json>,
    logging: Option<Json>,
    sandbox: Option<Sandbox>,
    languages: Option<BTreeMap<String, Option<Language>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Sandbox {
    backend: Option<String>,
    enable_local_backend: Option<bool>,
    network_enabled: Option<bool>,
    timeout_sec: Option<String>,
    memory_mb: Option<String>,
    max_artifact_size_mb: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Language {
    image: Option<String>,
    prefix_code: Option<String>,
    postfix_code: Option<String>,
    environment: Option<BTreeMap<String, Option<String>>>,
    exclude_patterns: Option<Vec<String>>,
    build_cmd: Option<String>,
    run_cmd: Option<String>,
}

pub fn convert(yaml: &str) -> Converted {
    let (config, all): (Config, Unknown) = (read_yaml(yaml)?, read_yaml(yaml)?);
    ensure!(
        config.sandbox.is_some() || config.languages.is_some(),
        "it has neither `sandbox` nor `languages`, so it is not Codebox's"
    );
    let mut notes: Vec<_> =
        unknown_keys(&all).map(|key| format!("{key} is not a key of Codebox's, and is left out")).collect();
    if config.server.is_some() || config.logging.is_some() {
        notes.push(
            "server and logging are settings here: PORT, TOOLYARD_LOG, and `toolyard stdio` for that transport"
                .to_owned(),
        );
    }
    let code = code(config.sandbox.unwrap_or_default(), &mut notes)?;
    let mut languages = Table::new();
    for (name, given) in config.languages.unwrap_or_default() {
        let name = name.to_lowercase();
        languages.insert(name.clone(), language(&name, given.unwrap_or_default(), &mut notes).into());
    }
    if !languages.is_empty() {
        for name in SHIPPED_LANGUAGES {
            languages.entry(name).or_insert(toml::toml! { enabled = false }.into());
        }
    }
    Ok((Table::from_iter([("code".to_owned(), code.into()), ("languages".to_owned(), languages.into())]), notes))
}

fn unknown_keys(all: &Unknown) -> impl Iterator<Item = String> {
    let others = |prefix: String, table: Option<&Json>, known: &str| -> Vec<_> {
        let keys = table.and_then(Json::as_object).into_iter().flatten().map(|(key, _)| key);
        keys.filter(|key| !known.split(' ').any(|known| known == *key)).map(|key| format!("{prefix}.{key}")).collect()
    };
    let top = all.keys().filter(|key| !["server", "logging", "sandbox", "languages"].contains(&key.as_str())).cloned();
    let sandbox = others(
        "sandbox".to_owned(),
        all.get("sandbox"),
        "backend enable_local_backend network_enabled timeout_sec memory_mb max_artifact_size_mb",
    );
    let languages =
        all.get("languages").and_then(Json::as_object).into_iter().flatten().flat_map(move |(name, table)| {
            others(
                format!("languages.{name}"),
                Some(table),
                "image prefix_code postfix_code environment exclude_patterns build_cmd run_cmd",
            )
        });
    top.chain(sandbox).chain(languages)
}

fn code(given: Sandbox, notes: &mut Vec<String>) -> Result<Table> {
    let backend = match given.backend.as_deref().map(|name| name.trim().to_lowercase()).as_deref() {
        None | Some("docker" | "podman") => "container",
        Some("local") if given.enable_local_backend == Some(true) => {
            notes.push("code will run on the worker's host, and only for those who have the host scopes".to_owned());
            "host"
        }
        Some("local") => bail!("sandbox.backend is local, but sandbox.enable_local_backend is not true"),
        Some(other) => bail!("sandbox.backend must be docker, podman or local, not {other:?}"),
    };
    // As text, since Codebox also takes a number in quotes.
    let amount = |key: &str, text: &Option<String>| {
        let number = text.as_ref().map(|text| text.trim().parse().ok().filter(|number: &u32| *number > 0));
        number.map(|number| number.with_context(|| format!("sandbox.{key} must be a whole number above 0"))).transpose()
    };
    let (seconds, memory) = (amount("timeout_sec", &given.timeout_sec)?, amount("memory_mb", &given.memory_mb)?);
    let artifacts = amount("max_artifact_size_mb", &given.max_artifact_size_mb)?;
    if seconds > Some(45) {
        notes.push("a run also ends at TOOLYARD_DETACH_SECONDS (45), because clients hang up at about 60 s".to_owned());
    }
    let network = if given.network_enabled == Some(true) { "open" } else { "none" };
    let with_unit = |key: &str, amount: Option<u32>, unit: &str| {
        amount.map(|amount| (key.to_owned(), Value::from(format!("{amount}{unit}"))))
    };
    let mut sandbox = toml::toml! { backend = backend network = network };
    sandbox.extend(with_unit("memory", memory, "mb"));
    let limits = [with_unit("timeout", seconds, "s"), with_unit("max_artifacts", artifacts, "mb")];
    Ok(limits.into_iter().flatten().chain([("sandbox".to_owned(), sandbox.into())]).collect())
}

fn language(name: &str, given: Language, notes: &mut Vec<String>) -> Table {
    let mut note = |text: String| notes.push(format!("languages.{name}: {text}"));
    let present = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
    let mut table = Table::new();
    let mut set = |key: &str, value: Option<Value>| table.extend(value.map(|value| (key.to_owned(), value)));
    set("image", present(given.image).map(Value::from));
    let (build, run) = (present(given.build_cmd), present(given.run_cmd));
    if SHIPPED_LANGUAGES.contains(&name) {
        if build.is_some() || run.is_some() {
            note("build_cmd and run_cmd are left out, since Codebox never used them; `build` and `run` replace the commands".to_owned());
        }
    } else {
        // The file is taken to be the commands' first word that has an extension.
        let mut words = build
            .iter()
            .chain(&run)
            .flat_map(|command| command.split_whitespace())
            .map(|word| word.trim_start_matches("/workdir/").trim_start_matches("./"));
        let file = words
            .find(|word| word.contains('.') && word.starts_with(char::is_alphabetic) && !word.contains(['/', '=']))
            .map(String::from);
        match (&file, &run) {
            (Some(file), Some(_)) => {
                note(format!("Codebox could not run it. Its code is saved as {file}; change `file` if that is wrong"))
            }
            _ => note("it is off until it has `file` and `run`".to_owned()),
        }
        set("enabled", (file.is_none() || run.is_none()).then_some(false.into()));
        [("file", file), ("build", build), ("run", run)]
            .into_iter()
            .for_each(|(key, text)| set(key, text.map(Value::from)));
    }
    let hooks = [("prefix_code", present(given.prefix_code)), ("postfix_code", present(given.postfix_code))];
    if hooks.iter().any(|(_, code)| code.is_some()) {
        note("prefix_code and postfix_code are kept. If they are Codebox's own, delete them: they change what programs do".to_owned());
    }
    hooks.into_iter().for_each(|(key, code)| set(key, code.map(Value::from)));
    let variables = given
        .environment
        .map(|variables| variables.into_iter().map(|(name, value)| (name, value.unwrap_or_default().into())));
    set("env", variables.map(|variables| Table::from_iter(variables).into()));
    if let Some(patterns) = given.exclude_patterns {
        let (dropped, kept): (Vec<_>, Vec<_>) =
            patterns.into_iter().partition(|pattern| OFTEN_SOURCE.contains(&pattern.as_str()));
        if !dropped.is_empty() {
            note(format!("{} are no longer excluded, since they are often source", dropped.join(" ")));
        }
        set("exclude", Some(kept.iter().map(|pattern| anchored(pattern)).collect::<Vec<_>>().into()));
    }
    table
}

/// In Codebox every pattern matches at any depth. Here only caches and globs of file names do.
fn anchored(pattern: &str) -> String {
    let is_glob_of_files =
        pattern.contains(['*', '?', '[']) && !pattern.contains('/') && !pattern.starts_with(['!', '#']);
    if is_glob_of_files || CACHES.contains(&pattern) {
        pattern.to_owned()
    } else {
        format!("/{}", pattern.trim_start_matches("./").trim_start_matches('/'))
    }
}
