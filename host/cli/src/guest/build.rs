//! `ws-host guest build`: compiles a crate, checks the module, and puts it in the guests folder.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use notify::{Event, RecursiveMode, Watcher};
use ws_runtime::ConfigArgs;
use ws_runtime::config::GuestsConfig;

use super::cargo::{self, Built};
use super::check::Module;

/// How long the sources must be left alone before a rebuild, because one save is several events.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// The flags of `guest build`.
#[derive(clap::Args)]
pub struct Args {
    /// The crate's folder. The guest takes the package's name
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Build and install again whenever a source file changes
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    settings: ConfigArgs,
}

/// Builds once, or until interrupted.
pub fn run(args: Args) -> Result<()> {
    let guests = args.settings.source()?.load()?.guests;
    ensure!(
        args.path.join("Cargo.toml").is_file(),
        "{} has no Cargo.toml; `ws-host guest new NAME` makes a crate",
        args.path.display()
    );
    let folder = args.path.canonicalize()?;
    if args.watch { watch(&folder, &guests) } else { install(&folder, &guests) }
}

fn install(folder: &Path, guests: &GuestsConfig) -> Result<()> {
    let Built { name, module } = cargo::build(folder)?;
    let module = Module::load(&module, guests.limits)?;

    let path = guests.folder().join(format!("{name}.wasm"));
    ws_core::files::write_atomically(&path, &module.bytes, 0o666)
        .with_context(|| format!("cannot write {}", path.display()))?;
    println!("Installed {}: {module}", path.display());
    Ok(())
}

fn watch(folder: &Path, guests: &GuestsConfig) -> Result<()> {
    let (sender, changes) = mpsc::channel();
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
        if event.is_ok_and(|event| changes_a_source(&event)) {
            sender.send(()).ok();
        }
    })?;
    // The watch is not recursive, because cargo writes its output under this folder.
    watcher.watch(folder, RecursiveMode::NonRecursive)?;
    watcher.watch(&folder.join("src"), RecursiveMode::Recursive).context("cannot watch src/")?;
    loop {
        if let Err(error) = install(folder, guests) {
            eprintln!("error: {error:#}; the installed guest is unchanged");
        }
        println!("Watching {} for changes.", folder.display());
        changes.recv().context("the file watcher stopped")?;
        while changes.recv_timeout(DEBOUNCE).is_ok() {}
    }
}

/// Ignores access events, because a build reads every source and would trigger itself.
fn changes_a_source(event: &Event) -> bool {
    let is_source =
        |path: &PathBuf| path.extension().is_some_and(|end| end == "rs" || end == "toml");
    !event.kind.is_access() && event.paths.iter().any(is_source)
}
