//! `host_capture_display` and `host_capture_window`.

use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use toolyard_catalog::args::{CaptureDisplay, CaptureWindow};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, excerpt, object};
use toolyard_common::settings::Settings;
use toolyard_proto::millis;

use super::picture::Picture;
use super::x11::Rect;
use super::{Desktop, off_thread};
use crate::sys;

const RETRY_AFTER: Duration = Duration::from_millis(150);
/// Each takes the file to write as its last argument.
const ON_WAYLAND: &[&[&str]] = &[&["grim"], &["gnome-screenshot", "-f"], &["spectacle", "-b", "-n", "-f", "-o"]];
const ON_MACOS: &[&[&str]] = &[&["screencapture", "-x", "-t", "png"]];

struct Capture {
    picture: Picture,
    method: &'static str,
    summary: String,
    data: JsonObject,
}

/// The programs that capture this desktop, if it is not X11.
pub fn programs(settings: &Settings) -> impl Iterator<Item = &'static [&'static str]> + use<> {
    let on_wayland = if settings.wayland_display.is_some() { ON_WAYLAND } else { &[] };
    if cfg!(target_os = "macos") { ON_MACOS } else { on_wayland }.iter().copied()
}

pub async fn display(desktop: &Arc<Desktop>, args: CaptureDisplay) -> Result<Reply, Failure> {
    let attempt = || async {
        if programs(&desktop.settings).next().is_some() {
            return by_program(&desktop.settings).await;
        }
        on_x11(desktop, |session| {
            let pixels = session.pixels(session.root, session.screen).map_err(failed)?;
            Ok(whole(Picture::of(pixels.into(), u32::MAX).map_err(failed)?, "x11"))
        })
        .await
    };
    capture(desktop, "full_display", &args, attempt).await
}

pub async fn window(desktop: &Arc<Desktop>, args: CaptureWindow) -> Result<Reply, Failure> {
    let (pid, with_descendants) = (u32::try_from(args.pid).unwrap_or(u32::MAX), args.include_process_tree);
    let attempt = || {
        on_x11(desktop, move |session| {
            let absent = |why: &str| {
                Failure::new(Code::NoWindow, format!("{why}. host_computer_windows lists the windows with their pids."))
            };
            let process = sys::process_facts(pid).ok_or_else(|| absent("There is no such process"))?;
            let (pids, windows) =
                (if with_descendants { family_of(pid) } else { vec![pid] }, session.windows().map_err(failed)?);
            let own =
                windows.iter().enumerate().filter(|(_, window)| window.pid.is_some_and(|pid| pids.contains(&pid)));
            let largest = own.rev().max_by_key(|(_, window)| window.rect.width * window.rect.height);
            let (above, window) =
                largest.ok_or_else(|| absent(&format!("The process {pid} has no visible X11 window")))?;
            let seen = window.rect.overlap(session.screen).unwrap_or(window.rect);
            let part = Rect { left: seen.left - window.rect.left, top: seen.top - window.rect.top, ..seen };
            let picture =
                Picture::of(session.pixels(window.xid, part).map_err(failed)?.into(), u32::MAX).map_err(failed)?;
            let is_covered = windows[..above].iter().any(|other| other.rect.overlap(seen).is_some());
            let caveat =
                if is_covered { " Another window lies over it, so a part may be blank or show that one." } else { "" };
            let data = object! {
                "pid": pid,
                "process_name": process.name,
                "window_owner_pid": window.pid,
                "process_tree_fallback": window.pid != Some(pid),
                "candidate_pid_count": pids.len(),
                "window_id": window.id(),
                "window_title": window.title,
                "left": seen.left,
                "top": seen.top,
                "width": seen.width,
                "height": seen.height,
            };
            Ok(Capture { picture, method: "x11", summary: format!("Captured the window of {pid}.{caveat}"), data })
        })
    };
    capture(desktop, "program_pid", &args.picture, attempt).await
}

