//! Getting an image: pulled, or built if it is the shipped one. That goes on when the caller who wanted it has gone.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use bollard::Docker;
use bollard::query_parameters::{BuildImageOptions, CreateImageOptions};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryStreamExt};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::engine::{found, plain};

const DOCKERFILE: &str = include_str!("../../../../../deploy/images/workspace.Dockerfile");

/// Named after its recipe, so that a new recipe is a new image.
pub static SHIPPED: LazyLock<String> =
    LazyLock::new(|| format!("localhost/toolyard-workspace:{}", &hex::encode(Sha256::digest(DOCKERFILE))[..12]));

type Fetch = Shared<BoxFuture<'static, Result<(), String>>>;

#[derive(Default)]
pub struct Images(Arc<Mutex<HashMap<String, Fetch>>>);

impl Images {
    pub async fn fetch(&self, docker: &Docker, image: &str) -> Result<()> {
        if is_present(docker, image).await? {
            return Ok(());
        }
        let begin = || {
            let (docker, image, under_way) = (docker.clone(), image.to_owned(), self.0.clone());
            let task = tokio::spawn(async move {
                tracing::info!(image, "getting an image, which can take minutes");
                let fetched = if image == *SHIPPED { build(&docker).await } else { pull(&docker, &image).await };
                under_way.lock().remove(&image);
                fetched.inspect(|()| tracing::info!(image, "the image is ready"))
            });
            task.map(|done| done.map_err(|error| error.to_string())?).boxed().shared()
        };
        let fetch = self.0.lock().entry(image.to_owned()).or_insert_with(begin).clone();
        fetch.await.map_err(|cause| anyhow!(cause))
    }
}

pub async fn is_present(docker: &Docker, image: &str) -> Result<bool> {
    Ok(found(docker.inspect_image(image).await)?.is_some())
}

async fn pull(docker: &Docker, image: &str) -> Result<(), String> {
    // With no tag, an engine pulls them all.
    let is_tagged = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
    let from_image = Some(if is_tagged { image.to_owned() } else { format!("{image}:latest") });
    let progress = docker.create_image(Some(CreateImageOptions { from_image, ..Default::default() }), None, None);
    progress.try_for_each(async |_| Ok(())).await.map_err(|error| {
        format!("the image {image} cannot be pulled: {}; if it is private, pull it on the worker first", plain(error))
    })
}

async fn build(docker: &Docker) -> Result<(), String> {
    let mut header = tar::Header::new_gnu();
    header.set_size(DOCKERFILE.len() as u64);
    header.set_mode(0o644);
    let mut context = tar::Builder::new(Vec::new());
    let context =
        context.append_data(&mut header, "Dockerfile", DOCKERFILE.as_bytes()).and_then(|()| context.into_inner());
    let context = bollard::body_full(context.map_err(|error| error.to_string())?.into());
    let options = BuildImageOptions {
        dockerfile: "Dockerfile".to_owned(),
        t: Some(SHIPPED.clone()),
        rm: true,
        forcerm: true,
        ..Default::default()
    };
    docker.build_image(options, None, Some(context)).try_for_each(async |_| Ok(())).await.map_err(|error| {
        format!("the workspace image cannot be built: {}; DEVBOX_IMAGE_NAME names another", plain(error))
    })
}
