//! Where each workspace was last found. With an entry here, a call touches no database. A stale entry costs one
//! refused message, because the executor checks that it still holds the workspace and that the caller may use it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use toolyard_catalog::Failure;
use toolyard_proto::v1::place_request::Target;
use toolyard_proto::v1::{PlaceRequest, Placement, Principal, Workspace};
use toolyard_proto::{ExecutorId, OwnerId, SiteId, subjects};

use crate::Service;
use crate::dispatch::jobs_failure;

/// Past this the cache starts again, which costs each workspace one look-up.
const MAX_ENTRIES: usize = 50_000;

type Wanted = (OwnerId, Target);

pub struct Whereabouts {
    pub site: SiteId,
    pub executor: ExecutorId,
    pub workspace: Workspace,
}

impl Whereabouts {
    pub fn id(&self) -> &str {
        self.workspace.hold.as_ref().map_or("", |hold| &hold.workspace_id)
    }
}

#[derive(Default)]
pub struct Placements(Mutex<HashMap<Wanted, Arc<Whereabouts>>>);

impl Placements {
    pub fn forget(&self, request: &Wanted) {
        self.0.lock().remove(request);
    }
}

impl Service {
    pub async fn locate(&self, request: &Wanted, caller: &Principal) -> Result<Arc<Whereabouts>, Failure> {
        if let Some(known) = self.placements.0.lock().get(request) {
            return Ok(known.clone());
        }
        let question = PlaceRequest { principal: Some(caller.clone()), target: Some(request.1.clone()) };
        let placed =
            Box::pin(self.ask_service(subjects::place, &question)).await.map_err(|error| jobs_failure(error, true))?;
        let Placement { workspace, site, executor } = placed;
        let found = Arc::new(Whereabouts {
            site: site.parse()?,
            executor: executor.parse()?,
            workspace: workspace.unwrap_or_default(),
        });
        let mut cache = self.placements.0.lock();
        if cache.len() >= MAX_ENTRIES {
            cache.clear();
        }
        cache.insert(request.clone(), found.clone());
        Ok(found)
    }
}
