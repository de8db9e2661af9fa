//! A team's installation, and the people, clients and sites around it.

mod app;
mod browser;
mod site;

use std::fs;

use serde_json::{Value, json};
use toolyard_e2e::{Balancer, Client, Fleet, Folder, Process, Settings, await_port, eventually, free_port, until};

pub use self::app::{App, Reply, VERIFIER};
pub use self::browser::{Browser, Page};
pub use self::site::{Key, Site, now};

/// Most tests run on the host back end, for which people need its scopes.
pub const TRUSTED_MEMBERS: &str = "[roles.member]\nscopes = ['mcp:tools']\n";

pub struct Team {
    /// The balancer, which is the public URL.
    pub front: Client,
    pub base: String,
    pub replicas: [Client; 2],
    pub second_gateway: Process,
    pub provider: Option<Process>,
    provider_port: u16,
    _balancer: Balancer,
    pub fleet: Fleet,
}

impl Team {
    /// In the `oidc` mode, with a real provider.
    pub async fn start(config: &str, settings: Settings<'_>) -> Self {
        Self::start_in(Folder::default(), config, settings).await
    }

    /// With no provider if `settings` name another, or another mode.
    pub async fn start_in(folder: Folder, config: &str, settings: Settings<'_>) -> Self {
        let (port, provider_port) = (free_port(), free_port());
        let (base, issuer) = (format!("http://127.0.0.1:{port}"), format!("http://127.0.0.1:{provider_port}"));
        fs::write(folder.join("toolyard.toml"), config).unwrap();
        let people = ["ann", "bob", "cy"]
            .map(|name| (name.to_owned(), json!({ "email": format!("{name}@example.com"), "email_verified": true })));
        fs::write(folder.join("people.json"), Value::from_iter(people).to_string()).unwrap();
        let has_own = settings.iter().any(|(name, _)| ["MCP_AUTH_MODE", "TOOLYARD_OIDC_ISSUER"].contains(name));
        let arguments = [&provider_port.to_string(), &format!("{base}/oauth/callback"), "people.json"];
        let provider = (!has_own).then(|| folder.program("provider.ts", &arguments));
        if provider.is_some() {
            await_port(provider_port).await;
        }
        let usual = [
            ("PUBLIC_BASE_URL", base.as_str()),
            ("MCP_AUTH_MODE", "oidc"),
            ("TOOLYARD_OIDC_ISSUER", &issuer),
            ("TOOLYARD_OIDC_CLIENT_ID", "toolyard"),
            ("TOOLYARD_OIDC_CLIENT_SECRET", "the provider's secret+1"),
        ];
        let fleet = Fleet::start_in(folder, &[&usual, settings].concat()).await;
        let (second_gateway, second) = fleet.another_gateway(&[]).await;
        let replicas = [fleet.client.port, second.port].map(|port| Client::new(port, None));
        let _balancer = Balancer::start(port, replicas.to_vec()).await;
        Self {
            front: Client::new(port, None),
            base,
            replicas,
            second_gateway,
            provider,
            provider_port,
            _balancer,
            fleet,
        }
    }

    /// Changes what the provider says of someone.
    pub fn set_person(&self, name: &str, claims: Value) {
        let file = self.fleet.folder.join("people.json");
        let mut people: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        people[name] = claims;
        fs::write(file, people.to_string()).unwrap();
    }

    /// It comes back with new keys.
    pub async fn restart_provider(&mut self) {
        let provider = self.provider.as_mut().unwrap();
        provider.kill();
        provider.restart(&[]);
        await_port(self.provider_port).await;
    }

    pub async fn restart_gateways(&mut self, changes: Settings<'_>) {
        for gateway in [&mut self.fleet.gateway, &mut self.second_gateway] {
            gateway.kill();
            gateway.restart(changes);
        }
        for replica in &self.replicas {
            replica.await_workers(1).await;
        }
    }

    pub fn browser(&self) -> Browser {
        Browser::new(&[self.front.port, self.provider_port])
    }

    /// A public client with a loopback redirect.
    pub async fn app(&self) -> App<'_> {
        let metadata = json!({ "client_name": "Test", "redirect_uris": ["http://127.0.0.1/back"], "token_endpoint_auth_method": "none" });
        App::register(self, &metadata).await
    }

    /// A person's client, connected by OAuth.
    pub async fn connect(&self, person: &str, scope: &str) -> Client {
        self.app().await.connect(person, &[("scope", scope)]).await.client(self)
    }

    /// Whether each replica answers a token with this status.
    pub async fn all_answer(&self, token: &str, status: u16) -> bool {
        let [one, other] = self.replicas.each_ref().map(|replica| replica.with_token(token));
        (one.status().await, other.status().await) == (status, status)
    }

    pub async fn await_refusal(&self, token: &str) {
        until("every replica to refuse the token", async || self.all_answer(token, 401).await).await;
    }

    pub fn gateway_logs(&self) -> String {
        self.fleet.gateway.log() + &self.second_gateway.log()
    }

    #[track_caller]
    pub fn assert_logged(&self, text: &str) {
        assert!(self.gateway_logs().contains(text), "{text:?} is not in the log");
    }

    /// The matching entries, once there are `count` or more. Each replica writes its own a moment later.
    pub async fn audit(&self, filter: &[&str], count: usize) -> Vec<Value> {
        eventually("audit entries", async || {
            let entries = self.fleet.rows(&[&["audit"], filter].concat()).await;
            if entries.len() >= count { Ok(entries) } else { Err(entries) }
        })
        .await
    }
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

pub fn header(response: &reqwest::Response, name: &str) -> String {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap()).to_owned()
}

pub fn form(pairs: &[(&str, &str)]) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

/// `usual`, with `changes` in place of those of the same name. An empty value leaves one out.
pub fn changed<'a>(usual: &[(&'a str, &'a str)], changes: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    let kept = usual.iter().filter(|(name, _)| !changes.iter().any(|(changed, _)| changed == name));
    kept.chain(changes).filter(|(_, value)| !value.is_empty()).copied().collect()
}

/// `usual`, with the members of `changes`. A null leaves one out.
pub fn merged(mut usual: Value, changes: &Value) -> Value {
    let members = usual.as_object_mut().unwrap();
    members.extend(changes.as_object().unwrap().clone());
    members.retain(|_, value| !value.is_null());
    usual
}
