//! What a terminal shows: its screen, and the output that nobody has read yet.

use std::collections::VecDeque;
use std::num::NonZeroU16;

use tokio::time::Instant;
use vt100::{Parser, Screen};

const MAX_UNREAD_BYTES: usize = 64 << 10;

pub struct Display {
    parser: Parser<Answers>,
    unread: VecDeque<u8>,
    /// Of all output so far.
    pub total_bytes: u64,
    read_bytes: u64,
    pub last_output: Instant,
}

/// Programs that ask a terminal something wait for its answer.
#[derive(Default)]
struct Answers(String);

impl vt100::Callbacks for Answers {
    fn unhandled_csi(&mut self, screen: &mut Screen, prefix: Option<u8>, _: Option<u8>, params: &[&[u16]], kind: char) {
        let (row, col) = screen.cursor_position();
        match (prefix, params.first().copied().unwrap_or_default(), kind) {
            (None, [6], 'n') => self.0.push_str(&format!("\x1b[{};{}R", row + 1, col + 1)),
            (None, [5], 'n') => self.0.push_str("\x1b[0n"),
            (None, [] | [0], 'c') => self.0.push_str("\x1b[?1;2c"),
            _ => {}
        }
    }
}

impl Display {
    pub fn new(rows: u16, cols: u16) -> Self {
        let parser = Parser::new_with_callbacks(at_least_one(rows), at_least_one(cols), 0, Answers::default());
        Self { parser, unread: VecDeque::new(), total_bytes: 0, read_bytes: 0, last_output: Instant::now() }
    }

    /// Returns what to answer the program.
    pub fn show(&mut self, output: &[u8]) -> String {
        let was_full_screen = self.screen().alternate_screen();
        self.parser.process(output);
        self.unread.extend(output);
        self.unread.drain(..self.unread.len().saturating_sub(MAX_UNREAD_BYTES));
        (self.total_bytes, self.last_output) = (self.total_bytes + output.len() as u64, Instant::now());
        // What a full-screen program drew is no lines of text, and went with its screen.
        if was_full_screen || self.screen().alternate_screen() {
            let end = memchr::memmem::rfind(output, b"\x1b[?1049l").filter(|_| !self.screen().alternate_screen());
            let after = end.map_or(&[][..], |end| &output[end..]);
            self.unread = after.iter().copied().collect();
            self.read_bytes = self.total_bytes - after.len() as u64;
        }
        std::mem::take(&mut self.parser.callbacks_mut().0)
    }

    pub fn screen(&self) -> &Screen {
        self.parser.screen()
    }

    /// The unread output that came after the first `skipped` bytes, as the text that it leaves on each line.
    pub fn output_after(&mut self, skipped: u64) -> String {
        let wanted = usize::try_from(self.total_bytes - skipped).unwrap_or(usize::MAX);
        let (cols, unread) = (self.screen().size().1, self.unread.make_contiguous());
        let unread = &unread[unread.len().saturating_sub(wanted)..];
        let unread = &unread[toolyard_catalog::text::unfinished_start(unread)..];
        let whole = unread.len() - toolyard_catalog::text::unfinished_end(unread);
        unread[..whole].split(|byte| *byte == b'\n').map(|line| text_of(line, cols)).collect::<Vec<_>>().join("\n")
    }

    /// Returns how many bytes were dropped unread.
    pub fn mark_read(&mut self) -> u64 {
        let dropped = self.total_bytes - self.read_bytes - self.unread.len() as u64;
        // The start of a character waits for its rest.
        let kept = toolyard_catalog::text::unfinished_end(self.unread.make_contiguous());
        self.unread.drain(..self.unread.len() - kept);
        self.read_bytes = self.total_bytes - kept as u64;
        dropped
    }
}

fn text_of(line: &[u8], cols: NonZeroU16) -> String {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    if !line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t') {
        return String::from_utf8_lossy(line).into_owned();
    }
    // A tab takes up to eight cells.
    let cells = line.len() + memchr::memchr_iter(b'\t', line).count() * 7;
    let rows = u16::try_from(cells / usize::from(cols.get()) + 2).unwrap_or(u16::MAX);
    let mut alone = Parser::new(at_least_one(rows), cols, 0);
    alone.process(line);
    alone.screen().contents()
}

fn at_least_one(count: u16) -> NonZeroU16 {
    NonZeroU16::new(count).unwrap_or(NonZeroU16::MIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_what_each_line_was_left_as() {
        let mut display = Display::new(5, 20);
        display
            .show(format!("10%\r99%\r\x1b[Kdone\r\n\x1b[31m{}\x1b[0m\r\nab\x08c\r\n>>> ", "x".repeat(200)).as_bytes());
        assert_eq!(display.output_after(0), format!("done\n{}\nac\n>>> ", "x".repeat(200)));
        assert_eq!(display.show(b"\x1b[6n\xC3"), "\x1b[5;5R");
        assert_eq!(display.mark_read(), 0);
        display.show(b"\xA9");
        assert_eq!(display.output_after(0), "é");
        display.show(&[b'y'; MAX_UNREAD_BYTES]);
        assert_eq!(display.mark_read(), 2);
    }
}
