//! Base images: `NAME/VERSION/` with a kernel, its first modules, a root file system and their checksums. A version
//! ends with the start of its checksums' own checksum, so it never comes to mean other bytes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use toolyard_common::settings::{Settings, is_vm_image_name};

use crate::backend::notes::names_in;
use crate::sys;

pub const DEFAULT: &str = "debian";
pub const KERNEL: &str = "kernel";
pub const MODULES: &str = "modules.cpio";
pub const ROOT: &str = "root.squashfs";
const PARTS: [&str; 3] = [KERNEL, MODULES, ROOT];
const SUMS: &str = "SHA256SUMS";

pub struct Images {
    folder: PathBuf,
    /// By each file's stamp, so that one is read again only if it has changed.
    sums: Mutex<HashMap<[u64; 5], String>>,
}

/// Open, so that what was checked is what boots.
pub struct Image {
    pub kernel: File,
    pub modules: File,
    pub root: File,
}

impl Images {
    pub fn of(settings: &Settings) -> Self {
        Self::at(settings.vm_images.clone().unwrap_or_else(|| settings.data_dir.join("vms/images")))
    }

    fn at(folder: PathBuf) -> Self {
        Self { folder, sums: Mutex::default() }
    }

    /// Each as NAME:VERSION, with a name's oldest first.
    pub fn list(&self) -> Vec<String> {
        let names = |folder: &Path| names_in::<String>(folder).into_iter().filter(|name| is_vm_image_name(name));
        let versions = |name: String| names(&self.folder.join(&name)).map(move |version| format!("{name}:{version}"));
        let mut all: Vec<_> = names(&self.folder).flat_map(versions).collect();
        all.sort();
        all
    }

    /// The NAME:VERSION that a profile's `image` means now.
    pub fn resolve(&self, wanted: Option<&str>) -> Result<String> {
        let wanted = wanted.unwrap_or(DEFAULT);
        let is_it = |image: &String| image == wanted || image.split(':').next() == Some(wanted);
        self.list().into_iter().rfind(is_it).with_context(|| {
            format!("the VM image {wanted} is not in {}; `toolyard vm image build` makes one", self.folder.display())
        })
    }

    fn path(&self, image: &str) -> PathBuf {
        self.folder.join(image.replacen(':', "/", 1))
    }

    pub fn size(&self, image: &str) -> u64 {
        PARTS.iter().map(|part| sys::bytes_on_disk(&self.path(image).join(part))).sum()
    }

    /// It may read gigabytes.
    pub fn open(&self, image: &str) -> Result<Image> {
        let folder = self.path(image);
        let advice = "restore it, or run `toolyard vm image build` and then `toolyard vm rebuild`";
        let failure = |part: &str, error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => anyhow!("the VM image {image} is missing its {part}; {advice}"),
            _ => anyhow!("the {part} of the VM image {image} cannot be read: {error}"),
        };
        let altered =
            |part: &str| format!("the VM image {image} has been altered: its {part} fails its checksum; {advice}");
        ensure!(folder.is_dir(), "the VM image {image} is missing from {}; {advice}", self.folder.display());
        let listed = fs::read_to_string(folder.join(SUMS)).map_err(|error| failure(SUMS, error))?;
        ensure!(image.ends_with(&fingerprint(&listed)), altered(SUMS));
        let [kernel, modules, root] = PARTS.map(|part| {
            let (file, line) = self.measure(&folder, part).map_err(|error| failure(part, error))?;
            ensure!(listed.split_inclusive('\n').any(|known| known == line), altered(part));
            Ok(file)
        });
        Ok(Image { kernel: kernel?, modules: modules?, root: root? })
    }

    /// With its line as `sha256sum` prints it.
    fn measure(&self, folder: &Path, part: &str) -> io::Result<(File, String)> {
        let mut file = File::open(folder.join(part))?;
        // Held throughout, so that VMs that boot together read it once.
        let (stamp, mut sums) = (sys::stamp(&file)?, self.sums.lock());
        if let Entry::Vacant(unknown) = sums.entry(stamp) {
            let mut hasher = Sha256::new();
            io::copy(&mut io::BufReader::with_capacity(1 << 20, &file), &mut hasher)?;
            file.rewind()?;
            unknown.insert(hex::encode(hasher.finalize()));
        }
        Ok((file, format!("{}  {part}\n", sums[&stamp])))
    }

    /// A folder for the parts of a new version. Its own name is no version's.
    pub(super) fn stage(&self, name: &str) -> Result<tempfile::TempDir> {
        ensure!(is_vm_image_name(name), "an image's name has only letters, digits, dots, dashes and underscores");
        let folder = self.folder.join(name);
        let staged = fs::create_dir_all(&folder).and_then(|()| tempfile::tempdir_in(&folder));
        staged.with_context(|| format!("cannot write to {}", folder.display()))
    }

    /// Returns its NAME:VERSION.
    pub(super) fn add(&self, name: &str, staged: tempfile::TempDir) -> Result<String> {
        let lines = PARTS.iter().map(|part| self.measure(staged.path(), part).map(|(_, line)| line));
        let listed = lines.collect::<io::Result<String>>()?;
        fs::write(staged.path().join(SUMS), &listed)?;
        let image = format!("{name}:{}-{}", chrono::Utc::now().format("%Y%m%d.%H%M%S"), fingerprint(&listed));
        self.install(staged, &image).map(|()| image)
    }

    fn install(&self, staged: tempfile::TempDir, image: &str) -> Result<()> {
        for part in PARTS.iter().chain([&SUMS]).map(|part| staged.path().join(part)) {
            File::open(&part)?.sync_all()?;
            sys::set_mode(&part, 0o444)?;
        }
        sys::set_mode(staged.path(), 0o755)?;
        Ok(fs::rename(staged.path(), self.path(image))?)
    }

    /// Copies the versions that another folder of images has and this one lacks, and returns them.
    pub fn import(&self, folder: &Path) -> Result<Vec<String>> {
        let (source, known) = (Self::at(folder.to_owned()), self.list());
        let mut images = source.list();
        ensure!(!images.is_empty(), "{} has no image; it should hold NAME/VERSION/{SUMS}", folder.display());
        images.retain(|image| !known.contains(image));
        for image in &images {
            source.open(image)?;
            let staged = self.stage(image.split(':').next().unwrap_or_default())?;
            for part in PARTS.iter().chain([&SUMS]) {
                fs::copy(source.path(image).join(part), staged.path().join(part))
                    .with_context(|| format!("cannot copy {image}"))?;
            }
            self.install(staged, image)?;
        }
        Ok(images)
    }

    pub(super) fn remove(&self, image: &str) -> io::Result<()> {
        sys::remove_tree(&self.path(image))
    }
}

fn fingerprint(sums: &str) -> String {
    hex::encode(&Sha256::digest(sums)[..8])
}
