//! `ws-host student init`: an untrained student, straight from its teacher's files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ws_core::CacheKind;
use ws_model::{export, student};

const EXAMPLES: &str = "\
The student's layers repeat TPA, KDA, KDA, KDA. It keeps the teacher's embeddings, head, norms,
routers and experts, and in TPA layers the output projection and sinks. The rest is random, so it
writes nonsense until `student distill` has trained it.

Examples:
  ws-host student init --teacher HuggingFaceTB/SmolLM2-135M-Instruct --out student
  ws-host student init --teacher gpt-oss-20b-mxfp4.gguf --out student --seed 7";

/// The flags of `student init`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub id
    #[arg(long, value_name = "MODEL")]
    teacher: String,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Decides the random tensors
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

/// Makes the student and writes its folder.
pub fn run(args: Args) -> Result<()> {
    export::check_vacant(&args.out)?;
    let (teacher, origin) = export::open(&args.teacher)?;
    let weights = student::init(&teacher.weights, args.seed)
        .with_context(|| format!("--teacher {}", args.teacher))?;
    let kda = weights.spec.count_layers(CacheKind::State);
    let tpa = weights.layers.len() - kda;
    println!("made a student of {}: {tpa} TPA and {kda} KDA layers", teacher.name);
    super::write(&args.out, &origin, &weights)
}
