//! `devbox_job_list`.

use toolyard_catalog::args::{JobList, JobOrder};
use toolyard_catalog::{Failure, Reply, arguments_of, excerpt, object};
use toolyard_proto::DEFAULT_WORKSPACE;
use toolyard_proto::v1::ToolCall;

use super::record::brief;
use super::{cut_page, listed};
use crate::Service;
use crate::error::Result;
use crate::store::{JobFilter, Status};

pub async fn list(service: &Service, call: &ToolCall) -> Result<Reply> {
    let (owner, args): (_, JobList) = (call.owner()?, arguments_of(call)?);
    let workspace = match args.workspace.as_deref() {
        None => None,
        Some(name) => match service.find_workspace(call.caller(), name).await? {
            Some(workspace) => Some(workspace.id),
            // Not used yet, so its owner has no jobs in it.
            None if name == DEFAULT_WORKSPACE => Some(toolyard_proto::WorkspaceId::random()),
            None => return Err(service.no_such_workspace(owner, name).await?.into()),
        },
    };
    let bad_cursor = |_| Failure::invalid("`cursor` must be the next_cursor of an earlier page.");
    let filter = JobFilter {
        task_id: args.task_id.as_deref(),
        statuses: args.statuses.iter().map(|name| status_named(name)).collect::<Result<_>>()?,
        workspace,
        newest_first: args.order == JobOrder::Newest,
        after: args.page.cursor.map(|cursor| cursor.parse()).transpose().map_err(bad_cursor)?,
        limit: args.page.limit + 1,
    };
    let mut jobs = service.store.jobs(owner, &filter).await?;
    let more = cut_page(&mut jobs, args.page.limit);
    let data = object! {
        "jobs": jobs.iter().map(|job| brief(service, job)).collect::<Vec<_>>(),
        "next_cursor": jobs.last().filter(|_| more).map(|job| job.id.as_str()),
        "order": args.order,
        "limit": args.page.limit,
    };
    Ok(Reply::new(listed("Jobs", jobs.len(), more), data))
}

fn status_named(name: &str) -> Result<Status> {
    let found = Status::NAMED.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    Ok(found.map(|(_, status)| *status).ok_or_else(|| {
        let names = Status::NAMED.map(|(known, _)| known).join(", ");
        Failure::invalid(format!("`statuses` must hold only {names}, not {:?}.", excerpt(name, 60)))
    })?)
}
