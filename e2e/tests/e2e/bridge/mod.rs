//! The GitHub bridge, against a real git remote and a stand-in for GitHub. A number in a test's name is that of the
//! invariant in `docs/bridge.md`. Most run their operations in containers, for speed, and `guests` in VMs.

mod baseline;
mod crashes;
mod gates;
mod guests;
mod handoffs;
mod intake;
mod leases;
mod manners;
mod models;
mod operating;
mod plans;

use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use toolyard_e2e::github::{BOT, Github, Repository, TOKEN};
use toolyard_e2e::{Client, Engine, Fleet, Folder, Process, Settings, eventually, until};

const QUEUE: &str = "acme/queue";
const TARGET: &str = "acme/ledger";

/// Both may write tasks, and Ann may approve workflows.
const ANN: i64 = 1;
const BOB: i64 = 2;
/// May approve workflows and security, and write no task.
const CAROL: i64 = 3;
const STRANGER: i64 = 666;

const WORKFLOW: &str = ".github/workflows/ci.yml";
const FILES: &str =
    "echo old > notes.txt; echo '*.log' > .gitignore; mkdir lib; echo 'exports.a = 1;' > lib/a.js; ln -s lib link";
const PUSH: &str = "publication.push = true";
const QUICK_LEASES: [(&str, &str); 2] = [("MCP_JOB_HEARTBEAT_MS", "500"), ("MCP_JOB_ORPHAN_STALE_MS", "5000")];

/// Waits in a sandbox until [`Rig::let_go`].
const UNTIL_GO: &str = "echo waiting; for i in $(seq 1200); do [ -e /tmp/go ] && break; sleep 0.1; done";

/// For an installation that only shows that its bridge starts and reaches the other services.
pub const WITH_NO_GITHUB: &str = "\n[bridge]\nurl = 'http://127.0.0.1:1'\nqueues = ['a/b']\ntrusted_actors = [1]
allowed_owners = ['a']\nprofiles = ['container', 'kubernetes']";

/// `lines` are of `[bridge]`, and go before the tests' own. Tables may follow them.
fn config(github: &Github, lines: &str) -> String {
    let usual = [
        format!("url = '{}'", github.url),
        format!("queues = ['{QUEUE}']"),
        format!("trusted_actors = [{ANN}, {BOB}, {BOT}]"),
        "allowed_owners = ['Acme']".to_owned(),
        "profiles = ['container']".to_owned(),
        "poll_interval = '1s'".to_owned(),
        "rate_limit.write_interval_ms = 50".to_owned(),
        format!("gates.approvers = {{ workflow-release = [{ANN}, {CAROL}, {BOT}], security-capability = [{CAROL}] }}"),
        "operations = [{ operation = 'tool.sh', executable = 'bash', arguments = [{ kind = 'positional', param = 'script' }] }]".to_owned(),
    ];
    let is_given = |line: &&String| lines.lines().any(|own| own.trim().split(' ').next() == line.split(' ').next());
    let usual: Vec<_> = usual.iter().filter(|line| !is_given(line)).map(String::as_str).collect();
    format!("[bridge]\n{}\n{lines}\n", usual.join("\n"))
}

struct Rig {
    bridge: Process,
    repos: Process,
    fleet: Fleet,
    github: Github,
    queue: Repository,
    target: Repository,
    _served: Folder,
}

/// One installation.
async fn install(toml: &str, backend: Settings<'_>) -> (Process, Process, Fleet) {
    let folder = Folder::default();
    fs::write(folder.join("toolyard.toml"), toml).unwrap();
    let fleet = Fleet::start_in(folder, &[backend, &QUICK_LEASES].concat()).await;
    let repos = fleet.repos(&[("STAND_IN_KEY", toolyard_e2e::model::KEY)]).await;
    (fleet.bridge(&[("TOOLYARD_BRIDGE_TOKEN", TOKEN)]).await, repos, fleet)
}

impl Rig {
    async fn start(lines: &str) -> Self {
        Self::start_on(&Engine::get().settings(), lines, |_| {}).await
    }

