use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use toolyard_e2e::{Client, Engine, Fleet, Folder, Server, WORKSPACE_IMAGE, eventually, until, within};

use crate::{UNTIL_GO, assert_has};

async fn create(client: &Client, name: &str) {
    client.ok("devbox_workspace", json!({ "action": "create", "name": name })).await;
    client.ok("devbox_exec", json!({ "workspace": name, "command": format!("echo {name} > f") })).await;
}

#[tokio::test]
async fn an_isolation_that_cannot_be_had_fails_the_call_and_nothing_runs_elsewhere() {
    let toml = "[profiles.gvisor]\nbackend = 'container'\nruntime = 'no-such-runtime'
                [profiles.imageless]\nbackend = 'container'\nimage = 'localhost:1/absent'
                [profiles.userless]\nbackend = 'container'\nuser = 'nobody-here'
                [languages.python]\nimage = 'localhost:1/absent'";
    let mut server = Server::configured(toml, &[]).await;
    let (client, mark) = (server.client.clone(), server.folder.join("ran"));
    let command = format!("touch {}", mark.display());
    for (profile, cause) in
        [("gvisor", "no-such-runtime"), ("imageless", "cannot be pulled"), ("userless", "nobody-here")]
    {
        client.ok("devbox_workspace", json!({ "action": "create", "name": profile, "profile": profile })).await;
        let arguments = json!({ "workspace": profile, "command": command });
        client.call("devbox_exec", arguments.clone()).await.failed("WORKSPACE_UNAVAILABLE", &[cause]);
        let job = client.ok("devbox_exec_start", arguments).await.job_id();
        assert_has!(client.finished(&job).await, { "status": "failed", "errorCode": "WORKSPACE_UNAVAILABLE" });
    }
    client.run_code("python", "").await.failed("ISOLATION_UNAVAILABLE", &["cannot be pulled"]);

    // A container that was made under laxer terms does not go on under them.
    client.write("f", "kept").await;
    client.ok("devbox_stop", json!({})).await;
    server.process.stop().await;
    let stricter = "[profiles.container]\nbackend = 'container'\nallow_root = false\nuser = '1234'\nruntime = 'runc'";
    fs::write(server.folder.join("toolyard.toml"), stricter).unwrap();
    server.restart(&[]).await;
    client.exec("true").await.failed("WORKSPACE_UNAVAILABLE", &["devbox_recreate"]);
    client.ok("devbox_recreate", json!({})).await;
    assert_eq!(client.sh("stat -c %u f; cat f").await, "1234\nkept");
    client.ok("devbox_stop", json!({})).await;

    server.process.stop().await;
    server.restart(&[("DOCKER_HOST", "unix:///nonexistent/engine.sock")]).await;
    client.exec(&command).await.failed("WORKSPACE_UNAVAILABLE", &["/nonexistent/engine.sock"]);
    let failed = client.run_code("python", "").await.failed("ISOLATION_UNAVAILABLE", &["engine"]);
    assert!(failed["error"].as_str().unwrap().starts_with("execution failed: ") && !mark.exists());
}

#[tokio::test]
async fn only_this_sites_orphans_are_removed() {
    let (engine, folder) = (Engine::get(), Folder::default());
    fs::write(folder.join("toolyard.toml"), format!("[languages.python]\nimage = '{WORKSPACE_IMAGE}'")).unwrap();
    // Another installation on the same engine, whose site has the same id.
    let neighbour = Server::for_suite(&[("TOOLYARD_SITE", "one")]).await;
    neighbour.client.sh("echo theirs > f; setsid sleep 600 > /dev/null 2>&1 &").await;
    let mut fleet =
        Fleet::start_in(folder, &[&engine.settings()[..], &[("TOOLYARD_MAINTENANCE_SECONDS", "1")]].concat()).await;
    let (client, data) = (fleet.client.clone(), fleet.folder.join("site-one"));
    let mut names = Vec::new();
    for name in ["kept", "deleted", "forgotten"] {
        create(&client, name).await;
        names.push(
            client.ok("devbox_status", json!({ "workspace": name })).await.data()["name"].as_str().unwrap().to_owned(),
        );
    }
    let is_warm = |name: &String| name.contains("throwaway");
    let warm =
        eventually("a warm sandbox", async || engine.containers(&data).into_iter().find(is_warm).ok_or(())).await;

    fleet.kill_executor().await;
    client.ok("devbox_workspace", json!({ "action": "delete", "name": "deleted", "force": true })).await;
    fleet.postgres.sql("DELETE FROM toolyard.workspaces WHERE name = 'forgotten'").await;
    fleet.executor.restart(&[]);
    eventually("the orphans to go", async || {
        let left = engine.containers(&data);
        if [&names[1], &names[2], &warm].iter().any(|name| left.contains(name)) { Err(left) } else { Ok(()) }
    })
    .await;
    let volumes = engine.volumes(&data);
    assert_eq!(
        names.iter().map(|name| volumes.contains(&format!("{name}-files"))).collect::<Vec<_>>(),
        [true, false, true]
    );
    assert_eq!(client.ok("devbox_exec", json!({ "workspace": "kept", "command": "cat f" })).await.stdout(), "kept\n");
    assert_eq!(neighbour.client.sh("cat f; pgrep -c sleep").await, "theirs\n1\n");

    until("a new warm sandbox", async || engine.containers(&data).iter().any(is_warm)).await;
    fleet.executor.stop().await;
    assert_eq!(engine.containers(&data), [names[0].clone()]);
}

