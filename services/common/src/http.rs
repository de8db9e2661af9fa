//! Outgoing HTTP. A URL that the operator gave is trusted. One that anyone else gave goes through [`Guarded`].

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, Response, redirect};
use url::{Host, Url};

use crate::VERSION;
use crate::settings::Settings;

/// Our name in `User-Agent`, and so in a robots.txt.
pub const PRODUCT: &str = "Toolyard";

/// The special-purpose ranges of IANA's registries. Of IPv6, only what is inside 2000::/3 needs listing.
const NOT_PUBLIC: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
    192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
    2001::/23 2001:db8::/32 2002::/16 3fff::/20";

/// Azure's platform address, which is in a public range.
const WIRE_SERVER: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);

pub fn is_public(address: IpAddr) -> bool {
    static RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| NOT_PUBLIC.split(' ').flat_map(str::parse).collect());
    match address.to_canonical() {
        // NAT64 carries an IPv4 address in its last four bytes.
        IpAddr::V6(v6) if let [0, 0x64, 0xff, 0x9b, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d] = v6.octets() => {
            is_public([a, b, c, d].into())
        }
        IpAddr::V6(v6) if v6.segments()[0] & 0xe000 != 0x2000 => false,
        address => address != WIRE_SERVER && !RANGES.iter().any(|range| range.contains(&address)),
    }
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// HTTPS, or HTTP that does not leave the machine.
pub fn is_secure(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(is_loopback))
}

/// It follows no redirect, and obeys the proxy variables of the environment.
pub fn trusted(settings: &Settings, limit: Duration) -> Result<Client> {
    build(builder(settings, limit)?)
}

fn builder(settings: &Settings, limit: Duration) -> Result<ClientBuilder> {
    let read = |path| anyhow::Ok(Certificate::from_pem_bundle(&std::fs::read(path)?)?);
    let extra = settings.ca_file.as_ref().map(read).transpose().context("TOOLYARD_CA_FILE")?;
    ensure!(extra.as_ref().is_none_or(|found| !found.is_empty()), "TOOLYARD_CA_FILE holds no PEM certificate");
    let contact = settings.contact.as_ref().map(|address| format!(" (mailto:{address})")).unwrap_or_default();
    let builder =
        Client::builder().user_agent(format!("{PRODUCT}/{VERSION}{contact}")).redirect(redirect::Policy::none());
    Ok(builder.timeout(limit).tls_certs_merge(extra.unwrap_or_default()))
}

fn build(builder: ClientBuilder) -> Result<Client> {
    builder.build().context("HTTPS is not available; install the ca-certificates package, or set TOOLYARD_CA_FILE")
}

/// Connects only to public addresses, and to `TOOLYARD_INTERNAL_HOSTS`. The addresses that are checked are the ones
/// that are connected to, so it uses no proxy and follows no redirect.
#[derive(Clone)]
pub struct Guarded {
    client: Client,
    internal_hosts: Arc<[String]>,
}

impl Guarded {
    pub fn new(settings: &Settings, limit: Duration) -> Result<Self> {
        Self::with_resolver(settings, limit, Arc::new(SystemResolver))
    }

    fn with_resolver(settings: &Settings, limit: Duration, resolver: Arc<dyn Resolve>) -> Result<Self> {
        let internal_hosts: Arc<[String]> = settings.internal_hosts.clone().into();
        let guard = PublicOnly { resolver, internal_hosts: internal_hosts.clone() };
        Ok(Self { client: build(builder(settings, limit)?.no_proxy().dns_resolver(guard))?, internal_hosts })
    }

    pub fn get(&self, url: &Url) -> Result<RequestBuilder, NotPublic> {
        self.check(url).map(|()| self.client.get(url.clone()))
    }

    /// All that can be known without a look-up. An address in the URL is never given to the resolver.
    pub fn check(&self, url: &Url) -> Result<(), NotPublic> {
        let may_be_public = match url.host() {
            Some(Host::Ipv4(address)) => is_public(address.into()),
            Some(Host::Ipv6(address)) => is_public(address.into()),
            Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() != Some("localhost"),
            None => false,
        };
        if may_be_public || self.is_internal(url) { Ok(()) } else { Err(NotPublic(bare_host(url).to_owned())) }
    }

    pub fn is_internal(&self, url: &Url) -> bool {
        self.internal_hosts.iter().any(|host| host == bare_host(url))
    }
}

