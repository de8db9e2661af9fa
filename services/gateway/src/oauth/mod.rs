//! The OAuth 2.1 authorisation server. Its state is in Postgres or in the browser, so each request of a flow may land
//! on another replica.

pub mod authorize;
mod client_auth;
mod clients;
pub mod consent;
pub mod cookies;
pub mod login;
pub mod metadata;
pub mod pages;
pub mod params;
pub mod problem;
pub mod registration;
pub mod token;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use toolyard_common::http::Guarded;
use toolyard_common::settings::{AuthMode, Settings};

pub use self::authorize::Authorization;
pub use self::clients::ClientMetadata;
use crate::base::Base;
use crate::identity::{KeySet, Oidc};
use crate::limits::PerAddress;

/// How long each step of a sign-in may take: at the provider, on the consent page, and until the code is exchanged.
pub const STEP_LIMIT: Duration = Duration::from_mins(10);

pub const CALLBACK_PATH: &str = "/oauth/callback";
pub const CONSENT_PATH: &str = "/authorize/consent";

pub fn callback_url(base: &Base) -> String {
    format!("{base}{CALLBACK_PATH}")
}

pub struct OAuth {
    pub oidc: Option<Oidc>,
    /// For the documents and keys that clients name.
    guarded: Guarded,
    /// By URL.
    client_keys: Mutex<HashMap<String, Arc<KeySet>>>,
    sign_ins: PerAddress,
    /// Apart, so that a flood of new sign-ins does not strand one that is under way.
    callbacks: PerAddress,
    registrations: PerAddress,
    /// Counts only failures, so that a flood from a shared address locks out no client that has a token.
    failed_exchanges: PerAddress,
}

impl OAuth {
    pub fn new(settings: &Arc<Settings>, base: &Base) -> anyhow::Result<Self> {
        let is_oidc = settings.auth_mode == AuthMode::Oidc;
        Ok(Self {
            oidc: is_oidc.then(|| Oidc::new(settings, callback_url(base))).transpose()?,
            guarded: Guarded::new(settings, Duration::from_secs(5))?,
            client_keys: Mutex::default(),
            sign_ins: PerAddress::new(settings.sign_in_rate),
            callbacks: PerAddress::new(settings.sign_in_rate),
            registrations: PerAddress::new(settings.sign_in_rate / 4),
            failed_exchanges: PerAddress::new(settings.sign_in_rate),
        })
    }
}

/// What the handlers work with.
#[derive(Clone)]
pub struct Server {
    pub service: Arc<crate::Service>,
    pub oauth: Arc<OAuth>,
}
