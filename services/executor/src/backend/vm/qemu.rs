//! Starting QEMU. Everything that confines it, and every device that a guest has, is here.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use toolyard_common::settings::{Profile, Settings};
use toolyard_proto::serial::PORTS;

use super::images::Image;
use crate::sys;

const CONSOLE_BYTES_KEPT: usize = 16 << 10;

/// So that a guest that floods its console waits, rather than the worker.
const CONSOLE_PAUSE: Duration = Duration::from_millis(100);

pub const CONSOLE: &str = "console.log";

pub fn port_name(number: usize) -> String {
    format!("port-{number}.sock")
}

pub fn find(settings: &Settings) -> Result<PathBuf> {
    let program = settings.qemu_bin.clone().or_else(|| sys::find_system_program("qemu-system-x86_64"));
    program.context("VMs need QEMU; install it (Debian's package is qemu-system-x86), or set TOOLYARD_QEMU_BIN")
}

/// What a profile's VM is made of.
#[derive(Clone, Copy)]
pub struct Hardware {
    pub is_emulated: bool,
    pub cpus: usize,
    pub memory: u64,
}

impl Hardware {
    pub fn of(settings: &Settings, profile: &Profile) -> Result<Self> {
        let kvm = match cfg!(target_arch = "x86_64") {
            true => {
                sys::check_kvm(sys::account_for_qemu(settings.vm_user)).map_err(|error| format!("/dev/kvm: {error}"))
            }
            false => Err("guests are x86-64, and this machine is not".to_owned()),
        };
        if let Some(cause) = kvm.as_ref().err().filter(|_| !profile.vm.emulation) {
            bail!("its worker cannot use KVM ({cause}), and its profile does not allow emulation (vm.emulation)");
        }
        // With several emulated processors, QEMU 7.2 now and then crashes a kernel that patches itself as it boots.
        let cores = std::thread::available_parallelism().ok().filter(|_| kvm.is_ok()).map_or(1, usize::from);
        let cpus = (1..cores).find(|count| profile.cpus().is_some_and(|cpus| cpus <= *count as f64)).unwrap_or(cores);
        // The guest's kernel comes on top of what its workspaces may use.
        let limit = profile.memory().unwrap_or_default();
        Ok(Self {
            is_emulated: kvm.is_err(),
            cpus,
            memory: (limit + limit / 32 + (160 << 20)).next_multiple_of(1 << 20),
        })
    }

    /// With QEMU's own.
    pub fn cost(&self) -> u64 {
        self.memory + (128 << 20)
    }
}

pub struct Launch<'a> {
    pub name: &'a str,
    /// Tells this process from any that later has its id.
    pub token: &'a str,
    /// For the sockets and the console's log.
    pub folder: &'a Path,
    pub hardware: &'a Hardware,
    pub image: Image,
    pub runner: &'a Path,
    pub disk: Option<File>,
    /// QEMU keeps it open, and so locked, for as long as it lives.
    pub life: File,
}

