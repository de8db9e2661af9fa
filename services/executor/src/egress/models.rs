//! Carries a job's sandbox's requests to the model gateway, which decides everything about them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use http::{HeaderName, HeaderValue, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use tokio::sync::Semaphore;
use toolyard_catalog::repos_result::model_error;
use toolyard_common::bus::BusError;
use toolyard_common::lifecycle::Backoff;
use toolyard_proto::subjects::{self, Sites};
use toolyard_proto::v1::{Hold, ModelPiece, ModelReply, ModelRequest};

use super::Egress;
use super::proxy::Answer;
use crate::json::{MAX_JSON_VALUES, count_values};

const MAX_BODY_BYTES: u32 = 64 << 20;

/// Covers a restart of the repos service, which an agent should not have to notice.
const WAIT_FOR_THE_SERVICE: Duration = Duration::from_mins(2);

/// A sandbox's requests that await their answers share [`MAX_BODY_BYTES`], and each counts as this much at least.
const LEAST_BYTES: u32 = 1 << 20;

#[derive(Clone)]
pub struct Models {
    workspace_id: String,
    room: Arc<Semaphore>,
}

impl Models {
    pub fn new(hold: &Hold) -> Self {
        Self { workspace_id: hold.workspace_id.clone(), room: Arc::new(Semaphore::new(MAX_BODY_BYTES as usize)) }
    }

    pub async fn relay(&self, egress: &Arc<Egress>, request: Request<Incoming>) -> Answer {
        let size = request.body().size_hint().exact().unwrap_or(MAX_BODY_BYTES.into());
        let Some(size) = u32::try_from(size).ok().filter(|size| *size <= MAX_BODY_BYTES) else {
            return answer(egress, too_large());
        };
        let (room, models, relay) =
            (self.room.clone().acquire_many_owned(size.max(LEAST_BYTES)).await, self.clone(), egress.clone());
        // In a task of its own, so that hanging up frees no room while the gateway still has the request.
        let asking = tokio::spawn(async move {
            let _room = room;
            answer(&relay, models.ask(&relay, request, size).await)
        });
        asking.await.unwrap_or_default()
    }

    async fn ask(&self, egress: &Egress, request: Request<Incoming>, size: u32) -> ModelReply {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, size as usize).collect().await.map(|body| body.to_bytes());
        let Some(body) = body.ok().filter(|body| count_values(body) <= MAX_JSON_VALUES) else { return too_large() };
        let text = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text(header::AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer "));
        let request = ModelRequest {
            workspace_id: self.workspace_id.clone(),
            token: bearer.or(text("x-api-key")).unwrap_or_default().to_owned(),
            method: head.method.to_string(),
            path: head.uri.path().to_owned(),
            anthropic_version: text("anthropic-version").unwrap_or_default().to_owned(),
            body,
        };
        let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_millis(500)));
        loop {
            match egress.bus.request_bulky(Sites::One(&egress.site).model(), &request).await {
                Ok(reply) => return reply,
                Err(BusError::NoResponders | BusError::Disconnected) if began.elapsed() < WAIT_FOR_THE_SERVICE => {
                    backoff.pause().await;
                }
                Err(error) => return model_error(529, &format!("The model gateway did not answer: {error}.")),
            }
        }
    }
}

fn too_large() -> ModelReply {
    model_error(
        413,
        &format!("The request is over the limit of {MAX_BODY_BYTES} bytes or {MAX_JSON_VALUES} JSON values."),
    )
}

fn answer(egress: &Egress, reply: ModelReply) -> Answer {
    let rest = reply.rest.map(|rest| egress.bus.open_messages(&subjects::realm_of(&egress.site), rest));
    let mut answer = Answer::new(match rest {
        None => Full::new(reply.body).map_err(|never| match never {}).boxed_unsync(),
        Some(rest) => {
            let rest = stream::iter([rest]).try_flatten().map_ok(|piece: ModelPiece| piece.data);
            let pieces = stream::iter([Ok(reply.body)]).chain(rest);
            StreamBody::new(pieces.map_ok(Frame::data).err_into()).boxed_unsync()
        }
    });
    let status = u16::try_from(reply.status).ok().and_then(|status| StatusCode::from_u16(status).ok());
    *answer.status_mut() = status.unwrap_or(StatusCode::BAD_GATEWAY);
    let header =
        |(name, value): (String, String)| Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?));
    answer.headers_mut().extend(reply.headers.into_iter().filter_map(header));
    answer
}
