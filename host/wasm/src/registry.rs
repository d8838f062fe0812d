//! The guests that requests can name. A file in the folder overrides a built-in.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use ws_core::lock;

use crate::files::{check_asset_name, check_name};
use crate::folder::Folder;
use crate::program::Program;
use crate::saes::{SaeCache, Saes};
use crate::{Error, Guest, Kind, Limits, assets, builtin};

/// Where a guest comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    /// The binary.
    BuiltIn,
    /// The guests folder.
    File,
}

/// One row of `/v1/guests`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GuestStatus {
    /// The name that requests use.
    pub name: String,
    /// None if no version of the file has loaded.
    pub kind: Option<Kind>,
    /// The SHA-256 of the version that new requests get, if there is one.
    pub sha256: Option<String>,
    /// The SHA-256 of the assets that new requests get, if there are any.
    pub assets_sha256: Option<String>,
    /// Where it comes from.
    pub source: Source,
    /// Why the file or the assets now in the folder are not the ones in use.
    pub error: Option<String>,
}

/// Finds guests by name, and loads new versions of them.
pub struct Registry {
    /// Held only to clone or replace the pointer, so that no request waits for a compilation.
    current: Mutex<Arc<Folder>>,
    /// Held for the whole of a change.
    changing: Mutex<()>,
    saes: Arc<SaeCache>,
}

impl Registry {
    /// Loads the guests in `dir`, which need not exist. Files that fail show in [`Self::list`].
    pub fn open(dir: impl Into<PathBuf>, limits: Limits) -> Arc<Self> {
        builtin::warm_up();
        let mut folder = Folder::new(dir.into(), limits);
        folder.scan();
        Arc::new(Self {
            current: Mutex::new(Arc::new(folder)),
            changing: Mutex::new(()),
            saes: Arc::default(),
        })
    }

    pub(crate) fn folder(&self) -> Arc<Folder> {
        lock(&self.current).clone()
    }

    /// Applies `edit` to a copy, scans it, and swaps it in.
    fn change<T>(&self, edit: impl FnOnce(&mut Folder) -> T) -> T {
        let _changing = lock(&self.changing);
        let before = self.folder();
        let mut folder = Folder::clone(&before);
        let result = edit(&mut folder);
        folder.scan();
        *lock(&self.current) = Arc::new(folder);
        result
    }

    /// The guests folder.
    pub fn dir(&self) -> PathBuf {
        self.folder().dir.clone()
    }

    /// The limits that new requests get.
    pub fn limits(&self) -> Limits {
        self.folder().limits
    }

    /// Loads what has changed in the folder. It blocks while it compiles.
    pub fn rescan(&self) {
        self.change(|_| ());
    }

    /// Moves to another folder or other limits, and rescans. It blocks while it compiles.
    pub fn reconfigure(&self, dir: impl Into<PathBuf>, limits: Limits) {
        self.change(|folder| folder.reconfigure(dir.into(), limits));
    }

    /// Every guest that can be named and every file that failed, by kind and name.
    pub fn list(&self) -> Vec<GuestStatus> {
        let folder = self.folder();
        let built_in = builtin::all()
            .filter(|(name, program)| folder.program(program.kind, name).is_none())
            .map(|(name, program)| status(&folder, name, Some(program.as_ref()), Source::BuiltIn));
        let files = folder.programs();
        let files = files.map(|(name, program)| status(&folder, name, program, Source::File));
        let mut list: Vec<_> = built_in.chain(files).collect();
        list.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        list
    }

    /// The current version of a guest. It does not block.
    pub fn get(&self, kind: Kind, name: &str) -> Result<Arc<Guest>, Error> {
        check_name(name)?;
        let folder = self.folder();
        let unloaded = |error| Error::Invalid(format!("guest `{name}` did not load: {error}"));
        if let Some(error) = folder.load_error(name) {
            return Err(unloaded(error));
        }
        if let Some(program) = folder.program(kind, name).or_else(|| builtin::find(kind, name)) {
            let (program, limits) = (program.clone(), folder.limits);
            let assets = folder.assets(name).unwrap_or_default();
            let saes = Saes::new(folder.assets_path(name), self.saes.clone());
            return Ok(Arc::new(Guest { name: name.into(), program, assets, saes, limits }));
        }
        if let Some(error) = folder.file_error(name) {
            return Err(unloaded(error));
        }
        let known = self.list().into_iter().filter(|guest| guest.kind == Some(kind));
        let known = known.map(|guest| guest.name).collect();
        Err(Error::Unknown { kind, name: name.into(), known })
    }

    /// Validates a guest, writes it to the folder, and makes it live. It blocks while it compiles.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<GuestStatus, Error> {
        check_name(name)?;
        let program = Arc::new(Program::load(name, bytes, self.limits())?);
        self.change(|folder| {
            let path = folder.path(name);
            ws_core::files::write_atomically(&path, bytes, 0o644)
                .map_err(|error| Error::io(&path, &error))?;
            folder.insert(name, program.clone());
            Ok::<_, Error>(())
        })?;
        Ok(status(&self.folder(), name, Some(program.as_ref()), Source::File))
    }

    /// Removes a guest's file, which uncovers any built-in of that name. Its assets stay.
    pub fn delete(&self, name: &str) -> Result<(), Error> {
        check_name(name)?;
        self.change(|folder| {
            let path = folder.path(name);
            std::fs::remove_file(&path).map_err(|error| match error.kind() {
                ErrorKind::NotFound => Error::NoFile(name.into()),
                _ => Error::io(&path, &error),
            })
        })
    }

    /// Writes an asset of a guest, which need not exist yet, and makes it live.
    pub fn put_asset(&self, name: &str, asset: &str, bytes: &[u8]) -> Result<(), Error> {
        check_name(name).and(check_asset_name(asset))?;
        self.change(|folder| {
            let dir = folder.assets_path(name);
            let files = assets::list(&dir).map_err(Error::Host)?;
            let others = files.iter().filter(|file| file.0 != asset).map(|file| file.1.length);
            assets::check_size(others.chain([bytes.len() as u64]), folder.limits)
                .map_err(|cause| Error::Invalid(format!("the assets of `{name}`: {cause}")))?;
            let path = dir.join(asset);
            ws_core::files::write_atomically(&path, bytes, 0o644)
                .map_err(|error| Error::io(&path, &error))
        })
    }

    /// Removes an asset of a guest.
    pub fn delete_asset(&self, name: &str, asset: &str) -> Result<(), Error> {
        check_name(name).and(check_asset_name(asset))?;
        self.change(|folder| {
            let path = folder.assets_path(name).join(asset);
            std::fs::remove_file(&path).map_err(|error| match error.kind() {
                ErrorKind::NotFound => Error::NoAsset(name.into(), asset.into()),
                _ => Error::io(&path, &error),
            })
        })
    }

    /// One SHA-256 of the assets that new requests get for a guest, if there are any.
    pub fn assets_sha256(&self, name: &str) -> Option<String> {
        self.folder().assets(name)?.sha256().map(String::from)
    }
}

fn status(folder: &Folder, name: &str, program: Option<&Program>, source: Source) -> GuestStatus {
    let file_error = folder.file_error(name).filter(|_| source == Source::File);
    GuestStatus {
        name: name.into(),
        kind: program.map(|program| program.kind),
        sha256: program.map(|program| program.sha256.clone()),
        assets_sha256: folder.assets(name).and_then(|assets| assets.sha256().map(String::from)),
        source,
        error: file_error.or(folder.assets_error(name)).map(String::from),
    }
}