    /// `prepare` has GitHub before the first poll does.
    async fn start_on(backend: Settings<'_>, lines: &str, prepare: impl FnOnce(&Github)) -> Self {
        let served = Folder::default();
        let github = Github::start(served.join("git")).await;
        let (queue, target) = (github.create_repository(QUEUE, ""), github.create_repository(TARGET, FILES));
        prepare(&github);
        let (bridge, repos, fleet) = install(&config(&github, lines), backend).await;
        Self { bridge, repos, fleet, github, queue, target, _served: served }
    }

    /// By SIGKILL.
    async fn restart(&mut self, lines: &str) {
        self.bridge.kill();
        fs::write(self.fleet.folder.join("toolyard.toml"), config(&self.github, lines)).unwrap();
        self.bridge = self.fleet.bridge(&[("TOOLYARD_BRIDGE_TOKEN", TOKEN)]).await;
    }

    async fn command(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.fleet.operate(&[&["bridge"], arguments].concat()).await).unwrap()
    }

    /// Its exit code, and all that it printed.
    async fn attempt(&self, arguments: &[&str]) -> (i32, String) {
        let output =
            self.fleet.folder.run(&[&["bridge"], arguments].concat(), &[("NATS_URL", &self.fleet.nats.url())]).await;
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    /// Returns the runs once all that GitHub has now is dealt with.
    async fn settle(&self) -> Vec<Value> {
        self.command(&["run-once"]).await["runs"].as_array().unwrap().clone()
    }

    fn open(&self, body: &str) -> i64 {
        self.github.open_issue(QUEUE, ANN, body, |_| {})
    }

    fn open_plan(&self, plan: Value) -> i64 {
        self.open(&fenced("task", &task(plan)))
    }

    fn comments(&self, issue: i64) -> Vec<String> {
        self.github.bots_comments(QUEUE, issue)
    }

    /// Of its latest run.
    fn status(&self, issue: i64) -> Status {
        self.comments(issue).iter().rev().find_map(|body| Status::of(body)).unwrap_or_default()
    }

    async fn until(&self, issue: i64, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        eventually(what, async || match self.status(issue) {
            status if holds(&status) => Ok(status),
            status if ["COMPLETED", "FAILED", "CANCELLED"].contains(&status.stage.as_str()) => {
                panic!("not {what}: {}", status.body)
            }
            status => Err(status.body),
        })
        .await
    }

    async fn stage(&self, issue: i64, stage: &str) -> Status {
        self.until(issue, stage, |status| status.stage == stage).await
    }

    /// It is verified by then.
    async fn gated(&self, issue: i64) -> Status {
        self.until(issue, "a wait for a decision", |status| status.context["receipt"]["state"] == "waiting-decision")
            .await
    }

    fn say(&self, issue: i64, author: i64, body: &str) {
        self.github.comment(QUEUE, issue, author, body, |_| {});
    }

    /// The owner of the bridge's jobs.
    async fn client(&self) -> Client {
        self.fleet.client_of(&["service:bridge"]).await
    }

    /// The jobs that ran in sandboxes, the oldest first.
    async fn commands(&self) -> Vec<Value> {
        let listed = self.client().await.ok("devbox_job_list", json!({ "order": "newest", "limit": 100 })).await;
        listed.data()["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .filter(|job| job["workspace"].is_string())
            .cloned()
            .collect()
    }

    /// Returns once that many operations are in [`UNTIL_GO`].
    async fn await_waiting(&self, count: usize) -> Vec<Value> {
        let running =
            async || Vec::from_iter(self.commands().await.into_iter().filter(|job| job["status"] == "running"));
        until("the operations to start", async || running().await.len() == count).await;
        let (client, jobs) = (self.client().await, running().await);
        for job in &jobs {
            client.await_output(job["id"].as_str().unwrap(), "waiting").await;
        }
        jobs
    }

    async fn let_go(&self, job: &Value) {
        // The sandbox can be gone before the answer is out.
        self.client()
            .await
            .call("devbox_exec", json!({ "workspace": job["workspace"], "command": "touch /tmp/go" }))
            .await;
    }

    async fn assert_no_sandbox_is_left(&self) {
        let (engine, site) = (Engine::get(), self.fleet.folder.join("site-one"));
        until("the sandboxes to go", async || engine.containers(&site).is_empty() && engine.volumes(&site).is_empty())
            .await;
    }

    /// What the status's branch changes, against its parent.
    fn published(&self, status: &Status) -> String {
        let branch = status.git("branch");
        assert_eq!(self.target.git(&format!("rev-parse {branch}")).trim(), status.git("headSha"));
        self.target.git(&format!(r"diff --name-status --no-renames {branch}^ {branch} | tr '\t\n' ' ,'"))
    }
}

/// A status comment, as a controller reads it.
#[derive(Default)]
struct Status {
    body: String,
    run: String,
    revision: String,
    stage: String,
    context: Value,
}

impl Status {
    fn of(body: &str) -> Option<Self> {
        let mut lines = body.strip_prefix("<!-- devbridge-status run=")?.lines();
        let [run, revision, _, "-->"] = lines.next()?.split(' ').collect::<Vec<_>>()[..] else { panic!("{body}") };
        let stage = lines.next()?.strip_prefix("## ")?.rsplit(' ').next()?.to_owned();
        let context =
            serde_json::from_str(body.split_once("\n```devbridge-context\n")?.1.split_once("\n```")?.0).unwrap();
        Some(Self {
            body: body.into(),
            run: run.into(),
            revision: revision.strip_prefix("revision=")?.into(),
            stage,
            context,
        })
    }

    fn git(&self, name: &str) -> &str {
        self.context["git"][name].as_str().unwrap_or_else(|| panic!("no {name} in {}", self.body))
    }

    fn checkpoint(&self) -> &Value {
        self.context["decisions"].as_array().unwrap().last().unwrap()
    }

    /// One field of each.
    fn tests(&self, field: &str) -> Value {
        self.context["tests"].as_array().unwrap().iter().map(|test| test[field].clone()).collect()
    }

    fn feedback(&self, action: &str) -> String {
        let envelope = json!({
            "protocol": "devbridge/feedback-v1", "runId": self.run, "taskRevision": self.revision, "action": action,
            "instructions": "Use the blue one.",
        });
        fenced("feedback", &envelope)
    }

    fn decision(&self, action: &str) -> String {
        let envelope = json!({
            "protocol": "devbridge/decision-v1", "runId": self.run, "taskRevision": self.revision, "action": action,
            "checkpointId": self.checkpoint()["checkpointId"], "subjectDigest": self.checkpoint()["subjectDigest"],
            "instructions": "Go the other way.",
        });
        fenced("decision", &envelope)
    }

    #[track_caller]
    fn assert_says(&self, words: &str) {
        assert!(self.body.contains(words), "{words:?} is not in {}", self.body);
    }
}

fn fenced(kind: &str, envelope: &Value) -> String {
    format!("```devbridge-{kind}\n{envelope:#}\n```")
}

fn task(mut plan: Value) -> Value {
    plan["protocol"] = "devbridge/controller-plan-v1".into();
    json!({ "protocol": "devbridge/task-v1", "target": { "repository": TARGET }, "instructions": "Do it.", "controllerPlan": plan })
}

fn writing(path: &str) -> Value {
    json!({ "files": [{ "path": path, "content": "new\n" }] })
}

/// Writes the file, and runs a script that must succeed.
fn running(path: &str, script: &str) -> Value {
    json!({
        "files": [{ "path": path, "content": "new\n" }, { "path": "tmp/run.sh", "scope": "ephemeral", "content": script }],
        "operations": [{ "id": "run", "operation": "tool.sh", "params": { "script": "tmp/run.sh" } }],
        "assertions": [{ "kind": "exit-equals", "operation": "run", "value": 0 }],
    })
}

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}
