use serde_json::{Value, json};
use toolyard_e2e::Server;

use crate::assert_has;

#[tokio::test]
async fn a_listing_is_sorted_bounded_and_follows_no_link() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client.sh("mkdir -p t/b/deep/deeper t/Node_Modules/x; cd t; touch a C b/file 'two\nlines'; ln -s b link").await;
    let list = async |arguments: Value| client.ok("devbox_list_files", arguments).await;
    let flat = list(json!({ "path": "t" })).await;
    assert_eq!(flat.stdout(), "f\tt/a\nd\tt/b\nf\tt/C\nl\tt/link\nf\t\"t/two\\nlines\"\n");
    assert!(flat.stderr().contains("node_modules"));
    let deep = list(json!({ "path": "t/b", "recursive": true, "max_depth": 1 })).await;
    assert_has!(deep, { "stdout": "d\tt/b\nd\tt/b/deep\nf\tt/b/file\n", "stderr": "Not entered, at max_depth: 1 folder.\n" });
    let capped = list(json!({ "path": "t", "recursive": true, "max_entries": 4, "exclude_directories": [] })).await;
    assert_has!(capped, { "stdout": "d\tt\nf\tt/a\nd\tt/b\nd\tt/b/deep\n", "truncated": true });
    assert!(capped.stderr().contains("max_entries (4)"));
    assert_has!(list(json!({ "path": "t", "max_entries": 5 })).await, { "truncated": false });
    assert_eq!(list(json!({})).await.stdout(), format!("d\t{}/t\n", client.sh("pwd").await.trim()));
}

#[tokio::test]
async fn a_search_answers_as_ripgrep_does() {
    let server = Server::for_suite(&[]).await;
    let client = &server.client;
    client
        .sh(r"git init -q r; cd r; mkdir src node_modules; echo ignored.py > .gitignore
              printf 'one\nNeedle(a)\nthree\nfour\nfive\nneedle\r\n' > src/a.py; echo needle > src/b.txt
              for f in ignored.py .hidden node_modules/m; do echo needle > $f; done; printf 'needle\0' > binary; mkfifo pipe")
        .await;
    let search = async |more: Value| {
        let mut arguments = json!({ "pattern": "needle", "path": "r" });
        arguments.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        client.call("devbox_search_files", arguments).await
    };
    assert_eq!(search(json!({})).await.stdout(), "r/src/a.py:2:Needle(a)\nr/src/a.py:6:needle\nr/src/b.txt:1:needle\n");
    assert_eq!(search(json!({ "glob": "*.py", "case_sensitive": true })).await.stdout(), "r/src/a.py:6:needle\n");
    assert_eq!(search(json!({ "glob": "!*.py" })).await.stdout(), "r/src/b.txt:1:needle\n");
    assert_eq!(search(json!({ "glob": "src/*.py", "pattern": "^needle$" })).await.stdout(), "r/src/a.py:6:needle\n");
    assert_eq!(
        search(json!({ "include_ignored": true, "max_depth": 1 })).await.stdout(),
        "r/.hidden:1:needle\nr/ignored.py:1:needle\n"
    );
    assert_eq!(
        search(json!({ "path": "r/src/a.py", "context_lines": 1 })).await.stdout(),
        "r/src/a.py-1-one\nr/src/a.py:2:Needle(a)\nr/src/a.py-3-three\n--\nr/src/a.py-5-five\nr/src/a.py:6:needle\n"
    );
    let literal = search(json!({ "pattern": "needle(" })).await;
    assert!(literal.stdout() == "r/src/a.py:2:Needle(a)\n" && literal.stderr().contains("plain text"));
    assert_has!(search(json!({ "pattern": "absent" })).await, { "ok": true, "exitCode": 0 });
    let capped = search(json!({ "max_matches": 2 })).await;
    assert!(
        capped.stdout().lines().count() == 2 && capped["truncated"] == true && capped.stderr().contains("max_matches")
    );
    assert_has!(search(json!({ "max_matches": 3 })).await, { "truncated": false });
    assert!(search(json!({ "max_file_bytes": 12 })).await.stderr().contains("max_file_bytes: 1 path"));
    assert_eq!(search(json!({ "path": "r/src/b.txt", "max_file_bytes": 1 })).await.stdout(), "r/src/b.txt:1:needle\n");
    search(json!({ "glob": "[" })).await.failed("INVALID_ARGUMENT", &["`glob`"]);
    search(json!({ "path": "r/scr" })).await.failed("ENOENT", &["src"]);

    client.write("r/minified.js", &format!("{0}haystack{0}", "é".repeat(50_000))).await;
    let long = search(json!({ "pattern": "haystack" })).await;
    assert!(long.stdout().len() < 600 && long.stdout().contains("éhaystacké") && !long.stdout().contains('\u{FFFD}'));
}
