//! The `share` and `unshare` actions of `devbox_workspace`.

use serde_json::json;
use toolyard_catalog::args::{ManageWorkspace, Sharing, WorkspaceAction};
use toolyard_catalog::{Code, Failure, JsonObject, Reply, Scope, access, object};
use toolyard_proto::member_name;
use toolyard_proto::v1::Principal;

use crate::Service;
use crate::error::Result;
use crate::store::WorkspaceRow;

const MAX_GRANTEES: usize = 100;

pub async fn change(
    service: &Service,
    caller: &Principal,
    workspace: &WorkspaceRow,
    args: &ManageWorkspace,
) -> Result<Reply> {
    let nobody = || Failure::invalid("`with` must be one e-mail address, group:NAME or service:NAME.");
    let (name, grantee) = (&workspace.name, args.with.as_deref().and_then(member_name).ok_or_else(nobody)?);
    let writes = matches!(args.action, WorkspaceAction::Share).then(|| args.access == Some(Sharing::Write));
    let others = workspace.readers.iter().chain(&workspace.writers).filter(|listed| **listed != grantee).count();
    let was_shared = others < workspace.readers.len() + workspace.writers.len();
    if writes.is_some() && others >= MAX_GRANTEES {
        let message =
            format!("A workspace can be shared with {MAX_GRANTEES} people and groups. Share it with a group.");
        return Err(Failure::new(Code::LimitExceeded, message).into());
    }
    service.store.share(workspace.id, &caller.name, &grantee, writes).await?;
    service.access_changed(workspace).await?;
    let shared_as = format!("{}/{name}", caller.name);
    let summary = match writes {
        Some(true) => format!(
            "{grantee} can now work in {name:?}, with your credentials, by passing {shared_as:?} as `workspace`."
        ),
        Some(false) => format!("{grantee} can now read {name:?}, by passing {shared_as:?} as `workspace`."),
        None if was_shared => format!("{name:?} is no longer shared with {grantee}."),
        None => format!("{name:?} was not shared with {grantee}; shared_with says with whom it is."),
    };
    let mut data = object! { "workspace": name, "shared_as": shared_as };
    data.extend(service.find_workspace(caller, name).await?.iter().flat_map(|workspace| facts(caller, workspace)));
    Ok(Reply::new(summary, data))
}

/// What the caller may do in it. Only its owner sees who else may.
pub fn facts(caller: &Principal, workspace: &WorkspaceRow) -> JsonObject {
    if caller.id != workspace.owner.to_string() {
        let writes = access::may_use(caller, &workspace.message(), Scope::Exec).is_ok();
        return object! { "access": if writes { "write" } else { "read" }, "owner": workspace.owner_name };
    }
    let readers = workspace.readers.iter().map(|grantee| json!({ "with": grantee, "access": "read" }));
    let writers = workspace.writers.iter().map(|grantee| json!({ "with": grantee, "access": "write" }));
    object! { "access": "owner", "shared_with": readers.chain(writers).collect::<Vec<_>>() }
}
