//! `host_computer_windows` and `host_computer_use`. Input goes only to a window that is still as its caller last saw it.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::{Value, json};
use toolyard_catalog::args::{ComputerUse, ComputerWindows, Point};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, arguments_of, object};
use toolyard_proto::millis;
use toolyard_proto::v1::ToolCall;

use super::action::{Action, keysym_of};
use super::hands::Hands;
use super::picture::Picture;
use super::x11::{Rect, Session, Window};
use super::{Desktop, off_thread};

const USAGE_TYPE: &str = "computer_use";
const MAX_WINDOWS: usize = 128;
const MAX_OBSERVATIONS: usize = 32;
const OBSERVATION_LASTS: Duration = Duration::from_secs(180);
const ACTION_LIMIT: Duration = Duration::from_secs(40);

/// The oldest first, and one at most for each person and window.
pub type Observations = Vec<Observation>;

pub struct Observation {
    id: String,
    owner: String,
    taken: Instant,
    window: Window,
    /// The part of the screen that the picture shows, and the picture's size.
    source: Rect,
    size: (u32, u32),
    max_width: u32,
}

impl Desktop {
    fn connect_for_control(&self) -> Result<Session, Failure> {
        let why = match &self.settings {
            settings if !settings.computer_use => "The operator has turned computer use off (DEVBOX_COMPUTER_USE_X11).",
            settings if super::capture::programs(settings).next().is_some() => {
                "Computer use needs X11, which this desktop is not."
            }
            _ => return self.connect(Code::ComputerNoDesktop),
        };
        Err(Failure::new(Code::ComputerUnsupported, format!("{why} host_capture_display still shows it.")))
    }
}

pub async fn windows(desktop: &Arc<Desktop>, args: ComputerWindows) -> Result<Reply, Failure> {
    let (desktop, wanted) = (desktop.clone(), args.title_contains.unwrap_or_default().to_lowercase());
    let list = move || {
        let session = desktop.connect_for_control()?;
        let (windows, focused) = (session.windows().map_err(lost)?, session.focused_frame().map_err(lost)?);
        let matching = windows.iter().filter(|window| window.title.to_lowercase().contains(&wanted));
        Ok(matching.take(MAX_WINDOWS + 1).map(|window| describe(window, focused)).collect::<Vec<_>>())
    };
    let listed = off_thread(ACTION_LIMIT, list).await.unwrap_or_else(|| Err(lost("it does not answer")));
    let (mut windows, reason) =
        listed.map_or_else(|failure: Failure| (Vec::new(), Some(failure.message)), |found| (found, None));
    let is_cut = windows.len() > MAX_WINDOWS;
    windows.truncate(MAX_WINDOWS);
    let summary = reason.clone().unwrap_or_else(|| format!("Windows listed: {}.", windows.len()));
    let next = reason.is_none().then_some("Call host_computer_use with the action observe and a window_id.");
    let data = object! { "supported": reason.is_none(), "usage_type": USAGE_TYPE, "windows": windows, "truncated": is_cut, "next": next, "reason": reason, "untrusted": true };
    Ok(Reply { truncated: is_cut, ..Reply::new(summary, data) })
}

pub async fn act(desktop: &Arc<Desktop>, call: &ToolCall) -> Result<Reply, Failure> {
    let (args, owner): (ComputerUse, _) = (arguments_of(call)?, call.caller().id.clone());
    let action = Action::of(&args)?;
    let (mut observations, desktop) = (desktop.take_turn(Code::ComputerBusy).await?, desktop.clone());
    // On a thread that nothing cancels, so that what is pressed is let go.
    let work = move || {
        let session = desktop.connect_for_control()?;
        let (window, max_width, events) = match action {
            Action::Observe => (bring_forward(&session, &args)?, u32::try_from(args.max_width).unwrap_or(u32::MAX), 0),
            _ => {
                let seen = still_true(&session, &observations, &owner, &args)?;
                let (window, max_width) = (seen.window.clone(), seen.max_width);
                let points = on_screen(&session, seen, &action)?;
                let busy = || {
                    Failure::new(
                        Code::ComputerInputBusy,
                        "Someone is holding a key or a button, so no input was sent. Try again.",
                    )
                };
                let mut hands = Hands::take(&session, &desktop.settings).map_err(lost)?.ok_or_else(busy)?;
                observations.retain(|observation| observation.window.xid != window.xid);
                perform(&session, &mut hands, &window, &action, &points).map_err(uncertain)?;
                (window, max_width, hands.events)
            }
        };
        sleep(Duration::from_millis(args.settle_ms));
        let mut reply = Reply::new("", outline(&args, &action, events));
        let observed = observe(&session, &window, max_width, owner, &mut reply);
        let observed = observed.map_err(|error| if events > 0 { uncertain(error) } else { lost(error) })?;
        if let Some(new) = observed {
            observations.retain(|old| (&old.owner, old.window.xid) != (&new.owner, new.window.xid));
            let excess = (observations.len() + 1).saturating_sub(MAX_OBSERVATIONS);
            observations.drain(..excess);
            observations.push(new);
        }
        Ok(reply)
    };
    off_thread(ACTION_LIMIT, work).await.unwrap_or_else(|| Err(uncertain("the display did not answer in time")))
}

