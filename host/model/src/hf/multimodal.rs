//! The language model inside a multimodal folder.

use ws_core::files::Fields;
use ws_core::{Family, Result};

/// What the tensors that serve images or sound begin with.
const OTHER_MEDIA: [&str; 7] = [
    "visual.",
    "vision_tower.",
    "vision_embedder.",
    "multi_modal_projector.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
];

/// The language model's configuration, if the folder is multimodal.
pub(super) fn text_config(config: &Fields) -> Result<Option<Fields>> {
    let model_type: &str = config.require("model_type")?;
    if Family::find(|traits| traits.multimodal_type == Some(model_type)).is_none() {
        return Ok(None);
    }
    let text = config.object("text_config")?;
    text.ok_or_else(|| config.invalid("text_config", "is missing")).map(Some)
}

/// A tensor's name in a folder of text alone; none if it serves images or sound.
pub(super) fn text_name(name: &str) -> Option<String> {
    // transformers has written both `language_model.model.` and `model.language_model.`.
    let inner = name.strip_prefix("model.").unwrap_or(name);
    let is_other = OTHER_MEDIA.iter().any(|&prefix| inner.starts_with(prefix));
    (!is_other).then(|| name.replacen("language_model.", "", 1))
}
