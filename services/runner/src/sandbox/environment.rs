//! Completes an executor's configuration with what only the image can tell, and points the usual programs at the
//! proxy and at the authorities to trust. It takes variables and files of the runner's own, so it needs no root.

use std::path::Path;
use std::{fs, io};

use toolyard_proto::PROXY_ADDRESS;
use toolyard_proto::v1::{RunnerConfig, SandboxConfig};

use super::Sandbox;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

const BUNDLE_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

impl Sandbox {
    /// `folder` takes the files.
    pub fn complete(&self, config: &mut RunnerConfig, folder: &Path) {
        let (given, sandbox) = (std::mem::take(&mut config.base_env), config.sandbox.take().unwrap_or_default());
        let mut set = |name: &str, value: &str| drop(config.base_env.insert(name.to_owned(), value.to_owned()));
        set("PATH", DEFAULT_PATH);
        set("LANG", "C.UTF-8");
        for (name, value) in std::env::vars_os() {
            set(&name.to_string_lossy(), &value.to_string_lossy());
        }
        if config.shell.is_empty() {
            let bash = which::which("bash").or_else(|_| which::which_in("bash", Some(DEFAULT_PATH), "/"));
            config.shell = bash.map_or_else(|_| "/bin/sh".to_owned(), |bash| bash.display().to_string());
        }
        set("SHELL", &config.shell);
        set("HOME", &self.account.home);
        set("USER", &self.account.name);
        set("LOGNAME", &self.account.name);
        PROXY_VARIABLES.iter().for_each(|name| set(name, &format!("http://{PROXY_ADDRESS}")));
        ["no_proxy", "NO_PROXY"].iter().for_each(|name| set(name, "localhost,127.0.0.1,::1"));
        set("NODE_USE_ENV_PROXY", "1");

        // On a full disk these are missing or old, and commands still run, so that it can be cleaned up.
        let file = |name: &str, text: &str| {
            let _ = replace(&folder.join(name), text);
            folder.join(name).display().to_string()
        };
        if !sandbox.trusted_pem.is_empty() {
            let own = std::env::var("SSL_CERT_FILE").into_iter().chain(SYSTEM_BUNDLES.map(String::from));
            let system = own.filter_map(|path| fs::read_to_string(path).ok()).next().unwrap_or(sandbox.fallback_pem);
            let bundle = file("authorities.pem", &format!("{system}\n{}", sandbox.trusted_pem));
            BUNDLE_VARIABLES.iter().for_each(|name| set(name, &bundle));
            set("NODE_EXTRA_CA_CERTS", &bundle);
            set("APT_CONFIG", &file("apt.conf", &format!("Acquire::https::CaInfo \"{bundle}\";\n")));
        }
        if !sandbox.git_config.is_empty() {
            set("GIT_CONFIG_SYSTEM", &file("gitconfig", &sandbox.git_config));
        }
        config.base_env.extend(given);
        config.sandbox = Some(SandboxConfig { trusted_pem: String::new(), fallback_pem: String::new(), ..sandbox });
    }
}

/// In one step, since commands may be reading it.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let staged = path.with_extension("new");
    fs::write(&staged, text)?;
    fs::rename(staged, path)
}
