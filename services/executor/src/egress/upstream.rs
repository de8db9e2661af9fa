//! Passes one HTTP request on to its host, over a connection that the next request to that host uses again.

use std::time::Duration;

use http::{HeaderMap, HeaderName, Request, Response, Uri, header};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::task::AbortOnDropHandle;

use super::Passage;
use super::rules::{Target, Unreached};
use crate::backend::ByteStream;

const HANDSHAKE_WITHIN: Duration = Duration::from_secs(15);

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "proxy-connection",
    "proxy-authorization",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
    "expect",
];

type Open = (Target, SendRequest<Incoming>, AbortOnDropHandle<hyper::Result<()>>);

pub struct Upstream {
    pub uses_tls: bool,
    /// Made before the first request came.
    unused: Option<TcpStream>,
    open: Option<Open>,
}

impl Upstream {
    pub fn new(uses_tls: bool, unused: Option<TcpStream>) -> Self {
        Self { uses_tls, unused, open: None }
    }

    pub async fn send(
        &mut self,
        passage: &Passage,
        target: &Target,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Unreached> {
        drop_hop_by_hop(request.headers_mut());
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let mut kept = self.open.take().filter(|(host, ..)| host == target);
        loop {
            let is_reused = kept.is_some();
            let (host, mut sender, task) = match kept.take() {
                Some(open) => open,
                None => self.connect(passage, target).await?,
            };
            let _ = sender.ready().await;
            match sender.try_send_request(request).await {
                Ok(mut response) => {
                    self.open = Some((host, sender, task));
                    drop_hop_by_hop(response.headers_mut());
                    return Ok(response);
                }
                // The host had closed the connection, and none of the request was sent.
                Err(mut error) => match error.take_message().filter(|_| is_reused) {
                    Some(unsent) => request = unsent,
                    None => return Err(Unreached::Failed(error.into_error().to_string())),
                },
            }
        }
    }

    async fn connect(&mut self, passage: &Passage, target: &Target) -> Result<Open, Unreached> {
        let plain = match self.unused.take() {
            Some(stream) => stream,
            None => passage.rules.connect(target).await?,
        };
        let shake_hands = async {
            let stream: Box<dyn ByteStream> = if self.uses_tls {
                Box::new(passage.egress.connector.connect(ServerName::try_from(target.bare_host())?, plain).await?)
            } else {
                Box::new(plain)
            };
            anyhow::Ok(Builder::new().preserve_header_case(true).handshake(TokioIo::new(stream)).await?)
        };
        let shaken = tokio::time::timeout(HANDSHAKE_WITHIN, shake_hands).await.unwrap_or_else(|late| Err(late.into()));
        let (sender, connection) = shaken.map_err(|error| Unreached::Failed(error.to_string()))?;
        Ok((target.clone(), sender, AbortOnDropHandle::new(tokio::spawn(connection))))
    }
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    // Beside an encoding, a length would let two hops disagree on where a message ends.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    HOP_BY_HOP.into_iter().for_each(|name| drop(headers.remove(HeaderName::from_static(name))));
}
