//! Runs cargo on a guest's crate.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const TARGET: &str = "wasm32-unknown-unknown";

/// A crate's compiled module.
pub struct Built {
    /// The package's name.
    pub name: String,
    /// The `.wasm` file in cargo's target folder.
    pub module: PathBuf,
}

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    id: String,
    name: String,
    manifest_path: PathBuf,
}

/// The message that cargo prints for each target that it has built.
#[derive(Deserialize)]
struct Artifact {
    package_id: String,
    filenames: Vec<PathBuf>,
}

/// Builds the crate in `folder`, a canonical path. The compiler's messages go to stderr.
pub fn build(folder: &Path) -> Result<Built> {
    let metadata = cargo(folder, &["metadata", "--no-deps", "--format-version=1"])?;
    let metadata: Metadata = serde_json::from_str(&metadata).context("cargo's metadata")?;
    let package = metadata
        .packages
        .into_iter()
        .find(|package| package.manifest_path.parent() == Some(folder))
        .with_context(|| {
            format!("expected a package in {}, found a workspace", folder.display())
        })?;

    let format = "--message-format=json-render-diagnostics";
    let messages = match cargo(folder, &["build", "--lib", "--release", "--target", TARGET, format])
    {
        Err(_) if lacks_target(folder) => bail!(
            "this Rust toolchain cannot build for {TARGET}. Add the target with\n  \
             rustup target add {TARGET}\nor, without rustup, put a toolchain that has it first on \
             PATH, such as conda-forge's `rust` with `rust-std-{TARGET}`"
        ),
        messages => messages?,
    };
    let module = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Artifact>(line).ok())
        .filter(|artifact| artifact.package_id == package.id)
        .flat_map(|artifact| artifact.filenames)
        .find(|file| file.extension().is_some_and(|extension| extension == "wasm"))
        .context(
            "cargo built no .wasm file; Cargo.toml needs `crate-type = [\"cdylib\"]` in [lib]",
        )?;
    Ok(Built { name: package.name, module })
}

/// Runs in the crate's folder, so that its toolchain file and cargo configuration apply.
fn cargo(folder: &Path, args: &[&str]) -> Result<String> {
    let output = Command::new("cargo")
        .args(args)
        .current_dir(folder)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run `cargo`; building a guest needs a Rust toolchain on PATH")?;
    ensure!(output.status.success(), "`cargo {}` failed", args[0]);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn lacks_target(folder: &Path) -> bool {
    Command::new(std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
        .args(["--print", "target-libdir", "--target", TARGET])
        .current_dir(folder)
        .output()
        .is_ok_and(|output| {
            let libraries = String::from_utf8_lossy(&output.stdout);
            output.status.success() && !Path::new(libraries.trim()).is_dir()
        })
}
