//! Which requests the runner obeys: those of the highest epoch, and each call once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use tonic::Status;
use toolyard_proto::unix_ms;
use toolyard_proto::v1::RunnerConfig;

const EXIT_WHEN_ALONE_FOR: Duration = Duration::from_secs(60);

/// What an executor set up when it attached.
pub struct Attachment {
    pub config: RunnerConfig,
    /// Cancelled when the executor wants every held call answered.
    pub released: CancellationToken,
    /// Cancelled when a higher epoch attaches.
    pub fenced: CancellationToken,
}

pub struct Gate {
    epoch: u64,
    attachment: Option<Arc<Attachment>>,
    last_contact: Instant,
    /// Calls that have begun, each until its deadline, after which it is refused anyway.
    seen: HashMap<String, u64>,
}

impl Gate {
    pub fn new(epoch: u64) -> Self {
        Self { epoch, attachment: None, last_contact: Instant::now(), seen: HashMap::new() }
    }

    pub fn attach(&mut self, epoch: u64, config: RunnerConfig) -> Result<(), Status> {
        if epoch < self.epoch {
            return Err(fenced());
        }
        // An executor attaches again to change the configuration, and the calls in progress stay its own.
        let (released, fenced) = match self.attachment.take() {
            Some(last) if epoch == self.epoch => (last.released.clone(), last.fenced.clone()),
            last => {
                last.inspect(|last| last.fenced.cancel());
                Default::default()
            }
        };
        self.epoch = epoch;
        self.attachment = Some(Arc::new(Attachment { config, released, fenced }));
        self.note_contact();
        Ok(())
    }

    pub fn admit(&mut self, epoch: u64) -> Result<Arc<Attachment>, Status> {
        if epoch < self.epoch {
            return Err(fenced());
        }
        let attachment = self.attachment.clone().filter(|_| epoch == self.epoch);
        self.note_contact();
        attachment.ok_or_else(|| Status::unauthenticated("attach first"))
    }

    pub fn note_contact(&mut self) {
        self.last_contact = Instant::now();
    }

    /// Refuses a call that has expired, or has been seen before.
    pub fn first_time(&mut self, id: &str, deadline_unix_ms: u64) -> Result<(), Status> {
        in_time(deadline_unix_ms)?;
        match self.seen.insert(id.to_owned(), deadline_unix_ms) {
            None => Ok(()),
            Some(_) => Err(Status::already_exists("the call is a repeat")),
        }
    }

    pub fn forget_expired(&mut self) {
        let now = unix_ms();
        self.seen.retain(|_, deadline| *deadline >= now);
        self.seen.shrink_to(self.seen.len() * 2);
    }

    /// Whether no executor has been heard from for so long that none may be coming.
    pub fn is_alone(&self) -> bool {
        let sandbox = self.attachment.as_ref().and_then(|attachment| attachment.config.sandbox.as_ref());
        let configured = Duration::from_millis(sandbox.map_or(0, |sandbox| sandbox.sleep_when_alone_ms));
        self.last_contact.elapsed() >= configured.max(EXIT_WHEN_ALONE_FOR)
    }
}

pub fn in_time(deadline_unix_ms: u64) -> Result<(), Status> {
    if unix_ms() > deadline_unix_ms { Err(Status::out_of_range("the call has expired")) } else { Ok(()) }
}

pub fn fenced() -> Status {
    Status::failed_precondition("an executor with a higher epoch holds this workspace")
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[test]
    fn only_the_highest_epoch_is_obeyed() {
        let mut gate = Gate::new(5);
        assert!(gate.attach(4, RunnerConfig::default()).is_err(), "the epoch on disk counts");
        gate.attach(5, RunnerConfig::default()).unwrap();
        assert!(gate.admit(5).is_ok());
        assert_eq!(gate.admit(6).err().unwrap().code(), Code::Unauthenticated);
        gate.attach(6, RunnerConfig::default()).unwrap();
        assert_eq!(gate.admit(5).err().unwrap().code(), Code::FailedPrecondition);
    }

    #[test]
    fn repeated_and_expired_calls_are_dropped() {
        let mut gate = Gate::new(0);
        let soon = unix_ms() + 60_000;
        assert!(gate.first_time("a", soon).is_ok());
        gate.forget_expired();
        assert_eq!(gate.first_time("a", soon).unwrap_err().code(), Code::AlreadyExists);
        assert_eq!(gate.first_time("b", unix_ms() - 1).unwrap_err().code(), Code::OutOfRange);
    }
}
