//! The gate of a request that names none. It opens while the model is unsure.

use serde::Deserialize;
use ws_guest::{Gate, Result, Strength, Tick};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct EntropyGate {
    /// In nats. 0 holds the gate open.
    threshold: f32,
}

impl Default for EntropyGate {
    fn default() -> Self {
        Self { threshold: 1.0 }
    }
}

impl Gate for EntropyGate {
    type Options = Self;

    fn start(gate: Self) -> Result<Self> {
        if gate.threshold < 0.0 {
            return Err("threshold: expected 0 or more, found a negative number".into());
        }
        Ok(gate)
    }

    fn open(&mut self, now: Tick) -> Strength {
        let open = self.threshold == 0.0 || now.entropy > self.threshold;
        if open { Strength::OPEN } else { Strength::SHUT }
    }
}

ws_guest::export!(gate: EntropyGate);

#[cfg(test)]
mod tests {
    use ws_guest::testing::FakeHost;
    use ws_guest::{Strength, json};

    use super::EntropyGate;

    fn host() -> FakeHost {
        FakeHost::saying(&["ab"]).entropies(&[0.0, 2.5, 2.0])
    }

    #[test]
    fn it_opens_only_above_the_threshold() {
        let run = host().run_gate::<EntropyGate>(json!({"threshold": 2})).unwrap();
        assert_eq!(run.strengths, [Strength::SHUT, Strength::OPEN, Strength::SHUT]);
    }

    #[test]
    fn a_threshold_of_zero_holds_it_open_even_when_the_model_is_certain() {
        let run = host().run_gate::<EntropyGate>(json!({"threshold": 0})).unwrap();
        assert_eq!(run.strengths, [Strength::OPEN; 3]);
    }

    #[test]
    fn a_negative_threshold_is_refused() {
        assert!(host().run_gate::<EntropyGate>(json!({"threshold": -1})).is_err());
    }
}
