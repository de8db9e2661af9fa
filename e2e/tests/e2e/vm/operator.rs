//! `toolyard vm`.

use std::fs;
use std::os::unix::fs::FileExt;

use serde_json::json;
use toolyard_e2e::Folder;

use super::{copy_image, create, exec_in, operate, profile, sh_in, start_fleet};
use crate::assert_has;
use crate::identity::rig::assert_contains;

#[tokio::test]
async fn two_repositories_share_one_vm_and_one_is_reset_alone() {
    let fleet = start_fleet(Folder::default(), &profile(""), &[]).await;
    let client = &fleet.client;
    for name in ["api", "site"] {
        create(client, name, "vm").await;
        let commit = format!(
            "git init -q . && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m {name}"
        );
        sh_in(
            client,
            name,
            &format!("test -z \"$(ls -A . ~ /tmp | grep -v '^$\\|:$')\" && {commit} && touch ~/{name} /tmp/{name}"),
        )
        .await;
    }
    let server = "echo began; exec python3 -m http.server --bind 127.0.0.1 8000";
    let job = client.ok("devbox_exec_start", json!({ "workspace": "site", "command": server })).await.job_id();
    sh_in(client, "site", "until curl -sf localhost:8000 > /dev/null; do sleep 1; done").await;
    assert_eq!(sh_in(client, "api", "pgrep -c python; curl -s localhost:8000; echo $?").await, "0\n7\n");
    let vms = fleet.folder.vms();
    assert_eq!((vms.len(), vms[0]["workspaces"].as_array().unwrap().len()), (1, 2));
    assert_has!(vms[0], { "owner": "operator", "profile": "vm", "state": "running" });
    let (vm, shown) = (vms[0]["name"].as_str().unwrap(), operate(&fleet, &["show", "vm-"]).await.unwrap());
    assert!([vm, "\napi ", "\nsite "].iter().all(|word| shown.contains(word)), "{shown}");

    let reset = async |more: &[&str]| operate(&fleet, &[&["reset", vm], more].concat()).await;
    assert_contains(&reset(&["--yes"]).await.unwrap_err(), "--workspace");
    assert_contains(&reset(&["--workspace", "apo", "--yes"]).await.unwrap_err(), "0 of its workspaces");
    assert_contains(&reset(&["--workspace", "api", "--force"]).await.unwrap(), "With --yes");
    assert_contains(&reset(&["--workspace", "api", "--yes"]).await.unwrap_err(), "these are awake: api.");
    assert_eq!(sh_in(client, "api", "git log --format=%s").await, "api\n");
    reset(&["--workspace", "api", "--yes", "--force"]).await.unwrap();
    assert_eq!(sh_in(client, "api", "ls -A; ls -A ~").await, "");
    assert_eq!(sh_in(client, "site", "git fsck && git log --format=%s; ls ~").await, "site\nsite\n");
    assert_has!(client.job(&job).await, { "status": "running" });
    assert_eq!(fleet.folder.vms()[0]["pid"], vms[0]["pid"]);

    client.ok("devbox_workspace", json!({ "action": "delete", "name": "api" })).await;
    assert_has!(client.job(&job).await, { "status": "running" });
    reset(&["--all", "--yes", "--force"]).await.unwrap();
    assert_has!(client.finished(&job).await, { "status": "interrupted" });
    assert_eq!(sh_in(client, "site", "ls -A").await, "");
    client.ok("devbox_workspace", json!({ "action": "delete", "name": "site" })).await;
    assert!(fleet.folder.vms().is_empty());
}

