//! Beam search, by the rules of transformers' `generate` with its default settings. The reply is the
//! ended branch with the best mean logprob.

use serde::Deserialize;
use ws_guest::branches::{self, Branch};
use ws_guest::{Result, Searcher, decode};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    width: u8,
}

impl Default for Options {
    fn default() -> Self {
        Self { width: 4 }
    }
}

struct Beam {
    width: usize,
    /// The best `width` branches that have ended, best first. All but the first are pruned.
    ended: Vec<Branch>,
}

impl Searcher for Beam {
    type Options = Options;

    fn start(Options { width }: Options) -> Result<Self> {
        branches::width(width.into());
        // The drawn token is then the best that a schema allows, however unlikely it is.
        decode::temperature(0.0);
        Ok(Self { width: width.into(), ended: Vec::new() })
    }

    fn explore(&mut self, branches: &[Branch]) {
        let (ended, running): (Vec<Branch>, Vec<Branch>) =
            branches.iter().partition(|branch| branch.ended.is_some());
        self.keep_best(&ended);
        let worst = self.ended.get(self.width - 1).map(Branch::mean_logprob);
        let is_beaten = |branch: &Branch| worst >= Some(branch.logprob / branch.length as f32);
        if running.iter().all(is_beaten) {
            return self.ended[0].id.choose();
        }

        let mut moves = Vec::new();
        for branch in &running {
            for next in branch.id.candidates((2 * self.width) as u8) {
                // Lengths differ only where another guest has rewound a branch.
                let score =
                    (branch.logprob + next.logprob + next.bias) / (branch.length + 1) as f32;
                moves.push((score, branch.id, next));
            }
        }
        moves.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut room = self.width;
        for (rank, (_, id, next)) in moves.into_iter().enumerate() {
            let is_kept = if next.ends { rank < self.width } else { room > 0 };
            if is_kept {
                room -= usize::from(!next.ends);
                id.fork(next.token);
            }
        }
        running.iter().for_each(|branch| branch.id.prune());
    }
}

impl Beam {
    fn keep_best(&mut self, ended: &[Branch]) {
        let kept = self.ended.first().map(|best| best.id);
        self.ended.extend(ended.iter().filter(|branch| Some(branch.id) != kept));
        self.ended.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
        self.ended.truncate(self.width);
        let beaten = ended.iter().filter(|branch| branch.id != self.ended[0].id);
        beaten.for_each(|branch| branch.id.prune());
    }
}

ws_guest::export!(searcher: Beam);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::Beam;

    /// The likelier first letter leads to a fork at every step, and the other to none.
    fn garden_path() -> FakeHost {
        let winding = ["aaaa", "aaab", "aaba", "abaa"];
        FakeHost::saying(&[
            winding[0],
            "the long straight road",
            winding[1],
            winding[2],
            winding[3],
        ])
    }

    #[test]
    fn a_wider_beam_finds_the_reply_that_a_greedy_one_misses() {
        let run = |width| garden_path().run_search::<Beam>(json!({"width": width})).unwrap();
        assert_eq!((run(1).text.as_str(), run(1).discarded), ("aaaa", 1));
        assert_eq!(run(8).text, "the long straight road");
    }

    #[test]
    fn a_reply_that_is_cut_short_is_the_best_so_far() {
        let run = garden_path().max_tokens(2).run_search::<Beam>(json!({})).unwrap();
        assert_eq!((run.text.as_str(), run.finish_reason.as_str()), ("aa", "length"));
    }

    #[test]
    fn a_width_past_the_hosts_limit_is_refused() {
        let failure = garden_path().run_search::<Beam>(json!({"width": 17})).unwrap_err();
        assert!(failure.to_string().contains("guests.max_branches"), "{failure}");
    }
}
