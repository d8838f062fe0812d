//! The memory policy of a request that names none. A new episode replaces its near twins, hits
//! rank by meaning and by exact terms, and what is old and never recalled is worth least.

use serde::Deserialize;
use ws_guest::{Admission, Episode, Hit, MemoryPolicy, Result};

const IMPORTANCE: f32 = 0.5;
const SECONDS_A_DAY: f32 = 86_400.0;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Curator {
    /// A stored episode at least this similar to a new one is superseded.
    duplicate: f32,
    /// A hit whose similarity and overlap add up to less is left out.
    floor: f32,
    /// The age at which an episode is worth half as much.
    half_life_days: f32,
}

impl Default for Curator {
    fn default() -> Self {
        Self { duplicate: 0.95, floor: 0.3, half_life_days: 30.0 }
    }
}

impl MemoryPolicy for Curator {
    type Options = Self;

    fn start(curator: Self) -> Result<Self> {
        if curator.half_life_days <= 0.0 {
            return Err("half_life_days: expected a number above 0".into());
        }
        Ok(curator)
    }

    fn admit(&mut self, proposed: &Episode, nearest: &[Hit]) -> Option<Admission> {
        let parts = [&proposed.goal, &proposed.decision, &proposed.outcome];
        if parts.iter().all(|part| part.trim().is_empty()) {
            return None;
        }
        let twins = (0..).zip(nearest).filter(|(_, hit)| hit.similarity >= self.duplicate);
        let supersedes = twins.map(|(index, _)| index).collect();
        Some(Admission { importance: IMPORTANCE, supersedes })
    }

    fn weigh(&mut self, found: &Hit) -> f32 {
        let score = found.similarity + found.overlap;
        if score < self.floor { 0.0 } else { score.max(0.0) }
    }

    fn worth(&mut self, stored: &Episode) -> f32 {
        let half_lives = stored.age_seconds as f32 / SECONDS_A_DAY / self.half_life_days;
        stored.importance * (1.0 + (stored.recalls as f32).ln_1p()) * (-half_lives).exp2()
    }
}

ws_guest::export!(memory_policy: Curator);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::*;

    fn judge<R>(test: impl FnOnce(&mut Curator) -> R) -> R {
        FakeHost::saying(&[]).with_policy(json!({}), test).unwrap()
    }

    fn hit(similarity: f32, overlap: f32) -> Hit {
        Hit { similarity, overlap, ..Hit::default() }
    }

    #[test]
    fn a_new_episode_supersedes_only_its_near_twins() {
        let proposed = Episode { goal: "find the port".into(), ..Episode::default() };
        let admission = judge(|policy| policy.admit(&proposed, &[hit(0.5, 1.0), hit(0.99, 0.0)]));
        assert_eq!(admission.unwrap().supersedes, [1]);
    }

    #[test]
    fn an_empty_episode_is_dropped() {
        assert_eq!(judge(|policy| policy.admit(&Episode::default(), &[])), None);
    }

    #[test]
    fn exact_terms_rescue_a_hit_that_is_far_in_meaning() {
        assert_eq!(judge(|policy| policy.weigh(&hit(0.125, 0.0))), 0.0);
        assert_eq!(judge(|policy| policy.weigh(&hit(0.125, 0.5))), 0.625);
    }

    #[test]
    fn worth_falls_with_age_and_rises_with_use() {
        let worth = |days: u64, recalls| {
            let age_seconds = days * 86_400;
            let stored = Episode { age_seconds, recalls, importance: 1.0, ..Episode::default() };
            judge(|policy| policy.worth(&stored))
        };
        assert_eq!((worth(0, 0), worth(30, 0)), (1.0, 0.5));
        assert!(worth(30, 3) > worth(30, 0));
    }
}
