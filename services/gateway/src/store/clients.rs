//! OAuth clients.

use chrono::{DateTime, Utc};
use sqlx::types::Json;

use super::{Store, Stored, promptly};
use crate::identity::Hash;
use crate::oauth::ClientMetadata;

/// More unused clients than one address has any use for.
const HOARD: i64 = 100;

#[derive(sqlx::FromRow)]
pub struct ClientRow {
    pub metadata: Json<ClientMetadata>,
    pub secret_hash: Option<Hash>,
    pub fetched_at: Option<DateTime<Utc>>,
    pub known: bool,
}

impl Store {
    pub async fn client(&self, id: &str) -> Stored<Option<ClientRow>> {
        let sql = "SELECT metadata, secret_hash, fetched_at, known FROM clients WHERE id = $1";
        self.for_anyone(sqlx::query_as(sql).bind(id).fetch_optional(&self.pool)).await
    }

    /// False if there is no room. Room is made only by dropping a client that has no grant and has been idle: for
    /// longer than a sign-in takes if nobody ever signed in through it, and else for a month. An address that hoards
    /// clients which nobody has used loses them sooner to others. Registrations at the same moment can pass the limit
    /// by a few.
    pub async fn register_client(
        &self,
        id: &str,
        metadata: &ClientMetadata,
        secret: Option<Hash>,
        address: &str,
        limit: u32,
    ) -> Stored<bool> {
        let sql = "WITH load AS (SELECT count(*) >= $4 AS is_full FROM clients WHERE fetched_at IS NULL),
                   hoarders AS (SELECT address FROM clients WHERE NOT known AND address <> $5 GROUP BY 1 HAVING count(*) > $6),
                   dropped AS (
                       DELETE FROM clients WHERE id = (
                           SELECT id FROM clients WHERE (SELECT is_full FROM load) AND fetched_at IS NULL
                               AND (used_at < now() - CASE WHEN known THEN interval '30 days' ELSE interval '20 minutes' END
                                   OR (NOT known AND address IN (SELECT address FROM hoarders)))
                               AND NOT EXISTS (SELECT FROM grants WHERE client = clients.id)
                           ORDER BY known, used_at LIMIT 1 FOR UPDATE SKIP LOCKED)
                       RETURNING 1)
                   INSERT INTO clients (id, metadata, secret_hash, address)
                   SELECT $1, $2, $3, $5 FROM load WHERE NOT is_full OR EXISTS (SELECT FROM dropped)";
        let insert = sqlx::query(sql).bind(id).bind(Json(metadata)).bind(secret).bind(i64::from(limit));
        Ok(self.for_anyone(insert.bind(address).bind(HOARD).execute(&self.pool)).await?.rows_affected() == 1)
    }

    /// Keeps a client from being dropped while someone signs in through it.
    pub async fn touch_client(&self, id: &str) -> Stored<()> {
        let update = sqlx::query("UPDATE clients SET used_at = now() WHERE id = $1").bind(id);
        promptly(update.execute(&self.pool)).await.map(drop)
    }

    /// True for one caller in five minutes, who is then to read the client's document again.
    pub async fn claim_document_check(&self, id: &str) -> Stored<bool> {
        let sql = "UPDATE clients SET checked_at = now() WHERE id = $1 AND checked_at < now() - interval '5 minutes'";
        Ok(promptly(sqlx::query(sql).bind(id).execute(&self.pool)).await?.rows_affected() == 1)
    }

    pub async fn store_document(&self, id: &str, metadata: &ClientMetadata) -> Stored<()> {
        let sql = "INSERT INTO clients (id, metadata, fetched_at, checked_at) VALUES ($1, $2, now(), now())
                   ON CONFLICT (id) DO UPDATE SET metadata = $2, fetched_at = now(), checked_at = now()";
        promptly(sqlx::query(sql).bind(id).bind(Json(metadata)).execute(&self.pool)).await.map(drop)
    }

    /// False if it was spent before.
    pub async fn spend_assertion(&self, id: Hash, expires_at: DateTime<Utc>) -> Stored<bool> {
        let insert = sqlx::query("INSERT INTO spent_assertions VALUES ($1, $2) ON CONFLICT DO NOTHING");
        Ok(promptly(insert.bind(id).bind(expires_at).execute(&self.pool)).await?.rows_affected() == 1)
    }
}
