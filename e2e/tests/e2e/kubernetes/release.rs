//! One release of the shipped chart, from its install to a restore, in a namespace that enforces the restricted standard.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use toolyard_e2e::{
    Client, Folder, Namespace, NetworkPlugin, SERVICES_IMAGE, WORKSPACE_IMAGE, attempt, eventually, until,
};

use super::chart::chart;
use crate::identity::rig::assert_contains;
use crate::suite::run_sdk;
use crate::{UNTIL_GO, assert_has};

struct Release {
    services: Namespace,
    workspaces: Namespace,
}

impl Release {
    /// On a thread of its own, so that the callers go on meanwhile.
    async fn helm(&self, line: &str, values: Value) -> String {
        let line = format!("--namespace {} {line}", self.services.0).replace("CHART", &chart());
        let run = move || attempt("helm", &line.split(' ').collect::<Vec<_>>(), &values.to_string());
        tokio::task::spawn_blocking(run).await.unwrap().unwrap()
    }

    /// Returns once the pods that were replaced have gone too.
    async fn change(&self, line: &str) {
        self.helm(&format!("{line} --wait --timeout 4m"), Value::Null).await;
        self.settled().await;
    }

    async fn set(&self, values: &str) {
        self.change(&format!("upgrade toolyard CHART --reuse-values --set {values}")).await;
    }

    async fn settled(&self) {
        let is_settled = |pod: &Value| pod["metadata"].get("deletionTimestamp").is_none();
        while_slow("old pods to go", || self.services.list("pods").iter().all(is_settled)).await;
    }

    fn pods(&self, component: &str) -> Vec<Value> {
        self.services.list(&format!("pods --selector app.kubernetes.io/component={component}"))
    }

    fn operate(&self, line: &str) -> String {
        self.services.run(&format!("exec deploy/toolyard-jobs -- operator {line}"))
    }

    fn in_postgres(&self, line: &str, input: &str) -> String {
        self.services.attempt(&format!("exec -i toolyard-postgres-0 -- {line}"), input).unwrap()
    }

    fn sql(&self, database: &str, sql: &str) -> String {
        self.in_postgres(&format!("psql -U toolyard -XAtq -v ON_ERROR_STOP=1 {database}"), sql)
    }

    /// The executor pods that follow a job.
    async fn busy_executors(&self) -> Vec<String> {
        let mut busy = Vec::new();
        for pod in self.pods("executor") {
            let mut health = Client::new(8101, None);
            health.host = pod["status"]["podIP"].as_str().unwrap().to_owned();
            let page = health.bare(reqwest::Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
            let taken = page.lines().find_map(|line| line.strip_prefix("toolyard_executor_slots_taken ")).unwrap();
            // A job of the class `heavy` takes two.
            busy.extend(
                (taken.parse::<f64>().unwrap() >= 2.0).then(|| pod["metadata"]["name"].as_str().unwrap().to_owned()),
            );
        }
        busy
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for line in [
                "get pods",
                "get events --field-selector type=Warning",
                "logs --prefix --tail 12 --selector app.kubernetes.io/instance",
            ] {
                eprintln!("{}", self.services.attempt(line, "").unwrap_or_else(|error| error));
            }
        }
        let _ = self
            .services
            .attempt(&format!("delete namespace --wait=false {} {}", self.services.0, self.workspaces.0), "");
    }
}

/// `kubectl` is too costly to be asked as often as `until` would.
async fn while_slow(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..180 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    panic!("gave up waiting for {what}");
}

/// Calls without a pause until it is stopped. Each round appends its number by a command and by a job.
struct Caller {
    is_stopping: Arc<AtomicBool>,
    task: tokio::task::JoinHandle<usize>,
}

