//! Many clusters ignore NetworkPolicy in silence. So no sandbox is started before a pod like one has failed to reach
//! NATS, at addresses where this executor reaches it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::net::TcpStream;
use toolyard_common::http::is_loopback;
use toolyard_common::lifecycle::Backoff;
use toolyard_common::settings::{Backend, Profile};
use toolyard_proto::CANARY_GOT_THROUGH;

use super::Pods;
use super::blueprint::{self, HOLDER_LABEL, Use};
use super::condition::{self, Condition};

const TRY_AGAIN_AFTER: Duration = Duration::from_secs(15);
const NATS_PORT: u16 = 4222;

/// `None` until the first canary has ended.
pub type Verdict = Option<Result<(), String>>;

/// Goes on until the check passes, so that mending the cluster takes no restart.
pub async fn keep_checking(pods: Arc<Pods>) {
    loop {
        let verdict = check(&pods).await.map_err(|error| {
            format!("{error:#}. An administrator must mend that, or set TOOLYARD_KUBERNETES_NETWORK_CHECK=false (in the chart, workspaces.networkCheck)")
        });
        let before = pods.verdict.send_replace(Some(verdict.clone()));
        match verdict {
            Ok(()) => return tracing::info!("the cluster keeps sandboxes away from NATS"),
            Err(cause) if before != Some(Err(cause.clone())) => tracing::error!("sandboxes are refused: {cause}"),
            Err(_) => {}
        }
        tokio::time::sleep(TRY_AGAIN_AFTER).await;
    }
}

async fn check(pods: &Pods) -> Result<()> {
    let settings = &pods.settings;
    let profiles = settings.profiles().into_iter().map(|(_, profile)| profile).chain(settings.code_sandbox());
    // Node pools and runtimes can differ in this. One canary goes to each, and only the first must find a place: an
    // empty pool holds up no other.
    let mut places: Vec<Profile> = Vec::new();
    for profile in profiles.filter(|profile| profile.backend == Backend::Kubernetes) {
        let is_alike = |other: &Profile| {
            (&other.runtime, &other.pod.node_selector) == (&profile.runtime, &profile.pod.node_selector)
        };
        if !places.iter().any(is_alike) {
            places.push(profile);
        }
    }
    let unknown = "it is not known whether the cluster keeps sandboxes off its network";
    let addresses = await_nats(pods).await.context(unknown)?;
    let mut targets = addresses.clone();
    for other in &settings.network_check_targets {
        let found = tokio::net::lookup_host(other).await.with_context(|| format!("{unknown}: {other} is not found"))?;
        targets.extend(found.take(1));
    }
    let canaries = places.iter().enumerate().map(|(index, place)| reaches(pods, place, &targets, index == 0));
    let answers = futures::future::join_all(canaries).await;
    ensure!(
        !answers.iter().any(|answer| matches!(answer, Ok(true))),
        "the cluster does not enforce NetworkPolicy, or the policy that denies all is missing or overridden, since a pod in \
         the namespace {} reached NATS{}",
        pods.cluster.namespace,
        String::from_iter(settings.network_check_targets.iter().map(|other| format!(" or {other}")))
    );
    ensure!(nats_addresses(pods).await.is_ok_and(|now| now == addresses), "{unknown}: NATS was away during the check");
    answers.into_iter().next().transpose().map(drop).context("the canary did not run").context(unknown)
}

/// At an install NATS starts beside this executor. No call can come before it has, so waiting holds up none.
async fn await_nats(pods: &Pods) -> Result<Vec<SocketAddr>> {
    let is_elsewhere = nats_urls(pods).any(|url| !url.host_str().is_some_and(is_loopback));
    let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_secs(1)));
    loop {
        match nats_addresses(pods).await {
            Err(_) if is_elsewhere && began.elapsed() < pods.settings.pod_start_timeout => backoff.pause().await,
            found => return found,
        }
    }
}

fn nats_urls(pods: &Pods) -> impl Iterator<Item = url::Url> {
    let urls = pods.settings.nats_url.iter().flat_map(|urls| urls.expose().split(','));
    Vec::from_iter(urls.filter_map(|url| url::Url::parse(url.trim()).ok())).into_iter()
}

/// A pod's loopback is its own, so failing to reach that would prove nothing.
async fn nats_addresses(pods: &Pods) -> Result<Vec<SocketAddr>> {
    let mut addresses = Vec::from_iter(pods.settings.nats_listen.filter(|_| pods.settings.nats_url.is_none()));
    for url in nats_urls(pods) {
        let server = format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(NATS_PORT));
        addresses.extend(tokio::net::lookup_host(server).await.into_iter().flatten());
    }
    addresses.retain(|address| !address.ip().is_loopback() && !address.ip().is_unspecified());
    addresses.sort();
    let mut reached = Vec::new();
    for address in addresses.into_iter().take(4) {
        let connected = tokio::time::timeout(Duration::from_secs(3), TcpStream::connect(address)).await;
        reached.extend(matches!(connected, Ok(Ok(_))).then_some(address));
    }
    ensure!(!reached.is_empty(), "NATS answers at no address that a pod could try");
    Ok(reached)
}

async fn reaches(pods: &Pods, place: &Profile, addresses: &[SocketAddr], waits_for_a_node: bool) -> Result<bool> {
    let name = format!("toolyard-canary-{}", uuid::Uuid::new_v4().simple());
    let (_removal, mut changes, began) = (pods.removal(name.clone()), pods.roster.changes(&name), Instant::now());
    let metadata = blueprint::metadata(&name, (HOLDER_LABEL, &pods.holder.to_string()));
    let usage = Use::Canary(addresses.iter().map(ToString::to_string).collect());
    pods.create(blueprint::pod(&pods.settings, place, metadata, &usage)).await?;
    loop {
        let pod = pods.pod(&name).await?.context("its pod was deleted")?;
        let is_late = began.elapsed() > pods.settings.pod_start_timeout;
        match (Condition::of(&pod), condition::exit(&pod).map(|exit| exit.exit_code)) {
            (_, Some(code)) if code == i32::from(CANARY_GOT_THROUGH) => return Ok(true),
            (_, Some(0)) => return Ok(false),
            (Condition::Ended(loss) | Condition::Leaving(loss), _) => bail!(loss.cause),
            (Condition::Stuck(cause), _) => bail!(cause),
            (Condition::Unschedulable(cause), _) if is_late || !waits_for_a_node => bail!(cause),
            _ if is_late => bail!(pods.hold_up(&pod).await),
            _ => changes.next().await,
        }
    }
}
