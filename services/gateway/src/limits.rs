//! Rate limits. Each replica counts for itself.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

/// With more addresses than this, those that have been quiet are forgotten.
const TIDY_PAST: usize = 10_000;

/// One IPv6 customer has a whole /64.
pub fn customer(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & !u128::from(u64::MAX)).into(),
        address => address,
    }
}

pub struct PerAddress {
    limiter: DefaultKeyedRateLimiter<IpAddr>,
    pub per_minute: NonZeroU32,
}

impl PerAddress {
    pub fn new(per_minute: u32) -> Self {
        let per_minute = NonZeroU32::new(per_minute).unwrap_or(NonZeroU32::MIN);
        Self { limiter: RateLimiter::keyed(Quota::per_minute(per_minute)), per_minute }
    }

    /// The error is how long to wait.
    pub fn check(&self, address: IpAddr) -> Result<(), Duration> {
        if self.limiter.len() > TIDY_PAST {
            self.limiter.retain_recent();
        }
        self.limiter.check_key(&customer(address)).map_err(|early| early.wait_time_from(self.limiter.clock().now()))
    }
}

/// All of a principal's tokens share one allowance.
#[derive(Default)]
pub struct PerPrincipal(Mutex<HashMap<(String, NonZeroU32), DefaultDirectRateLimiter>>);

impl PerPrincipal {
    /// The error is how long to wait.
    pub fn check(&self, principal: &str, per_minute: NonZeroU32) -> Result<(), Duration> {
        let mut limiters = self.0.lock();
        let limiter = limiters
            .entry((principal.to_owned(), per_minute))
            .or_insert_with(|| RateLimiter::direct(Quota::per_minute(per_minute)));
        limiter.check().map_err(|early| early.wait_time_from(limiter.clock().now()))
    }
}
