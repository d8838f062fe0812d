//! `calibrate`: finds the fewest layers that need to attend to recalled text.

use anyhow::Result;
use serde::Serialize;
use ws_chat::Conversation;
use ws_runtime::config::RecallConfig;
use ws_runtime::load;

use super::harness::{Harness, stated};
use super::plan::{CalibratePlan, Seed};
use super::plot::Plot;
use super::report::{Report, RunInfo};
use super::statistics::{Estimate, mean};
use super::tasks::facts::Fact;
use super::tasks::item::Item;
use super::{Setup, parallel};
use crate::progress;

/// An upper bound on the tokens of a question, its fact and its answer.
const CASE_TOKENS: usize = 1024;

/// A question whose fact is given as virtual KV, so that no retriever plays a part.
struct Case {
    fact: Fact,
    item: Item,
    conversation: Conversation,
}

impl Case {
    fn random(seed: Seed, count: usize) -> Vec<Self> {
        let case = |number: usize| {
            let facts = Fact::random(&mut seed.item("calibrate", number), 2);
            let item = Item::question(&facts[0], Vec::new(), &facts[1]);
            let mut conversation = item.opening.clone();
            item.steps[0].add_prompt(&mut conversation);
            Self { fact: facts[0], item, conversation }
        };
        (0..count).map(case).collect()
    }

    /// The log-likelihood of the value, in an answer that restates the fact.
    fn likelihood(&self, harness: &Harness, layers: &[usize]) -> Result<f64> {
        let statement = self.fact.statement();
        let lead = harness.encode(&self.fact.lead())?.len();
        let answer = harness.encode(&statement)?;
        let hooks = harness.recall_at(layers);
        let request = harness.prepare_forced(&self.conversation, hooks, &answer)?;
        harness.broadcast(&request.control, &stated(&statement))?;
        let (logprobs, _) = harness.run(request, || ())?;
        Ok(logprobs.iter().skip(lead).map(|token| f64::from(token.logprob)).sum())
    }

    /// Whether a free answer is right.
    fn is_answered(&self, harness: &Harness, layers: &[usize]) -> Result<bool> {
        let request = harness.prepare(&self.conversation, harness.recall_at(layers))?;
        harness.broadcast(&request.control, &stated(&self.fact.statement()))?;
        Ok(self.item.steps[0].is_right(&harness.reply(request)?.0))
    }
}

/// All of `calibrate.json`.
#[derive(Serialize)]
struct Results {
    plan: CalibratePlan,
    chosen: Vec<usize>,
    config: String,
    leave_one_out: Vec<LayerLoss>,
    held_out: Vec<HeldOut>,
}

/// The log-likelihood that tuning answers lose without one layer, in nats.
#[derive(Serialize)]
struct LayerLoss {
    layer: usize,
    loss: Estimate,
}

#[derive(Serialize)]
struct HeldOut {
    name: &'static str,
    layers: Vec<usize>,
    /// In percent.
    accuracy: Estimate,
    /// In points.
    over_all_layers: Estimate,
}

fn without(layers: &[usize], left_out: usize) -> Vec<usize> {
    layers.iter().copied().filter(|&layer| layer != left_out).collect()
}

/// Greedily removes layers in this order while those that remain are enough. It keeps at least one.
fn prune(
    all: &[usize],
    order: impl IntoIterator<Item = usize>,
    mut are_enough: impl FnMut(&[usize]) -> Result<bool>,
) -> Result<Vec<usize>> {
    let mut kept = all.to_vec();
    for layer in order {
        let fewer = without(&kept, layer);
        if !fewer.is_empty() && are_enough(&fewer)? {
            kept = fewer;
        }
    }
    Ok(kept)
}

