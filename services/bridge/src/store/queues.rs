//! How far each queue has been read. Queues' names are in lower case in every table.

use std::collections::HashMap;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{Store, Stored, failure};

impl Store {
    /// False unless it is due. If its poller dies, it is due again after `interval`.
    pub async fn claim_poll(&self, queue: &str, interval: Duration) -> Stored<bool> {
        let sql = "UPDATE bridge_queues SET next_poll_at = now() + $2
                   WHERE queue = lower($1) AND next_poll_at <= now() AND NOT (SELECT paused FROM bridge_installation)";
        self.execute(sqlx::query(sql).bind(queue).bind(interval)).await
    }

    /// The pollers of one queue take turns for as long as this is held, so that none stores an older view over a newer.
    pub async fn lock_queue(&self, queue: &str) -> Stored<sqlx::PgTransaction<'static>> {
        let mut turn = self.pool.begin().await.map_err(failure)?;
        let sql = "SELECT set_config('idle_in_transaction_session_timeout', '10min', true), pg_advisory_xact_lock(9003, hashtext(lower($1)))";
        sqlx::query(sql).bind(queue).execute(&mut *turn).await.map(|_| turn).map_err(failure)
    }

    pub async fn end_poll(&self, queue: &str, pause: Duration, error: Option<&str>) -> Stored<bool> {
        let sql = "UPDATE bridge_queues SET next_poll_at = now() + $2, error = $3,
                       polled_at = CASE WHEN $3 IS NULL THEN now() ELSE polled_at END WHERE queue = lower($1)";
        self.execute(sqlx::query(sql).bind(queue).bind(pause).bind(error.map(|error| error.replace('\0', "")))).await
    }

    /// When it was last polled to the end, and what has gone wrong since.
    pub async fn health(&self, queue: &str) -> Stored<(Option<DateTime<Utc>>, Option<String>)> {
        let sql = "SELECT polled_at, error FROM bridge_queues WHERE queue = lower($1)";
        sqlx::query_as(sql).bind(queue).fetch_one(&self.pool).await.map_err(failure)
    }

    pub async fn cursor(&self, queue: &str, policy: &str) -> Stored<(Option<String>, Option<DateTime<Utc>>)> {
        let sql = "SELECT etag, seen_until FROM bridge_queues WHERE queue = lower($1) AND policy = $2";
        Ok(sqlx::query_as(sql)
            .bind(queue)
            .bind(policy)
            .fetch_optional(&self.pool)
            .await
            .map_err(failure)?
            .unwrap_or_default())
    }

    pub async fn set_cursor(
        &self,
        queue: &str,
        policy: &str,
        etag: Option<&str>,
        seen_until: Option<DateTime<Utc>>,
    ) -> Stored<bool> {
        let sql = "UPDATE bridge_queues SET policy = $2, etag = $3, seen_until = $4 WHERE queue = lower($1)";
        self.execute(sqlx::query(sql).bind(queue).bind(policy).bind(etag).bind(seen_until)).await
    }

    pub async fn marks(&self, queue: &str, issues: &[i64]) -> Stored<HashMap<i64, String>> {
        let sql = "SELECT issue, mark FROM bridge_issues WHERE queue = lower($1) AND issue = ANY($2)";
        Ok(sqlx::query_as(sql)
            .bind(queue)
            .bind(issues)
            .fetch_all(&self.pool)
            .await
            .map_err(failure)?
            .into_iter()
            .collect())
    }

    pub async fn set_mark(&self, queue: &str, issue: i64, mark: &str) -> Stored<bool> {
        let sql =
            "INSERT INTO bridge_issues VALUES (lower($1), $2, $3) ON CONFLICT (queue, issue) DO UPDATE SET mark = $3";
        self.execute(sqlx::query(sql).bind(queue).bind(issue).bind(mark)).await
    }
}
