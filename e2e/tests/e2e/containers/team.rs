//! Two people's day, from signing in to pushing.

use serde_json::json;
use toolyard_e2e::{Client, Engine, Folder};

use super::forge::Forge;
use crate::assert_has;
use crate::identity::rig::{Team, assert_contains};

async fn start(lines: &str) -> (Forge, Team) {
    let (folder, engine) = (Folder::default(), Engine::get());
    let forge = Forge::start(&folder).await;
    let own = [
        ("TOOLYARD_GITHUB_CLIENT_ID", "the-app"),
        ("TOOLYARD_GITHUB_CLIENT_SECRET", "the-apps-secret"),
        ("MCP_JOB_HEARTBEAT_MS", "250"),
    ];
    let team =
        Team::start_in(folder, &forge.profile(lines), &[&engine.settings()[..], &forge.settings(), &own].concat())
            .await;
    (forge, team)
}

async fn github_status(client: &Client) -> toolyard_e2e::Answer {
    client.ok("devbox_github_auth_status", json!({})).await
}

#[tokio::test]
async fn two_people_each_push_under_their_own_name_and_neither_has_the_others_access() {
    let (forge, team) = start("").await;
    let (host, mut clients) = (&forge.git, Vec::new());
    for (person, name, remote) in
        [("ann", "Ann O'Neill", format!("https://{host}/ann")), ("bob", "Bob #2", format!("git@{host}:bob"))]
    {
        team.set_person(
            person,
            json!({ "email": format!("{person}@example.com"), "email_verified": true, "name": name }),
        );
        let (client, clone) = (team.connect(person, "").await, format!("git clone -q {remote}/private.git"));
        assert_contains(client.exec(&clone).await.failed("EXIT_NONZERO", &[]).stderr(), "devbox_github_auth_status");
        let unlinked = github_status(&client).await;
        let link = unlinked.data()["link_url"].as_str().unwrap();
        assert!(unlinked.data()["linked"] == false && unlinked.summary().contains(link));

        let mut browser = team.browser();
        let page = browser.sign_in(link, person).await;
        let (state, token) = (page.field("state"), format!("ghp_{person}-secret"));
        let paste = |state, token| [("action", "token"), ("state", state), ("token", token)];
        browser.request(page.url.clone(), Some(&paste(state, "ghp_mistyped"))).await.refused(400, "does not accept");
        browser
            .request(page.url.clone(), Some(&paste("from-another-site", &token)))
            .await
            .refused(400, "Nothing was changed");
        team.browser().request(page.url.clone(), Some(&paste(state, &token))).await.refused(400, "Nothing was changed");
        let linked = browser.request(page.url.clone(), Some(&paste(state, &token))).await;
        assert!(linked.text().contains("is linked") && !linked.body.contains(&token), "{}", linked.text());
        assert_has!(github_status(&client).await.data(), { "linked": true, "login": person, "userName": name, "userEmail": format!("{person}@example.com") });

        let work = format!(
            "{clone} && cd private && head -c 3000000 /dev/urandom > large && git add . && git commit -qm Work && git push -q && cat README"
        );
        assert_eq!(client.sh(&work).await, format!("only for {person}\n"));
        assert_eq!(forge.last_commit(person), format!("Work by {name} <{person}@example.com>"));
        assert_eq!(client.sh("gh api user --jq .login").await, format!("{person}\n"));
        clients.push((client, browser, linked));
    }
    for ((client, ..), other) in clients.iter().zip(["bob", "ann"]) {
        for attempt in [
            format!("git ls-remote ssh://git@{host}/{other}/private.git"),
            format!("git -C private push https://{host}/{other}/private.git +main"),
        ] {
            assert_contains(client.exec(&attempt).await.failed("EXIT_NONZERO", &[]).stderr(), "not found");
        }
        assert!(forge.last_commit(other).ends_with(&format!("<{other}@example.com>")));
    }
    let (ann, mut browser, page) = clients.remove(0);
    browser.request(page.url.clone(), Some(&[("action", "unlink"), ("state", page.field("state"))])).await;
    ann.exec("git -C private fetch").await.failed("EXIT_NONZERO", &[]);
    assert_eq!(
        team.audit(&["--kind", "admin"], 3).await.iter().filter(|entry| entry["tool"] == "github link").count(),
        2
    );
}

