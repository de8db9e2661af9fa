//! Which URLs may be fetched, and the one spelling of each.

use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::http::Guarded;
use url::Url;

const MAX_URL_BYTES: usize = 8192;
const TRACKING: [&str; 9] = ["fbclid", "gclid", "dclid", "gbraid", "wbraid", "msclkid", "mc_cid", "mc_eid", "igshid"];

/// Without its fragment. Models leave out the scheme, which then means https.
pub fn allowed(guard: &Guarded, given: &str) -> Result<Url, Failure> {
    let given = given.trim();
    let invalid = |why: &str| Failure::new(Code::WebInvalidUrl, why);
    let is_bare = !given.contains("://") && given.split(['/', ':']).next().is_some_and(|host| host.contains('.'));
    let parsed = if is_bare { Url::parse(&format!("https://{given}")) } else { Url::parse(given) };
    let mut url = parsed.map_err(|error| invalid(&format!("It is not a URL: {error}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(invalid("Only http and https URLs are fetched"));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(invalid("A URL may not hold a user name or a password"));
    }
    guard.check(&url).map_err(|refusal| Failure::new(Code::WebPrivateAddress, refusal.to_string()))?;
    if !matches!(url.port_or_known_default(), Some(80 | 443)) && !guard.is_internal(&url) {
        return Err(invalid("Only the ports 80 and 443 are fetched from"));
    }
    if url.as_str().len() > MAX_URL_BYTES {
        return Err(invalid(&format!("A URL may have {MAX_URL_BYTES} bytes")));
    }
    url.set_fragment(None);
    Ok(url)
}

/// The same, without tracking parameters too. Not for a redirect, whose site may insist on one.
pub fn checked(guard: &Guarded, given: &str) -> Result<Url, Failure> {
    let mut url = allowed(guard, given)?;
    // As text, since encoding the others anew could change what they mean to the server.
    let is_tracking =
        |pair: &&str| pair.starts_with("utm_") || TRACKING.contains(&pair.split('=').next().unwrap_or_default());
    let kept =
        url.query().map(|query| query.split('&').filter(|pair| !is_tracking(pair)).collect::<Vec<_>>().join("&"));
    url.set_query(kept.as_deref().filter(|kept| !kept.is_empty()));
    Ok(url)
}

/// One that is refused fails the call.
pub fn all_checked(guard: &Guarded, urls: &[String]) -> Result<Vec<Url>, Failure> {
    let check = |(index, url): (usize, &String)| {
        checked(guard, url).map_err(|mut failure| {
            failure.message =
                format!("`urls[{index}]`: {}. Nothing was fetched; correct it or leave it out.", failure.message);
            failure.with("request_index", index)
        })
    };
    urls.iter().enumerate().map(check).collect()
}

/// From `example.com`, `*.example.com` or a whole URL.
pub fn domains(given: &[String]) -> Result<Vec<String>, Failure> {
    let domain = |given: &String| {
        let name = given.trim().trim_start_matches("site:").trim_start_matches(['*', '.']);
        let url = Url::parse(&if name.contains("://") { name.to_owned() } else { format!("https://{name}") }).ok();
        let host = url.as_ref().filter(|url| url.path() == "/").and_then(Url::host_str);
        host.map(|host| host.trim_end_matches('.').to_owned()).ok_or_else(|| {
            Failure::invalid(format!("`domains` must hold names such as example.com, not {:?}.", excerpt(given, 80)))
        })
    };
    given.iter().map(domain).collect()
}

/// No domains means any.
pub fn is_within(url: &Url, domains: &[String]) -> bool {
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    let has = |domain: &String| host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    domains.is_empty() || domains.iter().any(has)
}

pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}
