//! A small web on loopback: many origins, real pages that others wrote, and a stand-in for SearXNG.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
pub use axum::response::Response;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::free_port;

#[derive(Clone, Debug)]
pub struct Visit {
    pub origin: usize,
    pub path: String,
    /// Of the query and of a form.
    pub fields: HashMap<String, String>,
    pub headers: HeaderMap,
    pub at: Instant,
    /// How many requests for this path the origin had before.
    pub earlier: usize,
    port: u16,
}

impl Visit {
    pub fn field(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn url(&self, origin: usize, path: &str) -> String {
        format!("http://{}:{}{path}", address(origin), self.port)
    }
}

fn address(origin: usize) -> String {
    format!("127.0.2.{}", origin + 1)
}

pub struct Web {
    port: u16,
    /// For `TOOLYARD_INTERNAL_HOSTS`.
    pub hosts: String,
    visits: Arc<Mutex<Vec<Visit>>>,
    _servers: JoinSet<std::io::Result<()>>,
}

impl Web {
    pub async fn start<Answer: Future<Output = Response> + Send + 'static>(
        origins: usize,
        answer: impl Fn(Visit) -> Answer + Send + Sync + 'static,
    ) -> Self {
        let (port, answer, mut servers) = (free_port(), Arc::new(answer), JoinSet::new());
        let visits = Arc::new(Mutex::new(Vec::<Visit>::new()));
        for origin in 0..origins {
            let (answer, visits) = (answer.clone(), visits.clone());
            let handle = move |uri: Uri, headers: HeaderMap, body: Bytes| {
                let fields = [uri.query().unwrap_or_default().as_bytes(), &body].map(url::form_urlencoded::parse);
                let (fields, path) =
                    (fields.into_iter().flat_map(|pairs| pairs.into_owned()).collect(), uri.path().to_owned());
                let mut visits = visits.lock().unwrap();
                let earlier = visits.iter().filter(|visit| visit.origin == origin && visit.path == path).count();
                let visit = Visit { origin, path, fields, headers, at: Instant::now(), earlier, port };
                visits.push(visit.clone());
                answer(visit)
            };
            let listener = TcpListener::bind((address(origin), port)).await.unwrap();
            servers.spawn(axum::serve(listener, Router::new().fallback(handle)).into_future());
        }
        Self { port, hosts: (0..origins).map(address).collect::<Vec<_>>().join(","), visits, _servers: servers }
    }

    /// Answers a query with `urls`, 30 to a page, in the form of SearXNG's search API.
    pub async fn searxng(urls: impl Fn(&str) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self::start(1, move |visit| {
            let (all, page) = (urls(visit.field("q")), visit.field("pageno").parse::<usize>().unwrap_or(1));
            let result = |url| json!({ "url": url, "title": "A page", "content": "A snippet", "engine": "stand-in", "score": 1.0 });
            let results: Vec<_> = all.into_iter().skip((page - 1) * 30).take(30).map(result).collect();
            let reply = json!({
                "query": visit.field("q"), "number_of_results": 0, "results": results,
                "answers": [], "corrections": [], "infoboxes": [], "suggestions": [], "unresponsive_engines": [],
            });
            let is_valid = visit.path == "/search" && visit.field("format") == "json";
            std::future::ready(if is_valid { axum::Json(reply).into_response() } else { status(403) })
        })
        .await
    }

    pub fn url(&self, origin: usize, path: &str) -> String {
        format!("http://{}:{}{path}", address(origin), self.port)
    }

    /// `count` of the real pages, dealt out over the origins.
    pub fn spread(&self, count: usize) -> Vec<String> {
        let origins = self.hosts.split(',').count();
        PAGES[..count].iter().enumerate().map(|(index, path)| self.url(index % origins, path)).collect()
    }

    pub fn visits(&self) -> Vec<Visit> {
        self.visits.lock().unwrap().clone()
    }

    pub fn visits_to(&self, path: &str) -> Vec<Visit> {
        self.visits().into_iter().filter(|visit| visit.path == path).collect()
    }
}

pub fn status(code: u16) -> Response {
    StatusCode::from_u16(code).unwrap().into_response()
}

pub fn reply(code: u16, headers: &[(&'static str, &str)], body: impl Into<axum::body::Body>) -> Response {
    let with = |response: axum::http::response::Builder, (name, value): &(&str, &str)| response.header(*name, *value);
    headers.iter().fold(Response::builder().status(code), with).body(body.into()).unwrap()
}

fn documents() -> PathBuf {
    std::env::var_os("TOOLYARD_E2E_DOCUMENTS").expect("the documents are unpacked by e2e/test.sh").into()
}

/// What a run over them is about.
pub const TOPIC: &str = "Python modules, PostgreSQL tables and bzip2 files: their functions and data";

/// Python's library reference and PostgreSQL's manual in turn, in the order of their names. Stubs are left out.
pub static PAGES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let [python, postgresql] = [("python", 25_000), ("postgresql", 10_000)].map(|(folder, least)| {
        let files = std::fs::read_dir(documents().join(folder)).unwrap().map(Result::unwrap);
        let files = files.filter(|file| file.metadata().unwrap().len() >= least);
        let mut paths: Vec<_> = files.map(|file| format!("/{folder}/{}", file.file_name().display())).collect();
        paths.retain(|path| path.ends_with(".html"));
        paths.sort();
        paths
    });
    python.into_iter().zip(postgresql).flat_map(<[_; 2]>::from).collect()
});

/// One of the real documents, or a 404.
pub fn document(path: &str) -> Response {
    let kind = if path.ends_with(".pdf") { "application/pdf" } else { "text/html" };
    std::fs::read(documents().join(&path[1..]))
        .map_or_else(|_| status(404), |body| reply(200, &[("content-type", kind)], body))
}
