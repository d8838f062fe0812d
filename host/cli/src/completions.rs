//! `ws-host completions`.

use std::io::Write;

use anyhow::Result;
use clap_complete::Shell;

/// Shown under `--help`.
pub const EXAMPLES: &str = "\
Examples:
  source <(ws-host completions bash)
  ws-host completions fish > ~/.config/fish/completions/ws-host.fish";

/// The flags of `completions`.
#[derive(clap::Args)]
pub struct Args {
    /// The shell to write for
    shell: Shell,
}

/// Prints the script.
pub fn run(args: Args, mut command: clap::Command) -> Result<()> {
    // Buffered, because the generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "ws-host", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
