//! A hung or lying guest harms only its own workspaces.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use futures::future::join_all;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::UnixListener;
use toolyard_e2e::{Client, EMULATED_VM, Folder, eventually, repository, resident_kib, signal, until};

use super::stand_in::{self, Lie};
use super::{create, exec_in, profile, start_fleet};
use crate::assert_has;

const LIES: [Lie; 8] = [
    Lie::Silence,
    Lie::Noise,
    Lie::NoiseAfterTheGreeting,
    Lie::RunnerSilence,
    Lie::RunnerNoise,
    Lie::HugeAnswers,
    Lie::EndlessLog,
    Lie::InventedJobs,
];

/// Of its profile, and of its workspace.
fn name(lie: Lie) -> String {
    format!("{lie:?}").to_lowercase()
}

async fn see_through(client: &Client, lie: Lie) {
    let workspace = &name(lie);
    let unavailable =
        async |cause| drop(exec_in(client, workspace, "true").await.failed("WORKSPACE_UNAVAILABLE", &[cause]));
    match lie {
        Lie::Silence => unavailable("it was silent").await,
        Lie::Noise | Lie::NoiseAfterTheGreeting => unavailable("did not come up").await,
        Lie::RunnerSilence => unavailable("its runner did not answer").await,
        Lie::RunnerNoise => unavailable("its runner cannot be reached").await,
        Lie::HugeAnswers => {
            for (tool, key) in [("devbox_exec", "command"), ("devbox_read_file", "path"), ("devbox_list_files", "path")]
            {
                let answer = client.call(tool, json!({ "workspace": workspace, key: "x" })).await;
                answer.failed("OUTCOME_UNKNOWN", &["more than any answer can hold"]);
            }
        }
        Lie::EndlessLog => {
            let job =
                client.ok("devbox_exec_start", json!({ "workspace": workspace, "command": "true" })).await.job_id();
            eventually("a long log", async || {
                let is_long = client.logs(&job).await["logs"]["stdout"]["totalBytes"].as_u64() > Some(30 << 20);
                if is_long { Ok(()) } else { Err(client.job(&job).await) }
            })
            .await;
            client.ok("devbox_job_cancel", json!({ "job_id": job })).await;
            let ended = client.finished(&job).await;
            assert_has!(ended, { "status": "interrupted" });
            assert!(ended["logs"]["stdout"]["currentBytes"].as_u64().unwrap() <= 5 << 20, "{ended}");
        }
        Lie::InventedJobs => drop(client.ok("devbox_start", json!({ "workspace": workspace })).await),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn guests_that_send_garbage_endless_output_or_nothing_leave_others_served_in_bounded_memory() {
    let (folder, mut toml) = (Folder::default(), profile(""));
    let qemu = folder.join("false_qemu.py").display().to_string();
    fs::copy(repository().join("e2e/clients/false_qemu.py"), &qemu).unwrap();
    for lie in LIES {
        let socket = folder.join(&format!("{}.sock", name(lie)));
        tokio::spawn(stand_in::serve(UnixListener::bind(&socket).unwrap(), lie));
        fs::set_permissions(socket, fs::Permissions::from_mode(0o777)).unwrap();
        toml += &format!("[profiles.{}]\n{EMULATED_VM}\nmemory = '32mb'\n", name(lie));
    }
    let settings = [
        ("TOOLYARD_QEMU_BIN", qemu.as_str()),
        ("TOOLYARD_VM_BOOT_TIMEOUT", "35s"),
        ("MCP_JOB_ORPHAN_STALE_MS", "5000"),
        ("MCP_JOB_LOG_MAX_BYTES", "1mb"),
    ];
    let mut fleet = start_fleet(folder, &toml, &settings).await;
    let (liar, honest) = (&fleet.client, fleet.client_of(&["ann@example.com"]).await);
    let bystander = honest.start_job("echo began; sleep 600").await;
    honest.await_output(&bystander, "began").await;
    for lie in LIES {
        create(liar, &name(lie), &name(lie)).await;
    }

    let memory = || [&fleet.executor, &fleet.gateway, &fleet.jobs].map(|service| resident_kib(service.pid()) >> 10);
    let (before, mut served) = (memory(), 0);
    let serve = async {
        loop {
            assert_eq!(honest.sh("echo served").await, "served\n");
            served += 1;
            // Three of the runners also hold all of their connections to the proxy open, at 40 MiB each.
            let now = memory();
            assert!(now.iter().zip(before).all(|(now, before)| *now < before + 192), "MiB: {before:?}, then {now:?}");
        }
    };
    tokio::select! { _ = join_all(LIES.map(|lie| see_through(liar, lie))) => {}, () = serve => {} }
    eprintln!("{served} calls were served meanwhile; MiB: {before:?}, then {:?}", memory());
    assert!(served >= 10);
    assert_has!(honest.job(&bystander).await, { "status": "running" });
    assert_eq!(fleet.postgres.sql("SELECT count(*) FROM toolyard.jobs WHERE title = 'invented'").await, "32");
    assert_has!(honest.finished(&honest.start_job("true").await).await, { "status": "succeeded" });
    let stored = fleet.postgres.sql("SELECT sum(length(data)) FROM toolyard.job_logs").await;
    assert!(stored.parse::<u64>().unwrap() < 6 << 20, "{stored}");

    // To the next executor the invented jobs are on record like any others.
    fleet.executor.kill();
    fleet.executor.restart(&[]);
    let invented = "SELECT count(*) FROM toolyard.jobs WHERE title = 'invented'";
    until("the liar to be adopted", async || fleet.postgres.sql(invented).await == "64").await;
    assert_has!(honest.finished(&honest.start_job("true").await).await, { "status": "succeeded" });
}

#[tokio::test]
async fn a_guest_that_hangs_or_crashes_is_booted_again() {
    let fleet = start_fleet(Folder::default(), &profile(""), &[("MCP_JOB_ORPHAN_STALE_MS", "5000")]).await;
    let client = &fleet.client;
    client.write("file", "kept\n").await;
    let job = client.start_job("echo began; sleep 600").await;
    client.await_output(&job, "began").await;
    let frozen = fleet.folder.qemus();
    signal(frozen[0], Signal::SIGSTOP);
    until("the VM to be ended", async || fleet.folder.qemus() != frozen).await;
    assert_has!(client.finished(&job).await, { "status": "interrupted" });

    client.as_root("echo c > /proc/sysrq-trigger").await.failed("INTERRUPTED", &["its VM ended"]);
    assert_eq!(client.sh("cat file").await, "kept\n");
}
