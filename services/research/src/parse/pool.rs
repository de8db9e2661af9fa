//! The parsers' processes, as the service sees them.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use toolyard_proto::v1::{ParseReply, ParseRequest};

use super::{MAX_TEXT_BYTES, framed};
use crate::places::Places;
use crate::status::{self, Miss};
use crate::sys;

const KEEP_IDLE_FOR: Duration = Duration::from_secs(10);

/// After a larger body the process is ended, as it would keep the memory.
const REUSE_UP_TO_BYTES: usize = 1 << 20;

pub struct Parsers {
    idle: Mutex<Vec<(Instant, Parser)>>,
    places: Places,
    limit: Duration,
}

/// Dropping it ends the process.
struct Parser {
    process: Child,
    channel: sys::Channel,
}

impl Parsers {
    pub fn new(limit: Duration) -> Self {
        // One more than an owner may have, so that one owner's hanging documents leave room for others.
        let each = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 4);
        Self { idle: Mutex::default(), places: Places::new(each + 1, each), limit }
    }

    pub async fn parse(&self, owner: &str, request: &ParseRequest) -> Result<ParseReply, Miss> {
        let _place = self.places.take(owner).await;
        let failed = |what: String| Miss::new(status::EXTRACTION_ERROR, format!("The parser {what}"));
        let mut parser = self.idle_or_new().map_err(|error| failed(format!("could not be started: {error}")))?;
        let reply = tokio::time::timeout(self.limit, parser.ask(request)).await;
        let reply = reply.map_err(|_| failed(format!("did not finish in {:?}", self.limit)))?;
        let reply = reply.map_err(|_| failed("crashed or ran out of memory".to_owned()))?;
        if request.body.len() <= REUSE_UP_TO_BYTES {
            self.idle.lock().push((Instant::now(), parser));
        }
        Ok(reply)
    }

    fn idle_or_new(&self) -> io::Result<Parser> {
        let mut idle = self.idle.lock();
        idle.retain_mut(|(_, parser)| matches!(parser.process.try_wait(), Ok(None)));
        if let Some((_, parser)) = idle.pop() {
            return Ok(parser);
        }
        drop(idle);
        let (process, channel) = sys::start_self(&["parser", &self.limit.as_secs().to_string()])?;
        Ok(Parser { process, channel })
    }

    pub fn close_idle(&self) {
        self.idle.lock().retain(|(since, _)| since.elapsed() < KEEP_IDLE_FOR);
    }
}

impl Parser {
    async fn ask(&mut self, request: &ParseRequest) -> io::Result<ParseReply> {
        self.channel.write_all(&framed(request)).await?;
        let length = self.channel.read_u32().await? as usize;
        if length > 2 * MAX_TEXT_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut reply = vec![0; length];
        self.channel.read_exact(&mut reply).await?;
        Ok(ParseReply::decode(&reply[..])?)
    }
}
