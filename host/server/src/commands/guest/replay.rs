//! `ws-host guest replay`: runs guests against what they saw in a recorded request.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ws_wasm::{Limits, Recording, Registry, Replay, Verdict};

use super::check::{Module, read};
use crate::cli::ConfigArgs;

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

/// Reports on each recording, and fails unless every decision was the recorded one.
pub fn run(args: Args) -> Result<()> {
    let config = args.settings.source()?.load()?.guests;
    let limits = config.limits;
    let mut recordings =
        load(&args.file, limits).with_context(|| args.file.display().to_string())?;

    let same = if let Some(path) = &args.guest {
        let module = Module::load(path, limits)?;
        let kind = module.checked.kind;
        recordings.retain(|recording| recording.kind == kind);
        ensure!(!recordings.is_empty(), "{} has no recording of a {kind}", args.file.display());
        report(&recordings, |recording| ws_wasm::replay(recording, &module.bytes, limits))?
    } else {
        let registry = Registry::open(config.folder(), limits);
        report(&recordings, |recording| {
            registry.get(recording.kind, &recording.guest)?.replay(recording)
        })?
    };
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

/// Prints how each replay went, and returns whether all matched.
fn report(
    recordings: &[Recording],
    replay: impl Fn(&Recording) -> Result<Replay, ws_wasm::Error>,
) -> Result<bool> {
    let mut same = true;
    for recording in recordings {
        let guest = format!("{} `{}`", recording.kind, recording.guest);
        let outcome = replay(recording).with_context(|| guest.clone())?;
        let code = if outcome.same_code { "the recorded code" } else { "changed code" };
        println!("{guest} ({code}): {outcome}");
        same &= outcome.verdict == Verdict::Same;
    }
    Ok(same)
}
