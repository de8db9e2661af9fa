//! `devbox_wait_for_file`.

use std::io::ErrorKind;
use std::time::{Duration, Instant, SystemTime};

use toolyard_catalog::args::WaitForFile;
use toolyard_catalog::{Failure, Reply, arguments_of, object, timestamp};
use toolyard_proto::millis;
use toolyard_proto::v1::ToolCall;

use super::Place;
use crate::gate::Attachment;

#[derive(Default, PartialEq)]
struct Sighting {
    exists: bool,
    is_file: bool,
    is_folder: bool,
    size: Option<u64>,
    modified: Option<SystemTime>,
    /// The path could not be looked at, which says nothing of whether it exists.
    error: Option<String>,
}

pub(super) async fn wait_for_file(call: &ToolCall, attachment: &Attachment) -> Result<Reply, Failure> {
    let args: WaitForFile = arguments_of(call)?;
    let place = Place::new(&attachment.config, &args.path)?;
    let limit = call.may_wait(Duration::try_from_secs_f64(args.timeout_seconds).unwrap_or_default());
    let began = Instant::now();
    let (mut seen, mut since) = (look(&place).await, began);
    let met = loop {
        let is_as_wanted = seen.error.is_none()
            && seen.exists == args.should_exist
            && (!seen.exists || seen.size >= Some(args.min_bytes));
        let met = is_as_wanted && millis(since.elapsed()) >= args.stable_ms;
        if met || began.elapsed() >= limit || attachment.released.is_cancelled() {
            break met;
        }
        let pause = Duration::from_millis(args.poll_ms).min(limit.saturating_sub(began.elapsed()));
        attachment.released.run_until_cancelled(tokio::time::sleep(pause)).await;
        let now = look(&place).await;
        if now != seen {
            (seen, since) = (now, Instant::now());
        }
    };
    let summary = match (met, seen.exists) {
        (true, true) => format!("{} is there.", place.shown),
        (true, false) => format!("{} is gone.", place.shown),
        (false, _) => {
            format!("{} is not as asked after {:.1?}. Call again to keep waiting.", place.shown, began.elapsed())
        }
    };
    let data = object! {
        "exists": seen.exists,
        "isFile": seen.is_file,
        "isDirectory": seen.is_folder,
        "size": seen.size,
        "mtimeMs": seen.modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()).map(millis),
        "mtimeUtc": seen.modified.map(timestamp),
        "transientError": seen.error,
        "conditionMet": met,
        "stableMs": millis(since.elapsed()),
        "waitedMs": millis(began.elapsed()),
        "timedOut": !met,
    };
    Ok(Reply::new(summary, data))
}

async fn look(place: &Place) -> Sighting {
    match tokio::fs::metadata(&place.path).await {
        Ok(metadata) => Sighting {
            exists: true,
            is_file: metadata.is_file(),
            is_folder: metadata.is_dir(),
            size: Some(metadata.len()),
            modified: metadata.modified().ok(),
            error: None,
        },
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Sighting::default(),
        Err(error) => Sighting { error: Some(error.to_string()), ..Sighting::default() },
    }
}
