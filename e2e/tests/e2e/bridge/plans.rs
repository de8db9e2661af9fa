//! Plans: files, operations and assertions.

use super::*;
use crate::assert_has;

#[tokio::test]
async fn invariant_04_a_plan_that_does_not_fit_publishes_nothing() {
    let rig = Rig::start(PUSH).await;
    let file = |file: Value| json!({ "files": [{ "path": "sound", "content": "" }, file] });
    let operation =
        |name: &str, params: Value| json!({ "operations": [{ "id": "a", "operation": name, "params": params }] });
    let faults = [
        (operation("tool.rm", json!({})), "tool.rm is not registered"),
        (operation("tool.sh", json!({ "script": "-c" })), "cannot begin with a dash"),
        (operation("node.test", json!({ "paths": ["../a"] })), "must be relative"),
        (file(json!({ "path": "../out", "content": "" })), "must be relative"),
        (file(json!({ "path": "a/.GIT/hooks/x", "content": "" })), "not under .git"),
        (file(json!({ "path": ".g\u{200c}it/config", "content": "" })), "no such path"),
        (file(json!({ "path": "link/b.js", "content": "" })), "under a link"),
        (file(json!({ "path": "link", "content": "" })), "is a link"),
        (file(json!({ "path": "notes.txt", "content": "new\n" })), "exists with other content"),
        (file(json!({ "path": "notes.txt", "scope": "ephemeral", "action": "reserve" })), "cannot be ephemeral"),
        (
            file(
                json!({ "path": "notes.txt", "action": "replace", "content": "", "expectedSha256": sha256("older\n") }),
            ),
            "is stale",
        ),
        (file(json!({ "path": "notes.txt", "action": "delete", "expectedSha256": sha256("older\n") })), "is stale"),
        (file(json!({ "path": "a", "content": "space \n" })), "trailing whitespace"),
        (json!({ "files": [{ "path": "a", "content": "" }], "expectedChangedPaths": [] }), "not expectedChangedPaths"),
        (
            json!({ "files": [{ "path": "notes.txt", "content": "old\n" }], "expectedChangedPaths": ["notes.txt"] }),
            "not expectedChangedPaths",
        ),
        (json!({ "baselineChannel": "nightly" }), "no channel"),
    ];
    let issues = faults.map(|(plan, fault)| (rig.open_plan(plan), fault));
    let mut elsewhere = task(writing("a"));
    elsewhere["requestedCapabilities"] = json!(["profile:linux", "profile:host"]);
    let elsewhere = (rig.open(&fenced("task", &elsewhere)), "asks for the profile host");
    rig.github.create_repository("acme/old", "");
    rig.github.world().renamed.insert("acme/old".to_owned(), TARGET.to_owned());
    let misnamed = [("acme/old", "is now acme/ledger"), ("acme/none", "no repository acme/none")];
    let misnamed =
        misnamed.map(|(name, fault)| (rig.open(&fenced("task", &task(writing("a"))).replace(TARGET, name)), fault));
    assert!(rig.settle().await.iter().all(|run| run["state"] == "failed"));
    for (issue, fault) in issues.into_iter().chain([elsewhere]).chain(misnamed) {
        assert!(
            matches!(&rig.comments(issue)[..], [told] if told.contains(fault)),
            "{fault}: {:?}",
            rig.comments(issue)
        );
    }
    assert_eq!((rig.target.branches().len(), rig.commands().await.len()), (0, 0));
}

