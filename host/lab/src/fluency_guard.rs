//! `ws-host fluency-guard`: fails if the workspace makes the model worse.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::evaluation::{CommonArgs, fluency};

const EXAMPLES: &str = "\
It exits with 1 if perplexity rises by more than 3%, or QA falls by more than 1 point.

Examples:
  ws-host fluency-guard --out reports
  ws-host fluency-guard --set hooks.adapter=adapter.safetensors";

/// The flags of `fluency-guard`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// QA items [default: 1000]
    #[arg(short, long)]
    n: Option<usize>,
    /// Tokens of prose to score [default: 10240]
    #[arg(long, value_name = "N")]
    tokens: Option<usize>,
    /// A UTF-8 text to score [default: built-in excerpts of two novels]
    #[arg(long, value_name = "FILE")]
    prose: Option<PathBuf>,
    /// Use the tuning items, to try changes without spending the held-out ones
    #[arg(long)]
    tuning: bool,
    #[command(flatten)]
    common: CommonArgs,
}

/// Scores each arm, writes the report, and fails past a limit.
pub fn run(args: Args) -> Result<()> {
    let Args { n, tokens, prose, tuning, common } = args;
    let read = |path: PathBuf| {
        std::fs::read_to_string(&path)
            .with_context(|| format!("--prose: cannot read {}", path.display()))
    };
    let prose = prose.map(read).transpose()?;
    let setup = common.open(tuning, |plan| {
        plan.fluency.qa_items = n.unwrap_or(plan.fluency.qa_items);
        plan.fluency.prose_tokens = tokens.unwrap_or(plan.fluency.prose_tokens);
    })?;
    fluency::run(&setup.with_virtual_kv()?, prose.as_deref().unwrap_or(fluency::PROSE))
}
