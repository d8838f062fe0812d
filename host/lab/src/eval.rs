//! `ws-host eval`: measures what recall gains.

use anyhow::Result;

use crate::evaluation::{CommonArgs, Condition, Task, gains, locomo};

const EXAMPLES: &str = "\
Examples:
  ws-host eval --out reports
  ws-host eval locomo conversation.json another.json
  ws-host eval --tuning -n 20 --only agent-loop --conditions no-memory,latent-recall";

/// The flags of `eval`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    benchmark: Option<Benchmark>,
    /// Items in each task [default: 100]
    #[arg(short, long)]
    n: Option<usize>,
    /// The tasks to run [default: all]
    #[arg(long, value_name = "TASK,TASK", value_delimiter = ',')]
    only: Vec<Task>,
    /// The conditions to run them under [default: all]
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',')]
    conditions: Vec<Condition>,
    /// Use the tuning items, to try changes without spending the held-out ones
    #[arg(long)]
    tuning: bool,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Subcommand)]
enum Benchmark {
    /// Score memory on LoCoMo's long conversations
    Locomo(locomo::Args),
}

/// Runs the tasks and writes the report.
pub fn run(args: Args) -> Result<()> {
    let Args { benchmark, n, only, conditions, tuning, common } = args;
    if let Some(Benchmark::Locomo(args)) = benchmark {
        return locomo::run(args);
    }
    let setup = common.open(tuning, |plan| {
        plan.eval.n = n.unwrap_or(plan.eval.n);
        if !only.is_empty() {
            plan.eval.tasks = only;
        }
        if !conditions.is_empty() {
            plan.eval.conditions = conditions;
        }
    })?;
    gains::run(&setup)
}