#[tokio::test]
async fn an_executor_that_is_off_the_bus_for_a_moment_keeps_its_code_sandboxes() {
    let (engine, folder) = (Engine::get(), Folder::default());
    fs::write(folder.join("toolyard.toml"), format!("[languages.python]\nimage = '{WORKSPACE_IMAGE}'\nwarm = 1"))
        .unwrap();
    let mut fleet =
        Fleet::start_in(folder, &[&engine.settings()[..], &[("TOOLYARD_MAINTENANCE_SECONDS", "1")]].concat()).await;
    let (sibling, data) = (fleet.folder.executor("one", &fleet.settings()), fleet.folder.join("site-one"));
    fleet.client.await_workers(2).await;
    let warm = || BTreeSet::from_iter(engine.containers(&data).into_iter().filter(|name| name.contains("throwaway")));
    until("a warm sandbox each", async || warm().len() == 2).await;
    let before = warm();

    fleet.executor.signal(Signal::SIGSTOP);
    fleet.nats.process.kill();
    fleet.nats.process.restart(&[]);
    until("the sibling to miss it", async || sibling.log().contains("an executor is missing")).await;
    fleet.executor.signal(Signal::SIGCONT);

    // This one's end shows that the look which missed the executor is over, and a later one too.
    eventually("a workspace", async || Some(fleet.client.exec("true").await).filter(|ran| ran.is_ok()).ok_or(())).await;
    fleet.postgres.sql("DELETE FROM toolyard.workspaces").await;
    until("its container to go", async || engine.containers(&data).iter().all(|name| name.contains("throwaway"))).await;
    assert_eq!(warm(), before);
}

#[tokio::test]
async fn a_new_executor_takes_its_share_of_idle_workspaces_and_no_job_notices() {
    let engine = Engine::get();
    let mut fleet = Fleet::start(&[&engine.settings()[..], &[("MCP_JOB_HEARTBEAT_MS", "300")]].concat()).await;
    let client = fleet.client.clone();
    let job = client.start_job(&format!("echo once >> mark; {UNTIL_GO}; cat mark")).await;
    for name in ["a", "b", "c"] {
        create(&client, name).await;
    }
    let _second = fleet.folder.executor("one", &fleet.settings());
    eventually("two workspaces each", async || {
        let workers = client.state().await["workers"].take();
        if workers[0]["workspaces"] == 2 && workers[1]["workspaces"] == 2 { Ok(()) } else { Err(workers) }
    })
    .await;
    fleet.kill_executor().await;
    for name in ["a", "b", "c"] {
        assert_eq!(
            client.ok("devbox_exec", json!({ "workspace": name, "command": "cat f" })).await.stdout(),
            format!("{name}\n")
        );
    }
    client.write("go", "").await;
    assert_has!(client.finished(&job).await, { "status": "succeeded" });
    assert_has!(client.logs(&job).await, { "stdout": "once\n" });
}

