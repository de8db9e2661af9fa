//! The namespace is the site, so it holds what the site's executors must agree on. The first of them stores its own.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;
use toolyard_common::data_dir;

use super::blueprint::MANAGED;
use super::cluster::Cluster;
use crate::egress::Authority;
use crate::site::Site;

const NAME: &str = "toolyard-site";

pub async fn join(cluster: &Cluster, site: &mut Site) -> Result<()> {
    let (namespace, copy) = (&cluster.namespace, site.authority.with_file_name("namespace-authority.pem"));
    let mut stored: Option<Secret> = cluster.get(NAME).await?;
    if stored.is_none() {
        ensure!(
            !copy.exists(),
            "the secret {NAME} is not in the namespace {namespace}, so this site's workspaces may not be either; \
             restore the namespace, or delete {} to begin with empty ones",
            copy.display()
        );
        let own = json!({ "site": site.id.as_str(), "fingerprint": site.fingerprint, "authority.pem": Authority::generate()? });
        let metadata = json!({ "name": NAME, "labels": { MANAGED.0: MANAGED.1 } });
        cluster.create::<Secret>(json!({ "metadata": metadata, "immutable": true, "stringData": own })).await?;
        stored = cluster.get(NAME).await?;
    }
    let mut data = stored.and_then(|secret| secret.data).unwrap_or_default();
    let mut field = |name: &str| {
        let text = data.remove(name).and_then(|bytes| String::from_utf8(bytes.0).ok());
        text.with_context(|| format!("the secret {NAME} has no {name}; restore it"))
    };
    let theirs = field("site")?;
    ensure!(
        theirs == site.id.as_str(),
        "the namespace {namespace} is the site {theirs}; set TOOLYARD_SITE to that, or use another namespace"
    );
    data_dir::write(&copy, &field("authority.pem")?)?;
    (site.fingerprint, site.authority) = (field("fingerprint")?, copy);
    site.if_taken = Some(format!(
        "the site {theirs} was registered with another secret {NAME} than the one now in the namespace {namespace}, so \
         its workspaces may not be there; stop the executors, delete that secret and restore the namespace, or delete \
         the secret and begin a new site with another TOOLYARD_SITE (in the chart, workspaces.site)"
    ));
    Ok(())
}
