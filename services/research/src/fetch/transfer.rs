//! One request to an origin: in its turn, and again if the origin asks for a short wait.

use std::time::Duration;

use reqwest::Response;
use reqwest::header::{ACCEPT, IF_MODIFIED_SINCE, IF_NONE_MATCH, LOCATION};
use tokio::time::Instant;
use toolyard_proto::v1::Document;
use url::Url;

use super::{Fetcher, Problem, Wanted, response, urls};
use crate::places::Place;
use crate::status::{self, Miss};
use crate::store::{Cooling, Patience};

const ACCEPTED: &str =
    "text/html, application/xhtml+xml, text/*;q=0.9, application/pdf;q=0.9, application/json;q=0.9, */*;q=0.1";

/// The longest wait for a turn.
const PATIENCE: Duration = Duration::from_secs(10);

/// After a 429 that names no time.
const COOL_DOWN: Duration = Duration::from_secs(60);
const LONGEST_GAP: Duration = Duration::from_hours(1);

const LARGE_BODY_BYTES: usize = 1 << 20;

pub struct Transfer<'a> {
    pub response: Response,
    /// Held until the body has come.
    pub origin: Option<[Place; 2]>,
    fetcher: &'a Fetcher,
    owner: &'a str,
    large: Option<Place>,
    _place: Place,
}

impl Fetcher {
    /// With a `copy`, the request is conditional. It notes its attempts and the last status in `document`.
    pub(super) async fn send<'a>(
        &'a self,
        url: &Url,
        wanted: &'a Wanted,
        crawl_delay: Duration,
        copy: Option<&Document>,
        document: &mut Document,
    ) -> Result<Transfer<'a>, Problem> {
        let (origin, gap) = (urls::origin(url), crawl_delay.clamp(self.settings.origin_interval, LONGEST_GAP));
        let mut may_repeat = true;
        loop {
            let patience = PATIENCE.min(wanted.deadline.saturating_duration_since(Instant::now()));
            self.store.await_turn(&origin, gap, Patience { queue: patience, cool_down: patience }).await?.map_err(
                |Cooling { seconds, .. }| {
                    document.retry_after_seconds = Some(seconds);
                    Miss::new(
                        status::RATE_LIMITED,
                        format!("WEB_RATE_LIMITED: the site wants no request for {seconds} s"),
                    )
                },
            )?;
            let place = self.transfers.take(&wanted.owner).await;
            let request = self.guard.get(url).map_err(|refusal| Miss::new(status::INVALID_URL, refusal.to_string()))?;
            let validators =
                copy.iter().flat_map(|copy| [(IF_NONE_MATCH, &copy.etag), (IF_MODIFIED_SINCE, &copy.last_modified)]);
            let request = validators
                .filter(|(_, value)| !value.is_empty())
                .fold(request.header(ACCEPT, ACCEPTED), |request, (name, value)| request.header(name, value));
            (document.request_attempts, document.http_status) = (document.request_attempts + 1, None);
            let response = request.send().await.map_err(|error| response::broken(error, self.settings.page_limit))?;
            let code = response.status().as_u16();
            document.http_status = Some(code.into());
            let asked = response::retry_after(&response).filter(|_| matches!(code, 429 | 503));
            let cool_down = asked.or((code == 429).then_some(COOL_DOWN));
            document.retry_after_seconds = cool_down.map(|time| time.as_secs());
            if let Some(time) = cool_down {
                self.store.cool_down(&origin, time, status::RATE_LIMITED).await?;
            }
            if asked.is_none() || !std::mem::take(&mut may_repeat) {
                return Ok(Transfer {
                    response,
                    origin: None,
                    fetcher: self,
                    owner: &wanted.owner,
                    large: None,
                    _place: place,
                });
            }
        }
    }
}

impl Transfer<'_> {
    pub fn redirect(&self) -> Option<String> {
        let is_one = matches!(self.response.status().as_u16(), 301 | 302 | 303 | 307 | 308);
        let location = String::from_utf8_lossy(self.response.headers().get(LOCATION).filter(|_| is_one)?.as_bytes());
        Some(self.response.url().join(&location).ok()?.into())
    }

    /// It stops reading once it has more than `limit`. `counted` has the bytes even if it fails.
    pub async fn body(&mut self, limit: usize, counted: &mut u64) -> Result<Vec<u8>, Miss> {
        let (mut body, time) = (Vec::new(), self.fetcher.settings.page_limit);
        while body.len() <= limit
            && let Some(chunk) = self.response.chunk().await.map_err(|error| response::broken(error, time))?
        {
            *counted += chunk.len() as u64;
            body.extend_from_slice(&chunk);
            if body.len() > LARGE_BODY_BYTES && self.large.is_none() {
                self.large = Some(self.fetcher.large_bodies.take(self.owner).await);
            }
        }
        Ok(body)
    }
}