fn bring_forward(session: &Session, args: &ComputerUse) -> Result<Window, Failure> {
    let advice = "host_computer_windows lists those that there are.";
    let id = args.window_id.as_ref().filter(|id| id.starts_with("x11-"));
    let id = id.ok_or_else(|| {
        Failure::new(Code::ComputerWindowId, format!("observe needs a window's `window_id`. {advice}"))
    })?;
    let window = session.windows().map_err(lost)?.into_iter().find(|window| window.id() == *id);
    let window = window.ok_or_else(|| {
        Failure::new(Code::ComputerNoWindow, format!("That window has closed, or is hidden. {advice}"))
    })?;
    if !session.activate(&window).map_err(lost)? {
        return Err(Failure::new(
            Code::ComputerNoFocus,
            format!("The window does not take the keyboard, as while a dialog is open. {advice}"),
        ));
    }
    Ok(window)
}

fn still_true<'a>(
    session: &Session,
    observations: &'a Observations,
    owner: &str,
    args: &ComputerUse,
) -> Result<&'a Observation, Failure> {
    let refuse = |code, why: &str| Failure::new(code, format!("{why}, so no input was sent. Observe again."));
    let is_meant = |seen: &&Observation| Some(&seen.id) == args.observation_id.as_ref() && seen.owner == owner;
    let seen = observations.iter().find(is_meant).filter(|seen| seen.taken.elapsed() < OBSERVATION_LASTS);
    let seen = seen.ok_or_else(|| refuse(Code::ComputerStale, "`observation_id` is missing, spent or too old"))?;
    if args.window_id.as_ref().is_some_and(|id| *id != seen.window.id()) {
        return Err(refuse(Code::ComputerWindowMismatch, "`window_id` is not the window that was observed"));
    }
    let now = session
        .windows()
        .map_err(lost)?
        .into_iter()
        .find(|now| (now.xid, now.pid) == (seen.window.xid, seen.window.pid));
    match now {
        None => Err(refuse(Code::ComputerNoWindow, "The window has closed, or is hidden")),
        Some(now) if now != seen.window => {
            Err(refuse(Code::ComputerWindowChanged, "The window's title, place or size has changed"))
        }
        Some(now) if session.focused_frame().map_err(lost)? != now.frame => {
            Err(refuse(Code::ComputerFocusChanged, "Another window has the keyboard"))
        }
        Some(_) => Ok(seen),
    }
}

fn on_screen(session: &Session, seen: &Observation, action: &Action) -> Result<Vec<(i16, i16)>, Failure> {
    let (Observation { source, size: (width, height), .. }, mut points) = (seen, Vec::new());
    for Point { x, y } in action.points() {
        if x >= width || y >= height {
            let message =
                format!("({x}, {y}) is outside the picture, which is {width} by {height}. No input was sent.");
            return Err(Failure::new(Code::ComputerPointOutside, message));
        }
        // The middle of what that pixel stands for.
        let scale = |pixel: u32, of: u32, start: i32, length: u32| {
            let along = (u64::from(pixel) * 2 + 1) * u64::from(length) / (u64::from(of) * 2);
            i16::try_from(i64::from(start) + along.cast_signed()).unwrap_or(i16::MAX)
        };
        let point = (scale(*x, *width, source.left, source.width), scale(*y, *height, source.top, source.height));
        if !session.reaches(&seen.window, point).map_err(lost)? {
            return Err(Failure::new(
                Code::ComputerPointOccluded,
                format!("Another window covers ({x}, {y}), so no input was sent."),
            ));
        }
        points.push(point);
    }
    Ok(points)
}

