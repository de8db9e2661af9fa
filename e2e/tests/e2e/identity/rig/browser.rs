//! As much of a browser as a sign-in takes: cookies, redirects and two forms. It connects only to the ports it is given.

use std::collections::HashMap;

use reqwest::Method;
use toolyard_e2e::Client;
use url::{Position, Url};

use super::{form, header};

pub struct Browser {
    pub ports: Vec<u16>,
    pub cookies: HashMap<String, String>,
    /// Sent with every request.
    pub headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    /// Where the browser is, or where it was sent if that is a place which it does not visit.
    pub url: Url,
    pub body: String,
    pub headers: reqwest::header::HeaderMap,
}

impl Page {
    #[track_caller]
    pub fn param(&self, name: &str) -> String {
        let found = self.url.query_pairs().find(|(given, _)| given == name);
        found.unwrap_or_else(|| panic!("no {name} at {}: {}", self.url, self.text())).1.into_owned()
    }

    /// The page without its style.
    pub fn text(&self) -> &str {
        self.body.split_once("</style>").map_or(&self.body, |(_, text)| text)
    }

    #[track_caller]
    pub fn ticket(&self) -> &str {
        self.field("ticket")
    }

    /// The value of a form's hidden field.
    #[track_caller]
    pub fn field(&self, name: &str) -> &str {
        let found = self.body.split_once(&format!("name=\"{name}\" value=\""));
        let (_, rest) = found.unwrap_or_else(|| panic!("no {name} at {}: {}", self.url, self.text()));
        rest.split('"').next().unwrap()
    }

    /// Asserts that the browser was kept here, and told `why`.
    #[track_caller]
    pub fn refused(&self, status: u16, why: &str) {
        assert!(self.status == status && self.body.contains(why), "{} at {}: {}", self.status, self.url, self.text());
        assert!(!self.body.contains("name=\"ticket\""));
    }
}

impl Browser {
    pub fn new(ports: &[u16]) -> Self {
        Self { ports: ports.to_vec(), cookies: HashMap::new(), headers: Vec::new() }
    }

    pub async fn open(&mut self, url: &str) -> Page {
        self.request(url.parse().unwrap(), None).await
    }

    pub async fn request(&mut self, mut url: Url, mut posted: Option<&[(&str, &str)]>) -> Page {
        for _ in 0..12 {
            assert!(self.visits(&url), "{url} is not one of the test's servers");
            let method = if posted.is_some() { Method::POST } else { Method::GET };
            let mut request = Client::new(url.port().unwrap(), None).bare(method, &url[Position::BeforePath..]);
            if let Some(fields) = posted.take() {
                request = request.header("content-type", "application/x-www-form-urlencoded").body(form(fields));
            }
            let cookies: Vec<_> = self.cookies.iter().map(|(name, value)| format!("{name}={value}")).collect();
            request = self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
            let response = request.header("cookie", cookies.join("; ")).send().await.unwrap();
            for line in response.headers().get_all("set-cookie") {
                let (name, value) = line.to_str().unwrap().split(';').next().unwrap().split_once('=').unwrap();
                self.cookies.insert(name.to_owned(), value.to_owned());
            }
            self.cookies.retain(|_, value| !value.is_empty());
            url = url.join(&header(&response, "location")).unwrap();
            if !response.status().is_redirection() || !self.visits(&url) {
                let (status, headers) = (response.status().as_u16(), response.headers().clone());
                return Page { status, url, headers, body: response.text().await.unwrap() };
            }
        }
        panic!("too many redirects");
    }

    fn visits(&self, url: &Url) -> bool {
        url.host_str() == Some("127.0.0.1") && url.port().is_some_and(|port| self.ports.contains(&port))
    }

    /// Opens `url`, and gives the provider the person's name if it asks.
    pub async fn sign_in(&mut self, url: &str, person: &str) -> Page {
        let page = self.open(url).await;
        if page.body.contains("name=\"login\"") {
            self.request(page.url, Some(&[("login", person)])).await
        } else {
            page
        }
    }

    pub async fn decide(&mut self, consent: &Page, decision: &str) -> Page {
        let fields = [("ticket", consent.ticket()), ("decision", decision)];
        self.request(consent.url.join("/authorize/consent").unwrap(), Some(&fields)).await
    }

    /// Signs in, and allows the client if there is a consent page.
    pub async fn approve(&mut self, url: &str, person: &str) -> Page {
        let page = self.sign_in(url, person).await;
        if page.status == 302 { page } else { self.decide(&page, "allow").await }
    }
}
