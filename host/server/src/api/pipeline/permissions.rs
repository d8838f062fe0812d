//! What a client may ask for, under its tenant's rules and the required guests.

use std::fmt::Display;

use axum::http::StatusCode;
use ws_runtime::config::extra::Extra;
use ws_runtime::config::{Config, TenantConfig};
use ws_runtime::request::{DEFAULT_GUEST, Guests};
use ws_wasm::Kind;

use crate::api::error::{ApiError, guest_param};

fn forbidden(param: &str, problem: impl Display) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "not_allowed", format!("{param}: {problem}"))
        .with_param(param)
}

/// Checks the `extra` that the client itself wrote. A profile is the operator's.
pub fn check_tenant(own: &Extra, tenant: &TenantConfig) -> Result<(), ApiError> {
    let lacks = |list: &Option<Vec<String>>, name: &str| {
        list.as_ref().is_some_and(|list| !list.iter().any(|allowed| allowed == name))
    };
    if let Some((key, _)) =
        own.keys().iter().find(|(key, is_set)| *is_set && lacks(&tenant.extra, key))
    {
        return Err(forbidden(&format!("extra.{key}"), "this tenant may not set it"));
    }
    for (kind, choices) in [
        (Kind::Controller, own.controller.as_ref().map_or(&[][..], |chain| &chain.0)),
        (Kind::Gate, own.gate.as_slice()),
        (Kind::MemoryPolicy, own.memory_policy.as_slice()),
    ] {
        let mut names = choices.iter().map(|choice| choice.name.as_str());
        if let Some(name) = names.find(|&name| name != DEFAULT_GUEST && lacks(&tenant.guests, name))
        {
            return Err(forbidden(guest_param(kind), format!("this tenant may not use `{name}`")));
        }
    }
    Ok(())
}

/// Whether a required guest uses activations, which the client must then leave alone.
pub fn guards_activations(guests: &Guests, tenant: Option<&TenantConfig>) -> bool {
    !tenant.is_some_and(|tenant| tenant.activations)
        && guests.required.iter().any(|required| required.guest.uses_activations())
}

/// Refuses whatever could change the activations that a required guest reads, or export them.
pub fn check_activations(extra: &Extra, guests: &Guests, config: &Config) -> Result<(), ApiError> {
    let refuse = |param, what: &str| {
        Err(forbidden(param, format!("{what}, and this server's required guests depend on them")))
    };
    for guest in
        guests.chosen().map(|chosen| &chosen.guest).filter(|guest| guest.uses_activations())
    {
        let what = format!("`{}` can read or change activations", guest.name());
        // The default guests are the operator's.
        if guest.name() != DEFAULT_GUEST {
            return refuse(guest_param(guest.kind()), &what);
        }
        if extra.record == Some(true) {
            return refuse("extra.record", &what);
        }
    }
    for (param, is_set) in
        [("extra.gate", extra.gate.is_some()), ("extra.hooks", extra.hooks.is_some())]
    {
        if is_set && config.hooks.adapter.is_some() {
            return refuse(param, "it decides what the adapter writes to activations");
        }
    }
    Ok(())
}

/// No guest sees the alternatives to a prompt's tokens, and a reply can be read from them.
pub fn check_scoring(alternatives: usize, guests: &Guests) -> Result<(), ApiError> {
    if alternatives == 0 || guests.required.is_empty() {
        return Ok(());
    }
    Err(forbidden("logprobs", "with `echo`, expected 0, because this server has required guests"))
}

/// Whether `/v1/activations` may answer.
pub fn check_export(are_guarded: bool, config: &Config) -> Result<(), ApiError> {
    let problem = match (config.server.activations, are_guarded) {
        (true, false) => return Ok(()),
        (true, true) => {
            "this server's required guests depend on activations, so they are not given out"
        }
        (false, _) => "this route is switched off by server.activations",
    };
    Err(ApiError::new(StatusCode::FORBIDDEN, "not_allowed", problem))
}