fn perform(
    session: &Session,
    hands: &mut Hands,
    window: &Window,
    action: &Action,
    points: &[(i16, i16)],
) -> anyhow::Result<()> {
    let has_keyboard = || {
        ensure!(session.focused_frame()? == window.frame, "another window took the keyboard");
        Ok(())
    };
    points.first().map_or(Ok(()), |point| hands.move_to(*point))?;
    match action {
        Action::Observe => {}
        Action::Wait(duration) => sleep(*duration),
        Action::Click { button, times, .. } => (0..*times).try_for_each(|_| hands.click(*button))?,
        Action::Scroll { right, down, .. } => {
            // X11 reports the wheel as the buttons 4 to 7: up, down, left and right.
            for (notches, button) in [(*down, 4 + u8::from(*down > 0)), (*right, 6 + u8::from(*right > 0))] {
                (0..notches.abs()).try_for_each(|_| hands.click(button))?;
            }
        }
        Action::Drag { button, duration, .. } => {
            hands.hold_button(Some(*button))?;
            for point in &points[1..] {
                sleep(*duration / u32::try_from(points.len())?);
                hands.move_to(*point)?;
            }
            sleep(*duration / u32::try_from(points.len())?);
            hands.hold_button(None)?;
        }
        Action::Type(text) => {
            hands.turn_caps_lock_off()?;
            text.chars().try_for_each(|character| has_keyboard().and_then(|()| hands.tap(keysym_of(character))))?;
        }
        Action::Keys(segments) => {
            for (keys, duration) in segments {
                has_keyboard().and_then(|()| hands.hold_keys(keys))?;
                sleep(*duration);
            }
            hands.hold_keys(&[])?;
        }
    }
    Ok(())
}

/// The result before there is a picture.
fn outline(args: &ComputerUse, action: &Action, events: u32) -> JsonObject {
    let sequence = match action {
        Action::Keys(segments) if args.sequence.is_some() => Some(segments),
        _ => None,
    };
    object! {
        "usage_type": USAGE_TYPE,
        "action": args.action,
        "input_events_sent": events,
        "scroll": matches!(action, Action::Scroll { .. }).then(|| json!({ "x": args.scroll_x, "y": args.scroll_y })),
        "sequence_segments": sequence.map(Vec::len),
        "scheduled_duration_ms": sequence.map(|segments| millis(segments.iter().map(|(_, duration)| *duration).sum())),
        "untrusted": true,
        "window": null,
        "observation_id": null,
    }
}

/// Adds a picture of the window, or of the dialog that its program has opened. `None` if it has closed.
fn observe(
    session: &Session,
    before: &Window,
    max_width: u32,
    owner: String,
    reply: &mut Reply,
) -> anyhow::Result<Option<Observation>> {
    let (windows, focused) = (session.windows()?, session.focused_frame()?);
    let dialog =
        windows.iter().find(|window| window.frame == focused && window.pid.is_some() && window.pid == before.pid);
    let Some(window) = dialog.or_else(|| windows.iter().find(|window| window.xid == before.xid)) else {
        "Done, and the window has closed. host_computer_windows lists the others.".clone_into(&mut reply.summary);
        return Ok(None);
    };
    // From the screen, so that its menus are in it.
    let source = window.rect.overlap(session.screen).unwrap_or(window.rect);
    let Picture { png, width, height } = Picture::of(session.pixels(session.root, source)?.into(), max_width)?;
    let id = format!("obs-{}", uuid::Uuid::new_v4().simple());
    reply.data.extend(object! {
        "window": describe(window, focused),
        "observation_id": id,
        "expires_after_seconds": OBSERVATION_LASTS.as_secs(),
        "coordinate_space": "image_pixels",
        "image_width": width,
        "image_height": height,
        "source_left": source.left,
        "source_top": source.top,
        "source_width": source.width,
        "source_height": source.height,
        "capture_method": "x11",
        "instruction": "Give this observation_id to the next action, with x and y as pixels of this picture.",
        "scroll_guidance": "scroll_y is in notches of the wheel, and positive is down.",
    });
    let which = if window.xid == before.xid {
        "the window"
    } else {
        "another window of its program, which now has the keyboard,"
    };
    (reply.summary, reply.image) = (format!("Done. The picture shows {which} as it is now."), png.into());
    Ok(Some(Observation {
        id,
        owner,
        taken: Instant::now(),
        window: window.clone(),
        source,
        size: (width, height),
        max_width,
    }))
}

fn describe(window: &Window, focused: u32) -> Value {
    let Rect { left, top, width, height } = window.rect;
    json!({ "window_id": window.id(), "pid": window.pid, "title": window.title, "left": left, "top": top, "width": width, "height": height, "foreground": window.frame == focused })
}

fn lost(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Code::ComputerNoDesktop, format!("The display failed, and no input was sent: {cause}."))
}

fn uncertain(cause: impl std::fmt::Display) -> Failure {
    Failure::new(
        Code::ComputerOutcomeUnknown,
        format!("Some or all of the input may have landed: {cause}. Observe before you go on."),
    )
}
