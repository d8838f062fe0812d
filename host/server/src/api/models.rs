//! `/v1/models`, and what a request's `model` means.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::ApiError;
use super::{Api, Extra};
use crate::runtime::Runtime;

/// What serves a request.
pub struct Served {
    /// The loaded model's name, with the profile if one was picked.
    pub name: String,
    /// That profile; empty if there is none.
    pub profile: Extra,
}

/// The loaded model serves any name. One that ends in `:PROFILE` picks that profile, which must
/// exist if the rest is the model's own name; other names have colons of their own.
pub fn resolve(
    asked: Option<&str>,
    loaded: &str,
    profiles: &BTreeMap<String, Value>,
) -> Result<Served, ApiError> {
    let asked = asked.filter(|asked| *asked != loaded).unwrap_or_default();
    let of_loaded = asked.strip_prefix(loaded).and_then(|rest| rest.strip_prefix(':'));
    let suffix = of_loaded.or(asked.rsplit_once(':').map(|(_, suffix)| suffix));
    match (suffix.and_then(|suffix| profiles.get_key_value(suffix)), of_loaded) {
        (Some((name, profile)), _) => Ok(Served {
            name: format!("{loaded}:{name}"),
            profile: Extra::deserialize(profile).map_err(ApiError::internal)?,
        }),
        (None, Some(unknown)) => {
            let known: Vec<&String> = profiles.keys().collect();
            let message =
                format!("{loaded} has no profile `{unknown}`; its profiles are {known:?}");
            Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
                .with_param("model"))
        }
        (None, None) => Ok(Served { name: loaded.into(), profile: Extra::default() }),
    }
}

fn describe(api: &Api, runtime: &Runtime, id: &str) -> Value {
    let started = chrono::Utc::now() - api.app.uptime();
    json!({
        "id": id,
        "object": "model",
        "created": started.timestamp(),
        "owned_by": "ws-host",
        "max_model_len": runtime.engine.context_length(),
    })
}

/// `GET /v1/models`.
pub(super) async fn list(State(api): State<Api>) -> Result<Json<Value>, ApiError> {
    let (runtime, config) = (api.runtime()?, api.app.config());
    let profiles = config.profiles.keys().map(|profile| format!("{}:{profile}", runtime.name));
    let ids = std::iter::once(runtime.name.clone()).chain(profiles);
    let data: Vec<Value> = ids.map(|id| describe(&api, &runtime, &id)).collect();
    Ok(Json(json!({"object": "list", "data": data})))
}

/// `GET /v1/models/ID`.
pub(super) async fn retrieve(
    State(api): State<Api>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid("model", rejection))?;
    let runtime = api.runtime()?;
    let served = resolve(Some(&id), &runtime.name, &api.app.config().profiles)?;
    Ok(Json(describe(&api, &runtime, &served.name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_is_served_but_an_unknown_profile_of_the_loaded_model() {
        let profiles = BTreeMap::from([("traced".to_owned(), json!({"trace": true}))]);
        let name = |asked| resolve(Some(asked), "tiny", &profiles).ok().map(|served| served.name);
        assert_eq!(name("tiny:traced").as_deref(), Some("tiny:traced"));
        assert_eq!(name("other:traced").as_deref(), Some("tiny:traced"));
        assert_eq!(name("other:20b").as_deref(), Some("tiny"));
        assert_eq!(name("tiny:20b"), None);
    }
}
