//! Health checks for the services that have no port of their own, and a client for images that have no curl.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;
use toolyard_common::settings::Settings;

const ANSWER_WITHIN: Duration = Duration::from_secs(4);

pub async fn serve<Ready>(
    settings: &Settings,
    readiness: impl Fn() -> Ready + Clone + Send + Sync + 'static,
) -> Result<()>
where
    Ready: Future<Output = Result<()>> + Send,
{
    let Some(address) = settings.health_listen else { return Ok(()) };
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address} (TOOLYARD_HEALTH_LISTEN)"))?;
    let ready = move || async move {
        match tokio::time::timeout(ANSWER_WITHIN, readiness()).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(()) => (StatusCode::OK, "ok".to_owned()),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")),
        }
    };
    tokio::spawn(
        axum::serve(listener, Router::new().route("/healthz", get("ok")).route("/readyz", get(ready))).into_future(),
    );
    Ok(())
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
    crate::print("ready\n")
}
