//! All of the bridge's SQL.

mod github;
mod queues;
mod runs;
mod schedule;

use sqlx::PgPool;
use toolyard_catalog::Failure;
use toolyard_common::data_dir;
use toolyard_common::sql::failure;

pub use self::github::Limit;
pub use self::runs::{NewRun, Received, RunRow, Stop};

#[derive(Clone)]
pub struct Store {
    pool: PgPool,
}

type Stored<T> = Result<T, Failure>;

impl Store {
    pub fn new(pool: PgPool) -> Self {
        Self { pool }
    }

    /// Its tag and its key's seed. A start also makes each queue due.
    pub async fn installation(&self, queues: &[String]) -> Stored<(String, Vec<u8>)> {
        let sql = "WITH due AS (INSERT INTO bridge_queues (queue) SELECT DISTINCT lower(unnest($2::text[]))
                       ON CONFLICT (queue) DO UPDATE SET next_poll_at = now())
                   UPDATE bridge_installation SET seed = coalesce(seed, sha256($1)) RETURNING tag, seed";
        let query = sqlx::query_as(sql).bind(data_dir::random_secret().into_bytes()).bind(queues);
        query.fetch_one(&self.pool).await.map_err(failure)
    }

    pub async fn is_paused(&self) -> Stored<bool> {
        sqlx::query_scalar("SELECT paused FROM bridge_installation").fetch_one(&self.pool).await.map_err(failure)
    }

    pub async fn set_paused(&self, is_paused: bool) -> Stored<()> {
        self.execute(sqlx::query("UPDATE bridge_installation SET paused = $1").bind(is_paused)).await.map(drop)
    }

    /// Whether it changed a row.
    async fn execute(
        &self,
        query: sqlx::query::Query<'_, sqlx::Postgres, sqlx::postgres::PgArguments>,
    ) -> Stored<bool> {
        Ok(query.execute(&self.pool).await.map_err(failure)?.rows_affected() > 0)
    }
}