#[tokio::test]
async fn a_github_app_links_an_account_in_a_browser_and_its_token_is_renewed_once() {
    let (forge, team) = start("").await;
    let (ann, link) = (team.connect("ann", "").await, format!("{}/github", team.base));
    let screenshot = std::env::var("TOOLYARD_E2E_SCREENSHOT").unwrap_or_default();
    let mut browser =
        team.fleet.folder.program("github-page.ts", &[&toolyard_e2e::chromium(), &link, "ann", &screenshot]);
    assert!(browser.exit().await.success());
    // While GitHub renews nothing, the token that is still good goes on serving.
    std::fs::write(forge.files.join("outage"), "").unwrap();
    for _ in 0..3 {
        assert_eq!(ann.sh("gh api user --jq .login").await, "octocat\n");
        assert_has!(github_status(&ann).await.data(), { "linked": true });
    }
    assert_eq!(forge.requests_with("/login/oauth/access_token"), 2, "the code, and one attempt");
    std::fs::remove_file(forge.files.join("outage")).unwrap();
    team.fleet.postgres.sql("UPDATE toolyard.credentials SET renewing_until = now()").await;

    // Both gateways find the token about to expire, and a refresh token works only once.
    let (one, other) = tokio::join!(github_status(&ann), github_status(&ann));
    let used = ann.sh("for try in $(seq 50); do gh api user --jq .login 2> /dev/null > login && break; sleep 0.1; done; cat login").await;
    assert_eq!([&one.data()["login"], &other.data()["login"], &json!(used.trim())], [&json!("octocat"); 3]);
    assert_eq!((forge.requests_with("issued octocat"), forge.requests_with("renewed octocat")), (1, 1));

    // A code that someone else obtained cannot be planted in her browser.
    let mut hers = team.browser();
    hers.sign_in(&link, "ann").await;
    hers.open(&format!("{link}/callback?code=theirs&state=theirs")).await.refused(400, "Nothing was changed");
}

#[tokio::test]
async fn packages_install_unchanged_and_a_database_runs_again_after_sleep() {
    let (forge, team) = start("image = 'toolyard-test/toolbox'\nsleep_after = '3s'").await;
    let (ann, site) = (team.connect("ann", "").await, format!("https://{}", forge.packages));
    // With a credential for the host, TLS ends at the proxy, whose authority each program must then trust.
    let mut set = team.fleet.folder.toolyard(
        &["credential", "set", "index", "--role", "member", "--host", &forge.packages],
        &team.fleet.settings(),
    );
    std::fs::write(team.fleet.folder.join("secret"), "the-indexes-key").unwrap();
    assert!(
        set.stdin(std::fs::File::open(team.fleet.folder.join("secret")).unwrap()).output().unwrap().status.success()
    );
    assert_contains(&ann.sh(&format!("curl -sv {site}/hello 2>&1")).await, "Toolyard site authority");

    ann.sh(&format!("pip install -q --index-url {site}/pip/ greeter && npm install --silent --no-audit --registry {site}/npm/ greeter")).await;
    let cargo = format!(
        r#"cargo new -q --vcs none app && cd app && export CARGO_REGISTRIES_OWN_INDEX=sparse+{site}/cargo/ && cargo add -q greeter --registry own &&
           echo 'fn main() {{ println!("{{}}", greeter::GREETING) }}' > src/main.rs && cargo build -q"#
    );
    ann.sh(&cargo).await;
    let plain = site.replace("https", "http");
    let apt = format!("echo 'deb [trusted=yes] {plain}/apt ./' > /etc/apt/sources.list && apt-get update -qq &&
                       sed -i s/http/https/ /etc/apt/sources.list && apt-get update -qq && apt-get install -y -qq redis-server");
    ann.as_root(&apt).await.succeeded();

    for round in 1..=2 {
        let database = json!({ "command": "redis-server --appendonly yes --dir .", "resource_class": "service" });
        let job = ann.ok("devbox_exec_start", database).await.job_id();
        ann.await_output(&job, "Ready to accept connections").await;
        let test = r#"python -c 'import greeter; print(greeter.GREETING)'; node -p 'require("greeter")'; app/target/debug/app; redis-cli incr runs"#;
        assert_eq!(ann.sh(test).await, format!("from pip\nfrom npm\nfrom cargo\n{round}\n"));
        ann.ok("devbox_job_cancel", json!({ "job_id": job })).await;
        ann.await_sleep().await;
    }
}
