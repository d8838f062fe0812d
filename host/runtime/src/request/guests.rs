//! Which guests a request runs under, and with which options.

use std::sync::Arc;

use serde_json::{Map, Value};
use ws_engine::{Gate, Link, Search};
use ws_wasm::{Context, Guest, Kind, Registry};

use super::Error;
use crate::config::extra::Extra;
use crate::config::{Config, GuestChoice, TenantConfig};

/// The name of the guest that runs where none is named.
pub const DEFAULT_GUEST: &str = "default";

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
    /// The chosen guest of this kind, or else the default one.
    pub fn find(
        kind: Kind,
        choice: Option<&GuestChoice>,
        registry: &Registry,
        config: &Config,
    ) -> Result<Self, ws_wasm::Error> {
        let defaults = &config.guests.default_options;
        let defaults = match kind {
            Kind::Controller => &defaults.controller,
            Kind::Gate => &defaults.gate,
            Kind::MemoryPolicy => &defaults.memory_policy,
        };
        let GuestChoice { name, options: own, from_profile } =
            choice.cloned().unwrap_or_else(|| GuestChoice::named(DEFAULT_GUEST));
        let guest = registry.get(kind, &name)?;
        let mut options = if name == DEFAULT_GUEST { defaults.clone() } else { Map::new() };
        let from_profile = from_profile && !own.is_empty();
        let has_configured_options = from_profile || !options.is_empty();
        options.extend(own);
        let options = Value::Object(options).to_string();
        Ok(Self { guest, options, has_configured_options, from_profile })
    }
}

/// A request's controllers and gate. All of its choices get the same versions, whatever is reloaded
/// meanwhile.
#[derive(Clone, Default)]
pub struct Guests {
    /// The request's own. There are none with hooks off.
    pub controllers: Vec<SelectedGuest>,
    /// The operator's, which run after those.
    pub required: Vec<SelectedGuest>,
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
        let default = [GuestChoice::named(DEFAULT_GUEST)];
        let chain = extra.controller.as_ref().map_or(&default[..], |chain| &chain.0);
        if !config.hooks.enabled {
            // A guest may be there to guard the reply, so a named one is never silently left out.
            for (kind, choices) in [(Kind::Controller, chain), (Kind::Gate, extra.gate.as_slice())]
            {
                if choices.iter().any(|choice| choice.name != DEFAULT_GUEST) {
                    return Err(Error::GuestsDisabled(kind));
                }
            }
            return Ok(Self::default());
        }
        let find = |kind, choice| {
            SelectedGuest::find(kind, choice, registry, config)
                .map_err(|error| Error::Guest(kind, error))
        };
        let controllers = chain.iter().map(|choice| find(Kind::Controller, Some(choice)));
        let controllers = controllers.collect::<Result<_, _>>()?;
        let has_gate = hooks.switches.gate.unwrap_or(config.hooks.gate);
        let gate = has_gate.then(|| find(Kind::Gate, extra.gate.as_ref())).transpose()?;
        Ok(Self { controllers, required: Vec::new(), gate })
    }

    /// Adds the guests that the config requires, of everybody and of this tenant.
    pub fn require(
        self,
        tenant: Option<&TenantConfig>,
        registry: &Registry,
        config: &Config,
    ) -> Result<Self, Error> {
        let find = |choice: &GuestChoice| {
            SelectedGuest::find(Kind::Controller, Some(choice), registry, config)
                .map_err(|error| Error::Required(choice.name.clone(), error))
        };
        Ok(Self { required: config.required(tenant).map(find).collect::<Result<_, _>>()?, ..self })
    }

    /// The guests that the request chose: its controllers, then its gate.
    pub fn chosen(&self) -> impl Iterator<Item = &SelectedGuest> {
        self.controllers.iter().chain(&self.gate)
    }

    /// Every guest in the order in which it starts, and whether it is required.
    pub fn all(&self) -> impl Iterator<Item = (&SelectedGuest, bool)> {
        let own = self.controllers.iter().map(|guest| (guest, false));
        let required = self.required.iter().map(|guest| (guest, true));
        own.chain(required).chain(self.gate.iter().map(|guest| (guest, false)))
    }

    /// Starts them all on one sequence. A required guest is never recorded.
    pub(super) fn start(&self, context: &Context) -> Result<Started, Error> {
        let searchers =
            self.all().map(|(chosen, _)| &chosen.guest).filter(|guest| guest.is_searcher());
        let searchers: Vec<&str> = searchers.map(|guest| guest.name()).collect();
        if let [first, second, ..] = searchers[..] {
            return Err(Error::TwoSearchers(first.into(), second.into()));
        }
        let forks = !searchers.is_empty();
        let rewinders = self.all().filter(|(chosen, _)| chosen.guest.can_rewind()).count();
        let mut started = Started::default();
        for (SelectedGuest { guest, options, .. }, is_required) in self.all() {
            let blame = |error| match is_required {
                true => Error::Required(guest.name().into(), error),
                false => Error::Guest(guest.kind(), error),
            };
            let control = context.control.join(guest.name(), is_required);
            let recorder = context.recorder.clone().filter(|_| !is_required);
            let is_observed = recorder.is_some() || control.reads_gate();
            let context = Context { control: control.clone(), recorder, ..context.clone() };
            if guest.kind() == Kind::Gate {
                let gate = match forks {
                    true => guest.start_journaled_gate(context, options),
                    false => guest.start_gate(context, options),
                };
                // Copying a gate for each branch would be wasted if nothing reads its answers.
                started.gate = Some(gate.map_err(blame)?).filter(|_| is_observed || !forks);
            } else if guest.is_searcher() {
                started.search = Some(guest.start_search(context, options).map_err(blame)?);
            } else {
                let controller = match forks || rewinders > usize::from(guest.can_rewind()) {
                    true => guest.start_journaled(context, options),
                    false => guest.start_controller(context, options),
                };
                started.controllers.push(Link { control, controller: controller.map_err(blame)? });
            }
        }
        Ok(started)
    }
}

#[derive(Default)]
pub(super) struct Started {
    pub controllers: Vec<Link>,
    pub search: Option<Search>,
    pub gate: Option<Box<dyn Gate>>,
}
