//! Workspaces and who holds them.

use chrono::{DateTime, Utc};
use prost::Message;
use toolyard_proto::v1::{Census, Hold, Outcome, Placement, Workspace, WorkspaceReport};
use toolyard_proto::{ExecutorId, OwnerId, SiteId, WorkspaceId};

use super::{ExecutorRow, Store, comparable, decode};

#[derive(Clone, sqlx::FromRow)]
pub struct WorkspaceRow {
    pub id: WorkspaceId,
    pub owner: OwnerId,
    pub host_seat: bool,
    pub name: String,
    pub profile: String,
    pub site: SiteId,
    pub executor: ExecutorId,
    pub epoch: i64,
    folder: String,
    has_storage: bool,
    job: Option<i64>,
    is_copy: bool,
    /// What a move left behind stays so, for an executor that has not heard of the move.
    pub is_frozen: bool,
    cut_off: bool,
    pub owner_name: String,
    pub readers: Vec<String>,
    pub writers: Vec<String>,
    pub description: String,
    pub last_used_at: DateTime<Utc>,
    pub idle_seconds: i64,
    report: Option<Vec<u8>>,
    /// These two are of its site.
    pub draining: bool,
    pub main_folder: String,
}

/// Columns are named, so that one added by a newer version does not break a prepared statement.
macro_rules! select_workspaces {
    ($condition:literal) => {
        concat!(
            "SELECT id, owner, host_seat, name, profile, site, executor, epoch, description, last_used_at, report,
                    folder, has_storage, job, is_copy, cut_off, owner_name, readers, writers,
                 (frozen_by IS NOT NULL
                     AND (is_copy OR EXISTS (SELECT FROM jobs WHERE seq = frozen_by AND completed_at IS NULL))) AS is_frozen,
                    greatest(extract(epoch FROM now() - last_used_at), 0)::bigint AS idle_seconds,
                    (SELECT draining FROM sites WHERE sites.id = site) AS draining,
                    (SELECT main_folder FROM sites WHERE sites.id = site) AS main_folder
             FROM workspaces WHERE deleted_at IS NULL AND ",
            $condition
        )
    };
}

impl WorkspaceRow {
    pub fn report(&self) -> Option<WorkspaceReport> {
        self.report.as_deref().map(decode)
    }

    pub fn message(&self) -> Workspace {
        Workspace {
            hold: Some(Hold { workspace_id: self.id.to_string(), epoch: self.epoch.cast_unsigned() }),
            owner: self.owner.to_string(),
            name: self.name.clone(),
            profile: self.profile.clone(),
            host_seat: self.host_seat,
            folder: self.folder.clone(),
            has_storage: self.has_storage,
            is_a_jobs: self.job.is_some() && !self.is_copy,
            is_frozen: self.is_frozen,
            is_cut_off: self.cut_off,
            readers: self.readers.clone(),
            writers: self.writers.clone(),
        }
    }

    pub fn placement(&self) -> Placement {
        Placement { site: self.site.to_string(), executor: self.executor.to_string(), workspace: Some(self.message()) }
    }

    /// No list shows it, and it goes when its job has ended.
    pub fn is_hidden(&self) -> bool {
        self.job.is_some()
    }

    /// What `caller` calls it.
    pub fn name_for(&self, caller: OwnerId) -> String {
        if caller == self.owner { self.name.clone() } else { format!("{}/{}", self.owner_name, self.name) }
    }
}

pub struct NewWorkspace<'a> {
    pub owner: OwnerId,
    pub host_seat: bool,
    pub name: &'a str,
    pub profile: &'a str,
    pub executor: &'a ExecutorRow,
    /// The orchestration that it goes with.
    pub job: Option<i64>,
}

impl Store {
    pub async fn workspace(&self, owner: OwnerId, host_seat: bool, name: &str) -> sqlx::Result<Option<WorkspaceRow>> {
        let sql = select_workspaces!("owner = $1 AND host_seat = $2 AND name = $3");
        sqlx::query_as(sql).bind(owner).bind(host_seat).bind(comparable(name)).fetch_optional(&self.pool).await
    }

    pub async fn workspace_by_id(&self, id: WorkspaceId) -> sqlx::Result<Option<WorkspaceRow>> {
        sqlx::query_as(select_workspaces!("id = $1")).bind(id).fetch_optional(&self.pool).await
    }

    pub async fn workspace_at(&self, site: &SiteId, id: WorkspaceId) -> sqlx::Result<Option<WorkspaceRow>> {
        sqlx::query_as(select_workspaces!("site = $1 AND id = $2")).bind(site).bind(id).fetch_optional(&self.pool).await
    }

