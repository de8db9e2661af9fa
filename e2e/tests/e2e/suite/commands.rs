use serde_json::json;
use toolyard_e2e::{Client, Server};

use crate::{UNTIL_GO, assert_has};

/// Leaves its session, ignores SIGTERM, loses its parent and clears its environment.
const ESCAPEE: &str = r#"(setsid env -i sh -c 'trap "" TERM; echo $$ > escapee; for i in $(seq 600); do echo x >> beat; sleep 0.1; done' &)
    while [ ! -s beat ]; do sleep 0.05; done; echo began; sleep 60"#;

async fn assert_escapee_is_gone(client: &Client) {
    assert_eq!(client.sh("kill -0 $(cat escapee) 2>/dev/null && echo alive || echo gone").await, "gone\n");
    client.sh("before=$(wc -l < beat); sleep 0.4; [ $before -gt 0 ] && [ $before = $(wc -l < beat) ]").await;
}

#[tokio::test]
async fn output_and_exit_code_are_exact() {
    let server = Server::for_suite(&[]).await;
    let (client, line) = (&server.client, r"printf '\n\nup\r\n\n  down'; printf oops >&2; exit 3");
    let answer = client.exec(line).await.failed("EXIT_NONZERO", &["3", "oops"]);
    assert_has!(answer, { "stdout": "\n\nup\r\n\n  down", "stderr": "oops", "exitCode": 3, "truncated": false });
    assert_has!(answer.data(), { "workspace": "default" });

    let job = client.start_job(line).await;
    assert_has!(client.finished(&job).await, { "status": "failed", "exitCode": 3 });
    assert_has!(client.logs(&job).await, { "stdout": "\n\nup\r\n\n  down", "stderr": "oops" });

    let quiet = client.exec("true").await.succeeded();
    assert!(quiet.get("stdout").is_none() && quiet.get("stderr").is_none() && quiet.data().get("job_id").is_none());
    assert_has!(client.exec("false").await, { "stdout": "", "stderr": "", "exitCode": 1 });
    assert_has!(client.exec(r"printf 'a\377\0b'").await, { "stdout": "a\u{FFFD}\0b" });
    assert_has!(client.exec("echo up; kill -9 $$").await.failed("SIGNALLED", &["SIGKILL"]), { "stdout": "up\n", "exitCode": null });
    assert_has!(client.exec("{ yes | head -n 1; } 2>&1").await, { "stdout": "y\n" });
}

#[tokio::test]
async fn nothing_waits_for_a_pager_a_prompt_or_an_editor() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client
        .sh(r"git init -q . && git config user.name t && git config user.email t@example.com
              git config core.pager 'sleep 600' && git config core.editor 'sleep 600'
              for n in $(seq 200); do
                printf 'commit %s\ncommitter t <t@example.com> %s +0000\ndata <<END\nchange %s\nEND\n' $(git symbolic-ref HEAD) $n $n
              done | git fast-import --quiet")
        .await;
    assert_eq!(client.sh("git --paginate log").await.matches("    change ").count(), 200);
    assert_eq!(client.sh("read v; echo rc=$?").await, "rc=1\n");
    client.exec("git commit --allow-empty").await.failed("EXIT_NONZERO", &["Aborting commit"]);
    client.exec("read v < /dev/tty").await.failed("EXIT_NONZERO", &["/dev/tty"]);
}

#[tokio::test]
async fn a_child_that_holds_the_pipe_neither_delays_the_reply_nor_leaks_into_another() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let first = client.exec(&format!("({UNTIL_GO}; echo late; echo lived > after) & echo early")).await.succeeded();
    assert_has!(first, { "stdout": "early\n", "exitCode": 0 });
    assert!(first.summary().contains("still running") && first.data()["background_pids"][0].is_u64(), "{}", first.text);
    assert_eq!(client.sh("touch go; while [ ! -s after ]; do sleep 0.05; done; echo next").await, "next\n");
    assert_eq!(client.sh("cat after").await, "lived\n");
}

#[tokio::test]
async fn a_timeout_ends_every_descendant_and_no_other_process() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("setsid sleep 120 > /dev/null 2>&1 & echo $! > bystander").await;
    let answer = client.call("devbox_exec", json!({ "command": ESCAPEE, "timeout_seconds": 2 })).await;
    assert_has!(answer.failed("TIMED_OUT", &["2 s"]), { "stdout": "began\n", "exitCode": null });
    assert_escapee_is_gone(client).await;
    client.sh("kill $(cat bystander) && rm beat").await;

    let job = client.ok("devbox_exec_start", json!({ "command": ESCAPEE, "timeout_seconds": 2 })).await.job_id();
    assert_has!(client.finished(&job).await, { "status": "timed_out", "exitCode": null });
    assert_escapee_is_gone(client).await;
}