fn bare_host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

/// The same for a name that does not exist, so that it tells nobody which internal names do.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0} has no public address, and is not in TOOLYARD_INTERNAL_HOSTS")]
pub struct NotPublic(String);

struct PublicOnly {
    resolver: Arc<dyn Resolve>,
    internal_hosts: Arc<[String]>,
}

impl Resolve for PublicOnly {
    fn resolve(&self, name: Name) -> Resolving {
        let host = name.as_str().to_owned();
        let resolving = self.resolver.resolve(name);
        if self.internal_hosts.contains(&host) {
            return resolving;
        }
        Box::pin(async move {
            let found: Vec<_> = resolving.await.into_iter().flatten().filter(|found| is_public(found.ip())).collect();
            if found.is_empty() { Err(NotPublic(host).into()) } else { Ok(Box::new(found.into_iter()) as Addrs) }
        })
    }
}

struct SystemResolver;

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found: Vec<SocketAddr> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

/// Sends the request, and reads a successful answer of at most `limit` bytes.
pub async fn fetch(request: RequestBuilder, limit: usize) -> Result<Vec<u8>> {
    let response = send(request).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    body(response, limit).await
}

/// The error is the innermost cause, without the URL, which may hold a secret.
pub async fn send(request: RequestBuilder) -> Result<Response> {
    request.send().await.map_err(innermost)
}

/// A [`NotPublic`] keeps its type.
pub fn innermost(error: reqwest::Error) -> anyhow::Error {
    let error = anyhow!(error.without_url());
    let cause = error.root_cause();
    cause.downcast_ref::<NotPublic>().map_or_else(|| anyhow!(cause.to_string()), |refusal| refusal.clone().into())
}

pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        ensure!(body.len() + chunk.len() <= limit, "the answer is over the limit of {limit} bytes");
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    struct Fake(Vec<IpAddr>);

    impl Resolve for Fake {
        fn resolve(&self, _: Name) -> Resolving {
            let found: Vec<_> = self.0.iter().map(|address| SocketAddr::new(*address, 0)).collect();
            Box::pin(async { Ok(Box::new(found.into_iter()) as Addrs) })
        }
    }

    fn addresses(list: &str) -> Vec<IpAddr> {
        list.split_whitespace().map(|address| address.parse().unwrap()).collect()
    }

    #[tokio::test]
    async fn only_public_addresses_are_handed_to_the_connector() {
        let public = addresses("93.184.216.34 172.32.0.1 2606:4700::1 64:ff9b::808:808");
        let others = addresses(
            "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.169.254 172.31.255.255 192.168.0.1 198.18.0.1 224.0.0.1
             255.255.255.255 168.63.129.16 :: ::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1::1
             2001::1 fc00::1 fd00:ec2::254 fe80::1 ff02::1",
        );
        let guard = PublicOnly { resolver: Arc::new(Fake([&others[..], &public].concat())), internal_hosts: [].into() };
        let found = guard.resolve("mixed.test".parse().unwrap()).await.unwrap();
        assert_eq!(found.map(|found| found.ip()).collect::<Vec<_>>(), public);
        assert!(NOT_PUBLIC.split(' ').all(|range| range.parse::<IpNet>().is_ok()));
    }

    #[tokio::test]
    async fn a_loopback_server_is_reached_only_by_a_name_that_the_operator_listed() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let environment = [("TOOLYARD_INTERNAL_HOSTS", "wiki.test"), ("TOOLYARD_DATA_DIR", "/nonexistent")];
        let environment = BTreeMap::from(environment.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let settings = Settings::load_from(&environment, "/nonexistent".as_ref()).unwrap();
        let resolver = Arc::new(Fake(addresses("127.0.0.1")));
        let guarded = Guarded::with_resolver(&settings, Duration::from_millis(500), resolver).unwrap();
        let get = async |host: &str| fetch(guarded.get(&format!("http://{host}:{port}/").parse()?)?, 100).await;
        for host in ["other.test", "127.0.0.1", "0x7f.1", "2130706433", "[::ffff:127.0.0.1]"] {
            assert!(get(host).await.unwrap_err().to_string().contains("no public address"), "{host}");
            assert!(listener.accept().is_err(), "{host} was connected to");
        }
        assert!(get("wiki.test").await.is_err(), "nothing answers there");
        assert!(listener.accept().is_ok());
    }
}
