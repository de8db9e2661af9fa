//! A run's state, its candidates and its sources' text.

use prost::Message;
use toolyard_proto::OwnerId;
use toolyard_proto::v1::{Candidate, Lease, ResearchState};

use super::Store;

/// All that is stored of a run, but the text.
#[derive(Default)]
pub struct Ledger {
    pub state: ResearchState,
    pub candidates: Vec<Candidate>,
}

/// The candidates at `positions` are new or have been tried. `text` is that of the one that has become a source.
#[derive(Default)]
pub struct Change<'a> {
    pub positions: std::ops::Range<usize>,
    pub text: Option<&'a str>,
}

fn decode<M: Message + Default>(bytes: &[u8]) -> sqlx::Result<M> {
    M::decode(bytes).map_err(|error| sqlx::Error::Decode(error.into()))
}

impl Store {
    /// From here on only this lease's writes count.
    pub async fn begin_run(&self, lease: &Lease, owner: OwnerId) -> sqlx::Result<()> {
        let sql = "INSERT INTO research_runs AS run VALUES ($1, $2, $3, '')
                   ON CONFLICT (job) DO UPDATE SET epoch = $3 WHERE run.epoch < $3";
        sqlx::query(sql).bind(lease.job).bind(owner).bind(lease.epoch.cast_signed()).execute(&self.pool).await.map(drop)
    }

    /// One statement, so that the state and the candidates are of the same moment.
    pub async fn ledger(&self, owner: OwnerId, job: i64) -> sqlx::Result<Option<Ledger>> {
        let sql = "SELECT state, ARRAY(SELECT candidate FROM research_candidates WHERE job = $2 ORDER BY position)
                   FROM research_runs WHERE owner = $1 AND job = $2";
        let row = sqlx::query_as::<_, (Vec<u8>, Vec<Vec<u8>>)>(sql).bind(owner).bind(job);
        let Some((state, candidates)) = row.fetch_optional(&self.pool).await? else { return Ok(None) };
        let candidates = candidates.iter().map(|candidate| decode(candidate)).collect::<sqlx::Result<_>>()?;
        Ok(Some(Ledger { state: decode(&state)?, candidates }))
    }

    /// Stores the state and the change together or not at all. False if the run is under another lease.
    pub async fn save(&self, lease: &Lease, ledger: &Ledger, change: &Change<'_>) -> sqlx::Result<bool> {
        let sql = "WITH run AS (UPDATE research_runs SET state = $3 WHERE job = $1 AND epoch = $2 RETURNING job, owner),
                   changed AS (
                       INSERT INTO research_candidates
                       SELECT job, $4 + number - 1, owner, candidate, nullif(source, 0), CASE WHEN source > 0 THEN $7::bytea END
                       FROM run, unnest($5::bytea[], $6::integer[]) WITH ORDINALITY AS given (candidate, source, number)
                       ON CONFLICT (job, position) DO UPDATE
                           SET candidate = excluded.candidate, source = excluded.source, text = excluded.text
                   )
                   SELECT EXISTS (SELECT FROM run)";
        let changed = &ledger.candidates[change.positions.clone()];
        let save = sqlx::query_scalar(sql).bind(lease.job).bind(lease.epoch.cast_signed());
        let save = save.bind(ledger.state.encode_to_vec()).bind((change.positions.start as u64).cast_signed());
        let save = save.bind(changed.iter().map(Message::encode_to_vec).collect::<Vec<_>>());
        let save = save.bind(changed.iter().map(|candidate| candidate.source.cast_signed()).collect::<Vec<_>>());
        save.bind(change.text.map(str::as_bytes)).fetch_one(&self.pool).await
    }

    /// Of the sources from `first` to `last`, in order.
    pub async fn texts(&self, owner: OwnerId, job: i64, first: u32, last: u32) -> sqlx::Result<Vec<String>> {
        let sql = "SELECT text FROM research_candidates WHERE owner = $1 AND job = $2 AND source BETWEEN $3 AND $4 ORDER BY source";
        let query = sqlx::query_scalar(sql).bind(owner).bind(job).bind(first.cast_signed()).bind(last.cast_signed());
        let texts: Vec<Vec<u8>> = query.fetch_all(&self.pool).await?;
        texts
            .into_iter()
            .map(|text| String::from_utf8(text).map_err(|error| sqlx::Error::Decode(error.into())))
            .collect()
    }
}
