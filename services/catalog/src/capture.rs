//! A foreground command's stream as its caller gets it: both ends in bounded memory, an exact count of the
//! whole, and the cut to the asked shape.

use std::collections::VecDeque;

use toolyard_proto::v1::{Keep, OutputShape, ShapedOutput};

use crate::text::{prefix, suffix, unfinished_end, units};

pub struct Capture {
    shape: OutputShape,
    /// Bytes kept at each end: enough for `max_chars` of any text.
    room: usize,
    head: Vec<u8>,
    is_head_closed: bool,
    tail: VecDeque<u8>,
    total_bytes: u64,
    counted_units: u64,
    /// The start of a character whose rest has not arrived, which is not counted yet.
    unfinished: Vec<u8>,
}

impl Capture {
    pub fn new(shape: OutputShape) -> Self {
        let room = usize::try_from(shape.max_chars).unwrap_or(0) * 3 + 16;
        Self {
            shape,
            room,
            head: Vec::new(),
            is_head_closed: false,
            tail: VecDeque::new(),
            total_bytes: 0,
            counted_units: 0,
            unfinished: Vec::new(),
        }
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let (head, rest) =
            bytes.split_at(if self.is_head_closed { 0 } else { bytes.len().min(self.room - self.head.len()) });
        self.head.extend_from_slice(head);
        keep_last(&mut self.tail, rest, self.room);
        self.total_bytes += bytes.len() as u64;

        let joined;
        let bytes = if self.unfinished.is_empty() {
            bytes
        } else {
            joined = [&self.unfinished, bytes].concat();
            &joined
        };
        let (whole, unfinished) = bytes.split_at(bytes.len() - unfinished_end(bytes));
        self.counted_units += str::from_utf8(whole).map_or_else(|_| units(&String::from_utf8_lossy(whole)), units);
        self.unfinished = unfinished.to_vec();
    }

    /// Passes over bytes that a log no longer has, counting each as one character.
    pub fn skip(&mut self, bytes: u64) {
        if bytes > 0 {
            self.total_bytes += bytes;
            self.counted_units += bytes + u64::from(!std::mem::take(&mut self.unfinished).is_empty());
            self.tail.clear();
            self.is_head_closed = true;
        }
    }

    /// While the command runs, half a character at the end is held back.
    pub fn shape(mut self, ended: bool) -> ShapedOutput {
        let total_chars = self.counted_units + u64::from(ended && !self.unfinished.is_empty());
        let is_whole = self.total_bytes == (self.head.len() + self.tail.len()) as u64;
        let mut end = if is_whole { std::mem::take(&mut self.head) } else { Vec::new() };
        end.extend(self.tail);
        end.truncate(end.len() - if ended { 0 } else { self.unfinished.len() });
        let (start, end) = (String::from_utf8_lossy(&self.head), String::from_utf8_lossy(&end));

        let OutputShape { max_chars, max_lines, .. } = self.shape;
        let max_lines = usize::try_from(max_lines).ok().filter(|lines| *lines > 0).unwrap_or(usize::MAX);
        let sizes = ShapedOutput { total_chars, total_bytes: self.total_bytes, ..ShapedOutput::default() };
        if is_whole && total_chars <= max_chars && first_lines(&end, max_lines).len() == end.len() {
            return ShapedOutput { text: end.into_owned(), ..sizes };
        }
        let chars = max_chars.saturating_sub(marker(total_chars).len() as u64 + 1);
        let (start_chars, start_lines) = match self.shape.keep() {
            Keep::Head => (chars, max_lines),
            Keep::Tail => (0, 0),
            Keep::BothEnds => (chars / 2, max_lines / 2),
        };
        let start = prefix(first_lines(if is_whole { &end } else { &start }, start_lines), start_chars);
        let end = if is_whole { &end[start.len()..] } else { &end };
        let end = suffix(last_lines(end, max_lines - start_lines), chars - start_chars);
        let dropped_chars = total_chars - units(start) - units(end);
        let gap = if start.is_empty() || start.ends_with('\n') { "" } else { "\n" };
        ShapedOutput { text: format!("{start}{gap}{}{end}", marker(dropped_chars)), dropped_chars, ..sizes }
    }
}

