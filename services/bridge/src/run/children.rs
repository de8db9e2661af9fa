//! A run's child jobs and its sandbox. Both go on while no replica has the run, and are found again by their names.

use std::time::Duration;

use serde_json::{Value, json};
use toolyard_catalog::{Code, Failure, JsonObject};
use toolyard_common::calls::{CALLERS_PATIENCE, persist};
use toolyard_proto::subjects;
use toolyard_proto::v1::upstream_request::Step;
use toolyard_proto::v1::{AcquireSandbox, Provenance};

use super::{Going, Run, failed};
use crate::schedule::task_id;

pub struct Sandbox {
    pub id: String,
    pub name: String,
    pub provenance: Provenance,
}

/// The beginning of one of a command's streams.
#[derive(Default)]
pub struct Output {
    pub text: String,
    pub is_cut: bool,
}

impl Run<'_> {
    /// The one that it has or a new one, running.
    pub(super) async fn sandbox(&mut self) -> Going<Sandbox> {
        if self.state.is_releasing {
            self.release_sandbox().await?;
        }
        let request = AcquireSandbox {
            lease: Some(self.held.lease.clone()),
            principal: Some(self.service.caller.clone()),
            profile: self.profile().map_err(failed)?.to_owned(),
            ..AcquireSandbox::default()
        };
        let mut workspace =
            self.service.bus.ask(subjects::acquire_sandbox(), &request).await?.workspace.unwrap_or_default();
        if workspace.profile != request.profile {
            self.release_sandbox().await?;
            workspace =
                self.service.bus.ask(subjects::acquire_sandbox(), &request).await?.workspace.unwrap_or_default();
        }
        let provenance = self.git_in(&workspace.name, Step::StartSandbox(true)).await?.provenance.unwrap_or_default();
        Ok(Sandbox { id: workspace.hold.unwrap_or_default().workspace_id, name: workspace.name, provenance })
    }

    /// With all that is in it, the ephemeral files too.
    pub(super) async fn release_sandbox(&mut self) -> Result<(), Failure> {
        (self.state.is_releasing, self.state.verification) = (true, None);
        self.save().await;
        self.service.bus.ask(subjects::release_sandbox(), &self.held.lease).await?;
        self.state.is_releasing = false;
        self.save().await;
        Ok(())
    }

    /// Starts it, unless it was started under that name before. Returns its record once it has ended.
    pub(super) async fn run_command(
        &mut self,
        name: &str,
        sandbox: &str,
        line: &str,
        timeout: Duration,
    ) -> Going<Value> {
        let submit = json!({
            "task_id": task_id(self.row),
            "operation_id": name,
            "label": self.row.run_id(),
            "command": line,
            "workspace": sandbox,
            "timeout_seconds": timeout.as_millis().div_ceil(1000),
            "resource_class": "heavy",
        });
        let submitted = self.job_tool("devbox_job_submit", &submit).await?;
        self.await_child(submitted["job_id"].as_str().unwrap_or_default().to_owned()).await
    }

    pub(super) async fn await_child(&mut self, job_id: String) -> Going<Value> {
        let look = json!({ "job_id": job_id, "wait_seconds": 1 });
        self.state.child = Some(job_id);
        self.save().await;
        loop {
            let job = self.job_tool("devbox_job_status", &look).await?;
            self.heed().await?;
            if job["completedAtUtc"].is_string() {
                self.state.child = None;
                return Ok(job);
            }
            self.show_life().await?;
        }
    }

    /// Returns once it has ended.
    pub(super) async fn stop_child(&mut self) -> Result<(), Failure> {
        let Some(job_id) = &self.state.child else { return Ok(()) };
        match self.job_tool("devbox_job_cancel", &json!({ "job_id": job_id })).await {
            Ok(job) if !job["completedAtUtc"].is_string() => {
                return Err(Failure::new(Code::Busy, "Its work has not stopped yet."));
            }
            Err(failure) if !failure.is(Code::JobNotFound) => return Err(failure),
            _ => self.state.child = None,
        }
        // If the run goes on, it is with a new turn.
        self.state.turn.iter_mut().for_each(|turn| turn.number = None);
        Ok(())
    }

    pub(super) async fn output(&self, job: &Value, stream: &str, max_bytes: usize) -> Result<Output, Failure> {
        let (mut text, mut offset, total) =
            (String::new(), 0, job["logs"][stream]["totalBytes"].as_u64().unwrap_or_default());
        while offset < total && text.len() <= max_bytes {
            let asked = json!({ "job_id": job["id"], "stream": stream, format!("{stream}_offset"): offset, "max_chars": 100_000 });
            let page = self.job_tool("devbox_job_logs", &asked).await?;
            let Some(next) = page["logs"][stream]["nextOffset"].as_u64().filter(|next| *next > offset) else { break };
            text.push_str(page[stream].as_str().unwrap_or_default());
            offset = next;
        }
        let is_cut = offset < total || text.len() > max_bytes || job["logs"][stream]["truncated"] == true;
        text.truncate(text.floor_char_boundary(max_bytes));
        Ok(Output { text, is_cut })
    }

    async fn job_tool(&self, tool: &str, arguments: &Value) -> Result<Value, Failure> {
        let call = || self.service.bus.job_tool(&self.service.caller, tool, arguments);
        persist::<JsonObject, _>(CALLERS_PATIENCE, call).await.map(Value::Object)
    }
}
