//! The guests that a request runs under.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Map, Value, json};
use ws_engine::Request;
use ws_runtime::config::Config;
use ws_runtime::config::extra::{Extra, GuestChoice};
use ws_wasm::{Context, Guest, Kind, Registry};

use crate::api::error::ApiError;
use crate::api::middleware::Caller;

const DEFAULT: &str = "default";
/// How the SDK's `json_asset` begins its reason.
const ASSET_ERROR: &str = ": asset `";

/// One version of a guest, and the JSON that it is started on.
pub struct Policy {
    /// The guest.
    pub guest: Arc<Guest>,
    /// The JSON.
    pub options: String,
    /// Whether any of that is the operator's.
    has_configured_options: bool,
    /// Whether all of it is a profile's.
    from_profile: bool,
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
        let GuestChoice { name, options: own, from_profile } =
            choice.cloned().unwrap_or_else(|| GuestChoice::named(DEFAULT));
        let guest =
            registry.get(kind, &name).map_err(|error| ApiError::from_guest(error, param(kind)))?;
        let mut options = if name == DEFAULT { default_options.clone() } else { Map::new() };
        let from_profile = from_profile && !own.is_empty();
        let has_configured_options = from_profile || !options.is_empty();
        options.extend(own);
        Ok(Self {
            guest,
            options: Value::Object(options).to_string(),
            has_configured_options,
            from_profile,
        })
    }

    /// A recording holds the guest's options and the assets that it read, and its decisions repeat
    /// them. So a client may record only a guest that has nothing of the operator's.
    pub fn check_recordable(&self, caller: &Caller) -> Result<(), ApiError> {
        let secret = match (self.guest.assets_sha256(), self.has_configured_options) {
            _ if caller.is_operator => return Ok(()),
            (Some(_), _) => "its assets",
            (None, true) => "options from the server's config",
            (None, false) => return Ok(()),
        };
        let (kind, name) = (self.guest.kind(), self.guest.name());
        let message = format!(
            "a recording of the {kind} `{name}` would hold {secret}; send server.admin_key in `X-Admin-Key`"
        );
        Err(ApiError::new(StatusCode::FORBIDDEN, "admin_key_required", message)
            .with_param("extra.record"))
    }

    /// A refusal may quote the config's options, or an asset that did not parse. Then it goes to the
    /// log and the operator alone.
    pub fn conceal(&self, error: ApiError, caller: &Caller) -> ApiError {
        let is_secret = self.has_configured_options || error.message().contains(ASSET_ERROR);
        if caller.is_operator || !is_secret || error.code() != "guest_refused" {
            return error;
        }
        tracing::warn!(cause = error.message(), "a guest refused to start");
        let (kind, name) = (self.guest.kind(), self.guest.name());
        let whose = if self.from_profile { "the profile's" } else { "the" };
        let message = format!(
            "{whose} {kind} guest `{name}` refused to start; the server's log has its reason"
        );
        ApiError::new(StatusCode::BAD_REQUEST, "guest_refused", message).with_param(param(kind))
    }

    fn blame(&self, error: ws_wasm::Error, caller: &Caller) -> ApiError {
        self.conceal(ApiError::from_guest(error, param(self.guest.kind())), caller)
    }

    /// Its entry in the reply's `extra.guests`.
    pub fn describe(&self) -> Value {
        let guest = &self.guest;
        json!({"kind": guest.kind(), "name": guest.name(), "sha256": guest.sha256(), "assets_sha256": guest.assets_sha256()})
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
    pub fn start(
        &self,
        request: &mut Request,
        context: Context,
        caller: &Caller,
    ) -> Result<(), ApiError> {
        if let Some(policy) = &self.controller {
            let started = policy.guest.start_controller(context.clone(), &policy.options);
            request.controller = Some(started.map_err(|error| policy.blame(error, caller))?);
        }
        if let Some(policy) = &self.gate {
            let started = policy.guest.start_gate(context, &policy.options);
            request.gate = Some(started.map_err(|error| policy.blame(error, caller))?);
        }
        Ok(())
    }

    /// The controller, then the gate.
    pub fn iter(&self) -> impl Iterator<Item = &Policy> {
        self.controller.iter().chain(&self.gate)
    }
}
