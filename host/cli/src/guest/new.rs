//! `ws-host guest new`: writes a crate that carries its own copy of the SDK.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ws_wasm::Kind;

/// The flags of `guest new`.
#[derive(clap::Args)]
pub struct Args {
    /// The folder to make. Its last part is the guest's name
    #[arg(value_name = "NAME")]
    path: PathBuf,
    /// Which world the guest is of
    #[arg(long, default_value = "controller", value_parser = kind_parser())]
    kind: Kind,
}

fn kind_parser() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(Kind::ALL.map(Kind::name)).try_map(|name: String| {
        Kind::ALL.into_iter().find(|kind| kind.name() == name).ok_or("there is no such kind")
    })
}

/// Pairs each path in this repository with its content.
macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../", $path)))),*]
    };
}

/// These keep their paths under `vendor/`, because the SDK finds the WIT file by a relative path.
const VENDORED: &[(&str, &str)] = embed![
    "LICENSE",
    "wit/ws-host.wit",
    "guests/sdk/Cargo.toml",
    "guests/sdk/src/activations.rs",
    "guests/sdk/src/branches.rs",
    "guests/sdk/src/decode.rs",
    "guests/sdk/src/guest.rs",
    "guests/sdk/src/lib.rs",
    "guests/sdk/src/memory.rs",
    "guests/sdk/src/observe.rs",
    "guests/sdk/src/reply.rs",
    "guests/sdk/src/request.rs",
    "guests/sdk/src/testing/activations.rs",
    "guests/sdk/src/testing/branches.rs",
    "guests/sdk/src/testing/imports.rs",
    "guests/sdk/src/testing/latent.rs",
    "guests/sdk/src/testing/mod.rs",
    "guests/sdk/src/testing/model.rs",
    "guests/sdk/src/testing/reply.rs",
    "guests/sdk/src/testing/turn.rs",
    "guests/sdk/src/types.rs",
    "guests/sdk/src/vectors.rs",
    "guests/sdk/src/wasm/imports.rs",
    "guests/sdk/src/wasm/mod.rs",
    "guests/sdk/src/workspace.rs",
];

/// The dependency versions that the SDK is tested with. Cargo drops the entries that are not used.
const LOCK: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../guests/Cargo.lock"));

/// Makes the crate, and says what to do next.
pub fn run(Args { path, kind }: Args) -> Result<()> {
    let name = scaffold(&path, kind)?;
    let path = path.display();
    println!("Created the {kind} `{name}`. Edit {path}/src/lib.rs, and install it with:");
    println!("  ws-host guest build {path}");
    Ok(())
}

fn scaffold(path: &Path, kind: Kind) -> Result<String> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // A name must suit both cargo and the guests folder.
    let suits = |letter: char| letter.is_ascii_alphanumeric() || letter == '-' || letter == '_';
    ensure!(
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.len() <= 64
            && name.chars().all(suits),
        "expected a name of up to 64 letters, digits, `-` and `_` that starts with a letter, \
         found `{name}`"
    );
    ensure!(name.replace('_', "-") != "ws-guest", "`{name}` is the SDK's own name");
    ensure!(!path.exists(), "{} already exists", path.display());

    let source = match kind {
        Kind::Controller => include_str!("templates/controller.rs.in"),
        Kind::Gate => include_str!("templates/gate.rs.in"),
        Kind::MemoryPolicy => include_str!("templates/memory-policy.rs.in"),
    };
    let manifest = include_str!("templates/Cargo.toml.in").replace("{{name}}", &name);
    write(&path.join("Cargo.toml"), &manifest)?;
    write(&path.join("Cargo.lock"), LOCK)?;
    write(&path.join(".gitignore"), "/target/\n")?;
    write(&path.join("src/lib.rs"), source)?;
    for (file, text) in VENDORED {
        write(&path.join("vendor").join(file), text)?;
    }
    Ok(name)
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_copied(original: &Path, copy: &Path) {
        for entry in fs::read_dir(original).unwrap().map(Result::unwrap) {
            let copy = copy.join(entry.file_name());
            if entry.path().is_dir() {
                assert_copied(&entry.path(), &copy);
            } else {
                assert!(copy.is_file(), "{} is not in VENDORED", entry.path().display());
            }
        }
    }

    #[test]
    fn a_new_crate_holds_every_source_file_of_the_sdk() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("my-gate");
        assert_eq!(scaffold(&path, Kind::Gate).unwrap(), "my-gate");
        let sdk = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../guests/sdk/src");
        assert_copied(&sdk, &path.join("vendor/guests/sdk/src"));
    }

    #[test]
    fn a_bad_name_or_a_folder_in_the_way_is_refused_before_anything_is_written() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("taken")).unwrap();
        for name in ["2fast", "a b", "a\"b", "ws_guest", "taken"] {
            let path = folder.path().join(name);
            assert!(scaffold(&path, Kind::Controller).is_err(), "{name}");
            assert!(!path.join("Cargo.toml").exists(), "{name}");
        }
    }
}
