//! Comments that are posted once and then edited in place. GitHub has no idempotency key, so the intent is stored first,
//! and a comment whose reply was lost is found again by a marker.

use reqwest::{Method, StatusCode};
use serde_json::json;
use toolyard_catalog::{Code, Failure};
use toolyard_common::data_dir;

use super::{Call, Github, Urgency, Written};

/// What is added to each body.
pub const EFFECT_LINE_BYTES: usize = 100;

/// In write intervals. A request that was in flight when its sender died gets this long to land.
const SETTLING: u32 = 5;

pub struct Comment<'a> {
    pub queue: &'a str,
    pub issue: i64,
    /// Unique within the issue.
    pub name: &'a str,
    /// Begins with a marker.
    pub body: &'a str,
    pub urgency: Urgency,
}

/// Or any other installation's. The token's user is often a trusted one, so these are never read for signals.
pub fn is_ours(body: &str) -> bool {
    body.starts_with("<!-- devbridge-")
}

impl Github {
    /// Returns its id.
    pub async fn keep_comment(&self, comment: &Comment<'_>) -> Result<i64, Failure> {
        let Comment { queue, issue, urgency, .. } = *comment;
        let (mut effect, attempts, mut id) = self.store.comment(comment, &data_dir::random_secret()).await?;
        let marker = |effect: &str| format!("<!-- devbridge-status-effect {effect} -->");
        let call = |method, path: String, effect: &str| Call {
            method,
            body: Some(json!({ "body": format!("{}\n{}", comment.body, marker(effect)) })),
            urgency,
            ..Call::get(queue, self.rest(queue, &path, &[]))
        };
        if id.is_none() && attempts > 0 {
            tokio::time::sleep(self.write_interval * SETTLING).await;
            // The first: anyone can copy the marker once it has been posted.
            let mut found =
                self.comments(queue, issue, urgency, |posted| posted.body().ends_with(&marker(&effect))).await?;
            id = found.drain(..).next().map(|posted| posted.id);
            if id.is_some() {
                self.store.set_comment(comment, &effect, id).await?;
            }
        }
        if let Some(id) = id {
            let edited = self.write(&call(Method::PATCH, format!("issues/comments/{id}"), &effect)).await?;
            if edited.status != StatusCode::NOT_FOUND {
                return edited.accepted().map(|_| id);
            }
            // A token that has lost its access gets 404 too, but could not list them.
            if !self.comments(queue, issue, urgency, |posted| posted.id == id).await?.is_empty() {
                return edited.accepted().map(|_| id);
            }
            effect = data_dir::random_secret();
            self.store.set_comment(comment, &effect, None).await?;
        }
        if !self.store.begin_posting(comment, attempts).await? {
            return Err(Failure::new(Code::Busy, "Another replica is posting this comment."));
        }
        let posted = self.write(&call(Method::POST, format!("issues/{issue}/comments"), &effect)).await?;
        let id = posted.accepted()?.read::<Written>()?.id;
        self.store.set_comment(comment, &effect, Some(id)).await.map(|()| id)
    }

    /// The oldest first.
    pub async fn comments(
        &self,
        queue: &str,
        issue: i64,
        urgency: Urgency,
        is_wanted: impl Fn(&Written) -> bool,
    ) -> Result<Vec<Written>, Failure> {
        let (mut next, mut found) =
            (Some(self.rest(queue, &format!("issues/{issue}/comments"), &[("per_page", "100")])), Vec::new());
        while let Some(url) = next {
            let page = self.send(&Call { urgency, ..Call::get(queue, url) }).await?.accepted()?;
            found.extend(page.read::<Vec<Written>>()?.into_iter().filter(&is_wanted));
            next = page.next;
        }
        Ok(found)
    }
}
