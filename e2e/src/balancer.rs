//! A load balancer that sends each HTTP request to another replica than the last.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{Response, StatusCode};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::Client;

pub struct Balancer(JoinHandle<()>);

impl Balancer {
    pub async fn start(port: u16, replicas: Vec<Client>) -> Self {
        let turn = Arc::new(AtomicUsize::new(0));
        let relay = async move |request: Request| {
            let (parts, body) = request.into_parts();
            let replica = &replicas[turn.fetch_add(1, Ordering::Relaxed) % replicas.len()];
            let request = replica.bare(parts.method, &parts.uri.to_string()).headers(parts.headers);
            let answer = request.body(to_bytes(body, usize::MAX).await.unwrap()).send().await;
            answer.map(|answer| Response::from(answer).map(Body::new)).map_err(|_| StatusCode::BAD_GATEWAY)
        };
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        Self(tokio::spawn(async { axum::serve(listener, axum::Router::new().fallback(relay)).await.unwrap() }))
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.0.abort();
    }
}
