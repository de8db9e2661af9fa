//! Making a base image from Debian's packages, with `mmdebstrap` and `sqfstar`.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

use super::images::{Images, KERNEL, MODULES, ROOT};
use crate::sys;

const FINISH: &str = include_str!("../../../../../deploy/images/vm-guest.sh");

/// tiny-initramfs satisfies the kernel's package without the minutes that the usual one takes.
const FOR_THE_GUEST: &str = "linux-image-cloud-amd64,tiny-initramfs,e2fsprogs,xz-utils,ca-certificates";

/// As in deploy/images/workspace.Dockerfile.
const FOR_WORK: &str = "build-essential,curl,gh,git,jq,less,nano,nodejs,npm,pkg-config,procps,python-is-python3,\
                        python3,python3-dev,python3-pip,python3-venv,ripgrep,unzip,zip";

const LINES_KEPT: usize = 25;

pub struct Recipe {
    pub name: String,
    pub suite: String,
    pub mirror: Option<String>,
    pub packages: Vec<String>,
    pub is_minimal: bool,
    pub script: Option<PathBuf>,
}

impl Recipe {
    /// Returns the image's NAME:VERSION.
    pub fn build(&self, images: &Images, progress: &ProgressBar) -> Result<String> {
        let needed = |name| {
            let advice = "on Debian or Ubuntu, install mmdebstrap, squashfs-tools and debian-archive-keyring";
            sys::find_system_program(name).with_context(|| format!("{name} is missing; {advice}"))
        };
        let (mmdebstrap, sqfstar) = (needed("mmdebstrap")?, needed("sqfstar")?);
        let (staged, work) = (images.stage(&self.name)?, tempfile::tempdir()?);
        let mut bootstrap = self.bootstrap(&mmdebstrap, work.path())?.spawn().context("cannot run mmdebstrap")?;
        let (archive, log) = bootstrap.stdout.take().zip(bootstrap.stderr.take()).context("it has no output")?;
        // The guest unpacks all that it reads, and lz4 is the quickest at that.
        let mut pack = Command::new(sqfstar);
        pack.args(["-comp", "lz4", "-quiet", "-no-progress"]).arg(staged.path().join(ROOT));
        let complaints = work.path().join("sqfstar.log");
        let mut packer = pack.stdin(archive).stdout(Stdio::null()).stderr(File::create(&complaints)?).spawn()?;
        drop(pack);

        let last_lines = follow(BufReader::new(log), progress);
        let bootstrapped = bootstrap.wait()?;
        if !bootstrapped.success() {
            // It can hang on an archive that is cut short.
            packer.kill()?;
        }
        let packed = packer.wait()?;
        let complaints = if packed.success() { String::new() } else { fs::read_to_string(complaints)? };
        ensure!(
            bootstrapped.success() && packed.success(),
            "the image could not be built:\n{last_lines}\n{complaints}"
        );
        progress.set_message("Checksums");
        fs::copy(work.path().join("boot").join(KERNEL), staged.path().join(KERNEL))?;
        pack_modules(&work.path().join("boot/modules"), &staged.path().join(MODULES))?;
        images.add(&self.name, staged)
    }

    /// Its hooks are shell lines, so they name only files of ours, from the folder that it runs in.
    fn bootstrap(&self, program: &Path, work: &Path) -> Result<Command> {
        fs::create_dir(work.join("boot"))?;
        fs::write(work.join("finish"), FINISH)?;
        if let Some(script) = &self.script {
            fs::copy(script, work.join("script")).with_context(|| format!("cannot read {}", script.display()))?;
        }
        let mut command = Command::new(program);
        command.args(["--verbose", "--variant=minbase", "--architectures=amd64", "--format=tar"]);
        let packages = [FOR_THE_GUEST].into_iter().chain((!self.is_minimal).then_some(FOR_WORK));
        command.args(packages.chain(self.packages.iter().map(String::as_str)).map(|list| format!("--include={list}")));
        for script in self.script.iter().map(|_| "script").chain(["finish"]) {
            command.arg(format!("--customize-hook=upload {script} /tmp/{script}"));
            command.arg(format!(r#"--customize-hook=chroot "$1" sh -e /tmp/{script}"#));
        }
        command.args(["--customize-hook=sync-out /boot/toolyard boot", r#"--customize-hook=rm -r "$1"/boot/*"#]);
        command.args(["--", &self.suite, "-"]).args(&self.mirror).env("LC_ALL", "C.UTF-8").current_dir(work);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }
}

/// Each package is fetched, unpacked and set up. Returns the last lines.
fn follow(log: impl BufRead, progress: &ProgressBar) -> String {
    let mut last_lines = VecDeque::new();
    for line in log.split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        let announced =
            line.split_once(" newly installed").and_then(|(before, _)| before.rsplit(' ').next()?.parse::<u64>().ok());
        if let Some(packages) = announced {
            progress.set_length(progress.position() + packages * 3);
        } else if ["Get:", "Unpacking ", "Setting up "].iter().any(|step| line.starts_with(step)) {
            progress.inc((Some(progress.position()) < progress.length()).into());
        } else if let Some(stage) = line.strip_prefix("I: ").filter(|stage| stage.ends_with("...") && stage.len() < 60)
        {
            progress.set_message(stage.to_owned());
            if progress.is_hidden() {
                eprintln!("{stage}");
            }
        }
        last_lines.drain(..last_lines.len().saturating_sub(LINES_KEPT));
        last_lines.push_back(line);
    }
    Vec::from(last_lines).join("\n")
}

fn pack_modules(folder: &Path, archive: &Path) -> Result<()> {
    let mut entries = vec![(cpio::NewcBuilder::new("modules").mode(0o40755), std::io::Cursor::new(Vec::new()))];
    for module in fs::read_dir(folder)? {
        let module = module?;
        let header = cpio::NewcBuilder::new(&format!("modules/{}", module.file_name().display())).mode(0o100644);
        entries.push((header, std::io::Cursor::new(fs::read(module.path())?)));
    }
    Ok(cpio::write_cpio(entries.into_iter(), File::create(archive)?).map(drop)?)
}
