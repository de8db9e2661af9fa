//! Sandboxes of one language that wait for a run. None is ever put back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use toolyard_common::settings::Language;
use toolyard_proto::v1::{CommandSpec, Keep, OutputShape, SurveyRequest, TreeRequest, TreeTarget};

use crate::Worker;
use crate::backend::Runtime;
use crate::link::script_failure;
use crate::throwaway::Throwaway;

const PREPARE_SECONDS: u32 = 600;
const SCRATCH: &str = "/tmp";

/// A runner that hears nothing for a minute exits, which is what removes the pool of an executor that was killed.
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(15);

/// Starting a container takes more of the machine than most runs do, so the run that emptied a place goes first.
const REFILL_AFTER: Duration = Duration::from_millis(150);

pub struct Pool {
    pub name: String,
    pub language: Language,
    pub runtime: Runtime,
    ready: Mutex<VecDeque<Throwaway>>,
    wanted: Notify,
    /// What `prepare` left in `/tmp`, in a sandbox that ran nothing else.
    prepared: tokio::sync::Mutex<Option<Bytes>>,
}

impl Pool {
    pub fn new(name: String, language: Language, mut runtime: Runtime) -> Self {
        runtime.profile.image = language.image.clone().or(runtime.profile.image);
        runtime.profile.env.extend(language.env.clone());
        Self {
            name,
            language,
            runtime,
            ready: Mutex::default(),
            wanted: Notify::new(),
            prepared: tokio::sync::Mutex::default(),
        }
    }

    pub fn take(&self) -> Option<Throwaway> {
        self.wanted.notify_one();
        let mut ready = self.ready.lock();
        std::iter::from_fn(|| ready.pop_front()).find(|sandbox| !sandbox.link.closed.is_cancelled())
    }

    pub fn len(&self) -> usize {
        self.ready.lock().len()
    }

    pub fn empty(&self) {
        self.ready.lock().clear();
    }

    pub async fn make(self: &Arc<Self>, worker: &Arc<Worker>) -> Result<Throwaway> {
        let mut prepared = None;
        // On a host, /tmp is shared anyway.
        if self.language.prepare.is_some() && self.runtime.backend.isolation().is_some() {
            // In a task of its own, since it can take longer than a caller waits.
            let ((answer, answered), pool, owner) = (tokio::sync::oneshot::channel(), self.clone(), worker.clone());
            worker.background.spawn_until_stopping(async move { _ = answer.send(pool.prepare_once(&owner).await) });
            prepared = Some(answered.await??);
        }
        let sandbox = Throwaway::acquire(worker, &self.runtime).await?;
        if let Some(archive) = prepared {
            let target = TreeTarget { folder: SCRATCH.to_owned(), max_bytes: u64::MAX, ..TreeTarget::default() };
            sandbox.link.put_tree(target, archive).await.map_err(|failure| anyhow!(failure.message))?;
        }
        // This reads the login profile, which the run then need not.
        run_script(&sandbox, ":").await?;
        Ok(sandbox)
    }

    async fn prepare_once(&self, worker: &Worker) -> Result<Bytes> {
        let mut prepared = self.prepared.lock().await;
        if let Some(archive) = &*prepared {
            return Ok(archive.clone());
        }
        let (sandbox, room) = (Throwaway::acquire(worker, &self.runtime).await?, self.runtime.profile.scratch());
        run_script(&sandbox, self.language.prepare.as_deref().unwrap_or_default()).await?;
        let request = TreeRequest {
            folder: SCRATCH.to_owned(),
            max_bytes: room,
            max_unpacked_bytes: room * 2,
            ..TreeRequest::default()
        };
        let (archive, _) = sandbox.link.get_tree(request).await.map_err(|failure| anyhow!(failure.message))?;
        Ok(prepared.insert(archive.into()).clone())
    }

    /// A language whose image is not there is left until someone asks for it, unless it has `warm`.
    pub async fn keep_warm(self: Arc<Self>, worker: Arc<Worker>) {
        let Some(isolation) = self.runtime.backend.isolation() else { return };
        let fill = async {
            let mut last_complaint = String::new();
            loop {
                while self.len() < self.language.warm.unwrap_or(1).into()
                    && (self.language.warm.is_some() || isolation.has_image(&self.runtime.profile).await)
                {
                    match self.make(&worker).await {
                        Ok(sandbox) => self.ready.lock().push_back(sandbox),
                        Err(error) => {
                            if std::mem::replace(&mut last_complaint, format!("{error:#}")) != last_complaint {
                                tracing::warn!(language = self.name, "no sandbox is kept ready: {last_complaint}");
                            }
                            break;
                        }
                    }
                }
                let _ = tokio::time::timeout(KEEP_ALIVE_EVERY * 4, self.wanted.notified()).await;
                tokio::time::sleep(REFILL_AFTER).await;
            }
        };
        tokio::join!(fill, self.keep_alive());
    }

    async fn keep_alive(&self) {
        loop {
            tokio::time::sleep(KEEP_ALIVE_EVERY).await;
            self.ready.lock().retain(|sandbox| !sandbox.link.closed.is_cancelled());
            let links: Vec<_> =
                self.ready.lock().iter().map(|sandbox| (sandbox.link.client(), sandbox.link.epoch)).collect();
            let greetings = links
                .into_iter()
                .map(async |(mut client, epoch)| client.survey(SurveyRequest { epoch, followed: Vec::new() }).await);
            let _ = tokio::time::timeout(KEEP_ALIVE_EVERY, join_all(greetings)).await;
        }
    }
}

async fn run_script(sandbox: &Throwaway, line: &str) -> Result<()> {
    let spec = CommandSpec { shell_line: line.to_owned(), timeout_seconds: PREPARE_SECONDS, ..CommandSpec::default() };
    let ran = sandbox.run(spec, OutputShape { keep: Keep::Tail.into(), max_chars: 500, max_lines: 0 }).await;
    match script_failure(&ran.map_err(|failure| anyhow!(failure.message))?) {
        Some(cause) => bail!("preparing it failed with {cause}"),
        None => Ok(()),
    }
}