    pub async fn workspaces_of(&self, site: &SiteId, executor: ExecutorId) -> sqlx::Result<Vec<WorkspaceRow>> {
        sqlx::query_as(select_workspaces!("site = $1 AND executor = $2"))
            .bind(site)
            .bind(executor)
            .fetch_all(&self.pool)
            .await
    }

    /// One owner's named workspaces, or everyone's, the last used first.
    pub async fn named_workspaces(&self, owner: Option<OwnerId>) -> sqlx::Result<Vec<WorkspaceRow>> {
        let sql = select_workspaces!(
            "NOT host_seat AND job IS NULL AND owner = coalesce($1, owner) ORDER BY last_used_at DESC, name"
        );
        sqlx::query_as(sql).bind(owner).fetch_all(&self.pool).await
    }

    pub async fn sandbox_of(&self, job: i64) -> sqlx::Result<Option<WorkspaceRow>> {
        sqlx::query_as(select_workspaces!("job = $1")).bind(job).fetch_optional(&self.pool).await
    }

    /// Those whose jobs have ended.
    pub async fn abandoned_sandboxes(&self) -> sqlx::Result<Vec<WorkspaceRow>> {
        let sql = select_workspaces!(
            "job IS NOT NULL AND NOT EXISTS (SELECT FROM jobs WHERE seq = job AND completed_at IS NULL) LIMIT 16"
        );
        sqlx::query_as(sql).fetch_all(&self.pool).await
    }

    pub async fn cut_off(&self, job: i64) -> sqlx::Result<()> {
        let sql = "UPDATE workspaces SET cut_off = true WHERE job = $1 AND deleted_at IS NULL";
        sqlx::query(sql).bind(job).execute(&self.pool).await.map(drop)
    }

    /// With its host seats.
    pub async fn all_workspaces(&self, owner: OwnerId) -> sqlx::Result<Vec<WorkspaceRow>> {
        sqlx::query_as(select_workspaces!("owner = $1 ORDER BY name")).bind(owner).fetch_all(&self.pool).await
    }

    /// Other owners' workspaces that are shared with one of `grantees`.
    pub async fn shared_with(&self, guest: OwnerId, grantees: &[String]) -> sqlx::Result<Vec<WorkspaceRow>> {
        let sql = select_workspaces!("(readers || writers) && $2 AND owner <> $1 ORDER BY last_used_at DESC, name");
        sqlx::query_as(sql).bind(guest).bind(grantees).fetch_all(&self.pool).await
    }

    pub async fn unfinished_by_workspace(&self) -> sqlx::Result<std::collections::HashMap<WorkspaceId, i64>> {
        let sql =
            "SELECT workspace, count(*) FROM jobs WHERE completed_at IS NULL AND workspace IS NOT NULL GROUP BY 1";
        Ok(sqlx::query_as(sql).fetch_all(&self.pool).await?.into_iter().collect())
    }

