//! A folder with a job file for the trainer, and the inputs that the file names.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;
use tempfile::TempDir;
use ws_core::Token;
use ws_model::Weights;
use ws_model::export::{self, Origin, Storage};

/// The version of the job format, which `python/ws_train/job.py` reads.
const VERSION: u32 = 1;

/// The type of frozen weights, and of products.
#[derive(Clone, Copy, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    Bf16,
}

/// Where a job runs. The trainer chooses what is not given.
#[derive(Serialize)]
pub struct Hardware {
    pub device: String,
    pub precision: Option<Precision>,
    pub memory_mib: Option<usize>,
}

/// A path as a job names it.
pub fn absolute(path: &Path) -> Result<String> {
    let whole = std::path::absolute(path)?;
    let text =
        whole.to_str().with_context(|| format!("{}: the path is not UTF-8", path.display()))?;
    Ok(text.to_owned())
}

/// If it is temporary, dropping it removes it.
pub struct JobFolder {
    path: PathBuf,
    _temporary: Option<TempDir>,
}

impl JobFolder {
    /// One under `TMPDIR`.
    pub fn temporary() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ws-host-job-").tempdir();
        let folder = folder.context("cannot make a temporary folder; set TMPDIR")?;
        Ok(Self { path: folder.path().to_owned(), _temporary: Some(folder) })
    }

    /// One that is kept. It must be new or empty.
    pub fn lasting(path: &Path) -> Result<Self> {
        export::check_vacant(path)?;
        fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self { path: path.to_owned(), _temporary: None })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A model's Hugging Face folder. A GGUF file is converted into one here.
    pub fn model(&self, name: &str, origin: &Origin, weights: &Weights) -> Result<String> {
        if let Some(folder) = origin.folder() {
            return absolute(folder);
        }
        let path = self.path.join(name);
        println!("converting the {name} for PyTorch, in {}", path.display());
        export::write_folder(&path, origin, weights, Storage::KeepMxfp4, &|_, _| {})?;
        Ok(name.to_owned())
    }

    /// Writes a stream of tokens, and returns its name in the job.
    pub fn tokens(&self, name: &'static str, tokens: &[Token]) -> Result<&'static str> {
        let path = self.path.join(name);
        let write = || -> io::Result<()> {
            let mut file = BufWriter::new(File::create(&path)?);
            tokens.iter().try_for_each(|token| file.write_all(&token.to_le_bytes()))?;
            file.flush()
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(name)
    }

    /// Writes the job file, and returns its path.
    pub fn job(&self, mut job: Value) -> Result<PathBuf> {
        job["version"] = VERSION.into();
        let path = self.path.join("job.json");
        fs::write(&path, format!("{job:#}\n"))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
