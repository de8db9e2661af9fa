//! `devbridge/chat-handoff-v1`: what a controller leaves for the chat that takes over. Each repository's latest is one
//! checkpoint, whose revision makes a replacement atomic.

use serde::Deserialize;
use serde_json::{Value, json};
use toolyard_catalog::{Code, Failure};
use toolyard_common::settings::bridge::is_branch;
use toolyard_proto::v1::ReadFiles;
use toolyard_proto::v1::upstream_request::Step;

use crate::github::{Comment, EFFECT_LINE_BYTES, Urgency};
use crate::protocol::plan::check_path;
use crate::protocol::{Parsed, has_protocol, is_hex, is_token, require, shaped};
use crate::text::fenced;
use crate::{Service, sha256};

const EVIDENCE: [&str; 9] = ["commit:", "workflow:", "issue:", "pr:", "run:", "test:", "doc:", "repo:", "github:"];
const MAX_COMMENT_CHARS: usize = 65_536;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[expect(dead_code, reason = "the schema is closed, and some of it is only carried")]
struct Fields {
    protocol: String,
    handoff_id: String,
    sequence: u64,
    repository: String,
    baseline_sha: String,
    head_sha: String,
    branch: Option<String>,
    issue_number: Option<i64>,
    pr_number: Option<u64>,
    run_id: Option<String>,
    phase: Option<String>,
    #[serde(default)]
    completed_action_ids: Vec<String>,
    next_action_id: Option<String>,
    #[serde(default)]
    decisions: Vec<Value>,
    #[serde(default)]
    blockers: Vec<Value>,
    #[serde(default)]
    evidence_refs: Vec<Value>,
    #[serde(default)]
    governing_docs: Vec<Document>,
    previous_handoff_digest: Option<String>,
    created_at: chrono::DateTime<chrono::Utc>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    path: String,
    sha256: String,
}

pub struct Handoff {
    fields: Fields,
    /// With its keys sorted.
    canonical: Value,
    digest: String,
}

impl Handoff {
    fn parse(mut canonical: Value) -> Parsed<Self> {
        has_protocol(&canonical, "A handoff", "devbridge/chat-handoff-v1")?;
        let fields: Fields = shaped(&canonical, "The handoff")?;
        let mut ids = std::iter::once(&fields.handoff_id)
            .chain(&fields.run_id)
            .chain(&fields.next_action_id)
            .chain(&fields.completed_action_ids);
        let is_evidence = |given: &Value| {
            given
                .as_str()
                .or(given["locator"].as_str())
                .is_some_and(|text| EVIDENCE.iter().any(|kind| text.starts_with(kind)))
        };
        let mut digests =
            fields.governing_docs.iter().map(|document| &document.sha256).chain(&fields.previous_handoff_digest);
        require(ids.all(|id| is_token(id, 128, "_.:-")), || {
            "An id has up to 128 letters, digits and _.:- characters.".to_owned()
        })?;
        require(is_hex(&fields.baseline_sha, 40) && is_hex(&fields.head_sha, 40), || {
            "baselineSha and headSha are whole commit ids.".to_owned()
        })?;
        require(digests.all(|digest| is_hex(digest, 64)), || "A digest is 64 lower-case hex digits.".to_owned())?;
        require(fields.branch.as_deref().is_none_or(is_branch), || "branch must name a branch.".to_owned())?;
        require(fields.evidence_refs.iter().all(is_evidence), || {
            format!("Each of evidenceRefs begins with one of {}", EVIDENCE.join(" "))
        })?;
        fields.governing_docs.iter().try_for_each(|document| check_path(&document.path))?;
        canonical.sort_all_objects();
        Ok(Self { digest: sha256(canonical.to_string()), fields, canonical })
    }

    fn naming(&self) -> String {
        format!("repo={} handoff={} sha256={}", self.fields.repository, self.fields.handoff_id, self.digest)
    }

    pub fn seed(&self) -> String {
        format!("DEVBRIDGE-RESUME v1 {}", self.naming())
    }

    pub fn describe(&self) -> Value {
        json!({ "ready": true, "digest": self.digest, "seed": self.seed(), "handoff": self.canonical })
    }
}

/// With the reason why there is none that can be used.
pub type Latest = Result<Handoff, &'static str>;

fn task_id(repository: &str) -> String {
    format!("handoff-{}", &sha256(repository.to_lowercase())[..32])
}

impl Service {
    /// And its checkpoint's revision.
    pub async fn latest_handoff(&self, repository: &str) -> Result<(Latest, u64), Failure> {
        let found = Value::Object(
            self.bus.job_tool(&self.caller, "devbox_task_get", &json!({ "task_id": task_id(repository) })).await?,
        );
        let state = &found["record"]["state"];
        let latest = match Handoff::parse(state["handoff"].clone()) {
            _ if found["exists"] != true => Err("absent"),
            Ok(handoff)
                if state["digest"] == handoff.digest && handoff.fields.repository.eq_ignore_ascii_case(repository) =>
            {
                Ok(handoff)
            }
            _ => Err("tampered"),
        };
        Ok((latest, found["revision"].as_u64().unwrap_or_default()))
    }

