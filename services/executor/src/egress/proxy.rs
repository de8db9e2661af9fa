//! The HTTP proxy. `CONNECT` gets a plain tunnel, unless the host has a credential: then TLS ends here, and each
//! request must be for that host.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::rustls::server::Acceptor;
use toolyard_common::settings::{Host, Network};

use super::Passage;
use super::mask::Mask;
use super::rules::{Refusal, Target, Unreached};
use super::swap::{entries_for, swap};
use super::upstream::Upstream;
use crate::backend::ByteStream;

const HELLO_WITHIN: Duration = Duration::from_secs(30);
const TLS_HANDSHAKE: u8 = 0x16;
const MAX_HEAD_BYTES: usize = 128 << 10;

pub(super) type Answer = Response<UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>>;

pub async fn serve(passage: Arc<Passage>, connection: DuplexStream, with_keys: bool) {
    let ([plain, secure], tunnel) =
        ([false, true].map(|tls| Mutex::new(Upstream::new(tls, None))), parking_lot::Mutex::new(None));
    let answer = async |mut request: Request<Incoming>| {
        if let Some(models) = passage.models.as_ref().filter(|_| request.uri().authority().is_none()) {
            return models.relay(&passage.egress, request).await;
        }
        let (is_tunnel, is_plain) = (request.method() == Method::CONNECT, request.uri().scheme_str() == Some("http"));
        let authority =
            request.uri().authority().filter(|_| is_tunnel || is_plain || request.uri().scheme_str() == Some("https"));
        let authority = authority
            .map(|authority| authority.as_str().rsplit('@').next().unwrap_or_default().to_owned())
            .unwrap_or_default();
        let Some((target, host)) =
            Target::parse(&authority, if is_plain { 80 } else { 443 }).zip(HeaderValue::try_from(authority).ok())
        else {
            return said(StatusCode::BAD_REQUEST, "This is the sandbox's proxy. It takes CONNECT, and whole URLs.");
        };
        request.headers_mut().insert(header::HOST, host);
        if with_keys && !is_plain && passage.keys.are_outdated() {
            passage.keys.refresh().await;
        }
        let answer = if is_tunnel {
            passage.rules.connect(&target).await.map(|stream| {
                *tunnel.lock() = Some((hyper::upgrade::on(&mut request), target.clone(), stream));
                Answer::default()
            })
        } else {
            // BusyBox's wget leaves even TLS to its proxy.
            let mut upstream = if is_plain { &plain } else { &secure }.lock().await;
            pass_on(&passage, &target, &mut upstream, request, with_keys && !is_plain).await
        };
        answer.unwrap_or_else(|why| unreached(&passage, &target, why))
    };
    let service = service_fn(|request| async { Ok::<_, Infallible>(answer(request).await) });
    let _ = server().serve_connection(TokioIo::new(connection), service).with_upgrades().await;
    let tunnel: Option<(OnUpgrade, _, _)> = tunnel.lock().take();
    if let Some((upgrade, target, stream)) = tunnel
        && let Ok(sandbox) = upgrade.await
    {
        let _ = carry(&passage, &target, TokioIo::new(sandbox), stream, with_keys).await;
    }
}

fn server() -> http1::Builder {
    let mut server = http1::Builder::new();
    server.preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_HEAD_BYTES);
    server
}

async fn carry(
    passage: &Passage,
    target: &Target,
    sandbox: impl ByteStream + 'static,
    mut host: TcpStream,
    with_keys: bool,
) -> anyhow::Result<()> {
    if with_keys && entries_for(&passage.keys.known(), target).next().is_some() {
        let accepted = passage.egress.authority.acceptor(&target.bare_host())?.accept(sandbox);
        return each_request(
            passage,
            target,
            timeout(HELLO_WITHIN, accepted).await??,
            Upstream::new(true, Some(host)),
            true,
        )
        .await;
    }
    // An allowed host often shares its address with many that are not, so the name inside must be the same.
    let mut sandbox = BufReader::new(sandbox);
    if let (Network::Allowlist, Host::Domain(name)) = (passage.rules.network(), &target.host) {
        if target.port == 80 {
            return each_request(passage, target, sandbox, Upstream::new(false, Some(host)), false).await;
        }
        let is_tls = target.port == 443
            || tokio::select! {
                first = sandbox.fill_buf() => first?.first() == Some(&TLS_HANDSHAKE),
                _ = host.readable() => false,
            };
        if is_tls {
            let (hello, asked_for) = timeout(HELLO_WITHIN, read_hello(&mut sandbox)).await??;
            if !asked_for.is_some_and(|asked| asked.trim_end_matches('.').eq_ignore_ascii_case(name)) {
                passage.refuse(target, &Refusal::Fronting);
                return Ok(());
            }
            host.write_all(&hello).await?;
        }
    }
    Ok(tokio::io::copy_bidirectional_with_sizes(&mut sandbox, &mut host, super::PIECE_BYTES, super::PIECE_BYTES)
        .await
        .map(drop)?)
}

