//! DevBridge's JSON configuration.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::Converted;

#[derive(Clone, Copy)]
enum Kind {
    Same,
    /// Milliseconds there, and a span here.
    Span,
    /// Of users, which may be strings there.
    Ids,
    IdsByClass,
}

/// Theirs and ours, from `[bridge]`.
const KEYS: [(&str, &str, Kind); 33] = {
    use Kind::*;
    [
        ("github.queueRepositories", "queues", Same),
        ("github.trustedActorIds", "trusted_actors", Ids),
        ("workspace.allowedOwners", "allowed_owners", Same),
        ("github.taskLabel", "label", Same),
        ("github.apiVersion", "api_version", Same),
        ("github.pollIntervalMs", "poll_interval", Span),
        ("github.rateLimit.reserveRatio", "rate_limit.reserve_ratio", Same),
        ("github.rateLimit.minimumReserve", "rate_limit.minimum_reserve", Same),
        ("github.rateLimit.emergencyReserve", "rate_limit.emergency_reserve", Same),
        ("github.rateLimit.mutationIntervalMs", "rate_limit.write_interval_ms", Same),
        ("workspace.baselineChannels", "channels", Same),
        ("workspace.defaultBaselineChannel", "default_channel", Same),
        ("execution.enabled", "execute", Same),
        ("execution.controllerPlansEnabled", "plans", Same),
        ("execution.maxConcurrentTasks", "max_runs", Same),
        ("execution.maxTurns", "max_turns", Same),
        ("execution.toolOnboarding.manifestDirectory", "manifests", Same),
        ("execution.decisionAuthorities", "gates.approvers", IdsByClass),
        ("execution.decisionApprovalTtlMs", "gates.lifetime", Span),
        ("execution.architectureGateFileThreshold", "gates.files", Same),
        ("execution.architectureOwnerThreshold", "gates.areas", Same),
        ("execution.architectureGateOwnerThreshold", "gates.areas", Same),
        ("coordination.handle", "coordination.handle", Same),
        ("coordination.leaseTtlMs", "coordination.lease", Span),
        ("coordination.heartbeatIntervalMs", "coordination.heartbeat", Span),
        ("coordination.clockSkewMs", "coordination.clock_skew", Span),
        ("coordination.trustedPeers", "coordination.peers", Same),
        ("publication.autoPushTaskBranches", "publication.push", Same),
        ("publication.forceNoOpPublication", "publication.even_if_unchanged", Same),
        ("publication.branchPrefix", "publication.branch_prefix", Same),
        ("status.progressIntervalMs", "progress_interval", Span),
        ("status.maxCommentBytes", "max_comment_bytes", Same),
        ("contextRollover.maxHandoffBytes", "max_handoff_bytes", Same),
    ]
};

const MAX_HANDOFF_BYTES: u64 = 60_000;

pub fn convert(text: &str) -> Converted {
    let mut file: Value = serde_json::from_str(text).context("it is not JSON")?;
    ensure!(take(&mut file, "version") == Some(json!(1)), "it has no \"version\": 1, so it is not DevBridge's");
    let mut notes = vec![
        "give the bridge its credential as TOOLYARD_BRIDGE_TOKEN; GH_TOKEN and gh's login are not used".to_owned(),
    ];
    let queues = Vec::from_iter(take(&mut file, "github.queueRepository"));
    let mut bridge = json!({ "queues": queues, "execute": false, "max_runs": 1 });
    match take(&mut file, "coordination.enabled") {
        Some(Value::Bool(true)) => {
            bridge["coordination"] = json!({});
            notes.push("the installation has a new key; give its peers the one in `toolyard bridge status`".to_owned());
        }
        None | Some(Value::Bool(false)) => drop(take(&mut file, "coordination")),
        Some(_) => bail!("coordination.enabled must be true or false"),
    }
    for (theirs, ours, kind) in KEYS {
        if let Some(value) = take(&mut file, theirs) {
            *ours.split('.').fold(&mut bridge, |table, key| &mut table[key]) =
                converted(value, kind).context(theirs)?;
        }
    }
    let host = take(&mut file, "github.auth.hostname").and_then(|host| Some(format!("https://{}", host.as_str()?)));
    let url = take(&mut file, "git.cloneBaseUrl").and_then(|url| Some(url.as_str()?.trim_end_matches('/').to_owned()));
    if let Some(url) = url.into_iter().chain(host).find(|url| url != "https://github.com") {
        bridge["url"] = url.into();
    }
    for peer in bridge.pointer_mut("/coordination/peers").and_then(Value::as_array_mut).into_iter().flatten() {
        let key = peer.as_object().into_iter().flatten().find(|(name, _)| name.starts_with("publicKey"));
        *peer = key.map_or(&*peer, |(_, key)| key).clone();
    }
    if bridge["max_handoff_bytes"].as_u64() > Some(MAX_HANDOFF_BYTES) {
        bridge["max_handoff_bytes"] = MAX_HANDOFF_BYTES.into();
        notes.push(format!("max_handoff_bytes is lowered to {MAX_HANDOFF_BYTES}, the limit"));
    }
    if bridge["manifests"].as_str().is_some_and(|folder| folder.starts_with('~')) {
        notes.push("write out the ~ in `manifests`".to_owned());
    }
    if take(&mut file, "execution.modelAdaptersEnabled") == Some(json!(true)) {
        notes.push("model adapters do not carry over; add [models], and name them in bridge.models".to_owned());
    }
    // These were fixed in its code.
    bridge["gates"]["paths"] = json!({
        "security-capability": ["AGENTS.md", "CLAUDE.md", "CODEOWNERS", "/src/config.js", "/src/security"],
        "bootstrap-self-update": ["/src/bootstrap"],
        "git-github-publication": ["/.gitmodules", "/src/git", "/src/github"],
        "public-contract": ["/specs"],
    });
    let mut left = Vec::new();
    leaves(&file, "", &mut left);
    notes.extend(
        (!left.is_empty()).then(|| format!("these have no meaning here, and are left out: {}", left.join(", "))),
    );
    Ok((toml::Table::try_from(json!({ "bridge": bridge })).context("it has a null in a list or a table")?, notes))
}

fn take(file: &mut Value, path: &str) -> Option<Value> {
    let (above, key) = path.rsplit_once('.').unwrap_or(("", path));
    let table = above.split('.').filter(|key| !key.is_empty()).try_fold(file, |table, key| table.get_mut(key))?;
    table.as_object_mut()?.shift_remove(key).filter(|value| !value.is_null())
}

fn converted(value: Value, kind: Kind) -> Result<Value> {
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.trim().parse().ok());
    Ok(match (kind, value) {
        (Kind::Same, value) => value,
        (Kind::Span, millis) => {
            format!("{}s", number(&millis).context("it must be a whole number")?.div_ceil(1000).max(1)).into()
        }
        (Kind::Ids, Value::Array(ids)) => {
            ids.iter().map(number).collect::<Option<_>>().context("ids are numbers, and not logins")?
        }
        (Kind::IdsByClass, Value::Object(classes)) => {
            classes.into_iter().map(|(class, ids)| Ok((class, converted(ids, Kind::Ids)?))).collect::<Result<_>>()?
        }
        _ => bail!("it must have lists of numeric ids"),
    })
}

fn leaves(value: &Value, path: &str, found: &mut Vec<String>) {
    match value.as_object() {
        Some(members) => members
            .iter()
            .for_each(|(key, member)| leaves(member, format!("{path}.{key}").trim_start_matches('.'), found)),
        None => found.extend((!value.is_null()).then(|| path.to_owned())),
    }
}
