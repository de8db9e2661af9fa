//! The mouse and the keyboard, through XTEST. An X server keeps a key down after its client has gone, so all is let go
//! when the hands are dropped, and a note on disk has the next executor do that for one that was killed.

use std::fs::File;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use toolyard_common::settings::Settings;
use x11rb::connection::Connection;
use x11rb::protocol::xproto::{self, ConnectionExt as _, KeyButMask};
use x11rb::protocol::xtest::ConnectionExt as _;
use x11rb::wrapper::ConnectionExt as _;

use super::action::{CAPS_LOCK, Keysym, SHIFT};
use super::x11::Session;

/// A program looks a key up only when it comes to handle it, so a borrowed one keeps its meaning this long:
/// before it is needed for another character, and at the end.
const BORROW_FOR: Duration = Duration::from_millis(250);
const BORROW_AT_LAST_FOR: Duration = Duration::from_secs(1);
/// In a pointer's state: which of several keyboard layouts is on.
const LAYOUT_BITS: u16 = 0x6000;

pub struct Hands<'a> {
    session: &'a Session,
    /// Locked. Not empty while anything may be held.
    note: File,
    held_keys: Vec<u8>,
    held_button: Option<u8>,
    /// Each key's code, and its meanings without and with Shift. Only keys such as Enter, if another layout than the first is on.
    layout: Vec<(u8, [Keysym; 2])>,
    /// Keys that mean nothing, and what the first of them have been made to mean.
    spare: Vec<u8>,
    borrowed: Vec<Keysym>,
    restores_caps_lock: bool,
    pub events: u32,
}

pub fn note_of(settings: &Settings) -> PathBuf {
    settings.data_dir.join("site/desktop-input")
}

impl<'a> Hands<'a> {
    /// `None` if another executor has them, or someone is holding a key or a button.
    pub fn take(session: &'a Session, settings: &Settings) -> Result<Option<Self>> {
        let note = File::options().create(true).write(true).truncate(false).open(note_of(settings))?;
        if note.try_lock().is_err() {
            return Ok(None);
        }
        let (connection, was_cut_off) = (&session.connection, note.metadata()?.len() > 0);
        let mut hands = Self {
            session,
            note,
            held_keys: Vec::new(),
            held_button: None,
            layout: Vec::new(),
            spare: Vec::new(),
            borrowed: Vec::new(),
            restores_caps_lock: false,
            events: 0,
        };
        if was_cut_off {
            hands.keys_down()?.into_iter().try_for_each(|key| hands.send(xproto::KEY_RELEASE_EVENT, key))?;
            (1..=3).try_for_each(|button| hands.send(xproto::BUTTON_RELEASE_EVENT, button))?;
            hands.events = 0;
        }
        let state = connection.query_pointer(session.root)?.reply()?.mask;
        if !hands.keys_down()?.is_empty()
            || state.intersects(KeyButMask::BUTTON1 | KeyButMask::BUTTON2 | KeyButMask::BUTTON3)
        {
            return Ok(None);
        }
        let (first, last) = (connection.setup().min_keycode, connection.setup().max_keycode);
        let mapping = connection.get_keyboard_mapping(first, last - first + 1)?.reply()?;
        for (code, meanings) in (first..=last).zip(mapping.keysyms.chunks(mapping.keysyms_per_keycode.max(1).into())) {
            let is_function = meanings[0] >> 8 == 0xFF;
            if meanings.iter().all(|meaning| *meaning == 0) {
                hands.spare.push(code);
            } else if is_function || u16::from(state) & LAYOUT_BITS == 0 {
                hands.layout.push((code, [meanings[0], meanings.get(1).copied().unwrap_or(0)]));
            }
        }
        hands.note.set_len(1)?;
        Ok(Some(hands))
    }

    fn keys_down(&self) -> Result<Vec<u8>> {
        let bits = self.session.connection.query_keymap()?.reply()?.keys;
        Ok((0..=u8::MAX).filter(|code| bits[usize::from(code / 8)] >> (code % 8) & 1 == 1).collect())
    }

    fn send(&mut self, kind: u8, detail: u8) -> Result<()> {
        self.send_at(kind, detail, (0, 0))
    }

