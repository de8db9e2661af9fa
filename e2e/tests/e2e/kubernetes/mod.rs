//! The `kubernetes` back end and the chart, on a real one-node cluster.

mod chart;
mod losses;
mod release;
mod starting;

use toolyard_e2e::{Client, Namespace, Server};

fn namespace(server: &Server) -> Namespace {
    server.folder.namespace().expect("this test needs the cluster; run it with e2e/test.sh")
}

/// Of the default workspace's pod, claim and record.
async fn name_of(client: &Client) -> String {
    client.state().await["name"].as_str().unwrap().to_owned()
}
