//! The links of `devbox_share`.

use chrono::{DateTime, Utc};
use toolyard_proto::OwnerId;

use super::{Store, Stored, promptly};
use crate::identity::Hash;

#[derive(Clone, Copy, PartialEq, serde::Serialize, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum LinkKind {
    Download,
    Upload,
    Port,
}

#[derive(Clone, sqlx::FromRow)]
pub struct Link {
    pub id: String,
    pub owner: OwnerId,
    pub scopes: Vec<String>,
    pub workspace: String,
    pub workspace_id: String,
    pub kind: LinkKind,
    pub target: String,
    pub expires_at: DateTime<Utc>,
}

impl Store {
    /// False if its owner has `limit` that work.
    pub async fn add_link(&self, link: &Link, hash: Hash, limit: u32) -> Stored<bool> {
        let sql = "INSERT INTO links (id, hash, owner, scopes, workspace, workspace_id, kind, target, expires_at)
                   SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9
                   WHERE (SELECT count(*) FROM links WHERE owner = $3 AND expires_at > now()) < $10";
        let insert =
            sqlx::query(sql).bind(&link.id).bind(hash).bind(link.owner).bind(&link.scopes).bind(&link.workspace);
        let insert = insert.bind(&link.workspace_id).bind(link.kind).bind(&link.target).bind(link.expires_at);
        Ok(promptly(insert.bind(i64::from(limit)).execute(&self.pool)).await?.rows_affected() == 1)
    }

    /// Also one that has expired, until it is tidied away.
    pub async fn link(&self, hash: Hash) -> Stored<Option<Link>> {
        let sql =
            "SELECT id, owner, scopes, workspace, workspace_id, kind, target, expires_at FROM links WHERE hash = $1";
        self.for_anyone(sqlx::query_as(sql).bind(hash).fetch_optional(&self.pool)).await
    }

    /// One of the owner's, or all. Returns their ids.
    pub async fn delete_links(&self, owner: OwnerId, id: Option<&str>) -> Stored<Vec<String>> {
        let sql = "DELETE FROM links WHERE owner = $1 AND id = coalesce($2, id) RETURNING id";
        promptly(sqlx::query_scalar(sql).bind(owner).bind(id).fetch_all(&self.pool)).await
    }
}
