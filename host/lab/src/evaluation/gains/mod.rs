//! `eval`: what recall gains on long tasks, beside its controls.

mod results;
mod trial;

use anyhow::{Context, Result};
use clap::ValueEnum;
use ws_runtime::recall::Memories;

use self::results::{Results, TaskResult};
use self::trial::{Player, Trial};
use super::rig::Rig;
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
    let memories = Memories::new(scratch.path().join("memory.db"), setup.config.memory.clone());
    let conditions = in_order(&plan.conditions);
    let talk = small_talk(&setup.checkpoint.tokenizer, plan.window_tokens)?;
    let make = |task: Task| {
        let item = |n| task.item(&mut setup.seed.item(task.name(), n), plan.distractors, &talk);
        (task, (0..plan.n).map(item).collect::<Vec<_>>(), Vec::new())
    };
    let mut tasks: Vec<_> = in_order(&plan.tasks).into_iter().map(make).collect();

    // A window belongs to an engine, and two engines may not fit on the device together.
    let mut subject = None;
    for window in [Some(plan.window_tokens), None] {
        let due = |task: Task| -> Vec<Condition> {
            let slides =
                |condition: Condition| task.slides() && condition != Condition::FullContext;
            conditions.iter().copied().filter(|&each| slides(each) == window.is_some()).collect()
        };
        if tasks.iter().all(|(task, ..)| due(*task).is_empty()) {
            continue;
        }
        let rig = Rig::start(setup, window)?;
        let width = rig.width(plan.window_tokens + window.unwrap_or(ITEM_TOKENS));
        for (task, items, trials) in &mut tasks {
            let budget = if *task == Task::AgentLoop { plan.call_budget } else { 1 };
            let top_k = setup.config.memory.top_k;
            let player = Player { rig: &rig, memories: &memories, task: *task, top_k, budget };
            trials.extend(play_all(&player, items, &due(*task), width).context(task.name())?);
        }
        subject = Some(rig.subject.clone());
    }

    let tasks =
        tasks.into_iter().map(|(task, _, trials)| TaskResult::new(task, &conditions, trials));
    let results = Results::new(plan, setup.config.memory.top_k, tasks.collect());
    results.report(&subject.context("there is nothing to run")?)?.publish(&setup.out)
}

/// Every item's trials, in the order of the items.
fn play_all(
    player: &Player<'_>,
    items: &[Item],
    conditions: &[Condition],
    width: usize,
) -> Result<Vec<(Condition, Trial)>> {
    if conditions.is_empty() {
        return Ok(Vec::new());
    }
    let names: Vec<&str> = conditions.iter().map(|condition| condition.name()).collect();
    let only = if let [name] = names[..] { format!(", {name}") } else { String::new() };
    let progress = progress::items(&format!("{}{only}", player.task.name()), items.len())?;
    let play = |&number: &usize| {
        player.play(number, &items[number], conditions).inspect(|_| progress.inc(1))
    };
    // The first item goes alone, so that the rest find the prefix that they share in the cache.
    let mut trials = play(&0)?;
    let rest: Vec<usize> = (1..items.len()).collect();
    trials.extend(parallel::map(&rest, width, play)?.into_iter().flatten());
    Ok(trials)
}
