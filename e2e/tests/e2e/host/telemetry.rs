//! Traces, metrics and JSON logs, with each service in a process of its own.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::HeaderMap;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use reqwest::Method;
use serde_json::{Value, json};
use toolyard_e2e::{Client, Fleet, Server, eventually, free_port, messages_in, repository, until};

use crate::identity::rig::assert_contains;
use crate::{UNTIL_GO, assert_has};

const HEADERS: (&str, &str) = ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20collectors-secret");

/// An OTLP receiver, which takes only what comes with its token.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<ExportTraceServiceRequest>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        let (metadata, _, batch) = request.into_parts();
        self.receive(&metadata.into_headers(), batch);
        Ok(tonic::Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    /// With its URL.
    async fn start(uses_grpc: bool) -> (Self, String) {
        let (collector, listener) = (Self::default(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (url, own) = (format!("http://{}", listener.local_addr().unwrap()), collector.clone());
        if uses_grpc {
            let connections = tonic::transport::server::TcpIncoming::from(listener);
            tokio::spawn(
                tonic::transport::Server::builder().serve_with_incoming(TraceServiceServer::new(own), connections),
            );
        } else {
            let receive =
                async move |headers: HeaderMap, body: Bytes| own.receive(&headers, Message::decode(body).unwrap());
            tokio::spawn(
                axum::serve(listener, axum::Router::new().route("/v1/traces", axum::routing::post(receive)))
                    .into_future(),
            );
        }
        (collector, url)
    }

    fn receive(&self, headers: &HeaderMap, batch: ExportTraceServiceRequest) {
        if headers.get("authorization").is_some_and(|token| token == "Bearer collectors-secret") {
            self.0.lock().unwrap().push(batch);
        }
    }

    /// Each with its service's name.
    fn spans(&self) -> Vec<(String, Span)> {
        let mut spans = Vec::new();
        for group in self.0.lock().unwrap().iter().flat_map(|batch| &batch.resource_spans) {
            let service = attribute(&group.resource.as_ref().unwrap().attributes, "service.name");
            spans.extend(
                group.scope_spans.iter().flat_map(|scope| &scope.spans).map(|span| (service.clone(), span.clone())),
            );
        }
        spans
    }

    /// Waits for the runner's span of that name and all that it descends from. The root comes first.
    async fn chain(&self, name: &str) -> Vec<(String, Span)> {
        eventually("a whole trace", async || {
            let spans = self.spans();
            let mut chain =
                Vec::from_iter(spans.iter().find(|(service, span)| service == "toolyard-runner" && span.name == name));
            while let Some((_, child)) = chain.first()
                && let Some(parent) = spans
                    .iter()
                    .find(|(_, span)| (&span.trace_id, &span.span_id) == (&child.trace_id, &child.parent_span_id))
            {
                chain.insert(0, parent);
            }
            let is_whole = chain.first().is_some_and(|(_, root)| root.name.starts_with("tools/call"));
            if is_whole { Ok(chain.into_iter().cloned().collect()) } else { Err(names(&spans)) }
        })
        .await
    }
}

fn attribute(attributes: &[KeyValue], key: &str) -> String {
    match attributes.iter().find(|pair| pair.key == key).and_then(|pair| pair.value.clone()?.value) {
        Some(any_value::Value::StringValue(text)) => text,
        other => panic!("{key} is {other:?}"),
    }
}

fn names(spans: &[(String, Span)]) -> Vec<String> {
    spans.iter().map(|(service, span)| format!("{service}: {}", span.name)).collect()
}

#[tokio::test]
async fn a_call_is_one_trace_from_the_request_to_the_runner_and_holds_no_secret() {
    let (collector, url) = Collector::start(false).await;
    let fleet = Fleet::start(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &url), HEADERS, ("TOOLYARD_LOG_FORMAT", "json")]).await;
    let (trace, parent) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
    let arguments = json!({ "command": "sleep 0.2; echo callers-secret; exit 3" });
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "devbox_exec", "arguments": arguments } });
    let response =
        fleet.client.post("/mcp").header("traceparent", format!("00-{trace}-{parent}-01")).json(&message).send().await;
    assert_contains(&messages_in(&response.unwrap().text().await.unwrap())[0].to_string(), "callers-secret");
    fleet.client.call("devbox_read_file", json!({ "path": "callers-secret" })).await.failed("ENOENT", &[]);
    fleet.client.finished(&fleet.client.start_job("echo callers-secret").await).await;

    let chain = collector.chain("command").await;
    let to_the_runner = ["toolyard-executor: executor.call", "toolyard-executor: ask the runner"];
    assert_eq!(
        names(&chain),
        [&["toolyard-gateway: tools/call devbox_exec"], &to_the_runner[..], &["toolyard-runner: command"]].concat()
    );
    let (root, work) = (&chain[0].1, &chain[3].1);
    assert_eq!([hex::encode(&root.trace_id), hex::encode(&root.parent_span_id)], [trace, parent]);
    assert_eq!(attribute(&root.attributes, "error.type"), "EXIT_NONZERO");
    assert!(work.end_time_unix_nano - work.start_time_unix_nano >= 200_000_000);
    assert!(root.start_time_unix_nano < work.start_time_unix_nano && work.end_time_unix_nano < root.end_time_unix_nano);
    assert_eq!(names(&collector.chain("file tool").await)[1..3], to_the_runner);
    let of_the_job = names(&collector.chain("job").await);
    assert_eq!(
        of_the_job[..3],
        ["toolyard-gateway: tools/call devbox_exec_start", "toolyard-jobs: jobs.call", "toolyard-executor: start job"]
    );

    // Nothing but a call begins a trace, and no span has lost its parent.
    eventually("every span's parent", async || {
        let spans = collector.spans();
        let is_attached = |span: &Span| {
            span.name.starts_with("tools/call") || spans.iter().any(|(_, other)| other.span_id == span.parent_span_id)
        };
        if spans.iter().all(|(_, span)| is_attached(span)) { Ok(()) } else { Err(names(&spans)) }
    })
    .await;
    let logs = [&fleet.gateway, &fleet.executor, &fleet.jobs].map(|process| process.log());
    let seen = format!("{:?}{}", collector.0.lock().unwrap(), logs.concat());
    for secret in ["callers-secret", "collectors-secret", Fleet::TOKEN, &fleet.postgres.url(), &fleet.nats.url()] {
        assert!(!seen.contains(secret), "{secret}");
    }

    // One id leads from the trace to both services' logs and to the audit trail.
    let call = attribute(&root.attributes, "toolyard.call_id");
    for (log, service) in logs.iter().zip(["gateway", "executor"]) {
        let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
        let line = lines
            .iter()
            .find(|line| line["span"]["call_id"] == call && line["fields"]["message"] == "answered")
            .expect(log);
        assert_has!(line["fields"], { "service": service, "tool": "devbox_exec" });
        assert_has!(line["span"], { "trace_id": trace });
    }
    until("the audit entry", async || fleet.rows(&["audit"]).await.iter().any(|entry| entry["id"] == call)).await;
}

