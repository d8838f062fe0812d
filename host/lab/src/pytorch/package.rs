//! The Python package `ws_train`, which the binary carries.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use ws_core::files::write_atomically;
use ws_model::student::MODEL_CODE;

macro_rules! embedded {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../../python/ws_train/", $name)))),*]
    };
}

/// The files other than [`MODEL_CODE`].
const TRAINER_CODE: &[(&str, &str)] = embedded![
    "__init__.py",
    "__main__.py",
    "adapter/__init__.py",
    "adapter/attention.py",
    "adapter/checkpoint.py",
    "adapter/corpus.py",
    "adapter/hooked.py",
    "adapter/job.py",
    "adapter/parameters.py",
    "adapter/sampler.py",
    "adapter/session.py",
    "adapter/trainer.py",
    "adapter/workspace.py",
    "distill/__init__.py",
    "distill/checkpoint.py",
    "distill/distiller.py",
    "distill/export.py",
    "distill/job.py",
    "distill/log.py",
    "distill/loss.py",
    "distill/memory.py",
    "distill/models.py",
    "distill/optimiser.py",
    "distill/parallel.py",
    "distill/passages.py",
    "distill/samples.py",
    "distill/session.py",
    "distill/transplant.py",
    "events.py",
    "files.py",
    "head.py",
    "job.py",
    "model/__init__.py",
    "network.py",
    "rng.py",
    "world.py",
];

/// Each file's path in the package, and its text.
fn files() -> impl Iterator<Item = (String, &'static str)> {
    let trainer = TRAINER_CODE.iter().map(|&(name, text)| (name.to_owned(), text));
    trainer.chain(MODEL_CODE.iter().map(|&(name, text)| (format!("model/{name}"), text)))
}

/// Writes whatever `root/ws_train` lacks.
pub fn write(root: &Path) -> Result<()> {
    for (name, text) in files() {
        let path = root.join("ws_train").join(name);
        if !fs::read(&path).is_ok_and(|found| found == text.as_bytes()) {
            write_atomically(&path, text.as_bytes(), 0o666)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}

/// A folder of the user's cache that holds the package. Each version of the code has its own.
pub fn cached() -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache =
        cache.context("there is no home folder for the trainer's code; set XDG_CACHE_HOME")?;
    let mut digest = Sha256::new();
    for (name, text) in files() {
        digest.update(name.as_bytes());
        digest.update(text.as_bytes());
    }
    let version: String =
        digest.finalize().iter().take(8).map(|byte| format!("{byte:02x}")).collect();
    let root = cache.join("ws-host/python").join(version);
    write(&root)?;
    Ok(root)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_module_of_the_package_is_embedded() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python/ws_train");
        let (mut folders, mut found) = (vec![root.clone()], BTreeSet::new());
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                } else if path.extension().is_some_and(|extension| extension == "py") {
                    found.insert(path.strip_prefix(&root).unwrap().display().to_string());
                }
            }
        }
        assert_eq!(files().map(|(name, _)| name).collect::<BTreeSet<_>>(), found);
    }
}
