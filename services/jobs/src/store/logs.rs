//! Job logs: pieces of each stream, keyed by their offset in it.

use std::ops::Range;

use toolyard_proto::MAX_LOG_PIECE_BYTES;
use toolyard_proto::v1::LogPiece;

use super::Store;

/// What a job's row says of its two streams.
#[derive(sqlx::FromRow)]
pub struct LogExtent {
    pub(super) log_bytes: Vec<i64>,
    pub(super) gap_start: Vec<i64>,
    pub(super) gap_end: Vec<i64>,
}

pub struct StreamExtent {
    pub total: u64,
    /// The bytes that were dropped between the head and the tail.
    pub gap: Range<u64>,
}

impl LogExtent {
    pub(super) fn empty() -> Self {
        Self { log_bytes: vec![0; 2], gap_start: vec![0; 2], gap_end: vec![0; 2] }
    }

    /// 0 is stdout, 1 is stderr.
    pub fn stream(&self, stream: u8) -> StreamExtent {
        let at = |values: &[i64]| values[usize::from(stream)].cast_unsigned();
        StreamExtent { total: at(&self.log_bytes), gap: at(&self.gap_start)..at(&self.gap_end) }
    }

    /// Takes in what is new in `piece`, and returns those bytes. `None` if something before it is missing, which
    /// the sender must send first.
    pub(super) fn extend<'a>(&mut self, stream: u8, piece: Option<&'a LogPiece>) -> Option<&'a [u8]> {
        let Some(piece) = piece else { return Some(&[]) };
        let (index, StreamExtent { total, gap }) = (usize::from(stream), self.stream(stream));
        let jumps_the_gap = piece.offset == piece.gap_end && piece.gap_start <= total;
        if piece.offset > total && !jumps_the_gap {
            return None;
        }
        if piece.gap_end > gap.end.max(piece.gap_start) {
            (self.gap_start[index], self.gap_end[index]) = (piece.gap_start.cast_signed(), piece.gap_end.cast_signed());
        }
        self.log_bytes[index] = piece.end().max(total).cast_signed();
        Some(piece.data.get(usize::try_from(total.saturating_sub(piece.offset)).ok()?..).unwrap_or_default())
    }
}

impl Store {
    /// The stored bytes in `range`, and the offset of the first. Only a tail that moved on meanwhile, or a job
    /// that was deleted, makes them fewer than asked for.
    pub async fn log_bytes(&self, job: i64, stream: u8, range: Range<u64>) -> sqlx::Result<(u64, Vec<u8>)> {
        let (mut first, mut bytes) = (range.start, Vec::new());
        if range.is_empty() {
            return Ok((first, bytes));
        }
        let sql = "SELECT start, data FROM job_logs
                   WHERE job = $1 AND stream = $2 AND start >= $3 - $5 AND start < $4 AND start + length(data) > $3
                   ORDER BY start";
        let query = sqlx::query_as::<_, (i64, Vec<u8>)>(sql).bind(job).bind(i16::from(stream));
        let query =
            query.bind(range.start.cast_signed()).bind(range.end.cast_signed()).bind(MAX_LOG_PIECE_BYTES as i64);
        for (start, data) in query.fetch_all(&self.pool).await? {
            let start = start.cast_unsigned();
            if start > first + bytes.len() as u64 {
                (first, bytes) = (start, Vec::new());
            }
            let within =
                |offset: u64| usize::try_from(offset.saturating_sub(start)).map_or(data.len(), |at| at.min(data.len()));
            bytes.extend_from_slice(&data[within(range.start)..within(range.end)]);
        }
        Ok((first, bytes))
    }
}
