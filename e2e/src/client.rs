//! A plain MCP client over HTTP, which also checks every result's envelope.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::eventually;

/// When real clients hang up.
const CLIENT_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    pub host: String,
    pub port: u16,
    pub token: Option<String>,
}

/// A tool's `structuredContent`.
#[derive(Debug, Clone)]
pub struct Answer {
    structured: Value,
    pub text: String,
    pub is_error: bool,
    /// Its media type and its bytes.
    pub image: Option<(String, Vec<u8>)>,
}

impl Deref for Answer {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.structured
    }
}

impl Answer {
    fn from_result(result: &Value) -> Self {
        let answer = Self {
            structured: result["structuredContent"].clone(),
            text: result["content"][0]["text"].as_str().unwrap().to_owned(),
            is_error: result["isError"].as_bool().unwrap(),
            image: result["content"].get(1).map(|image| {
                (
                    image["mimeType"].as_str().unwrap().to_owned(),
                    BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap(),
                )
            }),
        };
        assert_eq!(answer.is_ok(), answer["data"].get("code").is_none(), "{}", answer.summary());
        if answer.get("success").is_some() {
            assert_eq!(answer["success"], answer.is_ok());
            assert!(serde_json::from_str::<Value>(&answer.text).unwrap() == answer.structured, "the text form differs");
            return answer;
        }
        if answer.text.starts_with('{') {
            assert!(serde_json::from_str::<Value>(&answer.text).unwrap() == answer.structured, "the text form differs");
            assert!(answer.get("error").is_none() || !answer.is_ok(), "{}", answer.text);
            return answer;
        }
        assert_eq!(answer.is_error, !answer.is_ok());
        assert!(answer.get("exitCode").is_some() && answer["truncated"].is_boolean());
        assert!(
            answer.text.starts_with(answer.summary()) && answer.text.ends_with(answer.stderr()),
            "the text form is incomplete"
        );
        answer
    }

    pub fn is_ok(&self) -> bool {
        self["ok"].as_bool().unwrap()
    }

    pub fn summary(&self) -> &str {
        self["summary"].as_str().unwrap()
    }

    pub fn stdout(&self) -> &str {
        self["stdout"].as_str().unwrap_or_default()
    }

    pub fn stderr(&self) -> &str {
        self["stderr"].as_str().unwrap_or_default()
    }

    pub fn data(&self) -> &Value {
        &self["data"]
    }

    pub fn code(&self) -> &str {
        self.data()["code"].as_str().unwrap_or_default()
    }

    #[track_caller]
    pub fn job_id(&self) -> String {
        let id = self.data().get("job_id").or(self.data().get("id")).and_then(Value::as_str);
        id.unwrap_or_else(|| panic!("no job id in: {}", self.summary())).to_owned()
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.is_ok(), "{}", self.text);
        self
    }

    /// Asserts the error's code, and that its summary says each of `words`.
    #[track_caller]
    pub fn failed(self, code: &str, words: &[&str]) -> Self {
        assert_eq!(self.code(), code, "{}", self.summary());
        assert!(words.iter().all(|word| self.summary().contains(word)), "{words:?} not in: {}", self.summary());
        self
    }
}

/// The JSON-RPC messages of a body, which is JSON or an event stream.
pub fn messages_in(body: &str) -> Vec<Value> {
    let events = body.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok());
    serde_json::from_str(body).map_or_else(|_| events.collect(), |message| vec![message])
}

/// `e2e/test.sh --all` fails if a tool has succeeded in no tier.
fn note_success(tool: &str) {
    if let Some(folder) = std::env::var_os("TOOLYARD_E2E_SUCCESSES") {
        std::fs::write(std::path::Path::new(&folder).join(tool), "").unwrap();
    }
}

fn http_client(deadline: Duration) -> reqwest::Client {
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).redirect(reqwest::redirect::Policy::none());
    http.timeout(deadline).build().unwrap()
}

impl Client {
    pub fn new(port: u16, token: Option<String>) -> Self {
        Self { http: http_client(CLIENT_DEADLINE), host: "127.0.0.1".to_owned(), port, token }
    }

