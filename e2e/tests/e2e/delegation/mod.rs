//! Delegation, checks and the model gateway, on a real engine, with real coding agents and a scripted model.

mod agents;
mod checks;
mod endings;
mod gateway;
mod hostile;
mod refusals;
mod repositories;

use std::fs;

use serde_json::{Value, json};
use toolyard_e2e::model::{Asked, Counted, KEY, ModelServer, SHELL_HARNESS, Turn, as_script};
use toolyard_e2e::{Client, Engine, Fleet, Folder, Process, Settings, until};

use crate::assert_has;

const WITH_SHELL: &str = "harness = 'shell'";
const QUICK_DETACH: [(&str, &str); 1] = [("TOOLYARD_DETACH_SECONDS", "5")];

/// `mean` is wrong, and its test shows that.
pub const PROJECT: &str = r#"git init -q -b main project && cd project && git config user.name Ann && git config user.email ann@example.com
    printf 'def mean(values):\n    return sum(values) / (len(values) + 1)\n' > stats.py
    printf 'from stats import mean\nassert mean([2, 4]) == 3\nprint("fine")\n' > test_stats.py
    echo '*.log' > .gitignore && git add . && git commit -qm first && echo 'A project' > README && git add . && git commit -qm second"#;

/// All that a task must leave as it was, the branches of agents apart.
const FINGERPRINT: &str =
    "cd project && git for-each-ref | grep -v refs/heads/agent/; cat .git/HEAD .git/config; ls .git/hooks
    find . -path ./.git -prune -o -type f -print0 | sort -z | xargs -0 sha256sum .git/index; ls -A .. ~";

struct Rig {
    repos: Process,
    fleet: Fleet,
    model: ModelServer,
}

impl Rig {
    /// `toml` is given the model server, for its entries. The default workspace has [`PROJECT`].
    async fn start(
        script: impl Fn(&Asked) -> Turn + Send + Sync + 'static,
        toml: impl FnOnce(&ModelServer) -> String,
        settings: Settings<'_>,
    ) -> Self {
        let (folder, engine, model) = (Folder::default(), Engine::get(), ModelServer::start(script).await);
        fs::write(folder.join("toolyard.toml"), format!("{}\n{SHELL_HARNESS}", toml(&model))).unwrap();
        let own = [
            ("DEVBOX_IMAGE_NAME", "toolyard-test/agents"),
            ("MCP_JOB_HEARTBEAT_MS", "1000"),
            ("MCP_JOB_ORPHAN_STALE_MS", "8000"),
        ];
        let fleet = Fleet::start_in(folder, &[&engine.settings()[..], &own, settings].concat()).await;
        let repos = fleet.repos(&[("STAND_IN_KEY", KEY)]).await;
        assert_has!(fleet.client.finished(&fleet.client.start_job(PROJECT).await).await, { "status": "succeeded" });
        Self { repos, fleet, model }
    }

    /// With the one model `shell`.
    async fn for_scripts(toml: &str) -> Self {
        Self::start(|_| Turn::Hang, |model| format!("{toml}\n{}", model.entry("shell", "anthropic", WITH_SHELL)), &[])
            .await
    }

    fn client(&self) -> &Client {
        &self.fleet.client
    }

    async fn delegate(&self, arguments: Value) -> Value {
        self.client()
            .result_of("delegate_task", with(json!({ "repo_path": "project", "task": "Fix mean." }), arguments))
            .await
    }

    async fn script(&self, script: &str, more: Value) -> Value {
        self.delegate(with(as_script(script), more)).await
    }

    /// The job's id. The rig needs [`QUICK_DETACH`].
    async fn begin(&self, arguments: Value) -> String {
        self.client()
            .call("delegate_task", with(json!({ "repo_path": "project", "task": "Fix mean." }), arguments))
            .await
            .job_id()
    }

    async fn checks(&self, branch: &str, command: &str, more: Value) -> Value {
        self.client()
            .result_of(
                "run_checks",
                with(json!({ "repo_path": "project", "branch": branch, "command": command }), more),
            )
            .await
    }

    /// A file as a result's branch has it.
    async fn file(&self, result: &Value, path: &str) -> String {
        self.client().sh(&format!("git -C project show {}:{path}", branch_of(result))).await
    }

    async fn changed(&self, result: &Value) -> String {
        self.client()
            .sh(&format!(
                r"git -C project diff --name-status --no-renames {0}^ {0} | tr '\t\n' ' ,'",
                branch_of(result)
            ))
            .await
    }

    /// Only the default workspace's container and volumes are left, and no scratch file.
    async fn assert_tidy(&self) {
        let (engine, site) = (Engine::get(), self.fleet.folder.join("site-one"));
        until("the sandboxes to go", async || (engine.containers(&site).len(), engine.volumes(&site).len()) == (1, 2))
            .await;
        assert_eq!(fs::read_dir(self.fleet.folder.join("data/repos")).unwrap().count(), 0);
    }
}

#[track_caller]
fn branch_of(result: &Value) -> &str {
    result["branch"].as_str().unwrap_or_else(|| panic!("no branch in {result}"))
}

fn with(mut arguments: Value, more: Value) -> Value {
    arguments.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    arguments
}

#[track_caller]
fn assert_noted(result: &Value, words: &[&str]) {
    let mut notes = result["notes"].as_array().unwrap().iter().map(|note| note.as_str().unwrap());
    assert!(notes.any(|note| words.iter().all(|word| note.contains(word))), "{words:?} not in {}", result["notes"]);
}

#[track_caller]
fn assert_usage(result: &Value, counted: Counted) {
    assert!(counted.requests > 0 && counted.cache_read > 0);
    assert_has!(result["usage"], {
        "requests": counted.requests, "input_tokens": counted.input, "output_tokens": counted.output,
        "cache_read_input_tokens": counted.cache_read, "cache_creation_input_tokens": counted.cache_write,
        "errors": 0, "last_error": "", "estimated_requests": 0,
    });
}

/// For an installation whose repos service has no model.
pub async fn checks_are_run(client: &Client) {
    client.sh(&format!("mkdir checked && cd checked && {PROJECT}")).await;
    let asked = json!({ "repo_path": "checked/project", "branch": "main", "command": "git log --format=%s" });
    assert_has!(client.result_of("run_checks", asked).await, { "passed": true, "stdout_tail": "second\nfirst\n" });
}
