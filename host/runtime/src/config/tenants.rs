//! What the operator requires of clients, and allows them.

use serde::{Deserialize, Serialize};

use super::extra::Extra;
use super::keys::Problem;
use super::{ApiKey, Chain, Config, GuestChoice, TENANT_PREFIX};

/// The tenant of a generated key, so that the next start's key finds the same memory.
pub const GENERATED_TENANT: &str = "default";

/// `tenants.NAME.*`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct TenantConfig {
    /// Controllers that run on each of its generations, before those of `guests.required`.
    pub required: Option<Chain>,
    /// The guests that its requests may name, besides `default`. None allows all.
    pub guests: Option<Vec<String>>,
    /// The keys of `extra` that its requests may set. None allows all.
    pub extra: Option<Vec<String>>,
    /// Whether it may read and change activations although a required guest uses them.
    pub activations: bool,
}

impl Config {
    /// The settings of the tenant that an [`ApiKey::owner`] stands for. A server with no keys has
    /// those of [`GENERATED_TENANT`], whether or not it generates one.
    pub fn tenant(&self, owner: &str) -> Option<&TenantConfig> {
        let open = owner.is_empty().then_some(GENERATED_TENANT);
        self.tenants.get(owner.strip_prefix(TENANT_PREFIX).or(open)?)
    }

    /// The guests that a tenant's generations must run under, in order.
    pub fn required<'a>(
        &'a self,
        tenant: Option<&'a TenantConfig>,
    ) -> impl Iterator<Item = &'a GuestChoice> {
        let own = tenant.and_then(|tenant| tenant.required.as_ref());
        own.into_iter().chain([&self.guests.required]).flat_map(|chain| &chain.0)
    }

    fn has_key_of(&self, tenant: &str) -> bool {
        let keys = &self.server.api_keys;
        keys.iter().filter_map(ApiKey::tenant).any(|name| name == tenant)
    }
}

/// Refuses rules that would silently not apply. `running` is the config that a reload replaces.
pub(super) fn check(config: &Config, running: Option<&Config>) -> Result<(), Problem> {
    let known = Extra::default().keys().map(|(key, _)| key);
    for (name, tenant) in &config.tenants {
        // Revoking a tenant's last key must never be refused.
        let is_old = running.is_some_and(|running| running.tenants.contains_key(name));
        let is_generated = name == GENERATED_TENANT && config.server.api_keys.is_empty();
        if !(is_generated || config.has_key_of(name)) {
            let cause = "no key of server.api_keys belongs to this tenant";
            let problem = Problem::new(format!("tenants.{name}"), cause);
            if !is_old {
                return Err(problem);
            }
            tracing::warn!(
                "{problem}, so its rules apply to nobody, and a restart would refuse them"
            );
        }
        if let Some(key) = tenant.extra.iter().flatten().find(|key| !known.contains(&key.as_str()))
        {
            let cause = format!("expected some of {}; found `{key}`", known.join(", "));
            return Err(Problem::new(format!("tenants.{name}.extra"), cause));
        }
    }
    running.map_or(Ok(()), |running| check_nothing_lost(config, running))
}

/// A file that is read in the middle of a save lacks its last settings.
fn check_nothing_lost(config: &Config, running: &Config) -> Result<(), Problem> {
    let lost = |key: String, what: &str| {
        Err(Problem::new(key, format!("{what} is gone, and only a restart can remove it")))
    };
    let check_required = |key: String, before, now| {
        let count = |config: &Config, tenant, name: &str| {
            config.required(tenant).filter(|guest| guest.name == name).count()
        };
        let is_lost = |guest: &&GuestChoice| {
            count(config, now, &guest.name) < count(running, before, &guest.name)
        };
        let guest = running.required(before).find(is_lost);
        guest.map_or(Ok(()), |guest| lost(key, &format!("the guest `{}`", guest.name)))
    };
    check_required("guests.required".into(), None, None)?;
    for (name, before) in &running.tenants {
        if !(config.has_key_of(name) || config.server.api_keys.is_empty()) {
            continue;
        }
        let now = config.tenants.get(name);
        check_required(format!("tenants.{name}.required"), Some(before), now)?;
        for (key, was_set, is_set) in [
            ("guests", before.guests.is_some(), now.is_some_and(|now| now.guests.is_some())),
            ("extra", before.extra.is_some(), now.is_some_and(|now| now.extra.is_some())),
        ] {
            if was_set && !is_set {
                return lost(format!("tenants.{name}.{key}"), "the list");
            }
        }
    }
    Ok(())
}
