//! Workspaces while their files are replaced, forked or moved. A copy is hidden until it is whole, and is deleted like a
//! job's sandbox if its job ends before that.

use toolyard_proto::v1::{Lease, SnapshotTask};
use toolyard_proto::{OwnerId, WorkspaceId};

use super::{ExecutorRow, Store, WorkspaceRow, comparable};

impl Store {
    /// Until the job has ended. False if another has frozen it.
    pub async fn freeze(&self, workspace: WorkspaceId, job: i64) -> sqlx::Result<bool> {
        let sql = "UPDATE workspaces SET frozen_by = $2 WHERE id = $1
                   AND NOT EXISTS (SELECT FROM jobs WHERE seq = frozen_by AND seq <> $2 AND completed_at IS NULL)";
        Ok(sqlx::query(sql).bind(workspace).bind(job).execute(&self.pool).await?.rows_affected() == 1)
    }

    pub async fn create_copy(
        &self,
        id: WorkspaceId,
        owner: OwnerId,
        task: &SnapshotTask,
        job: i64,
        (executor, profile): (ExecutorRow, String),
    ) -> sqlx::Result<WorkspaceRow> {
        // No name that a caller can choose has a dot.
        let sql = "INSERT INTO workspaces (id, owner, host_seat, name, profile, site, executor, epoch, folder, job, is_copy, description)
                   VALUES ($1, $2, false, 'copy.' || $7, $4, $5, $6, next_epoch(0), $3 || '-' || right($1::text, 12), $7, true, $8)
                   ON CONFLICT DO NOTHING";
        let insert =
            sqlx::query(sql).bind(id).bind(owner).bind(&task.name).bind(profile).bind(&executor.site).bind(executor.id);
        insert.bind(job).bind(comparable(&task.description)).execute(&self.pool).await?;
        self.workspace_by_id(id).await?.ok_or(sqlx::Error::RowNotFound)
    }

    /// Gives the copy its name. With `instead_of` it also takes over that one's guests and jobs, and that one is hidden.
    /// False if the name is taken, the lease is lost, or the original is no longer what was copied.
    pub async fn publish_copy(
        &self,
        lease: &Lease,
        copy: &WorkspaceRow,
        name: &str,
        instead_of: Option<&WorkspaceRow>,
    ) -> sqlx::Result<bool> {
        let mut transaction = self.pool.begin().await?;
        let sql = "UPDATE workspaces SET job = NULL, is_copy = false WHERE id = $1 AND deleted_at IS NULL
                   AND job = (SELECT seq FROM jobs WHERE seq = $2 AND epoch = $3 AND lease_until_ms IS NOT NULL)";
        let reveal = sqlx::query(sql).bind(copy.id).bind(lease.job).bind(lease.epoch.cast_signed());
        if reveal.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        if let Some(original) = instead_of {
            let sql = "WITH old AS (
                           UPDATE workspaces SET name = 'moved.' || $3, job = $3, is_copy = true, readers = '{}', writers = '{}'
                           WHERE id = $2 AND owner = $4 AND name = $5 AND deleted_at IS NULL RETURNING id
                       ), guests AS (UPDATE guests SET workspace = $1 WHERE workspace = $2
                       ), jobs AS (UPDATE jobs SET workspace = $1 WHERE workspace = $2 AND completed_at IS NOT NULL
                       ), snapshots AS (UPDATE snapshots SET workspace = $1 WHERE workspace = $2)
                       UPDATE workspaces SET (description, owner_name, readers, writers, last_used_at) =
                           (SELECT description, owner_name, readers, writers, last_used_at FROM workspaces WHERE id = $2)
                       WHERE id = $1 AND EXISTS (SELECT FROM old)";
            let swap = sqlx::query(sql).bind(copy.id).bind(original.id).bind(lease.job).bind(copy.owner).bind(name);
            if swap.execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
        }
        let rename = sqlx::query("UPDATE workspaces SET name = $2 WHERE id = $1").bind(copy.id).bind(name);
        match rename.execute(&mut *transaction).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(false),
            Err(error) => Err(error),
            Ok(_) => transaction.commit().await.map(|()| true),
        }
    }
}
