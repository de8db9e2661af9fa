//! Workspaces' credentials. Secrets arrive here sealed.

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use toolyard_proto::OwnerId;
use uuid::Uuid;

use super::{Store, Stored, promptly};
use crate::credentials::Account;

#[derive(Clone, Default, sqlx::FromRow)]
pub struct CredentialRow {
    pub id: Uuid,
    pub principal: Option<OwnerId>,
    pub role: Option<String>,
    pub name: String,
    pub hosts: Vec<String>,
    pub header: String,
    pub variables: Vec<String>,
    pub sealed: Vec<u8>,
    pub account: Option<Json<Account>>,
    pub expires_at: Option<DateTime<Utc>>,
    pub renewal_failed: bool,
    /// When it was last set. Renewing and resealing leave this alone.
    pub updated_at: DateTime<Utc>,
}

impl CredentialRow {
    /// As the table's index has it.
    pub fn holder(&self) -> String {
        self.principal.map_or_else(|| role_holder(self.role.as_deref().unwrap_or_default()), |id| id.to_string())
    }
}

fn role_holder(role: &str) -> String {
    format!("role:{role}")
}

macro_rules! select_credentials {
    ($rest:literal) => {
        concat!(
            "SELECT id, principal, role, name, hosts, header, variables, sealed, account, expires_at, renewal_failed,
                    updated_at
             FROM credentials ",
            $rest
        )
    };
}

impl Store {
    /// One of each name: a person's own comes before a role's.
    pub async fn credentials_of(&self, principal: OwnerId, roles: &[String]) -> Stored<Vec<CredentialRow>> {
        let holders: Vec<_> = roles.iter().map(|role| role_holder(role)).chain([principal.to_string()]).collect();
        let sql = select_credentials!(
            "WHERE coalesce(principal::text, 'role:' || role) = ANY($1) ORDER BY name, role NULLS FIRST"
        );
        let mut rows: Vec<CredentialRow> = promptly(sqlx::query_as(sql).bind(holders).fetch_all(&self.pool)).await?;
        rows.dedup_by(|later, first| later.name == first.name);
        Ok(rows)
    }

    pub async fn all_credentials(&self) -> Stored<Vec<CredentialRow>> {
        promptly(sqlx::query_as(select_credentials!("ORDER BY name, role, principal")).fetch_all(&self.pool)).await
    }

    pub async fn credential_row(&self, id: Uuid) -> Stored<Option<CredentialRow>> {
        promptly(sqlx::query_as(select_credentials!("WHERE id = $1")).bind(id).fetch_optional(&self.pool)).await
    }

    /// Replaces the holder's credential of that name.
    pub async fn set_credential(&self, row: &CredentialRow) -> Stored<()> {
        let sql = "INSERT INTO credentials (principal, role, name, hosts, header, variables, sealed, account, expires_at)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
                   ON CONFLICT ((coalesce(principal::text, 'role:' || role)), name) DO UPDATE SET hosts = $4, header = $5,
                       variables = $6, sealed = $7, account = $8, expires_at = $9, renewing_until = NULL, updated_at = now()";
        let query =
            sqlx::query(sql).bind(row.principal).bind(&row.role).bind(&row.name).bind(&row.hosts).bind(&row.header);
        let query = query.bind(&row.variables).bind(&row.sealed).bind(&row.account).bind(row.expires_at);
        promptly(query.execute(&self.pool)).await.map(drop)
    }

    /// False if there was none.
    pub async fn remove_credential(&self, row: &CredentialRow) -> Stored<bool> {
        let sql = "DELETE FROM credentials WHERE coalesce(principal::text, 'role:' || role) = $1 AND name = $2";
        Ok(promptly(sqlx::query(sql).bind(row.holder()).bind(&row.name).execute(&self.pool)).await?.rows_affected() > 0)
    }

    /// A refresh token works once, so only the gateway that gets `true` may use it.
    pub async fn claim_renewal(&self, row: &CredentialRow) -> Stored<bool> {
        let sql = "UPDATE credentials SET renewing_until = now() + interval '30 s', renewal_failed = false
                   WHERE id = $1 AND sealed = $2 AND coalesce(renewing_until < now(), true)";
        Ok(promptly(sqlx::query(sql).bind(row.id).bind(&row.sealed).execute(&self.pool)).await?.rows_affected() > 0)
    }

    /// This and the next two do nothing if the credential has been set anew since `row` was read.
    pub async fn store_renewal(
        &self,
        row: &CredentialRow,
        sealed: &[u8],
        expires_at: Option<DateTime<Utc>>,
    ) -> Stored<()> {
        let sql = "UPDATE credentials SET sealed = $3, expires_at = $4, renewing_until = NULL WHERE id = $1 AND updated_at = $2";
        let query = sqlx::query(sql).bind(row.id).bind(row.updated_at).bind(sealed).bind(expires_at);
        promptly(query.execute(&self.pool)).await.map(drop)
    }

    pub async fn note_failed_renewal(&self, row: &CredentialRow) -> Stored<()> {
        let sql = "UPDATE credentials SET renewal_failed = true WHERE id = $1 AND updated_at = $2";
        promptly(sqlx::query(sql).bind(row.id).bind(row.updated_at).execute(&self.pool)).await.map(drop)
    }

    pub async fn remove_unrenewable(&self, row: &CredentialRow) -> Stored<()> {
        let sql = "DELETE FROM credentials WHERE id = $1 AND updated_at = $2";
        promptly(sqlx::query(sql).bind(row.id).bind(row.updated_at).execute(&self.pool)).await.map(drop)
    }

    /// Does nothing if its secrets have changed since `row` was read.
    pub async fn reseal(&self, row: &CredentialRow, sealed: &[u8]) -> Stored<()> {
        let sql = "UPDATE credentials SET sealed = $3 WHERE id = $1 AND sealed = $2";
        promptly(sqlx::query(sql).bind(row.id).bind(&row.sealed).bind(sealed).execute(&self.pool)).await.map(drop)
    }
}
