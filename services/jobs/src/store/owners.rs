//! Sharing, handing over, and owners who leave.

use toolyard_proto::{JobId, OwnerId, WorkspaceId};

use super::{Store, WorkspaceRow};

impl Store {
    /// `writes` is `None` to stop sharing with the grantee.
    pub async fn share(
        &self,
        id: WorkspaceId,
        owner_name: &str,
        grantee: &str,
        writes: Option<bool>,
    ) -> sqlx::Result<()> {
        let sql = "UPDATE workspaces SET owner_name = $2,
                       readers = array_remove(readers, $3) || CASE WHEN NOT $4 THEN ARRAY[$3] END,
                       writers = array_remove(writers, $3) || CASE WHEN $4 THEN ARRAY[$3] END
                   WHERE id = $1";
        sqlx::query(sql).bind(id).bind(owner_name).bind(grantee).bind(writes).execute(&self.pool).await.map(drop)
    }

    pub async fn record_guest(&self, workspace: WorkspaceId, guest: OwnerId, grantees: &[String]) -> sqlx::Result<()> {
        let sql = "INSERT INTO guests (workspace, owner, grantees) VALUES ($1, $2, $3)
                   ON CONFLICT (workspace, owner) DO UPDATE SET grantees = $3 WHERE guests.grantees <> $3";
        sqlx::query(sql).bind(workspace).bind(guest).bind(grantees).execute(&self.pool).await.map(drop)
    }

    pub async fn update_guest(&self, guest: OwnerId, grantees: &[String]) -> sqlx::Result<()> {
        let update = sqlx::query("UPDATE guests SET grantees = $2 WHERE owner = $1 AND grantees <> $2");
        update.bind(guest).bind(grantees).execute(&self.pool).await.map(drop)
    }

    /// Other owners' workspaces that they have used, as OWNER/NAME.
    pub async fn visited_by(&self, guest: OwnerId) -> sqlx::Result<Vec<String>> {
        let sql = "SELECT w.owner_name || '/' || w.name FROM guests g JOIN workspaces w ON w.id = g.workspace
                   WHERE g.owner = $1 AND w.owner <> $1 AND w.deleted_at IS NULL ORDER BY 1";
        sqlx::query_scalar(sql).bind(guest).fetch_all(&self.pool).await
    }

    pub async fn count_guests_jobs(&self, host: OwnerId) -> sqlx::Result<i64> {
        let sql = "SELECT count(*) FROM jobs j JOIN workspaces w ON w.id = j.workspace
                   WHERE j.completed_at IS NULL AND w.owner = $1 AND j.owner <> $1";
        sqlx::query_scalar(sql).bind(host).fetch_one(&self.pool).await
    }

    /// Whose a job is that a site says is `claimed`'s. A site cannot put jobs in a stranger's name.
    pub async fn owner_of_promoted(&self, workspace: &WorkspaceRow, claimed: &str) -> sqlx::Result<OwnerId> {
        let Some(claimed) = claimed.parse().ok().filter(|claimed: &OwnerId| *claimed != workspace.owner) else {
            return Ok(workspace.owner);
        };
        let guest = sqlx::query_scalar("SELECT owner FROM guests WHERE workspace = $1 AND owner = $2");
        Ok(guest.bind(workspace.id).bind(claimed).fetch_optional(&self.pool).await?.unwrap_or(workspace.owner))
    }

    /// Unfinished jobs whose owner is barred, or may no longer write in the workspace.
    pub async fn unwelcome_jobs(&self) -> sqlx::Result<Vec<(OwnerId, JobId)>> {
        let sql = "SELECT j.owner, j.id
                   FROM (SELECT * FROM jobs WHERE completed_at IS NULL AND NOT cancel_requested OFFSET 0) j
                   LEFT JOIN workspaces w ON w.id = j.workspace
                   WHERE EXISTS (SELECT FROM barred_owners WHERE owner = j.owner) OR (w.owner <> j.owner AND NOT EXISTS (
                       SELECT FROM guests WHERE workspace = w.id AND owner = j.owner AND grantees && w.writers))
                   ORDER BY j.status <> 'queued' LIMIT 200";
        sqlx::query_as(sql).fetch_all(&self.pool).await
    }

    pub async fn set_barred(&self, owner: OwnerId, barred: bool) -> sqlx::Result<()> {
        let sql = if barred {
            "INSERT INTO barred_owners VALUES ($1) ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM barred_owners WHERE owner = $1"
        };
        sqlx::query(sql).bind(owner).execute(&self.pool).await.map(drop)
    }

    pub async fn demote_writers(&self, workspace: WorkspaceId) -> sqlx::Result<()> {
        let sql = "UPDATE workspaces SET readers = readers || writers, writers = '{}' WHERE id = $1";
        sqlx::query(sql).bind(workspace).execute(&self.pool).await.map(drop)
    }

    /// False if the heir has a workspace of that name. Whom it is shared with stays.
    pub async fn transfer(
        &self,
        workspace: &WorkspaceRow,
        heir: OwnerId,
        heir_name: &str,
        name: &str,
    ) -> sqlx::Result<bool> {
        // The last owner is noted as a guest, so that a command which becomes a job after this is still theirs.
        let sql = "WITH noted AS (INSERT INTO guests VALUES ($1, $2, '{}') ON CONFLICT DO NOTHING)
                   UPDATE workspaces SET owner = $3, owner_name = $4, name = $5 WHERE id = $1 AND owner = $2 AND deleted_at IS NULL";
        let update = sqlx::query(sql).bind(workspace.id).bind(workspace.owner).bind(heir).bind(heir_name).bind(name);
        match update.execute(&self.pool).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(false),
            done => done.map(|_| true),
        }
    }

    /// What is left of an owner once their workspaces and jobs are gone.
    pub async fn erase(&self, owner: OwnerId, name: &str) -> sqlx::Result<()> {
        let sql = "WITH checkpoints AS (DELETE FROM checkpoints WHERE owner = $1),
                        receipts AS (DELETE FROM receipts WHERE owner = $1),
                        guests AS (DELETE FROM guests WHERE owner = $1),
                        barred AS (DELETE FROM barred_owners WHERE owner = $1)
                   UPDATE workspaces SET readers = array_remove(readers, $2), writers = array_remove(writers, $2)
                   WHERE (readers || writers) && ARRAY[$2]";
        sqlx::query(sql).bind(owner).bind(name).execute(&self.pool).await.map(drop)
    }
}
