//! Credentials that a workspace can use but not read. They are stored here, and given only to the executor that holds
//! one of their owner's workspaces, whose proxy puts them into requests.

mod github;
pub mod page;
pub mod tools;
mod vault;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use toolyard_catalog::{Code, Failure, excerpt};
use toolyard_common::bus::Request;
use toolyard_proto::subjects::{self, Executor, Sites};
use toolyard_proto::v1::{EgressRefusal, Empty, Fault, Hold, HolderRequest, Keyring, KeyringChanged, KeyringEntry};
use toolyard_proto::{OwnerId, email_address};

pub use self::github::{Account, GITHUB, Github, Linking};
pub use self::vault::Vault;
use crate::Service;
use crate::audit::{Entry, Kind};
use crate::dispatch::jobs_failure;
use crate::identity::Claims;
use crate::store::{CredentialRow, PrincipalRow};

const TELL_WITHIN: Duration = Duration::from_secs(2);

pub const WRONG_KEY: &str =
    "was encrypted with a key that this gateway lacks; every gateway needs the same TOOLYARD_SECRET_KEY";

/// What is sealed. It is stored data.
#[derive(Default, Serialize, Deserialize)]
pub struct Secrets {
    pub secret: String,
    pub refresh_token: Option<String>,
}

/// So that someone who can write to the database cannot have a secret sent elsewhere.
fn purpose(row: &CredentialRow) -> String {
    serde_json::json!([row.holder(), row.name, row.hosts, row.header]).to_string()
}

/// The proxy relies on these characters, and a short secret would be masked where it is not meant.
pub fn check_secret(secret: &str) -> Result<(), Failure> {
    let is_valid = (8..=8192).contains(&secret.len()) && secret.bytes().all(|byte| byte.is_ascii_graphic());
    is_valid.then_some(()).ok_or_else(|| Failure::invalid("A secret is 8 to 8192 characters of ASCII, with no spaces."))
}

pub async fn serve_sites(service: &Arc<Service>) -> anyhow::Result<()> {
    let (keeper, auditor) = (service.clone(), service.clone());
    let keyring = move |request| keyring_for_site(keeper.clone(), request);
    service.bus.serve(&service.tasks, Sites::All.keyring(), keyring).await?;
    service
        .bus
        .serve(&service.tasks, Sites::All.egress_refused(), move |request| audit_refusal(auditor.clone(), request))
        .await
}

/// Whose the workspace is comes from the job service, never from the site.
async fn keyring_for_site(service: Arc<Service>, request: Request<Hold>) -> Result<Keyring, Fault> {
    let question =
        HolderRequest { site: request.site.map(|site| site.to_string()).unwrap_or_default(), hold: Some(request.body) };
    let workspace =
        service.bus.request(subjects::holder(), &question).await.map_err(|error| jobs_failure(error, true))?;
    let Some((owner, rows)) = service.credentials_of(workspace.owner.parse().map_err(Failure::from)?).await? else {
        return Ok(Keyring::default());
    };
    let (git_name, git_email) = author(&owner, &rows);
    let mut entries = Vec::new();
    for row in rows {
        // One that another gateway could open stays listed, so that it does not come and go in the workspace.
        let usable =
            service.usable_secrets(&row).await?.or_else(|| service.secrets_of(&row).is_none().then(Secrets::default));
        if let Some(Secrets { secret, .. }) = usable {
            let github_host = row.account.map(|account| account.0.host).unwrap_or_default();
            entries.push(KeyringEntry {
                name: row.name,
                hosts: row.hosts,
                header: row.header,
                variables: row.variables,
                secret,
                github_host,
            });
        }
    }
    Ok(Keyring { entries, git_name, git_email })
}

async fn audit_refusal(service: Arc<Service>, request: Request<EgressRefusal>) -> Result<Empty, Fault> {
    let EgressRefusal { owner, workspace, target, cause } = request.body;
    let site = request.site.map(|site| site.to_string()).unwrap_or_default();
    let mut entry = Entry::new(Kind::Refusal, "egress", "EGRESS_REFUSED")
        .because(&format!("{} Site: {site}.", excerpt(&cause, 400)));
    entry = entry.with_arguments(&toolyard_catalog::object! { "host": excerpt(&target, 300) }, None);
    entry.workspace = Some(excerpt(&workspace, 100)).filter(|name| !name.is_empty());
    if let Ok(id) = owner.parse()
        && let Ok(Some(known)) = service.principal(id).await
    {
        entry = entry.of(known.who());
    }
    service.audit.record_cheap_refusal(entry);
    Ok(Empty {})
}

