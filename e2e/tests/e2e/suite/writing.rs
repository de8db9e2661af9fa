use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use rand::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use toolyard_e2e::Server;

use crate::assert_has;

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[tokio::test]
async fn megabytes_cross_the_bus_intact() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let mut bytes = vec![0; 4 << 20];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    let arguments = json!({ "path": "binary", "content_base64": BASE64_STANDARD.encode(&bytes), "expected_sha256": sha256(&bytes) });
    let written = client.ok("devbox_write_large_file", arguments).await;
    assert_has!(written.data(), { "verified": true, "expected_sha256_verified": true, "file_sha256": sha256(&bytes) });
    assert!(client.bytes("binary").await == bytes[..4_000_000]);

    let text: String = (0..300_000).map(|n| format!("{n:06} é\"\\😀\n")).collect();
    client.write("text", &text).await;
    assert_eq!(
        client.sh("sha256sum binary text").await,
        format!("{}  binary\n{}  text\n", sha256(&bytes), sha256(&text))
    );
    let read = client.ok("devbox_read_file", json!({ "path": "text", "max_bytes": 3_200_000 })).await;
    assert!(read.stdout() == &text[..3_200_000]);
}

#[tokio::test]
async fn a_write_leaves_what_a_shell_would_or_refuses() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let write = async |path: &str, more: Value| {
        let mut arguments = json!({ "path": path, "content": "new\n" });
        arguments.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        client.call("devbox_write_file", arguments).await
    };
    write("p/q/r.txt", json!({})).await.succeeded();
    write("p/q/r.txt", json!({ "append": true })).await.succeeded();
    client.sh("echo more > p/twin; [ \"$(stat -c %a:%U p/twin)\" = \"$(stat -c %a:%U p/q/r.txt)\" ]").await;
    assert_eq!(client.sh("echo more >> p/q/r.txt && cat p/q/r.txt && rm -r p").await, "new\nnew\nmore\n");

    client.sh("echo old > frozen; chmod 444 frozen; echo old > one; ln one two; ln -s nowhere dangling; mkfifo pipe; mkdir folder").await;
    write("frozen", json!({})).await.failed("EACCES", &["read-only"]);
    write("one", json!({})).await.failed("HARD_LINKED", &[]);
    for path in ["dangling", "pipe", "folder", "new/", "/dev/null"] {
        write(path, json!({})).await.failed("NOT_A_FILE", &[]);
    }
    write("absent/file", json!({ "create_dirs": false })).await.failed("ENOENT", &[]);
    assert_eq!(client.sh("cat frozen two; ls -A").await, "old\nold\ndangling\nfolder\nfrozen\none\npipe\ntwo\n");
}

#[tokio::test]
async fn a_large_write_checks_its_payload_first() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let write = async |arguments: Value| client.call("devbox_write_large_file", arguments).await;
    write(json!({ "path": "f", "content": "a", "expected_sha256": sha256("b") })).await.failed("HASH_MISMATCH", &[]);
    write(json!({ "path": "f", "content": "a", "content_base64": "YQ==" }))
        .await
        .failed("INVALID_ARGUMENT", &["exactly one"]);
    write(json!({ "path": "f" })).await.failed("INVALID_ARGUMENT", &["exactly one"]);
    write(json!({ "path": "f", "content_base64": "YQ" })).await.failed("INVALID_ARGUMENT", &["base64"]);
    assert_has!(client.ok("devbox_file_state", json!({ "path": "f" })).await.data(), { "exists": false, "bytes": 0, "sha256": null });

    assert_has!(write(json!({ "path": "f", "content": "" })).await.data(), { "target_existed": false, "final_file_size": 0 });
    write(json!({ "path": "f", "content": "ab", "content_base64": "" })).await.succeeded();
    assert_has!(write(json!({ "path": "f", "content": "", "content_base64": "Y2\nQ=", "append": true })).await.data(), {
        "previous_file_size": 2, "final_file_size": 4, "bytes_written": 2, "content_sha256": sha256("cd"),
        "verification_mode": "suffix-bytes", "file_sha256": null, "expected_sha256_verified": null,
    });
    assert_eq!(client.bytes("f").await, b"abcd");
}

#[tokio::test]
async fn an_atomic_write_has_one_winner_and_is_safe_to_repeat() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let write = async |content: &str, expected: &str, offset: Option<u64>| {
        let arguments = json!({
            "path": "d/f", "content_base64": BASE64_STANDARD.encode(content), "expected_file_sha256": expected,
            "append": offset.is_some(), "expected_offset_bytes": offset,
        });
        client.call("devbox_write_file_atomic", arguments).await
    };
    write("one", &sha256("other"), None).await.failed("FILE_CONFLICT", &["conflict", "does not exist"]);
    assert_eq!(client.sh("ls").await, "");
    for replayed in [false, true] {
        let state = json!({ "exists": true, "bytes": 3, "sha256": sha256("one") });
        assert_has!(write("one", "missing", None).await.data(), { "replayed": replayed, "current": state });
    }
    write("two", &sha256("one"), Some(2)).await.failed("FILE_CONFLICT", &["3 bytes"]);
    for replayed in [false, true] {
        assert_has!(write("two", &sha256("one").to_uppercase(), Some(3)).await.data(), { "replayed": replayed });
    }
    assert_eq!(client.bytes("d/f").await, b"onetwo");

    let (contents, before): (Vec<_>, _) = ((0..20).map(|n| format!("writer {n}")).collect(), sha256("onetwo"));
    let answers = join_all(contents.iter().map(|content| write(content, &before, None))).await;
    let winners: Vec<_> =
        contents.iter().zip(&answers).filter(|(_, answer)| answer.is_ok()).map(|(content, _)| content).collect();
    assert_eq!(winners, [&client.sh("cat d/f").await]);
    assert_eq!(answers.iter().filter(|answer| answer.code() == "FILE_CONFLICT").count(), 19);
}
