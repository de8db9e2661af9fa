//! Calls that a role allows only with a person's approval. The job service keeps them and settles races; this says
//! which calls are held and who may decide, and makes the approved ones.

mod decide;
mod rules;
mod run;

use std::time::{Duration, UNIX_EPOCH};

use serde_json::Value;
use toolyard_catalog::{Checked, Code, Failure, Reply, Route, ToolId, excerpt, object, repos_result, timestamp};
use toolyard_common::settings::{Backend, Settings};
use toolyard_proto::v1::{Approval, Approvers, AskApproval, HeldCall};
use toolyard_proto::{JobId, millis, subjects, unix_ms};

pub use self::decide::{Decider, Entrance, MAX_REASON_CHARS};
pub use self::rules::{Rule, Terms, terms_for};
pub use self::run::Runs;
use crate::Service;
use crate::calls::Call;
use crate::dispatch::jobs_failure;
use crate::identity::Roles;

pub const PATH: &str = "/console/approvals";

/// A person is shown all of them.
const MAX_ARGUMENT_BYTES: usize = 1 << 20;

impl Service {
    /// Stores the call as a waiting job instead of making it.
    pub async fn hold_for_approval(&self, call: &Call<'_>, checked: Checked, terms: Terms) -> Result<Reply, Failure> {
        let (Call { caller, definition, .. }, Checked { arguments, ignored }) = (call, checked);
        let json = serde_json::to_vec(&arguments).unwrap_or_default();
        if json.len() > MAX_ARGUMENT_BYTES {
            let message = format!(
                "{} needs a person's approval, for which the limit is {MAX_ARGUMENT_BYTES} bytes of arguments, and these \
                 are {}. Nothing was done. Send less in one call.",
                definition.name,
                json.len()
            );
            return Err(Failure::new(Code::LimitExceeded, message));
        }
        let job_id = JobId::for_call(call.id, unix_ms()).to_string();
        let held = HeldCall {
            url: format!("{}{PATH}/{job_id}", self.base),
            job_id: job_id.clone(),
            principal: Some(caller.principal.clone()),
            tool: definition.tool.name.to_owned(),
            grant: caller.client.grant.map(|grant| grant.to_string()).unwrap_or_default(),
            client: caller.client.id.clone(),
            client_name: caller.client.name.clone(),
            address: call.address.to_string(),
            approvers: terms.approvers.into(),
        };
        let gist = ["action", "command", "program", "path", "name", "task", "topic"]
            .into_iter()
            .filter_map(|name| Some(excerpt(arguments.get(name).and_then(Value::as_str)?, 300)));
        let ask = AskApproval {
            title: std::iter::once(held.tool.clone()).chain(gist).collect::<Vec<_>>().join(" "),
            call: Some(held),
            arguments: json.into(),
            expires_after_ms: millis(terms.expires),
            max_waiting: terms.max_waiting,
            is_keyed: ["idempotency_key", "operation_id"].iter().any(|key| arguments.contains_key(*key)),
        };
        let approval = self.ask_service(subjects::ask_approval, &ask).await;
        let mut reply = answer(approval.map_err(|error| jobs_failure(error, true))?, &job_id);
        reply.note_ignored(ignored);
        if reply.ok {
            // Their own results would be missing, which their envelopes take for an error.
            match definition.tool.route {
                Route::Repos => {
                    let fields = object! { "status": "running", "job_id": reply.data["job_id"] };
                    reply = repos_result::with_fields(reply, fields);
                }
                Route::Sandbox => reply.fail(Code::ApprovalRequired.name()),
                _ => {}
            }
        }
        Ok(reply)
    }
}

/// Of rules that look tighter than they are.
pub fn cautions(settings: &Settings, roles: &Roles) -> Vec<String> {
    let works_on_host = settings.profiles().first().is_some_and(|(_, default)| default.backend == Backend::Host);
    let is_weak = |rule: &Rule| works_on_host && rule.covers(ToolId::HostExec, "") && !rule.covers(ToolId::Exec, "");
    let caution = |role| {
        format!(
            "the role {role} needs approval for host_exec, but workspaces are on the host too, where devbox_exec can do \
             the same; name it as well, or set DEVBOX_RUNTIME_MODE=docker"
        )
    };
    roles.approval_rules().filter(|(_, rule)| is_weak(rule)).map(|(role, _)| caution(role)).collect()
}

/// While the call waits it is a failure, so that neither a model nor a program takes the work for done.
fn answer(approval: Approval, new_id: &str) -> Reply {
    let call = approval.call.unwrap_or_default();
    let (id, url, tool) = (&call.job_id, &call.url, &call.tool);
    let data = object! { "job_id": id, "status": approval.status, "approval_url": url, "replayed": id != new_id };
    if approval.status != "waiting" {
        let summary = format!(
            "The same call is already the job {id}, and was not made again. devbox_job_status has its state and its result."
        );
        return Reply::new(summary, data);
    }
    let expires_at = timestamp(UNIX_EPOCH + Duration::from_millis(approval.expires_unix_ms));
    let who = match call.approvers() {
        Approvers::Owner => "the user",
        Approvers::Admin => "the user, for an administrator",
        Approvers::OtherAdmin => "the user, for an administrator other than themselves",
    };
    let message = format!(
        "{tool} needs a person's approval, so nothing has been done yet. Give this link to {who}: {url} . It is open \
         until {expires_at}. Then wait for the job {id} with devbox_job_status and wait_seconds: once approved, the call \
         runs by itself, and the job has its result. Do not repeat the call, open the link yourself or look for another \
         way to do it."
    );
    let mut reply = Reply::from(Failure::new(Code::ApprovalRequired, message).with("expires_at", expires_at));
    reply.data.extend(data);
    reply
}
