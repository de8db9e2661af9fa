//! What replicas share of their dealings with GitHub: its limits, the pace of writes, and our comments.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{Store, Stored, failure};
use crate::github::Comment;

#[derive(sqlx::FromRow)]
pub struct Limit {
    pub quota: i64,
    pub remaining: i64,
    pub resets_at: DateTime<Utc>,
    pub blocked_until: DateTime<Utc>,
}

impl Store {
    /// A block is on the whole account.
    pub async fn limit(&self, account: &str, name: &str) -> Stored<Limit> {
        let sql = "SELECT coalesce(quota, 0) AS quota, coalesce(remaining, 0) AS remaining, coalesce(resets_at, 'epoch') AS resets_at,
                       coalesce((SELECT blocked_until FROM bridge_limits WHERE name = $1), 'epoch') AS blocked_until
                   FROM (SELECT) one LEFT JOIN bridge_limits ON name = $2";
        sqlx::query_as(sql).bind(account).bind(name).fetch_one(&self.pool).await.map_err(failure)
    }

    pub async fn set_limit(&self, name: &str, quota: i64, remaining: i64, resets_at: DateTime<Utc>) -> Stored<bool> {
        let sql = "INSERT INTO bridge_limits VALUES ($1, $2, $3, $4)
                   ON CONFLICT (name) DO UPDATE SET quota = $2, remaining = $3, resets_at = $4";
        self.execute(sqlx::query(sql).bind(name).bind(quota).bind(remaining).bind(resets_at)).await
    }

    pub async fn block(&self, account: &str, until: DateTime<Utc>) -> Stored<bool> {
        let sql = "INSERT INTO bridge_limits (name, blocked_until) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET blocked_until = $2";
        self.execute(sqlx::query(sql).bind(account).bind(until)).await
    }

    /// How long to wait for it.
    pub async fn take_write_turn(&self, interval: Duration) -> Stored<Duration> {
        let sql = "UPDATE bridge_installation SET next_write_at = greatest(next_write_at, now()) + $1
                   RETURNING extract(epoch FROM next_write_at - $1 - now())::float8";
        let seconds = sqlx::query_scalar(sql).bind(interval).fetch_one(&self.pool).await.map_err(failure)?;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    pub async fn end_write_turn(&self, interval: Duration) -> Stored<bool> {
        let sql = "UPDATE bridge_installation SET next_write_at = greatest(next_write_at, now() + $1)";
        self.execute(sqlx::query(sql).bind(interval)).await
    }

    /// Its marker, how often it has been sent, and its id. `effect` is for one that is new.
    pub async fn comment(&self, of: &Comment<'_>, effect: &str) -> Stored<(String, i32, Option<i64>)> {
        let sql = "INSERT INTO bridge_comments AS own VALUES (lower($1), $2, $3, $4)
                   ON CONFLICT (queue, issue, name) DO UPDATE SET effect = own.effect RETURNING effect, attempts, comment";
        let query = sqlx::query_as(sql).bind(of.queue).bind(of.issue).bind(of.name).bind(effect);
        query.fetch_one(&self.pool).await.map_err(failure)
    }

    pub async fn has_comment(&self, of: &Comment<'_>) -> Stored<bool> {
        let sql = "SELECT EXISTS (SELECT FROM bridge_comments WHERE (queue, issue, name) = (lower($1), $2, $3) AND comment IS NOT NULL)";
        sqlx::query_scalar(sql).bind(of.queue).bind(of.issue).bind(of.name).fetch_one(&self.pool).await.map_err(failure)
    }

    /// False if another has begun since.
    pub async fn begin_posting(&self, of: &Comment<'_>, attempts: i32) -> Stored<bool> {
        let sql = "UPDATE bridge_comments SET attempts = $4 + 1
                   WHERE (queue, issue, name, attempts) = (lower($1), $2, $3, $4) AND comment IS NULL";
        self.execute(sqlx::query(sql).bind(of.queue).bind(of.issue).bind(of.name).bind(attempts)).await
    }

    pub async fn set_comment(&self, of: &Comment<'_>, effect: &str, id: Option<i64>) -> Stored<()> {
        let sql =
            "UPDATE bridge_comments SET effect = $4, comment = $5 WHERE (queue, issue, name) = (lower($1), $2, $3)";
        self.execute(sqlx::query(sql).bind(of.queue).bind(of.issue).bind(of.name).bind(effect).bind(id)).await.map(drop)
    }
}
