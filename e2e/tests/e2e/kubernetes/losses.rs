//! A pod that goes while it has work, and a way to it that breaks while the pod is well.

use nix::sys::signal::Signal;
use serde_json::json;
use toolyard_e2e::{Client, Server, WORKSPACE_IMAGE, signal, until};

use super::{name_of, namespace};
use crate::identity::rig::assert_contains;
use crate::sandbox::with_profile;
use crate::{UNTIL_GO, assert_has};

async fn long_job(client: &Client) -> String {
    let job = client.start_job("echo once >> mark; echo began; sleep 600").await;
    client.await_output(&job, "began").await;
    job
}

async fn assert_interrupted(client: &Client, job: &str, code: &str, cause: &str) {
    let ended = client.finished(job).await;
    assert_has!(ended, { "status": "interrupted", "errorCode": code });
    assert_contains(ended["error"].as_str().unwrap(), cause);
    assert_has!(client.logs(job).await, { "stdout": "began\n" });
    assert_eq!(client.sh("cat mark; rm mark").await, "once\n");
}

#[tokio::test]
async fn a_deleted_or_evicted_pod_comes_back_with_its_files_and_its_work_is_told_why() {
    let server = with_profile("pod.ephemeral_storage = '32mb'").await;
    let (client, namespace) = (&server.client, namespace(&server));
    client.sh("echo kept > f; chmod 604 f; echo home > ~/h; echo lost > /tmp/t").await;
    let (pod, job) = (name_of(client).await, long_job(client).await);
    let delete = async {
        client.await_file("waiting").await;
        namespace.run(&format!("delete pod {pod} --wait=false"));
    };
    let (command, ()) = tokio::join!(client.exec("echo x > waiting; sleep 600"), delete);
    command.failed("INTERRUPTED", &["its pod was deleted"]);
    assert_interrupted(client, &job, "INTERRUPTED", "its pod was deleted").await;
    assert_eq!(client.sh("cat f ~/h; stat -c %a f; ls /tmp").await, "kept\nhome\n604\n");

    // As `kubectl drain` does it.
    let (job, eviction) =
        (long_job(client).await, json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod } }));
    let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", namespace.0);
    namespace.attempt(&format!("create --raw {path} --filename -"), &eviction.to_string()).unwrap();
    assert_interrupted(client, &job, "INTERRUPTED", "its pod was evicted").await;

    // As the kubelet does it.
    let job = long_job(client).await;
    client.call("devbox_exec", json!({ "command": "head -c 60000000 /dev/zero > /var/tmp/big" })).await;
    assert_interrupted(client, &job, "INTERRUPTED", "ephemeral local storage usage exceeds").await;
}

/// With cgroup v2 any kill takes the whole container. Here the memory is in a file, so that the runner is the largest
/// process and is killed with v1 too.
#[tokio::test]
async fn a_pod_that_is_killed_at_its_memory_limit_is_reported_as_that() {
    let limits = "backend = 'kubernetes'\nmemory = '64mb'\nscratch = '256mb'";
    let shell =
        format!("[languages.shell]\nimage = '{WORKSPACE_IMAGE}'\nfile = 'main.sh'\nrun = 'sh main.sh'\nwarm = 0");
    let server =
        Server::configured(&format!("[profiles.kubernetes]\n{limits}\n[code.sandbox]\n{limits}\n{shell}"), &[]).await;
    let (client, hog) =
        (&server.client, "cat /proc/1/oom_score_adj > /proc/self/oom_score_adj; exec cat /dev/zero > /tmp/big");
    let job = long_job(client).await;
    client.exec(hog).await.failed("OUT_OF_MEMORY", &["pod was killed at its memory limit"]);
    assert_interrupted(client, &job, "OUT_OF_MEMORY", "pod was killed at its memory limit").await;
    assert_has!(client.run_code("shell", hog).await.failed("OUT_OF_MEMORY", &["memory limit"]), { "oom_killed": true });
}

#[tokio::test]
async fn only_a_runner_that_itself_hangs_costs_its_jobs() {
    let settings = [("MCP_JOB_HEARTBEAT_MS", "250"), ("MCP_JOB_ORPHAN_STALE_MS", "5000")];
    let server = Server::for_suite(&settings).await;
    let (client, namespace) = (&server.client, namespace(&server));
    let job = client.start_job(&format!("echo began; {UNTIL_GO}; echo ended")).await;
    client.await_output(&job, "began").await;
    let runners = server.folder.runners();

    // To the executor this is an API server, or a network, that has gone silent.
    let silent = namespace.processes("relay");
    silent.iter().for_each(|relay| signal(*relay, Signal::SIGSTOP));
    until("a new connection", async || namespace.processes("relay").len() > silent.len()).await;
    silent.iter().for_each(|relay| signal(*relay, Signal::SIGKILL));
    client.sh("pkill -f toolyard-runne[r]; touch go").await;
    assert_has!(client.finished(&job).await, { "status": "succeeded" });
    assert_has!(client.logs(&job).await, { "stdout": "began\nended\n" });
    assert_eq!(server.folder.runners(), runners);

    let job = long_job(client).await;
    signal(runners[0], Signal::SIGSTOP);
    assert_interrupted(client, &job, "INTERRUPTED", "Check what").await;
}

#[tokio::test]
async fn a_claim_or_a_namespace_that_has_gone_is_never_replaced_in_silence() {
    let mut server = Server::for_suite(&[
        ("TOOLYARD_MAINTENANCE_SECONDS", "1"),
        ("MCP_JOB_HEARTBEAT_MS", "250"),
        ("TOOLYARD_SITE", "pods"),
    ])
    .await;
    let (client, namespace) = (&server.client.clone(), namespace(&server));
    client.write("f", "x").await;
    client.ok("devbox_stop", json!({})).await;
    until("sleep to remove the pod", async || namespace.names("pods").is_empty()).await;
    let name = name_of(client).await;
    assert_eq!(namespace.names("pvc"), [name.as_str()]);

    namespace.run(&format!("delete pvc {name}"));
    client.exec("ls").await.failed("WORKSPACE_UNAVAILABLE", &[&name, "is gone", "force"]);
    client.call("devbox_recreate", json!({})).await.failed("WORKSPACE_UNAVAILABLE", &["is gone"]);
    assert_contains(client.ok("devbox_recreate", json!({ "force": true })).await.summary(), "now empty");
    assert_eq!(client.sh("ls").await, "");
    client.ok("devbox_workspace", json!({ "action": "create", "name": "b" })).await;
    client.ok("devbox_exec", json!({ "workspace": "b", "command": "true" })).await;
    client.ok("devbox_workspace", json!({ "action": "delete", "name": "b", "force": true })).await;
    let all = || namespace.names("pods,pvc,configmaps --selector toolyard.workspace");
    until("only the other's to be left", async || all() == [name.as_str(); 3]).await;

    // As after a restore of the namespace from before the workspace was made.
    server.process.stop().await;
    namespace.run("delete pods,pvc,configmaps --selector toolyard.workspace");
    server.restart(&[]).await;
    client.exec("ls").await.failed("WORKSPACE_UNAVAILABLE", &["is gone"]);

    server.process.stop().await;
    namespace.run("delete secret toolyard-site");
    server.process.restart(&[]);
    assert!(!server.process.exit().await.success());
    assert_contains(&server.process.log(), "restore the namespace");
    // The chart's executors keep no files.
    std::fs::remove_dir_all(server.folder.join("data/site")).unwrap();
    server.process.restart(&[]);
    assert!(!server.process.exit().await.success());
    assert_contains(&server.process.log(), "delete that secret and restore the namespace");
}