    fn send_at(&mut self, kind: u8, detail: u8, (x, y): (i16, i16)) -> Result<()> {
        self.events += 1;
        Ok(self
            .session
            .connection
            .xtest_fake_input(kind, detail, x11rb::CURRENT_TIME, self.session.root, x, y, 0)?
            .check()?)
    }

    pub fn move_to(&mut self, point: (i16, i16)) -> Result<()> {
        self.send_at(xproto::MOTION_NOTIFY_EVENT, 0, point)
    }

    /// Holds that button and no other.
    pub fn hold_button(&mut self, button: Option<u8>) -> Result<()> {
        if let Some(held) = std::mem::replace(&mut self.held_button, button) {
            self.send(xproto::BUTTON_RELEASE_EVENT, held)?;
        }
        button.map_or(Ok(()), |button| self.send(xproto::BUTTON_PRESS_EVENT, button))
    }

    pub fn click(&mut self, button: u8) -> Result<()> {
        self.hold_button(Some(button)).and_then(|()| self.hold_button(None))
    }

    /// Holds those keys and no others. One that is held already stays down.
    pub fn hold_keys(&mut self, keys: &[Keysym]) -> Result<()> {
        let mut wanted = Vec::new();
        for key in keys {
            let (code, needs_shift) = self.find(*key)?;
            if needs_shift {
                wanted.push(self.find(SHIFT)?.0);
            }
            wanted.push(code);
        }
        while let Some(index) = self.held_keys.iter().rposition(|held| !wanted.contains(held)) {
            let code = self.held_keys.remove(index);
            self.send(xproto::KEY_RELEASE_EVENT, code)?;
        }
        for code in wanted {
            if !self.held_keys.contains(&code) {
                self.held_keys.push(code);
                self.send(xproto::KEY_PRESS_EVENT, code)?;
            }
        }
        Ok(())
    }

    pub fn tap(&mut self, key: Keysym) -> Result<()> {
        self.hold_keys(&[key]).and_then(|()| self.hold_keys(&[]))
    }

    /// Until the hands are dropped.
    pub fn turn_caps_lock_off(&mut self) -> Result<()> {
        self.restores_caps_lock =
            self.session.connection.query_pointer(self.session.root)?.reply()?.mask.contains(KeyButMask::LOCK);
        if self.restores_caps_lock { self.tap(CAPS_LOCK) } else { Ok(()) }
    }

    /// A key's code, and whether it needs Shift. What the keyboard lacks is put on a spare key.
    fn find(&mut self, key: Keysym) -> Result<(u8, bool)> {
        let at_level = |level: usize| {
            self.layout.iter().find(|(_, meanings)| meanings[level] == key).map(|(code, _)| (*code, level == 1))
        };
        if let Some(found) = at_level(0).or_else(|| at_level(1)) {
            return Ok(found);
        }
        if let Some(index) = self.borrowed.iter().position(|borrowed| *borrowed == key) {
            return Ok((self.spare[index], false));
        }
        if self.borrowed.len() == self.spare.len() {
            self.give_back(BORROW_FOR)?;
        }
        let code = *self
            .spare
            .get(self.borrowed.len())
            .context("the keyboard has no spare key for a character that it lacks")?;
        self.borrowed.push(key);
        self.session.connection.change_keyboard_mapping(1, code, 2, &[key, key])?.check()?;
        Ok((code, false))
    }

    fn give_back(&mut self, after: Duration) -> Result<()> {
        if !self.borrowed.is_empty() {
            sleep(after);
        }
        for (code, _) in self.spare.iter().zip(self.borrowed.drain(..)) {
            self.session.connection.change_keyboard_mapping(1, *code, 2, &[0, 0])?;
        }
        Ok(self.session.connection.sync()?)
    }
}

impl Drop for Hands<'_> {
    fn drop(&mut self) {
        let is_let_go = self.hold_keys(&[]).is_ok() & self.hold_button(None).is_ok();
        if self.restores_caps_lock {
            let _ = self.tap(CAPS_LOCK);
        }
        let _ = self.give_back(BORROW_AT_LAST_FOR);
        if is_let_go {
            let _ = self.note.set_len(0);
        }
    }
}
