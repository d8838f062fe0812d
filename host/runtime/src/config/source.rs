//! Joins the file, the overrides and the environment into one [`Config`].

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use serde_path_to_error::Segment;

use super::document::{Document, parse_yaml};
use super::keys::{self, Problem};
use super::{ApiKey, Config, access, paths, respell, tenants, validate};
use crate::config::extra::Extra;

/// One setting from the command line.
#[derive(Clone, Debug)]
pub struct Override {
    key: String,
    value: Value,
}

impl Override {
    /// Sets a dotted key.
    pub fn new(key: &str, value: impl Into<Value>) -> Self {
        Self { key: key.to_owned(), value: value.into() }
    }
}

impl FromStr for Override {
    type Err = String;

    /// Parses `dotted.key=YAML`.
    fn from_str(text: &str) -> Result<Self, String> {
        let Some((key, yaml)) = text.split_once('=') else {
            return Err("expected KEY=YAML, as in server.port=8080".into());
        };
        if key.split('.').count() > 32 {
            return Err("expected a key of at most 32 parts".into());
        }
        let value = parse_yaml(yaml).map_err(|error| format!("the value is not valid: {error}"))?;
        Ok(Self::new(key.trim(), value))
    }
}

/// All that a [`Config`] is made from. A server keeps it, so that overrides outlast a reload.
#[derive(Clone, Default)]
pub struct Source {
    /// A YAML or JSON file.
    pub file: Option<PathBuf>,
    /// Applied over the file, in order.
    pub overrides: Vec<Override>,
    /// The data folder; none is the platform's.
    pub data: Option<PathBuf>,
    /// Joins `server.api_keys`.
    pub api_key: Option<String>,
    /// Replaces `server.admin_key`.
    pub admin_key: Option<String>,
}

impl Source {
    /// The config file, with `~` expanded.
    pub fn path(&self) -> Option<PathBuf> {
        self.file.as_deref().map(|file| paths::resolve(file, Path::new("")))
    }

    /// Reads the file, and checks the result.
    pub fn load(&self) -> Result<Config> {
        self.read(None)
    }

    /// Reloads the settings of a server that is using `running`. It refuses a file that looks like
    /// one in the middle of a save.
    pub fn reload(&self, running: &Config) -> Result<Config> {
        self.read(Some(running))
    }

    fn read(&self, running: Option<&Config>) -> Result<Config> {
        let (mut settings, mut document) = (json!({}), None);
        if let Some(path) = self.path() {
            let read = document.insert(Document::read(&path)?).parse()?;
            ensure!(running.is_none() || !read.is_null(), "{} is empty", path.display());
            if !read.is_null() {
                settings = read;
            }
            let path = std::path::absolute(path)?;
            paths::resolve_all(&mut settings, path.parent().unwrap_or(&path));
        }
        for Override { key, value } in &self.overrides {
            keys::set(&mut settings, key, value.clone());
        }
        // The file's paths are absolute by now, so this only expands `~` in the overrides.
        paths::resolve_all(&mut settings, Path::new(""));
        let defaults = serde_json::to_value(Config::default())?;
        let built = self.build(settings, &defaults);
        let built = built.and_then(|config| tenants::check(&config, running).map(|()| config));
        let config = built.map_err(|problem| self.blame(&problem, document.as_ref()))?;
        if let (Some(running), Some(document)) = (running, &document) {
            check_not_truncated(document, &config, running)?;
        }
        Ok(config)
    }

    fn build(&self, mut settings: Value, defaults: &Value) -> Result<Config, Problem> {
        keys::check(&mut settings, defaults)?;
        let mut config: Config = respell::deserialize(&mut settings).map_err(|error| {
            match dotted(error.path()).as_str() {
                // serde's message would quote the secret.
                key @ "server.api_keys" => Problem::new(
                    key,
                    "expected a list of strings, or of objects with `key` and `tenant`",
                ),
                key @ ("server.admin_key" | "memory.url") => Problem::new(key, "expected a string"),
                key => Problem::new(key, error.inner()),
            }
        })?;
        for profile in config.profiles.values_mut() {
            // Validation reports one that is wrong, as it was typed.
            let mut respelt = profile.clone();
            if respell::deserialize::<Extra>(&mut respelt).is_ok() {
                *profile = respelt;
            }
        }
        access::expand_variables(&mut config)?;
        config.server.api_keys.extend(self.api_key.clone().map(ApiKey::Alone));
        if self.admin_key.is_some() {
            config.server.admin_key.clone_from(&self.admin_key);
        }
        config.data = self.data.as_ref().map(|data| paths::resolve(data, Path::new("")));
        if config.guests.dir.is_none() {
            config.guests.dir = config.data.as_ref().map(|data| data.join("guests"));
        }
        validate::check(&config)?;
        Ok(config)
    }

    /// Adds to a problem where its key was set: the command line, or a line of the file.
    fn blame(&self, problem: &Problem, document: Option<&Document>) -> anyhow::Error {
        let at_fault = problem.key.as_str();
        let overlaps = |key: &str| keys::is_within(key, at_fault) || keys::is_within(at_fault, key);
        if self.overrides.iter().any(|entry| overlaps(&entry.key)) {
            return anyhow!("on the command line: {problem}");
        }
        match document.and_then(|document| document.locate(at_fault)) {
            Some(place) => anyhow!("{place}: {problem}"),
            None => anyhow!("{problem}"),
        }
    }
}

/// Refuses the harmful changes that a half-saved file could make.
fn check_not_truncated(document: &Document, config: &Config, running: &Config) -> Result<()> {
    // The start of one tenant's name may be another's, and joining their memory is final.
    let new = config.server.api_keys.iter().filter(|key| !running.server.api_keys.contains(key));
    ensure!(
        !new.filter_map(ApiKey::tenant).any(|tenant| document.stops_at(tenant)),
        "server.api_keys: the file stops at a tenant's name, which may be cut short; end it with a line break"
    );
    for (name, before) in &running.profiles {
        for kind in ["controller", "gate", "memory_policy"] {
            let now = config.profiles.get(name).and_then(|profile| profile.get(kind));
            ensure!(
                now != Some(&Value::Null) || before.get(kind).is_none_or(Value::is_null),
                "profiles.{name}.{kind}: it has lost its value; to run the default, leave the key out"
            );
        }
    }
    Ok(())
}

/// The key of a path, leaving out positions in lists.
fn dotted(path: &serde_path_to_error::Path) -> String {
    let names = path.iter().filter_map(|segment| match segment {
        Segment::Map { key } => Some(key.as_str()),
        _ => None,
    });
    names.collect::<Vec<_>>().join(".")
}
