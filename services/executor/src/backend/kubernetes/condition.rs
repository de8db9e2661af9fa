//! What a pod's status means for whoever waits for it.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition};
use toolyard_catalog::excerpt;

use crate::backend::Loss;

const PULL_FAILURES: [&str; 5] =
    ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable"];

pub enum Condition {
    /// A node may yet come free, or be added.
    Unschedulable(String),
    Starting,
    /// Waiting will not help.
    Stuck(String),
    Running,
    /// Its container has ended. If the kubelet evicted it, that is said only with the pod's own end.
    Exiting,
    /// It is being deleted, and its processes may still run.
    Leaving(Loss),
    Ended(Loss),
}

impl Condition {
    pub fn of(pod: &Pod) -> Self {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        if matches!(phase, Some("Succeeded" | "Failed")) {
            return Self::Ended(loss(pod));
        }
        if pod.metadata.deletion_timestamp.is_some() {
            return Self::Leaving(loss(pod));
        }
        if exit(pod).is_some() {
            return Self::Exiting;
        }
        if let Some(cause) = containers(pod).find_map(why_stuck) {
            return Self::Stuck(cause);
        }
        match condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False") {
            Some(scheduled) => {
                Self::Unschedulable(format!("its pod cannot be scheduled{}", quoted(&scheduled.message)))
            }
            None if phase == Some("Running") => Self::Running,
            None => Self::Starting,
        }
    }

    pub fn loss(self) -> Option<Loss> {
        if let Self::Leaving(loss) | Self::Ended(loss) = self { Some(loss) } else { None }
    }
}

/// Of the init container if that failed, or else of the sandbox's.
pub fn exit(pod: &Pod) -> Option<&ContainerStateTerminated> {
    containers(pod).find_map(|container| {
        let exit = container.state.as_ref()?.terminated.as_ref()?;
        (exit.exit_code != 0 || container.name == super::blueprint::CONTAINER).then_some(exit)
    })
}

fn loss(pod: &Pod) -> Loss {
    let status = pod.status.clone().unwrap_or_default();
    let disruption = condition(pod, "DisruptionTarget").filter(|disruption| disruption.status == "True");
    // A runtime says OOMKilled of a container in which any process ever was.
    let was_out_of_memory =
        |exit: &ContainerStateTerminated| exit.exit_code == 137 && exit.reason.as_deref() == Some("OOMKilled");
    let cause = match (status.reason.as_deref(), disruption, exit(pod)) {
        (Some("Evicted"), ..) => format!("its pod was evicted{}", quoted(&status.message)),
        (_, Some(disruption), _) => format!("its pod was evicted{}", quoted(&disruption.message)),
        _ if pod.metadata.deletion_timestamp.is_some() => "its pod was deleted".to_owned(),
        (Some(reason), ..) => format!("its node ended its pod as {reason}{}", quoted(&status.message)),
        (.., Some(exit)) if was_out_of_memory(exit) => {
            return Loss { cause: "its pod was killed at its memory limit".to_owned(), is_out_of_memory: true };
        }
        (.., Some(exit)) => format!("its runner exited with code {}{}", exit.exit_code, quoted(&exit.message)),
        _ => "its pod was deleted".to_owned(),
    };
    Loss { cause, is_out_of_memory: false }
}

fn why_stuck(container: &ContainerStatus) -> Option<String> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let (reason, said) = (waiting.reason.as_deref()?, quoted(&waiting.message));
    if PULL_FAILURES.contains(&reason) {
        return Some(format!("the image {} cannot be pulled{said}", container.image));
    }
    (reason == "CreateContainerConfigError").then(|| format!("its container cannot be made{said}"))
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
        .flatten()
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

fn quoted(message: &Option<String>) -> String {
    let message = message.as_deref().map(str::trim).filter(|message| !message.is_empty());
    message.map(|message| format!(" ({})", excerpt(message, 500))).unwrap_or_default()
}
