//! Selects the owner that a command works on, and lists the owners.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::{Result, anyhow, bail};
use serde::Serialize;
use ws_runtime::ConfigArgs;
use ws_runtime::config::{ApiKey, Config, TENANT_PREFIX, check_tenant};

use super::namespaces::{OwnerStore, existing};

/// How commands spell the owner of a server that has no key, which is empty in the store.
const OPEN: &str = "open";
/// The fewest digits of a key's digest that name it.
const MIN_DIGITS: usize = 8;

/// Which store, and whose namespaces in it.
#[derive(clap::Args)]
pub struct Access {
    /// The tenant that owns the namespaces [default: the settings' only owner]
    #[arg(long, value_name = "NAME", group = "whose")]
    tenant: Option<String>,
    /// The API key that reaches them, or '' for none
    #[arg(long, value_name = "KEY", group = "whose")]
    api_key: Option<String>,
    /// Their owner as `ws-host memory owners` shows it; a digest may be cut to 8 digits
    #[arg(long, value_name = "OWNER", group = "whose")]
    owner: Option<String>,
    #[command(flatten)]
    settings: ConfigArgs,
}

impl Access {
    pub fn load(self) -> Result<OwnerStore> {
        let config = self.settings.source()?.load()?;
        let owner = match (self.tenant, self.api_key, self.owner) {
            (Some(tenant), ..) => of_tenant(&tenant)?,
            (_, Some(key), _) if key.is_empty() => String::new(),
            (_, Some(key), _) => config
                .server
                .find_key(&key)
                .map_or_else(|| ApiKey::Alone(key).owner(), ApiKey::owner),
            (.., Some(shown)) => find(&config, &shown)?,
            _ => {
                let mut owners = configured(&config);
                match (owners.pop_first(), owners.is_empty()) {
                    (Some(only), true) => only,
                    _ => bail!(
                        "the settings have several API keys; pick an owner with --tenant, --api-key or --owner"
                    ),
                }
            }
        };
        Ok(OwnerStore { config, owner })
    }
}

pub fn of_tenant(name: &str) -> Result<String> {
    check_tenant(name).map_err(|cause| anyhow!("{cause}, found `{name}`"))?;
    Ok(format!("{TENANT_PREFIX}{name}"))
}

/// Describes an owner for a message.
pub fn describe(owner: &str) -> String {
    match owner.strip_prefix(TENANT_PREFIX) {
        Some(tenant) => format!("the tenant `{tenant}`"),
        None if owner.is_empty() => "a server without an API key".into(),
        None => format!("the API key whose digest begins {owner:.MIN_DIGITS$}"),
    }
}

/// The owners that requests can authenticate as under these settings.
fn configured(config: &Config) -> BTreeSet<String> {
    let server = &config.server;
    let keys = server.api_keys.iter().filter_map(|entry| server.find_key(entry.secret()));
    keys.map(ApiKey::owner).chain(server.api_keys.is_empty().then(String::new)).collect()
}

fn find(config: &Config, shown: &str) -> Result<String> {
    if shown == OPEN {
        return Ok(String::new());
    }
    if let Some(tenant) = shown.strip_prefix(TENANT_PREFIX) {
        return of_tenant(tenant);
    }
    let mut owners = existing(config)?.map_or(Ok(Vec::new()), |store| store.owners())?;
    owners.retain(|owner| shown.len() >= MIN_DIGITS && owner.starts_with(shown));
    match <[String; 1]>::try_from(owners) {
        Ok([only]) => Ok(only),
        Err(_) => bail!(
            "--owner: expected exactly one of those that `ws-host memory owners` lists, found `{shown}`"
        ),
    }
}

#[derive(Serialize)]
struct Row {
    owner: String,
    namespaces: usize,
    episodes: usize,
    /// Whether the settings let any request reach it.
    configured: bool,
}

pub fn list(config: &Config, json: bool) -> Result<()> {
    let (mut rows, configured) = (Vec::new(), configured(config));
    if let Some(store) = existing(config)? {
        for owner in store.owners()? {
            let namespaces = store.namespaces(&owner)?;
            rows.push(Row {
                namespaces: namespaces.len(),
                episodes: namespaces.iter().map(|info| info.episodes).sum(),
                configured: configured.contains(&owner),
                owner: if owner.is_empty() { OPEN.into() } else { owner },
            });
        }
    }
    let mut out = io::stdout().lock();
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(&rows)?)?;
    } else if rows.is_empty() {
        eprintln!("{} has no namespaces", config.memory_place());
    } else {
        let width = rows.iter().map(|row| row.owner.len()).fold(5, usize::max);
        writeln!(out, "{:width$}  NAMESPACES  EPISODES  IN THE SETTINGS", "OWNER")?;
        for Row { owner, namespaces, episodes, configured } in rows {
            let configured = if configured { "yes" } else { "no" };
            writeln!(out, "{owner:width$}  {namespaces:10}  {episodes:8}  {configured}")?;
        }
    }
    Ok(())
}
