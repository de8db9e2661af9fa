//! What models have been asked, and what that cost.

use super::{Store, Stored, failure, signed};

/// A reservation lapses unless its meter reports within this time.
const HOLD_SECONDS: i32 = 30;

pub struct Ask<'a> {
    pub token_hash: &'a [u8],
    pub site: &'a str,
    pub sandbox: &'a str,
    pub most_input: u64,
    pub likely_input: u64,
    pub least_output: u64,
    pub wanted_output: u64,
    pub daily_budget: u64,
}

pub enum Verdict {
    Granted {
        request: i64,
        model: String,
        max_output: u64,
    },
    /// It fits only if requests in progress cost less than they have reserved.
    Wait,
    TaskIsSpent,
    OwnerIsSpent,
    UnknownToken,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    /// With the next two.
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub output: u64,
    pub are_estimated: bool,
}

#[derive(sqlx::FromRow, serde::Serialize)]
pub struct Usage {
    pub requests: i64,
    pub input_tokens: i64,
    pub output_tokens: i64,
    pub errors: i64,
    pub last_error: String,
    pub cache_read_input_tokens: i64,
    pub cache_creation_input_tokens: i64,
    pub estimated_requests: i64,
    #[serde(skip)]
    pub in_progress: i64,
    #[serde(skip)]
    pub ends_in_error: bool,
    #[serde(skip)]
    pub spent_budget: Option<String>,
}

impl Store {
    pub async fn knows_token(&self, hash: &[u8], site: &str, sandbox: &str) -> Stored<bool> {
        let sql = "SELECT EXISTS (SELECT FROM repo_tasks WHERE token_hash = $1 AND site = $2 AND sandbox = $3)";
        sqlx::query_scalar(sql).bind(hash).bind(site).bind(sandbox).fetch_one(&self.pool).await.map_err(failure)
    }

    pub async fn reserve(&self, ask: &Ask<'_>) -> Stored<Verdict> {
        let sql = "SELECT verdict, model, request, max_output
                   FROM reserve_tokens($1, $2, $3, $4, $5, $6, $7, $8, $9 * interval '1 second')";
        let query = sqlx::query_as(sql).bind(ask.token_hash).bind(ask.site).bind(ask.sandbox);
        let amounts = [ask.most_input, ask.likely_input, ask.least_output, ask.wanted_output, ask.daily_budget];
        let query = amounts.into_iter().fold(query, |query, amount| query.bind(signed(amount))).bind(HOLD_SECONDS);
        let (verdict, model, request, max_output): (String, Option<String>, Option<i64>, Option<i64>) =
            query.fetch_one(&self.pool).await.map_err(failure)?;
        Ok(match (verdict.as_str(), model.zip(request).zip(max_output)) {
            (_, Some(((model, request), most))) => {
                Verdict::Granted { request, model, max_output: most.cast_unsigned() }
            }
            ("wait", _) => Verdict::Wait,
            ("task", _) => Verdict::TaskIsSpent,
            ("owner", _) => Verdict::OwnerIsSpent,
            _ => Verdict::UnknownToken,
        })
    }

    /// Renews the reservation or, with `is_over`, gives it up. False if the task's token has died.
    pub async fn meter(&self, request: i64, tokens: Tokens, is_over: bool, error: Option<&str>) -> Stored<bool> {
        let sql = "UPDATE model_requests SET input = $2, cache_read = $3, cache_write = $4, output = $5, estimated = $6,
                       held_until = CASE WHEN NOT $7 THEN now() + $9 * interval '1 second' END, error = $8
                   WHERE id = $1 RETURNING EXISTS (SELECT FROM repo_tasks t WHERE t.id = task AND token_hash IS NOT NULL)";
        let amounts = [tokens.input, tokens.cache_read, tokens.cache_write, tokens.output];
        let update = amounts.into_iter().fold(sqlx::query_scalar(sql).bind(request), |query, n| query.bind(signed(n)));
        let update = update.bind(tokens.are_estimated).bind(is_over).bind(error.map(|error| error.replace('\0', "")));
        Ok(update.bind(HOLD_SECONDS).fetch_optional(&self.pool).await.map_err(failure)?.unwrap_or(false))
    }

    pub async fn usage(&self, task: &str) -> Stored<Usage> {
        let sql = "SELECT count(*) AS requests, coalesce(sum(input), 0)::bigint AS input_tokens,
                       coalesce(sum(output), 0)::bigint AS output_tokens, count(error) AS errors,
                       coalesce((array_agg(error ORDER BY id DESC) FILTER (WHERE error IS NOT NULL))[1], '') AS last_error,
                       coalesce(sum(cache_read), 0)::bigint AS cache_read_input_tokens,
                       coalesce(sum(cache_write), 0)::bigint AS cache_creation_input_tokens,
                       count(*) FILTER (WHERE estimated) AS estimated_requests,
                       count(*) FILTER (WHERE held_until > now()) AS in_progress,
                       coalesce(max(id) = max(id) FILTER (WHERE error IS NOT NULL), false) AS ends_in_error,
                       (SELECT spent_budget FROM repo_tasks WHERE id = $1) AS spent_budget
                   FROM model_requests WHERE task = $1";
        sqlx::query_as(sql).bind(task).fetch_one(&self.pool).await.map_err(failure)
    }
}