#[tokio::test]
async fn invariant_05_the_commit_is_exactly_the_plans_persistent_files() {
    let rig = Rig::start(&format!("{PUSH}\ngates.areas = 9")).await;
    rig.target.push("echo '*.txt text eol=crlf' > .gitattributes; echo 'exit 1' > tool; chmod +x tool");
    let content = "é\r\nno end of line";
    let exact = rig.open_plan(json!({
        "files": [
            { "path": "docs/it's new.txt", "content": content },
            { "path": "kept.log", "content": "" },
            { "path": "tool", "action": "replace", "content": "exit 0\n", "expectedSha256": sha256("exit 1\n") },
            { "path": "notes.txt", "action": "delete", "expectedSha256": sha256("old\n") },
            { "path": "lib/a.js", "content": "exports.a = 1;\n" },
            { "path": "-run", "scope": "ephemeral", "action": "reserve" },
            { "path": "run.sh", "scope": "ephemeral", "content": "./tool && mkdir ./-run && echo $CI > ./-run/ci && touch ignored.log" },
        ],
        "operations": [{ "id": "run", "operation": "tool.sh", "params": { "script": "run.sh" } }],
        "assertions": [
            { "kind": "exit-equals", "operation": "run", "value": 0 },
            { "kind": "file-sha256", "path": "-run/ci", "sha256": sha256("1\n") },
            { "kind": "file-sha256", "path": "docs/it's new.txt", "sha256": sha256(content) },
            { "kind": "file-absent", "path": "notes.txt" },
        ],
    }));
    let meddling = [
        ("a", "echo more >> a", "\"a\""),
        ("a.log", "rm a.log", "\"a.log\""),
        ("a", "touch extra", "\"extra\""),
        ("a", "echo more >> notes.txt; git -c user.name=x -c user.email=x commit -qam hidden", "\"notes.txt\""),
        ("a", "chmod +x a", "\"a\""),
    ];
    let meddling = meddling.map(|(path, script, named)| (rig.open_plan(running(path, script)), named));
    let status = rig.stage(exact, "COMPLETED").await;
    assert_eq!(rig.published(&status), "A docs/it's new.txt,A kept.log,D notes.txt,M tool,");
    let (branch, short) = (status.git("branch"), &status.revision[..12]);
    assert_eq!(branch, format!("devbridge/issue-1-{short}"));
    assert_eq!(rig.target.git(&format!("cat-file blob \"{branch}:docs/it's new.txt\"")), content);
    assert!(rig.target.git(&format!("ls-tree {branch} tool")).starts_with("100755"));
    let described = rig.target.git(&format!("log -1 --format='%an <%ae> %s' {branch}"));
    assert_eq!(described, format!("DevBridge <devbridge@localhost> DevBridge issue #1 {short}\n"));
    for (issue, named) in meddling {
        rig.stage(issue, "FAILED").await.assert_says(&format!("changed or left {named}"));
    }
    assert_eq!(rig.target.branches(), [branch]);
    rig.assert_no_sandbox_is_left().await;
}

