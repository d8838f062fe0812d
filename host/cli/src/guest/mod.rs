//! `ws-host guest`: writing guests. None of these commands loads a model.

mod build;
mod cargo;
mod check;
mod list;
mod new;
mod replay;

use anyhow::Result;

const EXAMPLES: &str = "\
Examples:
  ws-host guest new my-guest                           Make a crate in ./my-guest
  ws-host guest build my-guest --watch                 Install it now, and at every save
  ws-host guest replay reply.json --guest edited.wasm  See where another version decides otherwise";

/// The subcommands of `guest`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a Rust crate for a new guest
    New(new::Args),
    /// Build a guest's crate and install it in the guests folder
    Build(build::Args),
    /// Check that a file is a guest that this host can run
    Check(check::Args),
    /// List the built-in guests and those in the guests folder
    List(list::Args),
    /// Run a guest against a recorded request, and show the first decision that differs
    Replay(replay::Args),
}

/// Runs the subcommand.
pub fn run(args: Args) -> Result<()> {
    match args.command {
        Command::New(args) => new::run(args),
        Command::Build(args) => build::run(args),
        Command::Check(args) => check::run(args),
        Command::List(args) => list::run(args),
        Command::Replay(args) => replay::run(args),
    }
}
