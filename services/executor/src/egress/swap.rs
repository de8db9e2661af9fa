//! Swaps a placeholder for its secret, in the one header that the credential names.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue};
use toolyard_proto::v1::{Keyring, KeyringEntry};

use super::keys::placeholder;
use super::rules::Target;

pub fn entries_for<'a>(keyring: &'a Keyring, target: &'a Target) -> impl Iterator<Item = &'a KeyringEntry> {
    keyring
        .entries
        .iter()
        .filter(move |entry| entry.hosts.iter().any(|host| Target::parse(host, 443).as_ref() == Some(target)))
}

/// Returns each form in which the secret went in.
pub fn swap(headers: &mut HeaderMap, entry: &KeyringEntry) -> Vec<String> {
    let Some(value) = headers.get_mut(entry.header.as_str()) else { return Vec::new() };
    let (given, placeholder) = (value.to_str().unwrap_or_default(), placeholder(entry));
    let basic = given.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
    let decoded = basic.and_then(|(_, encoded)| String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok());
    let mut forms = vec![entry.secret.clone()];
    let swapped = match decoded {
        Some(pair) if pair.contains(&placeholder) => {
            forms.push(BASE64_STANDARD.encode(pair.replacen(&placeholder, &entry.secret, 1)));
            format!("Basic {}", forms[1])
        }
        _ if given.contains(&placeholder) => given.replacen(&placeholder, &entry.secret, 1),
        _ => return Vec::new(),
    };
    if let Ok(mut swapped) = HeaderValue::try_from(swapped) {
        swapped.set_sensitive(true);
        *value = swapped;
    }
    forms
}
