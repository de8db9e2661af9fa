//! `list_models`.

use serde_json::json;
use toolyard_catalog::repos_result::with_fields;
use toolyard_catalog::{Failure, Reply, object, timestamp};
use toolyard_proto::v1::ToolCall;

use super::has_ended;
use crate::store::{OpenTask, Phase};
use crate::{CHECKS, DELEGATION, Service, models};

pub async fn list_models(service: &Service, call: &ToolCall) -> Result<Reply, Failure> {
    let (file, mut listed) = (&service.settings.file, object! {});
    for (id, model) in &file.models {
        listed.extend(object! { id: {
            "backend": model.backend,
            "remote": model.is_remote(),
            "max_concurrent_agents": model.max_agents(),
            "token_budget_per_task": model.token_budget(),
            "description": model.description,
            "harness": model.harness(),
        } });
    }
    let (mut active, mut containers) = (object! {}, Vec::new());
    for OpenTask { id, job_id, model, repository, phase, created_at } in service.store.open_tasks(call.owner()?).await?
    {
        let (kind, role) = if model.is_some() { (DELEGATION, "agent") } else { (CHECKS, "checks") };
        if has_ended(service, &call.caller().id, &job_id, kind).await? {
            service.store.end_task(&id).await?;
            continue;
        }
        if !matches!(phase, Phase::Queued | Phase::Backend) {
            containers.push(
                json!({ "name": job_id, "role": role, "model": model, "tid": id, "state": "running", "status": phase }),
            );
        }
        if model.is_some() {
            let task = json!({ "model": model, "repo": repository, "started": timestamp(created_at), "phase": phase, "job_id": job_id });
            active.insert(id, task);
        }
    }
    let summary = match file.default_model() {
        Some(default) => format!("Models: {}. The default is {default}.", listed.len()),
        None => models::NONE_CONFIGURED.to_owned(),
    };
    let live = json!({ "containers": containers, "ollama_loaded": models::loaded_in_ollama(service).await });
    let fields = object! { "default": file.default_model(), "models": listed, "live": live, "active_tasks": active };
    Ok(with_fields(Reply::new(summary, object! {}), fields))
}
