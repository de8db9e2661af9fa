use serde_json::{Value, json};
use toolyard_e2e::Server;

use crate::{assert_fields, assert_has};

#[tokio::test]
async fn a_read_says_what_it_left_out_and_how_to_go_on() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh(r"seq 100000 > numbers; printf 'a€b' > euro; printf '\377\376h\0i\0' > wide; printf 'a\377' > odd; : > empty").await;
    let read = async |arguments: Value| client.ok("devbox_read_file", arguments).await;

    let lines = read(json!({ "path": "numbers", "start_line": 10, "max_lines": 2 })).await;
    assert_has!(lines, { "stdout": "10\n11\n", "truncated": true, "exitCode": 0 });
    assert_has!(lines.data(), { "start_line": 10, "end_line": 11, "next_line": 12, "file_size": 588_895 });
    assert!(
        lines.summary().contains("588871 more bytes") && lines.summary().contains("start_line 12"),
        "{}",
        lines.summary()
    );
    assert_has!(read(json!({ "path": "numbers", "start_line": 100_000, "max_lines": 1 })).await, { "stdout": "100000\n", "truncated": false });
    assert!(read(json!({ "path": "numbers", "start_line": 200_000 })).await.summary().contains("only 100000 lines"));
    let start = read(json!({ "path": "numbers" })).await;
    assert!(start.stdout().starts_with("1\n2\n") && start.stdout().len() == 65536 && start["truncated"] == true);

    assert_has!(read(json!({ "path": "euro", "max_bytes": 3 })).await, { "stdout": "a", "truncated": true });
    assert_has!(read(json!({ "path": "wide" })).await, { "stdout": "hi" });
    assert!(read(json!({ "path": "odd" })).await.stderr().contains("devbox_read_large_file"));
    assert!(read(json!({ "path": "empty" })).await.summary().contains("empty"));
}

#[tokio::test]
async fn what_is_not_a_readable_file_is_refused_at_once() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("mkdir source; touch source/main.rs; mkfifo pipe; ln -s nowhere dangling; ln -s loop loop").await;
    for tool in ["devbox_read_file", "devbox_read_large_file", "devbox_read_text_range"] {
        let read = async |path: &str| client.call(tool, json!({ "path": path })).await;
        read("source/mian.rs").await.failed("ENOENT", &["main.rs"]);
        read("sorce/main.rs").await.failed("ENOENT", &["source"]);
        read("dangling").await.failed("ENOENT", &["link to nowhere"]);
        read("source").await.failed("NOT_A_FILE", &["devbox_list_files"]);
        read("pipe").await.failed("NOT_A_FILE", &[]);
        read("/dev/zero").await.failed("NOT_A_FILE", &[]);
        read("source/main.rs/x").await.failed("ENOTDIR", &[]);
        read("loop").await.failed("IO_ERROR", &["symbolic links"]);
        read("a\0b").await.failed("INVALID_ARGUMENT", &["NUL"]);
    }
}

#[tokio::test]
async fn ranges_page_through_a_file_without_splitting_a_character() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let text = "aé€😀".repeat(5);
    client.write("text", &text).await;
    let range = async |offset: u64| {
        client.ok("devbox_read_text_range", json!({ "path": "text", "offset_bytes": offset, "max_bytes": 5 })).await
    };
    let (mut collected, mut offset) = (String::new(), 0);
    while offset < 50 {
        let page = range(offset).await;
        collected.push_str(page.data()["text"].as_str().unwrap());
        offset = page.data()["next_offset_bytes"].as_u64().unwrap();
        assert_eq!(page.data()["eof"], offset == 50);
    }
    assert_eq!(collected, text);
    let within = range(7).await;
    assert_has!(within.data(), { "offset_bytes": 10, "text": "aé", "utf8_boundary_adjusted": true });
    assert_fields(
        within.data(),
        "path encoding sampled_file_bytes offset_bytes_requested bytes_returned read_bytes_sha256 truncated atomic_snapshot",
    );

    let sizeless = client
        .ok("devbox_read_text_range", json!({ "path": "/proc/meminfo", "offset_bytes": 3, "max_bytes": 5 }))
        .await;
    assert_has!(sizeless.data(), { "text": "Total", "next_offset_bytes": 8, "eof": false });

    let past = client.ok("devbox_read_large_file", json!({ "path": "text", "offset_bytes": 999 })).await;
    assert_has!(past.data(), { "offset_bytes_requested": 999, "offset_bytes": 50, "bytes_returned": 0, "eof": true, "content_base64": "" });
    let part = client.ok("devbox_read_large_file", json!({ "path": "text", "offset_bytes": 1, "max_bytes": 2 })).await;
    assert_has!(part.data(), { "content_base64": "w6k=", "next_offset_bytes": 3, "eof": false, "file_size": 50, "bytes_requested": 2 });
}

#[tokio::test]
async fn several_files_are_read_at_once_and_each_failure_is_named() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("printf alpha > a; printf bravo > b; printf charlie > c").await;
    let whole = client.ok("devbox_read_files", json!({ "paths": ["a", "b"] })).await;
    assert_has!(whole.data(), { "complete": true, "read_files": 2, "bytes_read": 10 });
    let partial =
        client.call("devbox_read_files", json!({ "paths": ["a", "none", "b", "c"], "max_total_bytes": 7 })).await;
    let partial = partial.failed("INCOMPLETE", &["2 of 4"]);
    assert_has!(partial.data(), { "errors": 1, "skipped_files": 1, "truncated_files": 1, "complete": false });
    assert_has!(partial.data()["files"][1], { "path": "none", "code": "ENOENT" });
    assert_has!(partial.data()["files"][2], { "text": "br", "truncated": true });
    client
        .call("devbox_read_files", json!({ "paths": ["a"], "max_bytes": 1 }))
        .await
        .failed("INVALID_ARGUMENT", &["`max_bytes`"]);
}

#[tokio::test]
async fn a_wait_sees_a_file_grow_settle_and_go() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.start_job("for i in 1 2 3; do echo x >> growing; sleep 0.1; done").await;
    let grown = client
        .ok("devbox_wait_for_file", json!({ "path": "growing", "min_bytes": 6, "stable_ms": 200, "poll_ms": 50 }))
        .await;
    assert_has!(grown.data(), { "conditionMet": true, "size": 6, "isFile": true, "timedOut": false });
    assert!(grown.data()["stableMs"].as_u64().unwrap() >= 200);
    client.start_job("rm growing").await;
    let gone = client.ok("devbox_wait_for_file", json!({ "path": "growing", "should_exist": false })).await;
    assert_has!(gone.data(), { "conditionMet": true, "exists": false });
}

#[tokio::test]
async fn a_png_or_a_jpeg_is_returned_as_an_image_whatever_its_name() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let read = async |path| client.call("devbox_read_file", json!({ "path": path })).await;
    client
        .sh(r"{ printf '\211PNG\r\n\032\n'; seq 50000; } > plot; printf '\377\330\377\340' > p.txt; echo text > t.png")
        .await;
    assert_eq!(read("plot").await.image, Some(("image/png".to_owned(), client.bytes("plot").await)));
    assert_eq!(read("p.txt").await.image.unwrap().0, "image/jpeg");
    let text = read("t.png").await;
    assert!(text.image.is_none() && text.stdout() == "text\n");
    client.sh("truncate -s 3750001 plot").await;
    read("plot").await.failed("LIMIT_EXCEEDED", &["3750000", "devbox_share"]);
}
