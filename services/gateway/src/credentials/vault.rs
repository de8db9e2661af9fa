//! Encryption of what is stored. The key is never in Postgres, so a copy of the database gives no secret away.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use serde::Serialize;
use serde::de::DeserializeOwned;
use toolyard_common::data_dir;
use toolyard_common::settings::{Secret, Settings};

use crate::identity::hash;

const ID_BYTES: usize = 4;

pub struct Vault {
    settings: Arc<Settings>,
    /// The first one seals.
    keys: OnceLock<Vec<Key>>,
}

struct Key {
    id: [u8; ID_BYTES],
    cipher: RandomizedNonceKey,
}

impl Vault {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, keys: OnceLock::new() }
    }

    fn keys(&self) -> Result<&[Key]> {
        if let Some(keys) = self.keys.get() {
            return Ok(keys);
        }
        let file = self.settings.data_dir.join("secret-key");
        let mut secrets = self.settings.secret_keys.clone();
        // A key that was made before one was set still opens what it sealed.
        if secrets.is_empty() || file.exists() {
            secrets.push(Secret::new(data_dir::read_or_create(&file, data_dir::random_secret)?));
        }
        let key = |secret: &Secret| {
            let [id, key] =
                ["id", "key"].map(|purpose| hash(&format!("toolyard credentials {purpose}\0{}", secret.expose())));
            Ok(Key {
                id: id[..ID_BYTES].try_into()?,
                cipher: RandomizedNonceKey::new(&AES_256_GCM, &key).map_err(|_| anyhow!("the key is unusable"))?,
            })
        };
        let keys = secrets.iter().map(key).collect::<Result<_>>()?;
        Ok(self.keys.get_or_init(|| keys))
    }

    /// It opens only for the same `purpose`.
    pub fn seal(&self, purpose: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        let (key, mut bytes) = (&self.keys()?[0], serde_json::to_vec(value)?);
        let nonce = key
            .cipher
            .seal_in_place_append_tag(Aad::from(purpose), &mut bytes)
            .map_err(|_| anyhow!("encryption failed"))?;
        Ok([&key.id[..], nonce.as_ref(), &bytes].concat())
    }

    pub fn open<T: DeserializeOwned>(&self, purpose: &str, sealed: &[u8]) -> Option<T> {
        let (id, rest) = sealed.split_first_chunk::<ID_BYTES>()?;
        let (nonce, bytes) = rest.split_first_chunk::<NONCE_LEN>()?;
        let (key, mut bytes) = (self.keys().ok()?.iter().find(|key| key.id == *id)?, bytes.to_vec());
        serde_json::from_slice(key.cipher.open_in_place(Nonce::from(nonce), Aad::from(purpose), &mut bytes).ok()?).ok()
    }

    pub fn has_newest_key(&self, sealed: &[u8]) -> bool {
        self.keys().is_ok_and(|keys| sealed.starts_with(&keys[0].id))
    }
}
