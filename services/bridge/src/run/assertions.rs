//! Whether a plan's assertions hold. Each is tested as soon as it can be, so that a failure skips the operations after it.

use serde_json::Value;
use toolyard_catalog::excerpt;
use toolyard_proto::v1::{EntryKind, TreeEntry};

use super::children::Output;
use super::state::Test;
use crate::protocol::plan::{Assertion, Stream};

/// The first that fails of those that are decided by the last of `tests`, whose stdout and stderr are `outputs`.
pub fn after_operation(assertions: &[Assertion], tests: &[Test], outputs: &[Output; 2]) -> Option<String> {
    let (last, [stdout, stderr]) = (tests.last()?, outputs);
    let of = |id: &str| tests.iter().find(|test| test.id == id);
    let holds = |assertion: &Assertion| match assertion {
        Assertion::ExitEquals { value, .. } => last.exit_code == Some(*value),
        Assertion::ExitNotEquals { value, .. } => last.exit_code != Some(*value),
        Assertion::StdoutEquals { value, .. } => !stdout.is_cut && stdout.text == *value,
        Assertion::StderrEquals { value, .. } => !stderr.is_cut && stderr.text == *value,
        Assertion::StdoutContains { value, .. } => stdout.text.contains(value),
        Assertion::StderrContains { value, .. } => stderr.text.contains(value),
        Assertion::OutputsEqual { left_operation, right_operation, stream } => {
            let whole = |id| of(id).filter(|test| !test.output_truncated);
            let digest = |id| {
                whole(id).map(|test| [&test.stdout_sha256, &test.stderr_sha256][stream.unwrap_or_default() as usize])
            };
            digest(left_operation).is_some_and(|left| Some(left) == digest(right_operation))
        }
        Assertion::JsonFieldEquals { stream, field, value, .. } => {
            let output = if matches!(stream, Some(Stream::Stderr)) { stderr } else { stdout };
            !output.is_cut && serde_json::from_str(&output.text).is_ok_and(|document| has(&document, field, value))
        }
        _ => true,
    };
    let is_due = |assertion: &Assertion| {
        let named = assertion.operations();
        named.contains(&last.id.as_str()) && named.iter().all(|id| of(id).is_some())
    };
    let ended = last.exit_code.map_or("was killed".to_owned(), |code| format!("exited with {code}"));
    let cut = if last.output_truncated { ", and its output is past its cap" } else { "" };
    first_failure(assertions, |assertion| !is_due(assertion) || holds(assertion))
        .map(|which| format!("{which} {:?} {ended}{cut}.", last.id))
}

/// `files` has each path that an assertion names.
pub fn at_the_end(assertions: &[Assertion], files: &[TreeEntry], is_clean: bool) -> Option<String> {
    let found = |path: &str| {
        files
            .iter()
            .find(|file| file.path == path)
            .filter(|file| !matches!(file.kind(), EntryKind::Absent | EntryKind::Blocked))
    };
    first_failure(assertions, |assertion| match assertion {
        Assertion::FileExists { path } => found(path).is_some(),
        Assertion::FileAbsent { path } => found(path).is_none(),
        Assertion::FileSha256 { path, sha256 } => found(path).is_some_and(|file| file.digest == *sha256),
        Assertion::WorkspaceClean {} => is_clean,
        _ => true,
    })
}

fn first_failure(assertions: &[Assertion], holds: impl Fn(&Assertion) -> bool) -> Option<String> {
    let (place, assertion) = assertions.iter().enumerate().find(|(_, assertion)| !holds(assertion))?;
    Some(format!(
        "assertions[{place}] does not hold: {}.",
        excerpt(&serde_json::to_string(assertion).unwrap_or_default(), 400)
    ))
}

fn has<'a>(document: &'a Value, field: &str, wanted: &Value) -> bool {
    let member = |value: &'a Value, name: &str| value.get(name).or_else(|| value.get(name.parse::<usize>().ok()?));
    // 1 and 1.0 are one number in JSON.
    let is_same =
        |found: &Value| found == wanted || ((found.is_f64() || wanted.is_f64()) && found.as_f64() == wanted.as_f64());
    field.split('.').try_fold(document, member).is_some_and(is_same)
}
