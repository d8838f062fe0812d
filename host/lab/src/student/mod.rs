//! `ws-host student`: making and distilling the hybrid student.

mod distill;
mod export_bf16;
mod init;

use std::path::Path;

use anyhow::Result;
use indicatif::DecimalBytes;
use ws_model::Weights;
use ws_model::export::{self, Origin, Storage};

use crate::progress;

const EXAMPLES: &str = "\
Examples:
  ws-host student init --teacher openai/gpt-oss-20b --out student    Make an untrained student
  ws-host student distill --help                                     See how to train it
  ws-host serve --model student                                      Serve it like any other model
  ws-host student export-bf16 --model model.gguf --out model-bf16    Dequantise a model";

/// The subcommands of `student`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "a process makes one")]
enum Command {
    /// Write a model as a Hugging Face folder of BF16 safetensors
    #[command(name = "export-bf16")]
    ExportBf16(export_bf16::Args),
    /// Make an untrained student from a teacher
    Init(init::Args),
    /// Train a student to follow its teacher
    Distill(distill::Args),
}

/// Runs the subcommand.
pub fn run(args: Args) -> Result<()> {
    match args.command {
        Command::ExportBf16(args) => export_bf16::run(args),
        Command::Init(args) => init::run(args),
        Command::Distill(args) => distill::run(args),
    }
}

/// Writes a folder under a progress bar, and says so.
fn write(out: &Path, origin: &Origin, weights: &Weights, storage: Storage) -> Result<()> {
    let template = "writing {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
    let bar = progress::bar(template, 0)?;
    export::write_folder(out, origin, weights, storage, &|done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })?;
    let size = DecimalBytes(bar.position());
    drop(bar);
    let packed = storage == Storage::KeepMxfp4 && export::has_mxfp4_experts(weights);
    let types = if packed { "BF16 and MXFP4" } else { "BF16" };
    println!("wrote {}: {size} of {types}", out.display());
    Ok(())
}
