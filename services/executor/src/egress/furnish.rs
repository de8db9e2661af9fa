//! What a sandbox is told, so that git, gh and other programs use their owner's credentials unchanged.

use std::fmt::Write;

use toolyard_common::settings::Network;
use toolyard_proto::v1::RunnerConfig;

use super::Passage;
use super::keys::placeholder;

impl Passage {
    pub fn furnish(&self, config: &mut RunnerConfig, with_keys: bool) {
        let keyring = if with_keys { self.keys.known() } else { Default::default() };
        // Root's commands use the user's repositories.
        let mut git = "[safe]\ndirectory = *\n[user]\n".to_owned();
        for (key, value) in
            [("name", &keyring.git_name), ("email", &keyring.git_email)].iter().filter(|(_, value)| !value.is_empty())
        {
            let _ = writeln!(git, "{key} = {}", quoted(value));
        }
        let (github, mut has_github) = (self.egress.settings.github_host(), false);
        for entry in &keyring.entries {
            let placeholder = placeholder(entry);
            config.base_env.extend(entry.variables.iter().map(|name| (name.clone(), placeholder.clone())));
            if !["", "github.com"].contains(&entry.github_host.as_str()) {
                config.base_env.insert("GH_HOST".to_owned(), entry.github_host.clone());
            }
            for host in entry.hosts.iter().filter(|_| entry.header.eq_ignore_ascii_case("authorization")) {
                has_github |= host == github;
                git.push_str(&git_host(host, &format!("echo username=x-access-token; echo password={placeholder}")));
            }
        }
        if !has_github {
            let why = if with_keys {
                "No GitHub account is linked: call devbox_github_auth_status"
            } else {
                "No credentials here: use devbox_exec"
            };
            git.push_str(&git_host(github, &format!("echo '{why}.' >&2")));
        }
        git.push_str("[include]\npath = /etc/gitconfig\n");
        let sandbox = config.sandbox.get_or_insert_default();
        sandbox.git_config = git;
        if self.rules.network() != Network::None {
            sandbox.trusted_pem.clone_from(&self.egress.trusted_pem);
            sandbox.fallback_pem.clone_from(&self.egress.system_pem);
        }
    }
}

/// SSH cannot pass the proxy, so its URLs become HTTPS. `answer` is the shell line that gives git a password.
fn git_host(host: &str, answer: &str) -> String {
    let (name, url) = (host.split(':').next().unwrap_or(host), quoted(&format!("https://{host}/")));
    let forms = [format!("git@{name}:"), format!("ssh://git@{name}/"), format!("ssh://git@{name}:22/")];
    let rewrites: String = forms.iter().map(|form| format!("insteadOf = {}\n", quoted(form))).collect();
    let helper = quoted(&format!("!f() {{ [ $1 = get ] || return 0; {answer}; }}; f"));
    format!("[url {url}]\n{rewrites}[credential {url}]\nhelper = {helper}\n")
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace(char::is_control, " ").replace('\\', "\\\\").replace('"', "\\\""))
}
