//! Reliability under faults. `docs/reliability.md` describes the seeded run and its settings.

mod checker;
mod cluster;
mod disk;
mod handover;
mod migrating;
mod outages;
mod seeded;
mod workload;
