//! Samples several replies at once, and keeps the one that the model is most confident of: that with
//! the best mean logprob.

use serde::Deserialize;
use ws_guest::branches::{self, Branch, Ending};
use ws_guest::{Result, Searcher};

/// A mean over fewer tokens says too little to prune by.
const MIN_TOKENS: u32 = 16;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct BestOf {
    n: u32,
    /// How far a branch's mean logprob may fall behind the best before it is pruned, in nats.
    margin: f32,
    #[serde(skip)]
    has_forked: bool,
}

impl Default for BestOf {
    fn default() -> Self {
        Self { n: 4, margin: 0.5, has_forked: false }
    }
}

impl Searcher for BestOf {
    type Options = Self;

    fn start(options: Self) -> Result<Self> {
        if options.margin < 0.0 {
            return Err(format!("margin: expected 0 or more, found {}", options.margin).into());
        }
        branches::width(options.n);
        Ok(options)
    }

    fn explore(&mut self, branches: &[Branch]) {
        if branches.iter().all(|branch| branch.ended.is_some()) {
            // A reply that the model finished beats any that was cut short.
            let rank =
                |branch: &Branch| (branch.ended == Some(Ending::Stop), branch.mean_logprob());
            let best = branches.iter().reduce(|a, b| if rank(b) > rank(a) { b } else { a });
            return best.into_iter().for_each(|best| best.id.choose());
        }
        if !std::mem::replace(&mut self.has_forked, true) {
            (1..self.n).for_each(|_| _ = branches[0].id.resample());
        }
        let judged = || {
            branches.iter().filter(|branch| branch.length >= MIN_TOKENS || branch.ended.is_some())
        };
        let rivals = judged().filter(|branch| matches!(branch.ended, None | Some(Ending::Stop)));
        let best = rivals.map(Branch::mean_logprob).fold(f32::MIN, f32::max);
        // A finished branch stays, since those that beat it may yet be cut short.
        let unfinished = judged().filter(|branch| branch.ended != Some(Ending::Stop));
        let weak = unfinished.filter(|branch| branch.mean_logprob() < best - self.margin);
        weak.for_each(|branch| branch.id.prune());
    }
}

ws_guest::export!(searcher: BestOf);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::BestOf;

    const SURE: &str = "Seven, since three and four make seven.";

    #[test]
    fn the_most_confident_sample_is_the_reply() {
        let host = FakeHost::saying(&["6?", SURE, "8?"]);
        assert_eq!(host.run_search::<BestOf>(json!({"n": 1})).unwrap().text, "6?");
        assert_eq!(host.run_search::<BestOf>(json!({"n": 3})).unwrap().text, SURE);
    }

    #[test]
    fn a_weak_branch_is_pruned_before_it_ends() {
        let host = FakeHost::saying(&[SURE, &"x".repeat(200)]);
        let discarded = |margin| {
            host.run_search::<BestOf>(json!({"n": 2, "margin": margin})).unwrap().discarded
        };
        assert_eq!(discarded(0.01), 17);
        assert!(discarded(9.0) > 17);
    }

    #[test]
    fn a_finished_reply_beats_a_surer_one_that_was_cut_short() {
        let host = FakeHost::saying(&[SURE, "7."]).max_tokens(20);
        assert_eq!(host.run_search::<BestOf>(json!({"n": 2})).unwrap().text, "7.");
    }
}
