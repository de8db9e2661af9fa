use serde_json::json;
use toolyard_e2e::{Fleet, Folder, Postgres};

use crate::assert_has;

#[tokio::test]
async fn a_dump_restored_into_an_empty_postgres_serves_the_old_jobs_checkpoints_and_tokens() {
    let mut fleet = Fleet::start(&[]).await;
    let ann = fleet.client_of(&["operator"]).await;
    let job = ann.submit("first", "echo once >> mark; echo done").await.job_id();
    ann.finished(&job).await;
    ann.ok("devbox_task_put", json!({ "task_id": "t", "expected_revision": 0, "state": { "step": 3 } })).await;

    let elsewhere = Folder::default();
    let empty = Postgres::start(elsewhere.path()).await;
    fleet.postgres.copy_to(&empty).await;
    for process in [&mut fleet.postgres.process, &mut fleet.gateway, &mut fleet.jobs] {
        process.stop().await;
    }
    for service in [&mut fleet.gateway, &mut fleet.jobs] {
        service.restart(&[("DATABASE_URL", &empty.url())]);
    }
    ann.await_workers(1).await;
    assert_has!(ann.logs(&job).await, { "stdout": "done\n" });
    assert_has!(ann.submit("first", "echo once >> mark; echo done").await.data(), { "replayed": true });
    assert!(ann.ok("devbox_task_get", json!({ "task_id": "t" })).await.data().to_string().contains(r#"{"step":3}"#));
    let next = ann.start_job("cat mark").await;
    assert_has!(ann.finished(&next).await, { "status": "succeeded" });
    assert_has!(ann.logs(&next).await, { "stdout": "once\n" });
}
