//! What checking a token and auditing add to a read. Two servers take turns call by call: one with neither, and one
//! whose caller has a stored token, a role and a rate limit.

use std::time::Instant;

use serde_json::json;
use toolyard_e2e::{Client, Folder, Server};

use crate::{Report, Times};

const WARM_UP: usize = 200;
const CALLS: usize = 4000;
const ROUNDS: usize = 10;
const AT_ONCE: usize = 16;

pub async fn run(report: &mut Report) {
    let open = Server::start(&[("MCP_AUTH_MODE", "none"), ("TOOLYARD_AUDIT", "false")]).await;
    let folder = Folder::default();
    std::fs::write(folder.join("toolyard.toml"), "[roles.member]\nscopes = ['mcp:tools']\ncalls_per_minute = 10000000")
        .unwrap();
    let checked = Server::start_in(folder, &[], |_| {}).await;
    let token = checked.folder.printed(&["token", "create", "service:bench"], &[]).await;
    let (clients, text) =
        ([open.client.clone(), checked.client.with_token(token.trim())], "0123456789abcde\n".repeat(256));
    let read = async |client: &Client| {
        let reply = client
            .rpc("/mcp", "tools/call", json!({ "name": "devbox_read_file", "arguments": { "path": "sample" } }))
            .await;
        assert_eq!(reply["result"]["structuredContent"]["stdout"], text);
    };
    for client in &clients {
        client.write("sample", &text).await;
        for _ in 0..WARM_UP {
            read(client).await;
        }
    }
    let mut times = [Times::default(), Times::default()];
    for call in 0..CALLS {
        for side in [call % 2, 1 - call % 2] {
            times[side].measure(read(&clients[side])).await;
        }
    }
    let [without, with] = times.map(|mut times| times.median_ms());
    let figure = format!("{with:.3} ms, {:.3} of {without:.3} ms with neither (target: at most 1.1)", with / without);
    report.target("read 4 KiB with token and audit", &figure, with <= without * 1.1);

    // A median hides the writing of the trail, which happens beside the calls. With both cores busy it shows.
    let mut seconds = [0.0; 2];
    for round in 0..ROUNDS {
        for side in [round % 2, 1 - round % 2] {
            let began = Instant::now();
            let caller = async |_| {
                for _ in 0..CALLS / AT_ONCE {
                    read(&clients[side]).await;
                }
            };
            futures::future::join_all((0..AT_ONCE).map(caller)).await;
            seconds[side] += began.elapsed().as_secs_f64();
        }
    }
    let (rate, ratio) = ((CALLS * ROUNDS) as f64 / seconds[1], seconds[1] / seconds[0]);
    report.target(
        "the same, 16 at once",
        &format!("{rate:.0} a second, in {ratio:.3} of the time (target: at most 1.1)"),
        ratio <= 1.1,
    );

    let usage = checked.folder.printed(&["usage", "--tool", "devbox_read_file", "--json"], &[]).await;
    let usage: serde_json::Value = serde_json::from_str(&usage).unwrap();
    assert_eq!(usage["calls"], WARM_UP + CALLS * (1 + ROUNDS), "every read is in the trail");
}