impl Launch<'_> {
    /// QEMU is handed every file, and needs no access to the data directory. Returns its process id.
    pub fn start(self, settings: &Settings) -> Result<u32> {
        let (program, account) = (find(settings)?, sys::account_for_qemu(settings.vm_user));
        let mut qemu = sys::detached(&program, account, can_leave_unit(&program, account));
        let (mut files, Hardware { is_emulated, cpus, memory }) = (sys::Handed::default(), *self.hardware);
        let mut add = |option: &str, value: &str| _ = qemu.args([option, value]);
        add("-name", self.name);
        add("-uuid", self.token);
        add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
        add("-machine", "q35,smm=off,vmport=off,sata=off,smbus=off,usb=off,i8042=off");
        add("-accel", if is_emulated { "tcg,tb-size=128" } else { "kvm" });
        add("-cpu", if is_emulated { "max,la57=off" } else { "host" });
        add("-smp", &cpus.to_string());
        add("-m", &format!("{}M", memory >> 20));
        add("-display", "none");
        add("-chardev", "stdio,id=console,signal=off");
        add("-serial", "chardev:console");

        let Image { kernel, modules, root } = self.image;
        add("-kernel", &files.add_by_path(kernel));
        add("-initrd", &files.add_by_path(first_files(self.folder, modules, self.runner)?));
        let no_disk = if self.disk.is_none() { " --no-disk" } else { "" };
        // An emulator translates a program anew for each address that it is loaded at.
        let tuning = if is_emulated { " norandmaps" } else { "" };
        add("-append", &format!("console=ttyS0 quiet panic=-1 no_timer_check{tuning} -- guest init{no_disk}"));
        let disks = [("base", Some(root), "read-only=on,locking=off"), ("disk", self.disk, "discard=unmap")];
        for (name, file, options) in disks.into_iter().filter_map(|(name, file, options)| Some((name, file?, options)))
        {
            let number = files.add(file);
            add("-add-fd", &format!("fd={number},set={number}"));
            add("-blockdev", &format!("driver=file,node-name={name},filename=/dev/fdset/{number},{options}"));
            // By default a full disk would pause the guest.
            add("-device", &format!("virtio-blk-pci,drive={name},werror=report,num-queues=1"));
        }
        add("-device", &format!("virtio-serial-pci,max_ports={}", PORTS + 1));
        for port in 1..=PORTS {
            let number = files.add(sys::listen(self.folder, &port_name(port))?);
            add("-chardev", &format!("socket,id=port{port},fd={number},server=on,wait=off"));
            add("-device", &format!("virtserialport,chardev=port{port},nr={port}"));
        }
        files.add(self.life);
        files.give_to(&mut qemu)?;

        let ((console, sink), log) = (io::pipe()?, self.folder.join(CONSOLE));
        fs::write(&log, "")?;
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        let child = qemu.stdin(Stdio::null()).stdout(sink.try_clone()?).stderr(sink).spawn();
        let child = child.with_context(|| format!("cannot run {}", program.display()))?;
        let pid = child.id();
        std::thread::Builder::new().spawn(move || attend(child, console, &log))?;
        Ok(pid)
    }
}

fn can_leave_unit(program: &Path, account: Option<sys::Account>) -> bool {
    static CAN: OnceLock<bool> = OnceLock::new();
    *CAN.get_or_init(|| {
        let Some(trial) = sys::outside_this_unit(program, account) else { return false };
        let works = trial.into_std().arg("--version").output().is_ok_and(|output| output.status.success());
        if !works {
            tracing::warn!("VMs will end with this systemd unit, unless it has KillMode=process");
        }
        works
    })
}

/// The image's modules and, as the first process, this worker's runner. The kernel unpacks one archive after another.
fn first_files(folder: &Path, mut modules: File, runner: &Path) -> io::Result<File> {
    let mut archive = sys::readable_temporary(folder)?;
    io::copy(&mut modules, &mut archive)?;
    cpio::write_cpio([(cpio::NewcBuilder::new("init").mode(0o100755), File::open(runner)?)].into_iter(), archive)
}

/// Keeps the end of what QEMU and the guest's console say. Once this process has gone, that is discarded.
fn attend(mut qemu: Child, mut console: PipeReader, log: &Path) {
    let (mut kept, mut buffer) = (Vec::new(), vec![0; CONSOLE_BYTES_KEPT]);
    while let Ok(count @ 1..) = console.read(&mut buffer) {
        kept.extend_from_slice(&buffer[..count]);
        kept.drain(..kept.len().saturating_sub(CONSOLE_BYTES_KEPT));
        let _ = fs::write(log, &kept);
        std::thread::sleep(CONSOLE_PAUSE);
    }
    let _ = qemu.wait();
}

/// An empty ext4 in a sparse file. The worker never reads it again.
pub fn make_disk(path: &Path, bytes: u64) -> Result<()> {
    let mke2fs = sys::find_system_program("mke2fs").context("VMs need mke2fs; install e2fsprogs")?;
    let staged = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    staged.as_file().set_len(bytes).context("cannot make its VM's disk")?;
    let mut format = std::process::Command::new(mke2fs);
    format.args([
        "-q",
        "-F",
        "-t",
        "ext4",
        "-b",
        "4096",
        "-m",
        "1",
        "-E",
        "lazy_itable_init,lazy_journal_init,nodiscard",
    ]);
    let output = format.arg(staged.path()).stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "cannot make its VM's disk: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(staged.persist_noclobber(path).map(drop)?)
}