/// The name and address of commits: those copied from a host, or else the sign-in's, or else the GitHub account's.
fn author(owner: &PrincipalRow, rows: &[CredentialRow]) -> (String, String) {
    let own = rows.iter().filter(|row| row.principal.is_some()).find_map(|row| row.account.as_ref());
    let account = own.map(|account| account.0.clone()).unwrap_or_default();
    let address = email_address(&owner.name);
    let names = [
        account.git_name,
        owner.display_name.clone(),
        account.name,
        account.login,
        owner.name.split('@').next().unwrap_or_default().to_owned(),
    ];
    let addresses = [account.git_email, address.unwrap_or_default(), account.no_reply];
    let first = |choices: &[String]| choices.iter().find(|choice| !choice.is_empty()).cloned().unwrap_or_default();
    (first(&names), first(&addresses))
}

impl Service {
    /// The operator has no row until one is needed.
    pub async fn principal(&self, id: OwnerId) -> Result<Option<PrincipalRow>, Failure> {
        Ok(match self.store.principals(Some(&id.to_string())).await?.pop() {
            None if id == OwnerId::operator() => Some(self.store.record_principal(&Claims::operator()).await?),
            found => found,
        })
    }

    /// `None` for someone who may not use this server any more.
    async fn credentials_of(&self, id: OwnerId) -> Result<Option<(PrincipalRow, Vec<CredentialRow>)>, Failure> {
        let Some((role, owner)) = self.principal(id).await?.and_then(|row| Some((self.admit(&row).ok()?, row))) else {
            return Ok(None);
        };
        Ok(Some((owner, self.store.credentials_of(id, &role.roles).await?)))
    }

    pub fn secrets_of(&self, row: &CredentialRow) -> Option<Secrets> {
        self.vault.open(&purpose(row), &row.sealed)
    }

    fn seal(&self, row: &CredentialRow, secrets: &Secrets) -> Result<Vec<u8>, Failure> {
        self.vault
            .seal(&purpose(row), secrets)
            .map_err(|error| Failure::new(Code::Internal, format!("It cannot be encrypted: {error:#}.")))
    }

    pub async fn set_credential(&self, row: CredentialRow, secrets: &Secrets) -> Result<(), Failure> {
        check_secret(&secrets.secret)?;
        self.store.set_credential(&CredentialRow { sealed: self.seal(&row, secrets)?, ..row.clone() }).await?;
        self.keyring_changed(row.principal).await;
        Ok(())
    }

    /// Only the row's holder and name count. False if there was none.
    pub async fn remove_credential(&self, row: &CredentialRow) -> Result<bool, Failure> {
        let was_there = self.store.remove_credential(row).await?;
        self.keyring_changed(row.principal).await;
        Ok(was_there)
    }

    /// An executor that misses this stops using an old secret within seconds, and learns of a new one within a minute.
    pub async fn keyring_changed(&self, owner: Option<OwnerId>) {
        let notice = KeyringChanged { owner: owner.map(|id| id.to_string()).unwrap_or_default() };
        let workers = self.overview("").await.unwrap_or_default().workers;
        let executors: Vec<_> =
            workers.iter().filter_map(|worker| worker.site.parse().ok().zip(worker.executor.parse().ok())).collect();
        join_all(
            executors
                .iter()
                .map(|(site, id)| self.bus.request_within(TELL_WITHIN, Executor(site, *id).keyring_changed(), &notice)),
        )
        .await;
    }

    /// After a change of key, so that the old one can be dropped.
    pub async fn reseal_credentials(&self) -> Result<(), Failure> {
        for row in self.store.all_credentials().await?.into_iter().filter(|row| !self.vault.has_newest_key(&row.sealed))
        {
            match self.secrets_of(&row) {
                Some(secrets) => self.store.reseal(&row, &self.seal(&row, &secrets)?).await?,
                None => tracing::warn!(credential = row.name, holder = row.holder(), "it {WRONG_KEY}"),
            }
        }
        Ok(())
    }
}
