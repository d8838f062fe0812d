//! What a client is told about a request's guests, and what is kept from it.

use axum::http::StatusCode;
use serde_json::{Value, json};
use ws_runtime::request::SelectedGuest;

use crate::api::error::{ApiError, guest_param};
use crate::api::middleware::Caller;

/// How the SDK's `json_asset` begins its reason.
const ASSET_ERROR: &str = ": asset `";

/// A recording holds the guest's options and the assets that it read, and its decisions repeat
/// them. So a client may record only a guest that has nothing of the operator's.
pub fn check_recordable(chosen: &SelectedGuest, caller: &Caller) -> Result<(), ApiError> {
    let secret = match (chosen.guest.assets_sha256(), chosen.has_configured_options) {
        _ if caller.is_operator => return Ok(()),
        (Some(_), _) => "its assets",
        (None, true) => "options from the server's config",
        (None, false) => return Ok(()),
    };
    let (kind, name) = (chosen.guest.kind(), chosen.guest.name());
    let message = format!(
        "a recording of the {kind} `{name}` would hold {secret}; send server.admin_key in `X-Admin-Key`"
    );
    Err(ApiError::new(StatusCode::FORBIDDEN, "admin_key_required", message)
        .with_param("extra.record"))
}

/// A guest's refusal may quote the config's options, or an asset that did not parse. Then it goes
/// to the log and the operator alone.
pub fn redact_guest_error(chosen: &SelectedGuest, error: ApiError, caller: &Caller) -> ApiError {
    let (kind, name) = (chosen.guest.kind(), chosen.guest.name());
    let is_refusal = error.code() == "guest_refused"
        && error.message().starts_with(&format!("the {kind} guest `{name}`"));
    let is_secret = chosen.has_configured_options || error.message().contains(ASSET_ERROR);
    if caller.is_operator || !is_refusal || !is_secret {
        return error;
    }
    tracing::warn!(cause = error.message(), "a guest refused to start");
    let whose = if chosen.from_profile { "the profile's" } else { "the" };
    let message =
        format!("{whose} {kind} guest `{name}` refused to start; the server's log has its reason");
    ApiError::new(StatusCode::BAD_REQUEST, "guest_refused", message).with_param(guest_param(kind))
}

/// A guest's entry in the reply's `extra.guests`.
pub fn describe(SelectedGuest { guest, .. }: &SelectedGuest, is_required: bool) -> Value {
    let mut entry = json!({"kind": guest.kind(), "name": guest.name(), "sha256": guest.sha256(), "assets_sha256": guest.assets_sha256()});
    if is_required {
        entry["required"] = true.into();
    }
    entry
}
