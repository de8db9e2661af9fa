//! A stand-in for GitHub and package indexes, at a loopback address of the test's own.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use toolyard_e2e::{Folder, Process, repository, until};

pub struct Forge {
    number: u8,
    /// Three names of the one server.
    pub git: String,
    pub packages: String,
    pub other: String,
    pub url: String,
    pub process: Process,
    pub files: PathBuf,
    pub authority: String,
}

impl Forge {
    pub async fn start(folder: &Folder) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let (number, files) = (NEXT.fetch_add(1, Ordering::Relaxed), folder.join("forge"));
        std::fs::create_dir(&files).unwrap();
        let filled = Command::new(repository().join("e2e/rig/forge.sh"))
            .arg(number.to_string())
            .current_dir(&files)
            .output()
            .unwrap();
        assert!(filled.status.success(), "{}", String::from_utf8_lossy(&filled.stderr));
        let process = folder.program("forge.ts", &[&format!("127.0.1.{number}"), files.to_str().unwrap()]);
        until("the forge", async || process.log().contains("listening")).await;
        let [git, packages, other] = ["git", "packages", "other"].map(|name| format!("{name}.{number}.test"));
        let authority = files.join("ca.pem").to_str().unwrap().to_owned();
        Self { number, url: format!("https://{git}"), git, packages, other, process, files, authority }
    }

    pub fn settings(&self) -> [(&str, &str); 2] {
        [("TOOLYARD_CA_FILE", &self.authority), ("TOOLYARD_GITHUB_URL", &self.url)]
    }

    /// The line of a profile that lets it reach this address.
    pub fn allow_private(&self) -> String {
        format!("allow_private = ['127.0.1.{}']", self.number)
    }

    /// The shipped profile, with the package host allowed and more lines.
    pub fn profile(&self, lines: &str) -> String {
        format!(
            "[profiles.container]\nbackend = 'container'\nallow = ['{}']\n{}\n{lines}\n",
            self.packages,
            self.allow_private()
        )
    }

    pub fn requests_with(&self, text: &str) -> usize {
        self.process.log().lines().filter(|line| line.contains(text)).count()
    }

    /// The subject and the author of a private repository's last commit.
    pub fn last_commit(&self, owner: &str) -> String {
        let repository = self.files.join(format!("git/{owner}/private.git"));
        let log = Command::new("git")
            .arg("-C")
            .arg(repository)
            .args(["log", "-1", "--format=%s by %an <%ae>"])
            .output()
            .unwrap();
        String::from_utf8(log.stdout).unwrap().trim().to_owned()
    }
}
