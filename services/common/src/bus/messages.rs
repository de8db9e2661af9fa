//! A stream of messages that arrive as they are made, with pauses of any length between them.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use prost::Message;
use toolyard_proto::v1::StreamRef;

use super::{Bus, BusError, Offer};

/// A source that has nothing to say sends an empty chunk, soon enough that no pull in the window is repeated.
const SAY_NOTHING_AFTER: Duration = Duration::from_millis(500);

impl Bus {
    /// For one reader in `realm`, until the offer is dropped. Each message must fit in a chunk, and an empty one is
    /// not delivered.
    pub fn offer_messages<M: Message + 'static>(
        &self,
        realm: &str,
        messages: impl Stream<Item = M> + Send + 'static,
    ) -> Offer {
        let chunks = futures::stream::unfold(messages.boxed(), async |mut messages| {
            let chunk = match tokio::time::timeout(SAY_NOTHING_AFTER, messages.next()).await {
                Ok(message) => message?.encode_to_vec().into(),
                Err(_) => Bytes::new(),
            };
            Some((chunk, messages))
        });
        self.streams.offer(realm, chunks)
    }

    /// Dropping the stream tells its source.
    pub fn open_messages<M: Message + Default + 'static>(
        &self,
        realm: &str,
        reference: StreamRef,
    ) -> Result<BoxStream<'static, Result<M, BusError>>, BusError> {
        let decode = |chunk: Bytes| {
            let message = (!chunk.is_empty()).then(|| M::decode(chunk)).transpose();
            std::future::ready(message.map_err(|_| BusError::Malformed("a part of it cannot be decoded")))
        };
        Ok(self.streams.open(realm, reference)?.try_filter_map(decode).boxed())
    }
}