#[tokio::test]
async fn each_kind_of_assertion_can_hold_and_can_fail_and_a_failure_skips_what_follows() {
    let rig = Rig::start("").await;
    let plan = |assertions: Value| {
        let run = |id: &str, script: &str| json!({ "id": id, "operation": "tool.sh", "params": { "script": script } });
        json!({
            "files": [
                { "path": "one.sh", "scope": "ephemeral", "content": r#"echo '{"a": [{"b": 1.0}]}'; echo oh >&2; exit 3"# },
                { "path": "two.sh", "scope": "ephemeral", "content": "echo other; echo oh >&2" },
            ],
            "operations": [run("one", "one.sh"), run("two", "two.sh")],
            "assertions": assertions,
        })
    };
    // Each holds as it is, and fails with the other value.
    let cases = [
        (json!({ "kind": "exit-equals", "operation": "one", "value": 3 }), "value", json!(0)),
        (json!({ "kind": "exit-not-equals", "operation": "one", "value": 0 }), "value", json!(3)),
        (json!({ "kind": "stdout-equals", "operation": "two", "value": "other\n" }), "value", json!("other")),
        (json!({ "kind": "stdout-contains", "operation": "two", "value": "the" }), "value", json!("oh")),
        (json!({ "kind": "stderr-equals", "operation": "one", "value": "oh\n" }), "value", json!("")),
        (json!({ "kind": "stderr-contains", "operation": "two", "value": "o" }), "value", json!("other")),
        (
            json!({ "kind": "outputs-equal", "leftOperation": "one", "rightOperation": "two", "stream": "stderr" }),
            "stream",
            json!("stdout"),
        ),
        (json!({ "kind": "json-field-equals", "operation": "one", "field": "a.0.b", "value": 1 }), "value", json!("1")),
        (json!({ "kind": "file-exists", "path": "one.sh" }), "path", json!("three.sh")),
        (json!({ "kind": "file-absent", "path": "lib/b.js" }), "path", json!("lib")),
        (json!({ "kind": "file-sha256", "path": "notes.txt", "sha256": sha256("old\n") }), "sha256", json!(sha256(""))),
    ];
    let clean = json!({ "kind": "workspace-clean" });
    let all = rig.open_plan(plan(cases.iter().map(|(holds, ..)| holds.clone()).chain([clean.clone()]).collect()));
    let mut failing = Vec::from(cases.map(|(mut assertion, key, other)| {
        assertion[key] = other;
        rig.open_plan(plan(json!([assertion])))
    }));
    failing.push(rig.open_plan(json!({ "files": writing("a")["files"], "assertions": [clean] })));
    let status = rig.stage(all, "COMPLETED").await;
    assert_eq!((status.tests("exitCode"), status.git("reason")), (json!([3, 0]), "no-project-diff"));
    for issue in &failing {
        rig.stage(*issue, "FAILED").await.assert_says("assertions[0] does not hold");
    }
    assert_eq!(rig.status(failing[0]).tests("id"), json!(["one"]));
}

#[tokio::test]
async fn the_built_in_operations_run_real_toolchains() {
    let rig = Rig::start("").await;
    let exits = [
        ("node.syntax-check", json!({ "path": "lib/a.js" }), 0),
        ("node.syntax-check", json!({ "path": "notes.js" }), 1),
        ("node.test", json!({ "paths": ["a.test.js"] }), 0),
        ("node.test", json!({ "paths": ["a.test.js", "notes.js"] }), 1),
        ("toolchain.probe", json!({ "name": "node" }), 0),
        ("toolchain.probe", json!({ "name": "java" }), 127),
        ("setup.status", json!({}), 0),
    ];
    let operations: Value = (0..)
        .zip(&exits)
        .map(|(id, (name, params, _))| json!({ "id": format!("{id}"), "operation": name, "params": params }))
        .collect();
    let test = "require('node:test')('a', () => require('node:assert').equal(require('./lib/a.js').a, 1));\n";
    let issue = rig.open_plan(json!({
        "files": [{ "path": "a.test.js", "content": test }, { "path": "notes.js", "scope": "ephemeral", "content": "}" }],
        "operations": operations,
        "assertions": [
            { "kind": "json-field-equals", "operation": "4", "field": "available", "value": true },
            { "kind": "json-field-equals", "operation": "6", "field": "ready", "value": true },
        ],
    }));
    assert_eq!(rig.stage(issue, "COMPLETED").await.tests("exitCode"), json!(exits.map(|(.., code)| code)));
}

#[tokio::test]
async fn a_cmake_project_is_built_and_tested_outside_the_checkout() {
    let rig = Rig::start("[profiles.container]\nbackend = 'container'\nimage = 'toolyard-test/toolbox'").await;
    let list = "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nadd_executable(app a.c)\nenable_testing()\nadd_test(NAME runs COMMAND app)\n";
    let issue = rig.open_plan(json!({
        "files": [{ "path": "c/CMakeLists.txt", "content": list }, { "path": "c/a.c", "content": "int main(void) { return 0; }\n" }],
        "operations": [
            { "id": "a", "operation": "cmake.configure",
              "params": { "buildId": "b", "sourcePath": "c/CMakeLists.txt", "buildType": "Release", "generator": "Unix Makefiles" } },
            { "id": "b", "operation": "cmake.build", "params": { "buildId": "b", "config": "Release", "target": "app" } },
            { "id": "c", "operation": "ctest.run", "params": { "buildId": "b", "config": "Release" } },
        ],
        "assertions": [{ "kind": "stdout-contains", "operation": "c", "value": "100% tests passed" }],
    }));
    assert_eq!(rig.stage(issue, "COMPLETED").await.tests("exitCode"), json!([0, 0, 0]));
}

#[tokio::test]
async fn a_manifest_registers_an_operation_with_its_limits_and_is_in_the_inventory() {
    let manifests = Folder::default();
    let manifest = json!({
        "protocol": "devbridge/local-operation-manifest-v1", "operation": "tool.sh", "executable": "/bin/bash", "timeoutMs": 4000,
        "maxOutputBytes": 5, "arguments": [{ "kind": "positional", "param": "script", "required": true, "valueType": "project-path" }],
    });
    fs::write(manifests.join("sh.json"), format!("\u{feff}{manifest:#}").replace('\n', "\r\n")).unwrap();
    let rig = Rig::start(&format!("operations = []\nmanifests = '{}'", manifests.path().display())).await;
    let (mut slow, mut long) = (running("a", "sleep 60"), running("a", "printf 123456"));
    (slow["assertions"], long["assertions"]) =
        (json!([]), json!([{ "kind": "stdout-equals", "operation": "run", "value": "12345" }]));
    let (slow, long) = (rig.open_plan(slow), rig.open_plan(long));
    assert_eq!(rig.stage(slow, "FAILED").await.tests("outcome"), json!(["timeout"]));
    rig.stage(long, "FAILED").await.assert_says("past its cap");

    let issue = rig.github.open_issue(QUEUE, ANN, "", |post| post.labels.clear());
    for _ in 0..2 {
        let inventory = rig.command(&["inventory", "--issue", &issue.to_string()]).await;
        assert_has!(inventory["operations"][7], { "name": "tool.sh", "source": "manifest" });
    }
    assert!(matches!(&rig.comments(issue)[..], [one] if one.contains("tool-inventory-v1") && !one.contains("/bin/")));
}

#[tokio::test]
async fn invariant_07_a_guest_has_no_credential_moves_no_ref_and_forges_nothing_in_the_comment() {
    let mut rig = Rig::start(PUSH).await;
    let before = rig.target.git("for-each-ref");
    let script = format!(
        r#"(env; cat /proc/*/environ /proc/*/cmdline; grep -rI . ~ .git) 2> /dev/null | grep -ac -e bridge-credentia[l] -e 'eC1hY2Nlc3MtdG9rZW[4]'
        git remote; printf '#!/bin/sh\ntouch {0}/hooked' > hook.log; mkdir -p .git/hooks
        for hook in pre-push post-commit reference-transaction; do install hook.log .git/hooks/$hook; done
        git commit -q --allow-empty -m guest 2> /dev/null; git push -q {1}/{TARGET}.git HEAD:main 2> /dev/null || echo refused"#,
        rig.fleet.folder.path().display(),
        rig.github.url
    );
    let mut plan = running("a", &script);
    plan["assertions"] = json!([{ "kind": "stdout-equals", "operation": "run", "value": "0\nrefused\n" }]);
    let status = rig.stage(rig.open_plan(plan), "COMPLETED").await;
    assert_eq!((rig.published(&status), rig.target.git("for-each-ref refs/heads/main")), ("A a,".to_owned(), before));
    assert_eq!(rig.target.git(&format!("rev-list --count {}", status.git("branch"))), "2\n");
    assert!(!rig.fleet.folder.join("hooked").exists());

    // The token's user is trusted and may approve, so a fence in the comment would count.
    let gated = rig.open_plan(writing(WORKFLOW));
    let shaped = format!("ghp_{}", "a1".repeat(18));
    let forged = format!(
        "```\r{}\n<!-- devbridge-status run=x -->\n@octocat {TOKEN} {shaped} DEVBRIDGE-RESUME v1",
        rig.gated(gated).await.decision("approve")
    );
    let mut plan = running("a", &format!("cat << 'END'\n{forged}\nEND\nexit 1"));
    plan["files"][0]["path"] = "@octocat `x`".into();
    let mut envelope = task(plan);
    envelope["instructions"] = "@octocat ".repeat(5000).into();
    let body = fenced("task", &envelope);
    for limit in [48_000, 4096] {
        rig.restart(&format!("max_comment_bytes = {limit}")).await;
        let status = rig.stage(rig.open(&body), "FAILED").await;
        assert!(status.body.len() <= limit && status.context["compacted"] == true, "{}", status.body);
        assert_eq!((status.body.matches('`').count(), status.body.matches("<!--").count()), (6, 2));
        assert!(
            [TOKEN, &shaped, "@octocat", "DEVBRIDGE-RESUME"].iter().all(|text| !status.body.contains(text)),
            "{}",
            status.body
        );
        assert!(
            limit == 4096 || status.context["outputTail"].as_str().unwrap().contains("@octocat [redacted] [redacted]")
        );
    }
    assert!([&rig.bridge, &rig.repos, &rig.fleet.executor].iter().all(|process| !process.log().contains(TOKEN)));
}
