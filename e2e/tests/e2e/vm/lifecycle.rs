use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use toolyard_e2e::{Folder, signal, until};

use super::{create, profile, sh_in, start_fleet};
use crate::{UNTIL_GO, assert_has};

/// ext4 has this feature from its mount until it is unmounted in order.
fn was_unmounted(folder: &Folder) -> bool {
    let disk = folder.vms()[0]["folder"].as_str().unwrap().to_owned() + "/disk.raw";
    let said = Command::new("/sbin/dumpe2fs").args(["-h", &disk]).output().unwrap();
    assert!(said.status.success());
    !String::from_utf8_lossy(&said.stdout).contains("needs_recovery")
}

#[tokio::test]
async fn files_home_and_packages_survive_six_rounds_of_sleep_and_wake() {
    let fleet = start_fleet(Folder::default(), &profile("sleep_after = '2s'"), &[]).await;
    let (client, mut boots) = (&fleet.client, std::collections::HashSet::new());
    for round in 1..=6 {
        let note = format!("echo {round} | tee -a rounds /home/dev/rounds /etc/rounds /tmp/rounds > /dev/null");
        let command =
            format!("{note}; cat rounds /home/dev/rounds /etc/rounds /tmp/rounds /proc/sys/kernel/random/boot_id");
        let seen = client.as_root(&command).await.succeeded().stdout().to_owned();
        let rounds: String = (1..=round).map(|round| format!("{round}\n")).collect();
        let boot = seen.strip_prefix(&format!("{rounds}{rounds}{rounds}{round}\n")).unwrap_or_else(|| panic!("{seen}"));
        assert!(boots.insert(boot.to_owned()));
        assert!(!was_unmounted(&fleet.folder));
        until("the VM to shut down", async || fleet.folder.qemus().is_empty()).await;
        assert!(was_unmounted(&fleet.folder));
        assert_has!(client.state().await, { "running": false, "status": "exited", "mode": "vm" });
    }
}

#[tokio::test]
async fn a_job_survives_the_executor_and_is_interrupted_with_qemu() {
    let mut fleet = start_fleet(Folder::default(), &profile(""), &[]).await;
    let client = &fleet.client.clone();
    let job = client.start_job(&format!("echo once >> mark; seq 30000; {UNTIL_GO}; cat mark")).await;
    client.await_output(&job, "30000").await;
    let qemus = fleet.folder.qemus();
    // The second time, the port is left in the middle of a flood.
    for command in ["sleep 600", "yes"] {
        let other = client.start_job(&format!("echo y; {command}")).await;
        client.await_output(&other, "y").await;
        fleet.executor.kill();
        fleet.executor.restart(&[]);
        client.await_workers(1).await;
        client.ok("devbox_job_cancel", json!({ "job_id": other })).await;
        assert_has!(client.finished(&other).await, { "status": "cancelled" });
    }
    // With a sibling, the VM has two links.
    let _sibling = fleet.folder.executor("one", &fleet.settings());
    client.await_workers(2).await;
    create(client, "second", "vm").await;
    assert_eq!(sh_in(client, "second", "ls; echo here").await, "here\n");
    fleet.kill_executor().await;
    client.write("go", "").await;
    assert_has!(client.finished(&job).await, { "status": "succeeded" });
    assert!(client.logs(&job).await["stdout"].as_str().unwrap().ends_with("29999\n30000\nonce\n"));
    assert_eq!(fleet.folder.qemus(), qemus);

    let jobs = ["default", "second"]
        .map(|name| json!({ "workspace": name, "command": "echo once >> runs; sync; echo began; sleep 600" }));
    let jobs =
        futures::future::join_all(jobs.map(async |job| client.ok("devbox_exec_start", job).await.job_id())).await;
    for job in &jobs {
        client.await_output(job, "began").await;
    }
    client.write("made/on/the/way.txt", "first\n").await;
    client.ok("devbox_write_file", json!({ "path": "mark", "content": "appended\n", "append": true })).await;
    client.write("~/last.txt", "acknowledged\n").await;
    signal(qemus[0], Signal::SIGKILL);
    for job in &jobs {
        let ended = client.finished(job).await;
        assert_has!(ended, { "status": "interrupted" });
        assert!(ended["error"].as_str().unwrap().contains("its VM ended"), "{ended}");
        assert_has!(client.logs(job).await, { "stdout": "began\n" });
    }
    assert_eq!(
        client.sh("cat made/on/the/way.txt mark ~/last.txt runs").await,
        "first\nonce\nappended\nacknowledged\nonce\n"
    );
    assert!(fleet.folder.qemus().len() == 1 && fleet.folder.qemus() != qemus);
}

