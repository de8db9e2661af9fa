//! Stand-ins for outside sites that publish documents and keys, and the keys that they sign with.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};
use toolyard_e2e::{Folder, Process, await_port, free_port};

use super::merged;

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

async fn shell(folder: &Folder, script: &str) -> Vec<u8> {
    let output =
        tokio::process::Command::new("sh").args(["-ec", script]).current_dir(folder.path()).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// HTTPS on loopback, under an authority of the test's own.
pub struct Site {
    pub origin: String,
    pub process: Process,
    files: PathBuf,
}

impl Site {
    /// What makes a gateway in the same folder trust it.
    pub const TRUST: (&str, &str) = ("TOOLYARD_CA_FILE", "ca.pem");

    pub async fn start(folder: &Folder) -> Self {
        let certificates = "key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1'; mkdir site
            openssl req -x509 $key -subj /CN=authority -keyout ca.key -out ca.pem
            openssl req -x509 $key -subj /CN=localhost -keyout site.key -out site.pem -CA ca.pem -CAkey ca.key \\
                -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        shell(folder, certificates).await;
        let port = free_port();
        let process = folder.program("site.ts", &[&port.to_string(), "site", "site.pem", "site.key"]);
        await_port(port).await;
        Self { origin: format!("https://localhost:{port}"), process, files: folder.join("site") }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.origin)
    }

    pub fn publish(&self, path: &str, document: &Value) -> String {
        fs::write(self.files.join("draft"), document.to_string()).unwrap();
        fs::rename(self.files.join("draft"), self.files.join(path.replace('/', "_"))).unwrap();
        self.url(path)
    }

    pub fn requests_for(&self, path: &str) -> usize {
        self.process.log().lines().filter(|line| line.ends_with(path)).count()
    }
}

pub struct Key {
    id: &'static str,
    private: EncodingKey,
}

impl Key {
    pub async fn new(folder: &Folder, id: &'static str) -> Self {
        let der = shell(folder, "openssl genrsa 2048 | openssl rsa -traditional -outform DER").await;
        Self { id, private: EncodingKey::from_rsa_der(&der) }
    }

    pub fn set(&self) -> Value {
        let public = serde_json::to_value(Jwk::from_encoding_key(&self.private, Algorithm::RS256).unwrap()).unwrap();
        json!({ "keys": [merged(public, &json!({ "kid": self.id, "use": "sig" }))] })
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_as(Algorithm::RS256, claims)
    }

    pub fn sign_as(&self, algorithm: Algorithm, claims: &Value) -> String {
        jsonwebtoken::encode(&Header { kid: Some(self.id.to_owned()), ..Header::new(algorithm) }, claims, &self.private)
            .unwrap()
    }

    /// Tokens that differ from a good one in one way each, with that way's name. `impostor` has this key's id, and
    /// `shared_secret` is one that the checker knows.
    pub fn forgeries(&self, impostor: &Self, shared_secret: &str, good: &Value) -> Vec<(&'static str, String)> {
        let with = |changes| self.sign(&merged(good.clone(), &changes));
        let encoded = |part: &Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
        let hmac = Header { kid: Some(self.id.to_owned()), ..Header::new(Algorithm::HS256) };
        let secret = EncodingKey::from_secret(shared_secret.as_bytes()).unwrap();
        vec![
            ("audience", with(json!({ "aud": ["another"] }))),
            ("no audience", with(json!({ "aud": null }))),
            ("issuer", with(json!({ "iss": "https://another.test" }))),
            ("expired", with(json!({ "exp": now() - 300 }))),
            ("no expiry", with(json!({ "exp": null }))),
            ("not valid yet", with(json!({ "nbf": now() + 300 }))),
            ("signature", impostor.sign(good)),
            ("algorithm", jsonwebtoken::encode(&hmac, good, &secret).unwrap()),
            ("no algorithm", format!("{}.{}.", encoded(&json!({ "alg": "none", "kid": self.id })), encoded(good))),
        ]
    }
}
