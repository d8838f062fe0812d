//! API keys, and who owns what their requests store and cache.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::keys::Problem;
use super::{Config, ServerConfig};

/// What an owner's name in the store begins with if it is a tenant. No digest has a colon.
pub const TENANT_PREFIX: &str = "tenant:";

/// An entry of `server.api_keys`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum ApiKey {
    /// A key that owns its memory itself.
    Alone(String),
    /// One of any number of keys that share a tenant's memory and cached prefixes.
    OfTenant {
        /// The bearer token.
        key: String,
        /// The tenant's name.
        tenant: String,
    },
}

impl ApiKey {
    /// The bearer token.
    pub fn secret(&self) -> &str {
        let (Self::Alone(key) | Self::OfTenant { key, .. }) = self;
        key
    }

    /// Its tenant's name, if it has one.
    pub fn tenant(&self) -> Option<&str> {
        match self {
            Self::Alone(_) => None,
            Self::OfTenant { tenant, .. } => Some(tenant),
        }
    }

    /// The owner of its requests' memory. An open server's is the empty string.
    pub fn owner(&self) -> String {
        match self.tenant() {
            Some(tenant) => format!("{TENANT_PREFIX}{tenant}"),
            None => self.digest(),
        }
    }

    /// The key's SHA-256 in hex, which is the owner's name if the key has no tenant.
    pub fn digest(&self) -> String {
        format!("{:x}", Sha256::digest(self.secret()))
    }
}

impl ServerConfig {
    /// The entry of a bearer token. One that is listed both with and without a tenant has that
    /// tenant.
    pub fn find_key(&self, given: &str) -> Option<&ApiKey> {
        let matches = self.api_keys.iter().filter(|entry| is_same(given, entry.secret()));
        matches.max_by_key(|entry| entry.tenant().is_some())
    }

    /// Whether this is the admin key.
    pub fn is_admin_key(&self, given: &str) -> bool {
        self.admin_key.as_deref().is_some_and(|key| is_same(given, key))
    }
}

/// Compares digests, so that the time taken shows nothing of a key.
fn is_same(given: &str, key: &str) -> bool {
    Sha256::digest(given)[..].ct_eq(&Sha256::digest(key)[..]).into()
}

/// Refuses a name that a command line or a log could not carry as it is.
pub fn check_tenant(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:@".contains(c);
    if (1..=128).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err("expected a tenant's name of 1 to 128 ASCII letters, digits and `-_.:@`".into())
}

/// Expands environment variables in every key and tenant, and in the database's URL.
pub(super) fn expand_variables(config: &mut Config) -> Result<(), Problem> {
    let (server, url) = (&mut config.server, config.memory.url.as_mut());
    let in_keys = server.api_keys.iter_mut().flat_map(|entry| match entry {
        ApiKey::Alone(key) => vec![key],
        ApiKey::OfTenant { key, tenant } => vec![key, tenant],
    });
    let texts = in_keys.map(|text| ("server.api_keys", text));
    let texts = texts.chain(url.map(|url| ("memory.url", url)));
    for (setting, text) in
        texts.chain(server.admin_key.as_mut().map(|key| ("server.admin_key", key)))
    {
        let lookup = |name: &str| std::env::var(name).ok();
        *text = expand(text, lookup).map_err(|cause| Problem::new(setting, cause))?;
    }
    Ok(())
}

/// Expands each `${NAME}`, or a text that is all one `$NAME` in capitals. Any other `$` is itself.
fn expand(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    // A file of secrets often ends with a line break.
    let value = |name: &str| {
        let value = lookup(name).map(|value| value.trim().to_owned());
        value
            .filter(|value| !value.is_empty())
            .ok_or_else(|| format!("the environment variable {name} is not set, or is empty"))
    };
    if text == "$" {
        return Err("expected the name of an environment variable after `$`".into());
    }
    if let Some(name) =
        text.strip_prefix('$').filter(|name| is_name(name) && *name == name.to_uppercase())
    {
        return value(name);
    }
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = (part.split_once('}').filter(|(name, _)| is_name(name)))
            .ok_or("expected a variable's name and `}` after `${`")?;
        expanded.extend([&value(name)?, rest]);
    }
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_expanded_or_refused_and_never_taken_for_the_key() {
        let expanded = |text| expand(text, |name| (name == "KEY").then(|| "s3\n".to_owned()));
        for (text, key) in
            [("${KEY}", "s3"), ("$KEY", "s3"), ("a-${KEY}-${KEY}", "a-s3-s3"), ("$2b$x", "$2b$x")]
        {
            assert_eq!(expanded(text).as_deref(), Ok(key));
        }
        for text in ["${OTHER}", "$OTHER", "${KEY", "${KEY:-x}", "${}"] {
            assert!(expanded(text).is_err(), "{text}");
        }
    }
}
