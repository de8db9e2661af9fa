//! The container back end, code runs, egress and credentials, on a real engine in the rig's network namespace.

mod credentials;
mod egress;
pub mod forge;
mod languages;
mod lifecycle;
mod sites;
mod snapshots;
mod team;
