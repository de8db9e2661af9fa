//! Fetching one page: from the cache or the network, through its redirects, to its text.

pub mod response;
mod robots;
mod transfer;
pub mod urls;

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use reqwest::StatusCode;
use reqwest::header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, ETAG, LAST_MODIFIED};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout_at};
use toolyard_common::http::Guarded;
use toolyard_common::settings::Settings;
use toolyard_proto::v1::{Document, Page, ParseRequest};
use toolyard_proto::{millis, unix_ms};
use url::Url;

use self::response::header;
use self::transfer::Transfer;
use crate::metrics;
use crate::parse::{Format, Parsers};
use crate::places::Places;
use crate::status::{self, Miss};
use crate::store::{Cached, Store};

const MAX_REDIRECTS: usize = 10;

/// After decompression.
const MAX_PAGE_BYTES: usize = 4 << 20;
const MAX_PDF_BYTES: usize = 16 << 20;

/// On this replica. A body keeps its place until it is parsed, so these bound the memory.
const TRANSFERS: usize = 48;
const TRANSFERS_OF_AN_OWNER: usize = 32;
const LARGE_BODIES: usize = 6;
const LARGE_BODIES_OF_AN_OWNER: usize = 4;

/// A page is extracted anew after this long even if it has not changed.
const KEEP_TEXT_FOR: Duration = Duration::from_hours(7 * 24);

const MAX_VALIDATOR_BYTES: usize = 200;

pub struct Fetcher {
    pub guard: Guarded,
    settings: Arc<Settings>,
    store: Store,
    parsers: Parsers,
    origins: Places,
    transfers: Places,
    large_bodies: Places,
}

pub struct Wanted {
    pub owner: String,
    pub url: Url,
    pub max_age: Duration,
    pub domains: Vec<String>,
    pub deadline: Instant,
}

enum Problem {
    Miss(Miss),
    /// Ours, and no fault of the page.
    Database(sqlx::Error),
}

impl From<Miss> for Problem {
    fn from(miss: Miss) -> Self {
        Self::Miss(miss)
    }
}

impl From<sqlx::Error> for Problem {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl Fetcher {
    pub fn new(settings: Arc<Settings>, store: Store) -> anyhow::Result<Self> {
        Ok(Self {
            guard: Guarded::new(&settings, settings.page_limit)?,
            parsers: Parsers::new(settings.page_limit),
            origins: Places::one_each(),
            transfers: Places::new(TRANSFERS, TRANSFERS_OF_AN_OWNER),
            large_bodies: Places::new(LARGE_BODIES, LARGE_BODIES_OF_AN_OWNER),
            settings,
            store,
        })
    }

    pub fn close_idle_parsers(&self) {
        self.parsers.close_idle();
    }

    /// The document says what came of it. It has a text if its status is `ok` or `insufficient_text`.
    pub async fn fetch(&self, wanted: &Wanted) -> sqlx::Result<(Document, String)> {
        let (began, mut document) = (Instant::now(), Document { url: wanted.url.to_string(), ..Document::default() });
        let out_of_time = || Miss::new(status::UNAVAILABLE, "WEB_DEADLINE: the time ran out before it was read").into();
        let text = match timeout_at(wanted.deadline, self.find(wanted, &mut document))
            .await
            .unwrap_or_else(|_| Err(out_of_time()))
        {
            Ok(text) => text,
            Err(Problem::Database(error)) => return Err(error),
            Err(Problem::Miss(miss)) => {
                (document.status, document.error) = (miss.status, miss.error);
                String::new()
            }
        };
        document.duration_ms = millis(began.elapsed());
        metrics::PAGES.add([&document.status], 1);
        Ok((document, text))
    }

