//! Snapshots, and the packs that they use. A foreign key keeps a pack for as long as any snapshot uses it, or may.

use std::time::Duration;

use chrono::{DateTime, Utc};
use prost::Message;
use toolyard_proto::v1::{PackIndex, SnapshotRecipe, SnapshotTask, TransferReport};
use toolyard_proto::{JobId, OwnerId, WorkspaceId};
use uuid::Uuid;

use super::{Store, WorkspaceRow, comparable, decode, sql_millis};

#[derive(sqlx::FromRow)]
pub struct SnapshotRow {
    pub id: String,
    pub workspace: WorkspaceId,
    pub workspace_name: String,
    pub profile: String,
    pub description: String,
    pub created_at: DateTime<Utc>,
    pub entries: i64,
    pub bytes: i64,
    pub is_complete: bool,
}

impl Store {
    /// Those that are whole, the newest first.
    pub async fn snapshots(&self, owner: OwnerId) -> sqlx::Result<Vec<SnapshotRow>> {
        let sql = "SELECT id, workspace, workspace_name, profile, description, created_at, entries, bytes,
                       flaws IS NULL AS is_complete FROM snapshots
                   WHERE owner = $1 AND recipe IS NOT NULL ORDER BY created_at DESC";
        sqlx::query_as(sql).bind(owner).fetch_all(&self.pool).await
    }

    /// With what it left out.
    pub async fn recipe(&self, owner: OwnerId, id: &str) -> sqlx::Result<Option<(SnapshotRecipe, TransferReport)>> {
        let sql =
            "SELECT recipe, coalesce(flaws, '') FROM snapshots WHERE owner = $1 AND id = $2 AND recipe IS NOT NULL";
        let found: Option<(Vec<u8>, Vec<u8>)> =
            sqlx::query_as(sql).bind(owner).bind(id).fetch_optional(&self.pool).await?;
        Ok(found.map(|(recipe, flaws)| (decode(&recipe), decode(&flaws))))
    }

    pub async fn stop_reusing(&self, recipe: &SnapshotRecipe) -> sqlx::Result<()> {
        let update = sqlx::query("UPDATE snapshot_packs SET chunks = '' WHERE id = ANY($1)");
        update.bind(packs_of(recipe)).execute(&self.pool).await.map(drop)
    }

    /// The unfinished jobs of the kind `snapshot`.
    pub async fn snapshot_tasks(&self) -> sqlx::Result<Vec<(JobId, SnapshotTask)>> {
        let sql = "SELECT id, spec FROM jobs WHERE completed_at IS NULL AND sort = 'orchestration' AND kind = $1";
        let jobs: Vec<(JobId, Vec<u8>)> =
            sqlx::query_as(sql).bind(crate::snapshots::KIND).fetch_all(&self.pool).await?;
        Ok(jobs.into_iter().map(|(id, spec)| (id, decode(&spec))).collect())
    }

