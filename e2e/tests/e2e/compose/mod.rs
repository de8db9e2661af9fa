//! The shipped `compose.yaml`, with nothing changed but the images' names and the engine's socket.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use toolyard_e2e::{Client, EMULATED_VM, Engine, Folder, WORKSPACE_IMAGE, binary, eventually, free_port, repository};

use crate::identity::rig::assert_contains;
use crate::suite::run_sdk;
use crate::suite::snapshots::{fingerprint, sh_in, snapshot, with_odd_tree};
use crate::{UNTIL_GO, assert_has};

struct Stack {
    engine: Engine,
    folder: Folder,
    port: u16,
}

impl Stack {
    fn new() -> Self {
        let (engine, folder, port) = (Engine::get(), Folder::default(), free_port());
        fs::copy(repository().join("compose.yaml"), folder.join("compose.yaml")).unwrap();
        fs::create_dir(folder.join("config")).unwrap();
        fs::write(folder.join("config/toolyard.toml"), format!("[profiles.container]\nbackend = 'container'\nnetwork = 'open'\n[languages.python]\nimage = '{WORKSPACE_IMAGE}'"))
            .unwrap();
        let images = ["services", "postgres", "nats", "caddy"]
            .map(|name| format!("{}_IMAGE=toolyard-test/{name}\n", name.to_uppercase()));
        let socket = &engine.address[7..];
        let settings = format!(
            "PORT={port}\nENGINE_SOCKET={socket}\nDEVBOX_IMAGE_NAME={WORKSPACE_IMAGE}\nTOOLYARD_SECRET_KEY={}\n",
            "k".repeat(32)
        );
        fs::write(folder.join(".env"), images.concat() + &settings).unwrap();
        Self { engine, folder, port }
    }

    fn build_image(&self, runner: &Path) {
        let script = repository().join("e2e/rig/services-image.sh");
        self.run(&format!(
            "'{}' toolyard-test/services '{}' '{}'",
            script.display(),
            binary().display(),
            runner.display()
        ));
    }

    fn attempt(&self, line: &str) -> Result<String, String> {
        let mut shell = Command::new("sh");
        let output = shell
            .args(["-c", line])
            .current_dir(self.folder.path())
            .env("DOCKER_HOST", &self.engine.address)
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        if output.status.success() { Ok(stdout) } else { Err(format!("{line}: {stdout}\n{stderr}")) }
    }

    fn run(&self, line: &str) -> String {
        self.attempt(line).unwrap_or_else(|error| {
            panic!("{error}\n{}", self.attempt("docker-compose logs --tail 15").unwrap_or_default())
        })
    }

    fn containers(&self) -> Vec<Value> {
        self.run("docker-compose ps --quiet").lines().map(|id| self.engine.inspect(id)).collect()
    }

    /// As if the machine were new.
    fn destroy(&self) {
        let fingerprint = self.attempt(
            "docker run --rm --network none -v toolyard_site:/site toolyard-test/debian cat /site/site/fingerprint",
        );
        let _ = self.attempt("docker-compose --profile tls --profile vm --profile bridge down --volumes --timeout 1");
        fingerprint.iter().for_each(|fingerprint| self.engine.remove_site(fingerprint));
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.destroy();
    }
}

