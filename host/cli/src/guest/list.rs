//! `ws-host guest list`: what a server on the same settings would offer.

use anyhow::Result;
use ws_runtime::ConfigArgs;
use ws_wasm::{Kind, Registry, Source};

/// The flags of `guest list`.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: ConfigArgs,
}

/// Prints the built-ins and the folder's guests.
pub fn run(args: Args) -> Result<()> {
    let config = args.settings.source()?.load()?.guests;
    let guests = Registry::open(config.folder(), config.limits).list();
    if args.json {
        println!("{}", serde_json::to_string_pretty(&guests)?);
        return Ok(());
    }
    let width = guests.iter().map(|guest| guest.name.len()).fold(4, usize::max);
    let row = |kind: &str, name: &str, source: &str, sha256: &str| {
        println!("{kind:13}  {name:width$}  {source:8}  {sha256:.12}");
    };
    println!("Guests folder: {}\n", config.folder().display());
    row("KIND", "NAME", "SOURCE", "SHA-256");
    for guest in &guests {
        let source = if guest.source == Source::File { "file" } else { "built-in" };
        let sha256 = guest.sha256.as_deref().unwrap_or("-");
        row(guest.kind.map_or("-", Kind::name), &guest.name, source, sha256);
        if let Some(error) = &guest.error {
            println!("  error: {error}");
        }
    }
    Ok(())
}
