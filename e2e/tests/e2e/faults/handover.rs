//! Replicas that are stopped in good order fail no call.

use std::cell::Cell;

use futures::future::join_all;
use serde_json::json;
use toolyard_e2e::{Fleet, Proxy, until};

const CALLERS: usize = 12;
const ROUNDS: usize = 8;

#[tokio::test]
async fn calls_that_are_on_their_way_to_a_stopping_replica_are_answered() {
    let mut fleet = Fleet::start(&[]).await;
    // One more hop keeps more calls on their way.
    let line = Proxy::to(fleet.nats.port).await;
    let far_nats = format!("nats://127.0.0.1:{}", line.port);
    let settings = [("NATS_URL", far_nats.as_str())];
    let mut executors = [(); 2].map(|()| fleet.folder.executor("one", &settings));
    let mut jobs = fleet.folder.jobs(&fleet.postgres.url(), &settings);
    fleet.client.await_workers(3).await;
    fleet.executor.stop().await;

    let (client, answered, is_over) = (&fleet.client, Cell::new(0), Cell::new(false));
    let call = async |caller: usize| {
        let mut appended = 0;
        while !is_over.get() {
            if caller.is_multiple_of(2) {
                client.ok("devbox_job_list", json!({})).await;
            } else {
                client.sh("echo >> calls").await;
                appended += 1;
            }
            answered.set(answered.get() + 1);
        }
        appended
    };
    let roll = async {
        for round in 0..ROUNDS {
            for replica in [&mut executors[round % 2], &mut jobs] {
                let enough = answered.get() + CALLERS * 3;
                until("calls to flow", async || answered.get() > enough).await;
                let starts = replica.log().matches("is ready").count();
                assert!(replica.stop().await.success());
                replica.restart(&[]);
                until("the new replica", async || replica.log().matches("is ready").count() > starts).await;
            }
        }
        is_over.set(true);
    };
    let (appended, ()) = tokio::join!(join_all((0..CALLERS).map(call)), roll);
    assert_eq!(client.sh("wc -l < calls").await.trim(), appended.iter().sum::<usize>().to_string());
}