async fn held_by_each(client: &Client) -> Vec<u64> {
    client.state().await["workers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|worker| worker["workspaces"].as_u64().unwrap())
        .collect()
}

async fn assert_files_are_there(client: &Client, names: &[&str]) {
    for name in names {
        let answer = client
            .ok("devbox_exec", json!({ "workspace": name, "command": "cat f ~/h; test -x f && test -O f" }))
            .await;
        assert_eq!(answer.stdout(), format!("{name}\nhome\n"));
    }
}

/// Its guests are emulated, and /dev/null stands in for the device.
async fn a_vm_worker_can_be_added(stack: &Stack, client: &Client) {
    let script = repository().join("e2e/rig/vm-worker-image.sh");
    stack.run(&format!("'{}' toolyard-test/vm-worker '{}'", script.display(), binary().display()));
    // Only what a clone has.
    stack.run(&format!("git -C '{0}' ls-files config/vm | tar -C '{0}' -cT - | tar -x", repository().display()));
    fs::write(stack.folder.join("config/vm/toolyard.toml"), format!("[profiles.vm]\n{EMULATED_VM}\nmemory = '512mb'"))
        .unwrap();
    stack.run("printf '%s\\n' VM_WORKER_IMAGE=toolyard-test/vm-worker KVM_DEVICE=/dev/null >> .env");
    stack.run("docker-compose --profile vm up --detach --wait");
    client.await_workers(2).await;
    for (name, profile, mode) in [("usual", None, "docker"), ("guest", Some("vm"), "vm")] {
        client.ok("devbox_workspace", json!({ "action": "create", "name": name, "profile": profile })).await;
        assert_has!(client.ok("devbox_status", json!({ "workspace": name })).await.data(), { "mode": mode });
    }
    client.ok("devbox_exec", json!({ "workspace": "guest", "command": "echo kept > file" })).await;
    assert_contains(&stack.run("docker-compose exec -T vm toolyard vm list"), "running");
    stack.run("docker top toolyard-vm-1 -o pid,uid,comm | grep '65534 *qemu'");
    stack.run("docker-compose restart vm");
    client.await_workers(2).await;
    let kept = client.ok("devbox_exec", json!({ "workspace": "guest", "command": "cat file" })).await;
    assert_eq!(kept.stdout(), "kept\n");
    let backup = format!("{} save with-vms", repository().join("deploy/backup.sh").display());
    assert_contains(&stack.attempt(&backup).unwrap_err(), "stop vm first");
    stack.run("docker-compose stop vm");
}

#[tokio::test]
async fn the_stack_serves_scales_restarts_and_is_restored_from_a_backup() {
    let stack = Stack::new();
    let runner = stack.folder.join("runner");
    fs::copy(binary().with_file_name("toolyard-runner"), &runner).unwrap();
    stack.build_image(&runner);
    stack.run("docker-compose up --detach --wait");
    let printed = stack.run("docker-compose exec -T gateway toolyard connect");
    let token = printed.lines().find_map(|line| line.strip_prefix("Token: ")).unwrap();
    let operator = Client::new(stack.port, Some(token.to_owned()));
    run_sdk(&stack.folder, Some(&operator), "python", "task").await;
    assert_eq!(operator.run_code("python", "print(6 * 7)").await.succeeded().stdout(), "42\n");
    crate::research::a_run_is_taken_and_ends(&operator).await;
    crate::delegation::checks_are_run(&operator).await;
    stack.run("docker-compose --profile searxng config --quiet");
    operator.call("host_exec", json!({ "command": "true" })).await.failed("HOST_EXEC_DISABLED", &[]);
    for neighbour in ["postgres:5432", "nats:4222", "nats:8222", &format!("gateway:{}", stack.port), "executor:8101"] {
        assert_contains(&operator.sh(&format!("curl -s http://{neighbour}/")).await, "only private addresses");
    }
    assert!(!stack.run("docker-compose logs").contains(token));

    let containers = stack.containers();
    assert_eq!(containers.len(), 7);
    for container in &containers {
        let service = container["Config"]["Labels"]["com.docker.compose.service"].as_str().unwrap();
        let published = container["HostConfig"]["PortBindings"].as_object().cloned().unwrap_or_default();
        let addresses: Vec<_> = published.values().map(|bindings| bindings[0]["HostIp"].as_str().unwrap()).collect();
        assert_eq!(addresses, if service == "gateway" { &["127.0.0.1"][..] } else { &[] });
        assert_eq!(container["Mounts"].to_string().contains(".sock"), service == "executor");
        assert_eq!(container["Mounts"].to_string().contains("toolyard_secrets"), service != "executor");
        assert_has!(container["State"]["Health"], { "Status": "healthy" });
    }
    assert!(!stack.run("docker-compose exec -T executor env && docker-compose exec -T research env").contains("kkkk"));
    stack.run("! docker-compose exec -T gateway cat /secrets/operator-nats-url /secrets/jobs-nats-url /secrets/nats-users/users.conf | grep .");

    let ann = operator.with_token(&stack.run("docker-compose run --rm -T toolyard token create ann@example.com"));
    stack.run("echo her-own-secret | docker-compose run --rm -T toolyard credential set api --user ann@example.com --host a.test --env API");
    stack.run("docker-compose up --detach --wait --scale executor=3");
    ann.await_workers(3).await;
    let names = ["default", "b", "c", "d", "e"];
    for name in names {
        ann.ok("devbox_workspace", json!({ "action": "create", "name": name })).await;
        ann.ok(
            "devbox_exec",
            json!({ "workspace": name, "command": format!("echo {name} > f; chmod +x f; echo home > ~/h") }),
        )
        .await;
    }
    eventually("two workspaces or more on each executor", async || {
        let held = held_by_each(&ann).await;
        if held.iter().all(|count| *count >= 2) { Ok(()) } else { Err(held) }
    })
    .await;

    let mut jobs = Vec::new();
    for name in names {
        let command = format!("echo began; echo once >> mark; {}; cat mark", UNTIL_GO.replace("2400", "9000"));
        jobs.push(ann.ok("devbox_exec_start", json!({ "workspace": name, "command": command })).await.job_id());
        ann.await_output(jobs.last().unwrap(), "began").await;
    }
    stack.run("docker-compose restart");
    ann.await_workers(3).await;
    stack.run("docker-compose up --detach --wait --scale executor=1");
    ann.await_workers(1).await;
    assert_files_are_there(&ann, &names).await;

    // An upgrade, to a runner of another build. NATS must read its permissions again.
    let nats_started = || stack.run("docker inspect --format '{{.State.StartedAt}}' toolyard-nats-1");
    let before = nats_started();
    stack.run("echo newer >> runner");
    stack.build_image(&runner);
    stack.run("docker-compose up --detach --wait");
    assert_ne!(nats_started(), before);
    ann.await_workers(1).await;
    assert_files_are_there(&ann, &names).await;
    for (name, job) in names.iter().zip(&jobs) {
        ann.ok("devbox_write_file", json!({ "workspace": name, "path": "go", "content": "" })).await;
        assert_has!(ann.finished(job).await, { "status": "succeeded" });
        assert_has!(ann.logs(job).await, { "stdout": "began\nonce\n" });
    }

    let in_snapshot = with_odd_tree(&ann, json!({ "name": "saved" })).await;
    snapshot(&ann, "saved").await;
    sh_in(&ann, "saved", "rm -r src").await;
    let link = ann.link("download", json!({ "workspace": "saved", "path": "tool" })).await;
    let backup = repository().join("deploy/backup.sh").display().to_string();
    stack.run(&format!("docker-compose run --rm -T toolyard site drain compose && {backup} save saved"));
    assert_contains(&stack.attempt(&format!("{backup} restore saved")).unwrap_err(), "only into an empty stack");
    stack.destroy();
    assert_eq!(stack.run("docker volume ls --quiet --filter name=toolyard; docker ps --all --quiet"), "");
    stack.run(&format!("{backup} restore saved"));
    ann.await_workers(1).await;
    ann.workspace_job(json!({ "action": "restore", "name": "saved" })).await;
    assert_eq!(fingerprint(&ann, "saved").await, in_snapshot);
    assert_eq!(ann.visit(reqwest::Method::GET, &link).send().await.unwrap().text().await.unwrap(), "run\n");
    assert_files_are_there(&ann, &names).await;
    assert_has!(ann.logs(&jobs[0]).await, { "stdout": "began\nonce\n" });
    assert_eq!(ann.sh("printf $API").await, "toolyard.placeholder.api.key");
    assert_contains(&operator.sh("git -C python-task-* log --oneline").await, "Add mean");

    a_vm_worker_can_be_added(&stack, &ann).await;

    let config = stack.folder.join("config/toolyard.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap() + crate::bridge::WITH_NO_GITHUB).unwrap();
    stack.run("echo TOOLYARD_BRIDGE_TOKEN=its-own > bridge.env && docker-compose --profile bridge up --detach --wait");
    assert_contains(&stack.run("docker-compose run --rm -T toolyard bridge status"), r#""available": true"#);
    assert!(!stack.run("docker-compose exec -T repos env").contains("its-own"));

    // The tunnel needs Cloudflare, so it is only rendered.
    assert_contains(
        &stack.run("TUNNEL_TOKEN=given docker-compose --profile tunnel config cloudflared"),
        "TUNNEL_TOKEN: given",
    );
    stack.run("echo PUBLIC_BASE_URL=https://localhost >> .env && docker-compose --profile tls up --detach --wait");
    let through_tls = "docker-compose cp caddy:/data/caddy/pki/authorities/local/root.crt . && curl -sSf --cacert root.crt https://localhost/";
    assert_contains(&eventually("Caddy", async || stack.attempt(through_tls)).await, "https://localhost/mcp");
}
