//! The runner alone. `deploy/build-runner.sh` links it statically, so that it starts in any Linux image.

use std::process::ExitCode;

use clap::Parser;
use toolyard_runner::{Options, guest, pod};

fn main() -> ExitCode {
    let done = match std::env::args_os().nth(1).unwrap_or_default().to_str() {
        Some("pod") => pod::run(pod::Errand::parse_from(std::env::args_os().skip(1))),
        Some("guest") => guest::run(guest::Role::parse_from(std::env::args_os().skip(1))),
        _ => toolyard_runner::run(Options::parse()).map(|()| ExitCode::SUCCESS),
    };
    done.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}