#[tokio::test]
async fn a_vm_keeps_its_image_until_it_is_rebuilt() {
    let folder = Folder::default();
    let (old, images) = (copy_image(&folder, "2020"), folder.join("own-images").display().to_string());
    let fleet = start_fleet(folder, &profile(""), &[("TOOLYARD_VM_IMAGES", &images)]).await;
    let (client, source) = (&fleet.client, fleet.folder.join("images").display().to_string());
    assert_contains(&operate(&fleet, &["image", "import", &source]).await.unwrap(), "debian:2020-");
    fs::remove_dir_all(old).unwrap();
    client.as_root("touch /usr/installed; echo kept | tee file > /home/dev/file").await.succeeded();
    copy_image(&fleet.folder, "2021");
    operate(&fleet, &["image", "import", &source]).await.unwrap();
    assert_eq!(operate(&fleet, &["image", "prune"]).await.unwrap(), "");
    client.ok("devbox_restart", json!({})).await;
    assert!(client.state().await["image"].as_str().unwrap().starts_with("debian:2020-"));
    assert_contains(&operate(&fleet, &["list"]).await.unwrap(), "debian:2021-");

    assert_contains(&operate(&fleet, &["rebuild", "vm"]).await.unwrap_err(), "--force");
    assert_contains(&operate(&fleet, &["rebuild", "vm", "--force"]).await.unwrap(), "debian:2021-");
    assert_contains(&operate(&fleet, &["image", "prune"]).await.unwrap(), "debian:2020-");
    assert_eq!(client.sh("test ! -e /usr/installed && cat file ~/file").await, "kept\nkept\n");
    assert_eq!(operate(&fleet, &["image", "list", "--json"]).await.unwrap().lines().count(), 1);

    assert_contains(&operate(&fleet, &["image", "build", "--name", "../up"]).await.unwrap_err(), "an image's name");
    let unreachable = operate(&fleet, &["image", "build", "--mirror", "file:///nowhere"]).await.unwrap_err();
    assert_contains(&unreachable, "could not be built");
    assert_eq!(fs::read_dir(format!("{images}/debian")).unwrap().count(), 1);
}

#[tokio::test]
async fn a_full_disk_is_grown_a_damaged_one_mended_and_a_lost_one_never_passes_for_empty() {
    let fleet = start_fleet(Folder::default(), &profile("vm.disk = '256mb'"), &[]).await;
    let (client, fill) = (&fleet.client, "fallocate -l 300M large");
    client.sh("echo kept > file").await;
    client.exec(fill).await.failed("EXIT_NONZERO", &["No space left"]);
    client.sh("rm large").await;
    client.ok("devbox_stop", json!({})).await;

    // The descriptors of its block groups, which follow the superblock.
    let disk = fleet.folder.vms()[0]["folder"].as_str().unwrap().to_owned() + "/disk.raw";
    fs::File::options().write(true).open(&disk).unwrap().write_all_at(&[0xAA; 4096], 4096).unwrap();
    client.exec("true").await.failed("WORKSPACE_UNAVAILABLE", &["toolyard vm repair"]);
    fs::write(fleet.folder.join("toolyard.toml"), profile("vm.disk = '1gb'")).unwrap();
    assert_contains(&operate(&fleet, &["repair", "vm"]).await.unwrap(), "Its disk is sound");
    assert_eq!(client.sh(&format!("{fill} && cat file")).await, "kept\n");

    create(client, "other", "vm").await;
    sh_in(client, "other", "touch file").await;
    for name in ["default", "other"] {
        client.ok("devbox_stop", json!({ "workspace": name })).await;
    }
    fs::remove_file(disk).unwrap();
    client.exec("true").await.failed("WORKSPACE_UNAVAILABLE", &["disk.raw is gone", "devbox_recreate"]);
    client.call("devbox_recreate", json!({})).await.failed("WORKSPACE_UNAVAILABLE", &["is gone"]);
    assert_contains(client.ok("devbox_recreate", json!({ "force": true })).await.summary(), "is now empty");
    exec_in(client, "other", "true").await.failed("WORKSPACE_UNAVAILABLE", &["its files are gone"]);
    client.ok("devbox_recreate", json!({ "workspace": "other", "force": true })).await;
    assert_eq!(sh_in(client, "other", "ls -A").await, "");
}
