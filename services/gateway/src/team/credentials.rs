//! `toolyard credential`.

use http::HeaderName;
use toolyard_catalog::{Failure, excerpt, object};
use toolyard_common::settings::host_and_port;
use toolyard_proto::v1::credential_name::Holder;
use toolyard_proto::v1::{CredentialName, SetCredential};

use super::{Done, listed, noted, users};
use crate::Service;
use crate::credentials::{GITHUB, Linking, Secrets};
use crate::store::CredentialRow;

const MAX_LISTED: usize = 20;

/// The proxy sets or drops these itself.
const NOT_FOR_SECRETS: [&str; 5] = ["host", "connection", "content-length", "transfer-encoding", "accept-encoding"];

/// A row with only its name and holder, and the holder in words.
async fn named(service: &Service, given: &CredentialName) -> Result<(CredentialRow, String), Failure> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    if !(1..=63).contains(&given.name.len()) || !given.name.chars().all(is_plain) {
        return Err(Failure::invalid(
            "a credential's name is 1 to 63 lower-case letters, digits, hyphens and underscores",
        ));
    }
    let row = CredentialRow { name: given.name.clone(), ..CredentialRow::default() };
    match given.holder.as_ref().ok_or_else(|| Failure::invalid("give --user or --role"))? {
        Holder::Role(role) => Ok((
            CredentialRow { role: Some(role.replace('\0', "")), ..row },
            format!("the role {}", excerpt(role, 100)),
        )),
        Holder::User(user) => users::existing(service, user)
            .await
            .map(|user| (CredentialRow { principal: Some(user.id), ..row }, user.name)),
    }
}

pub async fn set(service: &Service, request: &SetCredential) -> Done {
    let (row, holder) = named(service, &request.name.clone().unwrap_or_default()).await?;
    let roles = service.identity.roles.names();
    if row.role.as_ref().is_some_and(|role| !roles.contains(&role.as_str())) {
        return Err(Failure::invalid(format!("there is no such role; the roles are {}", roles.join(", "))));
    }
    let secrets = Secrets { secret: request.secret.clone(), refresh_token: None };
    if row.name == GITHUB {
        if !request.hosts.is_empty() || !request.variables.is_empty() || !request.header.is_empty() {
            return Err(Failure::invalid(
                "the credential github takes no --host, --env or --header; its host is TOOLYARD_GITHUB_URL's",
            ));
        }
        let account = service.link_github(row, Linking { secrets, ..Linking::default() }).await?;
        return Ok(noted([format!("In the workspaces of {holder}, git and gh now act as {}.", account.login)]));
    }
    let host = |given: &String| match host_and_port(given.trim()) {
        Some((host, None | Some(443))) => Ok(host.to_string()),
        Some((host, Some(port))) => Ok(format!("{host}:{port}")),
        None => Err(Failure::invalid(format!(
            "--host is one exact host, such as api.example.com, not {:?}",
            excerpt(given, 100)
        ))),
    };
    let hosts: Vec<_> = request.hosts.iter().map(host).collect::<Result<_, _>>()?;
    if !(1..=MAX_LISTED).contains(&hosts.len()) || request.variables.len() > MAX_LISTED {
        return Err(Failure::invalid(format!("give 1 to {MAX_LISTED} of --host, and at most {MAX_LISTED} of --env")));
    }
    let header = HeaderName::try_from(if request.header.is_empty() { "authorization" } else { &request.header });
    let header = header.ok().filter(|name| !NOT_FOR_SECRETS.contains(&name.as_str()));
    let header =
        header.ok_or_else(|| Failure::invalid("--header is the name of a header, such as X-Api-Key"))?.to_string();
    let is_variable = |name: &String| {
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if !request.variables.iter().all(is_variable) {
        return Err(Failure::invalid("--env is the name of a variable, such as API_TOKEN, without a value"));
    }
    let done = format!(
        "The workspaces of {holder} can use {} at {}, if their profile allows the host.",
        row.name,
        hosts.join(", ")
    );
    service
        .set_credential(CredentialRow { hosts, header, variables: request.variables.clone(), ..row }, &secrets)
        .await?;
    Ok(noted([done]))
}

pub async fn remove(service: &Service, request: &CredentialName) -> Done {
    let (row, holder) = named(service, request).await?;
    if !service.remove_credential(&row).await? {
        return Err(Failure::invalid(format!(
            "{holder} has no credential {}; `toolyard credential list` shows them",
            row.name
        )));
    }
    Ok(noted([format!("{} is removed from {holder}. Revoke the secret itself where it was issued.", row.name)]))
}

pub async fn list(service: &Service) -> Done {
    let people = service.store.principals(None).await?;
    let describe = |row: CredentialRow| {
        let user = people.iter().find(|person| Some(person.id) == row.principal).map(|person| &person.name);
        object! {
            "name": row.name, "user": user, "role": row.role, "hosts": row.hosts, "header": row.header, "env": row.variables,
            "login": row.account.as_ref().map(|account| &account.login), "updated": row.updated_at,
            "state": if service.secrets_of(&row).is_some() { "usable" } else { "needs another TOOLYARD_SECRET_KEY" },
        }
    };
    Ok(listed(service.store.all_credentials().await?.into_iter().map(describe)))
}
