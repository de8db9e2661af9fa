//! Stands in for a network plugin that enforces NetworkPolicy, with packet-filter rules on the rig's node. It follows
//! the Kubernetes documentation as far as the chart goes: label selectors and numbered ports, but no address blocks.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::Value;

use crate::cluster::attempt;

const PODS: &str = "10.77.1.0/24";
const API_SERVER: &str = "https://10.77.0.1:6443";

/// It enforces until it is dropped.
pub struct NetworkPlugin {
    is_stopping: Arc<AtomicBool>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl NetworkPlugin {
    pub fn start() -> Self {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let stop = is_stopping.clone();
        let enforce = async move {
            let http = reqwest::Client::builder().no_proxy().danger_accept_invalid_certs(true).build().unwrap();
            let token = std::env::var("TOOLYARD_E2E_CLUSTER_TOKEN").unwrap();
            let list = async |path: &str| {
                let request = http.get(format!("{API_SERVER}/{path}?resourceVersion=0")).bearer_auth(&token);
                request.send().await.unwrap().json::<Value>().await.unwrap()["items"].take()
            };
            let mut applied = String::new();
            while !stop.load(Ordering::Relaxed) {
                let rules = rules(&list("api/v1/pods").await, &list("apis/networking.k8s.io/v1/networkpolicies").await);
                if rules != applied {
                    apply(&rules);
                    applied = rules;
                }
                tokio::time::sleep(Duration::from_millis(400)).await;
            }
        };
        apply(&rules(&Value::Null, &Value::Null));
        hook("-I");
        let run = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(enforce);
        Self { is_stopping, thread: Some(std::thread::spawn(run)) }
    }
}

impl Drop for NetworkPlugin {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        let _ = self.thread.take().unwrap().join();
        hook("-D");
    }
}

/// Egress also covers the node, where the API server and DNS are. What comes from the node always passes.
fn hook(action: &str) {
    for (chain, side, target) in [("FORWARD", "-d", "INGRESS"), ("FORWARD", "-s", "EGRESS"), ("INPUT", "-s", "EGRESS")]
    {
        attempt("iptables", &["--wait", action, chain, side, PODS, "-j", target], "").unwrap();
    }
}

fn apply(rules: &str) {
    attempt("iptables-restore", &["--wait", "--noflush"], rules).unwrap();
}

/// A pod whose address is not known yet is cut off, as a real plugin would have its rules ready before it starts.
fn rules(pods: &Value, policies: &Value) -> String {
    let is_live = |pod: &&Value| !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    let pods: Vec<_> =
        each(pods).filter(is_live).filter_map(|pod| Some((pod["status"]["podIP"].as_str()?, pod))).collect();
    let mut text = "*filter\n:INGRESS - [0:0]\n:EGRESS - [0:0]\n".to_owned();
    for (chain, kind, peers, [own_side, peers_side]) in
        [("INGRESS", "Ingress", "from", ["-d", "-s"]), ("EGRESS", "Egress", "to", ["-s", "-d"])]
    {
        let mut allowed = vec!["-m conntrack --ctstate ESTABLISHED,RELATED".to_owned()];
        for (address, pod) in &pods {
            let applies = |policy: &&Value| {
                each(&policy["spec"]["policyTypes"]).any(|listed| listed == kind)
                    && is_peer(&policy["spec"], &pod["metadata"]["namespace"], pod)
                    && policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
            };
            let (own, mut policies) = (format!("{own_side} {address}"), each(policies).filter(applies).peekable());
            allowed.extend(policies.peek().is_none().then(|| own.clone()));
            for rule in policies.flat_map(|policy| each(&policy["spec"][kind.to_lowercase()])) {
                let is_named =
                    |other| each(&rule[peers]).any(|peer| is_peer(peer, &pod["metadata"]["namespace"], other));
                let named =
                    pods.iter().filter(|(_, other)| is_named(other)).map(|(other, _)| format!("{peers_side} {other}"));
                let ports = each(&rule["ports"])
                    .map(|port| format!("-p {} --dport {}", port["protocol"].as_str().unwrap(), port["port"]));
                let or_any = |key: &str, listed: Vec<String>| {
                    if each(&rule[key]).count() == 0 { vec![String::new()] } else { listed }
                };
                let ports = or_any("ports", ports.collect());
                for peer in or_any(peers, named.collect()) {
                    allowed.extend(ports.iter().map(|port| format!("{own} {peer} {port}")));
                }
            }
        }
        let mut seen = HashSet::new();
        text.extend(
            allowed.iter().filter(|rule| seen.insert(*rule)).map(|rule| format!("-A {chain} {rule} -j RETURN\n")),
        );
        text.push_str(&format!("-A {chain} -j DROP\n"));
    }
    text + "COMMIT\n"
}

fn is_peer(peer: &Value, namespace: &Value, pod: &Value) -> bool {
    assert!(
        peer.get("ipBlock").is_none() && peer["namespaceSelector"].get("matchLabels").is_none(),
        "not understood: {peer}"
    );
    let mut wanted = peer["podSelector"]["matchLabels"].as_object().into_iter().flatten();
    (peer.get("namespaceSelector").is_some() || pod["metadata"]["namespace"] == *namespace)
        && wanted.all(|(label, value)| pod["metadata"]["labels"][label] == *value)
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
