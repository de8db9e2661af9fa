//! The parts of the chart that the rig cannot run, as the API server judges them, and the files that it ships.

use std::fs;

use serde_json::{Value, json};
use toolyard_e2e::{Folder, Namespace, attempt, repository};

use crate::assert_has;
use crate::identity::rig::assert_contains;

pub fn chart() -> String {
    repository().join("charts/toolyard").display().to_string()
}

fn render(values: &Value) -> Result<String, String> {
    let required = "image.repository=toolyard,workspaces.image=workspace,workspaces.namespace=rendered-workspaces";
    let arguments = ["template", "t", &chart(), "--namespace", "rendered", "--set", required, "--values", "-"];
    attempt("helm", &arguments, &values.to_string())
}

fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
    objects.iter().find(is_it).unwrap_or_else(|| panic!("no {kind} {name}"))
}

#[test]
fn the_api_server_accepts_a_production_release_under_the_restricted_standard() {
    let scaled = json!({ "autoscaling": { "enabled": true } });
    let mut values = json!({
        "publicUrl": "https://toolyard.example.com",
        "existingSecret": "own", "secretSettings": "sign-in", "imagePullSecrets": ["pull"],
        "settings": { "MCP_JOB_MAX_OPERATION_RECEIPTS": 2_000_000, "TOOLYARD_AUDIT": false, "TOOLYARD_ADMINS": ["a@example.com", "b@example.com"],
                      "TOOLYARD_ALLOWED_HOSTS": "more.example.com", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318" },
        "config": "# {{ .Values }} \"quoted\"\n  [roles.member]\n", "configFiles": { "set-up.sh": "echo $(date)\n" },
        "gateway": scaled, "jobs": scaled, "executor": { "autoscaling": { "enabled": true, "queueDepth": 4 } },
        "research": { "secretSettings": "search-keys" }, "searxng": { "enabled": true },
        "repos": { "secretSettings": "model-keys", "modelPorts": [9443] },
        "bridge": { "enabled": true, "secretSettings": "github" },
        "extraEnv": [{ "name": "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "value": "http://$(HOST_IP):4999/v1/traces" }],
        "postgres": { "bundled": false, "urlSecret": "database", "port": 6432 },
        "nats": { "bundled": false, "urlsSecret": "bus" },
        "ingress": { "enabled": true, "className": "any", "tlsSecret": "tls" },
        "cloudflareTunnel": { "enabled": true, "tokenSecret": "tunnel" },
        "networkPolicy": { "gatewayFrom": [{ "namespaceSelector": {} }] },
        "workspaces": { "createNamespace": false, "quota": { "pods": 200 } },
        "monitoring": { "dashboard": true, "labels": { "release": "prometheus" } },
    });
    values["jobs"]["snapshotClaim"] = "snapshots".into();
    values["settings"]["TOOLYARD_PREVIEW_URL"] = "https://*.previews.example.net".into();
    let namespace = Namespace("rendered".to_owned());
    for name in ["rendered", "rendered-workspaces"] {
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted" });
        let object = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } });
        namespace.attempt("apply --filename -", &object.to_string()).unwrap();
    }
    let judge = ["create", "--dry-run=server", "--warnings-as-errors", "--filename", "-"];
    attempt("kubectl", &judge, &render(&values).unwrap()).unwrap();

    // The rig has no Prometheus Operator.
    (values["monitoring"]["podMonitor"], values["monitoring"]["alerts"]) = (true.into(), true.into());
    let objects: Vec<Value> = serde_saphyr::from_multiple(&render(&values).unwrap()).unwrap();
    assert_has!(find(&objects, "ConfigMap", "t-toolyard-settings")["data"], {
        "MCP_JOB_MAX_OPERATION_RECEIPTS": "2000000", "TOOLYARD_AUDIT": "false", "TOOLYARD_ADMINS": "a@example.com,b@example.com",
        "TOOLYARD_CLIENT_ADDRESS_HEADER": "CF-Connecting-IP", "TOOLYARD_SEARXNG_URL": "http://t-toolyard-searxng:8080"
    });
    assert_has!(find(&objects, "ConfigMap", "t-toolyard-config")["data"], { "toolyard.toml": values["config"], "set-up.sh": "echo $(date)\n" });
    assert_has!(find(&objects, "Ingress", "t-toolyard-gateway")["spec"]["rules"][0], { "host": "toolyard.example.com" });
    assert_has!(find(&objects, "Ingress", "t-toolyard-gateway")["spec"]["rules"][1], { "host": "*.previews.example.net" });
    assert_has!(find(&objects, "ConfigMap", "t-toolyard-settings")["data"], { "TOOLYARD_SNAPSHOT_STORE": "/snapshots" });
    assert_has!(find(&objects, "PrometheusRule", "t-toolyard")["metadata"]["labels"], { "release": "prometheus" });
    let executor = find(&objects, "Deployment", "t-toolyard-executor")["spec"].to_string();
    assert!(
        !["replicas", "database", "sign-in", "\"own\"", "operator"].iter().any(|word| executor.contains(word)),
        "{executor}"
    );
    let research = find(&objects, "Deployment", "t-toolyard-research")["spec"].to_string();
    assert!(research.contains("search-keys") && !research.contains("sign-in") && !executor.contains("search-keys"));
    let has_keys = |object: &&Value| object.to_string().contains("model-keys");
    assert_eq!(objects.iter().filter(has_keys).collect::<Vec<_>>(), [find(&objects, "Deployment", "t-toolyard-repos")]);
    let has_token = |object: &&Value| object.to_string().contains(r#""secretRef":{"name":"github"}"#);
    assert_eq!(
        objects.iter().filter(has_token).collect::<Vec<_>>(),
        [find(&objects, "Deployment", "t-toolyard-bridge")]
    );
    let ways_out = find(&objects, "NetworkPolicy", "t-toolyard-repos")["spec"]["egress"].to_string();
    assert!(ways_out.contains("9443") && ways_out.contains("4999"), "{ways_out}");
    assert!(!render(&json!({ "research": { "enabled": false } })).unwrap().contains("t-toolyard-research"));
    assert_contains(
        &find(&objects, "HorizontalPodAutoscaler", "t-toolyard-executor").to_string(),
        "toolyard_executor_queue_depth",
    );
    let egress = find(&objects, "NetworkPolicy", "t-toolyard-jobs")["spec"]["egress"].clone();
    assert_eq!(egress, json!([6432, 4222, 4999].map(|port| json!({ "ports": [{ "port": port }] }))));
    assert!(!objects.iter().any(|object| object["kind"] == "Secret" || object["kind"] == "StatefulSet"));
}

#[test]
fn a_vm_worker_has_a_site_and_a_nats_user_of_its_own_and_meets_the_restricted_standard() {
    let values = json!({ "vm": { "enabled": true, "image": "vm-worker", "kvmGroups": [36], "config": "# its own" } });
    let objects: Vec<Value> = serde_saphyr::from_multiple(&render(&values).unwrap()).unwrap();
    let mut worker = find(&objects, "StatefulSet", "t-toolyard-vm").clone();
    let pod = &worker["spec"]["template"]["spec"];
    assert_has!(pod["containers"][0]["resources"]["limits"], { "devices.kubevirt.io/kvm": 1, "memory": "16Gi" });
    assert_has!(pod["securityContext"], { "supplementalGroups": [36], "runAsUser": 10001 });
    assert_contains(&pod.to_string(), "nats://site-vm:$(NATS_URL_PASSWORD)@");
    assert_has!(find(&objects, "ConfigMap", "t-toolyard-vm")["data"], { "toolyard.toml": "# its own" });
    let users = find(&objects, "ConfigMap", "t-toolyard-nats")["data"]["users.conf"].as_str().unwrap();
    assert_contains(users, r#""site-vm","password":$VM_PASSWORD,"permissions":{"publish":["site.vm.>"]"#);
    assert_contains(users, r#""site-kubernetes","password":$SITE_PASSWORD"#);

    let labels = json!({ "pod-security.kubernetes.io/warn": "restricted" });
    let namespace =
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "for-vms", "labels": labels } });
    attempt("kubectl", &["apply", "--filename", "-"], &namespace.to_string()).unwrap();
    worker["metadata"]["namespace"] = "for-vms".into();
    attempt("kubectl", &["create", "--dry-run=server", "--warnings-as-errors", "--filename", "-"], &worker.to_string())
        .unwrap();
}

