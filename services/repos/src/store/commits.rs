//! Commits that are on no remote yet.

use std::path::Path;

use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Store, Stored, failure};
use crate::workspace::disk_failure;

const PART_BYTES: u64 = 1 << 20;

impl Store {
    /// Unless it is kept already.
    pub async fn keep_commit(&self, job: i64, commit: &str, parent: &str, pack: &Path) -> Stored<()> {
        let (mut pack, mut all) =
            (File::open(pack).await.map_err(disk_failure)?, self.pool.begin().await.map_err(failure)?);
        for part in 0.. {
            let mut data = Vec::new();
            (&mut pack).take(PART_BYTES).read_to_end(&mut data).await.map_err(disk_failure)?;
            let insert = sqlx::query("INSERT INTO kept_commits VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING");
            let insert = insert.bind(job).bind(commit).bind::<i32>(part).bind(parent).bind(&data);
            if data.is_empty() || insert.execute(&mut *all).await.map_err(failure)?.rows_affected() == 0 {
                break;
            }
        }
        all.commit().await.map_err(failure)
    }

    pub async fn parent_of_kept(&self, job: i64, commit: &str) -> Stored<Option<String>> {
        let sql = "SELECT parent FROM kept_commits WHERE job = $1 AND commit = $2 AND part = 0";
        sqlx::query_scalar(sql).bind(job).bind(commit).fetch_optional(&self.pool).await.map_err(failure)
    }

    pub async fn read_kept(&self, job: i64, commit: &str, to: &Path) -> Stored<()> {
        let mut pack = File::create(to).await.map_err(disk_failure)?;
        for part in 0.. {
            let read = sqlx::query_scalar("SELECT data FROM kept_commits WHERE job = $1 AND commit = $2 AND part = $3");
            let read = read.bind(job).bind(commit).bind::<i32>(part).fetch_optional(&self.pool);
            let Some(data): Option<Vec<u8>> = read.await.map_err(failure)? else { break };
            pack.write_all(&data).await.map_err(disk_failure)?;
        }
        pack.flush().await.map_err(disk_failure)
    }
}
