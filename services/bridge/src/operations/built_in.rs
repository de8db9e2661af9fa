//! The operations that every installation has.

use std::time::Duration;

use serde_json::Value;

use super::{Work, project_path, word};
use crate::protocol::{Parsed, is_token, require};

/// With their parameters.
pub const ALL: [(&str, &[&str]); 7] = [
    ("node.syntax-check", &["path"]),
    ("node.test", &["paths"]),
    ("toolchain.probe", &["name"]),
    ("setup.status", &[]),
    ("cmake.configure", &["buildId", "sourcePath", "buildType", "generator", "architecture"]),
    ("cmake.build", &["buildId", "config", "target"]),
    ("ctest.run", &["buildId", "config"]),
];

const TOOLCHAINS: [&str; 16] = [
    "node", "npm", "cmake", "ctest", "ninja", "make", "cc", "c++", "gcc", "g++", "clang", "python3", "cargo", "rustc",
    "java", "git",
];
const BUILD_TYPES: [&str; 4] = ["Debug", "Release", "RelWithDebInfo", "MinSizeRel"];

const PROBE: &str = r#"command -v "$0" > /dev/null || { echo "$0 is not installed" >&2; exit 127; }
printf '{"name":"%s","available":true,"version":"%s"}\n' "$0" "$("$0" --version 2>&1 | head -n 1 | tr -cd 'A-Za-z0-9 ._()+-')""#;

/// `None` if there is no such operation.
pub fn work(operation: &str, params: &Value) -> Parsed<Option<Work>> {
    let Some((_, known)) = ALL.iter().find(|(name, _)| *name == operation) else { return Ok(None) };
    for name in params.as_object().into_iter().flat_map(|params| params.keys()) {
        require(known.contains(&name.as_str()), || format!("Its only parameters are {known:?}."))?;
    }
    let params = Params(params);
    let (words, seconds, mebibytes) = match operation {
        "setup.status" => return Ok(Some(Work::SetupStatus)),
        "node.syntax-check" => (format!("node --check {}", project_path(params.needed("path")?)?), 60, 1),
        "node.test" => (format!("node --test {}", params.paths()?), 180, 1),
        "toolchain.probe" => {
            params.needed("name")?;
            (format!("sh -c {}{}", word(PROBE)?, params.choice("name", " ", &TOOLCHAINS)?), 60, 1)
        }
        "cmake.configure" => {
            let options = [
                params.choice("buildType", " -DCMAKE_BUILD_TYPE=", &BUILD_TYPES)?,
                params.name("generator", " -G ", " ")?,
                params.choice("architecture", " -A ", &["x64", "Win32", "ARM64"])?,
            ];
            (format!("cmake -S {} -B {}{}", params.source()?, params.build()?, options.concat()), 300, 2)
        }
        "cmake.build" => {
            let options =
                [params.choice("config", " --config ", &BUILD_TYPES)?, params.name("target", " --target ", "_.+-")?];
            (format!("cmake --build {}{}", params.build()?, options.concat()), 600, 2)
        }
        _ => {
            let config = params.choice("config", " -C ", &BUILD_TYPES)?;
            (format!("ctest --test-dir {} --output-on-failure{config}", params.build()?), 600, 2)
        }
    };
    let (line, timeout) = (format!("exec {words}"), Duration::from_secs(seconds));
    Ok(Some(Work::Command { line, timeout, max_output_bytes: mebibytes << 20 }))
}

/// Each method gives a part of a shell line.
struct Params<'a>(&'a Value);

impl Params<'_> {
    fn text(&self, name: &str) -> Parsed<Option<&str>> {
        let given = Some(&self.0[name]).filter(|value| !value.is_null());
        given.map(|value| value.as_str().ok_or_else(|| format!("{name} must be a string."))).transpose()
    }

    fn needed(&self, name: &str) -> Parsed<&str> {
        self.text(name)?.ok_or_else(|| format!("It needs {name}."))
    }

    fn choice(&self, name: &str, before: &str, choices: &[&str]) -> Parsed<String> {
        let Some(value) = self.text(name)? else { return Ok(String::new()) };
        require(choices.contains(&value), || format!("{name} must be one of {}.", choices.join(", ")))?;
        Ok(format!("{before}{}", word(value)?))
    }

    fn name(&self, name: &str, before: &str, more: &str) -> Parsed<String> {
        let Some(value) = self.text(name)? else { return Ok(String::new()) };
        require(is_token(value, 120, more) && !value.starts_with(['-', '.']), || {
            format!("{name} must be a plain name.")
        })?;
        Ok(format!("{before}{}", word(value)?))
    }

    /// Outside the checkout.
    fn build(&self) -> Parsed<String> {
        self.needed("buildId")?;
        self.name("buildId", "\"$HOME\"/build/", "_.-")
    }

    fn source(&self) -> Parsed<String> {
        let list = self.text("sourcePath")?.unwrap_or("CMakeLists.txt");
        match list.strip_suffix("/CMakeLists.txt") {
            _ if list == "CMakeLists.txt" => Ok(".".to_owned()),
            folder => project_path(folder.unwrap_or(list)),
        }
    }

    fn paths(&self) -> Parsed<String> {
        let paths: Vec<String> = serde_json::from_value(self.0["paths"].clone()).unwrap_or_default();
        require((1..=32).contains(&paths.len()), || "paths must be a list of 1 to 32 paths.".to_owned())?;
        Ok(paths.iter().map(|path| project_path(path)).collect::<Parsed<Vec<_>>>()?.join(" "))
    }
}
