//! Sites and their executors.

use std::time::Duration;

use prost::Message;
use toolyard_proto::v1::SiteFacts;
use toolyard_proto::{ExecutorId, SiteId};

use super::{Store, decode, sql_millis};

pub struct ExecutorRow {
    pub id: ExecutorId,
    pub site: SiteId,
    pub facts: SiteFacts,
    pub heartbeat_age_ms: u64,
    workspaces: u32,
}

impl ExecutorRow {
    /// Lower is better. Running work counts for more than workspaces, most of which are idle.
    pub fn crowding(&self) -> f64 {
        (f64::from(self.facts.slots_taken) + f64::from(self.workspaces) / 4.0) / f64::from(self.facts.slots.max(1))
    }
}

impl Store {
    /// False if the site's id belongs to other storage.
    pub async fn record_heartbeat(&self, site: &SiteId, executor: ExecutorId, facts: &SiteFacts) -> sqlx::Result<bool> {
        let register = "INSERT INTO sites (id, fingerprint) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        sqlx::query(register).bind(site).bind(&facts.fingerprint).execute(&self.pool).await?;
        let beat =
            "INSERT INTO executors (id, site, facts) SELECT $3, id, $4 FROM sites WHERE id = $1 AND fingerprint = $2
                    ON CONFLICT (id) DO UPDATE SET facts = $4, seen_at = now() WHERE executors.site = $1";
        let beat = sqlx::query(beat).bind(site).bind(&facts.fingerprint).bind(executor).bind(facts.encode_to_vec());
        Ok(beat.execute(&self.pool).await?.rows_affected() == 1)
    }

    pub async fn remove_executor(&self, site: &SiteId, executor: ExecutorId) -> sqlx::Result<()> {
        sqlx::query("DELETE FROM executors WHERE site = $1 AND id = $2")
            .bind(site)
            .bind(executor)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// Every executor that has not left or been replaced. Some may be dead.
    pub async fn executors(&self) -> sqlx::Result<Vec<ExecutorRow>> {
        let sql = "SELECT id, site, facts, greatest(extract(epoch FROM now() - seen_at) * 1000, 0)::bigint,
                          (SELECT count(*)::int FROM workspaces w WHERE w.site = e.site AND w.executor = e.id)
                   FROM executors e ORDER BY site, id";
        let rows: Vec<(_, _, Vec<u8>, i64, i32)> = sqlx::query_as(sql).fetch_all(&self.pool).await?;
        let row = |(id, site, facts, age, workspaces): (_, _, Vec<u8>, i64, i32)| ExecutorRow {
            id,
            site,
            facts: decode(&facts),
            heartbeat_age_ms: age.cast_unsigned(),
            workspaces: workspaces.cast_unsigned(),
        };
        Ok(rows.into_iter().map(row).collect())
    }

    /// The site's other executors, and those that are gone but still hold a workspace.
    pub async fn siblings(&self, site: &SiteId, executor: ExecutorId) -> sqlx::Result<Vec<ExecutorId>> {
        let sql = "SELECT id FROM executors WHERE site = $1 AND id <> $2
                   UNION SELECT executor FROM workspaces WHERE site = $1 AND executor <> $2";
        sqlx::query_scalar(sql).bind(site).bind(executor).fetch_all(&self.pool).await
    }

    pub async fn was_seen_within(&self, executor: ExecutorId, age: Duration) -> sqlx::Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM executors WHERE id = $1 AND seen_at > now() - $2 * interval '1 ms')";
        sqlx::query_scalar(sql).bind(executor).bind(sql_millis(age)).fetch_one(&self.pool).await
    }
}