fn marker(dropped: u64) -> String {
    format!("... {dropped} characters left out ...\n")
}

fn first_lines(text: &str, count: usize) -> &str {
    &text[..text.split_inclusive('\n').take(count).map(str::len).sum()]
}

fn last_lines(text: &str, count: usize) -> &str {
    &text[text.len() - text.split_inclusive('\n').rev().take(count).map(str::len).sum::<usize>()..]
}

/// Adds `bytes`, dropping the oldest so that at most `limit` stay.
pub fn keep_last(ring: &mut VecDeque<u8>, bytes: &[u8], limit: usize) {
    let bytes = &bytes[bytes.len().saturating_sub(limit)..];
    ring.drain(..(ring.len() + bytes.len()).saturating_sub(limit));
    ring.extend(bytes);
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn shaped(bytes: &[u8], keep: Keep, max_chars: u64, max_lines: u64, chunk: usize) -> ShapedOutput {
        let mut capture = Capture::new(OutputShape { keep: keep.into(), max_chars, max_lines });
        bytes.chunks(chunk).for_each(|chunk| capture.append(chunk));
        capture.shape(true)
    }

    #[test]
    fn lines_are_cut_as_asked_and_keep_their_endings() {
        let text = b"1\r\n2\r\n3\r\n4\r\n5\r\n";
        let cut = |keep, lines| shaped(text, keep, 1000, lines, 3).text;
        assert_eq!(cut(Keep::Head, 2), "1\r\n2\r\n... 9 characters left out ...\n");
        assert_eq!(cut(Keep::Tail, 2), "... 9 characters left out ...\n4\r\n5\r\n");
        assert_eq!(cut(Keep::BothEnds, 3), "1\r\n... 6 characters left out ...\n4\r\n5\r\n");
        assert_eq!(cut(Keep::Tail, 5).as_bytes(), text);
    }

    #[test]
    fn half_a_character_is_held_back_while_the_command_runs() {
        let mut capture = Capture::new(OutputShape { max_chars: 100, ..OutputShape::default() });
        capture.append(&"a€".as_bytes()[..3]);
        assert_eq!(capture.shape(false).text, "a");
    }

    #[test]
    fn any_output_fits_its_limit_and_accounts_for_every_character() {
        let mut random = StdRng::seed_from_u64(7);
        let pieces: [&[u8]; 8] =
            [b"a", b"\n", b"\r\n", "é".as_bytes(), "€".as_bytes(), "😀".as_bytes(), b"\xFF", b"\xE2\x82"];
        for _ in 0..2000 {
            let alphabet = &pieces[random.random_range(0..8)..];
            let bytes: Vec<u8> = (0..random.random_range(0..900))
                .flat_map(|_| *alphabet.choose(&mut random).unwrap())
                .copied()
                .collect();
            let keep = *[Keep::Head, Keep::Tail, Keep::BothEnds].choose(&mut random).unwrap();
            let max_chars = random.random_range(100..300);
            let output = shaped(&bytes, keep, max_chars, random.random_range(0..4) * 7, random.random_range(1..50));
            let whole = String::from_utf8_lossy(&bytes);
            assert_eq!(output.total_chars, units(&whole));
            assert!(units(&output.text) <= max_chars);
            let Some((start, end)) = output.text.split_once(&marker(output.dropped_chars)) else {
                assert_eq!((output.text.as_str(), output.dropped_chars), (&*whole, 0));
                continue;
            };
            let kept = output.total_chars - output.dropped_chars - units(end);
            assert!(
                whole.starts_with(prefix(start, kept)) && whole.ends_with(end),
                "{whole:?} became {:?}",
                output.text
            );
            assert!(output.dropped_chars > 0 && units(start) - kept <= 1);
        }
    }
}
