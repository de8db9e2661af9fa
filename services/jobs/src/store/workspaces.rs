//! Workspaces and who holds them.

use toolyard_proto::v1::{Hold, Workspace};
use toolyard_proto::{ExecutorId, OwnerId, SiteId, WorkspaceId};

use super::{ExecutorRow, Store, comparable};

#[derive(sqlx::FromRow)]
pub struct WorkspaceRow {
    pub id: WorkspaceId,
    pub owner: OwnerId,
    pub host_seat: bool,
    pub name: String,
    pub profile: String,
    pub site: SiteId,
    pub executor: ExecutorId,
    pub epoch: i64,
}

/// Columns are named, so that one added by a newer version does not break a prepared statement.
macro_rules! select_workspaces {
    ($condition:literal) => {
        concat!("SELECT id, owner, host_seat, name, profile, site, executor, epoch FROM workspaces WHERE ", $condition)
    };
}

impl WorkspaceRow {
    pub fn message(&self) -> Workspace {
        Workspace {
            hold: Some(Hold { workspace_id: self.id.to_string(), epoch: self.epoch.cast_unsigned() }),
            owner: self.owner.to_string(),
            name: self.name.clone(),
            profile: self.profile.clone(),
            host_seat: self.host_seat,
        }
    }
}

pub struct NewWorkspace<'a> {
    pub owner: OwnerId,
    pub host_seat: bool,
    pub name: &'a str,
    pub profile: &'a str,
    pub executor: &'a ExecutorRow,
}

impl Store {
    pub async fn workspace(&self, owner: OwnerId, host_seat: bool, name: &str) -> sqlx::Result<Option<WorkspaceRow>> {
        let sql = select_workspaces!("owner = $1 AND host_seat = $2 AND name = $3");
        sqlx::query_as(sql).bind(owner).bind(host_seat).bind(comparable(name)).fetch_optional(&self.pool).await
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

    pub async fn workspace_names(&self, owner: OwnerId) -> sqlx::Result<Vec<String>> {
        let sql = "SELECT name FROM workspaces WHERE owner = $1 AND NOT host_seat";
        sqlx::query_scalar(sql).bind(owner).fetch_all(&self.pool).await
    }

    /// Returns the existing one if the name is taken.
    pub async fn create_workspace(&self, new: NewWorkspace<'_>) -> sqlx::Result<WorkspaceRow> {
        let sql = "INSERT INTO workspaces (id, owner, host_seat, name, profile, site, executor, epoch)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, next_epoch(0)) ON CONFLICT DO NOTHING";
        let insert = sqlx::query(sql).bind(WorkspaceId::random()).bind(new.owner).bind(new.host_seat).bind(new.name);
        insert.bind(new.profile).bind(&new.executor.site).bind(new.executor.id).execute(&self.pool).await?;
        self.workspace(new.owner, new.host_seat, new.name).await?.ok_or(sqlx::Error::RowNotFound)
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
