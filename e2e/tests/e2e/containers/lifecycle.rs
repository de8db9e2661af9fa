use std::fs;
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::time::Duration;

use serde_json::json;
use tokio::time::timeout;
use toolyard_e2e::{Client, Engine, EngineGate, Folder, Server, until};

use crate::sandbox::with_profile;
use crate::{UNTIL_GO, assert_fields, assert_has};

const PRIVILEGES: &str =
    "for pid in 1 self; do grep -E '^(Uid|CapPrm|CapEff|CapBnd|NoNewPrivs)' /proc/$pid/status | cut -f2; done | xargs";

/// Gives the container profile a set-up script, in `setup.sh`.
fn set_up_with(folder: &Folder, script: &str) {
    fs::write(folder.join("setup.sh"), script).unwrap();
    fs::write(folder.join("toolyard.toml"), "[profiles.container]\nbackend = 'container'\nsetup = 'setup.sh'").unwrap();
}

async fn container_of(client: &Client) -> String {
    client.state().await["name"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_plain_profile_has_no_root_no_capability_and_its_limits() {
    let toml = "default_profile = 'plain'\n[profiles.plain]\nbackend = 'container'\nmemory = '256mb'\ncpus = 0.5\nprocesses = 99";
    let server = Server::configured(toml, &[]).await;
    let (client, none) = (&server.client, "0000000000000000");
    assert_eq!(client.sh(PRIVILEGES).await, format!("1000 {none} {none} {none} 1 1000 {none} {none} {none} 1\n"));
    client.as_root("true").await.failed("USER_NOT_AVAILABLE", &["root"]);
    assert_eq!(
        client
            .sh("ls /sys/class/net | grep -E '^(lo|eth)'; getent hosts localhost > /dev/null; echo $? $PWD $HOME")
            .await,
        "lo\n0 /workspace /home/dev\n"
    );
    let made = Engine::get().inspect(&container_of(client).await);
    assert_has!(made["HostConfig"], { "Memory": 256 << 20, "MemorySwap": 256 << 20, "CpuQuota": 50_000, "PidsLimit": 99, "Privileged": false });
    // The runner is the init process, which nothing inside can kill, read or talk to.
    for _ in ["first start", "after a restart"] {
        let job = client.start_job("echo began; exec sleep 600").await;
        client.await_output(&job, "began").await;
        client.sh("for signal in KILL TERM INT HUP STOP; do kill -$signal 1; done; pkill -f 'toolyard-runne[r]'; sleep 0.3").await;
        client.sh("! cat /proc/1/environ && ! ls /.toolyard/private && ! touch /.toolyard/kit/x && pgrep sleep").await;
        client.ok("devbox_restart", json!({ "force": true })).await;
    }
    let state = client.state().await;
    assert_has!(state, { "mode": "docker", "status": "running", "exists": true, "network": "none", "rootAllowed": false });
    assert_fields(&state, "id image running startedAt mounts name");
    assert_has!(state["limits"], { "memoryBytes": 256 << 20, "cpus": 0.5, "processes": 99 });
    Engine::get().run(&["stop", "-t", "60", &container_of(client).await]);
    assert!(
        Engine::get().inspect(&container_of(client).await)["State"]["ExitCode"] == 0,
        "the engine can stop it in order"
    );
}

#[tokio::test]
async fn the_shipped_profile_gives_root_only_to_a_command_that_asks() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client
        .sh("git --version && gh --version && python --version && node --version && cc --version && rg --version")
        .await;
    let as_root = client
        .as_root("echo $(id -u) $HOME; grep -E '^Cap(Eff|Bnd)' /proc/self/status | cut -f2; echo x > /opt/mine")
        .await;
    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID.
    assert_eq!(as_root.succeeded().stdout(), "0 /root\n00000000000000fb\n00000000000000fb\n");
    let plain = client
        .sh("grep -E '^(Uid|Gid|CapPrm)' /proc/self/status | xargs; ! echo x > /opt/mine && ! su -c true root")
        .await;
    assert_eq!(plain, "Uid: 1000 1000 1000 1000 Gid: 1000 1000 1000 1000 CapPrm: 0000000000000000\n");
    let as_another = "setpriv --reuid 42 setsid sleep 600 & sleep 600";
    client
        .call("devbox_exec", json!({ "command": as_another, "user": "root", "timeout_seconds": 1 }))
        .await
        .failed("TIMED_OUT", &[]);
    assert_eq!(client.sh("grep -l sleep /proc/[0-9]*/comm; true").await, "");

    // Root can reach the folder of the runner's socket. The executor follows no link there.
    let engine = Engine::get();
    client.as_root(&format!("ln -sf {} /.toolyard/private/link/runner.sock", &engine.address[7..])).await.succeeded();
    client.ok("devbox_restart", json!({})).await;
    assert_eq!(client.sh("cat /opt/mine").await, "x\n");
}

#[tokio::test]
async fn an_image_with_nothing_but_busybox_works() {
    let server = with_profile("image = 'toolyard-test/busybox'").await;
    let client = &server.client;
    client.write("f", "text\n").await;
    let answer = client.exec("cat f; id -un; echo $SHELL; ls /lib /usr 2>/dev/null; true").await.succeeded();
    assert_eq!((answer.stdout(), answer.summary()), ("text\ndev\n/bin/sh\n", "Exited with code 0."));
    assert_has!(client.finished(&client.start_job("exit 3").await).await, { "exitCode": 3, "runtimeMode": "docker" });
    assert_eq!(
        client.sh("[ $(grep -c BEGIN $SSL_CERT_FILE) -gt 50 ] && echo has the usual authorities").await,
        "has the usual authorities\n"
    );
    assert_eq!(client.ok("devbox_search_files", json!({ "pattern": "te.t" })).await.stdout(), "/workspace/f:1:text\n");
}

#[tokio::test]
async fn what_is_installed_outlives_sleep_and_only_a_recreate_that_succeeds_drops_it() {
    let (folder, engine) = (Folder::default(), Engine::get());
    let script = folder.join("setup.sh");
    set_up_with(&folder, "echo one >> /opt/set-up\r\n");
    let server = Server::start_in(folder, &engine.settings(), |_| {}).await;
    let client = &server.client;
    client.sh("echo file > f; echo home > ~/h").await;
    client.as_root("echo installed > /opt/package").await.succeeded();
    let all = async || client.sh("cat f ~/h /opt/set-up /opt/package 2>/dev/null | xargs").await;
    assert_has!(client.ok("devbox_stop", json!({})).await.data(), { "running": false, "exists": true });
    assert_eq!(all().await, "file home one installed\n");

    fs::write(&script, "echo two > /opt/set-up\necho the mirror is down >&2\nfalse\necho not reached").unwrap();
    client.call("devbox_recreate", json!({})).await.failed("WORKSPACE_UNAVAILABLE", &["the mirror is down", "is kept"]);
    assert_eq!(all().await, "file home one installed\n");
    client.ok("devbox_workspace", json!({ "action": "create", "name": "new" })).await;
    client
        .call("devbox_exec", json!({ "workspace": "new", "command": "true" }))
        .await
        .failed("WORKSPACE_UNAVAILABLE", &["set-up script"]);

    fs::write(&script, "#!/usr/bin/env python3\nopen('/opt/set-up', 'w').write('three')").unwrap();
    client.ok("devbox_recreate", json!({})).await;
    assert_eq!(all().await, "file home three\n");
    client.ok("devbox_workspace", json!({ "action": "delete", "name": "new" })).await;
    let data = server.folder.join("data");
    assert_eq!((engine.containers(&data), engine.volumes(&data).len()), (vec![container_of(client).await], 2));
}

#[tokio::test]
async fn a_slow_set_up_holds_no_call_and_a_server_killed_in_a_recreate_keeps_the_old_container() {
    let (folder, engine) = (Folder::default(), Engine::get());
    let main = folder.join("main");
    set_up_with(&folder, &format!("echo x >> began; {UNTIL_GO}; rm go"));
    let settings = [("TOOLYARD_DETACH_SECONDS", "3"), ("HOST_WORKSPACE_PATH", main.to_str().unwrap())];
    let mut server = Server::start_in(folder, &[&engine.settings()[..], &settings].concat(), |_| {}).await;
    let (client, runs) =
        (server.client.clone(), || fs::read_to_string(main.join("began")).unwrap_or_default().lines().count());
    let queued = client.as_root("echo installed | tee /opt/package").await.succeeded();
    assert_has!(queued.data(), { "status": "queued" });
    client.call("devbox_list_files", json!({})).await.failed("WORKSPACE_STARTING", &["set-up script"]);
    fs::write(main.join("go"), "").unwrap();
    assert_has!(client.finished(&queued.job_id()).await, { "status": "succeeded" });
    assert_eq!(runs(), 1);

    client.call("devbox_recreate", json!({})).await.failed("WORKSPACE_STARTING", &["Do not repeat"]);
    until("the second set-up", async || runs() == 2).await;
    server.process.kill();
    server.restart(&[("TOOLYARD_DETACH_SECONDS", "45")]).await;
    assert_eq!(client.sh("cat /opt/package").await, "installed\n");
    assert_eq!(engine.containers(&server.folder.join("data")).len(), 1);
}

#[tokio::test]
async fn a_set_up_script_runs_in_no_container_that_is_older_and_one_that_hangs_yields_to_force() {
    let slots =
        [("MCP_EXEC_MAX_CONCURRENT", "1"), ("MCP_EXEC_RESERVED_INTERACTIVE", "0"), ("TOOLYARD_DETACH_SECONDS", "4")];
    let mut server = Server::for_suite(&slots).await;
    let client = server.client.clone();
    client.finished(&client.start_job("echo old > /tmp/mark").await).await;
    server.process.stop().await;
    set_up_with(&server.folder, "sleep 3000");
    server.restart(&[]).await;

    client.ok("devbox_workspace", json!({ "action": "create", "name": "new" })).await;
    let waiting = client.ok("devbox_exec", json!({ "workspace": "new", "command": "true" })).await.job_id();
    assert_has!(client.exec("cat /tmp/mark").await, { "stdout": "old\n", "exitCode": 0 });
    assert_has!(client.ok("devbox_stop", json!({ "workspace": "new", "force": true })).await.data(), { "running": false });
    assert_has!(client.job(&waiting).await, { "status": "cancelled" });

    client.call("devbox_recreate", json!({})).await.failed("WORKSPACE_STARTING", &[]);
    assert!(client.ok("devbox_stop", json!({ "force": true })).await.summary().contains("devbox_recreate failed"));
    assert_has!(client.finished(&client.start_job("true").await).await, { "status": "succeeded" });
}

async fn behind_a_gate() -> (Server, EngineGate) {
    let gate = EngineGate::before(&Engine::get());
    let server = Server::for_suite(&[("DOCKER_HOST", &gate.address), ("TOOLYARD_DETACH_SECONDS", "4")]).await;
    server.client.finished(&server.client.start_job("true").await).await;
    (server, gate)
}

#[tokio::test]
async fn a_stop_does_not_wait_for_a_job_that_wakes_the_workspace_again() {
    let (server, gate) = behind_a_gate().await;
    let client = &server.client;
    for force in [false, true] {
        let inspection = format!("{}/json", container_of(client).await);
        gate.hold(&inspection);
        let wake = async {
            gate.await_held().await;
            let queued = client.exec("true").await.job_id();
            gate.hold("/start");
            queued
        };
        let (stopped, queued) = tokio::join!(client.ok("devbox_stop", json!({ "force": force })), wake);
        assert_has!(stopped.data(), { "running": false });
        gate.open();
        client.finished(&queued).await;
    }
}

#[tokio::test]
async fn a_forced_stop_ends_a_container_that_the_engine_is_still_starting() {
    let (server, gate) = behind_a_gate().await;
    let (client, name) = (&server.client, container_of(&server.client).await);
    client.ok("devbox_stop", json!({})).await;
    gate.hold("/start");
    client.start_job("true").await;
    gate.await_held().await;

    let mut stop = pin!(client.ok("devbox_stop", json!({ "force": true })));
    assert!(timeout(Duration::from_secs(2), &mut stop).await.is_err(), "it answered with the start still to come");
    gate.open();
    assert_has!(stop.await.data(), { "running": false, "cancelled_count": 1 });
    assert_has!(Engine::get().inspect(&name)["State"], { "Running": false });
}

#[tokio::test]
async fn a_read_only_command_has_a_container_of_its_own_that_outlives_the_server() {
    let mut server = Server::for_suite(&[]).await;
    let (client, engine, data) = (server.client.clone(), Engine::get(), server.folder.join("data"));
    client.sh("true").await;
    client.ok("devbox_exec_readonly", json!({ "command": "true" })).await;
    assert_eq!(client.sh("stat -c %U . ~").await, "dev\ndev\n", "empty volumes keep their owner");
    client.sh("echo kept > f; touch /tmp/mine; setsid sleep 600 > /dev/null 2>&1 &").await;
    let look = "cat f; ls /tmp; grep -l sleep /proc/[0-9]*/comm; for try in 'chmod 777 f' 'touch f' 'touch /home/dev/h'; do $try; done";
    for user in ["dev", "root"] {
        let answer = client.call("devbox_exec_readonly", json!({ "command": look, "user": user })).await;
        assert_eq!(
            (answer.stdout(), answer.stderr().matches("Read-only file system").count()),
            ("kept\n", 3),
            "{}",
            answer.text
        );
    }
    let command = format!("echo began; {UNTIL_GO}; rm f");
    let job = client.ok("devbox_exec_start", json!({ "command": command, "read_only": true })).await.job_id();
    client.await_output(&job, "began").await;
    server.process.kill();
    server.restart(&[]).await;
    client.write("go", "").await;
    assert_has!(client.finished(&job).await, { "status": "failed", "exitCode": 1 });
    until("only the workspace's own container to be left", async || engine.containers(&data).len() == 1).await;
}

#[tokio::test]
async fn a_lost_container_costs_its_jobs_and_a_lost_volume_is_never_taken_for_an_empty_one() {
    let server = Server::for_suite(&[]).await;
    let (client, engine) = (&server.client, Engine::get());
    for (ending, packages) in [("kill", "package\n"), ("rm -f", "")] {
        client.as_root("touch /opt/package").await.succeeded();
        let job = client.start_job("echo once >> mark; echo began; sleep 600").await;
        client.await_output(&job, "began").await;
        engine.run(&[ending.split(' ').collect(), vec![container_of(client).await.as_str()]].concat());
        assert_has!(client.finished(&job).await, { "status": "interrupted" });
        assert_eq!(client.sh("cat mark; rm mark; ls /opt").await, format!("once\n{packages}"));
    }
    let name = container_of(client).await;
    client.ok("devbox_stop", json!({})).await;
    engine.run(&["rm", &name]);
    engine.run(&["volume", "rm", &format!("{name}-files")]);
    for tool in ["devbox_list_files", "devbox_recreate"] {
        client.call(tool, json!({})).await.failed("WORKSPACE_UNAVAILABLE", &["-files is gone", "force"]);
    }
    assert!(client.ok("devbox_recreate", json!({ "force": true })).await.summary().contains("is now empty"));
    assert_eq!(client.sh("ls").await, "");
}

#[tokio::test]
async fn a_runner_that_goes_just_after_it_was_found_costs_no_call() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("echo kept > mark").await;
    let name = container_of(client).await;
    client.ok("devbox_stop", json!({})).await;
    let socket = server.folder.join(&format!("data/containers/{}/main/runner.sock", &name["toolyard-".len()..]));
    let _ = fs::remove_file(&socket);
    // With no backlog and nobody accepting, it takes one connection and refuses the next.
    let leaving = tokio::net::UnixSocket::new_stream().unwrap();
    leaving.bind(&socket).unwrap();
    let leaving = leaving.listen(0).unwrap().into_std().unwrap();
    assert_eq!(client.sh("cat mark").await, "kept\n");
    leaving.accept().expect("the executor found it first");
}

#[tokio::test]
async fn the_operators_folder_moves_into_a_container_with_the_mode_and_keeps_its_owner() {
    let (folder, engine) = (Folder::default(), Engine::get());
    let project = folder.join("project");
    fs::create_dir(&project).unwrap();
    std::os::unix::fs::chown(&project, Some(4321), Some(4322)).unwrap();
    let mut server = Server::start_in(folder, &[("HOST_WORKSPACE_PATH", project.to_str().unwrap())], |_| {}).await;
    server.client.sh("echo from the host > before").await;
    server.process.stop().await;
    server.restart(&engine.settings()).await;
    assert_eq!(server.client.sh("pwd; cat before; touch after").await, "/workspace\nfrom the host\n");
    let after = fs::metadata(project.join("after")).unwrap();
    assert_eq!((after.uid(), after.gid()), (4321, 4322));
    server
        .client
        .call("devbox_workspace", json!({ "action": "create", "name": "h", "profile": "host" }))
        .await
        .failed("NO_WORKER", &[]);
}
