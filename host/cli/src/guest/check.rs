//! `ws-host guest check`: loads a file as a server would.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use ws_runtime::ConfigArgs;
use ws_wasm::{Checked, Limits};

/// The flags of `guest check`.
#[derive(clap::Args)]
pub struct Args {
    /// A component, or a module from `cargo build`
    file: PathBuf,
    #[command(flatten)]
    settings: ConfigArgs,
}

/// Describes the guest, or fails with the reason that a server would give.
pub fn run(args: Args) -> Result<()> {
    let limits = args.settings.source()?.load()?.guests.limits;
    let module = Module::load(&args.file, limits)?;
    println!("{}: {module}", args.file.display());
    for import in &module.checked.imports {
        println!("  imports {import}");
    }
    Ok(())
}

/// A file that compiles, links and instantiates as a guest.
pub struct Module {
    pub bytes: Vec<u8>,
    pub checked: Checked,
}

impl Module {
    /// Reads and checks a file.
    pub fn load(path: &Path, limits: Limits) -> Result<Self> {
        let load = || -> Result<Self> {
            let bytes = read(path, limits.module_bytes() as u64, "guests.limits.module_mib")?;
            let checked = ws_wasm::check(&bytes, limits)?;
            Ok(Self { bytes, checked })
        };
        load().with_context(|| path.display().to_string())
    }
}

impl fmt::Display for Module {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Checked { kind, sha256, .. } = &self.checked;
        write!(formatter, "a {kind} of {} KiB, SHA-256 {sha256}", self.bytes.len().div_ceil(1024))
    }
}

/// Reads a regular file of at most `limit` bytes. `setting` is where that limit comes from.
pub fn read(path: &Path, limit: u64, setting: &str) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "expected a regular file");
    let found = metadata.len();
    ensure!(found <= limit, "expected at most {limit} bytes ({setting}), found {found}");
    Ok(fs::read(path)?)
}
