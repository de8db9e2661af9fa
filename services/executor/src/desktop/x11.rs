//! A connection to an X server: its windows, which of them has the keyboard, and its pixels. Every call blocks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use image::RgbImage;
use x11rb::connection::Connection;
use x11rb::image::{Image, PixelLayout};
use x11rb::protocol::res::{self, ConnectionExt as _};
use x11rb::protocol::xproto::{self, AtomEnum, ConnectionExt as _, MapState};
use x11rb::rust_connection::RustConnection;

const LEAST_SIDE: u32 = 32;
const MAX_TITLE_BYTES: u32 = 1024;
/// What the focus is when the keyboard follows the pointer.
const POINTER_ROOT: u32 = 1;

x11rb::atom_manager! {
    Atoms: AtomsCookie { WM_STATE, UTF8_STRING, _NET_WM_NAME, _NET_WM_PID, _NET_ACTIVE_WINDOW, }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Rect {
    pub left: i32,
    pub top: i32,
    pub width: u32,
    pub height: u32,
}

impl Rect {
    pub fn overlap(self, other: Self) -> Option<Self> {
        let (left, top) = (self.left.max(other.left), self.top.max(other.top));
        let end = |start: i32, length: u32| start.saturating_add_unsigned(length);
        let width = end(self.left, self.width).min(end(other.left, other.width)) - left;
        let height = end(self.top, self.height).min(end(other.top, other.height)) - top;
        (width > 0 && height > 0).then_some(Self {
            left,
            top,
            width: width.cast_unsigned(),
            height: height.cast_unsigned(),
        })
    }
}

#[derive(Clone, PartialEq)]
pub struct Window {
    /// The program's own.
    pub xid: u32,
    /// The child of the root that holds it: a window manager's frame, or itself.
    pub frame: u32,
    pub pid: Option<u32>,
    pub title: String,
    pub rect: Rect,
}

impl Window {
    /// Changes if the number comes to stand for another process's window.
    pub fn id(&self) -> String {
        let started = self.pid.and_then(crate::sys::process_facts).map_or(0, |process| process.started);
        format!("x11-{:x}-{}-{started:x}", self.xid, self.pid.unwrap_or(0))
    }
}

pub struct Session {
    pub connection: RustConnection,
    pub root: u32,
    pub screen: Rect,
    atoms: Atoms,
}

impl Session {
    pub fn open(display: &str) -> Result<Self> {
        let (connection, number) = x11rb::connect(Some(display))?;
        let screen = connection.setup().roots.get(number).context("it has no such screen")?;
        let (root, width, height) = (screen.root, screen.width_in_pixels.into(), screen.height_in_pixels.into());
        let atoms = Atoms::new(&connection)?.reply()?;
        Ok(Self { connection, root, screen: Rect { left: 0, top: 0, width, height }, atoms })
    }

    /// Those that are on the screen, the topmost first. One that closes meanwhile is left out.
    pub fn windows(&self) -> Result<Vec<Window>> {
        let frames = self.connection.query_tree(self.root)?.reply()?.children;
        Ok(frames.into_iter().rev().filter_map(|frame| self.window_in(frame).ok()?).collect())
    }

    fn window_in(&self, frame: u32) -> Result<Option<Window>> {
        let attributes = self.connection.get_window_attributes(frame)?.reply()?;
        if attributes.map_state != MapState::VIEWABLE || attributes.class != xproto::WindowClass::INPUT_OUTPUT {
            return Ok(None);
        }
        // A menu or a tip is no window of its own.
        let Some(xid) = self.managed_in(frame, 3).or((!attributes.override_redirect).then_some(frame)) else {
            return Ok(None);
        };
        let size = self.connection.get_geometry(xid)?.reply()?;
        let corner = self.connection.translate_coordinates(xid, self.root, 0, 0)?.reply()?;
        let rect = Rect {
            left: corner.dst_x.into(),
            top: corner.dst_y.into(),
            width: size.width.into(),
            height: size.height.into(),
        };
        let is_seen = rect.width.min(rect.height) >= LEAST_SIDE && rect.overlap(self.screen).is_some();
        Ok(is_seen.then(|| Window { xid, frame, pid: self.pid_of(xid), title: self.title_of(xid), rect }))
    }

    fn managed_in(&self, window: u32, depth: u8) -> Option<u32> {
        if self.property(window, self.atoms.WM_STATE).is_some() {
            return Some(window);
        }
        let (depth, children) =
            (depth.checked_sub(1)?, self.connection.query_tree(window).ok()?.reply().ok()?.children);
        children.into_iter().find_map(|child| self.managed_in(child, depth))
    }

    fn property(&self, window: u32, name: impl Into<u32>) -> Option<xproto::GetPropertyReply> {
        let asked = self.connection.get_property(false, window, name, AtomEnum::ANY, 0, MAX_TITLE_BYTES / 4);
        asked.ok()?.reply().ok().filter(|property| property.type_ != x11rb::NONE)
    }

    fn title_of(&self, window: u32) -> String {
        match self.property(window, self.atoms._NET_WM_NAME).or_else(|| self.property(window, AtomEnum::WM_NAME)) {
            Some(title) if title.type_ == self.atoms.UTF8_STRING => String::from_utf8_lossy(&title.value).into_owned(),
            Some(latin) => latin.value.into_iter().map(char::from).collect(),
            None => String::new(),
        }
    }

    /// The server knows better than the program, which may be in a container or say nothing.
    fn pid_of(&self, window: u32) -> Option<u32> {
        let wanted = [res::ClientIdSpec { client: window, mask: res::ClientIdMask::LOCAL_CLIENT_PID }];
        let known =
            || self.connection.res_query_client_ids(&wanted).ok()?.reply().ok()?.ids.first()?.value.first().copied();
        known().or_else(|| self.property(window, self.atoms._NET_WM_PID)?.value32()?.next())
    }

    /// The child of the root that gets the keys.
    pub fn focused_frame(&self) -> Result<u32> {
        let mut window = self.connection.get_input_focus()?.reply()?.focus;
        if window == POINTER_ROOT || window == self.root {
            return Ok(self.connection.query_pointer(self.root)?.reply()?.child);
        }
        while let Ok(tree) = self.connection.query_tree(window)?.reply()
            && tree.parent != self.root
        {
            window = tree.parent;
        }
        Ok(window)
    }

    /// Raises it and gives it the keyboard: through the window manager, and failing that by itself.
    pub fn activate(&self, window: &Window) -> Result<bool> {
        if self.property(self.root, self.atoms._NET_ACTIVE_WINDOW).is_some() {
            // 2 says that this is the user's wish, and no program's grab for attention.
            let wish = xproto::ClientMessageEvent::new(32, window.xid, self.atoms._NET_ACTIVE_WINDOW, [2, 0, 0, 0, 0]);
            let audience = xproto::EventMask::SUBSTRUCTURE_REDIRECT | xproto::EventMask::SUBSTRUCTURE_NOTIFY;
            self.connection.send_event(false, self.root, audience, wish)?;
            if self.comes_to_front(window)? {
                return Ok(true);
            }
        }
        self.connection
            .configure_window(window.xid, &xproto::ConfigureWindowAux::new().stack_mode(xproto::StackMode::ABOVE))?;
        self.connection.set_input_focus(xproto::InputFocus::PARENT, window.xid, x11rb::CURRENT_TIME)?;
        self.comes_to_front(window)
    }

    fn comes_to_front(&self, window: &Window) -> Result<bool> {
        let asked = Instant::now();
        while self.focused_frame()? != window.frame {
            if asked.elapsed() > Duration::from_secs(2) {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(true)
    }

    /// Whether a click there would reach the window, or a menu of its program's.
    pub fn reaches(&self, window: &Window, (x, y): (i16, i16)) -> Result<bool> {
        let top = self.connection.translate_coordinates(self.root, self.root, x, y)?.reply()?.child;
        let client = |xid: u32| xid & !self.connection.setup().resource_id_mask;
        Ok(top == window.frame || client(top) == client(window.xid))
    }

    pub fn pixels(&self, drawable: u32, part: Rect) -> Result<RgbImage> {
        let (x, y, width, height) =
            (part.left.try_into()?, part.top.try_into()?, part.width.try_into()?, part.height.try_into()?);
        let (image, visual) = Image::get(&self.connection, drawable, x, y, width, height)?;
        let depths = self.connection.setup().roots.iter().flat_map(|screen| &screen.allowed_depths);
        let visual = depths.flat_map(|depth| &depth.visuals).find(|known| known.visual_id == visual);
        let layout = PixelLayout::from_visual_type(*visual.context("its colours are of no known kind")?)?;
        let mut bytes = Vec::with_capacity(usize::from(width) * usize::from(height) * 3);
        for y in 0..height {
            for x in 0..width {
                let (red, green, blue) = layout.decode(image.get_pixel(x, y));
                bytes.extend_from_slice(&[(red >> 8) as u8, (green >> 8) as u8, (blue >> 8) as u8]);
            }
        }
        RgbImage::from_raw(part.width, part.height, bytes).context("its size is wrong")
    }
}