async fn capture<Attempt>(
    desktop: &Desktop,
    mode: &str,
    args: &CaptureDisplay,
    attempt: impl Fn() -> Attempt,
) -> Result<Reply, Failure>
where
    Attempt: Future<Output = Result<Capture, Failure>>,
{
    let (settings, began) = (&desktop.settings, Instant::now());
    let (_turn, waited, mut attempts) = (desktop.take_turn(Code::CaptureFailed).await?, began.elapsed(), 1);
    let Capture { picture, method, summary, data: of_window } = loop {
        match attempt().await {
            Err(failure) if failure.is(Code::CaptureFailed) && attempts <= settings.capture_retries => attempts += 1,
            done => break done?,
        }
        tokio::time::sleep(RETRY_AFTER).await;
    };
    let longest = (settings.capture_timeout + RETRY_AFTER) * settings.capture_retries + settings.capture_timeout;
    let mut data = object! {
        "capture_mode": mode,
        "capture_method": method,
        "quality": args.quality,
        "mime_type": "image/png",
        "bytes": picture.png.len(),
        "sha256": hex::encode(Sha256::digest(&picture.png)),
        "image_width": picture.width,
        "image_height": picture.height,
        "capture_attempts": attempts,
        "capture_retried": attempts > 1,
        "capture_queue_wait_ms": millis(waited),
        "capture_attempt_timeout_ms": millis(settings.capture_timeout),
        "capture_overall_timeout_ms": millis(settings.capture_queue_timeout + longest),
        "untrusted": true,
    };
    data.extend(of_window);
    Ok(Reply { image: picture.png.into(), ..Reply::new(summary, data) })
}

async fn on_x11(
    desktop: &Arc<Desktop>,
    work: impl FnOnce(&super::Session) -> Result<Capture, Failure> + Send + 'static,
) -> Result<Capture, Failure> {
    let (limit, desktop) = (desktop.settings.capture_timeout, desktop.clone());
    let done = off_thread(limit, move || work(&desktop.connect(Code::NoDisplay)?)).await;
    done.unwrap_or_else(|| Err(failed("the display did not answer in time")))
}

/// Compositors differ in which program they answer, so each that is installed is tried.
async fn by_program(settings: &Settings) -> Result<Capture, Failure> {
    let (folder, mut complaints) = (tempfile::tempdir().map_err(failed)?, Vec::new());
    let file = folder.path().join("display.png");
    let each = async {
        for line in programs(settings).filter(|line| which::which(line[0]).is_ok()) {
            let mut command = tokio::process::Command::new(line[0]);
            command.args(&line[1..]).arg(&file).stdin(Stdio::null()).kill_on_drop(true);
            let output =
                command.envs(settings.wayland_display.iter().map(|name| ("WAYLAND_DISPLAY", name))).output().await;
            match output {
                Ok(output) if output.status.success() && file.exists() => return Some(line[0]),
                Ok(output) => complaints.push(format!(
                    "{} said {:?}",
                    line[0],
                    excerpt(String::from_utf8_lossy(&output.stderr).trim(), 200)
                )),
                Err(error) => complaints.push(format!("{}: {error}", line[0])),
            }
        }
        None
    };
    let late = |_| failed("its program did not finish in time");
    let Some(method) = tokio::time::timeout(settings.capture_timeout, each).await.map_err(late)? else {
        if complaints.is_empty() {
            let names: Vec<_> = programs(settings).map(|line| line[0]).collect();
            return Err(Failure::new(
                Code::Unsupported,
                format!("This desktop is captured by one of {}. Install one.", names.join(", ")),
            ));
        }
        return Err(failed(complaints.join("; ")));
    };
    let picture = off_thread(Duration::MAX, move || Picture::of(image::open(file)?, u32::MAX)).await;
    Ok(whole(picture.ok_or_else(|| failed("its picture cannot be read"))?.map_err(failed)?, method))
}

fn whole(picture: Picture, method: &'static str) -> Capture {
    Capture { picture, method, summary: "Captured the display.".to_owned(), data: JsonObject::new() }
}

fn family_of(pid: u32) -> Vec<u32> {
    let (mut others, mut family) = (sys::all_processes(), vec![pid]);
    while let Some(child) = others.iter().position(|process| family.contains(&process.parent)) {
        family.push(others.swap_remove(child).pid);
    }
    family
}

fn failed(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Code::CaptureFailed, format!("No picture was taken: {cause}."))
}
