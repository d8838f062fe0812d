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
    /// What a query of a TPA layer sees
    #[arg(long, value_enum, default_value = "sliding")]
    tpa_attention: TpaAttention,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum TpaAttention {
    /// The last 128 tokens, so that the cache does not grow
    Sliding,
    /// Every token
    Full,
}

/// Makes the student and writes its folder.
pub fn run(args: Args) -> Result<()> {
    export::check_vacant(&args.out)?;
    let (teacher, origin) = export::open(&args.teacher)?;
    let mut weights = student::init(&teacher.weights, args.seed)
        .with_context(|| format!("--teacher {}", args.teacher))?;
    if args.tpa_attention == TpaAttention::Full {
        for cache in weights.spec.layers.iter_mut().filter(|cache| **cache == CacheKind::Window) {
            *cache = CacheKind::Full;
        }
    }
    let kda = weights.spec.count_layers(CacheKind::State);
    let tpa = weights.layers.len() - kda;
    println!("made a student of {}: {tpa} TPA and {kda} KDA layers", teacher.name);
    super::write(&args.out, &origin, &weights, export::Storage::KeepMxfp4)
}
