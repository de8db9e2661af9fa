//! Looking into a workspace and deleting one, both of which take its executor.

use std::time::Duration;

use toolyard_catalog::{Code, Failure};
use toolyard_common::bus::BusError;
use toolyard_proto::DEFAULT_WORKSPACE;
use toolyard_proto::subjects::Executor;
use toolyard_proto::v1::{DeleteWorkspace, Ending, SnapshotAction, SnapshotTask, WorkspaceReport};

use crate::Service;
use crate::error::{Error, Result};
use crate::store::WorkspaceRow;

/// The longest that an executor is given, which is for ending work and deleting files.
pub const EXECUTOR_LIMIT: Duration = Duration::from_secs(30);
const INSPECT_LIMIT: Duration = Duration::from_secs(8);

impl Service {
    /// `None` if the workspace cannot be looked into now.
    pub async fn inspect(&self, workspace: &WorkspaceRow) -> Result<Option<WorkspaceReport>> {
        let hold = workspace.message().hold.unwrap_or_default();
        let report = self
            .bus
            .request_within(INSPECT_LIMIT, Executor(&workspace.site, workspace.executor).inspect(), &hold)
            .await
            .ok();
        if let Some(report) = &report {
            self.store.store_report(workspace.id, report).await?;
        }
        Ok(report)
    }

    /// False if its site is offline and `force` is set: the workspace is then forgotten, and its files stay there.
    pub async fn delete_workspace(&self, workspace: WorkspaceRow, force: bool) -> Result<bool> {
        if workspace.name == DEFAULT_WORKSPACE {
            return Err(Failure::invalid(
                "The default workspace cannot be deleted. Remove its files with devbox_exec.",
            )
            .into());
        }
        self.check_no_jobs(&workspace, force).await?;
        self.destroy_workspace(workspace, force).await
    }

    /// A copy that lost its runner to a restore would begin again, and save the restored files as the work.
    pub async fn check_not_being_copied(&self, workspace: &WorkspaceRow) -> Result<()> {
        let reads = |task: &SnapshotTask| {
            matches!(task.action(), SnapshotAction::Take | SnapshotAction::Fork)
                && task.workspace == workspace.id.to_string()
        };
        let Some((job, _)) = self.store.snapshot_tasks().await?.into_iter().find(|(_, task)| reads(task)) else {
            return Ok(());
        };
        let message =
            format!("{job} is copying {:?}, so nothing was done. Wait for that job, or cancel it.", workspace.name);
        Err(Failure::new(Code::WorkspaceBusy, message).into())
    }

    pub async fn check_no_jobs(&self, workspace: &WorkspaceRow, force: bool) -> Result<()> {
        if !force {
            self.check_not_being_copied(workspace).await?;
        }
        let Some(count) = self.store.unfinished_by_workspace().await?.remove(&workspace.id).filter(|_| !force) else {
            return Ok(());
        };
        let (name, advice) = (&workspace.name, "devbox_job_list shows them. Wait, or set force to cancel them.");
        Err(Failure::new(Code::WorkspaceBusy, format!("Unfinished jobs in {name:?}: {count}. {advice}")).into())
    }

    pub async fn destroy_workspace(&self, workspace: WorkspaceRow, force: bool) -> Result<bool> {
        let files_are_gone = match self.with_living_holder(workspace.clone()).await {
            Ok(workspace) => {
                let request = DeleteWorkspace { hold: workspace.message().hold, force };
                let subject = Executor(&workspace.site, workspace.executor).delete();
                self.bus.request_within(EXECUTOR_LIMIT, subject, &request).await.map_err(|error| match error {
                    BusError::Refused(fault) => fault.into(),
                    _ => Failure::new(
                        Code::OutcomeUnknown,
                        "The worker did not confirm the deletion. Call again to finish it.",
                    ),
                })?;
                true
            }
            Err(Error::Refused(failure)) if failure.is(Code::NoWorker) && force => false,
            Err(error) => return Err(error),
        };
        self.forget_workspace(&workspace).await?;
        Ok(files_are_gone)
    }

    pub async fn forget_workspace(&self, workspace: &WorkspaceRow) -> Result<()> {
        let unstarted =
            Failure::new(Code::Cancelled, "Its workspace was deleted before it started.").outcome(Ending::Cancelled);
        Ok(self.store.delete_workspace(workspace.id, &unstarted).await?)
    }
}
