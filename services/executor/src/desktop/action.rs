//! `host_computer_use`'s arguments as one action, checked before anything is sent.

use std::time::Duration;

use toolyard_catalog::args::{ComputerAction, ComputerUse, MouseButton, Point};
use toolyard_catalog::{Code, Failure, excerpt};

/// X11's number for a key's meaning.
pub type Keysym = u32;

pub const SHIFT: Keysym = 0xFFE1;
pub const CAPS_LOCK: Keysym = 0xFFE5;
const CONTROL: Keysym = 0xFFE3;
const ALT: Keysym = 0xFFE9;
const TAB: Keysym = 0xFF09;
const ESCAPE: Keysym = 0xFF1B;
const DELETE: Keysym = 0xFFFF;
const BACKSPACE: Keysym = 0xFF08;
const F1: Keysym = 0xFFBE;
const NAMED: &[(&str, Keysym)] = &[
    ("CTRL", CONTROL),
    ("CONTROL", CONTROL),
    ("ALT", ALT),
    ("SHIFT", SHIFT),
    ("ENTER", 0xFF0D),
    ("RETURN", 0xFF0D),
    ("TAB", TAB),
    ("ESC", ESCAPE),
    ("ESCAPE", ESCAPE),
    ("SPACE", 0x20),
    ("BACKSPACE", BACKSPACE),
    ("DELETE", DELETE),
    ("INSERT", 0xFF63),
    ("LEFT", 0xFF51),
    ("UP", 0xFF52),
    ("RIGHT", 0xFF53),
    ("DOWN", 0xFF54),
    ("HOME", 0xFF50),
    ("END", 0xFF57),
    ("PAGEUP", 0xFF55),
    ("PAGEDOWN", 0xFF56),
    ("PLUS", 0x2B),
    ("MINUS", 0x2D),
];
const MAX_SEQUENCE_MS: u64 = 5000;

pub enum Action {
    Observe,
    Wait(Duration),
    /// No click at all is a move.
    Click {
        at: Point,
        button: u8,
        times: u8,
    },
    Drag {
        path: Vec<Point>,
        button: u8,
        duration: Duration,
    },
    Scroll {
        at: Point,
        right: i32,
        down: i32,
    },
    Type(String),
    /// Each set of keys is held for its time.
    Keys(Vec<(Vec<Keysym>, Duration)>),
}

impl Action {
    pub fn of(args: &ComputerUse) -> Result<Self, Failure> {
        refuse_strays(args)?;
        let needs = |code, what: &str| Failure::new(code, format!("This action needs {what}. No input was sent."));
        let at = || {
            args.x.zip(args.y).map(|(x, y)| Point { x, y }).ok_or_else(|| needs(Code::ComputerNoPoint, "`x` and `y`"))
        };
        let duration = Duration::from_millis(args.duration_ms);
        let button = match args.button {
            MouseButton::Left => 1,
            MouseButton::Middle => 2,
            MouseButton::Right => 3,
        };
        Ok(match args.action {
            ComputerAction::Observe => Self::Observe,
            ComputerAction::Wait => Self::Wait(duration),
            ComputerAction::Move => Self::Click { at: at()?, button, times: 0 },
            ComputerAction::Click => Self::Click { at: at()?, button, times: 1 },
            ComputerAction::DoubleClick => Self::Click { at: at()?, button, times: 2 },
            ComputerAction::Drag => Self::Drag {
                path: args.path.clone().ok_or_else(|| needs(Code::ComputerDragPath, "`path`"))?,
                button,
                duration,
            },
            ComputerAction::Scroll if (args.scroll_x, args.scroll_y) == (0, 0) => {
                return Err(needs(Code::ComputerScroll, "`scroll_x` or `scroll_y`"));
            }
            ComputerAction::Scroll => Self::Scroll { at: at()?, right: args.scroll_x, down: args.scroll_y },
            ComputerAction::Type => {
                let text = args.text.clone().filter(|text| !text.contains(char::is_control));
                Self::Type(text.ok_or_else(|| {
                    needs(Code::ComputerText, "`text` with no control character; press ENTER or TAB with key")
                })?)
            }
            ComputerAction::Key => {
                let keys = args.keys.as_ref().ok_or_else(|| needs(Code::ComputerKeys, "`keys`"))?;
                Self::Keys(vec![(chord(keys)?, Duration::from_millis(args.hold_ms))])
            }
            ComputerAction::KeySequence => {
                let sequence = args.sequence.as_ref().ok_or_else(|| needs(Code::ComputerSequence, "`sequence`"))?;
                if sequence.iter().map(|segment| segment.duration_ms).sum::<u64>() > MAX_SEQUENCE_MS {
                    return Err(needs(
                        Code::ComputerSequenceDuration,
                        &format!("a `sequence` of at most {MAX_SEQUENCE_MS} ms in all"),
                    ));
                }
                let segments = sequence
                    .iter()
                    .map(|segment| Ok((chord(&segment.keys)?, Duration::from_millis(segment.duration_ms))));
                Self::Keys(segments.collect::<Result<_, Failure>>()?)
            }
        })
    }

