//! Runs, and the signals for them.

use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Store, Stored, failure};
use crate::protocol::signal::Signal;
use crate::protocol::task::run_id;
use crate::run::State;

pub struct NewRun<'a> {
    pub queue: &'a str,
    pub issue: i64,
    pub revision: &'a str,
    pub body: &'a str,
    pub actors: &'a [i64],
    pub opened_at: DateTime<Utc>,
}

#[derive(sqlx::FromRow)]
pub struct RunRow {
    pub id: Uuid,
    pub queue: String,
    pub issue: i64,
    pub revision: String,
    /// Empty in a list.
    #[sqlx(default)]
    pub body: Vec<u8>,
    pub actors: Vec<i64>,
    pub phase: String,
    state: String,
    pub attempt: i32,
    pub job_id: Option<String>,
}

impl RunRow {
    pub fn run_id(&self) -> String {
        run_id(self.issue, &self.revision)
    }

    pub fn state(&self) -> serde_json::Result<State> {
        serde_json::from_str(&self.state)
    }
}

macro_rules! listed_columns {
    () => {
        "id, queue, issue, revision, actors, phase, state, attempt, job_id"
    };
}
pub(super) use listed_columns;

#[derive(Clone, Copy, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum Stop {
    Cancelled,
    /// Its job ended without it.
    Lost,
    /// Another installation has it.
    Fenced,
}

/// What others have decided for a run.
#[derive(sqlx::FromRow)]
pub struct Orders {
    pub stop: Option<Stop>,
    pub paused: bool,
    pub has_had_lease: bool,
    pub lease_has_run_out: bool,
}

pub struct Received {
    pub comment: i64,
    pub actors: Vec<i64>,
    pub signal: Signal,
}

impl Store {
    /// Unless that revision is known.
    pub async fn add_run(&self, run: NewRun<'_>) -> Stored<bool> {
        let sql = "INSERT INTO bridge_runs (queue, issue, revision, body, actors, opened_at) VALUES (lower($1), $2, $3, $4, $5, $6)
                   ON CONFLICT DO NOTHING";
        let insert = sqlx::query(sql).bind(run.queue).bind(run.issue).bind(run.revision).bind(run.body.as_bytes());
        self.execute(insert.bind(run.actors).bind(run.opened_at)).await
    }

    /// The issue's revisions that have not started, but for one.
    pub async fn drop_queued(&self, queue: &str, issue: i64, kept: &str) -> Stored<bool> {
        let sql =
            "DELETE FROM bridge_runs WHERE queue = lower($1) AND issue = $2 AND revision <> $3 AND phase = 'queued'";
        self.execute(sqlx::query(sql).bind(queue).bind(issue).bind(kept)).await
    }

    /// The newest first.
    pub async fn runs_of(&self, queue: &str, issues: &[i64]) -> Stored<Vec<RunRow>> {
        let sql = concat!(
            "SELECT ",
            listed_columns!(),
            " FROM bridge_runs WHERE queue = lower($1) AND issue = ANY($2) ORDER BY phase = 'queued' DESC, changed_at DESC"
        );
        sqlx::query_as(sql).bind(queue).bind(issues).fetch_all(&self.pool).await.map_err(failure)
    }

    /// Fences earlier holders. `None` if a later one has it, or it was withdrawn.
    pub async fn take_run(&self, id: Uuid, epoch: u64) -> Stored<Option<RunRow>> {
        let sql = concat!(
            "UPDATE bridge_runs SET epoch = $2, has_news = false, phase = CASE phase WHEN 'parked' THEN 'active' ELSE phase END
             WHERE id = $1 AND epoch <= $2 RETURNING body, ",
            listed_columns!()
        );
        sqlx::query_as(sql).bind(id).bind(epoch.cast_signed()).fetch_optional(&self.pool).await.map_err(failure)
    }

    /// False if a later holder has it.
    pub async fn save_run(&self, id: Uuid, epoch: u64, state: &State) -> Stored<bool> {
        let sql = "UPDATE bridge_runs SET state = $3, changed_at = now() WHERE id = $1 AND epoch = $2";
        let state = serde_json::to_string(state).unwrap_or_default();
        self.execute(sqlx::query(sql).bind(id).bind(epoch.cast_signed()).bind(state)).await
    }

