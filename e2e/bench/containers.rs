//! Container workspaces and code runs, against the `docker` command on the same engine and image. Each side starts on a
//! quiet machine: what the other left to do in the background is waited for, and not timed.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::json;
use toolyard_e2e::{Engine, Server, WORKSPACE_IMAGE, until};

use crate::{Report, Times};

const ROUNDS: usize = 30;
const CODE: &str = "print(sum(range(1000)))";

pub async fn run(report: &mut Report) {
    let server = Server::configured(&format!("[languages.python]\nimage = '{WORKSPACE_IMAGE}'"), &[]).await;
    let (client, engine, data) = (&server.client, Engine::get(), server.folder.join("data"));
    client.sh("true").await;
    let container = client.state().await["name"].as_str().unwrap().to_owned();
    let settle = async || {
        let is_settled =
            async || client.state().await["warmSandboxes"]["python"] == 1 && engine.containers(&data).len() == 2;
        until("the pool to be full", is_settled).await;
    };

    let [mut ours, mut theirs] = [(); 2].map(|()| Times::default());
    settle().await;
    for _ in 0..ROUNDS {
        for _ in 0..10 {
            assert_eq!(ours.measure(client.sh("echo up")).await, "up\n");
        }
        assert_eq!(theirs.measure(async { engine.run(&["exec", &container, "bash", "-c", "echo up"]) }).await, "up");
    }
    compare(report, "a command in a running workspace", &mut ours, &mut theirs, "`docker exec`", 0.1);

    let [mut ours, mut theirs] = [(); 2].map(|()| Times::default());
    for _ in 0..ROUNDS {
        let answer = ours.measure(client.run_code("python", CODE)).await;
        assert!(answer.stdout() == "499500\n" && answer.data()["warm"] == true, "{}", answer.text);
        settle().await;
        let line = ["run", "--rm", "--network", "none", WORKSPACE_IMAGE, "python", "-c", CODE];
        assert_eq!(theirs.measure(async { engine.run(&line) }).await, "499500");
    }
    compare(report, "a warm Python run", &mut ours, &mut theirs, "`docker run --rm`", 0.25);

    let [mut ours, mut first_output, mut whole] = [(); 3].map(|()| Times::default());
    for _ in 0..ROUNDS {
        let create_and_run = async {
            client.ok("devbox_workspace", json!({ "action": "create", "name": "new" })).await;
            client.ok("devbox_exec", json!({ "workspace": "new", "command": "echo up" })).await
        };
        assert_eq!(ours.measure(create_and_run).await.stdout(), "up\n");
        client.ok("devbox_workspace", json!({ "action": "delete", "name": "new" })).await;

        let (began, mut output) = (Instant::now(), [0; 3]);
        let line = ["--host", &engine.address, "run", "--rm", WORKSPACE_IMAGE, "bash", "-c", "echo up"];
        let mut docker = Command::new("docker").args(line).stdout(Stdio::piped()).spawn().unwrap();
        docker.stdout.as_mut().unwrap().read_exact(&mut output).unwrap();
        first_output.0.push(began.elapsed());
        assert!(docker.wait().unwrap().success() && output == *b"up\n");
        whole.0.push(began.elapsed());
    }
    compare(report, "a new workspace's first output", &mut ours, &mut first_output, "that of `docker run`", 1.3);
    report.figure("`docker run --rm`, to its exit", &format!("{:.1} ms", whole.median_ms()));
}

fn compare(report: &mut Report, what: &str, ours: &mut Times, theirs: &mut Times, peer: &str, most: f64) {
    let (ours, theirs) = (ours.median_ms(), theirs.median_ms());
    let figure = format!("{ours:.1} ms, {:.3} of {peer} at {theirs:.1} ms (target: at most {most})", ours / theirs);
    report.target(what, &figure, ours <= theirs * most);
}
