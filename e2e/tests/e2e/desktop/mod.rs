//! Real windows under Xvfb and a headless Wayland compositor, and links in Chromium.

mod capture;
mod control;
mod links;

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};
use toolyard_e2e::{Answer, Client, Folder, Process, Server, eventually};

/// An X server, and a Toolyard whose display it is.
struct Desktop {
    server: Server,
    display: String,
    programs: Vec<Process>,
}

impl Desktop {
    async fn start(size: &str) -> Self {
        let folder = Folder::default();
        let mut command = Command::new("Xvfb");
        command.arg(format!(":{}", unused_display()));
        command.args(["-displayfd", "1", "-nolisten", "tcp", "-noreset", "-screen", "0", &format!("{size}x24")]);
        let xvfb = Process::start(command, &folder.join("xvfb.log"));
        let number = async || xvfb.log().lines().find_map(|line| line.parse::<u32>().ok()).ok_or_else(|| xvfb.log());
        let display = format!(":{}", eventually("the display", number).await);
        let server = Server::start_in(folder, &[("DISPLAY", &display)], |_| {}).await;
        Self { server, display, programs: vec![xvfb] }
    }

    /// Returns its process id. Its output is in `PROGRAM.log`.
    fn run(&mut self, program: &str, arguments: &[&str]) -> u32 {
        let (mut command, folder) = (Command::new(program), &self.server.folder);
        command.args(arguments).current_dir(folder.path()).env_clear().envs(folder.environment());
        command.env("DISPLAY", &self.display).env("LANG", "C.UTF-8");
        self.programs.insert(0, Process::start(command, &folder.join(&format!("{program}.log"))));
        self.programs[0].pid()
    }

    fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.server.folder.join(name)).unwrap_or_default()
    }

    async fn window(&self, title: &str) -> Value {
        eventually(title, async || {
            let listed = self.server.client.ok("host_computer_windows", json!({ "title_contains": title })).await;
            listed.data()["windows"].get(0).cloned().ok_or(listed.text)
        })
        .await
    }
}

/// Never the same twice. Xvfb's own choice is the lowest free number, which a test may have just given up.
fn unused_display() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(100);
    loop {
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        if !Path::new(&format!("/tmp/.X11-unix/X{number}")).exists() {
            return number;
        }
    }
}

async fn act(client: &Client, action: &str, after: &Answer, arguments: Value) -> Answer {
    let own = json!({ "action": action, "observation_id": after.data()["observation_id"] });
    client.call("host_computer_use", crate::identity::rig::merged(own, &arguments)).await
}

async fn observe(client: &Client, window: &Value) -> Answer {
    client.ok("host_computer_use", json!({ "action": "observe", "window_id": window["window_id"] })).await
}

fn picture(answer: &Answer) -> image::RgbImage {
    let (kind, bytes) = answer.image.as_ref().unwrap_or_else(|| panic!("no image: {}", answer.text));
    assert_eq!(kind, "image/png");
    image::load_from_memory(bytes).unwrap().into_rgb8()
}