impl Caller {
    fn start(client: &Client, file: &'static str) -> Self {
        let (client, is_stopping) = (client.clone(), Arc::new(AtomicBool::new(false)));
        let stop = is_stopping.clone();
        let task = tokio::spawn(async move {
            let mut rounds = 0;
            while !stop.load(Ordering::Relaxed) {
                rounds += 1;
                let ran = client.exec(&format!("echo {rounds} >> {file}")).await.succeeded();
                // An executor that stops turns the commands in hand into jobs.
                let promoted = ran.data().get("job_id").map(|_| ran.job_id());
                for job in
                    promoted.into_iter().chain([client.start_job(&format!("echo {rounds} >> {file}.jobs")).await])
                {
                    while client.ok("devbox_job_status", json!({ "job_id": job, "wait_seconds": 20 })).await.data()["completedAtUtc"].is_null() {}
                    assert_has!(client.job(&job).await, { "status": "succeeded" });
                }
                client.write(&format!("{file}.last"), &rounds.to_string()).await;
                assert_eq!(
                    client.ok("devbox_read_file", json!({ "path": format!("{file}.last") })).await.stdout(),
                    rounds.to_string()
                );
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let each_once: String = (1..=rounds).map(|round| format!("{round}\n")).collect();
            assert_eq!(client.sh(&format!("cat {file} {file}.jobs")).await, each_once.repeat(2));
            rounds
        });
        Self { is_stopping, task }
    }

    async fn stop(self) -> usize {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.task.await.expect("a call failed")
    }
}

/// Runs code that takes long enough to be in hand whenever an executor stops.
fn keep_running_code(client: &Client) -> Caller {
    let (client, is_stopping) = (client.clone(), Arc::new(AtomicBool::new(false)));
    let stop = is_stopping.clone();
    let task = tokio::spawn(async move {
        let mut rounds = 0;
        while !stop.load(Ordering::Relaxed) {
            assert_eq!(
                client.run_code("python", "import time; time.sleep(6); print(1)").await.succeeded().stdout(),
                "1\n"
            );
            rounds += 1;
        }
        rounds
    });
    Caller { is_stopping, task }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_release_serves_scales_upgrades_rolls_back_and_is_restored() {
    let name = format!("release-{:06x}", rand::random::<u32>() >> 8);
    let release = Release { workspaces: Namespace(format!("{name}-workspaces")), services: Namespace(name.clone()) };
    let services = &release.services;
    services.run(&format!("create namespace {name}"));
    services.run(&format!("label namespace {name} pod-security.kubernetes.io/enforce=restricted"));
    let small = json!({ "replicas": 1, "resources": { "requests": { "cpu": "20m" } } });
    let values = json!({
        "image": { "repository": SERVICES_IMAGE, "tag": "this" },
        "workspaces": { "image": WORKSPACE_IMAGE },
        "postgres": { "image": "toolyard-test/postgres" },
        "nats": { "image": "toolyard-test/nats" },
        "config": format!("[languages.python]\nimage = '{WORKSPACE_IMAGE}'\nwarm = 0\n[code]\ntimeout = '20s'{}", crate::bridge::WITH_NO_GITHUB),
        "settings": { "TOOLYARD_MAINTENANCE_SECONDS": 3 },
        "gateway": small, "jobs": { "replicas": 1 }, "research": small, "repos": small, "executor": small,
        "bridge": { "enabled": true, "secretSettings": "github", "resources": small["resources"] },
    });
    services.run("create secret generic github --from-literal TOOLYARD_BRIDGE_TOKEN=its-own");
    let notes = release.helm("install toolyard CHART --values -", values).await;

    // The notes' own command gives the token.
    let command = notes.lines().find(|line| line.ends_with("toolyard connect")).unwrap();
    services.run("rollout status deploy/toolyard-gateway --timeout 4m");
    let printed = attempt("sh", &["-c", command], "").unwrap();
    let mut operator =
        Client::new(8100, printed.lines().find_map(|line| line.strip_prefix("Token: ")).map(String::from));
    operator.host = services.run("get service toolyard-gateway --output jsonpath={.spec.clusterIP}");
    operator.await_workers(1).await;
    assert_contains(&services.run("exec deploy/toolyard-jobs -- cat /etc/resolv.conf"), "timeout:2");

    // Nothing enforces NetworkPolicy yet.
    operator.exec("true").await;
    operator.exec("true").await.failed("ISOLATION_UNAVAILABLE", &["does not enforce NetworkPolicy", "reached NATS"]);
    operator.run_code("python", "1").await.failed("ISOLATION_UNAVAILABLE", &["does not enforce NetworkPolicy"]);
    assert_eq!(release.workspaces.names("pods,pvc --selector toolyard.workspace"), [""; 0]);
    let _plugin = NetworkPlugin::start();
    services.run("rollout status deploy/toolyard-research --timeout 4m");
    crate::research::a_run_is_taken_and_ends(&operator).await;
    services.run("rollout status deploy/toolyard-executor --timeout 2m");

    run_sdk(&Folder::default(), Some(&operator), "python", "task").await;
    assert_eq!(operator.run_code("python", "print(6 * 7)").await.succeeded().stdout(), "42\n");
    services.run("rollout status deploy/toolyard-repos --timeout 2m");
    crate::delegation::checks_are_run(&operator).await;
    services.run("rollout status deploy/toolyard-bridge --timeout 2m");
    assert_contains(&release.operate("bridge status"), r#""available": true"#);
    assert_contains(&release.helm("test toolyard --logs", Value::Null).await, "A command ran in a new workspace.");
    operator.call("host_exec", json!({ "command": "true" })).await.failed("HOST_EXEC_DISABLED", &[]);
    for (component, port) in [("postgres", 5432), ("nats", 4222), ("gateway", 8100), ("executor", 8101)] {
        let address = release.pods(component)[0]["status"]["podIP"].as_str().unwrap().to_owned();
        tokio::net::TcpStream::connect((address.as_str(), port)).await.unwrap();
        assert_has!(operator.exec(&format!("timeout 1 bash -c ': > /dev/tcp/{address}/{port}'")).await, { "exitCode": 124 });
    }
    let may = |what: &str| {
        services.attempt(&format!("auth can-i --as system:serviceaccount:{name}:toolyard-executor {what}"), "").is_ok()
    };
    assert!(may(&format!("create pods --namespace {name}-workspaces")));
    assert!(
        !["get secrets", "create pods", "list nodes", &format!("delete networkpolicies --namespace {name}-workspaces")]
            .into_iter()
            .any(may)
    );

    let ann = operator.with_token(&release.operate("token create ann@example.com"));
    ann.ok("devbox_task_put", json!({ "task_id": "t", "expected_revision": 0, "state": { "step": 3 } })).await;
    let command =
        format!("echo began; echo once >> mark; {}; cat mark", UNTIL_GO.replace("2400", "2000").replace("0.05", "0.5"));
    let job = ann.ok("devbox_exec_start", json!({ "command": command, "resource_class": "heavy" })).await.job_id();
    ann.await_output(&job, "began").await;
    let callers = [Caller::start(&ann, "a"), Caller::start(&operator, "b")];
    let (secret, stores) = (
        || services.run("get secret toolyard --output jsonpath={.data}"),
        || ["postgres", "nats"].map(|store| release.pods(store)[0]["status"].take()),
    );
    let before = (secret(), stores());
    // Fails while the pods' last lines are still about the cause.
    let assert_no_call_failed =
        |step: &str| assert!(!callers.iter().any(|caller| caller.task.is_finished()), "a call failed during {step}");

    // With no policy for sandboxes, NATS's own still keeps the canary out. New executors refuse, and get no work.
    let code = keep_running_code(&ann);
    release.workspaces.run("delete networkpolicy toolyard-deny-all");
    let all_logs = "logs --tail -1 --selector app.kubernetes.io/instance";
    // There are none to be had while its container is being made.
    let refusals = || services.attempt(all_logs, "").unwrap_or_default().matches("sandboxes are refused").count();
    let earlier = refusals();
    services.run("scale deploy/toolyard-executor --replicas 2");
    while_slow("the second's refusal", || refusals() > earlier).await;
    for name in ["c", "d", "e"] {
        operator.ok("devbox_workspace", json!({ "action": "create", "name": name })).await;
        operator.ok("devbox_exec", json!({ "workspace": name, "command": "true" })).await;
        operator.ok("devbox_workspace", json!({ "action": "delete", "name": name })).await;
    }
    services.run("scale deploy/toolyard-executor --replicas 1");
    assert_no_call_failed("the refusals");

    // `kubectl scale` has taken the field from Helm.
    release.set("gateway.replicas=2,executor.replicas=3 --force-conflicts").await;
    ann.await_workers(3).await;
    let holder = eventually("the job's executor", async || <[_; 1]>::try_from(release.busy_executors().await)).await;
    services.run(&format!("delete pod {} --wait=false", holder[0]));
    release.settled().await;
    ann.await_workers(3).await;
    release.set("gateway.replicas=1,executor.replicas=1").await;
    ann.await_workers(1).await;
    assert_no_call_failed("scaling");

    let has_migration =
        || release.sql("toolyard", "SELECT count(*) FROM toolyard._sqlx_migrations WHERE version = 9999") == "1";
    let runs = |tag: &str| {
        let pods = ["gateway", "jobs", "research", "repos", "bridge", "executor"]
            .into_iter()
            .flat_map(|service| release.pods(service));
        pods.into_iter().all(|pod| pod["spec"]["containers"][0]["image"] == format!("{SERVICES_IMAGE}:{tag}"))
    };
    let assert_no_token_is_logged = || {
        let logs = services.run(all_logs);
        assert!(![&operator, &ann].iter().any(|client| logs.contains(client.token.as_ref().unwrap())));
    };
    assert_no_token_is_logged();
    assert!(!has_migration());
    release.set("image.tag=next").await;
    assert_no_call_failed("the upgrade");
    assert!(has_migration() && runs("next"));
    assert_no_token_is_logged();
    // As if it had leaked. Nothing here uses the credentials that it seals.
    assert_eq!(secret(), before.0);
    services.run(&format!(r#"patch secret toolyard --patch {{"stringData":{{"secret-key":"{}"}}}}"#, "k".repeat(48)));
    let before = (secret(), before.1);
    release.change("rollback toolyard").await;
    assert!(has_migration() && runs("this"));

    for caller in callers {
        let rounds = caller.stop().await;
        println!("{rounds} rounds of calls");
        assert!(rounds > 20);
    }
    assert!(code.stop().await > 5);
    assert_eq!((secret(), stores()), before);
    // A pod that is deleted by force goes on answering until the kubelet has heard of that.
    let killed = ann.state().await["executor"].take();
    services.run("delete pod --selector app.kubernetes.io/component=executor --force --grace-period=0");
    until("another executor", async || ann.state().await.get("executor").is_some_and(|id| *id != killed)).await;
    until("its first command", async || ann.exec("true").await.is_ok()).await;
    assert_has!(ann.job(&job).await, { "status": "running" });
    ann.write("go", "").await;
    assert_has!(ann.finished(&job).await, { "status": "succeeded" });
    assert_no_token_is_logged();

    // A migration that fails replaces no pod.
    services.run("create secret generic wrong --from-literal url=not-a-url");
    let generations = || services.run("get deployments --output jsonpath={.items[*].metadata.generation}");
    let (unchanged, line) = (generations(), "--reuse-values --set postgres.urlSecret=wrong");
    let line = format!("--namespace {name} upgrade toolyard {} {line}", chart());
    assert_contains(&attempt("helm", &Vec::from_iter(line.split(' ')), "").unwrap_err(), "toolyard-migrate");
    assert_eq!(generations(), unchanged);

    // Into an empty database, which the release is then pointed at as at one of its own.
    let dump = release.in_postgres("pg_dump -U toolyard --schema toolyard --no-owner toolyard", "");
    release.sql("postgres", "CREATE USER other PASSWORD 'other'; CREATE DATABASE restored OWNER other");
    release.in_postgres("psql -U other -Xq -v ON_ERROR_STOP=1 restored", &dump);
    services.run("create secret generic database --from-literal url=postgres://other:other@toolyard-postgres/restored");
    release.set("postgres.urlSecret=database").await;
    release.sql("postgres", "DROP DATABASE toolyard WITH (FORCE)");
    until("the workspace", async || ann.exec("cat mark").await.stdout() == "once\n").await;
    assert_has!(ann.logs(&job).await, { "stdout": "began\nonce\n" });
    assert_contains(&ann.ok("devbox_task_get", json!({ "task_id": "t" })).await.data().to_string(), r#"{"step":3}"#);

    release.helm("uninstall toolyard", Value::Null).await;
    assert_eq!((release.workspaces.names("pvc").len(), secret()), (2, before.0));
}
