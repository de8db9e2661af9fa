//! Job logs: pieces of each stream, keyed by their offset in it.

use std::ops::Range;

use sqlx::PgConnection;
use toolyard_proto::v1::LogPiece;
use toolyard_proto::{MAX_LOG_PIECE_BYTES, OwnerId};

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
    /// 0 is stdout, 1 is stderr.
    pub fn stream(&self, stream: u8) -> StreamExtent {
        let at = |values: &[i64]| values[usize::from(stream)].cast_unsigned();
        StreamExtent { total: at(&self.log_bytes), gap: at(&self.gap_start)..at(&self.gap_end) }
    }

    /// Stores what is new in `piece`. False if something before it is missing, which the sender must send first.
    pub(super) async fn append(
        &mut self,
        connection: &mut PgConnection,
        (job, owner): (i64, OwnerId),
        stream: u8,
        piece: &LogPiece,
    ) -> sqlx::Result<bool> {
        let StreamExtent { total, gap } = self.stream(stream);
        let jumps_the_gap = piece.offset == piece.gap_end && piece.gap_start <= total;
        if piece.offset > total && !jumps_the_gap {
            return Ok(false);
        }
        let (index, start) = (usize::from(stream), piece.offset.max(total));
        if start < piece.end() {
            let new = &piece.data[usize::try_from(start - piece.offset).unwrap_or_default()..];
            let sql = "INSERT INTO job_logs (job, owner, stream, start, data) VALUES ($1, $2, $3, $4, $5)";
            let insert =
                sqlx::query(sql).bind(job).bind(owner).bind(i16::from(stream)).bind(start.cast_signed()).bind(new);
            insert.execute(&mut *connection).await?;
            self.log_bytes[index] = piece.end().cast_signed();
        }
        if piece.gap_end > gap.end.max(piece.gap_start) {
            (self.gap_start[index], self.gap_end[index]) = (piece.gap_start.cast_signed(), piece.gap_end.cast_signed());
            let sql =
                "DELETE FROM job_logs WHERE job = $1 AND stream = $2 AND start >= $3 AND start + length(data) <= $4";
            let delete = sqlx::query(sql)
                .bind(job)
                .bind(i16::from(stream))
                .bind(self.gap_start[index])
                .bind(self.gap_end[index]);
            delete.execute(connection).await?;
        }
        Ok(true)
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
