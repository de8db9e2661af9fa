//! What a response means, whether it is a page's or a provider's.

use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest::header::{AsHeaderName, RETRY_AFTER};
use toolyard_common::http::{NotPublic, innermost};

use crate::status::{self, Miss};

/// How much of an error page is looked through for a challenge.
const ERROR_PAGE_BYTES: usize = 64 << 10;
const CHALLENGE_MARKS: [&str; 6] =
    ["cf_chl_opt", "captcha", "cf-turnstile", "anubis_challenge", "just a moment...", "anomaly-modal"];

const LONGEST_COOL_DOWN: Duration = Duration::from_hours(24);

/// Empty if it is absent or is not plain text.
pub fn header(response: &Response, name: impl AsHeaderName) -> &str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// In seconds or as a date.
pub fn retry_after(response: &Response) -> Option<Duration> {
    let given = header(response, RETRY_AFTER).trim();
    let until = || Some(httpdate::parse_http_date(given).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    given.parse().ok().map(Duration::from_secs).or_else(until).map(bounded)
}

pub fn bounded(cool_down: Duration) -> Duration {
    cool_down.min(LONGEST_COOL_DOWN)
}

/// Of any response but a plain success.
pub async fn refusal(mut response: Response) -> Miss {
    let code = response.status().as_u16();
    let mut is_challenge =
        header(&response, "cf-mitigated") == "challenge" || !header(&response, "x-amzn-waf-action").is_empty();
    if matches!(code, 202 | 403 | 429 | 503) && !is_challenge {
        let mut page = Vec::new();
        while page.len() < ERROR_PAGE_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            page.extend(chunk.to_ascii_lowercase());
        }
        let page = String::from_utf8_lossy(&page);
        is_challenge = CHALLENGE_MARKS.iter().any(|mark| page.contains(mark));
    }
    match code {
        _ if is_challenge => {
            Miss::new(status::CHALLENGE_REQUIRED, format!("HTTP_{code}: it asks for proof of a person or a browser"))
        }
        429 => Miss::new(status::RATE_LIMITED, "WEB_RATE_LIMITED: it answered 429"),
        401 | 402 | 403 | 451 => Miss::new(status::ACCESS_BLOCKED, format!("HTTP_{code}")),
        _ => Miss::new(status::UNAVAILABLE, format!("HTTP_{code}")),
    }
}

pub fn too_slow(limit: Duration) -> Miss {
    Miss::new(status::UNAVAILABLE, format!("WEB_DEADLINE: no whole answer came in {limit:?}"))
}

/// Of a request that got no whole response within `limit`.
pub fn broken(error: reqwest::Error, limit: Duration) -> Miss {
    if error.is_timeout() {
        return too_slow(limit);
    }
    match innermost(error) {
        cause if cause.is::<NotPublic>() => Miss::new(status::INVALID_URL, format!("WEB_PRIVATE_ADDRESS: {cause}")),
        cause => {
            Miss::new(status::UNAVAILABLE, format!("WEB_NETWORK: {}", crate::parse::one_line(&cause.to_string(), 200)))
        }
    }
}
