//! Probes and metrics, on a port that clients never see, and a client for images that have no curl.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use serde_json::json;
use tokio::net::TcpSocket;
use toolyard_bridge::Bridge;
use toolyard_common::settings::Settings;
use toolyard_common::telemetry::metrics;
use toolyard_executor::Executor;
use toolyard_gateway::Gateway;
use toolyard_jobs::Jobs;
use toolyard_repos::Repos;
use toolyard_research::Research;

use crate::output::Format;

pub const ANSWER_WITHIN: Duration = Duration::from_secs(4);

/// Taken before a service starts, so that one whose port is in use exits with no work in hand. Probes are refused
/// until it is served.
pub struct HealthPort(Option<TcpSocket>);

impl HealthPort {
    pub fn take(settings: &Settings) -> Result<Self> {
        let Some(address) = settings.health_listen else { return Ok(Self(None)) };
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let bound = socket.and_then(|socket| {
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok(Self(Some(socket)))
        });
        bound.with_context(|| format!("cannot listen on {address} (TOOLYARD_HEALTH_LISTEN)"))
    }
}

/// Those of this process.
#[derive(Clone, Default)]
pub struct Services {
    pub gateway: Option<Gateway>,
    pub jobs: Option<Jobs>,
    pub research: Option<Research>,
    pub repos: Option<Repos>,
    pub bridge: Option<Bridge>,
    pub executor: Option<Executor>,
}

impl Services {
    pub fn serve_health(self, port: HealthPort) -> Result<()> {
        let Some(socket) = port.0 else { return Ok(()) };
        let listener = socket.listen(128).context("cannot listen on TOOLYARD_HEALTH_LISTEN")?;
        let checked = self.clone();
        let ready = async move || match checked.readiness().await {
            Ok(()) => (StatusCode::OK, "ok".to_owned()),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")),
        };
        let measure = async move || ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], self.metrics().await);
        let routes =
            Router::new().route("/healthz", get("ok")).route("/readyz", get(ready)).route("/metrics", get(measure));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(())
    }

    /// Leaves out the executor's back ends: a restart would not bring an engine back, and the rest works without it.
    pub async fn own_readiness(mut self) -> Result<()> {
        let executor = self.executor.take();
        self.readiness().await?;
        executor.iter().try_for_each(Executor::is_in_touch)
    }

    async fn readiness(self) -> Result<()> {
        tokio::time::timeout(ANSWER_WITHIN, self.readiness_of_each()).await?
    }

    async fn readiness_of_each(self) -> Result<()> {
        self.gateway.iter().try_for_each(Gateway::readiness)?;
        if let Some(jobs) = self.jobs {
            jobs.readiness().await?;
        }
        if let Some(research) = self.research {
            research.readiness().await?;
        }
        if let Some(repos) = self.repos {
            repos.readiness().await?;
        }
        if let Some(bridge) = self.bridge {
            bridge.readiness().await?;
        }
        if let Some(executor) = self.executor { executor.readiness().await } else { Ok(()) }
    }

    async fn metrics(self) -> String {
        let mut gauges = Vec::from_iter(self.gateway.iter().map(Gateway::gauges));
        gauges.extend(self.executor.iter().map(Executor::gauges));
        gauges.extend(self.research.iter().map(Research::gauges));
        gauges.extend(self.repos.iter().map(Repos::gauges));
        if let Some(jobs) = self.jobs {
            gauges.push(jobs.gauges().await);
        }
        if let Some(bridge) = self.bridge {
            gauges.push(bridge.gauges().await);
        }
        metrics::page(&gauges)
    }
}

pub async fn run(settings: &Settings, format: Format) -> Result<()> {
    let asked = ask(settings).await;
    let cause = asked.as_ref().err().map(|error| format!("{error:#}"));
    format.print(if asked.is_ok() { "ready\n" } else { "" }, &[json!({ "ready": asked.is_ok(), "cause": cause })])?;
    asked
}

pub async fn ask(settings: &Settings) -> Result<()> {
    let (host, port) = settings
        .health_listen
        .map_or((settings.host.clone(), settings.port), |address| (address.ip().to_string(), address.port()));
    let url = format!("http://{}:{port}/readyz", crate::connect::reachable(&host));
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(ANSWER_WITHIN * 2).build()?;
    let response =
        toolyard_common::http::send(client.get(&url)).await.with_context(|| format!("nothing answers at {url}"))?;
    let (status, said) = (response.status(), response.text().await.unwrap_or_default());
    ensure!(status.is_success(), "not ready: {said}");
    Ok(())
}
