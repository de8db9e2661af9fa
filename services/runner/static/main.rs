//! The runner alone. `deploy/build-runner.sh` links it statically, so that it starts in any Linux image.

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match toolyard_runner::run(toolyard_runner::Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
