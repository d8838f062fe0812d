//! Paths as people write them.

use std::path::{Path, PathBuf};

use serde_json::Value;

/// The platform's data folder for this program.
pub(super) fn platform_data() -> PathBuf {
    dirs::data_dir().map_or_else(|| ".ws-host".into(), |data| data.join("ws-host"))
}

/// Expands a leading `~`, and takes a relative path from `base`.
pub(super) fn resolve(path: &Path, base: &Path) -> PathBuf {
    base.join(ws_core::files::expand_home(path))
}

/// Resolves every path in a tree of settings.
pub(super) fn resolve_all(settings: &mut Value, base: &Path) {
    let resolved = |path: &str| resolve(Path::new(path), base).to_string_lossy().into_owned();
    for pointer in ["/guests/dir", "/hooks/adapter", "/memory/path"] {
        if let Some(Value::String(path)) = settings.pointer_mut(pointer) {
            *path = resolved(path);
        }
    }
    if let Some(Value::Object(loras)) = settings.pointer_mut("/model/loras") {
        for folder in loras.values_mut() {
            if let Value::String(path) = folder {
                *path = resolved(path);
            }
        }
    }
    for pointer in ["/model/source", "/memory/embedder", "/memory/reranker"] {
        if let Some(Value::String(source)) = settings.pointer_mut(pointer)
            && !is_hub_id(source, base)
            && (pointer, source.as_str()) != ("/memory/reranker", ws_memory::Settings::NO_RERANKER)
        {
            *source = resolved(source);
        }
    }
}

/// Whether a model's source has the form `NAME` or `OWNER/NAME`, perhaps with a quantisation or a
/// revision, and is nothing on disk.
fn is_hub_id(source: &str, base: &Path) -> bool {
    let id = source.split_once([':', '@']).map_or(source, |(id, _)| id);
    let is_path = source.starts_with(['.', '~', '/'])
        || id.ends_with(".gguf")
        || id.matches('/').count() > 1
        || (!source.is_empty() && base.join(source).exists());
    !is_path
}
