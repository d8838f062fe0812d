//! `ws-host guest replay`: runs guests against what they saw in a recorded request.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ws_runtime::ConfigArgs;
use ws_wasm::{Limits, Recording, Registry};

use super::check::{Module, read};

/// The flags of `guest replay`.
#[derive(clap::Args)]
pub struct Args {
    /// The saved reply to a request with "extra": {"record": true}, or one of its recordings
    file: PathBuf,
    /// Run this file in place of the recorded guest of its kind [default: each guest as installed]
    #[arg(long, value_name = "WASM")]
    guest: Option<PathBuf>,
    #[command(flatten)]
    settings: ConfigArgs,
}

/// Reports on each recording, and fails unless every asset and decision was the recorded one.
pub fn run(args: Args) -> Result<()> {
    let config = args.settings.source()?.load()?.guests;
    let limits = config.limits;
    let mut recordings =
        load(&args.file, limits).with_context(|| args.file.display().to_string())?;

    let module = args.guest.as_ref().map(|path| Module::load(path, limits)).transpose()?;
    if let Some(kind) = module.as_ref().map(|module| module.checked.kind) {
        recordings.retain(|recording| recording.kind == kind);
        ensure!(!recordings.is_empty(), "{} has no recording of a {kind}", args.file.display());
        if recordings.iter().any(|recording| recording.guest != recordings[0].guest) {
            // Cargo writes a package's `-` as `_`.
            let stem = args.guest.as_deref().and_then(Path::file_stem).unwrap_or_default();
            let name = stem.to_string_lossy().replace('_', "-");
            recordings.retain(|recording| recording.guest.replace('_', "-") == name);
            ensure!(
                !recordings.is_empty(),
                "the recorded chain has no guest named `{name}`; name the file after the one that it replaces"
            );
        }
    }
    let (registry, mut same) = (Registry::open(config.folder(), limits), true);
    for recording in &recordings {
        let guest = format!("{} `{}`", recording.kind, recording.guest);
        let code = module.as_ref().map(|module| module.bytes.as_slice());
        let outcome = registry.replay(recording, code).with_context(|| guest.clone())?;
        let code = if outcome.same_code { "the recorded code" } else { "changed code" };
        println!("{guest} ({code}): {outcome}");
        same &= outcome.matches();
    }
    ensure!(same, "the replay did not match the recording");
    Ok(())
}

fn load(path: &Path, limits: Limits) -> Result<Vec<Recording>> {
    // A reply holds several recordings, and may have been indented since.
    let limit = limits.recording_mib.saturating_mul(32 << 20);
    let json = String::from_utf8(read(path, limit, "32 times guests.limits.recording_mib")?)?;
    let recordings = Recording::parse(&json)?;
    ensure!(!recordings.is_empty(), "expected a recording, found none; the request ran no guest");
    Ok(recordings)
}
