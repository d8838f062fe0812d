//! Models from the Hugging Face hub, through the cache that its other clients share.
//!
//! The `hf-hub` crate is not used, because it cannot keep this one's promises. Version 1.0 neither
//! resumes nor verifies a plain download, stores the body of a failed `GET` as the file, and waits
//! only ten seconds for another process. Version 0.5 needs headers on a ranged `GET` that some
//! mirrors send only for `HEAD`.

mod cache;
mod client;
mod download;
mod gguf;
#[cfg(test)]
mod mock;
mod settings;
mod source;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use ws_core::files::Fields;
use ws_core::files::hf_folder::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, INDEX, PROCESSOR_TEMPLATE, TOKENIZER,
    TOKENIZER_CONFIG, WEIGHTS, indexed_files, weight_files,
};
use ws_core::{Error, Result};

use self::cache::Cache;
use self::download::{Download, absent};
use self::settings::Settings;
use self::source::{Source, is_plain_path};

/// Whether a source has the form `owner/name[:quant][@revision]`.
pub fn is_hub_id(source: &str) -> bool {
    Source::parse(source).is_some()
}

/// Checks a model's `config.json`, so that one that cannot run is refused before its weights are
/// fetched.
pub type CheckConfig<'a> = &'a dyn Fn(&Fields) -> Result<()>;

/// The folder that holds a model, or its first GGUF file. The network is used only if the cache
/// lacks something.
pub fn fetch_model(id: &str, check: CheckConfig<'_>) -> Result<PathBuf> {
    model_path(&Settings::from_env(id)?, id, check)
}

/// A folder that holds these files of a hub repository, all from one revision. The network is used
/// only if the cache lacks one of them. A local folder is returned as it is.
pub fn fetch_files(id_or_folder: &str, names: &[&str]) -> Result<PathBuf> {
    if Path::new(id_or_folder).is_dir() {
        return Ok(id_or_folder.into());
    }
    if Source::parse(id_or_folder).is_none_or(|source| source.quant.is_some()) {
        let cause = "expected a folder or a hub id such as owner/name";
        return Err(Error::not_found(id_or_folder, cause));
    }
    files_folder(&Settings::from_env(id_or_folder)?, id_or_folder, names)
}

fn files_folder(settings: &Settings, id: &str, names: &[&str]) -> Result<PathBuf> {
    if names.is_empty() || !names.iter().all(|name| is_plain_path(name)) {
        let message = format!("expected the names of files inside {id}, found {names:?}");
        return Err(Error::Argument(message));
    }
    let source = parse(id)?;
    let cached = Cache::new(&settings.cache, source.id).snapshot_of(source.revision);
    if let Some(folder) = cached.filter(|folder| has_files(folder, names)) {
        return Ok(folder);
    }
    let download = Download::start(settings, source, names[0])?;
    let download = download.ok_or_else(|| absent(source.id, names[0]))?;
    for name in names {
        download.required(name)?;
    }
    download.finish()
}

fn model_path(settings: &Settings, id: &str, check: CheckConfig<'_>) -> Result<PathBuf> {
    let source = parse(id)?;
    let cache = Cache::new(&settings.cache, source.id);
    let cached = cache.snapshot_of(source.revision);
    let folder = cached.filter(|folder| source.quant.is_none() && is_loadable(folder));
    let Some(folder) = folder else {
        let file = gguf::cached(&cache, source);
        return file.map_or_else(|| download_model(settings, source, check), Ok);
    };
    if settings.offline || folder.join(TOKENIZER_CONFIG).exists() {
        return Ok(folder);
    }
    Ok(download_model(settings, source, check).unwrap_or_else(|error| {
        tracing::warn!(%error, "using the cached model, which lacks {TOKENIZER_CONFIG}");
        folder
    }))
}

fn parse(id: &str) -> Result<Source<'_>> {
    Source::parse(id).ok_or_else(|| Error::not_found(id, "expected a hub id such as owner/name"))
}

fn has_files(folder: &Path, names: impl IntoIterator<Item = impl AsRef<Path>>) -> bool {
    names.into_iter().all(|name| folder.join(name).exists())
}

/// Whether a folder has every file that loading cannot do without.
fn is_loadable(folder: &Path) -> bool {
    has_files(folder, [CONFIG, TOKENIZER])
        && weight_files(folder).is_ok_and(|names| has_files(folder, names))
}

/// Optional files come first, so that an interrupted download never looks complete.
fn download_model(
    settings: &Settings,
    source: Source<'_>,
    check: CheckConfig<'_>,
) -> Result<PathBuf> {
    if source.quant.is_some() {
        return gguf::download(settings, source);
    }
    let Some(download) = Download::start(settings, source, CONFIG)? else {
        return gguf::download(settings, source);
    };
    // Many repositories of GGUF files have a `config.json` too.
    if !download.exists(WEIGHTS)? && !download.exists(INDEX)? {
        return gguf::download(settings, source);
    }
    check(&Fields::from_json(&download.required(CONFIG)?)?)?;
    for name in [GENERATION_CONFIG, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, TOKENIZER_CONFIG] {
        download.optional(name)?;
    }
    download.required(TOKENIZER)?;
    if download.optional(WEIGHTS)?.is_none() {
        for name in indexed_files(&download.required(INDEX)?)? {
            download.required(&name)?;
        }
    }
    download.finish()
}

/// Whether a text is a hash of so many hexadecimal digits.
fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
