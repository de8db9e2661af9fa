//! Deleting what is old or over its owner's quota. Only a job with a `completed_at` is ever selected.

use std::time::Duration;

use chrono::{DateTime, Utc};
use toolyard_common::settings::Settings;
use toolyard_proto::OwnerId;

use super::{Store, sql_millis};

const JOBS_A_STEP: i64 = 200;
const LOG_BYTES_A_STEP: i64 = 32 << 20;
const RECEIPTS_A_STEP: i64 = 1000;

macro_rules! stored_bytes {
    () => {
        "(kept_bytes + log_bytes[1] + log_bytes[2] - gap_end[1] + gap_start[1] - gap_end[2] + gap_start[2])"
    };
}

impl Store {
    /// True for one replica in each period.
    pub async fn begin_maintenance(&self, period: Duration) -> sqlx::Result<bool> {
        let sql = "UPDATE maintenance SET started_at = now() WHERE started_at <= now() - $1 * interval '1 ms'";
        Ok(sqlx::query(sql).bind(sql_millis(period)).execute(&self.pool).await?.rows_affected() == 1)
    }

    pub async fn finish_maintenance(&self, deleted_jobs: u64) -> sqlx::Result<()> {
        let sql = "WITH silent AS (DELETE FROM executors WHERE seen_at < now() - interval '1 day')
                   UPDATE maintenance SET finished_at = now(), deleted_jobs = $1";
        sqlx::query(sql).bind(deleted_jobs.cast_signed()).execute(&self.pool).await.map(drop)
    }

    /// When the last pass ended, in Unix milliseconds or 0, and how many jobs it deleted.
    pub async fn last_maintenance(&self) -> sqlx::Result<(u64, u64)> {
        let sql = "SELECT coalesce(extract(epoch FROM finished_at) * 1000, 0)::bigint, deleted_jobs FROM maintenance";
        let (finished, deleted): (i64, i64) = sqlx::query_as(sql).fetch_one(&self.pool).await?;
        Ok((finished.cast_unsigned(), deleted.cast_unsigned()))
    }

    /// For each owner with something to delete, the time up to which their finished jobs must go. A time, not a
    /// count, so that two replicas at once delete no more than one. The newest job stays however large it is.
    pub async fn retention_cutoffs(&self, limits: &Settings) -> sqlx::Result<Vec<(OwnerId, DateTime<Utc>)>> {
        let sql = concat!(
            "SELECT owner, greatest(now() - $1 * interval '1 ms', CASE WHEN jobs > $2 OR bytes > $3 THEN (
                 SELECT completed_at FROM (
                     SELECT completed_at, row_number() OVER newest AS place, sum(",
            stored_bytes!(),
            ") OVER newest AS bytes
                     FROM jobs WHERE owner = totals.owner AND completed_at IS NOT NULL
                     WINDOW newest AS (ORDER BY completed_at DESC ROWS UNBOUNDED PRECEDING)) ranked
                 WHERE place > $2 OR (bytes > $3 AND place > 1) ORDER BY completed_at DESC LIMIT 1) END)
             FROM (SELECT owner, count(*) AS jobs, min(completed_at) AS oldest, sum(",
            stored_bytes!(),
            ") AS bytes
                   FROM jobs WHERE completed_at IS NOT NULL GROUP BY owner) totals
             WHERE jobs > $2 OR bytes > $3 OR oldest < now() - $1 * interval '1 ms'"
        );
        let query =
            sqlx::query_as(sql).bind(sql_millis(limits.job_retention)).bind(i64::from(limits.job_store_max_jobs));
        query.bind(limits.job_store_max_bytes.cast_signed()).fetch_all(&self.pool).await
    }

    /// One small step. Returns how many jobs went.
    pub async fn delete_finished(&self, owner: OwnerId, cutoff: DateTime<Utc>) -> sqlx::Result<u64> {
        let sql = concat!(
            "DELETE FROM jobs WHERE seq = ANY(ARRAY(
                 SELECT seq FROM (
                     SELECT seq, sum(bytes) OVER (ORDER BY completed_at, seq) - bytes AS before FROM (
                         SELECT seq, completed_at, ",
            stored_bytes!(),
            " AS bytes FROM jobs WHERE owner = $1 AND completed_at <= $2 ORDER BY completed_at LIMIT $3) oldest) summed
                 WHERE before < $4))"
        );
        let delete = sqlx::query(sql).bind(owner).bind(cutoff).bind(JOBS_A_STEP).bind(LOG_BYTES_A_STEP);
        Ok(delete.execute(&self.pool).await?.rows_affected())
    }

    /// One small step. A receipt stays for as long as its job does.
    pub async fn delete_receipts(&self, age: Duration) -> sqlx::Result<u64> {
        let sql = "DELETE FROM receipts WHERE (owner, job_id) IN (
                       SELECT owner, job_id FROM receipts r WHERE created_at < now() - $1 * interval '1 ms'
                           AND NOT EXISTS (SELECT FROM jobs WHERE owner = r.owner AND id = r.job_id) LIMIT $2)";
        Ok(sqlx::query(sql).bind(sql_millis(age)).bind(RECEIPTS_A_STEP).execute(&self.pool).await?.rows_affected())
    }
}