    pub fn points(&self) -> &[Point] {
        match self {
            Self::Click { at, .. } | Self::Scroll { at, .. } => std::slice::from_ref(at),
            Self::Drag { path, .. } => path,
            _ => &[],
        }
    }
}

/// A default that is written out is no stray.
fn refuse_strays(args: &ComputerUse) -> Result<(), Failure> {
    use ComputerAction::*;
    let given: [(&str, bool, &[ComputerAction]); 11] = [
        ("x or y", args.x.unwrap_or(0) + args.y.unwrap_or(0) > 0, &[Click, DoubleClick, Move, Scroll]),
        ("button", args.button != MouseButton::Left, &[Click, DoubleClick, Drag]),
        ("text", args.text.is_some(), &[Type]),
        ("keys", args.keys.is_some(), &[Key]),
        ("hold_ms", args.hold_ms != 0, &[Key]),
        ("sequence", args.sequence.is_some(), &[KeySequence]),
        ("path", args.path.is_some(), &[Drag]),
        ("duration_ms", ![0, 300].contains(&args.duration_ms), &[Drag, Wait]),
        ("scroll_x or scroll_y", (args.scroll_x, args.scroll_y) != (0, 0), &[Scroll]),
        ("max_width", args.max_width != 1600, &[Observe]),
        ("quality", args.quality != 70, &[Observe]),
    ];
    match given.iter().find(|(_, is_given, actions)| *is_given && !actions.contains(&args.action)) {
        Some((name, _, actions)) => {
            let actions = serde_json::json!(actions);
            Err(Failure::new(
                Code::ComputerArguments,
                format!("{name} goes only with the actions {actions}. No input was sent."),
            ))
        }
        None => Ok(()),
    }
}

/// Modifiers first.
fn chord(names: &[String]) -> Result<Vec<Keysym>, Failure> {
    let mut keys = Vec::new();
    for name in names {
        let key = keysym(&name.to_ascii_uppercase()).ok_or_else(|| {
            let known = NAMED.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            let message =
                format!("{:?} is no key. The keys are A to Z, 0 to 9, F1 to F12, {known}.", excerpt(name, 30));
            Failure::new(Code::ComputerUnknownKey, message)
        })?;
        if keys.contains(&key) {
            return Err(Failure::new(Code::ComputerDuplicateKey, format!("{name} is named twice. No input was sent.")));
        }
        keys.push(key);
    }
    let (has_control, has_alt) = (keys.contains(&CONTROL), keys.contains(&ALT));
    let leaves = |key: &Keysym| match *key {
        ESCAPE => has_control || has_alt,
        TAB => has_alt,
        // On X11 these end the session or switch to another console.
        key => has_control && has_alt && ([DELETE, BACKSPACE].contains(&key) || (F1..F1 + 12).contains(&key)),
    };
    if keys.iter().any(leaves) {
        let message = "Those keys would leave the window or the session. To work in another window, observe it.";
        return Err(Failure::new(Code::ComputerShortcut, message));
    }
    keys.sort_by_key(|key| ![CONTROL, ALT, SHIFT].contains(key));
    Ok(keys)
}

fn keysym(name: &str) -> Option<Keysym> {
    match name.as_bytes() {
        [one] if one.is_ascii_alphanumeric() => Some(one.to_ascii_lowercase().into()),
        [b'F', ..] => {
            name[1..].parse::<u32>().ok().filter(|number| (1..=12).contains(number)).map(|number| F1 + number - 1)
        }
        _ => NAMED.iter().find(|(known, _)| *known == name).map(|(_, key)| *key),
    }
}

pub fn keysym_of(character: char) -> Keysym {
    if character <= 'ÿ' { character.into() } else { 0x0100_0000 + u32::from(character) }
}
