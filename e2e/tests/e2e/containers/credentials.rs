use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Output, Stdio};

use serde_json::{Value, json};
use toolyard_e2e::{Engine, Fleet, Folder, WORKSPACE_IMAGE};

use super::forge::Forge;
use crate::assert_has;
use crate::identity::rig::{Browser, assert_contains};

const KEY: &str = "the-first-key-is-long-enough-to-be-one";

async fn start(settings: &[(&str, &str)]) -> (Forge, Fleet) {
    let (folder, engine) = (Folder::default(), Engine::get());
    let forge = Forge::start(&folder).await;
    let code = format!(
        "[code.sandbox]\nbackend = 'container'\nnetwork = 'open'\n{}\n[languages.python]\nimage = '{WORKSPACE_IMAGE}'\nwarm = 0",
        forge.allow_private()
    );
    fs::write(folder.join("toolyard.toml"), forge.profile(&code)).unwrap();
    let plain_too = [("TOOLYARD_EGRESS_ALLOW", forge.git.as_str())];
    let fleet =
        Fleet::start_in(folder, &[&engine.settings()[..], &forge.settings(), &plain_too, settings].concat()).await;
    (forge, fleet)
}

fn try_set(fleet: &Fleet, arguments: &str, secret: &str) -> Output {
    let arguments: Vec<_> = ["credential", "set"].into_iter().chain(arguments.split(' ')).collect();
    let mut command = fleet.folder.toolyard(&arguments, &[("NATS_URL", &fleet.nats.url())]);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "{secret}").unwrap();
    child.wait_with_output().unwrap()
}

