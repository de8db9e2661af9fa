//! `toolyard workspace`.

use anyhow::Result;
use clap::Subcommand;
use toolyard_common::settings::Settings;
use toolyard_proto::v1::admin_request::Command;
use toolyard_proto::v1::{Empty, PruneWorkspace, TransferWorkspaces, WorkspaceReport, WorkspaceSummary, team_request};
use toolyard_proto::{DEFAULT_WORKSPACE, OwnerId};

use super::{Operator, print_table, printable};
use crate::print;

const DAY: u64 = 86400;

#[derive(Subcommand)]
pub enum WorkspaceCommand {
    /// List everyone's workspaces
    List,
    /// Delete idle workspaces with their files. Never a default one, or one with an unfinished job
    Prune {
        /// Unused for at least this many days
        #[arg(long, default_value_t = 30)]
        idle_days: u32,
        /// Also those whose repositories have changes or commits that are not pushed
        #[arg(long)]
        unsaved: bool,
        /// Really delete; without this, only show what would go
        #[arg(long)]
        yes: bool,
    },
    /// Give someone's workspaces to someone else. The files stay where they are, and the last owner's jobs in them end
    Transfer {
        /// A name or an id
        from: String,
        /// A name or an id
        to: String,
        /// Only this workspace
        #[arg(long)]
        name: Option<String>,
    },
}

pub async fn run(settings: &Settings, command: WorkspaceCommand) -> Result<()> {
    let operator = Operator::connect(settings).await?;
    if let WorkspaceCommand::Transfer { from, to, name } = command {
        let request = TransferWorkspaces { from, to, workspace: name.unwrap_or_default() };
        return operator.ask_gateway(team_request::Command::Transfer(request)).await.map(drop);
    }
    let workspaces = operator.ask(Command::ListWorkspaces(Empty {})).await?.workspaces;
    // With no gateway to name them, owners are shown by id.
    let users = operator.ask_gateway(team_request::Command::ListUsers(Empty {})).await.unwrap_or_default();
    let owner = |workspace: &WorkspaceSummary| {
        let name = users.iter().find(|user| user["id"] == workspace.owner).and_then(|user| user["name"].as_str());
        let is_operator = workspace.owner == OwnerId::operator().to_string();
        printable(name.unwrap_or(if is_operator { "operator" } else { &workspace.owner }))
    };
    let WorkspaceCommand::Prune { idle_days, unsaved, yes } = command else {
        return print_table(
            ["OWNER", "NAME", "SITE", "PROFILE", "IDLE DAYS", "MIB", "JOBS", "UNSAVED"],
            workspaces.iter().map(|workspace| row(owner(workspace), workspace)),
        );
    };
    let idle_seconds = u64::from(idle_days) * DAY;
    let is_idle = |workspace: &&WorkspaceSummary| {
        workspace.name != DEFAULT_WORKSPACE && workspace.idle_seconds >= idle_seconds && workspace.unfinished_jobs == 0
    };
    for workspace in workspaces.iter().filter(is_idle) {
        let request = PruneWorkspace {
            owner: workspace.owner.clone(),
            name: workspace.name.clone(),
            idle_seconds,
            even_with_unsaved_work: unsaved,
        };
        let verdict = if !unsaved && workspace.report.as_ref().is_none_or(WorkspaceReport::may_have_unsaved_work) {
            "kept, as it may have work that is not pushed (--unsaved deletes it too)".to_owned()
        } else if yes {
            operator
                .ask(Command::PruneWorkspace(request))
                .await
                .map_or_else(|error| format!("kept. {error}"), |_| "deleted".to_owned())
        } else {
            "would be deleted with --yes".to_owned()
        };
        print(&format!("{}/{}: {verdict}\n", owner(workspace), workspace.name))?;
    }
    if !workspaces.iter().any(|workspace| is_idle(&workspace)) {
        print(&format!("No workspace has been idle for {idle_days} days.\n"))?;
    }
    Ok(())
}

fn row(owner: String, workspace: &WorkspaceSummary) -> [String; 8] {
    let report = workspace.report.as_ref();
    let unsaved = match report {
        Some(report) if !report.may_have_unsaved_work() => "no",
        Some(report) if !report.incomplete => "yes",
        _ => "?",
    };
    [
        owner,
        workspace.name.clone(),
        workspace.site.clone(),
        workspace.profile.clone(),
        (workspace.idle_seconds / DAY).to_string(),
        report.and_then(|report| report.size_bytes).map_or("?".to_owned(), |size| size.div_ceil(1 << 20).to_string()),
        workspace.unfinished_jobs.to_string(),
        unsaved.to_owned(),
    ]
}
