//! The byte stream: the reader pulls numbered chunks, a few at a time, and asks again for a lost one.
//! The source reads no further ahead than it was asked, so neither side buffers more than the window.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use toolyard_proto::v1::{Chunk, Pull, StreamRef};

use super::link::{Link, inbox_of};
use super::{BusError, Role};
use crate::lifecycle::Backoff;

/// Well under the 1 MiB that NATS allows a message.
const CHUNK_BYTES: usize = 128 << 10;
const WINDOW: usize = 4;
const PULL_AGAIN_AFTER: Duration = Duration::from_secs(3);
/// A reader gives up on a chunk after this long.
const STALL_LIMIT: Duration = Duration::from_secs(15);

type Sources = Arc<Mutex<HashMap<String, mpsc::Sender<(Pull, String)>>>>;

pub(super) struct Streams {
    pub link: Arc<Link>,
    sources: Sources,
    _dispatcher: AbortOnDropHandle<()>,
}

impl Streams {
    pub async fn start(link: Arc<Link>, role: &Role) -> anyhow::Result<Arc<Self>> {
        let mut pulls = link.client.subscribe(format!("{}.stream.{}.*", role.realms(), link.address)).await?;
        let sources = Sources::default();
        let offered = sources.clone();
        let dispatcher = tokio::spawn(async move {
            while let Some(message) = pulls.next().await {
                let source = offered.lock().get(message.subject.as_str()).cloned();
                if let (Some(source), Ok(pull)) = (source, Pull::decode(message.payload.clone())) {
                    let _ = source.try_send((pull, inbox_of(&message).unwrap_or_default()));
                }
            }
        });
        Ok(Arc::new(Self { link, sources, _dispatcher: AbortOnDropHandle::new(dispatcher) }))
    }

    /// Serves `source` to one reader in `realm` until the offer is dropped.
    pub fn offer(&self, realm: &str, source: impl Stream<Item = Bytes> + Send + 'static) -> Offer {
        let subject = format!("{realm}.stream.{}.{}", self.link.address, uuid::Uuid::new_v4().simple());
        let (sender, mut pulls) = mpsc::channel::<(Pull, String)>(WINDOW * 4);
        self.sources.lock().insert(subject.clone(), sender);
        let (pulled, activity) = watch::channel(());
        let link = self.link.clone();
        let server = tokio::spawn(async move {
            let mut window = Window::over(source.boxed());
            while let Some((pull, inbox)) = pulls.recv().await.filter(|(pull, _)| !pull.close) {
                pulled.send_replace(());
                if let Some(chunk) = window.chunk(&pull).await.filter(|_| !inbox.is_empty()) {
                    link.publish(inbox, chunk.encode_to_vec().into()).await;
                }
            }
        });
        Offer { subject, sources: self.sources.clone(), activity, _server: AbortOnDropHandle::new(server) }
    }

    pub fn open(
        &self,
        realm: &str,
        reference: StreamRef,
    ) -> Result<impl Stream<Item = Result<Bytes, BusError>> + Send + use<>, BusError> {
        if !reference.subject.strip_prefix(realm).is_some_and(|rest| rest.starts_with(".stream.")) {
            return Err(BusError::Malformed("its stream lies outside its realm"));
        }
        let reader = Arc::new(Reader { link: self.link.clone(), subject: reference.subject, received: 0.into() });
        let puller = reader.clone();
        let chunks = futures::stream::iter(0..).map(move |index| puller.clone().pull(index)).buffered(WINDOW);
        Ok(chunks
            .inspect_ok(move |_| _ = reader.received.fetch_add(1, Ordering::Relaxed))
            .try_take_while(|chunk| std::future::ready(Ok(!chunk.end)))
            .map_ok(|chunk| chunk.data))
    }
}

pub struct Offer {
    subject: String,
    sources: Sources,
    activity: watch::Receiver<()>,
    _server: AbortOnDropHandle<()>,
}

impl Offer {
    pub fn reference(&self) -> StreamRef {
        StreamRef { subject: self.subject.clone() }
    }

