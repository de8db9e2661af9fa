//! The listening side of the bus.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::{Instant, interval_at};
use toolyard_proto::SiteId;
use toolyard_proto::subjects::{self, Subject};
use toolyard_proto::v1::frame::Content;
use toolyard_proto::v1::{Empty, Fault, Frame};

use super::link::inbox_of;
use super::{Bus, BusError, WORKING_EVERY, decode_frame, encode_frame};
use crate::lifecycle::Tasks;
use crate::telemetry::traces::Span;

/// Requests in progress on one subject. More are refused, so that a backlog cannot use up the memory.
const MAX_IN_PROGRESS: usize = 8192;

/// How long a large reply waits for a reader that has stopped pulling.
const READER_PATIENCE: Duration = Duration::from_secs(30);

pub struct Request<Body> {
    /// The site whose realm the request came in. NATS permissions make this trustworthy; the body is not.
    pub site: Option<SiteId>,
    pub body: Body,
}

impl Bus {
    /// Answers requests until the service stops, each in its own task. Replicas share the requests.
    pub async fn serve<Req, Reply, Answer>(
        &self,
        tasks: &Tasks,
        subject: Subject<Req, Reply>,
        handler: impl Fn(Request<Req>) -> Answer + Send + Sync + 'static,
    ) -> anyhow::Result<()>
    where
        Req: Message + Default + 'static,
        Reply: Message + 'static,
        Answer: Future<Output = Result<Reply, Fault>> + Send,
    {
        let subject = subject.into_name();
        let name: Arc<str> = subjects::without_ids(&subject).into();
        let mut requests = self.control.client.queue_subscribe(subject, "replicas".to_owned()).await?;
        let (bus, owner, handler) = (self.clone(), tasks.clone(), Arc::new(handler));
        let room = Arc::new(Semaphore::new(MAX_IN_PROGRESS));
        let accept = move |message: async_nats::Message| {
            let (bus, handler, place) = (bus.clone(), handler.clone(), room.clone().try_acquire_owned());
            let name = name.clone();
            owner.spawn(async move {
                let Some(inbox) = inbox_of(&message) else { return };
                let realm = subjects::realm(&message.subject);
                let answer = async {
                    let _place = place.map_err(|_| fault("BUSY", "The service is overloaded. Try again shortly."))?;
                    let frame = Frame::decode(message.payload.clone()).unwrap_or_default();
                    let span = Span::within(&name, &frame.traceparent);
                    let body = async {
                        bus.unpack(realm, frame.content.ok_or(BusError::Malformed("it is not a frame"))?).await
                    };
                    let body =
                        body.await.map_err(|error| fault("UNAVAILABLE", &format!("Nothing was done: {error}.")))?;
                    let answer = span.around(Box::pin(handler(Request { site: subjects::site_of(realm), body }))).await;
                    answer.inspect_err(|fault| span.fail(&fault.code))
                };
                bus.reply(realm, inbox, answer).await;
            });
        };
        let (stopping, control) = (tasks.stopping().clone(), self.control.clone());
        tasks.spawn(async move {
            while let Some(Some(message)) = stopping.run_until_cancelled(requests.next()).await {
                accept(message);
            }
            // What NATS has already handed to this replica goes to no other.
            control.withdraw(&mut requests).await;
            while let Ok(Some(message)) = tokio::time::timeout(Duration::from_millis(200), requests.next()).await {
                accept(message);
            }
        });
        Ok(())
    }

    /// Hands every notice on the subject to `handler`, in order, until the service stops.
    pub async fn listen<Notice: Message + Default>(
        &self,
        tasks: &Tasks,
        subject: Subject<Notice>,
        handler: impl Fn(Notice) + Send + 'static,
    ) -> anyhow::Result<()> {
        let mut notices = self.control.client.subscribe(subject.into_name()).await?;
        tasks.spawn_until_stopping(async move {
            while let Some(message) = notices.next().await {
                if let Ok(Content::Body(body)) = decode_frame(message.payload)
                    && let Ok(notice) = Notice::decode(body)
                {
                    handler(notice);
                }
            }
        });
        Ok(())
    }

    async fn reply<Reply: Message>(
        &self,
        realm: &str,
        inbox: String,
        answer: impl Future<Output = Result<Reply, Fault>>,
    ) {
        let signs_of_life = async {
            let mut ticks = interval_at(Instant::now() + WORKING_EVERY, WORKING_EVERY);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                self.control.publish(inbox.clone(), encode_frame(Content::Working(Empty {}))).await;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = answer => answer,
            never = signs_of_life => never,
        };
        let (frame, offer) = match answer {
            Ok(reply) => self.pack(realm, &reply),
            Err(fault) if fault.is_silence() => return,
            Err(fault) => (encode_frame(Content::Fault(fault)), None),
        };
        self.control.publish(inbox, frame).await;
        if let Some(offer) = offer {
            offer.until_closed(READER_PATIENCE).await;
        }
    }
}

fn fault(code: &str, message: &str) -> Fault {
    Fault { code: code.to_owned(), message: message.to_owned() }
}
