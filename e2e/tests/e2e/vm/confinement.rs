//! What a guest can reach, and who shares one.

use std::fs;

use serde_json::json;
use toolyard_e2e::{Client, Folder, eventually};

use super::{create, profile, sh_in, start_fleet};
use crate::assert_has;
use crate::containers::forge::Forge;
use crate::identity::rig::assert_contains;

/// What root sees of the VM's whole disk.
const ALL_FILES: &str = "mkdir -p /disk && { [ -e /dev/vdb ] || mknod /dev/vdb b $(tr : ' ' < /sys/block/vdb/dev); } && \
                         mount /dev/vdb /disk && cat /disk/workspaces/*/files/whose | sort; umount /disk";

async fn seen_by_root(client: &Client) -> String {
    client.as_root(ALL_FILES).await.succeeded().stdout().to_owned()
}

#[tokio::test]
async fn qemu_is_unprivileged_and_a_guests_only_way_out_is_the_tunnel() {
    let folder = Folder::default();
    let forge = Forge::start(&folder).await;
    let toml = profile(&format!("allow = ['{}']\n{}", forge.packages, forge.allow_private()));
    let fleet = start_fleet(folder, &toml, &forge.settings()).await;
    let (client, Forge { packages, other, .. }) = (&fleet.client, &forge);
    assert_eq!(client.sh(&format!("curl -sf https://{packages}/hello")).await, "hello\n");
    client
        .exec(&format!("curl -sS https://{other}/hello"))
        .await
        .failed("EXIT_NONZERO", &["not on this profile's allowlist"]);

    let process = |file: &str| fs::read(format!("/proc/{}/{file}", fleet.folder.qemus()[0])).unwrap();
    let status = String::from_utf8(process("status")).unwrap();
    for line in
        ["Uid:\t65534\t65534\t65534", "Groups:\t \n", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]
    {
        assert_contains(&status, line);
    }
    assert!(process("environ").is_empty());
    assert_ne!(
        client.sh("cat /proc/sys/kernel/random/boot_id").await,
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap()
    );
    assert_eq!(
        client.sh("ls /dev /sys/class/net | grep -c 'vd\\|vport\\|eth'; unshare --user --map-root-user id -u").await,
        "0\n0\n"
    );
    // Two disks and the serial ports; no network card and no shared folder. The others are the chipset's bridges.
    let devices =
        client.as_root("cat /sys/bus/virtio/devices/*/device; cut -c-4 /sys/bus/pci/devices/*/class | sort -u").await;
    assert_eq!(devices.stdout(), "0x0002\n0x0002\n0x0003\n0x01\n0x06\n0x07\n");
    client
        .as_root("mknod /dev/vda b $(tr : ' ' < /sys/block/vda/dev) && echo x > /dev/vda")
        .await
        .failed("EXIT_NONZERO", &[]);
}

#[tokio::test]
async fn each_owner_has_a_vm_and_a_workspace_follows_its_owner() {
    let fleet = start_fleet(Folder::default(), &profile(""), &[]).await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    create(&ann, "project", "vm").await;
    tokio::join!(ann.sh("echo ann > whose"), bob.sh("echo bob > whose"));
    let files = "echo project > whose; head -c 3000000 /dev/urandom > large; ln large twin; ln -s nowhere link; chmod 710 large; echo home > ~/h";
    let look = "sha256sum large; stat -c '%a %h %U %Y' large; readlink link; cat ~/h";
    let before = sh_in(&ann, "project", &format!("{files}; {look}")).await;
    assert_eq!(fleet.folder.qemus().len(), 2);
    assert_eq!([seen_by_root(&ann).await, seen_by_root(&bob).await], ["ann\nproject\n", "bob\n"]);

    // Root would reach her other workspaces.
    ann.ok(
        "devbox_workspace",
        json!({ "action": "share", "name": "project", "with": "bob@example.com", "access": "write" }),
    )
    .await;
    let as_root = json!({ "workspace": "ann@example.com/project", "command": "true", "user": "root" });
    assert_eq!(sh_in(&bob, "ann@example.com/project", "cat whose").await, "project\n");
    bob.call("devbox_exec", as_root.clone()).await.failed("NOT_PERMITTED", &["Only its owner can be root"]);
    let job = bob.ok("devbox_exec_start", as_root).await.job_id();
    assert_has!(bob.finished(&job).await, { "status": "failed", "errorCode": "NOT_PERMITTED" });

    fleet.operate(&["workspace", "transfer", "ann@example.com", "bob@example.com", "--name", "project"]).await;
    assert_eq!(sh_in(&bob, "project", look).await, before);
    assert_eq!([seen_by_root(&ann).await, seen_by_root(&bob).await], ["ann\n", "bob\nproject\n"]);
}

#[tokio::test]
async fn a_profile_can_give_all_owners_one_vm() {
    let fleet = start_fleet(Folder::default(), &profile("vm.shared = true\nallow_root = false"), &[]).await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    tokio::join!(ann.sh("touch ann"), bob.sh("touch bob"));
    assert_eq!(bob.sh("ls").await, "bob\n");
    bob.as_root("true").await.failed("USER_NOT_AVAILABLE", &[]);
    let vms = fleet.folder.vms();
    assert!(vms.len() == 1 && vms[0]["owner"] == "shared", "{vms:?}");

    ann.ok("devbox_stop", json!({})).await;
    assert_eq!(fleet.folder.vms()[0]["pid"], vms[0]["pid"]);
    bob.ok("devbox_stop", json!({})).await;
    eventually("no VM", async || fleet.folder.qemus().pop().map_or(Ok(()), Err)).await;
}