    /// Until a signal comes, or for at most `wait`.
    pub async fn park_run(&self, id: Uuid, epoch: u64, wait: Option<Duration>, holds_place: bool) -> Stored<bool> {
        let sql = "UPDATE bridge_runs SET phase = 'parked', wake_at = now() + $3 * interval '1 s', holds_place = $4 WHERE id = $1 AND epoch = $2";
        let seconds = wait.map(|wait| wait.as_secs_f64());
        self.execute(sqlx::query(sql).bind(id).bind(epoch.cast_signed()).bind(seconds).bind(holds_place)).await
    }

    pub async fn end_run(&self, id: Uuid) -> Stored<bool> {
        let sql = "WITH read AS (DELETE FROM bridge_signals WHERE run = $1)
                   UPDATE bridge_runs SET phase = 'ended', body = '', renew_at = NULL, changed_at = now() WHERE id = $1";
        self.execute(sqlx::query(sql).bind(id)).await
    }

    /// As if it had never been found.
    pub async fn withdraw_run(&self, id: Uuid) -> Stored<bool> {
        let sql = "WITH run AS (DELETE FROM bridge_runs WHERE id = $1 RETURNING queue, issue)
                   DELETE FROM bridge_issues WHERE (queue, issue) = (SELECT queue, issue FROM run)";
        self.execute(sqlx::query(sql).bind(id)).await
    }

    pub async fn stop_run(&self, id: Uuid, why: Stop) -> Stored<bool> {
        let sql = "UPDATE bridge_runs SET stop = $2, has_news = true
                   WHERE id = $1 AND phase <> 'ended' AND (stop IS NULL OR (stop <> 'fenced' AND $2 = 'fenced'))";
        self.execute(sqlx::query(sql).bind(id).bind(why)).await
    }

    pub async fn orders(&self, id: Uuid) -> Stored<Orders> {
        let sql = "SELECT stop, paused, lease_until IS NOT NULL AS has_had_lease, (lease_until < now()) IS TRUE AS lease_has_run_out
                   FROM bridge_runs, bridge_installation WHERE id = $1";
        sqlx::query_as(sql).bind(id).fetch_one(&self.pool).await.map_err(failure)
    }

    /// A comment counts once, as it was when it was first accepted.
    pub async fn add_signal(&self, run: Uuid, Received { comment, actors, signal }: &Received) -> Stored<bool> {
        let sql = "WITH added AS (
                       INSERT INTO bridge_signals SELECT id, $2, $3, $4 FROM bridge_runs WHERE id = $1
                       ON CONFLICT DO NOTHING RETURNING run)
                   UPDATE bridge_runs SET has_news = true WHERE id = (SELECT run FROM added)";
        let signal = serde_json::to_string(signal).unwrap_or_default();
        self.execute(sqlx::query(sql).bind(run).bind(comment).bind(actors).bind(signal)).await
    }

    /// In the order of their comments.
    pub async fn signals(&self, run: Uuid) -> Stored<Vec<Received>> {
        let sql = "SELECT comment, actors, signal FROM bridge_signals WHERE run = $1 ORDER BY comment";
        let rows: Vec<(_, _, String)> = sqlx::query_as(sql).bind(run).fetch_all(&self.pool).await.map_err(failure)?;
        let read = |(comment, actors, signal): (_, _, String)| {
            Some(Received { comment, actors, signal: serde_json::from_str(&signal).ok()? })
        };
        Ok(rows.into_iter().filter_map(read).collect())
    }

    pub async fn set_lease(&self, id: Uuid, until: DateTime<Utc>, renew_at: DateTime<Utc>) -> Stored<bool> {
        let sql = "UPDATE bridge_runs SET lease_until = greatest(lease_until, $2), renew_at = $3 WHERE id = $1 AND phase <> 'ended'";
        self.execute(sqlx::query(sql).bind(id).bind(until).bind(renew_at)).await
    }

    /// Each is due again after `retry`, unless it is renewed.
    pub async fn claim_renewals(&self, retry: Duration) -> Stored<Vec<RunRow>> {
        let sql = concat!(
            "UPDATE bridge_runs SET renew_at = now() + $1 WHERE phase <> 'ended' AND renew_at <= now() AND stop IS DISTINCT FROM 'fenced'
             RETURNING ",
            listed_columns!()
        );
        sqlx::query_as(sql).bind(retry).fetch_all(&self.pool).await.map_err(failure)
    }
}
