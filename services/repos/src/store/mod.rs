//! All of the repos service's SQL.

mod ledger;
mod tasks;

use sqlx::PgPool;
use toolyard_catalog::{Code, Failure};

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

fn failure(error: sqlx::Error) -> Failure {
    if is_outage(&error) {
        return Failure::new(Code::Unavailable, "Postgres cannot be reached or written to. Try again shortly.");
    }
    tracing::error!(%error, "a query failed");
    Failure::new(Code::Internal, "A query of the repos service failed. Its log has the cause.")
}

fn signed(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}

fn is_outage(error: &sqlx::Error) -> bool {
    // The first two characters of an SQLSTATE are its class. These are faults in a query or its data.
    let is_our_fault = |state: &str| ["22", "23", "42", "P0"].iter().any(|class| state.starts_with(class));
    match error.as_database_error() {
        Some(error) => !is_our_fault(&error.code().unwrap_or_default()),
        None => !matches!(error, sqlx::Error::ColumnDecode { .. } | sqlx::Error::RowNotFound),
    }
}
