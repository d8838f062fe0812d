//! Which guests a request runs under, and with which options.

use std::sync::Arc;

use serde_json::{Map, Value};
use ws_wasm::{Guest, Kind, Registry};

use super::Error;
use crate::config::Config;
use crate::config::extra::{Extra, GuestChoice};

const DEFAULT: &str = "default";

/// One version of a guest, and the options that it is started with.
#[derive(Clone)]
pub struct SelectedGuest {
    /// The guest.
    pub guest: Arc<Guest>,
    /// A JSON object.
    pub options: String,
    /// Whether any of the options are the operator's.
    pub has_configured_options: bool,
    /// Whether all of them are a profile's.
    pub from_profile: bool,
}

impl SelectedGuest {
    /// The guest of this kind that `extra` names, or else the default one.
    pub fn find(
        kind: Kind,
        extra: &Extra,
        registry: &Registry,
        config: &Config,
    ) -> Result<Self, Error> {
        let defaults = &config.guests.default_options;
        let (choice, defaults) = match kind {
            Kind::Controller => (&extra.controller, &defaults.controller),
            Kind::Gate => (&extra.gate, &defaults.gate),
            Kind::MemoryPolicy => (&extra.memory_policy, &defaults.memory_policy),
        };
        let GuestChoice { name, options: own, from_profile } =
            choice.clone().unwrap_or_else(|| GuestChoice::named(DEFAULT));
        let guest = registry.get(kind, &name).map_err(|error| Error::Guest(kind, error))?;
        let mut options = if name == DEFAULT { defaults.clone() } else { Map::new() };
        let from_profile = from_profile && !own.is_empty();
        let has_configured_options = from_profile || !options.is_empty();
        options.extend(own);
        let options = Value::Object(options).to_string();
        Ok(Self { guest, options, has_configured_options, from_profile })
    }
}

/// A request's controller and gate. All of its choices get the same versions, whatever is reloaded
/// meanwhile.
#[derive(Clone, Default)]
pub struct Guests {
    /// None with hooks off.
    pub controller: Option<SelectedGuest>,
    /// None with hooks off, or with `hooks.gate` false.
    pub gate: Option<SelectedGuest>,
}

impl Guests {
    /// Finds the guests that `extra` asks for.
    pub fn find(extra: &Extra, registry: &Registry, config: &Config) -> Result<Self, Error> {
        let hooks = extra.hooks.unwrap_or_default();
        if hooks.off {
            return Ok(Self::default());
        }
        if !config.hooks.enabled {
            // A guest may be there to guard the reply, so a named one is never silently left out.
            for (kind, choice) in [(Kind::Controller, &extra.controller), (Kind::Gate, &extra.gate)]
            {
                if choice.as_ref().is_some_and(|choice| choice.name != DEFAULT) {
                    return Err(Error::GuestsDisabled(kind));
                }
            }
            return Ok(Self::default());
        }
        let find = |kind| SelectedGuest::find(kind, extra, registry, config);
        let controller = Some(find(Kind::Controller)?);
        let gate = hooks.switches.gate.unwrap_or(config.hooks.gate).then(|| find(Kind::Gate));
        Ok(Self { controller, gate: gate.transpose()? })
    }

    /// The controller, then the gate.
    pub fn iter(&self) -> impl Iterator<Item = &SelectedGuest> {
        self.controller.iter().chain(&self.gate)
    }
}
