//! Workspaces that are shared with a person or a group.

use serde_json::{Value, json};
use toolyard_e2e::Client;

use super::rig::{TRUSTED_MEMBERS, Team};
use crate::assert_has;

const SHOP: &str = "ann@example.com/shop";

async fn share(owner: &Client, action: &str, with: &str, access: Option<&str>) -> Value {
    owner
        .ok("devbox_workspace", json!({ "action": action, "name": "shop", "with": with, "access": access }))
        .await
        .data()
        .clone()
}

async fn anns_shop(team: &Team) -> Client {
    let ann = team.connect("ann", "").await;
    ann.ok("devbox_workspace", json!({ "action": "create", "name": "shop" })).await;
    ann.ok("devbox_write_file", json!({ "workspace": "shop", "path": "menu", "content": "tea\n" })).await;
    ann
}

#[tokio::test]
async fn a_guest_can_do_what_the_share_says_until_it_ends() {
    let team = Team::start(TRUSTED_MEMBERS, &[]).await;
    let (ann, bob) = (anns_shop(&team).await, team.connect("bob", "").await);
    let (read, append) =
        (json!({ "workspace": SHOP, "path": "menu" }), json!({ "workspace": SHOP, "command": "echo cake >> menu" }));
    ann.call("devbox_workspace", json!({ "action": "share", "name": "shop", "with": "bob" }))
        .await
        .failed("INVALID_ARGUMENT", &["`with`"]);
    assert_has!(share(&ann, "share", "Bob@Example.com", None).await, { "shared_as": SHOP, "shared_with": [{ "with": "bob@example.com", "access": "read" }] });
    for _ in &team.replicas {
        assert_has!(bob.ok("devbox_read_file", read.clone()).await.data(), { "workspace": SHOP });
    }
    let listed = bob.ok("devbox_workspace_list", json!({})).await.data()["workspaces"][0].clone();
    assert_has!(listed, { "name": SHOP, "access": "read", "owner": "ann@example.com" });
    assert!(listed.get("shared_with").is_none());
    for tool in ["devbox_exec", "devbox_exec_readonly", "devbox_exec_start"] {
        bob.call(tool, append.clone()).await.failed("NOT_PERMITTED", &["for reading"]);
    }

    share(&ann, "share", "bob@example.com", Some("write")).await;
    bob.ok("devbox_exec", append.clone()).await;
    assert_eq!(ann.ok("devbox_read_file", read.clone()).await.stdout(), "tea\ncake\n");
    bob.call("devbox_stop", json!({ "workspace": SHOP, "force": true })).await.failed("NOT_PERMITTED", &["owner"]);
    bob.call("devbox_workspace", json!({ "action": "delete", "name": SHOP })).await.failed("INVALID_ARGUMENT", &[]);
    let job = bob.ok("devbox_exec_start", json!({ "workspace": SHOP, "command": "sleep 600" })).await.job_id();
    bob.await_status(&job, "running").await;

    assert_has!(share(&ann, "unshare", "bob@example.com", None).await, { "shared_with": [] });
    for _ in &team.replicas {
        bob.call("devbox_read_file", read.clone()).await.failed("WORKSPACE_NOT_FOUND", &[]);
    }
    assert_has!(bob.finished(&job).await, { "status": "cancelled" });
    assert_has!(bob.ok("devbox_workspace_list", json!({})).await.data(), { "workspaces": [] });
}

#[tokio::test]
async fn a_groups_members_work_side_by_side_and_each_job_is_its_starters() {
    let mut team = Team::start(TRUSTED_MEMBERS, &[("TOOLYARD_DETACH_SECONDS", "3")]).await;
    team.set_person("bob", json!({ "email": "bob@example.com", "groups": ["cooks"] }));
    let (ann, bob, cy) = (anns_shop(&team).await, team.connect("bob", "").await, team.connect("cy", "").await);
    share(&ann, "share", "group:cooks", Some("write")).await;
    cy.call("devbox_list_files", json!({ "workspace": SHOP })).await.failed("WORKSPACE_NOT_FOUND", &[]);

    let submit = |who: &str| json!({ "task_id": "t", "operation_id": "o", "workspace": SHOP, "command": format!("{}; echo {who}", crate::UNTIL_GO) });
    let (hers, his) = (
        ann.ok("devbox_job_submit", submit("ann")).await.job_id(),
        bob.ok("devbox_job_submit", submit("bob")).await.job_id(),
    );
    let promoted = bob
        .ok("devbox_exec", json!({ "workspace": SHOP, "command": format!("{}; echo bob", crate::UNTIL_GO) }))
        .await
        .job_id();
    team.fleet.executor.kill();
    team.fleet.executor.restart(&[]);
    team.front.await_workers(1).await;
    bob.ok("devbox_write_file", json!({ "workspace": SHOP, "path": "go", "content": "" })).await;
    for (owner, other, job, said) in
        [(&ann, &bob, &hers, "ann\n"), (&bob, &ann, &his, "bob\n"), (&bob, &ann, &promoted, "bob\n")]
    {
        assert_has!(owner.finished(job).await, { "status": "succeeded" });
        assert_has!(owner.logs(job).await, { "stdout": said });
        other.call("devbox_job_logs", json!({ "job_id": job })).await.failed("JOB_NOT_FOUND", &[]);
    }
    let jobs = bob.ok("devbox_job_list", json!({ "workspace": SHOP })).await.data()["jobs"].clone();
    assert_eq!((jobs.as_array().unwrap().len(), &jobs[0]["workspace"]), (2, &json!(SHOP)));

    let lingering = bob.ok("devbox_exec_start", json!({ "workspace": SHOP, "command": "sleep 600" })).await.job_id();
    team.set_person("bob", json!({ "email": "bob@example.com" }));
    team.connect("bob", "").await;
    assert_has!(bob.finished(&lingering).await, { "status": "cancelled" });
    for _ in &team.replicas {
        bob.call("devbox_list_files", json!({ "workspace": SHOP })).await.failed("WORKSPACE_NOT_FOUND", &[]);
    }
}
