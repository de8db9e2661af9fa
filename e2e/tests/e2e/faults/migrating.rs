//! A migration that is held up must not hold up the version that is still serving.

use nix::sys::signal::Signal;
use toolyard_e2e::{Fleet, Process, until};

use crate::assert_has;

/// Of a migration that locks `jobs`, and without which commands still run.
const UNDO: &str = "SET search_path = toolyard; DROP TABLE console_sessions;
    DROP INDEX jobs_of_kind, jobs_of_owners_kind, jobs_gone_wrong, jobs_of_owner_gone_wrong, principals_by_name;
    DELETE FROM _sqlx_migrations WHERE version = 12";

/// Runs `meanwhile` once `toolyard migrate` waits behind another's transaction, and then ends that transaction.
async fn migrate_behind_a_transaction(fleet: &Fleet, meanwhile: impl AsyncFnOnce(&mut Process)) -> Process {
    let postgres = &fleet.postgres;
    postgres.sql(UNDO).await;
    let sleeper = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    let waiter = "FROM pg_locks WHERE relation = 'toolyard.jobs'::regclass AND mode = 'ShareLock' AND NOT granted";
    let exists = async |rows: &str| postgres.sql(&format!("SELECT count(*) {rows}")).await == "1";
    let transaction = postgres.try_sql("BEGIN; LOCK toolyard.jobs IN ROW EXCLUSIVE MODE; SELECT pg_sleep(120)");
    let (_, migration) = tokio::join!(transaction, async {
        until("the transaction", async || exists(sleeper).await).await;
        let command = fleet.folder.toolyard(&["migrate"], &[("DATABASE_URL", &postgres.url())]);
        let mut migration = Process::start(command, &fleet.folder.join("migrate.log"));
        until("the migration to wait", async || exists(waiter).await).await;
        meanwhile(&mut migration).await;
        postgres.sql(&format!("SELECT pg_terminate_backend(pid) {sleeper}")).await;
        migration
    });
    migration
}

async fn assert_a_job_runs(fleet: &Fleet) {
    let job = fleet.client.start_job("true").await;
    assert_has!(fleet.client.finished(&job).await, { "status": "succeeded" });
}

async fn assert_it_ends_well(fleet: &Fleet, mut migration: Process) {
    assert!(migration.exit().await.success());
    assert!(migration.log().contains("will be tried again"));
    assert_eq!(fleet.postgres.sql("SELECT count(*) FROM toolyard.console_sessions").await, "0");
}

#[tokio::test]
async fn calls_get_past_a_migration_that_waits_for_a_lock() {
    let fleet = Fleet::start(&[]).await;
    let migration = migrate_behind_a_transaction(&fleet, async |_| assert_a_job_runs(&fleet).await).await;
    assert_it_ends_well(&fleet, migration).await;
}

#[tokio::test]
async fn a_migration_whose_process_hangs_loses_its_locks() {
    let fleet = Fleet::start(&[]).await;
    let mut migration = migrate_behind_a_transaction(&fleet, async |process| process.signal(Signal::SIGSTOP)).await;
    assert_a_job_runs(&fleet).await;
    migration.signal(Signal::SIGCONT);
    assert_it_ends_well(&fleet, migration).await;
}
