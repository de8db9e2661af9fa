//! Two gateways, two job services and three executors in two sites, each behind relays of its own, and the faults
//! that can be done to them.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use toolyard_e2e::{Client, Folder, Line, Nats, Postgres, Process, Proxy, eventually, signal};

pub const LEASE: Duration = Duration::from_secs(6);
pub const SITES: [&str; 2] = ["a", "b"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Gateway(usize),
    Jobs(usize),
    /// One of the two executors of the site `a`.
    Sibling(usize),
    /// Every executor of a site.
    Site(usize),
    Runner(usize),
    Postgres,
    Nats,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    Kill,
    Pause,
    Cut(Line),
}

struct Node {
    parts: Vec<Part>,
    process: Process,
    to_nats: Proxy,
    to_postgres: Option<Proxy>,
}

pub struct Cluster {
    pub clients: Vec<Client>,
    nodes: Vec<Node>,
    paused_runners: Vec<u32>,
    nats: Nats,
    pub postgres: Postgres,
    pub folder: Folder,
}

impl Cluster {
    /// Each site gets a workspace of its name.
    pub async fn start() -> Self {
        let folder = Folder::default();
        let (postgres, nats) = tokio::join!(Postgres::start(folder.path()), Nats::start(folder.path(), None));
        let (mut nodes, mut clients) = (Vec::new(), Vec::new());
        let layout = [
            &[Part::Gateway(0)][..],
            &[Part::Gateway(1)],
            &[Part::Jobs(0)],
            &[Part::Jobs(1)],
            &[Part::Site(0), Part::Sibling(0)],
            &[Part::Site(0), Part::Sibling(1)],
            &[Part::Site(1)],
        ];
        for parts in layout {
            let (to_nats, mut to_postgres) = (Proxy::to(nats.port).await, None);
            let (url, lease) = (format!("nats://127.0.0.1:{}", to_nats.port), LEASE.as_secs().to_string());
            let settings = [
                ("NATS_URL", url.as_str()),
                ("TOOLYARD_LEASE_SECONDS", &lease),
                ("MCP_JOB_HEARTBEAT_MS", "300"),
                ("MCP_JOB_ORPHAN_STALE_MS", "1500"),
                ("MCP_EXEC_MAX_CONCURRENT", "32"),
            ];
            let process = match parts[0] {
                Part::Gateway(_) => {
                    let database_url = Postgres::url_at(to_postgres.insert(Proxy::to(postgres.port).await).port);
                    let (process, client) = folder.gateway(&database_url, &settings);
                    clients.push(client);
                    process
                }
                Part::Site(site) => folder.executor(SITES[site], &settings),
                _ => folder.jobs(&Postgres::url_at(to_postgres.insert(Proxy::to(postgres.port).await).port), &settings),
            };
            nodes.push(Node { parts: parts.to_vec(), process, to_nats, to_postgres });
        }
        let cluster = Self { clients, nodes, paused_runners: Vec::new(), nats, postgres, folder };
        cluster.await_health().await;
        for site in SITES {
            cluster.clients[0].ok("devbox_workspace", json!({ "action": "create", "name": site, "site": site })).await;
            cluster.clients[0].ok("devbox_start", json!({ "workspace": site })).await;
        }
        cluster
    }

    pub async fn await_health(&self) {
        for client in &self.clients {
            client.await_workers(3).await;
        }
    }

    pub async fn harm(&mut self, part: Part, harm: Harm) {
        let deadly = if harm == Harm::Kill { Signal::SIGKILL } else { Signal::SIGSTOP };
        match (part, harm) {
            (_, Harm::Cut(line)) => self.set_lines(part, line),
            (Part::Postgres, Harm::Kill) => self.postgres.kill().await,
            (Part::Postgres, _) => drop(self.postgres.signal_all(Signal::SIGSTOP)),
            (Part::Runner(site), _) => {
                let find = async || {
                    Some(self.folder.runners_in(&format!("site-{}", SITES[site])))
                        .filter(|found| !found.is_empty())
                        .ok_or(())
                };
                let runners = eventually("a runner to harm", find).await;
                runners.iter().for_each(|runner| signal(*runner, deadly));
                self.paused_runners = if harm == Harm::Pause { runners } else { Vec::new() };
            }
            (_, Harm::Kill) => self.processes(part).for_each(Process::kill),
            _ => self.processes(part).for_each(|process| process.signal(Signal::SIGSTOP)),
        }
    }

    /// Undoes the harm, and nothing more: the rest is the product's to do.
    pub async fn heal(&mut self, part: Part, harm: Harm) {
        match (part, harm) {
            (_, Harm::Cut(_)) => self.set_lines(part, Line::Open),
            (Part::Postgres, Harm::Kill) => self.postgres.restart().await,
            (Part::Postgres, _) => drop(self.postgres.signal_all(Signal::SIGCONT)),
            (Part::Runner(_), _) => {
                // One that hung for too long has been replaced, and its id is no longer ours.
                let living = self.folder.runners();
                self.paused_runners
                    .drain(..)
                    .filter(|pid| living.contains(pid))
                    .for_each(|pid| signal(pid, Signal::SIGCONT));
            }
            (_, Harm::Kill) => self.processes(part).for_each(|process| process.restart(&[])),
            _ => self.processes(part).for_each(|process| process.signal(Signal::SIGCONT)),
        }
    }

    fn processes(&mut self, part: Part) -> impl Iterator<Item = &mut Process> {
        let nodes = self.nodes.iter_mut().filter(move |node| node.parts.contains(&part)).map(|node| &mut node.process);
        nodes.chain((part == Part::Nats).then_some(&mut self.nats.process))
    }

    fn set_lines(&self, part: Part, line: Line) {
        for node in &self.nodes {
            let is_named = node.parts.contains(&part);
            if is_named || part == Part::Nats {
                node.to_nats.set(line);
            }
            // The second job service keeps Postgres, so it sweeps while it hears nobody.
            if (is_named && part != Part::Jobs(1)) || part == Part::Postgres {
                node.to_postgres.iter().for_each(|proxy| proxy.set(line));
            }
        }
    }

    /// The lines that jobs have appended to their workspace's ledger.
    pub fn ledger(&self) -> Vec<String> {
        let ledger = |site: &str| {
            let workspace = std::fs::read_dir(self.folder.join(&format!("site-{site}/workspaces")))
                .unwrap()
                .next()
                .unwrap()
                .unwrap();
            std::fs::read_to_string(workspace.path().join("ledger")).unwrap_or_default()
        };
        SITES.map(ledger).concat().lines().map(String::from).collect()
    }
}
