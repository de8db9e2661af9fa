//! Leases between installations: signed records on a ref of the queue's repository, changed only by compare-and-swap.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toolyard_catalog::{Code, Failure, timestamp};
use toolyard_common::settings::bridge::{Bridge as Config, Coordination};
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{Authorship, UpstreamReply, WriteRecord};

use crate::github::{Urgency, is_ours};
use crate::run::{AUTHOR, is_final_status};
use crate::store::{RunRow, Stop};
use crate::{Service, sha256};

const RECORD: &str = "devbridge/signed-task-lease-v1";
const SUBJECT: &str = "devbridge/task-lease-v1";
const MAX_RECORD_BYTES: usize = 16 << 10;

/// What comes before an Ed25519 key in its SubjectPublicKeyInfo.
const SPKI_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

/// Signed as compact JSON, in this order.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Subject {
    protocol: String,
    queue_repository: String,
    issue_number: i64,
    task_revision: String,
    owner_fingerprint: String,
    owner_address: String,
    session_id: String,
    epoch: u64,
    state: String,
    issued_at: String,
    expires_at: Option<String>,
    previous_lease_sha: Option<String>,
}

pub struct Coordinator {
    config: Option<Coordination>,
    key: Ed25519KeyPair,
    /// As SPKI. The first is ours.
    public_keys: Vec<Vec<u8>>,
    session: String,
}

pub enum Claim {
    Held,
    /// With the reason.
    Deferred(String),
    /// Another installation has taken the task over, or has finished it.
    Lost,
}

/// A record that checks out.
struct Lease {
    is_ours: bool,
    owner: String,
    epoch: u64,
    issued_at: DateTime<Utc>,
    /// `None` once it is released.
    expires_at: Option<DateTime<Utc>>,
}

impl Coordinator {
    pub fn new(config: &Config, seed: &[u8]) -> Result<Self> {
        let key =
            Ed25519KeyPair::from_seed_unchecked(seed).map_err(|_| anyhow!("the installation's key is damaged"))?;
        let mut public_keys = vec![[&SPKI_PREFIX, key.public_key().as_ref()].concat()];
        for (place, peer) in config.coordination.iter().flat_map(|config| &config.peers).enumerate() {
            let encoded: String =
                peer.lines().filter(|line| !line.contains("-----")).flat_map(str::split_whitespace).collect();
            let spki =
                BASE64_STANDARD.decode(encoded).ok().filter(|der| der.len() == 44 && der.starts_with(&SPKI_PREFIX));
            public_keys.push(spki.with_context(|| {
                format!("peers[{place}] must be a publicKey, as `toolyard bridge status` prints it")
            })?);
        }
        Ok(Self {
            config: config.coordination.clone(),
            key,
            public_keys,
            session: uuid::Uuid::new_v4().simple().to_string(),
        })
    }

    pub fn fingerprint(&self) -> String {
        sha256(&self.public_keys[0])
    }

    fn address(&self) -> Option<String> {
        self.config.as_ref().map(|config| format!("{}#{}", config.handle, self.fingerprint()))
    }

    pub fn describe(&self) -> Value {
        json!({
            "enabled": self.config.is_some(),
            "address": self.address(),
            "fingerprint": self.fingerprint(),
            "publicKey": BASE64_STANDARD.encode(&self.public_keys[0]),
        })
    }

    fn verify(&self, run: &RunRow, found: &UpstreamReply) -> Option<Lease> {
        let record: Value = serde_json::from_str(&found.text).ok().filter(|_| found.text.len() <= MAX_RECORD_BYTES)?;
        let subject = Subject::deserialize(&record["subject"]).ok()?;
        let signer = self.public_keys.iter().position(|key| sha256(key) == subject.owner_fingerprint)?;
        let key = UnparsedPublicKey::new(&ED25519, &self.public_keys[signer][SPKI_PREFIX.len()..]);
        key.verify(&serde_json::to_vec(&subject).ok()?, &BASE64_STANDARD.decode(record["signature"].as_str()?).ok()?)
            .ok()?;
        let expires_at = match (subject.state.as_str(), &subject.expires_at) {
            ("active", Some(time)) => Some(time.parse().ok()?),
            ("released", None) => None,
            _ => return None,
        };
        // Or anyone who can push could bring back an old record, or another task's.
        let is_in_place = record["protocol"] == RECORD
            && subject.protocol == SUBJECT
            && subject.queue_repository.eq_ignore_ascii_case(&run.queue)
            && (subject.issue_number, &subject.task_revision) == (run.issue, &run.revision)
            && subject.previous_lease_sha.unwrap_or_default() == found.parent;
        let issued_at = subject.issued_at.parse().ok()?;
        is_in_place.then_some(Lease {
            is_ours: signer == 0,
            owner: subject.owner_address,
            epoch: subject.epoch,
            issued_at,
            expires_at,
        })
    }
}

fn ref_of(run: &RunRow) -> String {
    format!("refs/heads/devbridge-control/leases/issue-{}/{}", run.issue, run.revision)
}

