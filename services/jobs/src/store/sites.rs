//! Sites and their executors.

use std::time::Duration;

use prost::Message;
use sqlx::Postgres;
use sqlx::postgres::PgArguments;
use sqlx::query::QueryAs;
use toolyard_proto::v1::{DiskPressure, SiteFacts, SiteSummary};
use toolyard_proto::{ExecutorId, OwnerId, SiteId};

use super::{Store, decode, sql_millis};

macro_rules! select_executors {
    ($rest:literal) => {
        concat!(
            "SELECT e.id, site, facts, greatest(extract(epoch FROM now() - seen_at) * 1000, 0)::bigint, draining,
                 (SELECT count(*)::int FROM workspaces w WHERE w.site = e.site AND w.executor = e.id AND w.deleted_at IS NULL)
             FROM executors e JOIN sites s ON s.id = e.site ",
            $rest
        )
    };
}

type ExecutorColumns = (ExecutorId, SiteId, Vec<u8>, i64, bool, i32);

#[derive(Clone)]
pub struct ExecutorRow {
    pub id: ExecutorId,
    pub site: SiteId,
    pub facts: SiteFacts,
    pub heartbeat_age_ms: u64,
    pub draining: bool,
    pub workspaces: u32,
}

#[derive(sqlx::FromRow)]
pub struct SiteLoad {
    pub id: SiteId,
    pub queued: f64,
    pub oldest_seconds: f64,
    pub running: f64,
    pub workers: f64,
    pub workspaces: f64,
}

impl ExecutorRow {
    /// Lower is better. Not being ready counts for most, then a full disk, and work for more than workspaces, which are
    /// mostly idle.
    pub fn crowding(&self) -> f64 {
        let work = f64::from(self.facts.slots_taken) + f64::from(self.facts.queued) + f64::from(self.workspaces) / 4.0;
        let disk = match self.facts.disk_pressure() {
            DiskPressure::Normal => 0.0,
            DiskPressure::Warning => 1.0,
            DiskPressure::Critical => 1e6,
        };
        work / f64::from(self.facts.slots.max(1)) + disk + if self.facts.unready { 1e9 } else { 0.0 }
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
        let beat = "INSERT INTO executors (id, site, facts, unready)
                    SELECT $3, id, $4, $5 FROM sites WHERE id = $1 AND fingerprint = $2
                    ON CONFLICT (id) DO UPDATE SET facts = $4, unready = $5, seen_at = now() WHERE executors.site = $1
                    RETURNING (SELECT draining FROM sites WHERE id = $1)";
        let beat =
            sqlx::query_scalar(beat).bind(site).bind(&facts.fingerprint).bind(executor).bind(facts.encode_to_vec());
        beat.bind(facts.unready).fetch_optional(&self.pool).await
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

    pub async fn site_loads(&self, stale_after: Duration) -> sqlx::Result<Vec<SiteLoad>> {
        let sql = "SELECT s.id, coalesce(queued, 0)::float8 AS queued, coalesce(running, 0)::float8 AS running,
                          coalesce(extract(epoch FROM now() - oldest), 0)::float8 AS oldest_seconds,
                          (SELECT count(*)::float8 FROM executors
                           WHERE site = s.id AND seen_at > now() - $1 * interval '1 ms') AS workers,
                          (SELECT count(*)::float8 FROM workspaces
                           WHERE site = s.id AND deleted_at IS NULL AND NOT host_seat) AS workspaces
                   FROM sites s LEFT JOIN (
                       SELECT w.site, count(*) FILTER (WHERE status = 'queued') AS queued, count(j.started_at) AS running,
                              min(j.created_at) FILTER (WHERE status = 'queued') AS oldest
                       FROM (SELECT * FROM jobs WHERE completed_at IS NULL OFFSET 0) j
                       JOIN workspaces w ON w.id = j.workspace GROUP BY w.site) work ON work.site = s.id";
        sqlx::query_as(sql).bind(sql_millis(stale_after)).fetch_all(&self.pool).await
    }

    pub async fn facts_of(&self, executor: ExecutorId) -> sqlx::Result<Option<SiteFacts>> {
        let facts = sqlx::query_scalar("SELECT facts FROM executors WHERE id = $1").bind(executor);
        Ok(facts.fetch_optional(&self.pool).await?.map(|facts: Vec<u8>| decode(&facts)))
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
        self.executor_rows(sqlx::query_as(select_executors!("ORDER BY site, e.id"))).await
    }

    /// The same, of the sites where `owner` has a workspace.
    pub async fn executors_near(&self, owner: OwnerId, limit: i64) -> sqlx::Result<Vec<ExecutorRow>> {
        let sql = select_executors!(
            "WHERE site = ANY(ARRAY(SELECT site FROM workspaces WHERE owner = $1 AND deleted_at IS NULL))
             ORDER BY site, e.id LIMIT $2"
        );
        self.executor_rows(sqlx::query_as(sql).bind(owner).bind(limit)).await
    }

    pub async fn count_executors(&self) -> sqlx::Result<i64> {
        sqlx::query_scalar("SELECT count(*) FROM executors").fetch_one(&self.pool).await
    }

    async fn executor_rows(
        &self,
        query: QueryAs<'_, Postgres, ExecutorColumns, PgArguments>,
    ) -> sqlx::Result<Vec<ExecutorRow>> {
        let row = |(id, site, facts, age, draining, workspaces): ExecutorColumns| ExecutorRow {
            id,
            site,
            facts: decode(&facts),
            heartbeat_age_ms: age.cast_unsigned(),
            draining,
            workspaces: workspaces.cast_unsigned(),
        };
        Ok(query.fetch_all(&self.pool).await?.into_iter().map(row).collect())
    }

    /// Of the site's other executors, and those that are gone but still hold a workspace: the few that have been silent
    /// longest. A dead one is soon among them, and a large site's heartbeats do not cost the square of its size.
    pub async fn quietest_siblings(&self, site: &SiteId, executor: ExecutorId) -> sqlx::Result<Vec<ExecutorId>> {
        let sql = "SELECT id FROM (SELECT id FROM executors WHERE site = $1
                                   UNION SELECT executor FROM workspaces WHERE site = $1 AND deleted_at IS NULL) known
                   LEFT JOIN executors USING (id) WHERE id <> $2 ORDER BY seen_at NULLS FIRST LIMIT 8";
        sqlx::query_scalar(sql).bind(site).bind(executor).fetch_all(&self.pool).await
    }

    pub async fn was_seen_within(&self, executor: ExecutorId, age: Duration) -> sqlx::Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM executors WHERE id = $1 AND seen_at > now() - $2 * interval '1 ms')";
        sqlx::query_scalar(sql).bind(executor).bind(sql_millis(age)).fetch_one(&self.pool).await
    }
}
