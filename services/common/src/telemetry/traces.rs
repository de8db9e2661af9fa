//! OTLP traces. One begins with a tool call; the bus carries it on, so heartbeats and sweeps make none.
//! With no collector set, all of this costs a check of one pointer.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};
use futures::future::Either;
use opentelemetry::context::FutureExt;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::tonic_types::metadata::MetadataMap;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider, SpanData, SpanExporter};

use crate::settings::Settings;

const TRACEPARENT: &str = "traceparent";
const FLUSH_WITHIN: Duration = Duration::from_secs(2);

static TRACERS: OnceLock<Tracers> = OnceLock::new();

struct Tracers {
    own: SdkTracer,
    /// For the spans that are reported in a runner's name.
    runner: SdkTracer,
    providers: [SdkTracerProvider; 2],
}

pub fn init(settings: &Settings, service: &str) -> Result<()> {
    let path = if settings.otlp_uses_grpc { "" } else { "/v1/traces" };
    let general = settings.otlp_endpoint.as_ref().map(|url| format!("{}{path}", url.as_str().trim_end_matches('/')));
    let Some(endpoint) = settings.otlp_traces_endpoint.as_ref().map(ToString::to_string).or(general) else {
        return Ok(());
    };
    let provider = |name: &str| {
        let version = KeyValue::new("service.version", crate::VERSION);
        let resource = Resource::builder().with_service_name(name.to_owned()).with_attribute(version).build();
        let sampler = Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(settings.traced_share)));
        let exporter = Complaining(exporter(settings, &endpoint).context("OTEL_EXPORTER_OTLP_ENDPOINT")?);
        anyhow::Ok(
            SdkTracerProvider::builder()
                .with_resource(resource)
                .with_sampler(sampler)
                .with_batch_exporter(exporter)
                .build(),
        )
    };
    let providers = [provider(settings.service_name.as_deref().unwrap_or(service))?, provider("toolyard-runner")?];
    let [own, runner] = providers.each_ref().map(|provider| provider.tracer("toolyard"));
    let _ = TRACERS.set(Tracers { own, runner, providers });
    Ok(())
}

/// Blocks, briefly.
pub fn flush() {
    for provider in TRACERS.get().iter().flat_map(|tracers| &tracers.providers) {
        let _ = provider.shutdown_with_timeout(FLUSH_WITHIN);
    }
}

fn exporter(settings: &Settings, endpoint: &str) -> Result<opentelemetry_otlp::SpanExporter> {
    let headers = settings.otlp_headers.iter().map(|(name, value)| (name.clone(), value.expose().to_owned()));
    let (headers, builder) = (HashMap::from_iter(headers), opentelemetry_otlp::SpanExporter::builder());
    if !settings.otlp_uses_grpc {
        return Ok(builder
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(endpoint)
            .with_headers(headers)
            .build()?);
    }
    let mut builder =
        builder.with_tonic().with_endpoint(endpoint).with_metadata(MetadataMap::from_headers((&headers).try_into()?));
    if endpoint.starts_with("https:") {
        builder = builder.with_tls_config(ClientTlsConfig::new().with_native_roots());
    }
    Ok(builder.build()?)
}

/// Says once that the collector is failing. Spans are then dropped, and no call waits for it.
#[derive(Debug)]
struct Complaining(opentelemetry_otlp::SpanExporter);

impl SpanExporter for Complaining {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        static IS_FAILING: AtomicBool = AtomicBool::new(false);
        let exported = self.0.export(batch).await;
        if let (Err(error), false) = (&exported, IS_FAILING.swap(exported.is_err(), Ordering::Relaxed)) {
            tracing::warn!("traces are being dropped; check OTEL_EXPORTER_OTLP_ENDPOINT and its protocol: {error}");
        }
        exported
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

/// It ends when it is dropped. One that is not recorded does nothing.
pub struct Span(Option<Context>);

impl Span {
    /// Begins a trace, or goes on with the caller's.
    pub fn of_call(tool: &str, traceparent: &str, arrived: SystemTime) -> Self {
        Self::start(traceparent, || SpanBuilder::from_name(format!("tools/call {tool}")).with_start_time(arrived))
    }

    /// Only as a part of a trace.
    pub fn within(name: &str, traceparent: &str) -> Self {
        if traceparent.is_empty() {
            Self(None)
        } else {
            Self::start(traceparent, || SpanBuilder::from_name(name.to_owned()))
        }
    }

    fn start(traceparent: &str, describe: impl FnOnce() -> SpanBuilder) -> Self {
        Self(TRACERS.get().and_then(|tracers| {
            let carrier = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
            let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
            let span = describe().with_kind(SpanKind::Server).start_with_context(&tracers.own, &parent);
            span.is_recording().then(|| parent.with_span(span))
        }))
    }

    pub fn set(&self, key: &'static str, value: &str) {
        self.0.iter().for_each(|context| context.span().set_attribute(KeyValue::new(key, value.to_owned())));
    }

    pub fn fail(&self, code: &str) {
        self.set("error.type", code);
        self.0.iter().for_each(|context| context.span().set_status(Status::error(code.to_owned())));
    }

    /// What `work` sends over the bus or to a runner becomes this span's children.
    pub fn around<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        match &self.0 {
            Some(context) => Either::Left(work.with_context(context.clone())),
            None => Either::Right(work),
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.0.iter().for_each(|context| context.span().end());
    }
}

pub fn is_recording() -> bool {
    TRACERS.get().is_some() && Context::map_current(Context::has_active_span)
}

pub fn trace_id() -> Option<String> {
    is_recording().then(|| Context::map_current(|context| context.span().span_context().trace_id().to_string()))
}

/// Of the span that is around this task. Empty if there is none.
pub fn traceparent() -> String {
    if !is_recording() {
        return String::new();
    }
    let mut carrier = HashMap::new();
    TraceContextPropagator::new().inject(&mut carrier);
    carrier.remove(TRACEPARENT).unwrap_or_default()
}

/// Records a request to a runner that has just ended. The runner's clock is not trusted, so the time that it says it
/// worked is put in the middle of the request's.
pub fn record_runner(name: &'static str, sent: SystemTime, worked: Option<Duration>) {
    let Some(tracers) = TRACERS.get() else { return };
    let took = sent.elapsed().unwrap_or_default();
    let request = SpanBuilder::from_name("ask the runner").with_kind(SpanKind::Client).with_start_time(sent);
    let request = Context::current_with_span(request.start(&tracers.own));
    if let Some(worked) = worked.map(|worked| worked.min(took)) {
        let began = sent + (took - worked) / 2;
        let work = SpanBuilder::from_name(name).with_kind(SpanKind::Server).with_start_time(began);
        work.start_with_context(&tracers.runner, &request).end_with_timestamp(began + worked);
    }
    request.span().end_with_timestamp(sent + took);
}
