//! `toolyard import`: other programs' configuration files, as `toolyard.toml`.

mod codebox;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use toolyard_common::settings::{ConfigFile, read_text};

#[derive(Subcommand)]
pub enum ImportCommand {
    /// Convert Codebox's config.yaml. What does not carry over as it is gets a note on stderr
    Codebox { file: PathBuf },
}

pub fn run(ImportCommand::Codebox { file }: ImportCommand) -> Result<()> {
    let text = read_text(&file)?.with_context(|| format!("{} is not a file", file.display()))?;
    let (table, notes) = codebox::convert(&text).with_context(|| file.display().to_string())?;
    let converted = toml::to_string_pretty(&table)?;
    ConfigFile::parse(&converted, "once converted".as_ref()).with_context(|| file.display().to_string())?;
    notes.iter().for_each(|note| eprintln!("note: {}", crate::operator::printable(note)));
    // It may be appended to a file whose last line has no end.
    crate::print(&format!("\n{}\n", converted.trim_end()))
}