    /// For a server that holds a call until it ends, however long that is.
    pub fn patient(&self) -> Self {
        Self { http: http_client(CLIENT_DEADLINE * 5), ..self.clone() }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}:{}{path}", self.host, self.port)
    }

    /// With no header of ours.
    pub fn bare(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, self.url(path))
    }

    /// With the token and the content types, but no protocol version.
    pub fn post(&self, path: &str) -> RequestBuilder {
        let request = self.bare(Method::POST, path).header("content-type", "application/json");
        self.token
            .iter()
            .fold(request.header("accept", "application/json, text/event-stream"), RequestBuilder::bearer_auth)
    }

    pub async fn try_rpc(&self, path: &str, method: &str, params: Value) -> reqwest::Result<Value> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1000);
        let message = json!({ "jsonrpc": "2.0", "id": NEXT_ID.fetch_add(1, Ordering::Relaxed), "method": method, "params": params });
        let body =
            self.post(path).header("mcp-protocol-version", "2025-06-18").json(&message).send().await?.text().await?;
        Ok(messages_in(&body).pop().unwrap_or_else(|| panic!("no message in {body:?}")))
    }

    /// The HTTP answer to a tool call, for tests of who may make it.
    pub async fn attempt(&self, path: &str, tool: &str, arguments: &Value) -> reqwest::Response {
        let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": tool, "arguments": arguments } });
        self.post(path).json(&message).send().await.unwrap()
    }

    /// The status of a harmless call.
    pub async fn status(&self) -> u16 {
        self.attempt("/mcp", "devbox_wait", &json!({ "seconds": 0.05 })).await.status().as_u16()
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: Some(token.to_owned()), ..self.clone() }
    }

    pub async fn rpc(&self, path: &str, method: &str, params: Value) -> Value {
        self.try_rpc(path, method, params).await.unwrap()
    }

    pub async fn try_call(&self, tool: &str, arguments: Value) -> reqwest::Result<Answer> {
        let reply = self.try_rpc("/mcp", "tools/call", json!({ "name": tool, "arguments": arguments })).await?;
        let answer = Answer::from_result(reply.get("result").unwrap_or_else(|| panic!("{tool}: {reply}")));
        if answer.is_ok() {
            note_success(tool);
        }
        Ok(answer)
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Answer {
        self.try_call(tool, arguments).await.unwrap()
    }

    pub async fn ok(&self, tool: &str, arguments: Value) -> Answer {
        let answer = self.call(tool, arguments).await;
        assert!(answer.is_ok(), "{tool}: {}", answer.text);
        answer
    }

    pub async fn exec(&self, command: &str) -> Answer {
        self.call("devbox_exec", json!({ "command": command })).await
    }

    /// The stdout of a command that must succeed.
    pub async fn sh(&self, command: &str) -> String {
        self.exec(command).await.succeeded().stdout().to_owned()
    }

    pub async fn as_root(&self, command: &str) -> Answer {
        self.call("devbox_exec", json!({ "command": command, "user": "root" })).await
    }

    pub async fn run_code(&self, language: &str, code: &str) -> Answer {
        self.call("execute_sandboxed_code", json!({ "language": language, "code": code })).await
    }

    /// The default workspace's `devbox_status`, which does not wake it.
    pub async fn state(&self) -> Value {
        self.ok("devbox_status", json!({})).await.data().clone()
    }

    pub async fn await_sleep(&self) {
        crate::until("the workspace to sleep", async || self.state().await["running"] == false).await;
    }

    pub async fn write(&self, path: &str, content: &str) {
        self.ok("devbox_write_file", json!({ "path": path, "content": content })).await;
    }

    pub async fn bytes(&self, path: &str) -> Vec<u8> {
        let read = self.ok("devbox_read_large_file", json!({ "path": path, "max_bytes": 4_000_000 })).await;
        BASE64_STANDARD.decode(read.data()["content_base64"].as_str().unwrap()).unwrap()
    }

    pub async fn await_file(&self, path: &str) {
        let waited = self.ok("devbox_wait_for_file", json!({ "path": path, "min_bytes": 1, "poll_ms": 50 })).await;
        assert_eq!(waited.data()["conditionMet"], true, "{path} did not appear");
    }

    pub async fn terminal(&self, action: &str, mut arguments: Value) -> Answer {
        arguments["action"] = action.into();
        self.call("devbox_terminal", arguments).await
    }

    /// The data of a snapshot, a restore or a fork that must succeed, waited for if the call returned first.
    pub async fn workspace_job(&self, arguments: Value) -> Value {
        let answer = self.ok("devbox_workspace", arguments).await;
        if answer.data()["status"] == "succeeded" {
            return answer.data().clone();
        }
        let job = self.finished(&answer.job_id()).await;
        assert_eq!(job["status"], "succeeded", "{job}");
        job["snapshot"].clone()
    }

    /// The URL of a new link.
    pub async fn link(&self, action: &str, mut arguments: Value) -> String {
        arguments["action"] = action.into();
        self.ok("devbox_share", arguments).await.data()["url"].as_str().unwrap().to_owned()
    }

    /// With no token, and to this client's server whatever host the URL names, as if a proxy stood for it.
    pub fn visit(&self, method: Method, url: &str) -> RequestBuilder {
        let url = url::Url::parse(url).unwrap();
        self.bare(method, &url[url::Position::BeforePath..]).header("host", url.authority())
    }

    pub async fn start_job(&self, command: &str) -> String {
        self.ok("devbox_exec_start", json!({ "command": command })).await.job_id()
    }

    /// `devbox_job_submit` in the task `t`.
    pub async fn submit(&self, operation: &str, command: &str) -> Answer {
        self.call("devbox_job_submit", json!({ "task_id": "t", "operation_id": operation, "command": command })).await
    }

    /// The fields of `delegate_task` or `run_checks`, waited for if the call returned first.
    pub async fn result_of(&self, tool: &str, arguments: Value) -> Value {
        let answer = self.call(tool, arguments).await;
        if answer["status"] != "running" {
            return (*answer).clone();
        }
        let job = self.finished(&answer.job_id()).await;
        job[job["mode"].as_str().unwrap()].clone()
    }

    pub async fn job(&self, id: &str) -> Value {
        self.ok("devbox_job_status", json!({ "job_id": id })).await.data().clone()
    }

    /// The job's record once it has ended. Outages on the way are waited out.
    pub async fn finished(&self, id: &str) -> Value {
        eventually("a job to end", async || {
            let answer = self.try_call("devbox_job_status", json!({ "job_id": id, "wait_seconds": 30 })).await;
            let answer = answer.map_err(|error| error.to_string())?;
            if answer.data()["completedAtUtc"].is_string() {
                Ok(answer.data().clone())
            } else {
                Err(answer.summary().to_owned())
            }
        })
        .await
    }

    pub async fn await_status(&self, id: &str, status: &str) -> Value {
        eventually(status, async || {
            let job = self.call("devbox_job_status", json!({ "job_id": id })).await.data().clone();
            if job["status"] == status { Ok(job) } else { Err(job) }
        })
        .await
    }

    pub async fn logs(&self, id: &str) -> Value {
        self.ok("devbox_job_logs", json!({ "job_id": id, "max_chars": 100_000 })).await.data().clone()
    }

    pub async fn await_output(&self, id: &str, text: &str) {
        eventually(text, async || {
            let logs = self.call("devbox_job_logs", json!({ "job_id": id })).await.data().clone();
            if logs["stdout"].as_str().is_some_and(|stdout| stdout.contains(text)) { Ok(()) } else { Err(logs) }
        })
        .await;
    }

    pub async fn ready_with(&self, workers: u64) -> Result<(), String> {
        let response = self.bare(Method::GET, "/readyz").send().await.map_err(|error| error.to_string())?;
        let state: Value = response.json().await.map_err(|error| error.to_string())?;
        if state["ok"] == true && state["workers"] == workers { Ok(()) } else { Err(state.to_string()) }
    }

    pub async fn await_workers(&self, workers: u64) {
        eventually("the workers", async || self.ready_with(workers).await).await;
    }
}
