//! Tasks' checkpoints.

use std::time::Duration;

use chrono::{DateTime, Utc};
use toolyard_proto::OwnerId;

use super::{Store, comparable, sql_millis};

#[derive(sqlx::FromRow)]
pub struct Checkpoint {
    pub task_id: String,
    pub revision: i64,
    /// JSON. Empty in a list.
    pub state: String,
    pub updated_at: DateTime<Utc>,
}

impl Store {
    /// `None` if the task exists, or its owner has `max_tasks`.
    pub async fn create_checkpoint(
        &self,
        owner: OwnerId,
        task_id: &str,
        state: &str,
        max_tasks: i64,
    ) -> sqlx::Result<Option<Checkpoint>> {
        let sql = "INSERT INTO checkpoints (owner, task_id, revision, state) SELECT $1, $2, 1, $3
                   WHERE (SELECT count(*) FROM checkpoints WHERE owner = $1) < $4
                   ON CONFLICT DO NOTHING RETURNING task_id, revision, state, updated_at";
        sqlx::query_as(sql).bind(owner).bind(task_id).bind(state).bind(max_tasks).fetch_optional(&self.pool).await
    }

    /// `None` if the task is not at `revision`.
    pub async fn advance_checkpoint(
        &self,
        owner: OwnerId,
        task_id: &str,
        state: &str,
        revision: i64,
    ) -> sqlx::Result<Option<Checkpoint>> {
        let sql = "UPDATE checkpoints SET revision = revision + 1, state = $3, updated_at = now()
                   WHERE owner = $1 AND task_id = $2 AND revision = $4 RETURNING task_id, revision, state, updated_at";
        sqlx::query_as(sql).bind(owner).bind(task_id).bind(state).bind(revision).fetch_optional(&self.pool).await
    }

    /// Deletes the owner's stalest task, if it has not changed for `age`.
    pub async fn evict_checkpoint(&self, owner: OwnerId, age: Duration) -> sqlx::Result<bool> {
        let sql = "DELETE FROM checkpoints WHERE owner = $1 AND updated_at < now() - $2 * interval '1 ms'
                       AND task_id = (SELECT task_id FROM checkpoints WHERE owner = $1 ORDER BY updated_at LIMIT 1)";
        Ok(sqlx::query(sql).bind(owner).bind(sql_millis(age)).execute(&self.pool).await?.rows_affected() == 1)
    }

    pub async fn checkpoint(&self, owner: OwnerId, task_id: &str) -> sqlx::Result<Option<Checkpoint>> {
        let sql = "SELECT task_id, revision, state, updated_at FROM checkpoints WHERE owner = $1 AND task_id = $2";
        sqlx::query_as(sql).bind(owner).bind(task_id).fetch_optional(&self.pool).await
    }

    pub async fn checkpoints(&self, owner: OwnerId, after: &str, limit: u64) -> sqlx::Result<Vec<Checkpoint>> {
        let sql = "SELECT task_id, revision, '' AS state, updated_at FROM checkpoints WHERE owner = $1 AND task_id > $2
                   ORDER BY task_id LIMIT $3";
        sqlx::query_as(sql).bind(owner).bind(comparable(after)).bind(limit.cast_signed()).fetch_all(&self.pool).await
    }
}
