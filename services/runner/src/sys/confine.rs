//! Read-only confinement with Landlock.

use std::path::Path;

use landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, LandlockStatus, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, path_beneath_rules,
};
use toolyard_proto::v1::Confinement;

/// Devices that programs write to without changing anything.
const SINKS: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/urandom"];

/// Denies writes outside `scratch` to this thread and whatever it starts. It cannot be undone.
pub fn confine_this_thread(scratch: &Path) -> Result<Confinement, RulesetError> {
    let writes: BitFlags<AccessFs> = AccessFs::from_write(ABI::V3);
    let status = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V1))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(writes)?
        .create()?
        .add_rules(path_beneath_rules([scratch], writes))?
        .add_rules(path_beneath_rules(SINKS, AccessFs::WriteFile | AccessFs::Truncate))?
        .restrict_self()?;
    let mut denied = vec!["writing, creating, renaming and deleting files outside $TMPDIR", "gaining privileges"];
    let mut not_denied = vec![
        "changing file modes, owners, times and attributes",
        "network access",
        "signals, and requests to other processes over sockets",
    ];
    let stops_truncation =
        matches!(status.landlock, LandlockStatus::Available { effective_abi, .. } if effective_abi >= ABI::V3);
    if stops_truncation { &mut denied } else { &mut not_denied }.push("truncating files");
    let owned = |items: Vec<&str>| items.into_iter().map(String::from).collect();
    Ok(Confinement { mechanism: "landlock".to_owned(), denied: owned(denied), not_denied: owned(not_denied) })
}
