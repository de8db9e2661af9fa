use serde_json::json;
use toolyard_e2e::Server;

use super::with_profile;
use crate::assert_has;

#[tokio::test]
async fn orphans_are_reaped_and_never_use_up_the_processes() {
    let server = with_profile("processes = 128").await;
    for _ in 0..300 {
        assert_has!(server.client.exec("(true &); exit 5").await, { "exitCode": 5 });
    }
    assert_eq!(server.client.sh("sleep 0.1; cat /proc/[0-9]*/status | grep -c '^State:.Z'; true").await, "0\n");
}

#[tokio::test]
async fn a_command_may_open_thousands_of_files() {
    let server = Server::for_suite(&[]).await;
    server.client.sh("for _ in {1..3000}; do exec {held}< /dev/null || exit; done").await;
}

#[tokio::test]
async fn what_a_file_tool_writes_is_the_shells_own() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    assert_ne!(client.sh("id -u").await, "0\n");
    client.write("p/q/r.txt", "first\n").await;
    client.write("~/.note", "at home\n").await;
    client.sh("echo more >> p/q/r.txt && rm -r p && echo more >> ~/.note").await;
    client.call("devbox_write_file", json!({ "path": "/etc/mine", "content": "x" })).await.failed("EACCES", &[]);
}

#[tokio::test]
async fn a_runner_that_loses_its_folder_is_replaced_and_repeats_no_job() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    for lost in ["-path '*/state/*'", "-name runner.lock -o -path '*/jobs/*'"] {
        let job = client.start_job("echo once >> mark; echo began; sleep 600").await;
        client.await_output(&job, "began").await;
        // The runner may end this too.
        client.exec(&format!("find /.toolyard/state \\( {lost} \\) -delete")).await;
        assert_has!(client.finished(&job).await, { "status": "interrupted" });
        // A call that meets the old runner just as it exits has an unknown outcome.
        let next = client.exec("true").await;
        if next.data()["code"] != "OUTCOME_UNKNOWN" {
            next.succeeded();
        }
        assert_eq!(client.sh("cat mark; rm mark").await, "once\n");
    }
}

#[tokio::test]
async fn an_out_of_memory_kill_is_reported_as_one_and_the_workspace_goes_on() {
    let server = with_profile("memory = '128mb'").await;
    let (client, hog) = (&server.client, "python3 -c 'x = b\"x\" * (400 << 20)'");
    let bystander = client.start_job("echo began; sleep 600").await;
    client.await_output(&bystander, "began").await;
    let killed = client.exec(&format!("echo before; {hog}")).await.failed("OUT_OF_MEMORY", &["memory limit"]);
    assert_has!(killed, { "stdout": "before\n" });
    assert_has!(client.exec(&format!("{hog} || exit")).await.failed("OUT_OF_MEMORY", &[]), { "exitCode": 137 });
    assert_has!(client.exec(&format!("{hog}; true")).await.succeeded().data(), { "oom_killed": true });
    assert_has!(client.finished(&client.start_job(hog).await).await, { "status": "failed", "errorCode": "OUT_OF_MEMORY" });
    client.exec("kill -9 $$").await.failed("SIGNALLED", &[]);
    assert_has!(client.job(&bystander).await, { "status": "running" });

    client.exec("head -c 100000000 /dev/zero > /tmp/big").await.failed("EXIT_NONZERO", &["No space left"]);
    assert_eq!(client.sh("rm /tmp/big; echo usable").await, "usable\n");
}

#[tokio::test]
async fn a_program_that_forks_without_end_is_timed_out_and_leaves_nothing() {
    let server = with_profile("processes = 64\ncpus = 0.5").await;
    let client = &server.client;
    client
        .write(
            "forks.py",
            "import os, time\nfor _ in range(5000):\n  try: os.fork()\n  except OSError: time.sleep(0.05)",
        )
        .await;
    let (forks, other) = tokio::join!(
        client.call("devbox_exec", json!({ "command": "python3 forks.py", "timeout_seconds": 3 })),
        client.call("devbox_wait_for_file", json!({ "path": "never", "timeout_seconds": 2 })),
    );
    forks.failed("TIMED_OUT", &[]);
    other.succeeded();
    assert_eq!(client.sh("grep -l python /proc/[0-9]*/comm; true").await, "");
}