    pub async fn put_handoff(&self, text: &str) -> Result<Handoff, Failure> {
        let given = serde_json::from_str(text)
            .map_err(|error| Failure::invalid(format!("The handoff is not JSON: {error}.")))?;
        let (new, limit) = (Handoff::parse(given).map_err(Failure::invalid)?, self.config.max_handoff_bytes);
        let (repository, bytes) = (&new.fields.repository, new.canonical.to_string().len());
        if bytes > limit {
            return Err(Failure::new(
                Code::LimitExceeded,
                format!("The handoff is {bytes} bytes, and bridge.max_handoff_bytes is {limit}."),
            ));
        }
        self.check_reach(repository)?;
        let (latest, revision) = self.latest_handoff(repository).await?;
        match (&latest, &new.fields.previous_handoff_digest) {
            (Ok(old), _) if old.digest == new.digest => return Ok(new),
            (Ok(old), Some(previous)) if *previous == old.digest && new.fields.sequence > old.fields.sequence => {}
            (Ok(Handoff { fields, digest, .. }), _) => {
                let needs = format!("a sequence above {}, and {digest} as previousHandoffDigest", fields.sequence);
                return Err(Failure::new(
                    Code::TaskConflict,
                    format!("To replace the latest handoff it needs {needs}."),
                ));
            }
            // A chain that began elsewhere goes on here.
            (Err(_), _) => {}
        }
        let state = json!({ "digest": new.digest, "handoff": new.canonical });
        let put = json!({ "task_id": task_id(repository), "expected_revision": revision, "state": state });
        self.bus.job_tool(&self.caller, "devbox_task_put", &put).await.map(|_| new)
    }

    pub async fn project_handoff(&self, handoff: &Handoff, queue: &str, issue: Option<i64>) -> Result<Value, Failure> {
        let issue = issue
            .or(handoff.fields.issue_number)
            .ok_or_else(|| Failure::invalid("The handoff names no issue; give --issue."))?;
        let mut redacted = handoff.canonical.clone();
        self.github.redactor().value(&mut redacted);
        if redacted != handoff.canonical {
            return Err(Failure::invalid(
                "The handoff has what looks like a secret, so it was not posted. Store one without it.",
            ));
        }
        let seed = format!("DEVBRIDGE-RESUME-GITHUB v1 mailbox={queue} issue={issue} {}", handoff.naming());
        let (digest, fence) = (&handoff.digest, fenced("devbridge-chat-handoff", &handoff.canonical));
        let body = &format!(
            "<!-- devbridge-chat-handoff sha256={digest} -->\n## Toolyard {} handoff\n\n    {seed}\n\n{fence}",
            self.tag
        );
        if body.chars().count() + EFFECT_LINE_BYTES > MAX_COMMENT_CHARS {
            return Err(Failure::new(
                Code::LimitExceeded,
                format!("The handoff is too long for a comment of {MAX_COMMENT_CHARS} characters."),
            ));
        }
        let id = self
            .github
            .keep_comment(&Comment { queue, issue, name: "handoff", body, urgency: Urgency::Needed })
            .await?;
        Ok(json!({ "ready": true, "commentId": id, "seed": seed }))
    }

    /// Only `ready` has the next action.
    pub async fn resume_handoff(&self, seed: &str) -> Result<Value, Failure> {
        let part = |name: &str| seed.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let (Some(repository), Some(id), Some(digest), true) =
            (part("repo"), part("handoff"), part("sha256"), seed.trim().starts_with("DEVBRIDGE-RESUME"))
        else {
            return Err(Failure::invalid("That is not a seed. `toolyard bridge handoff-seed` prints one."));
        };
        self.check_reach(repository)?;
        let withheld = |status: &str, reason: &str| {
            Ok(json!({ "ready": false, "status": status, "reason": reason, "nextActionId": null }))
        };
        let fields = match self.latest_handoff(repository).await?.0 {
            Ok(handoff) if handoff.digest == digest && handoff.fields.handoff_id == id => handoff.fields,
            Ok(_) => return withheld("stale", "The seed is not of the latest handoff."),
            Err(reason) => return withheld("stale", &format!("The stored handoff is {reason}.")),
        };
        let name = fields.branch.as_ref().map_or("HEAD".to_owned(), |branch| format!("refs/heads/{branch}"));
        let head = self.git(repository, Step::ReadRef(name)).await?.commit;
        if head != fields.head_sha {
            return withheld("stale", "The branch is no longer at headSha.");
        }
        if let (Some(issue), Some(run_id)) = (fields.issue_number, &fields.run_id) {
            for queue in &self.config.queues {
                let runs = self.store.runs_of(queue, &[issue]).await?;
                if runs.iter().skip(1).any(|older| older.run_id() == *run_id) {
                    return withheld("stale", "The issue has a later revision than that run's.");
                }
            }
        }
        let paths = fields.governing_docs.iter().map(|document| document.path.clone()).collect();
        let found = self.git(repository, Step::ReadFiles(ReadFiles { commit: head, paths })).await?.entries;
        if let Some((document, _)) =
            fields.governing_docs.iter().zip(found).find(|(document, now)| document.sha256 != now.digest)
        {
            return withheld("reread-required", &format!("{} has changed.", document.path));
        }
        match fields.next_action_id.filter(|next| !fields.completed_action_ids.contains(next)) {
            Some(next) => Ok(json!({ "ready": true, "status": "ready", "nextActionId": next })),
            None => withheld("checkpoint-required", "It has no next action that is not done."),
        }
    }
}