fn set(fleet: &Fleet, arguments: &str, secret: &str) {
    let output = try_set(fleet, arguments, secret);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn a_workspace_can_use_a_credential_and_cannot_read_it() {
    let (forge, fleet) = start(&[]).await;
    let (ann, Forge { git, packages, .. }) = (fleet.client_of(&["ann@example.com"]).await, &forge);
    ann.sh("true").await;
    set(&fleet, &format!("api --user ann@example.com --host {git} --env API_TOKEN"), "ghp_ann-secret");
    let whoami = format!(r#"curl -s -H "Authorization: Bearer $API_TOKEN" https://{git}/api/v3/user"#);
    assert_contains(&ann.sh(&whoami).await, r#""login":"ann""#);
    let python = format!(
        "import os, urllib.request as r; print(r.urlopen(r.Request('https://{git}/api/v3/user', headers={{'Authorization': 'token ' + os.environ['API_TOKEN']}})).read())"
    );
    assert_contains(
        ann.ok("devbox_run_program", json!({ "program": "python3", "args": ["-c", python] })).await.stdout(),
        "ann",
    );

    // A host that repeats what it was sent gives nothing away, and other headers, hosts and plain HTTP get no secret.
    let echoes = format!(
        r#"for url in https://{git} http://{git} https://{packages}; do
             curl -si --compressed -H "Authorization: Bearer $API_TOKEN" -A "$API_TOKEN" "$url/echo?$API_TOKEN"; curl -si -u "x:$API_TOKEN" $url/echo
           done; curl -s -X TRACE -H "Authorization: Bearer $API_TOKEN" https://{git}/echo"#
    );
    let echoed = ann.sh(&echoes).await;
    assert!(
        !echoed.contains("ann-secret") && !echoed.contains("eDpnaHBfYW5u") && echoed.matches("****").count() >= 4,
        "{echoed}"
    );
    assert_eq!((forge.requests_with("/echo as ann"), forge.requests_with("/echo as undefined")), (2, 4));
    for elsewhere in
        [format!("-H 'Host: {packages}'"), format!("--request-target https://{packages}/echo"), "-H Host:".to_owned()]
    {
        let fronted =
            ann.sh(&format!(r#"curl -s {elsewhere} -H "Authorization: Bearer $API_TOKEN" https://{git}/echo"#)).await;
        assert_contains(&fronted, "must be for that host");
    }
    let search = "env; cat /proc/[0-9]*/environ; grep -rs ann-secre[t] /.toolyard/state /etc /home /workspace /tmp /root; git config -l; true";
    for answer in [ann.exec(search).await, ann.as_root(search).await] {
        assert!(answer.stdout().contains("API_TOKEN=toolyard.placeholder") && !answer.stdout().contains("ann-secret"));
    }

    // The placeholder is worth nothing to another person, a read-only command or a code run.
    let stolen = whoami.replace("$API_TOKEN", ann.sh("printf $API_TOKEN").await.as_str());
    let bob = fleet.client_of(&["bob@example.com"]).await;
    assert_eq!(bob.sh(&stolen).await, "");
    assert_eq!(ann.ok("devbox_exec_readonly", json!({ "command": stolen })).await.stdout(), "");
    assert_eq!(ann.run_code("python", &format!("import os; os.system({stolen:?})")).await.succeeded().stdout(), "");
    assert_eq!(forge.requests_with("/api/v3/user as undefined"), 3);

    let stored = fleet.postgres.sql("SELECT c::text || encode(sealed, 'escape') FROM toolyard.credentials c").await;
    let logs = [
        fleet.gateway.log(),
        fleet.executor.log(),
        fleet.operate(&["audit", "--json"]).await,
        fleet.operate(&["credential", "list"]).await,
    ];
    assert!(stored.contains("api") && !stored.contains("ann-secret") && !logs.concat().contains("ann-secret"));
    // Whoever can write to the database cannot have it sent to another host.
    fleet.postgres.sql(&format!("UPDATE toolyard.credentials SET hosts = '{{{git},{packages}}}'")).await;
    assert_has!(fleet.rows(&["credential", "list"]).await[0], { "state": "needs another TOOLYARD_SECRET_KEY" });
}

#[tokio::test]
async fn a_credential_is_a_persons_or_a_roles_and_ends_when_it_is_taken_away() {
    let (forge, mut fleet) = start(&[("TOOLYARD_SECRET_KEY", KEY)]).await;
    let (ann, bob) = (fleet.client_of(&["ann@example.com"]).await, fleet.client_of(&["bob@example.com"]).await);
    let flags = format!("--host {} --env KEY --header X-Api-Key", forge.packages);
    set(&fleet, &format!("index --role member {flags}"), "the-teams-key");
    set(&fleet, &format!("index --user ann@example.com {flags}"), "anns-own-key");
    let fetch = format!(r#"curl -sf -H "X-Api-Key: toolyard.placeholder.index.key" https://{}/hello"#, forge.packages);
    let sent_by = async |client: &toolyard_e2e::Client, workspace: &str| {
        client.ok("devbox_exec", json!({ "command": fetch, "workspace": workspace })).await;
        forge.process.log().split_whitespace().last().unwrap().to_owned()
    };
    assert_eq!([sent_by(&ann, "default").await, sent_by(&bob, "default").await], ["anns-own-key", "the-teams-key"]);
    let shared = ann
        .ok(
            "devbox_workspace",
            json!({ "action": "share", "name": "default", "with": "bob@example.com", "access": "write" }),
        )
        .await;
    assert_contains(shared.summary(), "credentials");
    assert_eq!(sent_by(&bob, "ann@example.com/default").await, "anns-own-key");

    // What was let into a workspace, or left in it, gains nothing of its heir's.
    let cy = fleet.client_of(&["cy@example.com"]).await;
    cy.sh("setsid sleep 600 > /dev/null 2>&1 &").await;
    cy.ok(
        "devbox_workspace",
        json!({ "action": "share", "name": "default", "with": "bob@example.com", "access": "write" }),
    )
    .await;
    fleet.operate(&["workspace", "transfer", "cy@example.com", "ann@example.com"]).await;
    bob.call("devbox_exec", json!({ "command": fetch, "workspace": "ann@example.com/cy-default" }))
        .await
        .failed("NOT_PERMITTED", &["reading"]);
    ann.ok("devbox_exec", json!({ "command": "! pgrep sleep", "workspace": "cy-default" })).await;
    assert_eq!(sent_by(&ann, "cy-default").await, "anns-own-key");

    // A new key takes over what the old one sealed, after which the old one can go.
    let new = "the-second-key-is-long-enough-as-well";
    let sealed = async |fleet: &Fleet| {
        fleet.postgres.sql("SELECT DISTINCT substr(sealed, 1, 4) FROM toolyard.credentials").await
    };
    let before = sealed(&fleet).await;
    for keys in [&format!("{new},{KEY}"), new] {
        fleet.gateway.stop().await;
        fleet.gateway.restart(&[("TOOLYARD_SECRET_KEY", keys)]);
        fleet.client.await_workers(1).await;
        toolyard_e2e::until("the new key", async || !sealed(&fleet).await.contains(&before)).await;
    }
    assert!(fleet.rows(&["credential", "list"]).await.iter().all(|row| row["state"] == "usable"));

    fleet.operate(&["user", "disable", "ann@example.com"]).await;
    assert_eq!(sent_by(&bob, "ann@example.com/default").await, "toolyard.placeholder.index.key");
    fleet.operate(&["credential", "remove", "index", "--role", "member"]).await;
    assert_eq!(sent_by(&bob, "default").await, "toolyard.placeholder.index.key");
    assert_eq!(
        (bob.sh("printf \"$KEY\"").await, fleet.rows(&["credential", "list"]).await),
        (String::new(), Vec::new())
    );

    for (arguments, secret, complaint) in [
        ("x --role members --host a.test", "long-enough", "the roles are admin, member"),
        ("x --role member", "long-enough", "--host"),
        ("x --role member --host *.a.test", "long-enough", "one exact host"),
        ("x --role member --host a.test --header Host", "long-enough", "--header"),
        ("x --role member --host a.test --env A=b", "long-enough", "--env"),
        ("x --role member --host a.test", "two words here", "no spaces"),
        ("github --role member", "ghp_revoked", "does not accept the token"),
    ] {
        assert_contains(&String::from_utf8_lossy(&try_set(&fleet, arguments, secret).stderr), complaint);
    }
}

#[tokio::test]
async fn the_hosts_login_is_linked_for_the_administrator_who_asks_and_nobody_else() {
    let tools = Folder::default();
    fs::write(
        tools.join("gh"),
        "#!/bin/sh\ncase \"$*\" in 'auth token --hostname git.'*) echo ghp_ann-secret;; *) exit 1;; esac",
    )
    .unwrap();
    fs::set_permissions(tools.join("gh"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", tools.path().display(), std::env::var("PATH").unwrap());
    let (forge, fleet) = start(&[("TOOLYARD_ADMINS", "ann@example.com,cy@example.com"), ("PATH", &path)]).await;
    fs::write(fleet.folder.join("home/.gitconfig"), "[user]\nname = Ann \\\"A\\\" Host\nemail = host@example.com")
        .unwrap();
    let [ann, bob, cy] = [
        fleet.client_of(&["ann@example.com"]).await,
        fleet.client_of(&["bob@example.com"]).await,
        fleet.client_of(&["cy@example.com"]).await,
    ];
    let sync = "devbox_sync_github_auth_from_host";
    bob.call(sync, json!({})).await.failed("SCOPE_REQUIRED", &["mcp:host:exec"]);
    let synced = ann.ok(sync, json!({})).await;
    assert_has!(synced.data(), { "login": "ann", "userName": "Ann \"A\" Host", "userEmail": "host@example.com", "hostUserEmail": "host@example.com" });
    assert!(!synced.text.contains("ann-secret") && synced.data()["statusSummary"].is_string());
    assert_eq!(ann.sh("gh api user --jq .login; git config user.name").await, "ann\nAnn \"A\" Host\n");
    for other in [&bob, &cy, &fleet.client] {
        assert_has!(other.ok("devbox_github_auth_status", json!({})).await.data(), { "linked": false, "login": Value::Null });
    }

    // With no provider, the page knows a person by their Toolyard token.
    let (mut browser, url) = (Browser::new(&[bob.port]), bob.url("/github"));
    let asking = browser.open(&url).await;
    let mut submit = async |fields: &[(&str, &str)]| browser.request(asking.url.clone(), Some(fields)).await;
    submit(&[("action", "sign-in"), ("token", "tyk_wrong")]).await.refused(403, "not a token");
    let page = submit(&[("action", "sign-in"), ("token", bob.token.as_ref().unwrap())]).await;
    assert_contains(
        submit(&[("action", "token"), ("state", page.field("state")), ("token", "ghp_bob-secret")]).await.text(),
        "is linked",
    );
    bob.sh(&format!("git clone -q git@{}:bob/private.git", forge.git)).await;
}
