use futures::future::join_all;
use serde_json::json;
use toolyard_e2e::{Answer, Client, Server};

use crate::{UNTIL_GO, assert_has};

async fn edit(client: &Client, path: &str, old: &str, new: &str) -> Answer {
    client.call("devbox_edit_file", json!({ "path": path, "edits": [{ "old_text": old, "new_text": new }] })).await
}

#[tokio::test]
async fn an_edit_changes_only_the_bytes_that_it_names() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let literal = r"$$ $& $0 $1 ${x} \1";
    for (stored, old, new, expected) in [
        (r"ant\r\nbee\r\ncow", "ant\nbee", "ant\nelk\nbee", &b"ant\r\nelk\r\nbee\r\ncow"[..]),
        (r"a\nb\r\nc\n", "a\nb\nc", "a\nb\nC", b"a\nb\r\nC\n"),
        (r"n=4\n# se\361or\n", "n=4", "n=5", b"n=5\n# se\xF1or\n"),
        (r"\357\273\277one\n", "one", "två", "\u{FEFF}två\n".as_bytes()),
        (r"\377\376a\0\r\0\n\0b\0", "a\n", "é\nx\n", b"\xFF\xFE\xE9\0\r\0\n\0x\0\r\0\n\0b\0"),
        ("<SLOT>", "SLOT", literal, format!("<{literal}>").as_bytes()),
        ("a.*b", ".*", "", b"ab"),
    ] {
        client.sh(&format!("printf '{stored}' > file")).await;
        edit(client, "file", old, new).await.succeeded();
        assert_eq!(client.bytes("file").await, expected, "{stored}");
    }
    client.sh(r"printf 'n=4\n# se\361or\n' > file").await;
    edit(client, "file", "n=4", "n=ñ").await.failed("NOT_TEXT", &["iconv"]);
    edit(client, "file", "se\u{FFFD}or", "mister").await.failed("NOT_TEXT", &["not UTF-8"]);
    client.sh(r"printf '\225\134' > shift-jis").await;
    edit(client, "shift-jis", "\\", "/").await.failed("NOT_TEXT", &["middle"]);

    client.sh("mkdir real; echo one > real/script; chmod 751 real/script; ln -s real/script link").await;
    let answer = edit(client, "link", "one", "two").await.succeeded();
    assert_eq!(answer.stdout(), "--- link\n+++ link\n@@ -1 +1 @@\n-one\n+two\n");
    assert_eq!(
        client.sh("readlink link; stat -c %a real/script; cat real/script; ls -A real").await,
        "real/script\n751\ntwo\nscript\n"
    );
}

#[tokio::test]
async fn a_failed_edit_says_where_to_look_and_changes_nothing() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let text = "def f():\n\treturn 1\n\nx = 0\ny = 1\nx = 0\n";
    client.write("code.py", text).await;
    assert_has!(edit(client, "code.py", "x = 0", "x = 2").await.failed("EDIT_AMBIGUOUS", &["lines 4, 6"]).data(), { "lines": [4, 6] });
    edit(client, "code.py", "def f():\n    return 1", "")
        .await
        .failed("EDIT_NO_MATCH", &["line 1", "white space", "\treturn 1"]);
    edit(client, "cod.py", "x", "y").await.failed("ENOENT", &["code.py"]);
    let edits = json!([{ "old_text": "y = 1", "new_text": "y = 2" }, { "old_text": "absent", "new_text": "" }]);
    client
        .call("devbox_edit_file", json!({ "path": "code.py", "edits": edits }))
        .await
        .failed("EDIT_NO_MATCH", &["edit 2"]);

    let edits = json!([{ "old_text": "x = 0", "new_text": "x = 9", "replace_all": true }, { "old_text": "9\ny", "new_text": "8\ny" }]);
    let guarded = async |hash| {
        client
            .call("devbox_edit_file", json!({ "path": "code.py", "edits": edits, "expected_file_sha256": hash }))
            .await
    };
    guarded(json!("0".repeat(64))).await.failed("FILE_CONFLICT", &["conflict"]);
    assert_eq!(client.bytes("code.py").await, text.as_bytes());
    let state = client.ok("devbox_file_state", json!({ "path": "code.py" })).await;
    assert_has!(guarded(state.data()["sha256"].clone()).await.data(), { "replacements": 3, "previous": {
        "exists": true, "bytes": text.len(), "sha256": state.data()["sha256"],
    } });
    assert!(client.bytes("code.py").await.ends_with(b"x = 8\ny = 1\nx = 9\n"));

    client.sh("head -c 16777217 /dev/zero > large").await;
    edit(client, "large", "a", "b").await.failed("LIMIT_EXCEEDED", &["16777216"]);
}

#[tokio::test]
async fn edits_at_the_same_time_all_land() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    let lines = |word: &str| (0..40).map(|n| format!("{word} {n};\n")).collect::<Vec<_>>();
    let (old, new) = (lines("old"), lines("new"));
    client.write("shared", &old.concat()).await;
    for answer in join_all(old.iter().zip(&new).map(|(old, new)| edit(client, "shared", old, new))).await {
        answer.succeeded();
    }
    assert_eq!(client.sh("cat shared").await, new.concat());
}

#[tokio::test]
async fn an_edit_loses_nothing_that_a_shell_writes_meanwhile() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.write("shared", "count 0\n").await;
    let appender = client.start_job("for n in $(seq 300); do echo $n >> shared; sleep 0.005; done").await;
    let mut count = 0;
    while client.job(&appender).await["completedAtUtc"].is_null() {
        let answer = edit(client, "shared", &format!("count {count}\n"), &format!("count {}\n", count + 1)).await;
        assert!(answer.is_ok() || answer.code() == "FILE_CONFLICT", "{}", answer.summary());
        count += u32::from(answer.is_ok());
    }
    assert!(count > 0);
    assert_eq!(
        client.sh("cat shared").await,
        format!("count {count}\n{}", (1..=300).map(|n| format!("{n}\n")).collect::<String>())
    );

    let holder = client.start_job(&format!("exec >> held; echo first; {UNTIL_GO}; echo second")).await;
    client.await_file("held").await;
    edit(client, "held", "first", "1st").await.failed("FILE_CONFLICT", &["another program"]);
    client.write("go", "").await;
    client.finished(&holder).await;
    assert_eq!(client.sh("cat held").await, "first\nsecond\n");
}
