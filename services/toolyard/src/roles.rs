//! Each service in a process of its own.

use std::sync::Arc;

use anyhow::{Context, Result};
use sqlx::PgPool;
use tokio_util::sync::CancellationToken;
use toolyard_bridge::Bridge;
use toolyard_common::bus::{Bus, Role};
use toolyard_common::settings::{LogFormat, Secret, Settings};
use toolyard_executor::Executor;
use toolyard_gateway::Listening;
use toolyard_jobs::Jobs;
use toolyard_repos::Repos;
use toolyard_research::Research;

use crate::health::{HealthPort, Services};
use crate::{connect, database};

pub async fn gateway(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let health = HealthPort::take(&settings)?;
    let bus = Bus::connect(&settings, nats_url(&settings)?, Role::Service("gateway")).await?;
    let listening = Listening::open(settings.clone()).await?;
    let banner = connect::banner(&settings, &listening);
    let Some(pool) = stop.run_until_cancelled(open_database(&settings)).await.transpose()? else { return Ok(()) };
    let (gateway, door) = listening.serve(bus, pool).await?;
    door.open();
    Services { gateway: Some(gateway.clone()), ..Services::default() }.serve_health(health)?;
    match settings.log_format {
        LogFormat::Text => crate::print(&banner)?,
        // A collector reads both streams as one.
        LogFormat::Json => tracing::info!("the gateway is ready"),
    }
    stop.cancelled().await;
    gateway.take_leave().await;
    gateway.stop().await;
    Ok(())
}

pub async fn jobs(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let health = HealthPort::take(&settings)?;
    let bus = Bus::connect(&settings, nats_url(&settings)?, Role::Service("jobs")).await?;
    let Some(pool) = stop.run_until_cancelled(open_database(&settings)).await.transpose()? else { return Ok(()) };
    let jobs = Jobs::start(settings.clone(), bus, pool).await?;
    Services { jobs: Some(jobs.clone()), ..Services::default() }.serve_health(health)?;
    tracing::info!("the job service is ready");
    stop.cancelled().await;
    jobs.stop().await;
    Ok(())
}

pub async fn research(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let health = HealthPort::take(&settings)?;
    let bus = Bus::connect(&settings, nats_url(&settings)?, Role::Service("research")).await?;
    let Some(pool) = stop.run_until_cancelled(open_database(&settings)).await.transpose()? else { return Ok(()) };
    let research = Research::start(settings.clone(), bus, pool).await?;
    Services { research: Some(research.clone()), ..Services::default() }.serve_health(health)?;
    tracing::info!("the research service is ready");
    stop.cancelled().await;
    research.stop().await;
    Ok(())
}

pub async fn repos(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let health = HealthPort::take(&settings)?;
    let bus = Bus::connect(&settings, nats_url(&settings)?, Role::Service("repos")).await?;
    let Some(pool) = stop.run_until_cancelled(open_database(&settings)).await.transpose()? else { return Ok(()) };
    let repos = Repos::start(settings.clone(), bus, pool).await?;
    Services { repos: Some(repos.clone()), ..Services::default() }.serve_health(health)?;
    tracing::info!("the repos service is ready");
    stop.cancelled().await;
    repos.stop().await;
    Ok(())
}

pub async fn bridge(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let health = HealthPort::take(&settings)?;
    Bridge::check(&settings)?;
    let bus = Bus::connect(&settings, nats_url(&settings)?, Role::Service("bridge")).await?;
    let Some(pool) = stop.run_until_cancelled(open_database(&settings)).await.transpose()? else { return Ok(()) };
    let bridge = Bridge::start(settings.clone(), bus, pool).await?;
    Services { bridge: Some(bridge.clone()), ..Services::default() }.serve_health(health)?;
    tracing::info!("the bridge is ready");
    stop.cancelled().await;
    bridge.stop().await;
    Ok(())
}

pub async fn executor(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    let health = HealthPort::take(&settings)?;
    let executor = Executor::start(settings.clone(), nats_url(&settings)?).await?;
    Services { executor: Some(executor.clone()), ..Services::default() }.serve_health(health)?;
    if stop.run_until_cancelled(executor.registered()).await.transpose()?.is_some() {
        tracing::info!(site = %executor.site(), "the executor is ready");
        stop.cancelled().await;
    }
    executor.stop().await;
    Ok(())
}

pub async fn migrate(settings: Arc<Settings>, stop: CancellationToken) -> Result<()> {
    stop.run_until_cancelled(open_database(&settings)).await.context("stopped before the migrations were done")??;
    crate::print("The database is up to date.\n")
}

async fn open_database(settings: &Settings) -> Result<PgPool> {
    let url =
        settings.database_url.as_ref().context("set DATABASE_URL; only `toolyard serve` runs a Postgres of its own")?;
    database::open(database::options(url)?).await
}

fn nats_url(settings: &Settings) -> Result<&Secret> {
    settings.nats_url.as_ref().context("set NATS_URL; only `toolyard serve` runs a NATS of its own")
}
