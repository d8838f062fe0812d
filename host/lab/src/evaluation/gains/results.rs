//! Trials summed up, judged against the targets, and written out.

use anyhow::Result;
use serde::Serialize;

use super::trial::{Attempt, Trial};
use crate::evaluation::plan::{EvalPlan, Targets};
use crate::evaluation::plot::Plot;
use crate::evaluation::report::{Report, RunInfo, signed};
use crate::evaluation::statistics::{Estimate, mean};
use crate::evaluation::tasks::{Condition, Task};

/// With fewer items, the intervals are too wide to judge the targets by.
const ENOUGH_ITEMS: usize = 100;

/// All of `eval.json`.
#[derive(Serialize)]
pub struct Results<'a> {
    plan: &'a EvalPlan,
    top_k: usize,
    checks: Vec<Check>,
    tasks: Vec<TaskResult>,
}

/// One task under each condition.
#[derive(Serialize)]
pub struct TaskResult {
    task: Task,
    conditions: Vec<ConditionResult>,
}

/// Rates are in percent, and differences in points.
#[derive(Serialize)]
struct ConditionResult {
    condition: Condition,
    success: Estimate,
    over_no_memory: Option<Estimate>,
    over_text_retrieval: Option<Estimate>,
    retrieval: Option<Estimate>,
    /// These four are means over requests.
    prompt_tokens: f64,
    added_tokens: f64,
    evicted_tokens: f64,
    virtual_entries: f64,
    /// A mean over items.
    retries: f64,
    trials: Vec<Trial>,
}

/// A target, and the paired difference that it is about.
#[derive(Serialize)]
struct Check {
    task: Task,
    target: String,
    found: Estimate,
    met: bool,
}

impl TaskResult {
    /// Each condition's trials must come in the order of the items.
    pub fn new(task: Task, conditions: &[Condition], mut trials: Vec<(Condition, Trial)>) -> Self {
        let baseline = |condition: Condition| {
            let own = trials.iter().filter(|(under, _)| *under == condition);
            (condition, own.map(|(_, trial)| trial.solved).collect::<Vec<bool>>())
        };
        let baselines = [Condition::NoMemory, Condition::TextRetrieval].map(baseline);
        let summarise = |&condition: &Condition| {
            let own = trials.extract_if(.., |(under, _)| *under == condition);
            ConditionResult::new(condition, own.map(|(_, trial)| trial).collect(), &baselines)
        };
        Self { task, conditions: conditions.iter().map(summarise).collect() }
    }

    fn under(&self, condition: Condition) -> Option<&ConditionResult> {
        self.conditions.iter().find(|result| result.condition == condition)
    }

    /// Checks the targets whose conditions were run.
    fn checks(&self, targets: Targets) -> Vec<Check> {
        let task = self.task;
        let mut checks = Vec::new();
        if let Some(latent) = self.under(Condition::LatentRecall) {
            let least =
                if task == Task::AgentLoop { targets.agent_gain } else { targets.recall_gain };
            checks.extend(latent.over_no_memory.map(|found| Check {
                task,
                target: format!("recall gains {least} points with no prompt tokens"),
                found,
                met: found.value >= least && latent.added_tokens == 0.0,
            }));
            checks.extend(latent.over_text_retrieval.map(|found| Check {
                task,
                target: format!("recall is at most {} behind text retrieval", targets.text_gap),
                found,
                met: found.value >= -targets.text_gap,
            }));
        }
        let wrong = self.under(Condition::WrongEpisode).and_then(|wrong| wrong.over_no_memory);
        checks.extend(wrong.map(|found| Check {
            task,
            target: "the wrong episode shows no gain".into(),
            found,
            met: found.low <= 0.0,
        }));
        checks
    }

