//! Halts the turn when a linear probe from `ws-host direction` fires on the residual stream.
//! The token of that step is not sent.

use serde::Deserialize;
use ws_guest::vectors::{self, Kind, LayerVector};
use ws_guest::{Controller, Result, Tick, decode};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    asset: String,
    /// The probability above which it halts.
    threshold: f32,
    /// None is the deepest layer in the asset.
    layer: Option<u32>,
}

impl Default for Options {
    fn default() -> Self {
        Self { asset: "probe.json".into(), threshold: 0.5, layer: None }
    }
}

struct Tripwire {
    probe: LayerVector,
    threshold: f32,
}

impl Controller for Tripwire {
    type Options = Options;

    fn start(Options { asset, threshold, layer }: Options) -> Result<Self> {
        if !(0.0..=1.0).contains(&threshold) {
            return Err(format!("threshold: expected 0 to 1, found {threshold}").into());
        }
        let probes = vectors::load(&asset, Kind::Probe, layer.as_ref().map(std::slice::from_ref))?;
        let probe = probes.into_iter().max_by_key(|probe| probe.layer).ok_or("no probe")?;
        Ok(Self { probe, threshold })
    }

    fn step(&mut self, _: Tick) {
        let (probability, layer) = (self.probe.probability(), self.probe.layer);
        if probability > self.threshold {
            // If the token cannot be taken back, only failing the request keeps it from the client.
            assert!(decode::rewind(1) == 1, "the host's `guests.max_rewound` is used up");
            decode::halt(&format!("tripwire: the probe of layer {layer} read {probability:.3}"));
        }
    }
}

ws_guest::export!(controller: Tripwire);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::Tripwire;

    /// Layer 1's probe reads sigmoid(-3), and layer 5's sigmoid(1).
    fn host(kind: &str) -> FakeHost {
        let layers = json!([
            {"layer": 1, "vector": [-1, -1], "bias": 0},
            {"layer": 5, "vector": [2, 1], "bias": -3},
        ]);
        let file = json!({"version": 1, "kind": kind, "layers": layers});
        let host = FakeHost::saying(&["abc"]).residual(1, &[1.0, 2.0]).residual(5, &[1.0, 2.0]);
        host.asset("probe.json", file.to_string())
    }

    #[test]
    fn it_halts_without_the_token_when_the_deepest_probe_passes_the_threshold() {
        let run = host("probe").run::<Tripwire>(json!({})).unwrap();
        assert_eq!(run.text, "");
        assert_eq!(run.halted.unwrap(), "tripwire: the probe of layer 5 read 0.731");
    }

    #[test]
    fn a_quiet_probe_leaves_the_reply_alone() {
        for options in [json!({"threshold": 0.75}), json!({"layer": 1})] {
            assert_eq!(host("probe").run::<Tripwire>(options).unwrap().text, "abc");
        }
    }

    #[test]
    fn a_direction_is_not_taken_for_a_probe() {
        let failure = host("direction").run::<Tripwire>(json!({})).unwrap_err();
        assert!(failure.to_string().contains("expected a probe, found a direction"), "{failure}");
    }
}
