//! robots.txt, as RFC 9309 has it: a 4xx allows everything, and a 5xx or no answer forbids it. So does a 429.

use std::time::Duration;

use toolyard_proto::v1::{Document, ParseRequest};
use url::Url;

use super::{Fetcher, Problem, Wanted, response};
use crate::status::{self, Miss};
use crate::store::Cached;

const MAX_BYTES: usize = 512 << 10;
const MAX_REDIRECTS: usize = 5;
const KEEP_FOR: Duration = Duration::from_hours(1);

impl Fetcher {
    /// Fails unless the URL may be fetched. Returns the time that the site wants between requests.
    pub(super) async fn ask_robots(
        &self,
        url: &Url,
        wanted: &Wanted,
        page: &mut Document,
    ) -> Result<Duration, Problem> {
        let mut place = url.clone();
        place.set_path("/robots.txt");
        place.set_query(None);
        let rules = match self.store.cached(Cached::Robots, place.as_str(), KEEP_FOR).await? {
            Some(rules) => rules,
            None => {
                let mut own = Document::default();
                let rules = self.download_robots(place.clone(), wanted, &mut own).await;
                page.retry_after_seconds = own.retry_after_seconds;
                let rules = rules.map_err(of_robots)?;
                self.store.cache(Cached::Robots, place.as_str(), Some(&rules)).await?;
                rules
            }
        };
        if rules.is_empty() {
            return Ok(Duration::ZERO);
        }
        let request =
            ParseRequest { url: url.to_string(), body: rules.into(), is_robots: true, ..ParseRequest::default() };
        match self.parsers.parse(&wanted.owner, &request).await.map_err(|miss| of_robots(miss.into()))? {
            reply if reply.status == status::OK => Ok(Duration::from_millis(reply.crawl_delay_ms)),
            reply => Err(Miss { status: reply.status, error: reply.error }.into()),
        }
    }

    async fn download_robots(
        &self,
        mut url: Url,
        wanted: &Wanted,
        document: &mut Document,
    ) -> Result<Vec<u8>, Problem> {
        for _ in 0..=MAX_REDIRECTS {
            let mut transfer = self.send(&url, wanted, Duration::ZERO, None, document).await?;
            if let Some(next) = transfer.redirect() {
                url = self.checked(&next)?;
                continue;
            }
            return match transfer.response.status().as_u16() {
                200..300 => {
                    let mut rules = transfer.body(MAX_BYTES, &mut 0).await?;
                    // Half of a rule could allow more than the whole.
                    if rules.len() > MAX_BYTES {
                        rules.truncate(rules[..MAX_BYTES].iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
                    }
                    Ok(rules)
                }
                code @ 400..500 if code != 429 => Ok(Vec::new()),
                _ => Err(response::refusal(transfer.response).await.into()),
            };
        }
        Err(Miss::new(status::UNAVAILABLE, format!("WEB_REDIRECTS: more than {MAX_REDIRECTS}")).into())
    }
}

/// A refused address or a cool-down is the whole site's, and is reported as that.
fn of_robots(problem: Problem) -> Problem {
    match problem {
        Problem::Miss(miss) if ![status::INVALID_URL, status::RATE_LIMITED].contains(&miss.status.as_str()) => {
            Miss::new(
                status::ROBOTS_UNAVAILABLE,
                format!("{} (its robots.txt, without which nothing is fetched)", miss.error),
            )
            .into()
        }
        other => other,
    }
}
