//! The worker's part of the two GitHub tools. The gateway, which keeps the credentials, finishes both replies.

use toolyard_catalog::{Code, Failure, JsonObject, Reply, arguments_of, excerpt, object};
use toolyard_common::settings::host_and_port;
use toolyard_proto::v1::ToolCall;

use crate::Worker;
use crate::workspace::Workspace;

const SECONDS: u32 = 15;

/// After what `command` prints come the author's name and address, each after a NUL.
async fn with_author(worker: &Worker, workspace: &Workspace, command: &str) -> Result<[String; 3], Failure> {
    worker.policy.allow_change(workspace)?;
    let script =
        format!(r#"{command}; printf '\0%s' "$(git config --global user.name)" "$(git config --global user.email)""#);
    let (printed, _) =
        worker.probe(workspace, &script, SECONDS).await.ok_or_else(|| workspace.unavailable("gh could not be run"))?;
    let mut fields = printed.split('\0').map(|field| excerpt(field.trim(), 2000));
    Ok([(); 3].map(|()| fields.next().unwrap_or_default()))
}

/// A sandbox uses its owner's linked account. A workspace on the host uses whatever the worker's user has.
pub async fn status(worker: &Worker, workspace: &Workspace) -> Result<Reply, Failure> {
    if workspace.isolation().is_some() {
        return Ok(Reply::new("", object! { "sandboxed": true }));
    }
    let [said, name, email] = with_author(worker, workspace, "gh auth status 2>&1 | grep -v 'Token:'").await?;
    let summary = "This workspace is on the host, so git and gh use the login of the worker's user.";
    Ok(Reply::new(summary, object! { "statusSummary": said, "userName": name, "userEmail": email }))
}

pub async fn login_of_host(worker: &Worker, seat: &Workspace, call: &ToolCall) -> Result<Reply, Failure> {
    let arguments: JsonObject = arguments_of(call)?;
    let host = arguments.get("host").and_then(|host| host_and_port(host.as_str()?));
    let (host, _) = host.ok_or_else(|| Failure::invalid("The gateway named no GitHub host."))?;
    let [token, name, email] =
        with_author(worker, seat, &format!("gh auth token --hostname '{host}' 2>/dev/null")).await?;
    if token.is_empty() {
        let message =
            format!("gh on the worker's host is missing, or has no login for {host}. Run `gh auth login` there.");
        return Err(Failure::new(Code::GithubFailed, message));
    }
    Ok(Reply::new("", object! { "token": token, "hostUserName": name, "hostUserEmail": email }))
}
