//! `/v1/guests`. The middleware has checked the admin key before a change gets here.

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};
use ws_wasm::GuestStatus;

use super::admission::BudgetShare;
use super::error::ApiError;
use super::{Api, blocking, body};

const NAME: &str = "name";

/// `GET /v1/guests`.
pub(super) async fn list(State(api): State<Api>) -> Result<Json<Value>, ApiError> {
    let guests = blocking(move || Ok(api.app.guests.list())).await?;
    Ok(Json(json!({"object": "list", "data": guests})))
}

/// `PUT /v1/guests/NAME`, whose body is the guest's file.
pub(super) async fn put(
    State(api): State<Api>,
    name: Result<Path<String>, PathRejection>,
    file: Body,
) -> Result<Json<GuestStatus>, ApiError> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid(NAME, rejection))?;
    let (limit, time_limit) =
        (api.app.guests.limits().module_bytes(), api.app.config().server.body_timeout);
    let bytes = body::read(file, limit, time_limit, &mut BudgetShare::default()).await?;
    let status = blocking(move || api.app.guests.put(&name, &bytes).map_err(refusal)).await?;
    Ok(Json(status))
}

/// `DELETE /v1/guests/NAME`.
pub(super) async fn delete(
    State(api): State<Api>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid(NAME, rejection))?;
    let reply = json!({"name": name, "deleted": true});
    blocking(move || api.app.guests.delete(&name).map_err(refusal)).await?;
    Ok(Json(reply))
}

/// `PUT /v1/guests/NAME/assets/ASSET`, whose body is the file.
pub(super) async fn put_asset(
    State(api): State<Api>,
    names: Result<Path<(String, String)>, PathRejection>,
    file: Body,
) -> Result<Json<Value>, ApiError> {
    let Path((name, asset)) = names.map_err(|rejection| ApiError::invalid(NAME, rejection))?;
    let (limit, time_limit) =
        (api.app.guests.limits().assets_bytes(), api.app.config().server.body_timeout);
    let bytes = body::read(file, limit, time_limit, &mut BudgetShare::default()).await?;
    blocking(move || {
        api.app.guests.put_asset(&name, &asset, &bytes).map_err(refusal)?;
        let digest = api.app.guests.assets_sha256(&name);
        Ok(Json(json!({"name": name, "asset": asset, "assets_sha256": digest})))
    })
    .await
}

/// `DELETE /v1/guests/NAME/assets/ASSET`.
pub(super) async fn delete_asset(
    State(api): State<Api>,
    names: Result<Path<(String, String)>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path((name, asset)) = names.map_err(|rejection| ApiError::invalid(NAME, rejection))?;
    let reply = json!({"name": name, "asset": asset, "deleted": true});
    blocking(move || api.app.guests.delete_asset(&name, &asset).map_err(refusal)).await?;
    Ok(Json(reply))
}

fn refusal(error: ws_wasm::Error) -> ApiError {
    use ws_wasm::Error::{BadName, NoAsset, NoFile};
    let about_name = matches!(error, BadName(_) | NoFile(_) | NoAsset(..));
    ApiError::from_guest(error, if about_name { NAME } else { "body" })
}
