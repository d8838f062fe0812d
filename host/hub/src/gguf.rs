//! Picking and fetching one quantisation from a repository of GGUF files.

use std::fs;
use std::path::{Path, PathBuf};

use ws_core::files::GgufPart;
use ws_core::files::hf_folder::{CONFIG, INDEX, WEIGHTS};
use ws_core::{Error, Result};

use super::cache::Cache;
use super::download::Download;
use super::has_files;
use super::settings::Settings;
use super::source::Source;

const DEFAULT_QUANT: &str = "Q4_K_M";
/// The most files that an error lists.
const LISTED: usize = 40;

/// The model's first file, if the cache has all of them. The choice is made among the repository's
/// files where those are known, so that it does not depend on what was fetched before.
pub(super) fn cached(cache: &Cache, source: Source<'_>) -> Option<PathBuf> {
    let commit = cache.commit_of(source.revision)?;
    let snapshot = cache.snapshot(&commit);
    let first = match cache.listing(&commit) {
        Some(names) if source.quant.is_none() && has_safetensors(&names) => return None,
        Some(names) => choose(&names, source.quant)?.to_owned(),
        None => matching(&names_in(&snapshot), source.quant.unwrap_or(DEFAULT_QUANT))?.to_owned(),
    };
    has_files(&snapshot, parts(&first)).then(|| snapshot.join(&first))
}

fn has_safetensors(names: &[String]) -> bool {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    has(CONFIG) && (has(WEIGHTS) || has(INDEX))
}

fn names_in(snapshot: &Path) -> Vec<String> {
    let list = |folder: &Path| -> Vec<String> {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    };
    // Large quantisations usually have a folder each.
    let mut names = list(snapshot);
    for folder in names.clone() {
        let inner = list(&snapshot.join(&folder));
        names.extend(inner.iter().map(|name| format!("{folder}/{name}")));
    }
    names
}

/// Fetches all of the model's files, and returns the first.
pub(super) fn download(settings: &Settings, source: Source<'_>) -> Result<PathBuf> {
    let (download, names) = Download::list(settings, source)?;
    let Some(first) = choose(&names, source.quant) else {
        let quant = source.quant.unwrap_or(DEFAULT_QUANT);
        let found: Vec<&str> = models(&names).take(LISTED).collect();
        let found = if found.is_empty() { "none".to_owned() } else { found.join(", ") };
        let folder = if source.quant.is_none() { "no safetensors model and " } else { "" };
        let cause = format!(
            "no such path, and the hub has {folder}no {quant} file for it; its GGUF files: {found}"
        );
        return Err(Error::not_found(source.id, cause));
    };
    download.keep_listing(&names)?;
    for name in parts(first) {
        download.required(&name)?;
    }
    Ok(download.finish()?.join(first))
}

/// The first file of each language model. `mmproj` files hold vision encoders.
fn models(names: &[String]) -> impl Iterator<Item = &str> {
    names.iter().map(String::as_str).filter(|name| {
        name.ends_with(".gguf")
            && !name.contains("mmproj")
            && GgufPart::parse(name).is_none_or(|part| part.number == 1)
    })
}

/// Without a quantisation, a repository's only model is taken, whatever its type.
fn choose<'a>(names: &'a [String], quant: Option<&str>) -> Option<&'a str> {
    if quant.is_none() && models(names).count() == 1 {
        return models(names).next();
    }
    matching(names, quant.unwrap_or(DEFAULT_QUANT))
}

/// The shortest name that has `quant` as a whole word, so that `Q6_K` is not `Q6_K_L`, nor `F16`
/// `BF16`.
fn matching<'a>(names: &'a [String], quant: &str) -> Option<&'a str> {
    let quant = quant.to_ascii_lowercase();
    let matches = models(names).filter(|name| {
        let name = name.to_ascii_lowercase();
        name.match_indices(quant.as_str()).any(|(at, _)| {
            let rest = &name[at + quant.len()..];
            (at == 0 || name[..at].ends_with(['-', '.', '_', '/']))
                && (rest.is_empty() || rest.starts_with(['-', '.', '/']))
        })
    });
    matches.min_by_key(|&name| (name.len(), name))
}

fn parts(first: &str) -> Vec<String> {
    match GgufPart::parse(first) {
        Some(part) => (1..=part.count).map(|number| part.sibling(number)).collect(),
        None => vec![first.to_owned()],
    }
}
