//! The fake host's workspace and memory. What a guest does to them is checked and kept in the
//! [`Run`](super::Run), and does not move the scripted model.

use super::imports::{check_magnitude, hooked, import};
use super::turn::World;
use crate::Episode;

const MAX_OFFERS: usize = 8;
const MAX_RECALLS: usize = 8;
const MAX_EPISODES: usize = 64;
const MAX_EPISODE_BYTES: usize = 16 << 10;
/// Of a host that was given no probe.
const PROBE_WIDTH: usize = 128;

pub(super) fn check_vector(values: &[f32], expected: usize) -> Result<(), String> {
    if values.len() != expected {
        return Err(format!("expected {expected} values, found {}", values.len()));
    }
    values.iter().try_for_each(|&value| check_magnitude(value))
}

fn probe_width(host: &super::FakeHost) -> usize {
    host.probes.values().next().map_or(PROBE_WIDTH, Vec::len)
}

pub fn probe(layer: u32) -> Vec<f32> {
    import("probe", World::Gate, |turn| {
        hooked(turn, layer)?;
        if turn.logprobs.is_none() {
            return Ok(Vec::new());
        }
        let given = turn.host.probes.get(&layer).cloned();
        Ok(given.unwrap_or_else(|| vec![0.0; probe_width(&turn.host)]))
    })
}

pub fn slots() -> Vec<Vec<f32>> {
    import("slots", World::Gate, |turn| {
        Ok(if turn.logprobs.is_some() { turn.host.slots.clone() } else { Vec::new() })
    })
}

pub fn offer(features: &[f32]) {
    import("offer", World::Controller, |turn| {
        check_vector(features, probe_width(&turn.host))?;
        if turn.offered == MAX_OFFERS {
            return Err(format!("expected at most {MAX_OFFERS} offers in a step"));
        }
        turn.offered += 1;
        turn.run.offers.push(features.to_vec());
        Ok(())
    });
}

pub fn gain(layer: u32, value: f32) {
    import("gain", World::Controller, |turn| {
        hooked(turn, layer)?;
        if !(0.0..=1.0).contains(&value) {
            return Err(format!("expected 0 to 1, found {value}"));
        }
        turn.run.gains.insert(layer, value);
        Ok(())
    });
}

pub fn steer(layer: u32, direction: Option<&[f32]>) {
    import("steer", World::Controller, |turn| {
        let expected = hooked(turn, layer)?.len();
        let Some(direction) = direction else {
            turn.run.steering.remove(&layer);
            return Ok(());
        };
        check_vector(direction, expected)?;
        turn.run.steering.insert(layer, direction.to_vec());
        Ok(())
    });
}

pub fn broadcast(text: &str) {
    import("broadcast", World::Controller, |turn| {
        turn.run.broadcasts.push(text.into());
        Ok(())
    });
}

pub fn retain(steps: u32) {
    import("retain", World::Controller, |turn| {
        turn.run.retention = Some(steps);
        Ok(())
    });
}

pub fn recall(cue: &str) {
    import("recall", World::Controller, |turn| {
        if turn.cued == MAX_RECALLS {
            return Err(format!("expected at most {MAX_RECALLS} calls in a step"));
        }
        turn.cued += 1;
        turn.run.recalls.push(cue.into());
        Ok(())
    });
}

pub fn remember(goal: &str, decision: &str, outcome: &str, tags: &[String]) {
    import("remember", World::Controller, |turn| {
        let labels: usize = tags.iter().map(|tag| tag.len() + 1).sum();
        let bytes = goal.len() + decision.len() + outcome.len() + labels;
        if bytes > MAX_EPISODE_BYTES {
            return Err(format!("expected at most {MAX_EPISODE_BYTES} bytes, found {bytes}"));
        }
        if turn.run.remembered.len() == MAX_EPISODES {
            return Err(format!("expected at most {MAX_EPISODES} episodes in a turn"));
        }
        turn.run.remembered.push(Episode {
            goal: goal.into(),
            decision: decision.into(),
            outcome: outcome.into(),
            tags: tags.to_vec(),
            ..Episode::default()
        });
        Ok(())
    });
}