    async fn find(&self, wanted: &Wanted, document: &mut Document) -> Result<String, Problem> {
        let (mut url, mut redirects) = (wanted.url.clone(), 0);
        let mut cached = self.cached(wanted).await?;
        if let Some((copy, text)) = cached.take_if(|(copy, _)| age(copy.validated_unix_ms) < wanted.max_age) {
            self.admit(&copy.url, wanted)?;
            *document = Document {
                cache_age_seconds: age(copy.validated_unix_ms).as_secs(),
                ..from_cache(copy, "fresh_cache", 0)
            };
            return Ok(text);
        }
        let (transfer, copy) = loop {
            // An origin has one transfer at a time from this replica, and that includes its robots.txt. Only one of
            // an owner's stands in its queue.
            let name = urls::origin(&url);
            let origin = [self.origins.take(&format!("{} {name}", wanted.owner)).await, self.origins.take(&name).await];
            let crawl_delay = self.ask_robots(&url, wanted, document).await?;
            let copy = cached.as_ref().map(|(copy, _)| copy).filter(|copy| copy.url == url.as_str());
            let mut transfer = self.send(&url, wanted, crawl_delay, copy, document).await?;
            let Some(next) = transfer.redirect() else {
                transfer.origin = Some(origin);
                let is_unchanged = copy.is_some() && transfer.response.status() == StatusCode::NOT_MODIFIED;
                break (transfer, cached.filter(|_| is_unchanged));
            };
            (url, redirects) = (self.admit(&next, wanted)?, redirects + 1);
            if redirects > MAX_REDIRECTS {
                return Err(Miss::new(status::UNAVAILABLE, format!("WEB_REDIRECTS: more than {MAX_REDIRECTS}")).into());
            }
            document.url = url.to_string();
        };
        let control = header(&transfer.response, CACHE_CONTROL).to_ascii_lowercase();
        let text = match copy {
            Some((copy, text)) => {
                *document = Document {
                    validated_unix_ms: unix_ms(),
                    ..from_cache(copy, "revalidated", document.request_attempts)
                };
                text
            }
            None => self.read(transfer, wanted, document).await?,
        };
        let may_keep = document.status == status::OK && !control.contains("no-store") && !control.contains("private");
        let page = Page { document: Some(document.clone()), text };
        self.store.cache(Cached::Page, wanted.url.as_str(), may_keep.then(|| page.encode_to_vec()).as_deref()).await?;
        Ok(page.text)
    }

    async fn cached(&self, wanted: &Wanted) -> sqlx::Result<Option<(Document, String)>> {
        let stored = self.store.cached(Cached::Page, wanted.url.as_str(), KEEP_TEXT_FOR).await?;
        let page = stored.and_then(|stored| Page::decode(&stored[..]).ok()).unwrap_or_default();
        Ok(page.document.filter(|copy| age(copy.retrieved_unix_ms) < KEEP_TEXT_FOR).map(|copy| (copy, page.text)))
    }

    /// Where a redirect leads is held to the same rules as what was asked for.
    fn admit(&self, target: &str, wanted: &Wanted) -> Result<Url, Miss> {
        let url = self.checked(target)?;
        if !urls::is_within(&url, &wanted.domains) {
            return Err(Miss::new(status::OUTSIDE_DOMAINS, format!("It leads to {}", urls::origin(&url))));
        }
        Ok(url)
    }

    fn checked(&self, target: &str) -> Result<Url, Miss> {
        urls::allowed(&self.guard, target).map_err(|refusal| {
            Miss::new(status::INVALID_URL, format!("{}: its redirect is refused. {}", refusal.code(), refusal.message))
        })
    }

    async fn read(
        &self,
        mut transfer: Transfer<'_>,
        wanted: &Wanted,
        document: &mut Document,
    ) -> Result<String, Problem> {
        let response = &transfer.response;
        if !matches!(response.status().as_u16(), 200 | 203) {
            return Err(response::refusal(transfer.response).await.into());
        }
        // One that the client has undone is no longer named.
        let coding = header(response, CONTENT_ENCODING).to_ascii_lowercase();
        if ["br", "zstd", "compress", "gzip", "deflate"].iter().any(|name| coding.contains(name)) {
            return Err(
                Miss::new(status::UNSUPPORTED_ENCODING, "It is compressed in a way that was not asked for").into()
            );
        }
        let content_type = header(response, CONTENT_TYPE).to_owned();
        let limit = if matches!(Format::of(&content_type)?, Format::Pdf | Format::Unknown) {
            MAX_PDF_BYTES
        } else {
            MAX_PAGE_BYTES
        };
        [document.etag, document.last_modified] = [ETAG, LAST_MODIFIED].map(|name| {
            Some(header(response, name))
                .filter(|value| value.len() <= MAX_VALIDATOR_BYTES)
                .unwrap_or_default()
                .to_owned()
        });
        let body = transfer.body(limit, &mut document.decoded_bytes).await?;
        if body.len() > limit {
            return Err(
                Miss::new(status::UNAVAILABLE, format!("WEB_BYTE_BUDGET: it has more than {limit} bytes")).into()
            );
        }
        transfer.origin = None;
        (document.retrieved_unix_ms, document.validated_unix_ms) = (unix_ms(), unix_ms());
        (document.cache_status, document.body_sha256) = ("network".to_owned(), hex::encode(Sha256::digest(&body)));
        let request = ParseRequest { url: document.url.clone(), content_type, body: body.into(), is_robots: false };
        let reply = self.parsers.parse(&wanted.owner, &request).await?;
        (document.status, document.error, document.content) = (reply.status, reply.error, reply.content);
        Ok(reply.text)
    }
}

fn age(unix_ms_then: u64) -> Duration {
    Duration::from_millis(unix_ms().saturating_sub(unix_ms_then))
}

fn from_cache(copy: Document, cache_status: &str, request_attempts: u32) -> Document {
    Document { cache_status: cache_status.to_owned(), request_attempts, decoded_bytes: 0, ..copy }
}