/// Each layer's loss, and the layers that are chosen.
fn choose(
    harness: &Harness,
    all: &[usize],
    cases: &[Case],
    tolerance: f64,
) -> Result<(Vec<LayerLoss>, Vec<usize>)> {
    let concurrency = harness.concurrency(CASE_TOKENS);
    let likelihoods = |layers: &[usize]| {
        parallel::map(cases, concurrency, |case| case.likelihood(harness, layers))
    };
    let answered = |layers: &[usize]| -> Result<usize> {
        let marks = parallel::map(cases, concurrency, |case| case.is_answered(harness, layers))?;
        Ok(marks.into_iter().filter(|&right| right).count())
    };
    let (best, most) = (likelihoods(all)?, answered(all)?);

    let jobs: Vec<(usize, usize)> =
        all.iter().flat_map(|&layer| (0..cases.len()).map(move |case| (layer, case))).collect();
    let progress = progress::items("leaving out each layer", jobs.len())?;
    let losses = parallel::map(&jobs, concurrency, |&(layer, case)| {
        let likelihood = cases[case].likelihood(harness, &without(all, layer))?;
        progress.inc(1);
        Ok(best[case] - likelihood)
    })?;
    drop(progress);
    let losses: Vec<LayerLoss> = (all.iter().zip(losses.chunks(cases.len())))
        .map(|(&layer, losses)| LayerLoss { layer, loss: Estimate::mean(losses) })
        .collect();

    let mut order: Vec<&LayerLoss> = losses.iter().collect();
    order.sort_by(|a, b| a.loss.value.total_cmp(&b.loss.value));
    let floor = mean(best) - tolerance;
    let progress = progress::items("dropping layers", all.len())?;
    let chosen = prune(all, order.into_iter().map(|each| each.layer), |layers| {
        let are_enough = mean(likelihoods(layers)?) >= floor && answered(layers)? >= most;
        progress.inc(1);
        Ok(are_enough)
    })?;
    Ok((losses, chosen))
}

/// Chooses layers on tuning items, tries them on held-out ones, and publishes the report.
pub fn run(setup: &Setup) -> Result<()> {
    let plan = setup.plan.calibrate;
    let all = load::recall_layers(&setup.checkpoint.weights.spec, &RecallConfig::default())?;
    let harness = Harness::start(setup, None)?;
    let tuning = Case::random(Seed { tuning: true, ..setup.seed }, plan.tuning_items);
    let (leave_one_out, chosen) = choose(&harness, &all, &tuning, plan.tolerance)?;

    let cases = Case::random(setup.seed, plan.held_out_items);
    let hooked = harness.run_info.hooked_layers.clone();
    let sets = [("all layers", all), ("chosen", chosen.clone()), ("hooks.layers", hooked)];
    let progress = progress::items("held-out items", sets.len() * cases.len())?;
    let (mut held_out, mut at_all_layers) = (Vec::new(), None);
    for (name, layers) in sets {
        let marks = parallel::map(&cases, harness.concurrency(CASE_TOKENS), |case| {
            case.is_answered(&harness, &layers).inspect(|_| progress.inc(1))
        })?;
        let baseline: &Vec<bool> = at_all_layers.get_or_insert_with(|| marks.clone());
        let (accuracy, over_all_layers) =
            (Estimate::proportion(&marks), Estimate::gain(&marks, baseline));
        held_out.push(HeldOut { name, layers, accuracy, over_all_layers });
    }
    drop(progress);

    let config = format!("recall: {{layers: {chosen:?}}}");
    let results = Results { plan, chosen, config, leave_one_out, held_out };
    results.report(&harness.run_info)?.publish(&setup.out)
}

impl Results {
    fn report(&self, run_info: &RunInfo) -> Result<Report> {
        let CalibratePlan { tuning_items, held_out_items, .. } = self.plan;
        let mut report = Report::new("calibrate", run_info, self)?;
        report.text(format!(
            "Layers were chosen on {tuning_items} tuning items, and scored by free answers to \
             {held_out_items} held-out ones."
        ));
        report.table(
            ["Recall at", "Layers", "Right, %", "Over all layers, points"],
            self.held_out.iter().map(|set| {
                let (count, gain) = (set.layers.len(), set.over_all_layers);
                [
                    set.name.to_owned(),
                    count.to_string(),
                    set.accuracy.to_string(),
                    format!("{gain:+}"),
                ]
            }),
        );
        let points = self.held_out.iter().map(|set| (set.name.to_owned(), set.accuracy)).collect();
        let title = "Held-out answers".into();
        report.plot("accuracy", Plot { title, unit: "right, %", points, limit: None });
        let points = self.leave_one_out.iter().map(|each| (each.layer.to_string(), each.loss));
        let (title, points) = ("Without one layer".into(), points.collect());
        report
            .plot("layers", Plot { title, unit: "log-likelihood lost, nats", points, limit: None });
        report.text("To use the chosen layers, put this in the config:");
        report.text(format!("    {}", self.config));
        Ok(report)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_layers_that_stand_in_for_each_other_one_is_kept() {
        let are_enough =
            |kept: &[usize]| Ok(kept.contains(&3) && (kept.contains(&0) || kept.contains(&1)));
        assert_eq!(prune(&[0, 1, 2, 3], [2, 0, 1, 3], are_enough).unwrap(), [1, 3]);
    }

    #[test]
    fn the_last_layer_is_never_dropped() {
        assert_eq!(prune(&[0, 1], [1, 0], |_| Ok(true)).unwrap(), [0]);
    }
}
