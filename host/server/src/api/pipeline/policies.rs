//! The guests that a request runs under.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use ws_engine::Request;
use ws_wasm::{Context, Guest, Kind, Registry};

use crate::api::error::ApiError;
use crate::api::extra::{Extra, GuestChoice};
use crate::config::Config;

const DEFAULT: &str = "default";

/// One version of a guest, and the JSON that it is started on.
pub struct Policy {
    /// The guest.
    pub guest: Arc<Guest>,
    /// The JSON.
    pub options: String,
}

/// A request's gate and controller. All of its choices get the same versions, whatever is reloaded
/// meanwhile.
#[derive(Default)]
pub struct Policies {
    gate: Option<Policy>,
    controller: Option<Policy>,
}

/// The field that names a guest of this kind.
fn param(kind: Kind) -> &'static str {
    match kind {
        Kind::Controller => "extra.controller",
        Kind::Gate => "extra.gate",
        Kind::MemoryPolicy => "extra.memory_policy",
    }
}

impl Policy {
    /// The chosen guest, or else the default one of its kind.
    pub fn find(
        registry: &Registry,
        kind: Kind,
        choice: Option<&GuestChoice>,
        default_options: &Map<String, Value>,
    ) -> Result<Self, ApiError> {
        let GuestChoice { name, options: own } =
            choice.cloned().unwrap_or_else(|| GuestChoice::named(DEFAULT));
        let guest =
            registry.get(kind, &name).map_err(|error| ApiError::from_guest(error, param(kind)))?;
        let mut options = if name == DEFAULT { default_options.clone() } else { Map::new() };
        options.extend(own);
        Ok(Self { guest, options: Value::Object(options).to_string() })
    }

    /// Its entry in the reply's `extra.guests`.
    pub fn describe(&self) -> Value {
        let guest = &self.guest;
        json!({"kind": guest.kind(), "name": guest.name(), "sha256": guest.sha256()})
    }
}

impl Policies {
    /// Finds the guests that `extra` asks for.
    pub fn find(extra: &Extra, registry: &Registry, config: &Config) -> Result<Self, ApiError> {
        if extra.hooks.is_some_and(|hooks| hooks.off) {
            return Ok(Self::default());
        }
        if !config.hooks.enabled {
            return Self::without_hooks(extra);
        }
        let defaults = &config.guests.default_options;
        let gated = extra.hooks.and_then(|hooks| hooks.switches.gate).unwrap_or(config.hooks.gate);
        let gate =
            gated.then(|| Policy::find(registry, Kind::Gate, extra.gate.as_ref(), &defaults.gate));
        let controller = Policy::find(
            registry,
            Kind::Controller,
            extra.controller.as_ref(),
            &defaults.controller,
        )?;
        Ok(Self { gate: gate.transpose()?, controller: Some(controller) })
    }

    /// A guest may be there to guard the reply, so one that was named is never silently left out.
    fn without_hooks(extra: &Extra) -> Result<Self, ApiError> {
        for (kind, choice) in [(Kind::Controller, &extra.controller), (Kind::Gate, &extra.gate)] {
            if choice.as_ref().is_some_and(|choice| choice.name != DEFAULT) {
                let problem = "this server runs no guests, because hooks.enabled is false";
                return Err(ApiError::unsupported(param(kind), problem));
            }
        }
        Ok(Self::default())
    }

    /// Starts an instance of each guest for one sequence. It blocks.
    pub fn start(&self, request: &mut Request, context: Context) -> Result<(), ApiError> {
        if let Some(Policy { guest, options }) = &self.controller {
            let started = guest.start_controller(context.clone(), options);
            request.controller = Some(
                started.map_err(|error| ApiError::from_guest(error, param(Kind::Controller)))?,
            );
        }
        if let Some(Policy { guest, options }) = &self.gate {
            let started = guest.start_gate(context, options);
            request.gate =
                Some(started.map_err(|error| ApiError::from_guest(error, param(Kind::Gate)))?);
        }
        Ok(())
    }

    /// Their entries in the reply's `extra.guests`.
    pub fn describe(&self) -> Vec<Value> {
        self.controller.iter().chain(&self.gate).map(Policy::describe).collect()
    }
}
