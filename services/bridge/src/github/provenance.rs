//! Who wrote an issue or a comment. REST names only its first author, whoever has edited it since.

use serde_json::{Value, json};
use toolyard_catalog::{Code, Failure, excerpt};

use super::{Github, Urgency, Written};

const QUERY: &str = include_str!("provenance.graphql");
const AT_ONCE: usize = 25;

/// GitHub keeps no more edits than this, so a history of this length may have lost some.
const RETENTION: usize = 100;

pub enum Provenance {
    /// Its author, and then its editors.
    By(Vec<i64>),
    /// It cannot be read in full.
    Unknown,
    /// It has changed since it was listed, so ask again.
    Stale,
}

impl Github {
    /// One for each.
    pub async fn provenance(
        &self,
        repository: &str,
        all: &[&Written],
        urgency: Urgency,
    ) -> Result<Vec<Provenance>, Failure> {
        let mut found = Vec::new();
        for some in all.chunks(AT_ONCE) {
            let ids: Value = some.iter().map(|written| written.node_id.as_str()).collect();
            let answer =
                self.graphql(repository, urgency, json!({ "query": QUERY, "variables": { "ids": ids } })).await?;
            // Beside an error, a null could stand for anything.
            let errors = answer["errors"].as_array().into_iter().flatten();
            if let Some(error) = errors.into_iter().find(|error| error["type"] != "NOT_FOUND") {
                let said = excerpt(error["message"].as_str().unwrap_or_default(), 300);
                return Err(Failure::new(Code::Unavailable, format!("GitHub's GraphQL API said: {said}")));
            }
            found.extend(
                some.iter().enumerate().map(|(place, written)| judge(written, &answer["data"]["nodes"][place])),
            );
        }
        Ok(found)
    }
}

fn judge(written: &Written, node: &Value) -> Provenance {
    if node["id"] != written.node_id || node["body"] != written.body() {
        return Provenance::Stale;
    }
    actors(node)
        .filter(|actors| actors.first().copied() == written.author())
        .map_or(Provenance::Unknown, Provenance::By)
}

fn actors(node: &Value) -> Option<Vec<i64>> {
    let id = |actor: &Value| actor["databaseId"].as_i64();
    let (history, last_edited) = (&node["userContentEdits"], node["lastEditedAt"].as_str());
    let edits = history["nodes"].as_array()?;
    let edits: Vec<_> =
        edits.iter().map(|edit| Some((edit["editedAt"].as_str()?, id(&edit["editor"])?))).collect::<Option<_>>()?;
    let is_whole =
        history["totalCount"] == edits.len() && history["pageInfo"]["hasNextPage"] == false && edits.len() < RETENTION;
    let is_consistent = match last_edited {
        None => edits.is_empty() && node["editor"].is_null(),
        Some(time) => {
            node["includesCreatedEdit"] == true
                && edits.len() >= 2
                && edits.contains(&(time, id(&node["editor"])?))
                && edits.iter().all(|(other, _)| *other <= time)
        }
    };
    let mut actors = vec![id(&node["author"])?];
    for (_, editor) in edits {
        actors.extend((!actors.contains(&editor)).then_some(editor));
    }
    (is_whole && is_consistent).then_some(actors)
}