#[test]
fn wrong_values_are_refused_with_their_cause() {
    for (values, cause) in [
        (json!({ "gatewya": {} }), "gatewya"),
        (json!({ "executor": { "replicas": "two" } }), "replicas"),
        (json!({ "publicUrl": "toolyard.example.com" }), "publicUrl"),
        (json!({ "postgres": { "bundled": false } }), "postgres.urlSecret"),
        (json!({ "nats": { "bundled": false } }), "nats.urlsSecret"),
        (json!({ "vm": { "enabled": true } }), "set vm.image"),
        (json!({ "ingress": { "enabled": true } }), "needs publicUrl"),
        (json!({ "settings": { "TOOLYARD_OIDC_CLIENT_SECRET": "s" } }), "belongs in a secret"),
        (json!({ "settings": { "ENABLE_HOST_EXEC": true } }), "set by the chart"),
    ] {
        assert_contains(&render(&values).unwrap_err(), cause);
    }
    assert_contains(&attempt("helm", &["template", "t", &chart()], "").unwrap_err(), "where you pushed");
    attempt("helm", &["lint", "--strict", &chart(), "--set", "image.repository=x,workspaces.image=x"], "").unwrap();
}

#[tokio::test]
async fn the_bundled_nats_has_the_permissions_that_the_binary_writes() {
    let folder = Folder::default();
    folder.printed(&["site", "add", "site-id"], &[("NATS_URL", "nats://127.0.0.1:1")]).await;
    let mut written = fs::read_to_string(folder.join("data/nats-users/users.conf")).unwrap();
    let passwords: Value =
        serde_json::from_slice(&fs::read(folder.join("data/nats-users/passwords.json")).unwrap()).unwrap();
    for (user, password) in passwords.as_object().unwrap() {
        let variable = format!("${}_PASSWORD", user.split('-').next().unwrap().to_uppercase());
        written = written.replace(&password.to_string(), &variable);
    }
    let wanted =
        written.split_once('\n').unwrap().1.replace("site-site-id", "site-SITE_ID").replace("site-id", "SITE_ID");
    let shipped = fs::read_to_string(format!("{}/files/nats-users.conf", chart())).unwrap();
    assert!(shipped.ends_with(&wanted), "files/nats-users.conf should end with:\n{wanted}");
}

#[test]
fn the_alerts_and_the_dashboards_queries_are_valid() {
    let (folder, dashboard) =
        (Folder::default(), fs::read_to_string(format!("{}/files/dashboard.json", chart())).unwrap());
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = queries
        .enumerate()
        .map(|(n, query)| json!({ "record": format!("panel:{n}"), "expr": query["expr"] }))
        .collect();
    fs::write(folder.join("panels.json"), json!({ "groups": [{ "name": "panels", "rules": rules }] }).to_string())
        .unwrap();
    let [alerts, panels] = [format!("{}/files/alerts.yaml", chart()), folder.join("panels.json").display().to_string()];
    attempt("promtool", &["check", "rules", &alerts, &panels], "").unwrap();
}
