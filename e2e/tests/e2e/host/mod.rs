//! The gateway, the binary and the host back end.

mod environment;
mod protocol;
mod refusals;
mod separate;
mod starting;
mod stdio;
