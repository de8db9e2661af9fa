//! Which changes need a person's decision, and whose.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde_json::{Value, json};
use toolyard_common::settings::bridge;
use toolyard_proto::v1::TreeEntry;

use crate::protocol::is_token;
use crate::sha256;

const BY_SIZE: &str = "architectural-change";

const SHIPPED: [(&str, &[&str]); 6] = [
    ("security-capability", &["AGENTS.md", "CLAUDE.md", "CODEOWNERS"]),
    ("bootstrap-self-update", &[]),
    ("git-github-publication", &["/.gitmodules"]),
    ("workflow-release", &["/.github/workflows", "/.github/actions"]),
    ("public-contract", &[]),
    (BY_SIZE, &[]),
];

pub struct Gates {
    config: bridge::Gates,
    rules: BTreeMap<String, Gitignore>,
}

impl Gates {
    pub fn new(config: &bridge::Gates) -> Result<Self> {
        let shipped = SHIPPED.iter().map(|(class, lines)| (*class, lines.to_vec()));
        let own =
            config.paths.iter().map(|(class, lines)| (class.as_str(), lines.iter().map(String::as_str).collect()));
        let mut rules = BTreeMap::new();
        for (class, lines) in shipped.chain(own) {
            ensure!(is_token(class, 80, "-_"), "the class {class:?} needs a plain name");
            let mut rule = GitignoreBuilder::new(".");
            rule.case_insensitive(true)?;
            lines.into_iter().try_for_each(|line: &str| rule.add_line(None, line).map(drop))?;
            rules.insert(class.to_owned(), rule.build()?);
        }
        for class in config.approvers.keys() {
            ensure!(rules.contains_key(class), "approvers has {class:?}, but the classes are {:?}", rules.keys());
        }
        Ok(Self { config: config.clone(), rules })
    }

    pub fn triggered_by(&self, changes: &[TreeEntry]) -> Vec<String> {
        let areas: HashSet<_> = changes.iter().map(|change| area(&change.path)).collect();
        let is_large = changes.len() >= self.config.files || areas.len() >= self.config.areas;
        let is_triggered = |(class, rule): &(&String, &Gitignore)| {
            (is_large && *class == BY_SIZE)
                || changes.iter().any(|change| rule.matched_path_or_any_parents(&change.path, false).is_ignore())
        };
        self.rules.iter().filter(is_triggered).map(|(class, _)| class.clone()).collect()
    }

    /// `actors` wrote and edited the decision.
    pub fn may_decide(&self, actors: &[i64], classes: &[String]) -> bool {
        let are_listed =
            |class| self.config.approvers.get(class).is_some_and(|ids| actors.iter().all(|id| ids.contains(id)));
        !actors.is_empty() && classes.iter().all(are_listed)
    }

    pub fn is_an_approver(&self, actor: i64) -> bool {
        self.config.approvers.values().any(|listed| listed.contains(&actor))
    }
}

/// A top-level name, or a child of `src`.
fn area(path: &str) -> &str {
    let skipped = usize::from(path.starts_with("src/"));
    path.match_indices('/').nth(skipped).map_or(path, |(end, _)| &path[..end])
}

/// What an approval is bound to. `changes` are in git's order, which is by path.
pub fn subject_digest(start: &str, changes: &[TreeEntry]) -> String {
    let entries: Value = changes.iter().map(|change| json!([change.path, change.kind, change.digest])).collect();
    sha256(json!({ "protocol": "devbridge/artifact-subject-v1", "baselineSha": start, "entries": entries }).to_string())
}
