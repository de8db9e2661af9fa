//! Which runs are to start or go on.

use std::collections::HashMap;

use uuid::Uuid;

use super::runs::listed_columns;
use super::{RunRow, Stop, Store, Stored, failure};

impl Store {
    /// The oldest issues first, and one revision of each at a time. One that is cancelled needs no place to say so.
    pub async fn admit(&self, queues: &[String], max_runs: u32) -> Stored<()> {
        let sql = "WITH ready AS (
                       SELECT DISTINCT ON (opened_at, issue, queue) id, stop, opened_at, issue FROM bridge_runs own
                       WHERE phase = 'queued' AND queue = ANY(SELECT lower(unnest($1::text[]))) AND NOT EXISTS (
                           SELECT FROM bridge_runs WHERE (queue, issue) = (own.queue, own.issue) AND phase IN ('active', 'parked')))
                   UPDATE bridge_runs SET phase = 'active', changed_at = now()
                   WHERE phase = 'queued' AND NOT (SELECT paused FROM bridge_installation FOR SHARE) AND id IN (
                       (SELECT id FROM ready ORDER BY opened_at, issue LIMIT greatest(0, $2 - (
                           SELECT count(*) FROM bridge_runs WHERE phase = 'active' OR (phase = 'parked' AND holds_place))))
                       UNION SELECT id FROM ready WHERE stop IS NOT NULL)";
        let admit = async {
            let mut turn = self.pool.begin().await?;
            let alone =
                "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), pg_advisory_xact_lock(9004, 0)";
            sqlx::query(alone).execute(&mut *turn).await?;
            sqlx::query(sql).bind(queues).bind(i64::from(max_runs)).execute(&mut *turn).await?;
            turn.commit().await
        };
        admit.await.map_err(failure)
    }

    /// Those that need a job, or their job resumed.
    pub async fn due(&self) -> Stored<Vec<RunRow>> {
        let sql = concat!(
            "SELECT ",
            listed_columns!(),
            " FROM bridge_runs WHERE phase <> 'ended' AND ((phase = 'active' AND job_id IS NULL)
                 OR (phase = 'parked' AND NOT (SELECT paused FROM bridge_installation) AND (wake_at <= now() OR has_news)))
             ORDER BY opened_at, issue"
        );
        sqlx::query_as(sql).fetch_all(&self.pool).await.map_err(failure)
    }

    pub async fn set_job(&self, run: &RunRow, job_id: &str) -> Stored<bool> {
        let sql = "UPDATE bridge_runs SET job_id = $3 WHERE id = $1 AND attempt = $2";
        self.execute(sqlx::query(sql).bind(run.id).bind(run.attempt).bind(job_id)).await
    }

    /// So that a new job can report its end.
    pub async fn replace_job(&self, id: Uuid, attempt: i32, why: Stop) -> Stored<bool> {
        let sql = "UPDATE bridge_runs SET job_id = NULL, attempt = $2 + 1, epoch = 0, phase = 'active', stop = coalesce(stop, $3)
                   WHERE id = $1 AND attempt = $2 AND phase <> 'ended'";
        self.execute(sqlx::query(sql).bind(id).bind(attempt).bind(why)).await
    }

    /// All that have started and not ended, and then the last `ended` of the others.
    pub async fn started(&self, ended: i64) -> Stored<Vec<RunRow>> {
        let sql = concat!(
            "(SELECT ",
            listed_columns!(),
            " FROM bridge_runs WHERE phase <> 'ended' AND phase <> 'queued' ORDER BY opened_at, issue) UNION ALL (SELECT ",
            listed_columns!(),
            " FROM bridge_runs WHERE phase = 'ended' ORDER BY changed_at DESC LIMIT $1)"
        );
        sqlx::query_as(sql).bind(ended).fetch_all(&self.pool).await.map_err(failure)
    }

    /// By phase.
    pub async fn count_open(&self) -> Stored<HashMap<String, i64>> {
        let sql = "SELECT phase, count(*) FROM bridge_runs WHERE phase <> 'ended' GROUP BY phase";
        Ok(sqlx::query_as(sql).fetch_all(&self.pool).await.map_err(failure)?.into_iter().collect())
    }
}
