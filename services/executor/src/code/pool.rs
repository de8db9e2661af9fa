//! Sandboxes of one language that wait for a run. None is ever put back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use toolyard_common::settings::Language;
use toolyard_proto::v1::{CommandSpec, Fenced, Keep, OutputShape};

use crate::Worker;
use crate::backend::Runtime;
use crate::link::script_failure;
use crate::throwaway::Throwaway;

const PREPARE_SECONDS: u32 = 300;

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
}

impl Pool {
    pub fn new(name: String, language: Language, mut runtime: Runtime) -> Self {
        runtime.profile.image = language.image.clone().or(runtime.profile.image);
        runtime.profile.env.extend(language.env.clone());
        Self { name, language, runtime, ready: Mutex::default(), wanted: Notify::new() }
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

    pub async fn make(&self, worker: &Worker) -> Result<Throwaway> {
        let sandbox = Throwaway::acquire(worker, &self.runtime).await?;
        // With nothing to prepare this still reads the login profile, which the run then need not.
        let shell_line = self.language.prepare.clone().unwrap_or_else(|| ":".to_owned());
        let spec = CommandSpec { shell_line, timeout_seconds: PREPARE_SECONDS, ..CommandSpec::default() };
        let prepared = sandbox.run(spec, OutputShape { keep: Keep::Tail.into(), max_chars: 500, max_lines: 0 }).await;
        if let Some(cause) = script_failure(&prepared.map_err(|failure| anyhow!(failure.message))?) {
            bail!("preparing it failed with {cause}");
        }
        Ok(sandbox)
    }

    /// A language whose image is not there is left until someone asks for it.
    pub async fn keep_warm(self: Arc<Self>, worker: Arc<Worker>) {
        let Some(isolation) = self.runtime.backend.isolation() else { return };
        let fill = async {
            let mut last_complaint = String::new();
            loop {
                while self.len() < self.language.warm.unwrap_or(1).into()
                    && isolation.has_image(&self.runtime.profile).await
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
            let greetings = links.into_iter().map(async |(mut client, epoch)| client.survey(Fenced { epoch }).await);
            let _ = tokio::time::timeout(KEEP_ALIVE_EVERY, join_all(greetings)).await;
        }
    }
}