#[tokio::test]
async fn a_vm_with_nothing_to_do_shuts_down_even_with_no_executor() {
    let mut fleet = start_fleet(Folder::default(), &profile(""), &[]).await;
    fleet.client.ok("devbox_exec_readonly", json!({ "command": "true" })).await;
    fleet.executor.stop().await;
    assert_eq!(fleet.folder.qemus().len(), 1);
    until("the VM to shut down", async || fleet.folder.qemus().is_empty()).await;
    assert!(was_unmounted(&fleet.folder));
}

#[tokio::test]
async fn recreating_drops_packages_unless_the_set_up_script_fails() {
    let folder = Folder::default();
    std::fs::write(folder.join("set-up.sh"), "test ! -e /workspace/refuse\necho run >> /workspace/set-ups").unwrap();
    let fleet = start_fleet(folder, &profile("setup = 'set-up.sh'"), &[]).await;
    let client = &fleet.client;
    assert_eq!(
        client.as_root("touch /usr/installed refuse; hello -t; cat /etc/made").await.stdout(),
        "hello, world\nby the script\n"
    );
    client
        .call("devbox_recreate", json!({}))
        .await
        .failed("WORKSPACE_UNAVAILABLE", &["set-up script failed", "is kept"]);
    assert_eq!(client.sh("rm refuse; ls /usr/installed; cat set-ups").await, "/usr/installed\nrun\n");
    client.ok("devbox_recreate", json!({})).await;
    client.ok("devbox_restart", json!({})).await;
    assert_eq!(client.sh("test ! -e /usr/installed && cat set-ups").await, "run\nrun\n");
}

/// As an executor links, since restarting one this often would take too long.
#[tokio::test]
async fn a_guest_takes_every_link_however_it_falls_after_the_last() {
    let fleet = start_fleet(Folder::default(), &profile(""), &[]).await;
    let job = fleet.client.start_job("echo began; while :; do ls -R /usr > /dev/null; done").await;
    fleet.client.await_output(&job, "began").await;
    let port = fleet.folder.vms()[0]["folder"].as_str().unwrap().to_owned() + "/port-4.sock";
    for round in 0..300 {
        let link = async {
            let mut socket = tokio::net::UnixStream::connect(&port).await?;
            let (nonce, mut seen) = (format!("{round:032}"), Vec::new());
            socket.write_all(&[&[0xFF], nonce.as_bytes()].concat()).await?;
            while !seen.ends_with(nonce.as_bytes()) {
                seen.push(socket.read_u8().await?);
            }
            let (_requests, mut connection) = h2::client::handshake(socket).await?;
            let mut pings = connection.ping_pong().unwrap();
            tokio::select! {
                _ = connection => Err("it hung up")?,
                pong = pings.ping(h2::Ping::opaque()) => pong?,
            };
            Ok::<_, Box<dyn std::error::Error>>(())
        };
        let linked = tokio::time::timeout(Duration::from_secs(20), link).await;
        assert!(matches!(linked, Ok(Ok(()))), "link {round}: {linked:?}");
        tokio::time::sleep(Duration::from_millis(round % 30)).await;
    }
}
