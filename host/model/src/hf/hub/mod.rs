//! Models from the Hugging Face hub, through the cache that its other clients share.
//!
//! The `hf-hub` crate is not used. Version 0.4 reads a file's commit and ETag from a ranged `GET`,
//! and some mirrors send them only for `HEAD`; version 1.0 brings about 130 more crates. So this
//! asks as the Python client does: `HEAD` for what a file is, then `GET` for its bytes.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use self::cache::Cache;
use self::download::Download;
use self::settings::Settings;
use super::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS,
};
use super::{describe, is_plain_name, shards};
use crate::error::{Error, Result};
use crate::fields::Fields;

/// Whether a source has the form `owner/name`.
pub(crate) fn is_hub_id(source: &str) -> bool {
    source.split_once('/').is_some_and(|(owner, name)| {
        is_plain_name(owner) && is_plain_name(name) && !name.ends_with(".gguf")
    })
}

/// The folder that holds a model. The network is used only if the cache lacks something.
pub(crate) fn fetch(id: &str) -> Result<PathBuf> {
    model_folder(&Settings::from_env(id)?, id)
}

/// A folder that holds these files of a hub repository, all from one revision. The network is used
/// only if the cache lacks one of them. A local folder is returned as it is.
pub fn fetch_files(id_or_folder: &str, names: &[&str]) -> Result<PathBuf> {
    if Path::new(id_or_folder).is_dir() {
        return Ok(id_or_folder.into());
    }
    if !is_hub_id(id_or_folder) {
        let cause = "expected a folder or a hub id such as owner/name";
        return Err(Error::not_found(id_or_folder, cause));
    }
    files_folder(&Settings::from_env(id_or_folder)?, id_or_folder, names)
}

fn files_folder(settings: &Settings, id: &str, names: &[&str]) -> Result<PathBuf> {
    if names.is_empty() || !names.iter().all(|name| name.split('/').all(is_plain_name)) {
        let complaint = format!("expected the names of files inside {id}, found {names:?}");
        return Err(Error::Argument(complaint));
    }
    let cached = Cache::new(&settings.cache, id).main_snapshot();
    if let Some(folder) = cached.filter(|folder| holds(folder, names)) {
        return Ok(folder);
    }
    let download = Download::start(settings, id, names[0])?;
    for name in names {
        download.required(name)?;
    }
    download.finish()
}

fn model_folder(settings: &Settings, id: &str) -> Result<PathBuf> {
    let cached = Cache::new(&settings.cache, id).main_snapshot();
    match cached.filter(|folder| is_loadable(folder)) {
        None => download_model(settings, id),
        Some(folder) if settings.offline || folder.join(TOKENIZER_CONFIG).exists() => Ok(folder),
        Some(folder) => Ok(download_model(settings, id).unwrap_or_else(|error| {
            tracing::warn!(%error, "using the cached model, which lacks {TOKENIZER_CONFIG}");
            folder
        })),
    }
}

fn holds(folder: &Path, names: &[&str]) -> bool {
    names.iter().all(|name| folder.join(name).exists())
}

/// Whether a folder has every file that loading cannot do without.
fn is_loadable(folder: &Path) -> bool {
    holds(folder, &[CONFIG, TOKENIZER])
        && shards::file_names(folder)
            .is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
}

/// Optional files come first, so that an interrupted download never looks complete.
fn download_model(settings: &Settings, id: &str) -> Result<PathBuf> {
    let download = Download::start(settings, id, CONFIG)?;
    // A model that cannot be run is refused before its weights are fetched.
    describe::blueprint(&Fields::from_json(&download.required(CONFIG)?)?)?;
    for name in [GENERATION_CONFIG, CHAT_TEMPLATE, TOKENIZER_CONFIG] {
        download.optional(name)?;
    }
    download.required(TOKENIZER)?;
    if download.optional(WEIGHTS)?.is_none() {
        for name in shards::indexed_names(&download.required(INDEX)?)? {
            download.required(&name)?;
        }
    }
    download.finish()
}

/// Whether a text is a hash of so many hexadecimal digits.
fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