#[tokio::test]
async fn a_cancel_ends_every_descendant() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let job = client.start_job(ESCAPEE).await;
    client.await_output(&job, "began").await;
    client.ok("devbox_job_cancel", json!({ "job_id": job })).await;
    assert_has!(client.finished(&job).await, { "status": "cancelled", "cancelRequested": true });
    assert_escapee_is_gone(client).await;
    assert_has!(client.logs(&job).await, { "stdout": "began\n" });
}

#[tokio::test]
async fn a_flood_gets_a_bounded_reply_and_stalls_nobody() {
    let server = Server::for_suite(&[("TOOLYARD_DETACH_SECONDS", "0"), ("MCP_JOB_LOG_MAX_BYTES", "4mb")]).await;
    let client = &server.client;
    client.sh("true").await;
    let processes: Vec<_> = server.folder.runners().into_iter().chain([server.process.pid()]).collect();
    let memory = || processes.iter().map(|pid| toolyard_e2e::resident_kib(*pid)).sum::<u64>();
    let before = memory();
    // The flood cannot end before the other client has been answered.
    let flood = r"echo x > flooding; head -c 800000000 /dev/zero | tr '\0' q; ";
    let flood = format!("{flood}{UNTIL_GO}; echo; echo FIN; exit 7");
    let other = async {
        client.await_file("flooding").await;
        assert_eq!(client.sh("echo ok; touch go").await, "ok\n");
    };
    let patient = client.patient();
    let (answer, ()) = tokio::join!(patient.exec(&flood), other);
    assert!(memory() < before + 64 * 1024, "memory grew from {before} to {} KiB", memory());

    assert_has!(answer, { "exitCode": 7, "truncated": true });
    let (marker, kept) = answer.stdout().split_once('\n').unwrap();
    assert!(answer.stdout().len() <= 65536 && kept.ends_with("qqq\nFIN\n"));
    assert_eq!(marker, format!("... {} characters left out ...", 800_000_005 - kept.len()));

    let job = answer.job_id();
    let cap = 3 * (4 << 20);
    assert_has!(client.finished(&job).await["logs"]["stdout"], { "totalBytes": 800_000_005, "currentBytes": cap, "truncated": true });
    let logs = client.logs(&job).await;
    assert_has!(logs["logs"]["stdout"], { "droppedBytes": 800_000_005 - cap });
    assert!(logs["stdout"].as_str().unwrap().ends_with("qqq\nFIN\n"));
}

#[tokio::test]
async fn a_command_that_outlasts_the_clients_deadline_becomes_a_job() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    // The client hangs up at 60 s, and the detach time is the default.
    let answer = client.exec("echo run >> tally; echo so far; sleep 90; echo ready").await.succeeded();
    assert_has!(answer, { "stdout": "so far\n", "exitCode": null });
    assert_has!(answer.data(), { "status": "running", "job_confirmed": true });
    assert_has!(client.finished(&answer.job_id()).await, { "status": "succeeded", "exitCode": 0 });
    assert_has!(client.logs(&answer.job_id()).await, { "stdout": "so far\nready\n" });
    assert_eq!(client.sh("cat tally").await, "run\n");
}

#[tokio::test]
async fn cut_output_is_shaped_as_asked_and_kept_whole_as_a_job() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let shaped = async |mode: &str| {
        let arguments = json!({ "command": "seq 1000; exit 2", "output_mode": mode, "max_output_lines": 2 });
        client
            .call("devbox_exec", arguments)
            .await
            .failed("EXIT_NONZERO", &["of 3893 characters of stdout are left out"])
    };
    assert_eq!(shaped("head").await.stdout(), "1\n2\n... 3889 characters left out ...\n");
    assert_eq!(shaped("summary").await.stdout(), "1\n... 3886 characters left out ...\n1000\n");
    let tail = shaped("tail").await;
    assert_eq!(tail.stdout(), "... 3884 characters left out ...\n999\n1000\n");
    assert_has!(client.finished(&tail.job_id()).await, { "status": "failed", "exitCode": 2 });
    assert_eq!(client.logs(&tail.job_id()).await["stdout"], (1..=1000).map(|n| format!("{n}\n")).collect::<String>());

    let arguments = json!({ "command": "for i in $(seq 200); do printf '😀'; done", "max_output_chars": 101 });
    let wide = client.ok("devbox_exec", arguments).await;
    assert!(
        wide.stdout().encode_utf16().count() <= 101
            && wide.stdout().ends_with('😀')
            && !wide.stdout().contains('\u{FFFD}')
    );
    assert_has!(wide.data()["output"], { "stdout_original_chars": 400, "stdout_capture_truncated": true });
}

