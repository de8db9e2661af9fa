//! What a profile may reach. A name is judged before it is looked up, so that a look-up cannot carry data out, and then
//! each address is judged, and only those are connected to.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use toolyard_common::http::is_public;
use toolyard_common::settings::{Host, Network, Profile, host_and_port};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
const MAX_ADDRESSES_TRIED: usize = 4;
const MAX_LOOKUPS: usize = 4;

#[derive(Clone, PartialEq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    pub fn parse(authority: &str, usual_port: u16) -> Option<Self> {
        host_and_port(authority).map(|(host, port)| Self { host, port: port.unwrap_or(usual_port) })
    }

    /// Without the brackets of an IPv6 address.
    pub fn bare_host(&self) -> String {
        self.host.to_string().trim_matches(['[', ']']).to_owned()
    }
}

/// As an allowlist would name it.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if matches!(self.port, 80 | 443) { self.host.fmt(f) } else { write!(f, "{}:{}", self.host, self.port) }
    }
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    NoNetwork,
    NotListed,
    NotPublic,
    /// The request inside the connection is for another host.
    Fronting,
}

impl Refusal {
    pub fn explain(&self, target: &Target) -> String {
        match self {
            Self::NoNetwork => format!("{target} cannot be reached, as this sandbox has no network."),
            Self::NotListed => format!("{target} is not on this profile's allowlist; ask an administrator to add it."),
            Self::NotPublic => {
                format!("{target} has only private addresses; ask an administrator to add one to allow_private.")
            }
            Self::Fronting => format!("A connection to {target} must be for that host, and no other."),
        }
    }
}

pub enum Unreached {
    Refused(Refusal),
    Failed(String),
}

pub struct Rules {
    profile: Profile,
    /// A look-up takes a thread that the whole executor shares, and cannot be cancelled.
    lookups: Arc<Semaphore>,
    /// Once this is cancelled there is no network.
    pub cut_off: CancellationToken,
}

impl Rules {
    pub fn of(profile: &Profile) -> Self {
        Self {
            profile: profile.clone(),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            cut_off: CancellationToken::new(),
        }
    }

    pub fn network(&self) -> Network {
        if self.cut_off.is_cancelled() { Network::None } else { self.profile.network() }
    }

    pub async fn connect(&self, target: &Target) -> Result<TcpStream, Unreached> {
        let (name, lookups) = (target.bare_host(), self.lookups.clone());
        let look_up = async {
            let turn = lookups.acquire_owned().await;
            let found = tokio::task::spawn_blocking(move || ((name, 0).to_socket_addrs(), turn).0).await??;
            Ok(by_turns(found.map(|found| found.ip())))
        };
        let resolve = async || tokio::time::timeout(CONNECT_WITHIN, look_up).await?;
        let mut cause = String::new();
        for address in self.addresses(target, resolve).await?.into_iter().take(MAX_ADDRESSES_TRIED) {
            match tokio::time::timeout(CONNECT_WITHIN, TcpStream::connect((address, target.port))).await {
                Ok(Ok(stream)) => {
                    let _ = stream.set_nodelay(true);
                    return Ok(stream);
                }
                Ok(Err(error)) => cause = error.to_string(),
                Err(_) => cause = "it does not answer".to_owned(),
            }
        }
        Err(Unreached::Failed(cause))
    }

