//! LoCoMo's scores, and their report.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;
use ws_runtime::recall::RecallReport;

use crate::evaluation::report::{Report, RunInfo, signed};
use crate::evaluation::statistics::{Estimate, mean};

const CATEGORIES: [&str; 4] = ["multi-hop", "temporal", "open-domain", "single-hop"];

/// What the model is given beside the question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Arm {
    NoMemory,
    LatentRecall,
    TextInPrompt,
    WrongMemory,
}

const ARMS: [(Arm, &str); 4] = [
    (Arm::NoMemory, "No memory"),
    (Arm::LatentRecall, "Latent recall"),
    (Arm::TextInPrompt, "The same text in the prompt"),
    (Arm::WrongMemory, "The wrong conversation's memory"),
];

#[derive(Serialize)]
pub struct Answer {
    pub arm: Arm,
    pub reply: String,
    pub f1: f64,
}

/// How one question went.
#[derive(Serialize)]
pub struct Outcome {
    pub conversation: String,
    pub question: String,
    pub category: u8,
    pub expected: String,
    /// The share of its evidence turns that was recalled.
    pub evidence_recall: f64,
    pub search_ms: f64,
    pub recalled: Vec<RecallReport>,
    /// Empty if the model was not asked.
    pub answers: Vec<Answer>,
}

impl Outcome {
    fn characters(&self) -> usize {
        self.recalled.iter().map(|passage| passage.text.chars().count()).sum()
    }

    fn f1(&self, arm: Arm) -> Option<f64> {
        self.answers.iter().find(|answer| answer.arm == arm).map(|answer| answer.f1)
    }
}

#[derive(Serialize)]
pub struct Results {
    /// In percent.
    evidence_recall: Estimate,
    questions: Vec<Outcome>,
}

fn percent(shares: impl Iterator<Item = f64>) -> Estimate {
    Estimate::mean(&shares.collect::<Vec<_>>()).map(|share| 100.0 * share)
}

impl Results {
    pub fn new(questions: Vec<Outcome>) -> Self {
        Self {
            evidence_recall: percent(questions.iter().map(|each| each.evidence_recall)),
            questions,
        }
    }

    pub fn report(&self, run_info: &RunInfo) -> Result<Report> {
        let mut report = Report::new("locomo", run_info, self)?;
        let all = || self.questions.iter();
        let names: BTreeSet<&str> = all().map(|each| each.conversation.as_str()).collect();
        let mut groups: Vec<(String, Vec<&Outcome>)> = vec![("All".into(), all().collect())];
        groups.extend(
            names.into_iter().map(|name| {
                (name.into(), all().filter(|each| each.conversation == name).collect())
            }),
        );
        groups.extend((1..).zip(CATEGORIES).map(|(number, name)| {
            (name.into(), all().filter(|each| each.category == number).collect())
        }));
        let row = |(name, group): (String, Vec<&Outcome>)| {
            let sizes = || group.iter().map(|each| each.characters());
            [
                name,
                group.len().to_string(),
                percent(group.iter().map(|each| each.evidence_recall)).to_string(),
                format!("{:.0}", mean(sizes().map(|size| size as f64))),
                sizes().max().unwrap_or(0).to_string(),
            ]
        };
        let head =
            ["Questions", "Count", "Evidence recall, %", "Mean characters", "Most characters"];
        report.table(head, groups.into_iter().filter(|(_, group)| !group.is_empty()).map(row));

        let mut times: Vec<f64> = all().map(|each| each.search_ms).collect();
        times.sort_by(f64::total_cmp);
        let reranked = all()
            .filter(|each| each.recalled.iter().any(|passage| passage.why.reranker.is_some()))
            .count();
        let (median, p95) = (times[times.len() / 2], times[times.len() * 95 / 100]);
        report.text(format!("A search took {median:.0} ms at the median and {p95:.0} ms at p95. {reranked} of them used the reranker."));

        let row = |(arm, name): (Arm, &str)| {
            let gains = all().filter_map(|each| Some(each.f1(arm)? - each.f1(Arm::NoMemory)?));
            let (count, score) =
                (gains.clone().count(), percent(all().filter_map(|each| each.f1(arm))));
            let gain = (arm != Arm::NoMemory).then(|| percent(gains));
            (count > 0).then(|| [name.into(), count.to_string(), score.to_string(), signed(gain)])
        };
        if all().any(|each| !each.answers.is_empty()) {
            report.table(
                ["The model gets", "Questions", "Answer F1, %", "Gain over no memory"],
                ARMS.into_iter().filter_map(row),
            );
        }
        Ok(report)
    }
}

/// SQuAD's F1 over words, without case, punctuation or articles.
pub fn f1(reply: &str, expected: &str) -> f64 {
    let words = |text: &str| -> Vec<String> {
        let plain = text.to_lowercase().replace(|letter: char| letter.is_ascii_punctuation(), "");
        plain
            .split_whitespace()
            .filter(|word| !["a", "an", "the"].contains(word))
            .map(String::from)
            .collect()
    };
    let (reply, mut unmatched) = (words(reply), words(expected));
    let total = reply.len() + unmatched.len();
    let matches = |word: &&String| {
        unmatched
            .iter()
            .position(|other| other == *word)
            .map(|at| unmatched.swap_remove(at))
            .is_some()
    };
    2.0 * reply.iter().filter(matches).count() as f64 / total.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f1_counts_each_shared_word_once() {
        assert_eq!(f1("The red Van.", "a red van"), 1.0);
        assert_eq!(f1("red red red", "red"), 0.5);
        assert_eq!((f1("blue", "red"), f1("", "")), (0.0, 0.0));
    }
}