    pub async fn mark_used(&self, site: &SiteId, ids: &[WorkspaceId]) -> sqlx::Result<()> {
        if !ids.is_empty() {
            let sql = "UPDATE workspaces SET last_used_at = now() WHERE id = ANY(ARRAY(
                           SELECT id FROM workspaces WHERE site = $1 AND id = ANY($2) FOR NO KEY UPDATE SKIP LOCKED))";
            sqlx::query(sql).bind(site).bind(ids).execute(&self.pool).await?;
        }
        Ok(())
    }

    pub async fn mark_stored(&self, site: &SiteId, ids: &[WorkspaceId]) -> sqlx::Result<()> {
        if !ids.is_empty() {
            let sql = "UPDATE workspaces SET has_storage = true WHERE id = ANY(ARRAY(
                           SELECT id FROM workspaces WHERE site = $1 AND id = ANY($2) FOR NO KEY UPDATE SKIP LOCKED))";
            sqlx::query(sql).bind(site).bind(ids).execute(&self.pool).await?;
        }
        Ok(())
    }

    pub async fn describe_workspace(&self, id: WorkspaceId, description: &str) -> sqlx::Result<()> {
        let sql = "UPDATE workspaces SET description = $2 WHERE id = $1";
        sqlx::query(sql).bind(id).bind(comparable(description)).execute(&self.pool).await.map(drop)
    }

    pub async fn store_report(&self, id: WorkspaceId, report: &WorkspaceReport) -> sqlx::Result<()> {
        let sql = "UPDATE workspaces SET report = $2 WHERE id = $1";
        sqlx::query(sql).bind(id).bind(report.encode_to_vec()).execute(&self.pool).await.map(drop)
    }

    /// Frees the name, and ends with `unstarted` the jobs that still wait. Those that run end with their leases.
    pub async fn delete_workspace(&self, id: WorkspaceId, unstarted: &Outcome) -> sqlx::Result<()> {
        let sql = "WITH waiting AS (
                       UPDATE jobs SET status = 'cancelled', outcome = $2, completed_at = now()
                       WHERE workspace = $1 AND completed_at IS NULL AND lease_until_ms IS NULL)
                   UPDATE workspaces SET deleted_at = now(), name = name || '/' || id, report = NULL
                   WHERE id = $1 AND deleted_at IS NULL";
        sqlx::query(sql).bind(id).bind(unstarted.encode_to_vec()).execute(&self.pool).await.map(drop)
    }

    /// Returns the existing one if the name is taken.
    pub async fn create_workspace(&self, new: NewWorkspace<'_>) -> sqlx::Result<WorkspaceRow> {
        let sql = "INSERT INTO workspaces (id, owner, host_seat, name, profile, site, executor, epoch, folder, job)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, next_epoch(0), $4 || '-' || right($1::text, 12), $8)
                   ON CONFLICT DO NOTHING";
        let insert = sqlx::query(sql).bind(WorkspaceId::random()).bind(new.owner).bind(new.host_seat).bind(new.name);
        insert
            .bind(new.profile)
            .bind(&new.executor.site)
            .bind(new.executor.id)
            .bind(new.job)
            .execute(&self.pool)
            .await?;
        self.workspace(new.owner, new.host_seat, new.name).await?.ok_or(sqlx::Error::RowNotFound)
    }

    pub async fn census(&self, site: &SiteId, ids: &[WorkspaceId]) -> sqlx::Result<Census> {
        let sql = "SELECT coalesce(array_agg(id::text) FILTER (WHERE deleted_at IS NULL), '{}'),
                          coalesce(array_agg(id::text) FILTER (WHERE deleted_at IS NOT NULL AND site = $1), '{}')
                   FROM workspaces WHERE id = ANY($2)";
        let (living, deleted) = sqlx::query_as(sql).bind(site).bind(ids).fetch_one(&self.pool).await?;
        Ok(Census { living, deleted })
    }

    /// Gives the ready sibling that holds the fewest workspaces as many of `movable` as evens the two out, or all of
    /// them if their holder is not ready.
    pub async fn share_out(&self, site: &SiteId, from: ExecutorId, movable: &[WorkspaceId]) -> sqlx::Result<()> {
        let sql = "WITH held AS (
                       SELECT e.id, unready, (SELECT count(*) FROM workspaces w
                                     WHERE w.site = $1 AND w.executor = e.id AND w.deleted_at IS NULL) AS count
                       FROM executors e WHERE e.site = $1),
                   heir AS (SELECT id, count FROM held WHERE id <> $2 AND NOT unready ORDER BY count LIMIT 1)
                   UPDATE workspaces SET executor = (SELECT id FROM heir), epoch = next_epoch(epoch) WHERE id = ANY(ARRAY(
                       SELECT id FROM workspaces WHERE site = $1 AND executor = $2 AND id = ANY($3) AND deleted_at IS NULL
                       LIMIT greatest((SELECT CASE WHEN unready THEN own.count ELSE (own.count - heir.count) / 2 END
                                       FROM held own, heir WHERE own.id = $2), 0)
                       FOR NO KEY UPDATE SKIP LOCKED))";
        sqlx::query(sql).bind(site).bind(from).bind(movable).execute(&self.pool).await.map(drop)
    }

    /// Gives all that a lost executor held to another of its site, under higher epochs.
    pub async fn hand_over(&self, site: &SiteId, lost: ExecutorId, heir: ExecutorId) -> sqlx::Result<()> {
        let sql = "WITH gone AS (DELETE FROM executors WHERE site = $1 AND id = $2 AND id <> $3)
                   UPDATE workspaces SET executor = $3, epoch = next_epoch(epoch)
                   WHERE site = $1 AND executor = $2 AND executor <> $3";
        let moved = sqlx::query(sql).bind(site).bind(lost).bind(heir).execute(&self.pool).await?.rows_affected();
        if moved > 0 {
            tracing::info!(%site, from = %lost, to = %heir, workspaces = moved, "workspaces adopted");
        }
        Ok(())
    }
}
