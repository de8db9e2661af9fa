//! A profile's network policy, as it is written.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::Deserialize;
use url::Host;

/// What `@NAME` stands for in an allowlist.
const GROUPS: &[(&str, &str)] = &[
    ("@github", "github.com *.github.com *.githubusercontent.com"),
    (
        "@packages",
        "pypi.org files.pythonhosted.org registry.npmjs.org registry.yarnpkg.com nodejs.org \
         crates.io index.crates.io static.crates.io static.rust-lang.org sh.rustup.rs \
         proxy.golang.org sum.golang.org rubygems.org index.rubygems.org \
         repo.maven.apache.org repo1.maven.org plugins.gradle.org plugins-artifacts.gradle.org \
         services.gradle.org api.nuget.org \
         deb.debian.org security.debian.org archive.ubuntu.com security.ubuntu.com ports.ubuntu.com \
         dl-cdn.alpinelinux.org",
    ),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    #[default]
    None,
    Allowlist,
    Open,
}

/// An entry of an allowlist: `example.com`, `*.example.com`, either with a port, an address, or a group.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Allowed(Vec<Pattern>);

#[derive(Clone, Debug, PartialEq)]
struct Pattern {
    host: Host,
    /// It is the names below the host, and not the host itself.
    is_wildcard: bool,
    /// `None`: 80 and 443.
    port: Option<u16>,
}

impl Allowed {
    pub fn covers(&self, host: &Host, port: u16) -> bool {
        self.0.iter().any(|pattern| {
            let is_named = match (&pattern.host, host) {
                (Host::Domain(parent), Host::Domain(name)) if pattern.is_wildcard => {
                    name.strip_suffix(parent).is_some_and(|start| start.ends_with('.'))
                }
                (listed, host) => listed == host,
            };
            is_named && pattern.port.map_or(matches!(port, 80 | 443), |listed| listed == port)
        })
    }
}

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = |entry: &str| {
            let (host, port) = host_and_port(entry.strip_prefix("*.").unwrap_or(entry))?;
            let is_wildcard = entry.starts_with("*.");
            (!is_wildcard || matches!(host, Host::Domain(_))).then_some(Pattern { host, is_wildcard, port })
        };
        let patterns = match GROUPS.iter().find(|(name, _)| *name == text.trim()) {
            Some((_, hosts)) => hosts.split_whitespace().map(pattern).collect(),
            None => pattern(text.trim()).map(|only| vec![only]),
        };
        let expected = "a host such as example.com, *.example.com or example.com:8443, or @github or @packages";
        patterns.map(Self).ok_or_else(|| expected.to_owned())
    }
}

impl TryFrom<String> for Allowed {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map_err(|expected| format!("expected {expected}, not {text:?}"))
    }
}

/// `HOST` or `HOST:PORT`, in the one spelling by which hosts are compared.
pub fn host_and_port(text: &str) -> Option<(Host, Option<u16>)> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().ok().filter(|port| *port > 0)?)),
        None => (text, None),
    };
    let is_label =
        |label: &str| !label.is_empty() && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c));
    match Host::parse(host.strip_suffix('.').unwrap_or(host)).ok()? {
        Host::Domain(name) if name.len() > 253 || !name.split('.').all(is_label) => None,
        host => Some((host, port)),
    }
}

/// An address, or a range of them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Addresses(pub IpNet);

impl TryFrom<String> for Addresses {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        range.map(Self).map_err(|_| format!("expected an address or a range such as 10.1.0.0/16, not {text:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_covers_what_it_names_and_no_look_alike() {
        let covers = |entry: &str, target: &str| {
            let (host, port) = host_and_port(target).unwrap();
            entry.parse::<Allowed>().unwrap().covers(&host, port.unwrap_or(443))
        };
        for (entry, target) in [
            ("Example.com", "EXAMPLE.com.:80"),
            ("*.example.com", "a.b.example.com"),
            ("example.com:22", "example.com:22"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("192.0.2.1", "0xc0.0.2.1"),
            ("[2001:db8::1]", "[2001:db8:0::1]:443"),
            ("@github", "api.github.com"),
        ] {
            assert!(covers(entry, target), "{entry} {target}");
        }
        for (entry, target) in [
            ("example.com", "a.example.com"),
            ("example.com", "example.com:22"),
            ("example.com:22", "example.com"),
            ("*.example.com", "example.com"),
            ("*.example.com", "badexample.com"),
            ("*.example.com", "a.example.com.evil.test"),
        ] {
            assert!(!covers(entry, target), "{entry} {target}");
        }
        for entry in ["", "*", "a.*.com", "https://example.com", "example.com/x", "example.com:0", "@npm", "*.10.0.0.1"]
        {
            assert!(entry.parse::<Allowed>().is_err(), "{entry}");
        }
        assert!(GROUPS.iter().all(|(name, _)| name.parse::<Allowed>().is_ok()));
    }
}