/// The bytes that were read, and the name that they ask for if they are TLS.
async fn read_hello(sandbox: &mut impl ByteStream) -> std::io::Result<(Vec<u8>, Option<String>)> {
    let (mut acceptor, mut bytes, mut given) = (Acceptor::default(), Vec::with_capacity(4096), 0);
    while bytes.len() < MAX_HEAD_BYTES {
        if given == bytes.len() && sandbox.read_buf(&mut bytes).await? == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        }
        given += acceptor.read_tls(&mut &bytes[given..])?;
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => return Ok((bytes, accepted.client_hello().server_name().map(String::from))),
            Err(_) => break,
        }
    }
    Ok((bytes, None))
}

async fn each_request(
    passage: &Passage,
    target: &Target,
    sandbox: impl ByteStream + 'static,
    upstream: Upstream,
    with_keys: bool,
) -> anyhow::Result<()> {
    let upstream = Mutex::new(upstream);
    let service = service_fn(|request| async {
        let answer = pass_on(passage, target, &mut *upstream.lock().await, request, with_keys).await;
        Ok::<_, Infallible>(answer.unwrap_or_else(|why| unreached(passage, target, why)))
    });
    Ok(server().serve_connection(TokioIo::new(sandbox), service).await?)
}

async fn pass_on(
    passage: &Passage,
    target: &Target,
    upstream: &mut Upstream,
    mut request: Request<Incoming>,
    with_keys: bool,
) -> Result<Answer, Unreached> {
    let hosts = request.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
    let mut named = hosts.chain(request.uri().authority().and_then(|authority| authority.as_str().rsplit('@').next()));
    let usual_port = if upstream.uses_tls { 443 } else { 80 };
    let is_for_the_host = request.headers().contains_key(header::HOST)
        && named.all(|host| Target::parse(host, usual_port).as_ref() == Some(target));
    drop(named);
    if !is_for_the_host {
        return Err(Unreached::Refused(Refusal::Fronting));
    }
    // One would send the request back, and the other lead anywhere.
    if [Method::TRACE, Method::CONNECT].contains(request.method()) {
        return Ok(said(StatusCode::METHOD_NOT_ALLOWED, "The sandbox's proxy does not pass this method on."));
    }
    // Also for a request with no placeholder, since the host may have stored an earlier one's header.
    let known = if with_keys { passage.keys.known() } else { Arc::default() };
    let mut secrets: Vec<_> = entries_for(&known, target).map(|entry| entry.secret.clone()).collect();
    if entries_for(&known, target).any(|entry| request.headers().contains_key(entry.header.as_str())) {
        let current = passage.keys.current().await;
        let Some(keyring) =
            current.filter(|keyring| entries_for(keyring, target).all(|entry| !entry.secret.is_empty()))
        else {
            return Ok(said(
                StatusCode::SERVICE_UNAVAILABLE,
                "Toolyard cannot look up your credentials now. Try again shortly.",
            ));
        };
        secrets.extend(entries_for(&keyring, target).flat_map(|entry| swap(request.headers_mut(), entry)));
    }
    if secrets.is_empty() {
        return Ok(upstream.send(passage, target, request).await?.map(|body| body.map_err(Into::into).boxed_unsync()));
    }
    // A secret could not be found in a compressed answer.
    request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Ok(masked(upstream.send(passage, target, request).await?, Mask::new(secrets)))
}

fn masked(answer: Response<Incoming>, mask: Mask) -> Answer {
    let (mut parts, body) = answer.into_parts();
    parts.extensions.remove::<ReasonPhrase>();
    for value in parts.headers.values_mut() {
        let mut bytes = value.as_bytes().to_vec();
        mask.apply(&mut bytes);
        *value = HeaderValue::try_from(bytes).unwrap_or(HeaderValue::from_static(""));
    }
    let pieces = futures::stream::unfold(Some((body.into_data_stream(), mask)), async |state| {
        let (mut body, mut mask) = state?;
        Some(match body.next().await {
            Some(piece) => (piece.map(|piece| Frame::data(mask.push(&piece))), Some((body, mask))),
            None => (Ok(Frame::data(mask.finish())), None),
        })
    });
    Response::from_parts(parts, BodyExt::map_err(StreamBody::new(pieces), Into::into).boxed_unsync())
}

fn unreached(passage: &Passage, target: &Target, why: Unreached) -> Answer {
    match why {
        Unreached::Refused(refusal) => {
            passage.refuse(target, &refusal);
            said(StatusCode::FORBIDDEN, &refusal.explain(target))
        }
        Unreached::Failed(cause) => said(StatusCode::BAD_GATEWAY, &format!("{target} cannot be reached: {cause}.")),
    }
}

/// In the status line too, which is all that some programs show.
fn said(status: StatusCode, text: &str) -> Answer {
    let mut answer = Response::new(Full::from(format!("{text}\n")).map_err(|never| match never {}).boxed_unsync());
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    if let Ok(reason) = ReasonPhrase::try_from(text.to_owned()) {
        answer.extensions_mut().insert(reason);
    }
    answer
}
