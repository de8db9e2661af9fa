//! All of the repos service's SQL.

mod commits;
mod ledger;
mod tasks;

use sqlx::PgPool;
use toolyard_catalog::Failure;
use toolyard_common::sql::failure;

pub use self::ledger::{Ask, Tokens, Usage, Verdict};
pub use self::tasks::{OpenTask, Phase};

#[derive(Clone)]
pub struct Store {
    pool: PgPool,
}

type Stored<T> = Result<T, Failure>;

impl Store {
    pub fn new(pool: PgPool) -> Self {
        Self { pool }
    }

    pub async fn answers(&self) -> bool {
        sqlx::query("SELECT 1").execute(&self.pool).await.is_ok()
    }

    /// Requests that count against no budget any more.
    pub async fn prune(&self) -> Stored<()> {
        let sql = "DELETE FROM model_requests r WHERE created_at < now() - interval '1 day'
                       AND NOT EXISTS (SELECT FROM repo_tasks WHERE id = r.task AND phase <> 'ended')";
        sqlx::query(sql).execute(&self.pool).await.map(drop).map_err(failure)
    }
}

fn signed(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}