#[tokio::test]
async fn traces_go_by_grpc_too_and_the_last_are_sent_at_the_exit() {
    let (collector, url) = Collector::start(true).await;
    let settings = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", url.as_str()),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        HEADERS,
        ("OTEL_TRACES_SAMPLER_ARG", "0"),
    ];
    let mut server = Server::start(&settings).await;
    server.client.write("unsampled", "").await;
    let sampled = json!({ "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01" });
    server
        .client
        .rpc(
            "/mcp",
            "tools/call",
            json!({ "name": "devbox_exec", "arguments": { "command": "true" }, "_meta": sampled }),
        )
        .await;
    server.process.stop().await;
    assert_eq!(names(&collector.chain("command").await)[0], "toolyard: tools/call devbox_exec");
    assert_eq!(collector.spans().len(), 4, "{:?}", names(&collector.spans()));
}

#[tokio::test]
async fn a_collector_that_is_down_fails_no_call() {
    let server =
        Server::start(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://127.0.0.1:{}", free_port())), HEADERS]).await;
    until("the warning", async || {
        server.client.exec("true").await.is_ok() && server.process.log().contains("traces are being dropped")
    })
    .await;
    assert!(!server.process.log().contains("collectors-secret"));
}

#[tokio::test]
async fn metrics_count_calls_queues_and_workers_and_have_all_that_the_dashboard_asks_for() {
    let (port, code) = (
        free_port(),
        "code.sandbox = { backend = 'host', network = 'open' }\nlanguages.python.run = 'python3 main.py'",
    );
    let listen = format!("127.0.0.1:{port}");
    let settings = [
        ("TOOLYARD_HEALTH_LISTEN", listen.as_str()),
        ("TOOLYARD_SITE", "s"),
        ("MCP_EXEC_MAX_CONCURRENT", "2"),
        ("TOOLYARD_INTERNAL_HOSTS", "127.0.0.1"),
    ];
    let server = Server::configured(code, &settings).await;
    let (client, health) = (&server.client, Client::new(port, None));
    let scrape = async || health.bare(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    let await_lines = async |lines: &[&str]| {
        let has_them =
            |page: &String| lines.iter().all(|wanted| page.lines().any(|line| line == format!("toolyard_{wanted}")));
        eventually("the metrics", async || match scrape().await {
            page if has_them(&page) => Ok(page),
            page => Err(page),
        })
        .await
    };
    client.sh("true").await;
    client.exec("false").await;
    client.run_code("python", "1").await.succeeded();
    client.ok("devbox_web_fetch", json!({ "urls": [health.url("/healthz")] })).await;
    client.call("devbox_web_search", json!({ "queries": ["zebras"] })).await.failed("WEB_SEARCH_FAILED", &[]);
    assert_eq!(client.with_token("wrong").status().await, 401);
    for _ in 0..3 {
        client.ok("devbox_exec_start", json!({ "command": UNTIL_GO, "resource_class": "light" })).await;
    }
    await_lines(&[
        r#"calls_total{tool="devbox_exec",code="ok"} 1"#,
        r#"calls_total{tool="devbox_exec",code="EXIT_NONZERO"} 1"#,
        r#"call_duration_seconds_count{tool="devbox_exec"} 2"#,
        r#"http_refusals_total{status="401"} 1"#,
        r#"code_runs_total{language="python",pool="cold"} 1"#,
        r#"queue_depth{site="s"} 2.0"#,
        r#"jobs_running{site="s"} 1.0"#,
        r#"workers{site="s"} 1.0"#,
        r#"web_pages_total{status="insufficient_text"} 1"#,
        r#"web_searches_total{provider="duckduckgo_html",status="unavailable"} 1"#,
        "executor_queue_depth 2.0",
        "executor_slots_taken 1.0",
    ])
    .await;
    client.write("go", "").await;
    let page = await_lines(&[r#"jobs_ended_total{status="succeeded"} 3"#, r#"queue_depth{site="s"} 0.0"#]).await;
    assert_eq!(client.bare(Method::GET, "/metrics").send().await.unwrap().status(), 404);

    let metrics_in = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("toolyard_")).map(String::from).collect()
    };
    // `sandbox::tasks` and `bridge::operating` see these.
    let page = page + "toolyard_bridge_runs ";
    let page = page + "toolyard_delegations_total toolyard_model_requests_total toolyard_model_tokens_total";
    for file in [
        "charts/toolyard/files/alerts.yaml",
        "charts/toolyard/files/dashboard.json",
        "charts/toolyard/values.yaml",
        "docs/observability.md",
    ] {
        let asked = metrics_in(&std::fs::read_to_string(repository().join(file)).unwrap());
        assert!(
            !asked.is_empty() && asked.is_subset(&metrics_in(&page)),
            "{file}: {:?}",
            Vec::from_iter(asked.difference(&metrics_in(&page)))
        );
    }
}

#[tokio::test]
async fn a_gateway_that_is_told_to_stop_sends_its_clients_away_before_it_closes() {
    let mut fleet = Fleet::start(&[("TOOLYARD_SHUTDOWN_DELAY", "10m")]).await;
    fleet.gateway.signal(nix::sys::signal::Signal::SIGTERM);
    until("readiness to fail", async || fleet.client.ready_with(1).await.is_err()).await;
    let response = fleet.client.attempt("/mcp", "devbox_exec", &json!({ "command": "expr 40 + 2" })).await;
    assert_eq!(response.headers()["connection"], "close");
    assert_contains(&response.text().await.unwrap(), "42");
    fleet.gateway.kill();
}