impl Service {
    /// Takes the lease, or confirms it against the ref and renews it if that is due.
    pub async fn claim(&self, run: &RunRow) -> Result<Claim, Failure> {
        let Some(config) = &self.coordinator.config else { return Ok(Claim::Held) };
        for _ in 0..5 {
            let has_had_it = self.store.orders(run.id).await?.has_had_lease;
            let (found, now) = (self.git(&run.queue, Step::ReadRecord(ref_of(run))).await?, Utc::now());
            let lease = self.coordinator.verify(run, &found);
            match &lease {
                None if found.commit.is_empty() => {}
                Some(Lease { is_ours: true, issued_at, expires_at: Some(until), .. }) => {
                    if now < *issued_at + config.heartbeat && now < *until {
                        return self
                            .store
                            .set_lease(run.id, *until, *issued_at + config.heartbeat)
                            .await
                            .map(|_| Claim::Held);
                    }
                }
                _ if has_had_it => return Ok(Claim::Lost),
                None => return Ok(Claim::Deferred("Its lease is malformed, or signed by an unknown key.".to_owned())),
                Some(Lease { expires_at: Some(until), owner, .. }) if now <= *until + config.clock_skew => {
                    return Ok(Claim::Deferred(format!("{owner} has its lease.")));
                }
                Some(Lease { expires_at: None, .. }) if self.has_final_status(run).await? => return Ok(Claim::Lost),
                Some(_) => {}
            }
            let until = now + config.lease;
            if self.write_lease(run, &found.commit, lease.map_or(0, |lease| lease.epoch), now, Some(until)).await? {
                return self.store.set_lease(run.id, until, now + config.heartbeat).await.map(|_| Claim::Held);
            }
        }
        Err(Failure::new(Code::Busy, "The task's lease keeps changing."))
    }

    pub async fn release(&self, run: &RunRow) -> Result<(), Failure> {
        while self.coordinator.config.is_some() {
            let found = self.git(&run.queue, Step::ReadRecord(ref_of(run))).await?;
            let Some(Lease { is_ours: true, expires_at: Some(_), epoch, .. }) = self.coordinator.verify(run, &found)
            else {
                break;
            };
            if self.write_lease(run, &found.commit, epoch, Utc::now(), None).await? {
                break;
            }
        }
        Ok(())
    }

    /// A released lease does not say whether its task was finished.
    async fn has_final_status(&self, run: &RunRow) -> Result<bool, Failure> {
        let found = self.github.comments(&run.queue, run.issue, Urgency::Routine, |comment| {
            is_ours(comment.body()) && is_final_status(comment.body(), run)
        });
        Ok(!found.await?.is_empty())
    }

    async fn write_lease(
        &self,
        run: &RunRow,
        previous: &str,
        last_epoch: u64,
        now: DateTime<Utc>,
        until: Option<DateTime<Utc>>,
    ) -> Result<bool, Failure> {
        let us = &self.coordinator;
        let subject = Subject {
            protocol: SUBJECT.to_owned(),
            queue_repository: self.queue_name(&run.queue).to_owned(),
            issue_number: run.issue,
            task_revision: run.revision.clone(),
            owner_fingerprint: us.fingerprint(),
            owner_address: us.address().unwrap_or_default(),
            session_id: us.session.clone(),
            epoch: last_epoch.saturating_add(1),
            state: if until.is_some() { "active" } else { "released" }.to_owned(),
            issued_at: timestamp(now),
            expires_at: until.map(timestamp),
            previous_lease_sha: (!previous.is_empty()).then(|| previous.to_owned()),
        };
        let signature = BASE64_STANDARD.encode(us.key.sign(&serde_json::to_vec(&subject).unwrap_or_default()));
        let message = json!({ "protocol": RECORD, "subject": subject, "signature": signature }).to_string();
        let authorship =
            Some(Authorship { author: AUTHOR.to_owned(), unix_seconds: now.timestamp().cast_unsigned(), message });
        let write = WriteRecord { name: ref_of(run), expected: previous.to_owned(), authorship };
        Ok(self.git(&run.queue, Step::WriteRecord(write)).await?.holds)
    }

    /// As the operator spelt it.
    pub fn queue_name<'a>(&'a self, stored: &'a str) -> &'a str {
        self.config.queues.iter().find(|queue| queue.eq_ignore_ascii_case(stored)).map_or(stored, String::as_str)
    }
}

/// Also for runs that wait, and while the bridge is paused.
pub async fn keep_renewing(service: Arc<Service>) {
    let Some(config) = &service.coordinator.config else { return };
    loop {
        for run in service.store.claim_renewals(config.heartbeat / 4).await.unwrap_or_default() {
            match service.claim(&run).await {
                Ok(Claim::Held) => {}
                Ok(_) => drop(service.store.stop_run(run.id, Stop::Fenced).await),
                Err(failure) => tracing::warn!(run = run.run_id(), "a lease was not renewed: {}", failure.message),
            }
        }
        tokio::time::sleep(Duration::from_secs(1).min(config.heartbeat / 4)).await;
    }
}
