//! Booting to a first command, against QEMU alone with the same machine and image; and what a call adds to a command.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::json;
use toolyard_e2e::{Server, vm_image};

use crate::{Report, Times};

const BOOTS: usize = 7;
const CALLS: u32 = 200;

/// The least that runs a command of the image.
const BARE_INIT: &str = "#!/busybox sh
/busybox mkdir /root /proc
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t squashfs -o ro /dev/vda /root
exec /busybox chroot /root /bin/bash -c 'echo up; sleep 60'";

/// The options that make the machine and its kernel's command line, as Toolyard gave them.
fn hardware(pid: u64) -> Vec<String> {
    let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
    let given: Vec<_> = line.split('\0').collect();
    let wanted =
        given.windows(2).filter(|pair| ["-machine", "-accel", "-cpu", "-smp", "-m", "-append"].contains(&pair[0]));
    wanted.flatten().map(ToString::to_string).collect()
}

fn bare_boot(hardware: &[String], initrd: &str) -> Duration {
    let (image, began) = (vm_image().display().to_string(), Instant::now());
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(hardware).args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot", "-initrd", initrd]);
    qemu.args(["-kernel", &format!("{image}/kernel")]);
    qemu.args(["-drive", &format!("file={image}/root.squashfs,format=raw,if=virtio,readonly=on")]);
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let is_up = BufReader::new(qemu.stdout.take().unwrap()).lines().any(|line| line.unwrap().trim() == "up");
    let took = began.elapsed();
    qemu.kill().and_then(|()| qemu.wait()).unwrap();
    assert!(is_up);
    took
}

pub async fn run(report: &mut Report) {
    let server = Server::for_suite(&[]).await;
    let (client, folder) = (&server.client, &server.folder);
    fs::write(folder.join("init"), BARE_INIT).unwrap();
    let pack = r#"cp "$(command -v busybox)" . && chmod +x init && cp "$0"/modules.cpio bare && printf '%s\n' init busybox | cpio -o -H newc --quiet >> bare"#;
    assert!(
        Command::new("sh").args(["-c", pack]).arg(vm_image()).current_dir(folder.path()).status().unwrap().success()
    );

    let [mut new, mut woken, mut bare]: [Times; 3] = Default::default();
    for _ in 0..BOOTS {
        let echo = async || client.ok("devbox_exec", json!({ "workspace": "new", "command": "echo up" })).await;
        client.ok("devbox_workspace", json!({ "action": "create", "name": "new" })).await;
        assert_eq!(new.measure(echo()).await.stdout(), "up\n");
        let hardware = hardware(folder.vms()[0]["pid"].as_u64().unwrap());
        client.ok("devbox_stop", json!({ "workspace": "new" })).await;
        assert!(folder.vms().iter().all(|vm| vm["state"] == "stopped"));
        bare.0.push(bare_boot(&hardware, folder.join("bare").to_str().unwrap()));
        assert_eq!(woken.measure(echo()).await.stdout(), "up\n");
        client.ok("devbox_workspace", json!({ "action": "delete", "name": "new" })).await;
        assert!(folder.vms().is_empty());
    }
    // A machine's speed drifts over these minutes, so each boot is set against the bare one next to it.
    let bare_ms = Times(bare.0.clone()).median_ms();
    for (what, mut ours) in [("a new VM's first command", new), ("a sleeping VM's first command", woken)] {
        let mut ratios: Vec<_> = ours.0.iter().zip(&bare.0).map(|(ours, bare)| ours.div_duration_f64(*bare)).collect();
        ratios.sort_by(f64::total_cmp);
        let (ratio, ms) = (ratios[BOOTS / 2], ours.median_ms());
        let figure = format!(
            "{ms:.0} ms, and a bare boot {bare_ms:.0}; {ratio:.2} of it, from {ratios:.2?} (target: at most 1.3)"
        );
        report.target(what, &figure, ratio <= 1.3);
    }

    client.write("sample", &"0123456789abcde\n".repeat(256)).await;
    report.figure("the accelerator", folder.vms()[0]["accelerator"].as_str().unwrap());
    let [mut commands, mut inside, mut reads]: [Times; 3] = Default::default();
    for _ in 0..CALLS / 20 {
        for _ in 0..20 {
            commands.measure(client.sh("true")).await;
            reads.measure(client.ok("devbox_read_file", json!({ "path": "sample" }))).await;
        }
        let timed = "for _ in {1..20}; do a=${EPOCHREALTIME/.}; bash -c true; echo $((${EPOCHREALTIME/.} - a)); done";
        inside.0.extend(client.sh(timed).await.lines().map(|micros| Duration::from_micros(micros.parse().unwrap())));
    }
    let (command, inside) = (commands.median_ms(), inside.median_ms());
    let figure =
        format!("{command:.1} ms, {:.1} more than the {inside:.1} of `bash -c true` in the guest", command - inside);
    report.figure("run `true`", &figure);
    report.figure("read 4 KiB", &format!("{:.1} ms", reads.median_ms()));
}
