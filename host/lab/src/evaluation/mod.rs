//! What `eval`, `fluency-guard` and `calibrate` measure, in this process and through the real
//! engine. `docs/evaluation.md` has the methods.

pub mod calibration;
pub mod fluency;
pub mod gains;
pub mod harness;
pub mod locomo;
mod parallel;
mod plan;
pub mod plot;
mod report;
mod statistics;
mod tasks;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ws_model::Checkpoint;
use ws_runtime::config::Config;
use ws_runtime::{ModelArgs, load};

use self::plan::{Plan, Seed};
pub use self::tasks::{Condition, Task};

/// The flags that the three commands share.
#[derive(clap::Args)]
pub struct CommonArgs {
    /// Where to write the JSON, the report and its plots [default: reports, in the data folder]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Changes to the built-in configs/eval_tasks.yaml
    #[arg(long, value_name = "FILE")]
    tasks: Option<PathBuf>,
    /// The seed that items are made from [default: 1]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    model: ModelArgs,
}

/// The plan, settings and model that an evaluation starts from.
pub struct Setup {
    plan: Plan,
    seed: Seed,
    config: Config,
    checkpoint: Checkpoint,
    /// A folder that exists.
    out: PathBuf,
}

impl Setup {
    /// Refuses a model that has no virtual KV to measure.
    pub fn with_virtual_kv(self) -> Result<Self> {
        match load::no_virtual_kv(&self.checkpoint.weights.spec) {
            Some(reason) => anyhow::bail!("there is no virtual KV to measure: {reason}"),
            None => Ok(self),
        }
    }
}

impl CommonArgs {
    /// Checks the plan, as `edit` leaves it, and the settings, and then opens the model.
    pub fn open(self, tuning: bool, edit: impl FnOnce(&mut Plan)) -> Result<Setup> {
        let mut plan = Plan::read(self.tasks.as_deref())?;
        edit(&mut plan);
        plan.validate()?;
        let seed = Seed { seed: self.seed.unwrap_or(plan.seed), tuning };

        let mut config = self.model.config()?;
        ensure!(config.hooks.enabled, "hooks.enabled is false, so there is nothing to measure");
        // Today's date in a prompt would make each day's results differ.
        config.model.harmony_date.get_or_insert_default();
        let out = self.out.unwrap_or_else(|| config.data_folder().join("reports"));
        std::fs::create_dir_all(&out)
            .with_context(|| format!("--out: cannot make the folder {}", out.display()))?;
        let checkpoint = load::open_checkpoint(&config.model)?;
        Ok(Setup { plan, seed, config, checkpoint, out })
    }
}
