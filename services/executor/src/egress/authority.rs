//! The site's certificate authority. Sandboxes trust it, and its key never enters one.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{Datelike, TimeDelta, Utc};
use parking_lot::Mutex;
use rcgen::*;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use toolyard_common::data_dir;

const AUTHORITY_DAYS: i64 = 30 * 365;
const HOST_DAYS: i64 = 7;
const RENEW_AFTER: Duration = Duration::from_hours(24);

pub struct Authority {
    pub certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
    /// Only hosts that have a credential get one.
    issued: Mutex<HashMap<String, (Instant, TlsAcceptor)>>,
}

impl Authority {
    /// The key and then the certificate.
    pub fn generate() -> Result<String> {
        let key = KeyPair::generate()?;
        Ok(format!("{}{}", key.serialize_pem(), own_params().self_signed(&key)?.pem()))
    }

    /// Executors that start together agree on one.
    pub fn open(path: &Path) -> Result<Self> {
        let new = Self::generate()?;
        let stored = data_dir::read_or_create(path, || new)?;
        let damaged = || format!("{} is damaged; delete it to have a new one made", path.display());
        let certificate = CertificateDer::from_pem_slice(stored.as_bytes()).with_context(damaged)?;
        let issuer = Issuer::new(own_params(), KeyPair::from_pem(&stored).with_context(damaged)?);
        Ok(Self { certificate, issuer, issued: Mutex::default() })
    }

    pub fn acceptor(&self, host: &str) -> Result<TlsAcceptor> {
        let mut issued = self.issued.lock();
        issued.retain(|_, (when, _)| when.elapsed() < RENEW_AFTER);
        if let Some((_, acceptor)) = issued.get(host) {
            return Ok(acceptor.clone());
        }
        let (mut params, key) = (params(host, HOST_DAYS), KeyPair::generate()?);
        params.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python checks for these since 3.13.
        (params.use_authority_key_identifier_extension, params.is_ca) = (true, IsCa::ExplicitNoCa);
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(super::cryptography())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        issued.insert(host.to_owned(), (Instant::now(), acceptor.clone()));
        Ok(acceptor)
    }
}

/// The name is part of the stored certificate, so it never changes.
fn own_params() -> CertificateParams {
    let mut params = params("Toolyard site authority", AUTHORITY_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn params(name: &str, days: i64) -> CertificateParams {
    let day = |offset| {
        let date = Utc::now() + TimeDelta::days(offset);
        date_time_ymd(date.year(), date.month().try_into().unwrap_or(1), date.day().try_into().unwrap_or(1))
    };
    let mut params = CertificateParams::default();
    (params.not_before, params.not_after, params.distinguished_name) = (day(-1), day(days), DistinguishedName::new());
    params.distinguished_name.push(DnType::CommonName, name.chars().take(64).collect::<String>());
    params
}

pub fn pem(certificate: &CertificateDer) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
