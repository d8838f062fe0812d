//! `eval`: what recall gains on long tasks, beside its controls.

mod results;
mod trial;

use anyhow::{Context, Result};
use clap::ValueEnum;
use ws_runtime::recall::Memories;

use self::results::{Results, TaskResult};
use self::trial::{TaskRunner, Trial};
use super::harness::Harness;
use super::tasks::facts::small_talk;
use super::tasks::item::Item;
use super::tasks::{Condition, Task};
use super::{Setup, parallel};
use crate::progress;

/// About the most that an item's distractors, tools and replies take beside its small talk.
const ITEM_TOKENS: usize = 2048;

/// Those of `chosen`, once each and in their usual order.
fn in_order<T: ValueEnum + Copy + PartialEq>(chosen: &[T]) -> Vec<T> {
    T::value_variants().iter().copied().filter(|each| chosen.contains(each)).collect()
}

/// Runs the plan's tasks under its conditions, and publishes the report.
pub fn run(setup: &Setup) -> Result<()> {
    let plan = &setup.plan.eval;
    let scratch = tempfile::tempdir().context("cannot make a folder for the store")?;
    let settings = ws_memory::Settings { url: None, ..setup.config.memory.clone() };
    let memories = Memories::new(scratch.path().join("memory.db"), settings);
    let conditions = in_order(&plan.conditions);
    let talk = small_talk(&setup.checkpoint.tokenizer, plan.window_tokens)?;
    let make = |task: Task| {
        let item = |n| task.item(&mut setup.seed.item(&task.name(), n), plan.distractors, &talk);
        (task, (0..plan.n).map(item).collect::<Vec<_>>(), Vec::new())
    };
    let mut tasks: Vec<_> = in_order(&plan.tasks).into_iter().map(make).collect();

    // The window is an engine setting. The engines run one after the other, because two may not fit
    // on the device.
    let mut run_info = None;
    for window in [Some(plan.window_tokens), None] {
        let due = |task: Task| -> Vec<Condition> {
            let slides =
                |condition: Condition| task.slides() && condition != Condition::FullContext;
            conditions.iter().copied().filter(|&each| slides(each) == window.is_some()).collect()
        };
        if tasks.iter().all(|(task, ..)| due(*task).is_empty()) {
            continue;
        }
        let harness = Harness::start(setup, window)?;
        let concurrency = harness.concurrency(plan.window_tokens + window.unwrap_or(ITEM_TOKENS));
        for (task, items, trials) in &mut tasks {
            let budget = if *task == Task::AgentLoop { plan.call_budget } else { 1 };
            let runner = TaskRunner { harness: &harness, memories: &memories, task: *task, budget };
            trials
                .extend(run_items(&runner, items, &due(*task), concurrency).context(task.name())?);
        }
        run_info = Some(harness.run_info.clone());
    }

    let tasks =
        tasks.into_iter().map(|(task, _, trials)| TaskResult::new(task, &conditions, trials));
    let results = Results::new(plan, setup.config.memory.top_k, tasks.collect());
    results.report(&run_info.context("there is nothing to run")?)?.publish(&setup.out)
}

/// Every item's trials, in the order of the items.
fn run_items(
    runner: &TaskRunner<'_>,
    items: &[Item],
    conditions: &[Condition],
    concurrency: usize,
) -> Result<Vec<(Condition, Trial)>> {
    if conditions.is_empty() {
        return Ok(Vec::new());
    }
    let only = if let [one] = conditions { format!(", {}", one.name()) } else { String::new() };
    let progress = progress::items(&format!("{}{only}", runner.task.name()), items.len())?;
    let run_item = |&number: &usize| {
        runner.run_item(number, &items[number], conditions).inspect(|_| progress.inc(1))
    };
    // The first item goes alone, so that the rest find the prefix that they share in the cache.
    let mut trials = run_item(&0)?;
    let rest: Vec<usize> = (1..items.len()).collect();
    trials.extend(parallel::map(&rest, concurrency, run_item)?.into_iter().flatten());
    Ok(trials)
}