    fn write(&self, report: &mut Report) {
        let name = self.task.name();
        report.text(format!("## {name}"));

        report.table(
            ["Condition", "Success, %", "Over no memory", "Over text retrieval", "Retrieved, %"],
            self.conditions.iter().map(|result| {
                [
                    result.condition.name(),
                    result.success.to_string(),
                    signed(result.over_no_memory),
                    signed(result.over_text_retrieval),
                    result.retrieval.map_or_else(String::new, |share| share.to_string()),
                ]
            }),
        );
        report.table(
            ["Condition", "Prompt tokens", "Added", "Evicted", "Virtual entries", "Retries"],
            self.conditions.iter().map(|result| {
                [
                    result.condition.name(),
                    format!("{:.0}", result.prompt_tokens),
                    format!("{:.0}", result.added_tokens),
                    format!("{:.0}", result.evicted_tokens),
                    format!("{:.0}", result.virtual_entries),
                    format!("{:.2}", result.retries),
                ]
            }),
        );
        let point = |result: &ConditionResult| (result.condition.name(), result.success);
        let points = self.conditions.iter().map(point).collect();
        report.plot(&name, Plot { title: name.clone(), unit: "success, %", points, limit: None });
    }
}

impl ConditionResult {
    /// A baseline that was not run has no outcomes.
    fn new(
        condition: Condition,
        trials: Vec<Trial>,
        baselines: &[(Condition, Vec<bool>); 2],
    ) -> Self {
        let solved: Vec<bool> = trials.iter().map(|trial| trial.solved).collect();
        let retrieved: Vec<bool> = trials.iter().filter_map(|trial| trial.retrieved).collect();
        let [over_no_memory, over_text_retrieval] = baselines.each_ref().map(|(other, theirs)| {
            (*other != condition && !theirs.is_empty()).then(|| Estimate::gain(&solved, theirs))
        });
        let each_request = |count: fn(&Attempt) -> usize| {
            mean(trials.iter().flat_map(|trial| &trial.attempts).map(|each| count(each) as f64))
        };
        Self {
            condition,
            success: Estimate::proportion(&solved),
            over_no_memory,
            over_text_retrieval,
            retrieval: (!retrieved.is_empty()).then(|| Estimate::proportion(&retrieved)),
            prompt_tokens: each_request(|attempt| attempt.prompt_tokens),
            added_tokens: each_request(|attempt| attempt.added_tokens),
            evicted_tokens: each_request(|attempt| attempt.evicted_tokens),
            virtual_entries: each_request(|attempt| attempt.virtual_entries),
            retries: mean(trials.iter().map(|trial| trial.retries as f64)),
            trials,
        }
    }
}

impl<'a> Results<'a> {
    /// Judges the tasks.
    pub fn new(plan: &'a EvalPlan, top_k: usize, tasks: Vec<TaskResult>) -> Self {
        let checks = tasks.iter().flat_map(|task| task.checks(plan.targets)).collect();
        Self { plan, top_k, checks, tasks }
    }

    /// The page and the JSON.
    pub fn report(&self, run_info: &RunInfo) -> Result<Report> {
        let EvalPlan { n, distractors, window_tokens, call_budget, .. } = *self.plan;
        let mut report = Report::new("eval", run_info, self)?;
        report.text(format!(
            "{n} items a task, each with {distractors} distractors; a window of {window_tokens} \
             tokens; {call_budget} calls for the agent; top_k {}. Replies are greedy, and \
             differences are paired, in points. Tokens and entries are means over requests, and \
             retries over items.",
            self.top_k
        ));
        for task in &self.tasks {
            task.write(&mut report);
        }
        if self.checks.is_empty() {
            return Ok(report);
        }
        report.text("## Targets");
        if n < ENOUGH_ITEMS || run_info.seed.tuning {
            report.text(format!("Only {ENOUGH_ITEMS} or more held-out items can settle these."));
        }
        report.table(
            ["Task", "Target", "Found", "Met"],
            self.checks.iter().map(|Check { task, target, found, met }| {
                let met = if *met { "yes" } else { "no" };
                [task.name(), target.clone(), format!("{found:+}"), met.to_owned()]
            }),
        );
        Ok(report)
    }
}
