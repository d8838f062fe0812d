//! `/v1/models`, and what a request's `model` means.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use ws_core::Lora;
use ws_runtime::Runtime;
use ws_runtime::config::Config;
use ws_runtime::config::extra::Extra;

use super::Api;
use super::error::ApiError;
use super::middleware::Caller;

/// What serves a request.
pub struct ServedModel {
    /// The name of the loaded model or the LoRA, with the profile if one was picked.
    pub name: String,
    /// The LoRA's name, if one was picked.
    pub lora: Option<String>,
    /// The profile; empty if there is none.
    pub profile: Extra,
}

/// The loaded model serves any name, unless there are LoRAs to mistake it for. One that ends in
/// `:PROFILE` picks that profile. A profile may be a guard, so on a server that has any, a suffix
/// that names none is refused; only the model's own names may have colons of their own.
pub fn resolve(
    asked: Option<&str>,
    loaded: &str,
    config: &Config,
) -> Result<ServedModel, ApiError> {
    let loras = &config.model.loras;
    let is_own = |name: &str| {
        name == loaded
            || config.model.aliases.iter().any(|alias| alias == name)
            || loras.contains_key(name)
    };
    let asked = asked.unwrap_or(loaded);
    let split = asked.rsplit_once(':').filter(|_| !is_own(asked));
    let base = split.map_or(asked, |(base, _)| base);
    if config.uses_loras() && !is_own(base) {
        let known: Vec<&String> = loras.keys().collect();
        let message = format!(
            "there is no model `{asked:.200}`; expected {loaded} or one of its LoRAs, {known:?}"
        );
        return Err(not_found(message));
    }
    let lora = loras.contains_key(base).then(|| base.to_owned());
    let name = lora.as_deref().unwrap_or(loaded).to_owned();
    let plain = ServedModel { name, lora, profile: Extra::default() };
    let Some((_, suffix)) = split else { return Ok(plain) };
    match config.profiles.get(suffix) {
        Some(profile) => Ok(ServedModel {
            name: format!("{}:{suffix}", plain.name),
            lora: plain.lora,
            profile: Extra::deserialize(profile).map_err(ApiError::internal)?,
        }),
        None if config.uses_profiles() || is_own(base) => {
            let known: Vec<&String> = config.profiles.keys().collect();
            let message = format!(
                "{loaded} has no profile `{suffix}`; its profiles are {known:?}, and any other name \
                 with a colon must be in model.aliases"
            );
            Err(not_found(message))
        }
        None => Ok(plain),
    }
}

/// A hub name without its `:QUANT` and `@REVISION`.
fn repository(source: &str) -> &str {
    source.split_once([':', '@']).map_or(source, |(id, _)| id)
}

fn not_found(message: String) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).with_param("model")
}

/// The current version of a configured LoRA. Why there is none is only logged, as it names paths.
pub(super) fn lora(runtime: &Runtime, name: &str) -> Result<Arc<Lora>, ApiError> {
    runtime.loras.get(name).ok_or_else(|| {
        let message = format!("the LoRA `{name}` has not loaded; see the server's log");
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "invalid_lora", message).with_param("model")
    })
}

fn describe(api: &Api, caller: &Caller, runtime: &Runtime, id: &str) -> Value {
    // Clients load a tokenizer from `root`. A path is of use only on this machine.
    let config = api.app.config();
    let source = config.model.checkpoint().0;
    let root = match std::path::Path::new(source).exists() {
        true if caller.is_operator => source,
        true => runtime.name.as_str(),
        false => repository(source),
    };
    let started = chrono::Utc::now() - api.app.uptime();
    let mut model = json!({
        "id": id,
        "object": "model",
        "created": started.timestamp(),
        "owned_by": "ws-host",
        "root": root,
        "max_model_len": runtime.engine.context_length(),
    });
    if resolve(Some(id), &runtime.name, &config).is_ok_and(|served| served.lora.is_some()) {
        model["parent"] = json!(runtime.name);
    }
    model
}

/// `GET /v1/models`.
pub(super) async fn list(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Value>, ApiError> {
    let (runtime, config) = (api.runtime()?, api.app.config());
    let profiles = config.profiles.keys().map(|profile| format!("{}:{profile}", runtime.name));
    let ids =
        std::iter::once(runtime.name.clone()).chain(config.model.aliases.clone()).chain(profiles);
    let ids = ids.chain(config.model.loras.keys().cloned());
    let data: Vec<Value> = ids.map(|id| describe(&api, &caller, &runtime, &id)).collect();
    Ok(Json(json!({"object": "list", "data": data})))
}

/// `GET /v1/models/ID`.
pub(super) async fn retrieve(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid("model", rejection))?;
    let runtime = api.runtime()?;
    let config = api.app.config();
    let served = resolve(Some(&id), &runtime.name, &config)?;
    let name = if config.model.aliases.contains(&id) { id } else { served.name };
    Ok(Json(describe(&api, &caller, &runtime, &name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(config: &Config, asked: &str) -> Option<String> {
        resolve(Some(asked), "tiny:1b", config).ok().map(|served| served.name)
    }

    #[test]
    fn a_hub_models_root_is_its_repository() {
        for source in ["a/b", "a/b:Q4_K_M", "a/b@refs/pr/1", "a/b:Q4_K_M@v2"] {
            assert_eq!(repository(source), "a/b");
        }
    }

    #[test]
    fn with_profiles_a_suffix_must_be_one_unless_the_whole_name_is_the_models() {
        let mut config = Config::default();
        config.profiles.insert("traced".into(), json!({"trace": true}));
        config.model.aliases = vec!["gpt-oss:20b".into(), "old:traced".into()];
        for asked in ["tiny:1b:traced", "other:traced", "gpt-oss:20b:traced"] {
            assert_eq!(name(&config, asked).as_deref(), Some("tiny:1b:traced"));
        }
        for asked in ["tiny:1b", "other", "gpt-oss:20b", "old:traced"] {
            assert_eq!(name(&config, asked).as_deref(), Some("tiny:1b"));
        }
        assert_eq!(name(&config, "other:tarced"), None);
    }

    #[test]
    fn without_profiles_only_a_suffix_on_the_models_own_name_is_refused() {
        assert_eq!(name(&Config::default(), "other:20b").as_deref(), Some("tiny:1b"));
        assert_eq!(name(&Config::default(), "tiny:1b:traced"), None);
    }
}