    async fn addresses<Found>(&self, target: &Target, resolve: impl FnOnce() -> Found) -> Result<Vec<IpAddr>, Unreached>
    where
        Found: Future<Output = std::io::Result<Vec<IpAddr>>>,
    {
        let is_listed = self.profile.allowlist().iter().any(|entry| entry.covers(&target.host, target.port));
        match self.network() {
            Network::None => return Err(Unreached::Refused(Refusal::NoNetwork)),
            Network::Allowlist if !is_listed => return Err(Unreached::Refused(Refusal::NotListed)),
            Network::Allowlist | Network::Open => {}
        }
        let is_listed_itself = is_listed && !matches!(target.host, Host::Domain(_));
        let found = resolve().await.map_err(|_| Unreached::Failed("its name cannot be resolved".to_owned()))?;
        let is_allowed = |address: &IpAddr| {
            is_listed_itself
                || self.profile.allow_private.iter().any(|range| range.0.contains(address))
                || (is_public(*address) && !is_this_machines(*address))
        };
        let allowed: Vec<_> = found.iter().map(IpAddr::to_canonical).filter(is_allowed).collect();
        if allowed.is_empty() { Err(Unreached::Refused(Refusal::NotPublic)) } else { Ok(allowed) }
    }
}

/// IPv4 and IPv6 take turns, in case one of the two leads nowhere.
fn by_turns(addresses: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
    let mut counts = [0, 0];
    let mut ranked: Vec<_> = addresses
        .map(|address| {
            counts[usize::from(address.is_ipv6())] += 1;
            (counts[usize::from(address.is_ipv6())], address)
        })
        .collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

/// A worker's own public address leads past its firewall. Connecting a UDP socket sends nothing.
fn is_this_machines(address: IpAddr) -> bool {
    let any: IpAddr = if address.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
    let source = UdpSocket::bind((any, 0))
        .and_then(|socket| socket.connect(SocketAddr::new(address, 9)).and(socket.local_addr()));
    source.is_ok_and(|source| source.ip() == address)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use toolyard_common::settings::ConfigFile;

    use super::*;

    /// The addresses that would be tried, and whether the name was looked up. Nothing is connected to.
    async fn judge(profile: &str, target: &str, resolves_to: &str) -> (Result<String, Refusal>, bool) {
        let file = ConfigFile::parse(&format!("[profiles.p]\nbackend = 'container'\n{profile}"), "t".as_ref()).unwrap();
        let (rules, asked) = (Rules::of(&file.profiles["p"]), Cell::new(false));
        let resolve = async || {
            asked.set(true);
            Ok(resolves_to.split(' ').map(|address| address.parse().unwrap()).collect())
        };
        let judged = match rules.addresses(&Target::parse(target, 443).unwrap(), resolve).await {
            Ok(addresses) => Ok(addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")),
            Err(Unreached::Refused(refusal)) => Err(refusal),
            Err(Unreached::Failed(cause)) => panic!("{cause}"),
        };
        (judged, asked.get())
    }

    #[tokio::test]
    async fn a_name_that_is_not_allowed_is_not_even_looked_up() {
        assert_eq!(judge("", "a.test", "10.0.0.1").await, (Err(Refusal::NoNetwork), false));
        assert_eq!(judge("allow = ['a.test']", "data.a.test", "10.0.0.1").await, (Err(Refusal::NotListed), false));
        assert_eq!(judge("allow = ['a.test']", "a.test:22", "10.0.0.1").await, (Err(Refusal::NotListed), false));
    }

    #[tokio::test]
    async fn private_addresses_need_listing_whatever_name_leads_to_them() {
        let private = "10.1.2.3 127.0.0.1 169.254.169.254 ::ffff:10.2.0.1 fe80::1 fd00:ec2::254";
        for profile in ["network = 'open'", "allow = ['a.test']"] {
            assert_eq!(judge(profile, "a.test", private).await.0, Err(Refusal::NotPublic));
            let listed = format!("{profile}\nallow_private = ['10.2.0.0/16']");
            assert_eq!(judge(&listed, "a.test", private).await.0.as_deref(), Ok("10.2.0.1"));
        }
        assert_eq!(judge("network = 'open'", "0xa.1.2.3", "10.1.2.3").await.0, Err(Refusal::NotPublic));
        assert_eq!(judge("allow = ['10.1.2.3:5432']", "10.1.2.3:5432", "10.1.2.3").await.0.as_deref(), Ok("10.1.2.3"));
        assert!(is_this_machines([127, 0, 0, 1].into()));
    }
}
