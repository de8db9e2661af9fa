//! Real repositories, served by `git http-backend`.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::io::AsyncWriteExt;

use super::Github;

fn cleared(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    command
}

pub async fn answer(github: &Github, head: &Parts, body: Bytes) -> Response {
    let header = |name: &str| head.headers.get(name).map_or("", |value| value.to_str().unwrap());
    let login = BASE64_STANDARD.decode(header("authorization").trim_start_matches("Basic ")).unwrap_or_default();
    let token = str::from_utf8(&login).unwrap().split_once(':').unwrap_or_default().1;
    if !github.world().admits(token, head.uri.path()[1..].split(".git/").next()) {
        return Response::builder()
            .status(401)
            .header("www-authenticate", "Basic realm=\"GitHub\"")
            .body("".into())
            .unwrap();
    }
    if github.world().is_git_down {
        return Response::builder().status(503).body("".into()).unwrap();
    }
    let mut backend = tokio::process::Command::from(cleared("git"));
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", &github.folder).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "bot"),
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ("GIT_PROTOCOL", header("git-protocol")),
    ]);
    let mut backend = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut stdin = backend.stdin.take().unwrap();
    tokio::spawn(async move { stdin.write_all(&body).await });
    let mut printed = Bytes::from(backend.wait_with_output().await.unwrap().stdout);
    let fields = printed.split_to(printed.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4);
    let mut response = Response::builder();
    for (name, value) in str::from_utf8(&fields).unwrap().lines().filter_map(|line| line.split_once(": ")) {
        response = if name == "Status" { response.status(&value[..3]) } else { response.header(name, value) };
    }
    response.body(printed.into()).unwrap()
}

/// One that the stand-in serves, and someone's clone of it.
#[derive(Clone)]
pub struct Repository {
    bare: PathBuf,
    clone: PathBuf,
}

impl Github {
    /// `script` makes the files of its first commit, on `main`.
    pub fn create_repository(&self, name: &str, script: &str) -> Repository {
        let repository = Repository {
            bare: self.folder.join(format!("{name}.git")),
            clone: self.folder.join(format!("{name}.clone")),
        };
        self.world().repositories.push(name.to_owned());
        fs::create_dir_all(&repository.clone).unwrap();
        repository.sh(r#"git init -q --bare -b main "$BARE"; git init -q -b main; git remote add origin "$BARE"; git config user.name Ann; git config user.email ann@example.com"#);
        repository.push(script);
        repository
    }
}

impl Repository {
    /// In the clone.
    pub fn sh(&self, script: &str) -> String {
        let output =
            cleared("sh").args(["-ec", script]).current_dir(&self.clone).env("BARE", &self.bare).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// On the server.
    pub fn git(&self, arguments: &str) -> String {
        self.sh(&format!(r#"git -C "$BARE" {arguments}"#))
    }

    /// Commits what the script changes, and returns the commit.
    pub fn push(&self, script: &str) -> String {
        self.sh(&format!("{script}\ngit add -A; git commit -q --allow-empty -m change; git push -qf origin HEAD:main; git rev-parse HEAD")).trim().to_owned()
    }

    /// But for `main`.
    pub fn branches(&self) -> Vec<String> {
        self.git("for-each-ref --format='%(refname:short)'")
            .lines()
            .filter(|name| *name != "main")
            .map(String::from)
            .collect()
    }
}
