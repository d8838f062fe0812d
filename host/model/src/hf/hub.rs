//! Models from the Hugging Face hub, through the cache that its other clients share.

use std::env;
use std::path::{Path, PathBuf};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, CacheRepo};
use indicatif::ProgressBar;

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
    let cache = Cache::new(cache_folder(id)?);
    let cached = cache.model(id.to_owned());
    let offline = variable("HF_HUB_OFFLINE").is_some_and(|value| {
        matches!(value.to_ascii_lowercase().as_str(), "1" | "true" | "yes" | "on")
    });
    let usable = usable_snapshot(&cached);
    if let Some(folder) = &usable
        && (offline || folder.join(TOKENIZER_CONFIG).exists())
    {
        return Ok(folder.clone());
    }
    if offline {
        let cache = cache.path().display();
        let cause =
            format!("no such path, the cache in {cache} lacks it, and HF_HUB_OFFLINE is set");
        return Err(Error::not_found(id, cause));
    }
    Download::new(id, cache).and_then(|download| download.snapshot()).or_else(|error| {
        let Some(folder) = usable else { return Err(error) };
        tracing::warn!(%error, "using the cached model, which lacks {TOKENIZER_CONFIG}");
        Ok(folder)
    })
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn cache_folder(id: &str) -> Result<PathBuf> {
    let folder = |name: &str| variable(name).map(PathBuf::from);
    let user_cache = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = folder("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
    folder("HF_HUB_CACHE").or_else(|| Some(home?.join("hub"))).ok_or_else(|| {
        Error::not_found(id, "there is no home folder for the hub's cache; set HF_HOME")
    })
}

/// The cached revision's folder, if it has every file that loading cannot do without.
fn usable_snapshot(cached: &CacheRepo) -> Option<PathBuf> {
    let folder = cached.get(CONFIG)?.parent().map(Path::to_path_buf)?;
    let weights = shards::file_names(&folder).ok()?;
    let complete =
        folder.join(TOKENIZER).exists() && weights.iter().all(|name| folder.join(name).exists());
    complete.then_some(folder)
}

struct Download<'a> {
    id: &'a str,
    cached: CacheRepo,
    remote: ApiRepo,
}

impl<'a> Download<'a> {
    fn new(id: &'a str, cache: Cache) -> Result<Self> {
        let cached = cache.model(id.to_owned());
        let mut builder = ApiBuilder::from_cache(cache).with_retries(3);
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
        }
        if let Some(token) = variable("HF_TOKEN") {
            builder = builder.with_token(Some(token));
        }
        let api = builder.build().map_err(|cause| Error::not_found(id, cause))?;
        Ok(Self { id, cached, remote: api.model(id.to_owned()) })
    }

    fn snapshot(&self) -> Result<PathBuf> {
        // If the hub has moved on from a partly cached revision, one pass leaves files in both.
        for _ in 0..2 {
            self.missing_files()?;
            if let Some(folder) = usable_snapshot(&self.cached) {
                return Ok(folder);
            }
        }
        Err(Error::not_found(self.id, "its files changed on the hub during the download"))
    }

    /// Optional files come first, so that an interrupted download never looks complete.
    fn missing_files(&self) -> Result<()> {
        // A model that cannot be run is refused before its weights are fetched.
        describe::blueprint(&Fields::from_json(&self.required(CONFIG)?)?)?;
        for name in [GENERATION_CONFIG, CHAT_TEMPLATE, TOKENIZER_CONFIG] {
            self.optional(name)?;
        }
        self.required(TOKENIZER)?;
        if self.optional(WEIGHTS)?.is_none() {
            for name in shards::indexed_names(&self.required(INDEX)?)? {
                self.required(&name)?;
            }
        }
        Ok(())
    }

    fn required(&self, name: &str) -> Result<PathBuf> {
        let absent =
            || Error::not_found(self.id, format!("no such path, and the hub has no {name} for it"));
        self.optional(name)?.ok_or_else(absent)
    }

    /// None if the repository has no such file.
    fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        loop {
            if let Some(path) = self.cached.get(name) {
                return Ok(Some(path));
            }
            let outcome = if name.ends_with(".safetensors") {
                tracing::info!(model = self.id, file = name, "downloading");
                self.remote.download_with_progress(name, ProgressBar::new(0))
            } else {
                self.remote.download_with_progress(name, ())
            };
            match outcome {
                Ok(path) => return Ok(Some(path)),
                // The attempt has already waited some seconds for the lock.
                Err(ApiError::LockAcquisition(_)) => {
                    tracing::info!(file = name, "waiting for another process's download");
                }
                Err(error) if status(&error) == Some(404) => return Ok(None),
                Err(error) => return Err(self.failure(name, &error)),
            }
        }
    }

    fn failure(&self, name: &str, error: &ApiError) -> Error {
        let id = self.id;
        let advice = match (error, status(error)) {
            (_, Some(401 | 403)) => "; check the id, and set HF_TOKEN for a gated model".to_owned(),
            (ApiError::MissingHeader(_), _) => {
                format!(
                    "; this endpoint omits the hub's headers, so fill the cache with `hf download {id}`"
                )
            }
            _ => String::new(),
        };
        Error::not_found(
            id,
            format!("no such path, and downloading {name} from the hub failed: {error}{advice}"),
        )
    }
}

fn status(error: &ApiError) -> Option<u16> {
    let ApiError::RequestError(error) = error else { return None };
    match **error {
        ureq::Error::Status(status, _) => Some(status),
        ureq::Error::Transport(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_and_a_name_make_a_hub_id() {
        assert!(is_hub_id("HuggingFaceTB/SmolLM2-360M-Instruct"));
        for path in
            ["model", "./model", "../model", "/model", "a/b/c", "models/tiny.gguf", "a/", "~/a"]
        {
            assert!(!is_hub_id(path), "{path}");
        }
    }
}
