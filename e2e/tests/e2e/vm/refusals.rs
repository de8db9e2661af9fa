//! When there can be no VM, the command runs nowhere else.

use std::fs;

use serde_json::json;
use toolyard_e2e::{EMULATED_VM, Fleet, Folder, binary, vm_settings};

use super::{copy_image, create, exec_in, profile, sh_in, start_fleet};
use crate::assert_has;

/// On the host, each way of working would leave the marker. In a guest it would leave one in the home.
async fn assert_refused(fleet: &Fleet, workspace: &str, code: &str, words: &[&str]) {
    let (client, marker) = (&fleet.client, fleet.folder.join("marker"));
    let command = format!("touch {} ~/marker", marker.display());
    for tool in ["devbox_exec", "devbox_exec_readonly"] {
        client.call(tool, json!({ "workspace": workspace, "command": command })).await.failed(code, words);
    }
    client
        .call("devbox_write_file", json!({ "workspace": workspace, "path": marker, "content": "x" }))
        .await
        .failed(code, words);
    let job = client.call("devbox_exec_start", json!({ "workspace": workspace, "command": command })).await;
    if job.is_ok() {
        assert_has!(client.finished(&job.job_id()).await, { "status": "failed", "errorCode": code });
    } else {
        job.failed(code, words);
    }
    assert!(!marker.exists() && !fleet.folder.join("home/marker").exists());
}

#[tokio::test]
async fn without_kvm_a_profile_that_allows_no_emulation_is_refused() {
    let mut fleet = start_fleet(Folder::default(), "", &[]).await;
    // The same on a machine that has KVM.
    fleet.executor.stop().await;
    let (data, mut without) = (fleet.folder.join("site-one"), std::process::Command::new("unshare"));
    let hide = r#"[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; exec "$0" executor"#;
    without.args(["--mount", "sh", "-c", hide]).arg(binary()).current_dir(fleet.folder.path()).env_clear();
    without
        .envs(fleet.folder.environment())
        .envs(fleet.settings())
        .env("TOOLYARD_SITE", "one")
        .env("TOOLYARD_DATA_DIR", data);
    fleet.executor = toolyard_e2e::Process::start(without, &fleet.folder.join("without-kvm.log"));
    fleet.client.await_workers(1).await;
    assert_refused(&fleet, "default", "ISOLATION_UNAVAILABLE", &["cannot use KVM", "vm.emulation"]).await;
    assert!(fleet.folder.vms().is_empty());
    assert!(fleet.executor.log().contains("cannot use KVM"));
}

#[tokio::test]
async fn a_missing_or_altered_image_is_refused() {
    let folder = Folder::default();
    let images = folder.join("images").display().to_string();
    let fleet = start_fleet(folder, &profile(""), &[("TOOLYARD_VM_IMAGES", &images)]).await;
    let refused = async |words: &[&str]| assert_refused(&fleet, "default", "ISOLATION_UNAVAILABLE", words).await;
    refused(&["image debian is not in", "toolyard vm image build"]).await;
    assert!(fleet.folder.vms().is_empty());

    let image = copy_image(&fleet.folder, "2020");
    fleet.client.sh("echo kept > file").await;
    fleet.client.ok("devbox_stop", json!({})).await;
    for part in ["kernel", "modules.cpio", "root.squashfs", "SHA256SUMS"] {
        let (path, aside) = (image.join(part), fleet.folder.join("aside"));
        fs::rename(&path, &aside).unwrap();
        refused(&[&format!("is missing its {part}")]).await;
        fs::write(&path, "something else").unwrap();
        refused(&["has been altered", part]).await;
        fs::rename(&aside, &path).unwrap();
    }
    // In place, with its size and its time as they were.
    let (kernel, original) = (image.join("kernel"), fs::read(image.join("kernel")).unwrap());
    let (modified, mut altered) = (kernel.metadata().unwrap().modified().unwrap(), original.clone());
    altered[5000] ^= 1;
    fs::write(&kernel, altered).and_then(|()| fs::File::open(&kernel)?.set_modified(modified)).unwrap();
    refused(&["has been altered", "kernel"]).await;
    assert!(fleet.folder.qemus().is_empty());
    fs::write(&kernel, original).unwrap();
    assert_eq!(fleet.client.sh("ls ~; cat file").await, "kept\n");
}

#[tokio::test]
async fn with_no_vm_site_nothing_runs_on_another() {
    let fleet = Fleet::start(&[]).await;
    let client = &fleet.client;
    let make = json!({ "action": "create", "name": "w", "profile": "vm" });
    client.call("devbox_workspace", make.clone()).await.failed("NO_WORKER", &["No site online has", "one (host)"]);
    assert_refused(&fleet, "w", "WORKSPACE_NOT_FOUND", &[]).await;

    // It joins with nothing but the address of NATS.
    let (toml, nats) = (fleet.folder.join("vm.toml"), fleet.nats.url());
    fs::write(&toml, profile("")).unwrap();
    let settings = [&vm_settings()[..], &[("NATS_URL", &nats), ("TOOLYARD_CONFIG", toml.to_str().unwrap())]].concat();
    let mut worker = fleet.folder.executor("vms", &settings);
    client.await_workers(2).await;
    client.ok("devbox_workspace", make).await;
    assert_eq!(sh_in(client, "w", "hostname; echo $SHELL").await, "workspace\n/usr/bin/bash\n");
    worker.stop().await;
    assert_refused(&fleet, "w", "NO_WORKER", &["at the site vms"]).await;

    fs::write(&toml, "").unwrap();
    worker.restart(&[("DEVBOX_RUNTIME_MODE", "host")]);
    client.await_workers(2).await;
    exec_in(client, "w", "touch ~/marker").await.failed("WORKSPACE_UNAVAILABLE", &["profile \"vm\" is not in"]);
    assert!(!fleet.folder.join("home/marker").exists());
}

#[tokio::test]
async fn a_memory_shortfall_is_found_before_anything_is_allocated() {
    let others =
        format!("[profiles.other]\n{EMULATED_VM}\nmemory = '512mb'\n[profiles.vast]\n{EMULATED_VM}\nmemory = '4096gb'");
    let fleet = start_fleet(Folder::default(), &(profile("") + &others), &[("TOOLYARD_VM_MEMORY", "1gb")]).await;
    let client = &fleet.client;
    create(client, "vast", "vast").await;
    assert_refused(&fleet, "vast", "PROFILE_RESOURCES_UNAVAILABLE", &["1024 MiB of the site's 1024 are left"]).await;
    assert!(fleet.folder.vms().is_empty());

    create(client, "other", "other").await;
    let (one, other) = tokio::join!(client.exec("true"), exec_in(client, "other", "true"));
    let (winner, loser) = if one.is_ok() { ("default", "other") } else { ("other", "default") };
    assert!(one.is_ok() != other.is_ok(), "{}\n{}", one.text, other.text);
    assert_refused(&fleet, loser, "PROFILE_RESOURCES_UNAVAILABLE", &["needs 816 MiB", "with 1 running"]).await;
    assert_eq!(fleet.folder.vms().len(), 1);
    client.ok("devbox_stop", json!({ "workspace": winner })).await;
    assert_eq!(sh_in(client, loser, "ls ~").await, "");
}
