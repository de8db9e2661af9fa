//! The URL by which clients know this installation. It is the OAuth issuer and the audience of every token.

use std::fmt;

use toolyard_catalog::Toolset;
use toolyard_common::http::is_loopback;
use url::Url;

pub struct Base {
    url: Url,
    /// With no slash at the end.
    text: String,
}

impl Base {
    pub fn new(url: &Url) -> Self {
        Self {
            url: url.clone(),
            text: format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/')),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// What a proxy in front strips. Empty if nothing.
    pub fn path(&self) -> &str {
        self.url.path().trim_end_matches('/')
    }

    pub fn is_https(&self) -> bool {
        self.url.scheme() == "https"
    }

    /// People type `localhost` for a server that calls itself `127.0.0.1`.
    pub fn is_origin_of(&self, other: &Url) -> bool {
        let is_local = |url: &Url| url.host_str().is_some_and(is_loopback);
        let is_twin = is_local(&self.url)
            && is_local(other)
            && (other.scheme(), other.port()) == (self.url.scheme(), self.url.port());
        is_twin || other.origin() == self.url.origin()
    }

    /// The base under the name that a request used for it. Clients compare a resource with the URL that was typed.
    pub fn as_called(&self, host: Option<&http::HeaderValue>) -> String {
        let called = host.and_then(|host| Url::parse(&format!("{}://{}", self.url.scheme(), host.to_str().ok()?)).ok());
        let called = called.filter(|called| self.is_origin_of(called));
        called.map_or_else(
            || self.text.clone(),
            |called| format!("{}{}", called.origin().ascii_serialization(), self.path()),
        )
    }

    /// Whether a resource indicator names one of this installation's MCP endpoints. They are one audience, since a
    /// toolset decides only what is listed.
    pub fn has_resource(&self, resource: &str) -> bool {
        Url::parse(resource).is_ok_and(|url| {
            self.is_origin_of(&url)
                && url.fragment().is_none()
                && url.path().strip_prefix(self.path()).is_some_and(is_mcp_path)
        })
    }
}

impl fmt::Display for Base {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub fn is_mcp_path(path: &str) -> bool {
    let path = path.strip_suffix('/').unwrap_or(path);
    matches!(path, "" | "/mcp") || path.strip_prefix("/mcp/").is_some_and(|name| Toolset::named(name).is_ok())
}
