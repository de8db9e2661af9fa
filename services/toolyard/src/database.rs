//! Connecting to Postgres, and the embedded migrations.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use sqlx::migrate::{Migrate, MigrateError, Migrator};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, Executor, PgConnection, PgPool};
use toolyard_common::lifecycle::Backoff;
use toolyard_common::settings::Secret;

/// A schema of our own keeps our tables and migrations apart from whatever else the database holds.
const SCHEMA: &str = "toolyard";

/// Planning a statement here costs more than running it, so plans are kept. One that was made while a table was
/// small must still use an index once it has grown.
const SESSION: &str =
    "SET search_path = toolyard; SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET jit = off";

/// The version that is still serving queues behind a migration's lock, even one that is only asked for. So a migration
/// that is held up gives way, well within `WAIT_FOR_A_CONNECTION` but after the second that autovacuum takes to yield.
const MIGRATING_SESSION: &str =
    "SET search_path = toolyard; SET lock_timeout = '2s'; SET idle_in_transaction_session_timeout = '2s'";

/// For the calls that have queued.
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_secs(3);

/// A connection that has been idle for longer is checked before use, in case Postgres has restarted.
const TRUSTED_FOR: Duration = Duration::from_millis(100);

/// Long enough for a migration's lock, and for a new connection whose first DNS query is lost, which costs 5 s.
const WAIT_FOR_A_CONNECTION: Duration = Duration::from_secs(6);

/// Postgres may be starting beside us.
const WAIT_FOR_POSTGRES: Duration = Duration::from_secs(30);

pub fn options(url: &Secret) -> Result<PgConnectOptions> {
    // The parser's own message may quote the URL.
    url.expose().parse().map_err(|_| anyhow!("DATABASE_URL is not a valid Postgres URL"))
}

pub fn migrator() -> Migrator {
    sqlx::migrate!("../../migrations")
}

/// Migrates, and returns the pool.
pub async fn open(options: PgConnectOptions) -> Result<PgPool> {
    while let Err(error) = migrate(first_connection(&options).await?).await {
        if !was_held_up(&error) {
            return Err(error).context("cannot migrate the database");
        }
        tracing::warn!("a migration was held up, perhaps by a backup, and will be tried again: {error}");
        tokio::time::sleep(PAUSE_BETWEEN_TRIES).await;
    }
    Ok(pool(options))
}

async fn migrate(mut connection: PgConnection) -> Result<(), MigrateError> {
    // Replicas that start together take turns. The wait for a turn holds up no call, so it has no limit.
    connection.lock().await?;
    connection.execute(MIGRATING_SESSION).await?;
    // Migrations only add, so those of a newer version are no reason to refuse: that is what lets an upgrade be
    // rolled back.
    let mut migrator = migrator();
    migrator.set_ignore_missing(true).set_locking(false).create_schema(SCHEMA);
    migrator.run(&mut connection).await?;
    connection.unlock().await?;
    Ok(connection.close().await?)
}

fn was_held_up(error: &MigrateError) -> bool {
    let (MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _)) = error else { return false };
    let state = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
    // No lock in time, a deadlock, or an idle transaction. The last may show only as a closed connection.
    matches!(&*state, "55P03" | "40P01" | "25P03") || matches!(error, sqlx::Error::Io(_))
}

/// Of a database that has been migrated.
pub fn pool(options: PgConnectOptions) -> PgPool {
    let pool = PgPoolOptions::new().max_connections(8).acquire_timeout(WAIT_FOR_A_CONNECTION);
    let pool = pool.after_connect(|connection, _| Box::pin(async move { connection.execute(SESSION).await.map(drop) }));
    let pool = pool.test_before_acquire(false).before_acquire(|connection, use_so_far| {
        Box::pin(async move { Ok(use_so_far.idle_for < TRUSTED_FOR || connection.ping().await.is_ok()) })
    });
    pool.connect_lazy_with(options.application_name("toolyard"))
}

async fn first_connection(options: &PgConnectOptions) -> Result<PgConnection> {
    let (began, mut backoff, mut has_warned) = (Instant::now(), Backoff::up_to(Duration::from_millis(200)), false);
    let place = format!("Postgres at {}:{}", options.get_host(), options.get_port());
    loop {
        let attempt = tokio::time::timeout(Duration::from_secs(10), PgConnection::connect_with(options)).await;
        let error = match attempt {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => error,
            Err(_) => sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()),
        };
        let is_starting = error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == "57P03");
        // A certificate that is refused arrives as invalid data, and waiting would not mend it.
        let is_absent = matches!(&error, sqlx::Error::Io(error) if error.kind() != std::io::ErrorKind::InvalidData);
        if !(is_starting || is_absent) || began.elapsed() > WAIT_FOR_POSTGRES {
            return Err(anyhow!("cannot connect to {place}: {error}; check DATABASE_URL"));
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("waiting up to {WAIT_FOR_POSTGRES:?} for {place} (DATABASE_URL): {error}");
        }
        backoff.pause().await;
    }
}
