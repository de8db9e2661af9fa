//! The site's identity, which is kept with its storage.

use std::path::PathBuf;

use anyhow::{Context, Result};
use toolyard_common::data_dir;
use toolyard_common::settings::Settings;
use toolyard_proto::SiteId;

use crate::sys;

pub struct Site {
    pub id: SiteId,
    pub fingerprint: String,
    /// The file of its certificate authority.
    pub authority: PathBuf,
    /// What to say if the id belongs to other storage, where that is not a data directory.
    pub if_taken: Option<String>,
}

impl Site {
    pub fn open(settings: &Settings) -> Result<Self> {
        let folder = settings.data_dir.join("site");
        let fingerprint =
            data_dir::read_or_create(&folder.join("fingerprint"), || uuid::Uuid::new_v4().simple().to_string())?;
        let id = match &settings.site {
            Some(id) => id.clone(),
            None => {
                let path = folder.join("id");
                let id = data_dir::read_or_create(&path, || id_from(&sys::host_name(), &fingerprint))?;
                id.parse().with_context(|| path.display().to_string())?
            }
        };
        Ok(Self { id, fingerprint, authority: folder.join("authority.pem"), if_taken: None })
    }
}

/// Readable, and different for two data directories on one machine.
fn id_from(host_name: &str, fingerprint: &str) -> String {
    let label = host_name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let label: String = label.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(40).collect();
    format!("{}-{}", if label.is_empty() { "host" } else { &label }, fingerprint.chars().take(6).collect::<String>())
}
