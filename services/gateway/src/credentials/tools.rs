//! `devbox_github_auth_status` and `devbox_sync_github_auth_from_host`, once the executor has done its part.

use std::sync::Arc;

use toolyard_catalog::{Code, Failure, Reply, object};
use toolyard_proto::OwnerId;
use toolyard_proto::v1::Principal;
use toolyard_proto::v1::place_request::Target;

use super::page::PATH;
use super::{GITHUB, Linking, Secrets, WRONG_KEY, author};
use crate::Service;
use crate::store::CredentialRow;

/// For a sandbox, the executor says no more than that it is one.
pub async fn status(
    service: &Arc<Service>,
    caller: &Principal,
    workspace: Target,
    mut reply: Reply,
) -> Result<Reply, Failure> {
    if reply.data.shift_remove("sandboxed").is_none() {
        return Ok(reply);
    }
    let wanted = (caller.id.parse()?, workspace);
    let (owner, caller) = (service.locate(&wanted, caller).await?.workspace.owner.parse()?, wanted.0);
    let described = describe(service, owner, owner == caller).await?;
    reply.data.extend(described.data);
    Ok(Reply { summary: described.summary, ..reply })
}

pub async fn link_hosts_login(service: &Arc<Service>, caller: OwnerId, mut found: Reply) -> Result<Reply, Failure> {
    if !found.ok {
        return Ok(found);
    }
    let mut take = |name: &str| {
        found.data.shift_remove(name).and_then(|value| value.as_str().map(String::from)).unwrap_or_default()
    };
    let (secret, git_name, git_email) = (take("token"), take("hostUserName"), take("hostUserEmail"));
    found.data.extend(object! { "hostUserName": git_name, "hostUserEmail": git_email });
    service.principal(caller).await?;
    let linking = Linking { secrets: Secrets { secret, refresh_token: None }, git_name, git_email, expires_at: None };
    service.link_github(CredentialRow { principal: Some(caller), ..CredentialRow::default() }, linking).await?;
    let mut reply = describe(service, caller, true).await?;
    reply.data.extend(found.data);
    Ok(reply)
}

async fn describe(service: &Arc<Service>, owner: OwnerId, is_own: bool) -> Result<Reply, Failure> {
    let gone = || {
        Failure::new(Code::NotPermitted, "The workspace's owner may not use this server now, so it has no credentials.")
    };
    let (person, rows) = service.credentials_of(owner).await?.ok_or_else(gone)?;
    let (host, url) = (service.github.host(), format!("{}{PATH}", service.base));
    let row =
        rows.iter().find(|row| row.name == GITHUB && row.account.as_ref().is_some_and(|account| account.host == host));
    let secrets = match row {
        Some(row) => service.usable_secrets(row).await?,
        None => None,
    };
    let stored = row.and_then(|row| row.account.as_ref()).map(|account| account.login.clone());
    let (login, state) = match (secrets, row) {
        (None, Some(row)) if service.secrets_of(row).is_none() => (None, format!("The linked account {WRONG_KEY}.")),
        (None, _) => (None, format!("No account on {host} is linked.")),
        (Some(secrets), _) => match service.github.account(&secrets.secret).await {
            Ok(account) => (Some(account.login.clone()), format!("git and gh act as {} on {host}.", account.login)),
            Err(failure) if failure.is(Code::GithubFailed) => (None, failure.message),
            Err(failure) => (stored, format!("An account is linked, but was not checked. {}", failure.message)),
        },
    };
    let (name, email) = author(&person, &rows);
    let others: Vec<_> = rows
        .iter()
        .filter(|row| row.name != GITHUB)
        .map(|row| object! { "name": row.name, "hosts": row.hosts, "variables": row.variables })
        .collect();
    let data = object! { "statusSummary": state, "userName": name, "userEmail": email, "linked": login.is_some(), "login": login, "link_url": url, "other_credentials": others };
    let mut reply = Reply::new(state, data);
    if login.is_none() {
        let who = if is_own { "the user".to_owned() } else { format!("its owner, {},", person.name) };
        reply.note(&format!("Ask {who} to open {url} and link one. Do not ask for a token in the chat."));
    }
    Ok(reply)
}
