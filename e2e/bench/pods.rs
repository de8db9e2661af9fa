//! What a call costs on its way through the API server, for sizing. The floor is `kubectl exec`.

use std::fs;
use std::time::Duration;

use serde_json::json;
use toolyard_e2e::{Server, WORKSPACE_IMAGE, resident_kib, until};

use crate::scale::cpu_ms;
use crate::{Report, Times};

const CALLS: u32 = 2000;
const PODS: u32 = 12;
const PARTS: [&str; 4] = ["kube-apiserver", "etcd", "kubelet", "containerd"];

/// The CPU milliseconds so far of each of `PARTS`, and of Toolyard's one process.
fn costs(server: &Server) -> Vec<f64> {
    let pids: Vec<u32> =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    let is_part = |part: &str, pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with(part))
    };
    let parts = PARTS.map(|part| pids.iter().filter(|pid| is_part(part, pid)).copied().map(cpu_ms).sum());
    parts.into_iter().chain([cpu_ms(server.process.pid())]).collect()
}

async fn costs_of(server: &Server, count: u32, work: impl Future<Output = ()>) -> String {
    let before = costs(server);
    work.await;
    let each = costs(server).into_iter().zip(before).map(|(after, before)| (after - before) / f64::from(count));
    Vec::from_iter(PARTS.iter().chain(&["Toolyard"]).zip(each).map(|(part, ms)| format!("{part} {ms:.2}"))).join(", ")
}

pub async fn run(report: &mut Report) {
    let server = Server::configured(&format!("[languages.python]\nimage = '{WORKSPACE_IMAGE}'\nwarm = 1"), &[]).await;
    let (client, namespace) = (&server.client, server.folder.namespace().unwrap());
    let await_warm = async || until("a warm pod", async || client.state().await["warmSandboxes"]["python"] == 1).await;
    client.sh("head -c 64000000 /dev/urandom > large").await;
    await_warm().await;
    let pod = client.state().await["name"].as_str().unwrap().to_owned();
    let [mut ours, mut floor, mut starts, mut code]: [Times; 4] = Default::default();
    for _ in 0..30 {
        floor.measure(async { namespace.run(&format!("exec {pod} --container sandbox -- true")) }).await;
        for _ in 0..10 {
            ours.measure(client.sh("true")).await;
        }
    }
    let (ours, floor) = (ours.median_ms(), floor.median_ms());
    let figure =
        format!("{ours:.1} ms, {:.3} of the {floor:.0} ms of `kubectl exec` (target: at most 0.1)", ours / floor);
    report.target("a command in a running pod", &figure, ours <= floor * 0.1);

    let commands = async {
        for _ in 0..CALLS {
            client.sh("true").await;
        }
    };
    report.figure("CPU ms for each command", &costs_of(&server, CALLS, commands).await);
    let reads = async {
        for _ in 0..100 {
            client.ok("devbox_read_large_file", json!({ "path": "large", "max_bytes": 750_000 })).await;
        }
    };
    report.figure("CPU ms for each MB out of a pod", &costs_of(&server, 100, reads).await);
    let idle = || tokio::time::sleep(Duration::from_secs(30));
    report.figure("CPU ms for each idle second, with 2 pods", &costs_of(&server, 30, idle()).await);
    let new_pods = async {
        for name in (0..PODS).map(|number| format!("w{number}")) {
            client.ok("devbox_workspace", json!({ "action": "create", "name": name })).await;
            starts.measure(client.ok("devbox_exec", json!({ "workspace": name, "command": "true" }))).await;
        }
    };
    report.figure("CPU ms for each new workspace", &costs_of(&server, PODS, new_pods).await);
    report.figure("a new workspace, to its first output", &format!("{:.0} ms", starts.median_ms()));
    tokio::time::sleep(Duration::from_secs(15)).await;
    report
        .figure(&format!("CPU ms for each idle second, with {} pods", PODS + 2), &costs_of(&server, 30, idle()).await);
    let [runner, relay] =
        ["--in-pod", "relay"].map(|word| resident_kib(*namespace.processes(word).last().unwrap()) as f64 / 1024.0);
    report.figure(
        "resident MiB, with the program that they share",
        &format!("a runner {runner:.1}, its relay {relay:.1}"),
    );
    for _ in 0..10 {
        await_warm().await;
        code.measure(client.run_code("python", "print(1)")).await.succeeded();
    }
    report.figure("a warm Python run", &format!("{:.0} ms", code.median_ms()));
}
