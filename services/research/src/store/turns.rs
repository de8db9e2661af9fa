//! Whose turn it is at an origin or a provider, among all replicas.

use std::time::Duration;

use super::{Store, interval};

/// No turn can be had in time.
pub struct Cooling {
    /// The status that began a cool-down. Empty if there is only a queue.
    pub cause: String,
    pub seconds: u64,
}

/// How far off a turn may be, for the queue and for a cool-down.
#[derive(Clone, Copy)]
pub struct Patience {
    pub queue: Duration,
    pub cool_down: Duration,
}

impl Store {
    /// Waits for a turn, after which the next is `gap` away. It takes none that is further off than `patience`.
    pub async fn await_turn(&self, key: &str, gap: Duration, patience: Patience) -> sqlx::Result<Result<(), Cooling>> {
        let sql = "INSERT INTO research_turns AS turn (key, next_at) VALUES ($1, now() + $2)
                   ON CONFLICT (key) DO UPDATE SET next_at = greatest(turn.next_at, turn.cool_at, now()) + $2
                       WHERE turn.next_at <= now() + $3 AND turn.cool_at <= now() + $4
                   RETURNING extract(epoch FROM next_at - $2 - now())::float8";
        let take = sqlx::query_scalar::<_, f64>(sql)
            .bind(key)
            .bind(interval(gap))
            .bind(interval(patience.queue))
            .bind(interval(patience.cool_down));
        let wait = take.fetch_optional(&self.pool).await?;
        match wait {
            Some(wait) if wait <= 0.0 => return Ok(Ok(())),
            Some(wait) => tokio::time::sleep(Duration::from_secs_f64(wait)).await,
            None => {}
        }
        // Whoever went before may have been told to stay away.
        let sql = "SELECT CASE WHEN cool_at > now() THEN cause ELSE '' END,
                       ceil(extract(epoch FROM greatest(next_at, cool_at, now()) - now()))::bigint
                   FROM research_turns WHERE key = $1";
        let found = sqlx::query_as::<_, (String, i64)>(sql).bind(key).fetch_optional(&self.pool).await?;
        let (cause, seconds) = found.unwrap_or_default();
        Ok(if wait.is_some() && cause.is_empty() {
            Ok(())
        } else {
            Err(Cooling { cause, seconds: seconds.cast_unsigned() })
        })
    }

    pub async fn cool_down(&self, key: &str, time: Duration, cause: &str) -> sqlx::Result<()> {
        let sql = "INSERT INTO research_turns AS turn VALUES ($1, now(), now() + $2, $3)
                   ON CONFLICT (key) DO UPDATE SET cool_at = now() + $2, cause = $3 WHERE turn.cool_at < now() + $2";
        sqlx::query(sql).bind(key).bind(interval(time)).bind(cause).execute(&self.pool).await.map(drop)
    }
}
