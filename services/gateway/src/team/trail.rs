//! `toolyard audit` and `toolyard usage`.

use serde_json::Value;
use toolyard_catalog::Failure;
use toolyard_proto::member_name;
use toolyard_proto::v1::{AuditFilter, AuditQuery, UsageQuery};

use super::{Done, listed};
use crate::Service;
use crate::store::AuditCursor;

const MAX_PAGE: u32 = 1000;

/// Also writes what this replica holds, so that the operator sees what has just happened.
async fn prepared(service: &Service, filter: Option<&AuditFilter>) -> Result<AuditFilter, Failure> {
    service.audit.flush().await?;
    let filter = filter.cloned().unwrap_or_default();
    Ok(AuditFilter { user: filter.user.map(|user| member_name(&user).unwrap_or(user)), ..filter })
}

pub async fn entries(service: &Service, query: &AuditQuery) -> Done {
    let filter = prepared(service, query.filter.as_ref()).await?;
    let after: Option<AuditCursor> = query.after_time.parse().ok().zip(query.after_id.parse().ok());
    let entries = service.store.audit(&filter, query.newest_first, after, query.limit.min(MAX_PAGE)).await?;
    Ok(listed(entries.into_iter().map(|entry| {
        let mut row = serde_json::to_value(&entry).unwrap_or_default();
        row["arguments"] = entry.arguments.and_then(|text| serde_json::from_str::<Value>(&text).ok()).into();
        row
    })))
}

pub async fn usage(service: &Service, query: &UsageQuery) -> Done {
    let sums = service.store.usage(&prepared(service, query.filter.as_ref()).await?, &query.by).await?;
    sums.map(listed).ok_or_else(|| Failure::unsupported_tool(&format!("usage by {}", query.by)))
}
