//! The SAEs in guests' assets folders. Each is read at first use, and again when its files change.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use walkdir::{DirEntry, WalkDir};
use ws_core::policy::Fault;
use ws_core::{Sae, lock};

use crate::assets;
use crate::files::{FileStamp, check_asset_name};

type Loaded = Option<(Vec<(String, FileStamp)>, Arc<Sae>)>;

/// By folder. Each has its own lock, so that a request waits only for the SAE that it names.
#[derive(Default)]
pub(crate) struct SaeCache(Mutex<HashMap<PathBuf, Arc<Mutex<Loaded>>>>);

impl SaeCache {
    fn load(&self, folder: PathBuf) -> Result<Arc<Sae>, String> {
        let mut all = lock(&self.0);
        all.retain(|folder, _| folder.is_dir());
        let entry = all.entry(folder.clone()).or_default().clone();
        drop(all);
        let (mut loaded, stamps) = (lock(&entry), assets::list(&folder)?);
        if let Some((_, sae)) = loaded.as_ref().filter(|(known, _)| *known == stamps) {
            return Ok(sae.clone());
        }
        *loaded = None;
        let sae = Arc::new(ws_model::sae::read(&folder).map_err(|error| error.to_string())?);
        Ok(loaded.insert((stamps, sae)).1.clone())
    }
}

/// One guest's SAEs, and the versions of them that a request has opened.
#[derive(Clone)]
pub(crate) struct Saes {
    assets: PathBuf,
    cache: Arc<SaeCache>,
    /// Shared with the copies of the guest that a rewind or a fork makes.
    open: Arc<Mutex<HashMap<String, Arc<Sae>>>>,
}

impl Saes {
    pub fn new(assets: PathBuf, cache: Arc<SaeCache>) -> Self {
        Self { assets, cache, open: Arc::default() }
    }

    /// The same, with none open.
    pub fn for_request(&self) -> Self {
        Self::new(self.assets.clone(), self.cache.clone())
    }

    /// `name` may have several parts, as in `smol/layers.3.mlp`. An error does not say where the
    /// guests folder is, since a client may read it.
    pub fn open(&self, name: &str, hidden: usize) -> Result<Arc<Sae>, String> {
        if let Some(sae) = lock(&self.open).get(name) {
            return Ok(sae.clone());
        }
        name.split('/').try_for_each(check_asset_name).map_err(|error| error.to_string())?;
        let folder = self.assets.join(name);
        if !folder.is_dir() {
            return Err(format!("this guest's assets have no folder `{name}`"));
        }
        let prefix = format!("{}/", self.assets.display());
        let sae = self.cache.load(folder).map_err(|error| error.replace(&prefix, ""))?;
        if sae.hidden_size() != hidden {
            return Err(format!(
                "{name}: expected an SAE of width {hidden}, found {}",
                sae.hidden_size()
            ));
        }
        lock(&self.open).insert(name.into(), sae.clone());
        Ok(sae)
    }

    /// The name, length and time of change of each file that could be part of one.
    pub fn files(&self) -> Vec<String> {
        let walk = WalkDir::new(&self.assets).min_depth(2).follow_links(true).sort_by_file_name();
        let describe = |entry: DirEntry| {
            let file = entry.metadata().ok().filter(|metadata| metadata.is_file())?;
            let name = entry.path().strip_prefix(&self.assets).ok()?.display();
            Some(format!("{name} {} {}.{:09}", file.len(), file.mtime(), file.mtime_nsec()))
        };
        walk.into_iter().flatten().filter_map(describe).collect()
    }

    pub fn get(&self, import: &str, name: &str) -> Result<Arc<Sae>, Fault> {
        let sae = lock(&self.open).get(name).cloned();
        sae.ok_or_else(|| Fault(format!("{import}: call `open-sae` for `{name:.128}` first")))
    }
}
