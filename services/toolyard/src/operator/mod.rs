//! The operator's commands for sites and workspaces. They ask the job service over the bus.

pub mod sites;
pub mod workspaces;

use anyhow::{Context, Result, anyhow};
use toolyard_common::bus::{Bus, BusError, Role};
use toolyard_common::settings::Settings;
use toolyard_proto::subjects;
use toolyard_proto::v1::admin_request::Command;
use toolyard_proto::v1::{AdminReply, AdminRequest};

use crate::nats_users::{NatsUsers, OPERATOR};
use crate::private::nats::Running;

struct Operator(Bus);

impl Operator {
    async fn connect(settings: &Settings) -> Result<Self> {
        let url = match &settings.nats_url {
            Some(url) => url.clone(),
            None => {
                let advice = "start `toolyard serve`, or set NATS_URL to the operator's";
                let nats = Running::find(settings)
                    .with_context(|| format!("no server is running on {}; {advice}", settings.data_dir.display()))?;
                NatsUsers::update(settings, |_| Ok(()))?.url(OPERATOR, &nats.address.to_string())
            }
        };
        Ok(Self(Bus::connect(settings, &url, Role::Service(OPERATOR)).await?))
    }

    async fn ask(&self, command: Command) -> Result<AdminReply> {
        self.0.request(subjects::admin(), &AdminRequest { command: Some(command) }).await.map_err(|error| match error {
            BusError::NoResponders => anyhow!("no job service is running"),
            BusError::Lost => {
                anyhow!("the job service did not answer; is NATS_URL the operator's, and not a service's or a site's?")
            }
            error => error.into(),
        })
    }
}

/// Prints rows under their headings, in columns.
fn print_table<const COLUMNS: usize>(
    headings: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> Result<()> {
    let rows: Vec<_> = std::iter::once(headings.map(String::from)).chain(rows).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    crate::print(&rows.iter().map(line).collect::<String>())
}
