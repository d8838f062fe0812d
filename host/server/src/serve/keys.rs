//! The API keys of a running server, which no reload may weaken.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use rand::distr::{Alphanumeric, SampleString};
use ws_runtime::config::{ApiKey, Config, GENERATED_TENANT};

use super::announce;

/// Ensures that a server which has had a key, or which other machines can reach, always has one.
pub struct KeyGuard {
    loopback: bool,
    /// The keys of the last settings that were accepted.
    configured: Vec<ApiKey>,
    /// Every key that has been accepted, the admin's too. They are all kept because a slow save may
    /// be read more than once.
    known: HashSet<String>,
    generated: Option<String>,
}

impl KeyGuard {
    /// A guard that has seen no settings yet.
    pub fn new(loopback: bool) -> Self {
        Self { loopback, configured: Vec::new(), known: HashSet::new(), generated: None }
    }

    /// Refuses settings that look like a file saved half way, and adds a key if one is needed. The
    /// key is generated and printed once, and outlasts reloads.
    pub fn secure(&mut self, config: &mut Config) -> Result<()> {
        let keys = &mut config.server.api_keys;
        self.check_change(keys)?;
        let admin_key = config.server.admin_key.as_deref();
        let secrets: Vec<&str> = keys.iter().map(ApiKey::secret).chain(admin_key).collect();
        for &new in secrets.iter().filter(|&&secret| !self.known.contains(secret)) {
            let mut removed = self.known.iter().filter(|old| !secrets.contains(&old.as_str()));
            ensure!(
                !removed.any(|old| old.starts_with(new)),
                "server.{}: a new key is the start of a removed one, as in a file that was cut short",
                if admin_key == Some(new) { "admin_key" } else { "api_keys" }
            );
        }
        self.known.extend(secrets.into_iter().map(str::to_owned));
        self.configured.clone_from(keys);
        if self.loopback || !keys.is_empty() {
            return Ok(());
        }
        let key = self.generated.get_or_insert_with(|| {
            let key = format!("ws-{}", Alphanumeric.sample_string(&mut rand::rng(), 40));
            tracing::warn!("no API key is set, so one was generated and printed to stdout");
            announce(&format!("generated API key: {key}"));
            key
        });
        keys.push(ApiKey::OfTenant { key: key.clone(), tenant: GENERATED_TENANT.into() });
        Ok(())
    }

    fn check_change(&self, wanted: &[ApiKey]) -> Result<()> {
        ensure!(
            self.configured.is_empty() || !wanted.is_empty(),
            "server.api_keys: it has no key left, and only a restart can open the server"
        );
        for old in &self.configured {
            let mut same = wanted.iter().filter(|key| key.secret() == old.secret()).peekable();
            if let Some(tenant) = old.tenant().filter(|_| same.peek().is_some()) {
                ensure!(
                    same.any(|key| key.tenant() == Some(tenant)),
                    "server.api_keys: a key of the tenant `{tenant}` can move only at a restart"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_after(guard: &mut KeyGuard, configured: &str) -> Result<Vec<ApiKey>> {
        let mut config = Config::default();
        config.server.api_keys = serde_yaml_ng::from_str(configured).unwrap();
        guard.secure(&mut config).map(|()| config.server.api_keys)
    }

    #[test]
    fn off_loopback_one_generated_key_stands_in_until_one_is_configured() {
        let mut guard = KeyGuard::new(false);
        let generated = keys_after(&mut guard, "[]").unwrap();
        assert_eq!(keys_after(&mut guard, "[]").unwrap(), generated);
        assert_eq!(keys_after(&mut guard, "[mine]").unwrap(), [ApiKey::Alone("mine".into())]);
        let next_start = keys_after(&mut KeyGuard::new(false), "[]").unwrap();
        assert_ne!(next_start, generated);
        assert_eq!(next_start[0].owner(), generated[0].owner());
    }

    #[test]
    fn an_admin_key_that_looks_cut_short_is_refused() {
        let mut guard = KeyGuard::new(true);
        let accepted = ["secret", "sec", "secret", "other"].map(|key| {
            let mut config = Config::default();
            config.server.admin_key = Some(key.into());
            guard.secure(&mut config).is_ok()
        });
        assert_eq!(accepted, [true, false, true, true]);
    }

    #[test]
    fn a_key_that_an_earlier_cut_removed_is_still_known() {
        let mut guard = KeyGuard::new(true);
        let saves = ["[first, second]", "[first]", "[first, s]", "[first, second]"];
        assert_eq!(
            saves.map(|keys| keys_after(&mut guard, keys).is_ok()),
            [true, true, false, true]
        );
    }

    #[test]
    fn on_loopback_no_key_is_generated() {
        assert!(keys_after(&mut KeyGuard::new(true), "[]").unwrap().is_empty());
    }

    #[test]
    fn keys_that_look_cut_short_are_refused_and_a_rotation_is_not() {
        let mut guard = KeyGuard::new(true);
        keys_after(&mut guard, "[{key: first, tenant: team-a}, second]").unwrap();
        for cut in ["[]", "[fir]", "[{key: first, tenant: team}]", "[first]"] {
            assert!(keys_after(&mut guard, cut).is_err(), "{cut}");
        }
        keys_after(&mut guard, "[{key: third, tenant: team-a}, {key: second, tenant: b}]").unwrap();
    }
}
