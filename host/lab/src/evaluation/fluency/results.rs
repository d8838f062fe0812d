//! Each arm against the plain model, and the verdict.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::ScriptResult;
use crate::evaluation::plan::FluencyPlan;
use crate::evaluation::plot::Plot;
use crate::evaluation::report::{Report, RunInfo, signed};
use crate::evaluation::statistics::{Estimate, mean};

/// All of `fluency-guard.json`.
#[derive(Serialize)]
pub struct Results {
    passed: bool,
    failures: Vec<String>,
    plan: FluencyPlan,
    scored_tokens: usize,
    virtual_cap: usize,
    arms: Vec<ArmResult>,
}

#[derive(Serialize)]
struct ArmResult {
    arm: &'static str,
    perplexity: f64,
    /// In percent, over the plain model's; none for that model.
    perplexity_rise: Option<Estimate>,
    /// In percent.
    qa: Estimate,
    /// In points.
    qa_change: Option<Estimate>,
    /// In percent of steps.
    gate_open: f64,
    /// These two are means over steps.
    recalled_entries: f64,
    synthesised_entries: f64,
}

/// The loss of each passage, and the mark of each question.
fn scores(runs: &[ScriptResult]) -> (Vec<f64>, Vec<bool>) {
    let losses = runs.iter().filter_map(|run| run.loss).collect();
    (losses, runs.iter().flat_map(|run| run.marks.iter().copied()).collect())
}

impl ArmResult {
    fn new(arm: &'static str, runs: &[ScriptResult], plain: Option<&[ScriptResult]>) -> Self {
        let ((losses, marks), plain) = (scores(runs), plain.map(scores));
        let perplexity_rise = plain.as_ref().map(|(base, _)| {
            let rises: Vec<f64> = losses.iter().zip(base).map(|(loss, base)| loss - base).collect();
            Estimate::mean(&rises).map(|rise| 100.0 * rise.exp_m1())
        });
        let total =
            |count: fn(&ScriptResult) -> usize| runs.iter().map(count).sum::<usize>() as f64;
        let steps = total(|run| run.steps).max(1.0);
        Self {
            arm,
            perplexity: mean(losses).exp(),
            perplexity_rise,
            qa: Estimate::proportion(&marks),
            qa_change: plain.map(|(_, base)| Estimate::gain(&marks, &base)),
            gate_open: 100.0 * total(|run| run.gate_open) / steps,
            recalled_entries: total(|run| run.recalled_entries) / steps,
            synthesised_entries: total(|run| run.synthesised_entries) / steps,
        }
    }

    fn failures(&self, plan: &FluencyPlan) -> impl Iterator<Item = String> + use<> {
        let (arm, max_rise, max_drop) = (self.arm, plan.max_perplexity_rise, plan.max_qa_drop);
        let rise = self.perplexity_rise.map(|rise| rise.value);
        let rise = rise.filter(|&rise| rise.is_nan() || rise > max_rise);
        let fall = self.qa_change.map(|change| -change.value).filter(|&fall| fall > max_drop);
        let rise = rise.map(|rise| format!("{arm}: perplexity rose {rise:.2}%, past {max_rise}%"));
        let fall = fall.map(|fall| format!("{arm}: QA fell {fall:.2} points, past {max_drop}"));
        rise.into_iter().chain(fall)
    }
}

impl Results {
    /// Compares each arm's results with the first arm's.
    pub(super) fn new(
        plan: FluencyPlan,
        virtual_cap: usize,
        runs: &[(&'static str, Vec<ScriptResult>)],
    ) -> Self {
        let mut arms = Vec::new();
        for (index, (arm, own)) in runs.iter().enumerate() {
            arms.push(ArmResult::new(arm, own, (index > 0).then(|| runs[0].1.as_slice())));
        }
        let failures: Vec<String> = arms.iter().flat_map(|arm| arm.failures(&plan)).collect();
        let scored_tokens = plan.prose_tokens.next_multiple_of(plan.passage_tokens);
        Self { passed: failures.is_empty(), failures, plan, scored_tokens, virtual_cap, arms }
    }

    /// Fails with each limit that was exceeded.
    pub fn verdict(&self) -> Result<()> {
        ensure!(self.passed, "the fluency guard failed: {}", self.failures.join("; "));
        Ok(())
    }

    /// The page and the JSON.
    pub fn report(&self, run_info: &RunInfo) -> Result<Report> {
        let FluencyPlan { qa_items, max_perplexity_rise, max_qa_drop, .. } = self.plan;
        let mut report = Report::new("fluency-guard", run_info, self)?;
        report.text(format!(
            "{} tokens of prose, and {qa_items} questions from templates with four options each. \
             A full virtual cache holds {} entries. Entries are means over steps.",
            self.scored_tokens, self.virtual_cap
        ));

        report.table(
            ["Arm", "Perplexity", "Rise, %", "QA, %", "Change, points"],
            self.arms.iter().map(|arm| {
                [
                    arm.arm.to_owned(),
                    format!("{:.3}", arm.perplexity),
                    signed(arm.perplexity_rise),
                    arm.qa.to_string(),
                    signed(arm.qa_change),
                ]
            }),
        );
        report.table(
            ["Arm", "Gate open, % of steps", "Recalled entries", "Synthesised entries"],
            self.arms.iter().skip(1).map(|arm| {
                let counts = [arm.gate_open, arm.recalled_entries, arm.synthesised_entries];
                let [open, recalled, synthesised] = counts.map(|count| format!("{count:.1}"));
                [arm.arm.to_owned(), open, recalled, synthesised]
            }),
        );
        let plot = |title: &str,
                    unit: &'static str,
                    limit: f64,
                    of: fn(&ArmResult) -> Option<Estimate>| {
            let points = self.arms.iter().filter_map(|arm| Some((arm.arm.to_owned(), of(arm)?)));
            Plot { title: title.into(), unit, points: points.collect(), limit: Some(limit) }
        };
        let rises = plot("Perplexity", "rise, %", max_perplexity_rise, |arm| arm.perplexity_rise);
        report.plot("perplexity", rises);
        report.plot("qa", plot("QA", "change, points", -max_qa_drop, |arm| arm.qa_change));
        report.text(match self.passed {
            true => format!(
                "**Passed**: within {max_perplexity_rise}% of perplexity and {max_qa_drop} in \
                 points of QA."
            ),
            false => format!("**Failed**: {}.", self.failures.join("; ")),
        });
        Ok(report)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::evaluation::plan::Plan;

    fn verdict(perplexity: f64, wrong: usize) -> Result<()> {
        let arm = |perplexity: f64, wrong: usize| {
            vec![ScriptResult {
                loss: Some(perplexity.ln()),
                marks: (0..1000).map(|item| item >= wrong).collect(),
                steps: 1,
                gate_open: 0,
                recalled_entries: 0,
                synthesised_entries: 0,
            }]
        };
        let runs = [("unhooked", arm(100.0, 50)), ("hooked", arm(perplexity, wrong))];
        Results::new(Plan::read(None)?.fluency, 1024, &runs).verdict()
    }

    #[test]
    fn the_guard_fails_just_past_three_percent_or_one_point() {
        verdict(102.9, 60).unwrap();
        verdict(80.0, 0).unwrap();
        assert!(verdict(103.1, 50).unwrap_err().to_string().contains("perplexity rose 3.10%"));
        assert!(verdict(100.0, 61).unwrap_err().to_string().contains("QA fell 1.10"));
    }

    #[test]
    fn a_perplexity_that_is_not_a_number_fails() {
        assert!(verdict(f64::NAN, 50).is_err());
    }
}
