//! `ws-host calibrate`: picks `recall.layers` for a model.

use anyhow::Result;

use crate::evaluation::{CommonArgs, calibration};

const EXAMPLES: &str = "\
Examples:
  ws-host calibrate --model model.gguf --out reports";

/// The flags of `calibrate`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Held-out items [default: 100]
    #[arg(short, long)]
    n: Option<usize>,
    /// Items that the layers are chosen on [default: 16]
    #[arg(long, value_name = "N")]
    tuning_items: Option<usize>,
    #[command(flatten)]
    common: CommonArgs,
}

/// Chooses the layers, and writes the report, which ends with the line for the config.
pub fn run(args: Args) -> Result<()> {
    let Args { n, tuning_items, common } = args;
    let setup = common.open(false, |plan| {
        plan.calibrate.held_out_items = n.unwrap_or(plan.calibrate.held_out_items);
        plan.calibrate.tuning_items = tuning_items.unwrap_or(plan.calibrate.tuning_items);
    })?;
    calibration::run(&setup.with_virtual_kv()?)
}