#[tokio::test]
async fn a_code_run_goes_to_a_site_with_the_language_and_room() {
    let (engine, folder) = (Engine::get(), Folder::default());
    let python = format!("[languages.python]\nimage = '{WORKSPACE_IMAGE}'\nwarm = 0\n");
    fs::write(folder.join("toolyard.toml"), &python).unwrap();
    fs::write(
        folder.join("two.toml"),
        format!("{python}[languages.shell]\nfile = 'main.sh'\nrun = 'sh main.sh'\nwarm = 0"),
    )
    .unwrap();
    let slots = [("MCP_EXEC_MAX_CONCURRENT", "1"), ("MCP_EXEC_RESERVED_INTERACTIVE", "0")];
    let fleet = Fleet::start_in(folder, &[&engine.settings()[..], &slots].concat()).await;
    let client = &fleet.client;
    let blocker =
        client.ok("devbox_exec_start", json!({ "command": UNTIL_GO, "resource_class": "light" })).await.job_id();
    client.await_status(&blocker, "running").await;
    let _two = fleet.folder.executor("two", &[&fleet.settings()[..], &[("TOOLYARD_CONFIG", "two.toml")]].concat());
    client.await_workers(2).await;
    for (language, code) in [("python", "print(1)"), ("python", "print(1)"), ("shell", "echo 1")] {
        let answer = client.run_code(language, code).await.succeeded();
        assert_eq!((answer.stdout(), &answer.data()["site"]), ("1\n", &json!("two")));
    }
}

#[tokio::test]
async fn a_worker_builds_the_shipped_image_when_it_is_missing() {
    // The rig has no package index, so the base is one that has the packages already.
    let engine = Engine::get();
    engine.run(&["tag", WORKSPACE_IMAGE, "debian:trixie-slim"]);
    let mut built = engine.run(&["images", "--quiet", "localhost/toolyard-workspace"]);
    built.lines().for_each(|image| drop(engine.run(&["rmi", image])));
    let server = Server::for_suite(&[("DEVBOX_IMAGE_NAME", "")]).await;
    let job = server.client.start_job("rg --version").await;
    within(Duration::from_secs(300), "the image", async || {
        server.process.log().contains("the image is ready").then_some(()).ok_or("still building")
    })
    .await;
    assert_has!(server.client.finished(&job).await, { "status": "succeeded" });
    built = server.client.state().await["image"].as_str().unwrap().to_owned();
    assert!(built.starts_with("localhost/toolyard-workspace:"), "{built}");
}

#[tokio::test]
async fn an_images_own_path_comes_before_the_systems_folders() {
    let (engine, context) = (Engine::get(), Folder::default());
    fs::write(
        context.join("Dockerfile"),
        format!("FROM {WORKSPACE_IMAGE}\nENV PATH=/opt/venv/bin:$PATH\nENTRYPOINT [\"false\"]\nUSER 7"),
    )
    .unwrap();
    engine.run(&["build", "--tag", "toolyard-test/venv", context.path().to_str().unwrap()]);
    let server = Server::for_suite(&[("DEVBOX_IMAGE_NAME", "toolyard-test/venv")]).await;
    let path = server.client.sh("echo $PATH").await;
    assert!(path.starts_with("/home/dev/.local/bin:/opt/venv/bin:/usr/local/sbin:"), "{path}");
}

#[tokio::test]
async fn workspaces_and_code_runs_work_under_gvisor() {
    let gvisor = "backend = 'container'\nruntime = 'runsc'";
    let toml = format!(
        "[profiles.container]\n{gvisor}\n[code.sandbox]\n{gvisor}\n[languages.python]\nimage = '{WORKSPACE_IMAGE}'\nwarm = 0"
    );
    let server = Server::configured(&toml, &[]).await;
    let client = &server.client;
    assert_eq!(client.sh("dmesg | grep -c 'Starting gVisor'; id -u; echo kept > f; ! touch /opt/x").await, "1\n1000\n");
    client.as_root("touch /opt/x").await.succeeded();
    let escapes = json!({ "command": "(setsid sleep 600 &); sleep 600", "timeout_seconds": 2 });
    client.call("devbox_exec", escapes).await.failed("TIMED_OUT", &[]);
    assert!(client.sh("! pgrep sleep && curl -s http://other.1.test/").await.contains("allowlist"));
    client.ok("devbox_restart", json!({})).await;
    assert_eq!(client.sh("cat f; echo /opt/*").await, "kept\n/opt/x\n");
    assert!(client.run_code("python", "import os; os.system('dmesg')").await.succeeded().stdout().contains("gVisor"));
}