    /// Returns the packs that it may use.
    pub async fn begin_snapshot(&self, task: &SnapshotTask, of: &WorkspaceRow, job: i64) -> sqlx::Result<Vec<Uuid>> {
        let sql = "WITH begun AS (
                       INSERT INTO snapshots (id, owner, workspace, workspace_name, profile, description, job)
                       VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING
                   ), packs AS (SELECT id FROM snapshot_packs WHERE owner = $2 FOR KEY SHARE
                   ), kept AS (INSERT INTO snapshot_uses SELECT $1, id FROM packs ON CONFLICT DO NOTHING)
                   SELECT id FROM packs";
        let begin =
            sqlx::query_scalar(sql).bind(&task.snapshot).bind(of.owner).bind(of.id).bind(&of.name).bind(&of.profile);
        begin.bind(comparable(&task.description)).bind(job).fetch_all(&self.pool).await
    }

    pub async fn pack_indexes(&self, packs: &[Uuid]) -> sqlx::Result<Vec<(Uuid, PackIndex)>> {
        let select = sqlx::query_as::<_, (Uuid, Vec<u8>)>(
            "SELECT id, chunks FROM snapshot_packs WHERE id = ANY($1) ORDER BY id",
        );
        Ok(select
            .bind(packs)
            .fetch_all(&self.pool)
            .await?
            .into_iter()
            .map(|(id, chunks)| (id, decode(&chunks)))
            .collect())
    }

    /// False if the owner's packs would then take more than `quota`.
    pub async fn add_pack(
        &self,
        owner: OwnerId,
        snapshot: &str,
        pack: Uuid,
        index: &PackIndex,
        quota: u64,
    ) -> sqlx::Result<bool> {
        let sql = "WITH pack AS (
                       INSERT INTO snapshot_packs SELECT $3, $1, $4, $5
                       WHERE (SELECT coalesce(sum(bytes), 0) FROM snapshot_packs WHERE owner = $1) + $4 <= $6 RETURNING id)
                   INSERT INTO snapshot_uses SELECT $2, id FROM pack";
        let bytes: i64 = index.chunks.iter().map(|chunk| i64::from(chunk.length)).sum();
        let insert = sqlx::query(sql).bind(owner).bind(snapshot).bind(pack).bind(bytes).bind(index.encode_to_vec());
        Ok(insert.bind(i64::try_from(quota).unwrap_or(i64::MAX)).execute(&self.pool).await?.rows_affected() == 1)
    }

    /// False if it has been deleted.
    pub async fn finish_snapshot(
        &self,
        id: &str,
        recipe: &SnapshotRecipe,
        report: &TransferReport,
    ) -> sqlx::Result<bool> {
        let sql = "WITH done AS (
                       UPDATE snapshots SET recipe = $2, entries = $3, bytes = $4, flaws = $6, created_at = now()
                       WHERE id = $1 AND recipe IS NULL RETURNING id
                   ), unused AS (DELETE FROM snapshot_uses WHERE snapshot = (SELECT id FROM done) AND pack <> ALL($5))
                   SELECT EXISTS (SELECT FROM snapshots WHERE id = $1)";
        let flaws = (report.flaw_count > 0).then(|| report.encode_to_vec());
        let finish = sqlx::query_scalar(sql).bind(id).bind(recipe.encode_to_vec()).bind(report.entries.cast_signed());
        finish.bind(report.bytes.cast_signed()).bind(packs_of(recipe)).bind(flaws).fetch_one(&self.pool).await
    }

    /// One of the owner's, or all. Returns how many.
    pub async fn delete_snapshots(&self, owner: OwnerId, id: Option<&str>) -> sqlx::Result<u64> {
        let delete = sqlx::query("DELETE FROM snapshots WHERE owner = $1 AND id = coalesce($2, id)");
        Ok(delete.bind(owner).bind(id.map(comparable)).execute(&self.pool).await?.rows_affected())
    }

    /// Deletes the snapshots that are too old or were given up, and makes litter of the packs that none uses.
    pub async fn sweep_snapshots(&self, retention: Duration) -> sqlx::Result<()> {
        let sql = "DELETE FROM snapshots WHERE CASE WHEN recipe IS NULL
                       THEN NOT EXISTS (SELECT FROM jobs WHERE seq = job AND completed_at IS NULL)
                       ELSE created_at < now() - $1 * interval '1 millisecond' END";
        sqlx::query(sql).bind(sql_millis(retention)).execute(&self.pool).await?;
        let sql = "WITH unused AS (
                       DELETE FROM snapshot_packs WHERE NOT EXISTS (SELECT FROM snapshot_uses WHERE pack = id) RETURNING id, owner)
                   INSERT INTO snapshot_litter SELECT id, owner FROM unused";
        match sqlx::query(sql).execute(&self.pool).await {
            // A snapshot has just begun. The next sweep sees what it left unused.
            Err(sqlx::Error::Database(error)) if error.is_foreign_key_violation() => Ok(()),
            swept => swept.map(drop),
        }
    }

    pub async fn litter(&self) -> sqlx::Result<Vec<(OwnerId, Uuid)>> {
        sqlx::query_as("SELECT owner, id FROM snapshot_litter LIMIT 10000").fetch_all(&self.pool).await
    }

    pub async fn forget_litter(&self, pack: Uuid) -> sqlx::Result<()> {
        sqlx::query("DELETE FROM snapshot_litter WHERE id = $1").bind(pack).execute(&self.pool).await.map(drop)
    }
}

fn packs_of(recipe: &SnapshotRecipe) -> Vec<Uuid> {
    let packs = recipe.spans.iter().filter_map(|span| Uuid::from_slice(&span.pack).ok());
    std::collections::BTreeSet::from_iter(packs).into_iter().collect()
}
