//! A sandbox that is used once, and moving trees in and out of any runner.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use tokio_util::sync::CancellationToken;
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_proto::v1::{CommandSpec, OutputShape, RunReply, TreeReport, TreeRequest, TreeTarget, TreeUpload};

use crate::Worker;
use crate::backend::{Backend, Runtime, Sandbox};
use crate::egress::Passage;
use crate::link::{Link, in_time, traced};

/// Only one executor ever attaches.
const EPOCH: u64 = 1;
const PIECE_BYTES: usize = 128 << 10;
const ATTACH_WITHIN: Duration = Duration::from_secs(15);

/// How long past a command's time limit its runner has to end it and answer.
const OVERTIME: Duration = Duration::from_secs(4);

/// Dropping it destroys the sandbox with all that runs in it.
pub struct Throwaway {
    pub link: Link,
    pub passage: Option<Arc<Passage>>,
    backend: Arc<dyn Backend>,
    name: String,
    _guard: Box<dyn Send + Sync>,
}

impl Throwaway {
    pub async fn acquire(worker: &Worker, Runtime { backend, profile }: &Runtime) -> Result<Self> {
        let (began, vacant) = (Instant::now(), backend.throwaway(profile, worker.id).await);
        crate::metrics::count_start("throwaway", began, vacant.is_ok());
        let mut vacant = vacant?;
        // Its commands never become jobs, so their logs are of no use.
        vacant.config.log_cap_bytes = 0;
        let passage = backend.isolation().and(worker.egress.as_ref()).map(|egress| Passage::new(egress, profile, None));
        passage.iter().for_each(|passage| passage.furnish(&mut vacant.config, false));
        let never = CancellationToken::new();
        let attached =
            tokio::time::timeout(ATTACH_WITHIN, Link::attach(vacant.stream, EPOCH, vacant.config, &never)).await;
        let link = attached
            .context("its runner does not answer")?
            .map_err(|status| anyhow!(excerpt(status.message(), 300)))?;
        passage.iter().for_each(|passage| passage.serve(&link, false));
        Ok(Self { link, passage, backend: backend.clone(), name: vacant.name, _guard: vacant.guard })
    }

    pub async fn run(&self, spec: CommandSpec, shape: OutputShape) -> Result<RunReply, Failure> {
        let limit = Duration::from_secs(spec.timeout_seconds.into()) + OVERTIME;
        let mut client = self.link.client_for(shape.max_chars * 8);
        let run = traced("command", self.link.probe(spec, shape), async |request| client.run(request).await);
        let sent = Instant::now();
        if let Ok(reply) = tokio::time::timeout(limit, run).await.map_err(|_| lost())? {
            return Ok(reply.into_inner());
        }
        let loss = self.backend.isolation().ok_or_else(lost)?.loss(Sandbox::Throwaway(&self.name), sent);
        let loss = loss.await.ok_or_else(lost)?;
        let code = if loss.is_out_of_memory { Code::OutOfMemory } else { Code::Interrupted };
        Err(Failure::new(
            code,
            format!("The sandbox stopped, and the program's output was lost with it: {}.", loss.cause),
        ))
    }
}

impl Link {
    pub async fn put_tree(&self, target: TreeTarget, archive: Bytes) -> Result<(), Failure> {
        let first = TreeUpload { target: Some(TreeTarget { epoch: self.epoch, ..target }), data: Bytes::new() };
        let rest = (0..archive.len()).step_by(PIECE_BYTES).map(move |start| TreeUpload {
            target: None,
            data: archive.slice(start..archive.len().min(start + PIECE_BYTES)),
        });
        let pieces = futures::stream::iter(std::iter::once(first).chain(rest));
        let report = in_time(Duration::from_mins(10), self.client().put_tree(pieces)).await;
        checked(report.map_err(|_| lost())?.into_inner()).map(drop)
    }

    /// The gzipped tar, and what is not in it.
    pub async fn get_tree(&self, request: TreeRequest) -> Result<(Vec<u8>, TreeReport), Failure> {
        let (max_bytes, mut archive) = (request.max_bytes, Vec::new());
        let mut client = self.client().max_decoding_message_size(PIECE_BYTES * 8);
        let mut pieces =
            client.get_tree(TreeRequest { epoch: self.epoch, ..request }).await.map_err(|_| lost())?.into_inner();
        while let Ok(Some(piece)) = pieces.message().await
            && (archive.len() + piece.data.len()) as u64 <= max_bytes
        {
            archive.extend_from_slice(&piece.data);
            if let Some(report) = piece.report {
                return Ok((archive, checked(report)?));
            }
        }
        Err(lost())
    }
}

fn checked(mut report: TreeReport) -> Result<TreeReport, Failure> {
    report.fault.take().map_or(Ok(report), |fault| Err(fault.into()))
}

fn lost() -> Failure {
    Failure::new(Code::Interrupted, "The sandbox stopped answering, and was destroyed.")
}
