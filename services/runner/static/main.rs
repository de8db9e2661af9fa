//! The runner alone. `deploy/build-runner.sh` links it statically, so that it starts in any Linux image.

use std::process::ExitCode;

use clap::Parser;
use toolyard_runner::{Options, pod};

fn main() -> ExitCode {
    let done = if std::env::args_os().nth(1).is_some_and(|first| first == "pod") {
        pod::run(pod::Errand::parse_from(std::env::args_os().skip(1)))
    } else {
        toolyard_runner::run(Options::parse()).map(|()| ExitCode::SUCCESS)
    };
    done.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}
