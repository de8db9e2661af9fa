//! One stream of a job's log. It is complete up to its cap. Past the cap it keeps the head, in a file, and the
//! tail, in memory, so a flood costs neither more disk nor more memory.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use toolyard_catalog::capture::keep_last;
use toolyard_proto::v1::LogPiece;
use toolyard_proto::{MAX_LOG_PIECE_BYTES, MAX_LOG_TAIL_BYTES};

use crate::sys;

/// A foreground command's log reaches the disk only past this, so most commands create no file.
const FOREGROUND_BUFFER_BYTES: usize = 64 << 10;

/// With this much that the disk will not take, the head ends early.
const MAX_UNWRITTEN_BYTES: usize = 1 << 20;

/// A file that holds disk space back, so that a job that fills the disk can still say what happened.
#[derive(Clone, Default)]
pub struct Reserve(pub PathBuf);

impl Reserve {
    pub fn spend_if_needed<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match write() {
            Err(error) if error.kind() == io::ErrorKind::StorageFull && fs::remove_file(&self.0).is_ok() => write(),
            written => written,
        }
    }
}

pub struct Log {
    path: PathBuf,
    reserve: Reserve,
    file: Option<File>,
    /// The head is the file's first `written` bytes, then `buffer`.
    written: u64,
    buffer: Vec<u8>,
    buffer_limit: usize,
    head_limit: u64,
    tail: VecDeque<u8>,
    tail_limit: usize,
    total: u64,
}

impl Log {
    pub fn new(path: PathBuf, cap: u64, reserve: Reserve) -> Self {
        let tail_limit = usize::try_from(cap / 2).map_or(MAX_LOG_TAIL_BYTES, |half| half.min(MAX_LOG_TAIL_BYTES));
        Self {
            path,
            reserve,
            file: None,
            written: 0,
            buffer: Vec::new(),
            buffer_limit: FOREGROUND_BUFFER_BYTES,
            head_limit: cap - tail_limit as u64,
            tail: VecDeque::new(),
            tail_limit,
            total: 0,
        }
    }

    /// What an earlier runner left, and whether that is all that it kept.
    pub fn recover(path: PathBuf, tail: Option<LogPiece>) -> (Self, bool) {
        let file = File::open(&path).ok();
        let written = file.as_ref().and_then(|file| file.metadata().ok()).map_or(0, |metadata| metadata.len());
        let mut log = Self { file, written, total: written, ..Self::new(path, 0, Reserve::default()) };
        let Some(tail) = tail.filter(|tail| tail.gap_start == written) else { return (log, false) };
        (log.total, log.tail) = (tail.end(), tail.data.to_vec().into());
        (log, true)
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let room = usize::try_from(self.head_limit - self.head_len()).unwrap_or(usize::MAX);
        let (head, rest) = bytes.split_at(bytes.len().min(room));
        self.buffer.extend_from_slice(head);
        if !head.is_empty() && self.buffer.len() > self.buffer_limit {
            self.flush();
        }
        keep_last(&mut self.tail, rest, self.tail_limit);
        self.total += bytes.len() as u64;
    }

    pub fn keep_on_disk(&mut self) {
        self.buffer_limit = 0;
        if !self.buffer.is_empty() {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if self.file.is_none() {
            let create = || File::options().read(true).write(true).create(true).truncate(true).open(&self.path);
            self.file = self.reserve.spend_if_needed(create).ok();
        }
        let write = |file| self.reserve.spend_if_needed(|| sys::write_all_at(file, &self.buffer, self.written));
        if self.file.as_ref().is_some_and(|file| write(file).is_ok()) {
            self.written += self.buffer.len() as u64;
            self.buffer.clear();
        } else if self.buffer.len() > MAX_UNWRITTEN_BYTES {
            self.head_limit = self.head_len();
        }
    }

    /// False in the tail, which is handed over at a steady pace however fast it changes.
    pub fn has_full_piece(&self, offset: u64) -> bool {
        self.head_len().saturating_sub(offset) >= MAX_LOG_PIECE_BYTES as u64
    }

    /// The next bytes that are kept, at `offset` or, if that lies in the gap, after it.
    pub fn piece(&self, offset: u64) -> io::Result<LogPiece> {
        let span = |from: u64, to: u64| usize::try_from(to.saturating_sub(from)).unwrap_or(usize::MAX);
        let data: Vec<u8> = match &self.file {
            Some(file) if offset < self.written => {
                let mut data = vec![0; span(offset, self.written).min(MAX_LOG_PIECE_BYTES)];
                sys::read_exact_at(file, &mut data, offset)?;
                data
            }
            _ if offset < self.head_len() => {
                self.buffer[span(self.written, offset)..].iter().take(MAX_LOG_PIECE_BYTES).copied().collect()
            }
            _ => {
                let tail = self.tail();
                let from = span(tail.offset, offset).min(tail.data.len());
                let data = tail.data.slice(from..tail.data.len().min(from + MAX_LOG_PIECE_BYTES));
                return Ok(LogPiece { offset: offset.max(tail.offset), data, ..tail });
            }
        };
        Ok(LogPiece { offset, data: data.into(), ..LogPiece::default() })
    }

    pub fn tail(&self) -> LogPiece {
        let offset = self.total - self.tail.len() as u64;
        let (front, back) = self.tail.as_slices();
        LogPiece { offset, data: [front, back].concat().into(), gap_start: self.head_len(), gap_end: offset }
    }

    pub fn delete(&self) {
        if self.file.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }

    fn head_len(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect(log: &Log) -> (Vec<u8>, u64) {
        let (mut bytes, mut offset, mut dropped) = (Vec::new(), 0, 0);
        while offset < log.total() {
            let piece = log.piece(offset).unwrap();
            bytes.extend_from_slice(&piece.data);
            (offset, dropped) = (piece.end(), piece.gap_end - piece.gap_start);
        }
        (bytes, dropped)
    }

    fn numbered(length: usize) -> Vec<u8> {
        (0..length).map(|n| u8::try_from(n % 251).unwrap()).collect()
    }

    #[test]
    fn it_is_complete_up_to_the_cap_and_counts_what_it_drops_past_it() {
        let folder = tempfile::tempdir().unwrap();
        for (length, dropped) in [(0, 0), (599_999, 0), (600_000, 0), (600_001, 1), (2_000_000, 1_400_000)] {
            let (path, written) = (folder.path().join(length.to_string()), numbered(length));
            let mut log = Log::new(path.clone(), 600_000, Reserve::default());
            written.chunks(7001).for_each(|chunk| log.append(chunk));
            let kept =
                if dropped == 0 { written } else { [&written[..300_000], &written[length - 300_000..]].concat() };
            assert!(collect(&log) == (kept.clone(), dropped), "{length}");
            log.keep_on_disk();
            let (recovered, whole) = Log::recover(path, Some(log.tail()));
            assert!(whole && collect(&recovered) == (kept, dropped), "{length}, recovered");
        }
    }

    #[test]
    fn a_disk_that_takes_nothing_shortens_the_head_and_keeps_the_tail() {
        let written = numbered(5_000_000);
        let mut log = Log::new("/no/such/folder/log".into(), 1 << 30, Reserve::default());
        written.chunks(65536).for_each(|chunk| log.append(chunk));
        let (kept, dropped) = collect(&log);
        assert_eq!(kept.len() as u64 + dropped, 5_000_000);
        assert!(kept.len() < 3 << 20 && kept.starts_with(&written[..1 << 20]) && kept.ends_with(&written[4_000_000..]));
    }
}
