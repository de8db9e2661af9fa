//! Tasks, their models' places, and checks that have passed.

use chrono::{DateTime, Utc};
use prost::Message;
use toolyard_proto::OwnerId;
use toolyard_proto::v1::{Lease, Placement, TaskSpec, TaskState};

use super::{Store, Stored, failure, signed};

#[derive(Clone, Copy, PartialEq, sqlx::Type, serde::Serialize)]
#[sqlx(type_name = "text", rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Queued,
    Backend,
    Prepare,
    Running,
    Seal,
    Ended,
}

#[derive(sqlx::FromRow)]
pub struct OpenTask {
    pub id: String,
    pub job_id: String,
    pub model: Option<String>,
    pub repository: String,
    pub phase: Phase,
    pub created_at: DateTime<Utc>,
}

impl Store {
    /// Unless it is there already.
    pub async fn add_task(&self, job: i64, job_id: &str, spec: &TaskSpec) -> Stored<()> {
        let sql = "INSERT INTO repo_tasks (job, job_id, owner, id, model, repository)
                   SELECT $1, $2, $3::uuid, $4, $5, $6 ON CONFLICT DO NOTHING";
        let owner = spec.principal.as_ref().map(|principal| &principal.id);
        let insert = sqlx::query(sql).bind(job).bind(job_id).bind(owner).bind(&spec.id);
        let insert = insert.bind(spec.agent.as_ref().map(|agent| &agent.model)).bind(&spec.repository);
        insert.execute(&self.pool).await.map(drop).map_err(failure)
    }

    /// Fences earlier holders. `None` if a later one has it.
    pub async fn take_task(&self, lease: &Lease) -> Stored<Option<(Phase, TaskState)>> {
        let sql =
            "UPDATE repo_tasks SET epoch = $2, seen_at = now() WHERE job = $1 AND epoch <= $2 RETURNING phase, state";
        let take = sqlx::query_as::<_, (Phase, Vec<u8>)>(sql).bind(lease.job).bind(signed(lease.epoch));
        let taken = take.fetch_optional(&self.pool).await.map_err(failure)?;
        Ok(taken.map(|(phase, state)| (phase, TaskState::decode(&state[..]).unwrap_or_default())))
    }

    /// False if a later holder has it. Its token dies once its agent has stopped.
    pub async fn save_task(&self, lease: &Lease, phase: Phase, state: &TaskState) -> Stored<bool> {
        let sql = "UPDATE repo_tasks SET phase = $3, state = $4, seen_at = now(),
                       token_hash = CASE WHEN $3 IN ('prepare', 'running') THEN token_hash END
                   WHERE job = $1 AND epoch = $2";
        let save = sqlx::query(sql).bind(lease.job).bind(signed(lease.epoch)).bind(phase).bind(state.encode_to_vec());
        Ok(save.execute(&self.pool).await.map_err(failure)?.rows_affected() == 1)
    }

    pub async fn touch_task(&self, lease: &Lease) -> Stored<()> {
        let touch = sqlx::query("UPDATE repo_tasks SET seen_at = now() WHERE job = $1 AND epoch = $2");
        touch.bind(lease.job).bind(signed(lease.epoch)).execute(&self.pool).await.map(drop).map_err(failure)
    }

    /// Whether it has one of its model's places now. Those that have waited longer go first. A task that no replica
    /// has seen to for two minutes does not count.
    pub async fn take_place(&self, lease: &Lease, model: &str, places: u32) -> Stored<bool> {
        let sql = "UPDATE repo_tasks own SET phase = 'backend' WHERE job = $1 AND epoch = $2 AND (phase <> 'queued' OR $4 > (
                       SELECT count(*) FROM repo_tasks WHERE model = $3 AND phase <> 'ended' AND phase <> 'seal'
                           AND (phase <> 'queued' OR (job < own.job AND epoch > 0)) AND seen_at > now() - interval '2 minutes'))";
        let take = async {
            let mut turn = self.pool.begin().await?;
            sqlx::query("SELECT pg_advisory_xact_lock(9002, hashtext($1))").bind(model).execute(&mut *turn).await?;
            let update = sqlx::query(sql).bind(lease.job).bind(signed(lease.epoch)).bind(model).bind(i64::from(places));
            let has_place = update.execute(&mut *turn).await?.rows_affected() == 1;
            turn.commit().await.map(|()| has_place)
        };
        take.await.map_err(failure)
    }

    pub async fn admit_token(&self, lease: &Lease, hash: &[u8], sandbox: &Placement, budget: u64) -> Stored<()> {
        let sql =
            "UPDATE repo_tasks SET token_hash = $3, site = $4, sandbox = $5, budget = $6 WHERE job = $1 AND epoch = $2";
        let id =
            sandbox.workspace.as_ref().and_then(|workspace| workspace.hold.as_ref()).map(|hold| &hold.workspace_id);
        let update = sqlx::query(sql).bind(lease.job).bind(signed(lease.epoch)).bind(hash).bind(&sandbox.site).bind(id);
        update.bind(signed(budget)).execute(&self.pool).await.map(drop).map_err(failure)
    }

    /// As far as this service knows: one whose job ended without it is among them.
    pub async fn open_tasks(&self, owner: OwnerId) -> Stored<Vec<OpenTask>> {
        let sql = "SELECT id, job_id, model, repository, phase, created_at FROM repo_tasks
                   WHERE owner = $1 AND phase <> 'ended' ORDER BY job DESC LIMIT 200";
        sqlx::query_as(sql).bind(owner).fetch_all(&self.pool).await.map_err(failure)
    }

    pub async fn end_task(&self, id: &str) -> Stored<()> {
        let sql = "UPDATE repo_tasks SET phase = 'ended', token_hash = NULL WHERE id = $1";
        sqlx::query(sql).bind(id).execute(&self.pool).await.map(drop).map_err(failure)
    }

    /// Its owner and its job's id.
    pub async fn delegation(&self, id: &str) -> Stored<Option<(OwnerId, String)>> {
        let sql = "SELECT owner, job_id FROM repo_tasks WHERE id = $1 AND model IS NOT NULL";
        sqlx::query_as(sql).bind(id).fetch_optional(&self.pool).await.map_err(failure)
    }

    pub async fn delete_task(&self, id: &str) -> Stored<()> {
        sqlx::query("DELETE FROM repo_tasks WHERE id = $1")
            .bind(id)
            .execute(&self.pool)
            .await
            .map(drop)
            .map_err(failure)
    }

    pub async fn passed_checks(&self, owner: OwnerId, key: &[u8]) -> Stored<Option<String>> {
        let sql = "SELECT result FROM passed_checks WHERE owner = $1 AND key = $2";
        sqlx::query_scalar(sql).bind(owner).bind(key).fetch_optional(&self.pool).await.map_err(failure)
    }

    /// `None` forgets an earlier pass.
    pub async fn keep_checks(&self, owner: OwnerId, key: &[u8], job: i64, result: Option<&str>) -> Stored<()> {
        let sql = "WITH failed AS (DELETE FROM passed_checks WHERE owner = $1 AND key = $2 AND $4::text IS NULL)
                   INSERT INTO passed_checks SELECT $1, $2, $3, $4 WHERE $4 IS NOT NULL
                   ON CONFLICT (owner, key) DO UPDATE SET job = $3, result = $4";
        sqlx::query(sql)
            .bind(owner)
            .bind(key)
            .bind(job)
            .bind(result)
            .execute(&self.pool)
            .await
            .map(drop)
            .map_err(failure)
    }
}
