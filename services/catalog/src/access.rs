//! Who may use a workspace. The job service and the executor both ask, since either can be the first to see a call.

use toolyard_proto::GROUP_PREFIX;
use toolyard_proto::v1::{Principal, Workspace};

use crate::{Code, Failure, Scope};

/// The names by which a workspace can be shared with the caller.
pub fn grantees(caller: &Principal) -> Vec<String> {
    let groups = caller.groups.iter().map(|group| format!("{GROUP_PREFIX}{group}"));
    std::iter::once(caller.name.clone()).chain(groups).collect()
}

/// Whether the workspace is the caller's, or is shared with them for a tool of this scope, and their role allows
/// its profile. Stopping and rebuilding it is its owner's alone.
pub fn may_use(caller: &Principal, workspace: &Workspace, scope: Scope) -> Result<(), Failure> {
    if caller.id != workspace.owner {
        let names = grantees(caller);
        let is_among = |listed: &[String]| listed.iter().any(|grantee| names.contains(grantee));
        let refuse = |why: &str| Err(Failure::new(Code::NotPermitted, why));
        match (is_among(&workspace.writers), is_among(&workspace.readers), scope) {
            (false, false, _) => return Err(Failure::new(Code::WorkspaceNotFound, "You have no such workspace.")),
            (_, _, Scope::Read) | (true, _, Scope::Exec) => {}
            (_, _, Scope::Exec) => {
                return refuse("This workspace is shared with you for reading. Ask its owner for more.");
            }
            _ => return refuse("Only its owner can start, stop or rebuild a shared workspace."),
        }
    }
    if workspace.host_seat { Ok(()) } else { may_use_profile(caller, &workspace.profile) }
}

pub fn may_use_profile(caller: &Principal, profile: &str) -> Result<(), Failure> {
    if caller.profiles.is_empty() || caller.profiles.iter().any(|allowed| allowed == profile) {
        return Ok(());
    }
    let allowed = caller.profiles.join(", ");
    let message = format!("Your role does not allow the profile {profile:?}. Use a workspace with one of: {allowed}.");
    Err(Failure::new(Code::NotPermitted, message))
}

/// A workspace on the host back end reaches all that the worker's user can, other people's workspaces included. The
/// operator is the one principal of an installation that has no others, and needs nothing more for it.
pub fn may_use_host(caller: &Principal, scope: Scope) -> Result<(), Failure> {
    let needed = scope.on_host();
    if needed.is_in(&caller.scopes) || caller.is_operator() {
        return Ok(());
    }
    Err(Failure::new(
        Code::ScopeRequired,
        format!("A workspace on the host back end needs the scope {}.", needed.name()),
    ))
}

/// The refusal of a change that a restore or a move would lose.
pub fn frozen() -> Failure {
    let message = "The workspace is being restored or moved, so nothing was done. It can be read; try again shortly.";
    Failure::new(Code::WorkspaceBusy, message)
}