    /// Returns when the reader has finished, or has not pulled for `patience`.
    pub async fn until_closed(mut self, patience: Duration) {
        while let Ok(Ok(())) = tokio::time::timeout(patience, self.activity.changed()).await {}
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.sources.lock().remove(&self.subject);
    }
}

/// The chunks that the reader may still ask for.
struct Window {
    source: futures::stream::Fuse<BoxStream<'static, Bytes>>,
    unsplit: Bytes,
    first: u64,
    chunks: VecDeque<Bytes>,
}

impl Window {
    fn over(source: BoxStream<'static, Bytes>) -> Self {
        Self { source: source.fuse(), unsplit: Bytes::new(), first: 0, chunks: VecDeque::new() }
    }

    /// `None` for a pull that is stale or outside the window.
    async fn chunk(&mut self, pull: &Pull) -> Option<Chunk> {
        while self.first < pull.received && self.chunks.pop_front().is_some() {
            self.first += 1;
        }
        let position = usize::try_from(pull.index.checked_sub(self.first)?).ok().filter(|ahead| *ahead <= WINDOW)?;
        while self.chunks.len() <= position {
            if self.unsplit.is_empty() {
                match self.source.next().await {
                    Some(bytes) => self.unsplit = bytes,
                    None => return Some(Chunk { data: Bytes::new(), end: true }),
                }
            }
            self.chunks.push_back(self.unsplit.split_to(self.unsplit.len().min(CHUNK_BYTES)));
        }
        Some(Chunk { data: self.chunks[position].clone(), end: false })
    }
}

struct Reader {
    link: Arc<Link>,
    subject: String,
    received: AtomicU64,
}

impl Reader {
    async fn pull(self: Arc<Self>, index: u64) -> Result<Chunk, BusError> {
        let attempts = async {
            let mut backoff = Backoff::up_to(Duration::from_millis(500));
            loop {
                let pull = Pull { index, received: self.received.load(Ordering::Relaxed), close: false };
                if let Ok(mut replies) = self.link.send(self.subject.clone(), pull.encode_to_vec().into()).await
                    && let Ok(reply) = replies.next(PULL_AGAIN_AFTER).await
                {
                    return Chunk::decode(reply).map_err(|_| BusError::Malformed("it is not a chunk"));
                }
                backoff.pause().await;
            }
        };
        tokio::time::timeout(STALL_LIMIT, attempts).await.unwrap_or(Err(BusError::Lost))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let (link, subject) = (self.link.clone(), std::mem::take(&mut self.subject));
        let close = Pull { close: true, ..Pull::default() }.encode_to_vec().into();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { link.publish(subject, close).await });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pull(index: u64, received: u64) -> Pull {
        Pull { index, received, close: false }
    }

    #[tokio::test]
    async fn a_lost_or_reordered_pull_gets_the_same_chunk() {
        let body: Bytes = (0..CHUNK_BYTES * 2 + 5).map(|n| u8::try_from(n % 251).unwrap()).collect();
        let mut window = Window::over(futures::stream::iter([body.clone()]).boxed());
        assert_eq!(window.chunk(&pull(2, 0)).await.unwrap().data, body[CHUNK_BYTES * 2..]);
        assert_eq!(window.chunk(&pull(0, 0)).await.unwrap().data, body[..CHUNK_BYTES]);
        assert_eq!(window.chunk(&pull(0, 0)).await.unwrap().data, body[..CHUNK_BYTES]);
        assert!(window.chunk(&pull(3, 1)).await.unwrap().end);
        assert!(window.chunk(&pull(0, 0)).await.is_none(), "an acknowledged chunk is dropped");
    }

    #[tokio::test]
    async fn a_reader_cannot_make_an_endless_source_run_ahead() {
        let mut window = Window::over(futures::stream::repeat(Bytes::from_static(b"x")).boxed());
        assert!(window.chunk(&pull(1_000_000, 0)).await.is_none());
        for index in 0..100 {
            assert!(window.chunk(&pull(index + 3, index)).await.is_some());
            assert!(window.chunks.len() <= WINDOW + 1);
        }
    }
}
