//! GitHub's rate limits, and the reserves that are kept in them.

use chrono::{DateTime, TimeDelta, Utc};
use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde_json::Value;
use toolyard_catalog::{Code, Failure, timestamp};
use toolyard_common::settings::bridge::RateLimit;

use super::{Github, Urgency, number};
use crate::store::Limit;

impl Github {
    pub(super) async fn check_limit(&self, account: &str, name: &str, urgency: Urgency) -> Result<(), Failure> {
        let Limit { quota, remaining, resets_at, blocked_until } = self.store.limit(account, name).await?;
        let RateLimit { reserve_ratio, minimum_reserve, emergency_reserve, .. } = self.reserves;
        // A small quota must not be all reserve.
        let reserve = (quota as f64 * reserve_ratio).max(f64::from(minimum_reserve).min(quota as f64 / 2.0));
        let kept = match urgency {
            Urgency::Routine => reserve,
            Urgency::Needed => reserve.min(emergency_reserve.into()),
            Urgency::Final => 0.0,
        };
        let until = if remaining as f64 <= kept { resets_at.max(blocked_until) } else { blocked_until };
        if until > Utc::now() { Err(limited(until)) } else { Ok(()) }
    }

    pub(super) async fn note_limit(
        &self,
        account: &str,
        name: &str,
        status: StatusCode,
        headers: &HeaderMap,
        body: &Value,
    ) -> Result<(), Failure> {
        let [quota, remaining, reset] =
            ["limit", "remaining", "reset"].map(|part| number(headers, &format!("x-ratelimit-{part}")));
        let latest = Utc::now() + TimeDelta::hours(2);
        let resets_at = reset.and_then(|seconds| DateTime::from_timestamp(seconds, 0)).map(|time| time.min(latest));
        if let (Some(quota), Some(remaining), Some(resets_at)) = (quota, remaining, resets_at) {
            // A write's answer must not be lost for this.
            let _ = self.store.set_limit(name, quota, remaining, resets_at).await;
        }
        let says_so = status == StatusCode::TOO_MANY_REQUESTS
            || body["message"].as_str().is_some_and(|said| said.contains("rate limit"));
        let seconds = match (status.as_u16(), number(headers, "retry-after"), resets_at) {
            (403 | 429, Some(seconds), _) => seconds.clamp(1, 7200),
            (403 | 429, None, Some(resets_at)) if remaining == Some(0) => return Err(limited(resets_at)),
            (403 | 429, None, _) if says_so => 60,
            _ => return Ok(()),
        };
        let until = Utc::now() + TimeDelta::seconds(seconds);
        self.store.block(account, until).await?;
        Err(limited(until))
    }
}

fn limited(until: DateTime<Utc>) -> Failure {
    Failure::new(
        Code::RateLimited,
        format!("GitHub's rate limit, or the reserve in it, is reached until {}.", timestamp(until)),
    )
}
