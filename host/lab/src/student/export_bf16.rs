//! `ws-host student export-bf16`: any checkpoint, as a BF16 folder that transformers loads.

use std::path::PathBuf;

use anyhow::Result;
use ws_model::export;

const EXAMPLES: &str = "\
The folder takes two bytes for each weight: 42 GB for gpt-oss-20b. `student init` does not need it.

Examples:
  ws-host student export-bf16 --model openai/gpt-oss-20b --out gpt-oss-20b-bf16
  ws-host student export-bf16 --model model.gguf --out model-bf16";

/// The flags of `student export-bf16`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub id
    #[arg(long)]
    model: String,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

/// Writes the folder.
pub fn run(args: Args) -> Result<()> {
    export::check_vacant(&args.out)?;
    let (checkpoint, origin) = export::open(&args.model)?;
    super::write(&args.out, &origin, &checkpoint.weights, export::Storage::Bf16)
}
