//! What every back end must do. These tests see a workspace only through the tools, and assume no more of it
//! than a POSIX shell, coreutils, `setsid` and git. `TOOLYARD_E2E_BACKEND` chooses the back end.

mod arguments;
mod commands;
mod durable;
mod edits;
mod jobs;
mod reading;
mod sdks;
mod searching;
mod workspaces;
mod writing;

pub use self::sdks::run_sdk;
