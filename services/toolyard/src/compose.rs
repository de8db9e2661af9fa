//! The first step of `docker compose up`: a password for Postgres and each NATS user, and a file for each service that only
//! it can read. What exists is kept.

use std::path::PathBuf;

use anyhow::{Context, Result};
use toolyard_common::data_dir;
use toolyard_common::settings::Settings;
use toolyard_proto::SiteId;

use crate::nats_users::{self, BRIDGE, GATEWAY, JOBS, NatsUsers, OPERATOR, REPOS, RESEARCH};
use crate::sys;

/// As in compose.yaml.
const SERVICE_USERS: [(&str, u32); 5] =
    [(GATEWAY, 10001), (JOBS, 10002), (RESEARCH, 10003), (REPOS, 10004), (BRIDGE, 10005)];
const NATS: &str = "nats:4222";

#[derive(clap::Args)]
pub struct Options {
    /// The volume that the executors have, which are given no other
    #[arg(long)]
    site_dir: PathBuf,
    #[arg(long)]
    site: SiteId,
    /// The same for the VM worker, whose site is `vm`
    #[arg(long)]
    vm_site_dir: Option<PathBuf>,
}

pub fn write_secrets(Options { site_dir, site, vm_site_dir }: &Options) -> Result<()> {
    let settings = Settings::load()?;
    let (folder, mut sites) = (&settings.data_dir, vec![(site_dir, nats_users::site_user(site))]);
    if let Some(site_dir) = vm_site_dir {
        sites.push((site_dir, nats_users::site_user(&"vm".parse()?)));
    }
    let users = NatsUsers::update(&settings, |users| {
        sites.iter().for_each(|(_, user)| users.add(user));
        Ok(())
    })?;
    let password = data_dir::read_or_create(&folder.join("postgres-password"), data_dir::random_secret)?;
    let give = |path: PathBuf, owner, text: &str| {
        data_dir::write(&path, text)?;
        sys::set_access(&path, owner, 0o400).with_context(|| path.display().to_string())
    };
    for (name, owner) in SERVICE_USERS {
        give(folder.join(format!("{name}-nats-url")), owner, users.url(name, NATS).expose())?;
        give(
            folder.join(format!("{name}-database-url")),
            owner,
            &format!("postgres://toolyard:{password}@postgres/toolyard"),
        )?;
    }
    give(folder.join("operator-nats-url"), 0, users.url(OPERATOR, NATS).expose())?;
    for (site_dir, user) in sites {
        give(site_dir.join("nats-url"), 0, users.url(&user, NATS).expose())?;
        sys::set_access(site_dir, 0, 0o700)?;
    }
    Ok(sys::set_access(folder, 0, 0o711)?)
}
