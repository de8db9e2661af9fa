//! The leases of orchestrations. A service holds one by the job's own epoch, where a command's holder has its workspace's.

use std::time::Duration;

use prost::Message;
use toolyard_proto::v1::{JobProgress, Lease, OrchestrationReport, Outcome, TakeOrchestration, Taken};
use toolyard_proto::{JobId, OwnerId};

use super::leases::progress;
use super::{LogExtent, Status, Store, sql_millis};

#[derive(sqlx::FromRow)]
struct Reported {
    status: Status,
    #[sqlx(flatten)]
    log: LogExtent,
}

impl Store {
    /// The oldest queued job of the owner who has the fewest running.
    pub async fn take_orchestration(&self, request: &TakeOrchestration, lease: Duration) -> sqlx::Result<Taken> {
        let sql = "WITH open AS MATERIALIZED (
                       SELECT seq, status, count(*) FILTER (WHERE status <> 'queued') OVER (PARTITION BY owner) AS running
                       FROM jobs WHERE completed_at IS NULL AND sort = 'orchestration' AND kind = $1
                   )
                   UPDATE jobs SET status = CASE WHEN cancel_requested THEN 'cancel_requested' ELSE 'running' END,
                       epoch = next_epoch(epoch), started_at = coalesce(started_at, now()),
                       heartbeat_at = now(), lease_until_ms = (SELECT now_ms FROM lease_clock) + $2
                   WHERE seq = (
                       SELECT seq FROM open JOIN jobs j USING (seq) WHERE j.status = 'queued' AND (running = 0 OR NOT $3)
                       ORDER BY running, seq LIMIT 1 FOR NO KEY UPDATE OF j SKIP LOCKED)
                   RETURNING seq, owner, id, epoch, spec, log_bytes[1]";
        let take = sqlx::query_as::<_, (i64, OwnerId, JobId, i64, Vec<u8>, i64)>(sql)
            .bind(&request.kind)
            .bind(sql_millis(lease))
            .bind(request.is_last_place);
        let Some((job, owner, id, epoch, spec, logged)) = take.fetch_optional(&self.pool).await? else {
            return Ok(Taken::default());
        };
        let lease = Lease { job, owner: owner.to_string(), job_id: id.to_string(), epoch: epoch.cast_unsigned() };
        Ok(Taken { lease: Some(lease), spec: spec.into(), log_offset: logged.cast_unsigned() })
    }

    /// `None` if the job has ended or is under another lease. One that is to stop is not released, but left to its lease.
    pub async fn report_orchestration(
        &self,
        held: &Lease,
        report: &OrchestrationReport,
        lease: Duration,
    ) -> sqlx::Result<Option<JobProgress>> {
        let sql = "WITH job AS (
                       UPDATE jobs SET heartbeat_at = now(), outcome = $8, completed_at = CASE WHEN $7::text IS NOT NULL THEN now() END,
                           log_bytes[1] = log_bytes[1] + CASE WHEN log_bytes[1] = $3 THEN length($4::bytea) ELSE 0 END,
                           details = coalesce(nullif($5, ''), details), kept_bytes = CASE $5 WHEN '' THEN kept_bytes ELSE $6 END,
                           status = coalesce($7, CASE WHEN $9 AND status = 'running' AND $11 THEN 'waiting'
                               WHEN $9 AND (status = 'running' OR $11) THEN 'queued' ELSE status END),
                           lease_until_ms = CASE WHEN $7 IS NULL AND NOT ($9 AND (status = 'running' OR $11))
                               THEN (SELECT now_ms FROM lease_clock) + $10 END
                       WHERE seq = $1 AND epoch = $2 AND sort = 'orchestration' AND lease_until_ms IS NOT NULL
                       RETURNING seq, owner, status, log_bytes, gap_start, gap_end
                   ), added AS (
                       INSERT INTO job_logs (job, owner, stream, start, data)
                       SELECT seq, owner, 0, $3, $4 FROM job WHERE length($4) > 0 AND log_bytes[1] = $3 + length($4)
                       ON CONFLICT DO NOTHING
                   )
                   SELECT * FROM job";
        let (log, outcome) = (report.log.clone().unwrap_or_default(), report.outcome.as_ref());
        let update = sqlx::query_as(sql).bind(held.job).bind(held.epoch.cast_signed());
        let update = update.bind(log.offset.cast_signed()).bind(&log.data[..]);
        let update = update.bind(&report.details).bind(report.kept_bytes.cast_signed());
        let update = update.bind(outcome.map(Outcome::status)).bind(outcome.map(Outcome::encode_to_vec));
        let job: Option<Reported> =
            update.bind(report.release).bind(sql_millis(lease)).bind(report.waits).fetch_optional(&self.pool).await?;
        Ok(job.map(|job| progress(job.status, &job.log)))
    }

    /// False unless it was waiting.
    pub async fn resume_orchestration(&self, owner: OwnerId, id: &JobId) -> sqlx::Result<bool> {
        let sql = "UPDATE jobs SET status = 'queued' WHERE owner = $1 AND id = $2 AND status = 'waiting'";
        Ok(sqlx::query(sql).bind(owner).bind(id).execute(&self.pool).await?.rows_affected() == 1)
    }

    pub async fn is_leased(&self, lease: &Lease) -> sqlx::Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM jobs WHERE seq = $1 AND epoch = $2 AND lease_until_ms IS NOT NULL)";
        sqlx::query_scalar(sql).bind(lease.job).bind(lease.epoch.cast_signed()).fetch_one(&self.pool).await
    }

    pub async fn spec(&self, job: i64) -> sqlx::Result<Option<Vec<u8>>> {
        sqlx::query_scalar("SELECT spec FROM jobs WHERE seq = $1").bind(job).fetch_optional(&self.pool).await
    }
}
