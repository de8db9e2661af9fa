//! Sites and their executors.

use std::time::Duration;

use prost::Message;
use toolyard_proto::v1::{DiskPressure, SiteFacts, SiteSummary};
use toolyard_proto::{ExecutorId, SiteId};

use super::{Store, decode, sql_millis};

#[derive(Clone)]
pub struct ExecutorRow {
    pub id: ExecutorId,
    pub site: SiteId,
    pub facts: SiteFacts,
    pub heartbeat_age_ms: u64,
    pub draining: bool,
    pub workspaces: u32,
}

impl ExecutorRow {
    /// Lower is better. A full disk counts for most, and work for more than workspaces, which are mostly idle.
    pub fn crowding(&self) -> f64 {
        let work = f64::from(self.facts.slots_taken) + f64::from(self.facts.queued) + f64::from(self.workspaces) / 4.0;
        let disk = match self.facts.disk_pressure() {
            DiskPressure::Normal => 0.0,
            DiskPressure::Warning => 1.0,
            DiskPressure::Critical => 1e6,
        };
        work / f64::from(self.facts.slots.max(1)) + disk
    }
}

impl Store {
    /// Whether the site is draining. `None` if its id belongs to other storage.
    pub async fn record_heartbeat(
        &self,
        site: &SiteId,
        executor: ExecutorId,
        facts: &SiteFacts,
    ) -> sqlx::Result<Option<bool>> {
        let register = "INSERT INTO sites (id, fingerprint, main_folder) VALUES ($1, $2, $3)
                        ON CONFLICT (id) DO UPDATE SET main_folder = $3 WHERE sites.fingerprint = $2 AND sites.main_folder <> $3";
        sqlx::query(register).bind(site).bind(&facts.fingerprint).bind(&facts.main_folder).execute(&self.pool).await?;
        let beat =
            "INSERT INTO executors (id, site, facts) SELECT $3, id, $4 FROM sites WHERE id = $1 AND fingerprint = $2
                    ON CONFLICT (id) DO UPDATE SET facts = $4, seen_at = now() WHERE executors.site = $1
                    RETURNING (SELECT draining FROM sites WHERE id = $1)";
        let beat =
            sqlx::query_scalar(beat).bind(site).bind(&facts.fingerprint).bind(executor).bind(facts.encode_to_vec());
        beat.fetch_optional(&self.pool).await
    }

    /// False if there is no such site.
    pub async fn set_draining(&self, site: &SiteId, draining: bool) -> sqlx::Result<bool> {
        let update = sqlx::query("UPDATE sites SET draining = $2 WHERE id = $1").bind(site).bind(draining);
        Ok(update.execute(&self.pool).await?.rows_affected() == 1)
    }

    /// Without what only the executors know.
    pub async fn site_summaries(&self) -> sqlx::Result<Vec<SiteSummary>> {
        let sql = "SELECT s.id, s.draining, count(DISTINCT w.id) FILTER (WHERE NOT w.host_seat),
                          count(j.seq) FILTER (WHERE j.resource_class <> 'service'),
                          count(j.seq) FILTER (WHERE j.resource_class = 'service')
                   FROM sites s LEFT JOIN workspaces w ON w.site = s.id AND w.deleted_at IS NULL
                   LEFT JOIN jobs j ON j.workspace = w.id AND j.completed_at IS NULL GROUP BY s.id ORDER BY s.id";
        let summary = |(id, draining, workspaces, jobs, services): (_, _, i64, i64, i64)| {
            let [workspaces, jobs, services] = [workspaces, jobs, services].map(i64::cast_unsigned);
            SiteSummary { id, draining, workspaces, jobs, services, ..SiteSummary::default() }
        };
        Ok(sqlx::query_as(sql).fetch_all(&self.pool).await?.into_iter().map(summary).collect())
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
        let sql = "SELECT e.id, site, facts, greatest(extract(epoch FROM now() - seen_at) * 1000, 0)::bigint, draining,
                          (SELECT count(*)::int FROM workspaces w
                           WHERE w.site = e.site AND w.executor = e.id AND w.deleted_at IS NULL)
                   FROM executors e JOIN sites s ON s.id = e.site ORDER BY site, e.id";
        let row = |(id, site, facts, age, draining, workspaces): (_, _, Vec<u8>, i64, _, i32)| ExecutorRow {
            id,
            site,
            facts: decode(&facts),
            heartbeat_age_ms: age.cast_unsigned(),
            draining,
            workspaces: workspaces.cast_unsigned(),
        };
        Ok(sqlx::query_as(sql).fetch_all(&self.pool).await?.into_iter().map(row).collect())
    }

    /// The site's other executors, and those that are gone but still hold a workspace.
    pub async fn siblings(&self, site: &SiteId, executor: ExecutorId) -> sqlx::Result<Vec<ExecutorId>> {
        let sql = "SELECT id FROM executors WHERE site = $1 AND id <> $2
                   UNION SELECT executor FROM workspaces WHERE site = $1 AND executor <> $2 AND deleted_at IS NULL";
        sqlx::query_scalar(sql).bind(site).bind(executor).fetch_all(&self.pool).await
    }

    pub async fn was_seen_within(&self, executor: ExecutorId, age: Duration) -> sqlx::Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM executors WHERE id = $1 AND seen_at > now() - $2 * interval '1 ms')";
        sqlx::query_scalar(sql).bind(executor).bind(sql_millis(age)).fetch_one(&self.pool).await
    }
}
