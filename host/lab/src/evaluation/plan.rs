//! What to measure: `configs/eval_tasks.yaml`, and the seeds that items are drawn from.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::tasks::{Condition, Task};

const BUILT_IN: &str = include_str!("../../../../configs/eval_tasks.yaml");
const MAX_ITEMS: usize = 100_000;

/// The whole file. Its comments explain each key.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub seed: u64,
    pub max_tokens: usize,
    pub reasoning_tokens: usize,
    pub eval: EvalPlan,
    pub fluency: FluencyPlan,
    pub calibrate: CalibratePlan,
}

/// `eval.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EvalPlan {
    pub n: usize,
    pub tasks: Vec<Task>,
    pub conditions: Vec<Condition>,
    pub distractors: usize,
    pub window_tokens: usize,
    pub call_budget: usize,
    pub targets: Targets,
}

/// `eval.targets.*`, in points.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Targets {
    pub recall_gain: f64,
    pub text_gap: f64,
    pub agent_gain: f64,
}

/// `fluency.*`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FluencyPlan {
    pub prose_tokens: usize,
    pub passage_tokens: usize,
    pub qa_items: usize,
    pub items_per_quiz: usize,
    pub max_perplexity_rise: f64,
    pub max_qa_drop: f64,
}

/// `calibrate.*`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CalibratePlan {
    pub tuning_items: usize,
    pub held_out_items: usize,
    pub tolerance: f64,
}

impl Plan {
    /// The built-in plan, with any file's keys over it.
    pub fn read(file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else { return Self::parse("") };
        let text = std::fs::read_to_string(file).map_err(anyhow::Error::from);
        text.and_then(|text| Self::parse(&text))
            .with_context(|| format!("cannot use {}", file.display()))
    }

    fn parse(changes: &str) -> Result<Self> {
        let mut tree: Value = serde_yaml_ng::from_str(BUILT_IN)?;
        if let Some(changes) = serde_yaml_ng::from_str::<Option<Value>>(changes)? {
            overlay(&mut tree, changes);
        }
        Ok(serde_path_to_error::deserialize(tree)?)
    }

    /// Refuses a value out of range, naming its key.
    pub fn validate(&self) -> Result<()> {
        let Self { eval, fluency, calibrate, .. } = self;
        let counts: [(&str, usize, RangeInclusive<usize>); 12] = [
            ("max_tokens", self.max_tokens, 1..=4096),
            ("reasoning_tokens", self.reasoning_tokens, 0..=4096),
            ("eval.n", eval.n, 1..=MAX_ITEMS),
            ("eval.distractors", eval.distractors, 4..=24),
            // A larger window would keep the needed result among its first tokens.
            ("eval.window_tokens", eval.window_tokens, 256..=512),
            ("eval.call_budget", eval.call_budget, 3..=64),
            ("fluency.prose_tokens", fluency.prose_tokens, 1..=10_000_000),
            ("fluency.passage_tokens", fluency.passage_tokens, 1..=4096),
            ("fluency.qa_items", fluency.qa_items, 1..=MAX_ITEMS),
            ("fluency.items_per_quiz", fluency.items_per_quiz, 1..=100),
            ("calibrate.tuning_items", calibrate.tuning_items, 1..=10_000),
            ("calibrate.held_out_items", calibrate.held_out_items, 1..=MAX_ITEMS),
        ];
        for (key, found, range) in counts {
            let (least, most) = (range.start(), range.end());
            ensure!(range.contains(&found), "{key}: expected {least} to {most}, found {found}");
        }
        ensure!(!eval.tasks.is_empty(), "eval.tasks: expected at least one, found none");
        ensure!(!eval.conditions.is_empty(), "eval.conditions: expected at least one, found none");
        let tolerance = calibrate.tolerance;
        ensure!(tolerance >= 0.0, "calibrate.tolerance: expected 0 or more, found {tolerance}");
        Ok(())
    }
}

fn overlay(tree: &mut Value, changes: Value) {
    match (tree, changes) {
        (Value::Object(tree), Value::Object(changes)) => {
            for (key, change) in changes {
                overlay(tree.entry(key).or_insert(Value::Null), change);
            }
        }
        (tree, changes) => *tree = changes,
    }
}

/// The seed that items are generated from.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Seed {
    /// The number that was given.
    pub seed: u64,
    /// Whether to generate the tuning items instead of the held-out ones.
    pub tuning: bool,
}

impl Seed {
    /// One item's own generator, so that a smaller run has a larger one's first items.
    pub fn item(self, stream: &str, index: usize) -> StdRng {
        let Self { seed, tuning } = self;
        StdRng::from_seed(Sha256::digest(format!("{seed} {tuning} {stream} {index}")).into())
    }
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;

    #[test]
    fn a_file_changes_only_the_keys_that_it_names() {
        let plan = Plan::parse("eval: {n: 3}").unwrap();
        plan.validate().unwrap();
        assert_eq!((plan.eval.n, plan.eval.conditions.len()), (3, 6));
    }

    #[test]
    fn the_built_in_plan_is_large_enough_to_judge_by() {
        let Plan { eval, fluency, .. } = Plan::read(None).unwrap();
        assert!(eval.n >= 100 && fluency.prose_tokens >= 10_000 && fluency.qa_items >= 1000);
    }

    #[test]
    fn an_unknown_key_is_refused_by_name() {
        let error = Plan::parse("eval: {items: 3}").unwrap_err().to_string();
        assert!(error.contains("unknown field `items`"), "{error}");
    }

    #[test]
    fn tuning_items_differ_from_held_out_ones() {
        let draw = |tuning| Seed { seed: 1, tuning }.item("facts", 0).random::<u64>();
        assert_eq!(draw(false), draw(false));
        assert_ne!(draw(false), draw(true));
    }
}
