//! Reading an issue's comments for feedback and decisions.

use toolyard_catalog::Failure;

use crate::Service;
use crate::github::{Provenance, Urgency, Written, is_ours};
use crate::protocol::signal::{Action, Signal};
use crate::store::{Received, RunRow, Stop};

/// Stores those for its unfinished runs. False if one must be looked at again.
pub async fn read(service: &Service, queue: &str, issue: i64, urgency: Urgency) -> Result<bool, Failure> {
    let mut runs = service.store.runs_of(queue, &[issue]).await?;
    runs.retain(|run| run.phase != "ended");
    if runs.is_empty() {
        return Ok(true);
    }
    let is_known = |actor: &i64| service.trusts(&[*actor]) || service.gates.is_an_approver(*actor);
    let may_count = |comment: &Written| comment.author().as_ref().is_some_and(is_known) && !is_ours(comment.body());
    let comments = service.github.comments(queue, issue, urgency, may_count).await?;
    let addressed = |comment: &Written| {
        let fault =
            |fault: &String| tracing::info!(queue, issue, comment = comment.id, "a comment is ignored: {fault}");
        let signal = Signal::parse(comment.body())?.inspect_err(fault).ok()?;
        let is_its = |run: &&RunRow| run.revision == signal.task_revision && run.run_id() == signal.run_id;
        Some((runs.iter().find(is_its)?, signal))
    };
    let (comments, signals): (Vec<_>, Vec<_>) =
        comments.iter().filter_map(|comment| Some((comment, addressed(comment)?))).unzip();
    let provenances = service.github.provenance(queue, &comments, urgency).await?;
    for ((comment, (run, signal)), provenance) in comments.iter().zip(signals).zip(provenances) {
        match provenance {
            // No later one may overtake it.
            Provenance::Stale => return Ok(false),
            Provenance::By(actors) if signal.action == Action::Cancel && service.trusts(&actors) => {
                service.store.stop_run(run.id, Stop::Cancelled).await?;
            }
            Provenance::By(actors) if signal.action != Action::Cancel && actors.iter().all(is_known) => {
                service.store.add_signal(run.id, &Received { comment: comment.id, actors, signal }).await?;
            }
            _ => {}
        }
    }
    Ok(true)
}