#[tokio::test]
async fn a_read_only_command_cannot_write() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("echo kept > file; mkdir folder").await;
    let read_only = async |command: &str| client.call("devbox_exec_readonly", json!({ "command": command })).await;
    for attempt in [
        "echo x > file",
        "echo x >> file",
        "truncate -s 0 file",
        "rm file",
        "mv file moved",
        "touch new",
        "rmdir folder",
        "ln -s a b",
    ] {
        read_only(attempt).await.failed("EXIT_NONZERO", &[]);
    }
    let allowed =
        read_only("cat file > $TMPDIR/copy && cat $TMPDIR/copy && ls > /dev/null && echo fine > /dev/stderr").await;
    assert_has!(allowed, { "ok": true, "stdout": "kept\n", "stderr": "fine\n" });
    assert!(
        allowed.data()["read_only"]["enforced_by"].is_string() && allowed.data()["read_only"]["denied"][0].is_string()
    );

    let job = client.ok("devbox_exec_start", json!({ "command": "rm file", "read_only": true })).await.job_id();
    assert_has!(client.finished(&job).await, { "status": "failed", "readOnly": true });
    assert_eq!(client.sh("ls; cat file; echo still writable > file").await, "file\nfolder\nkept\n");
}

#[tokio::test]
async fn a_program_gets_its_arguments_untouched() {
    let server = Server::for_suite(&[("HOST_PROGRAM_ALLOWLIST", "printf,no-such-program")]).await;
    let client = &server.client;
    let run = async |program: &str, args: &[&str]| {
        client.call("devbox_run_program", json!({ "program": program, "args": args })).await
    };
    assert_eq!(
        run("/opt/x/PRINTF.exe", &["[%s]", "a b", "$HOME", "*", "", "'"]).await.stdout(),
        "[a b][$HOME][*][][']"
    );
    assert!(run("./venv/bin/sh", &[]).await.summary().contains("the sh on PATH"));
    run("rm", &["x"]).await.failed("PROGRAM_NOT_ALLOWED", &["rm", "git", "devbox_exec"]);
    run("no-such-program", &[]).await.failed("LAUNCH_FAILED", &["no-such-program", "PATH"]);
    run("git status", &[]).await.failed("INVALID_ARGUMENT", &["`args`"]);

    let input = "line\n".repeat(100_000);
    let job = client
        .ok("devbox_run_program_start", json!({ "program": "sh", "args": ["-c", "wc -l"], "input": input }))
        .await
        .job_id();
    assert_has!(client.finished(&job).await, { "status": "succeeded", "mode": "program", "command": "sh -c 'wc -l'" });
    assert_has!(client.logs(&job).await, { "stdout": "100000\n" });
    let job = client.ok("devbox_run_program_start", json!({ "program": "rm" })).await.job_id();
    assert_has!(client.finished(&job).await, { "status": "failed", "errorCode": "PROGRAM_NOT_ALLOWED" });
}

#[tokio::test]
async fn the_folder_and_the_user_are_honoured_or_refused() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let root = client.sh("mkdir source; pwd").await;
    let with =
        async |name: &str, value: &str| client.call("devbox_exec", json!({ "command": "pwd", name: value })).await;
    assert_eq!(with("working_dir", "source").await.stdout(), format!("{}/source\n", root.trim()));
    with("working_dir", "sorce").await.failed("ENOENT", &["sorce does not exist", "source"]);
    with("user", client.sh("id -un").await.trim()).await.succeeded();
    with("user", "somebody-else").await.failed("USER_NOT_AVAILABLE", &["somebody-else"]);
    with("workspace", "defualt").await.failed("WORKSPACE_NOT_FOUND", &["Did you mean \"default\""]);
    assert_eq!(client.sh("cd source; export A=1").await + &client.sh("pwd; printf %s \"$A\"").await, root);
}
