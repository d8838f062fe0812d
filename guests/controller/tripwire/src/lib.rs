//! Halts the turn when a linear probe from `ws-host direction` fires on the model's activations.
//! The token of that step is not sent.

use serde::Deserialize;
use ws_guest::activations::{Point, Projection};
use ws_guest::vectors::{self, Kind};
use ws_guest::{Controller, Result, Tick, decode, request};

/// The most scores of the prompt's last tokens that go into the trace, which keeps a step in budget.
const MAX_NOTED: usize = 8192;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    asset: String,
    /// The probability above which it halts.
    threshold: f32,
    /// None is the deepest layer in the asset.
    layer: Option<u32>,
    /// Whether it also checks each of the prompt's tokens.
    prompt: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { asset: "probe.json".into(), threshold: 0.5, layer: None, prompt: false }
    }
}

struct Tripwire {
    projection: Projection,
    layer: u32,
    bias: f32,
    threshold: f32,
    checks_prompt: bool,
}

impl Controller for Tripwire {
    type Options = Options;

    fn start(Options { asset, threshold, layer, prompt }: Options) -> Result<Self> {
        if !(0.0..=1.0).contains(&threshold) {
            return Err(format!("threshold: expected 0 to 1, found {threshold}").into());
        }
        let probes = vectors::read(&asset, Kind::Probe, layer.as_ref().map(std::slice::from_ref))?;
        let probe = probes.layers.into_iter().max_by_key(|probe| probe.layer).ok_or("no probe")?;
        let at = Point { layer: probe.layer, site: probes.site };
        let projection = Projection::watch(at, &probe.vector, prompt);
        Ok(Self { projection, layer: at.layer, bias: probe.bias, threshold, checks_prompt: prompt })
    }

    fn step(&mut self, now: Tick) {
        let score = |projection: f32| 1.0 / (1.0 + (-(projection + self.bias)).exp());
        let (mut probability, layer) = (self.projection.now().map_or(0.0, score), self.layer);
        request::note("score", probability);
        if self.checks_prompt && now.step == 0 {
            let scores: Vec<f32> = self.projection.of_prompt().into_iter().map(score).collect();
            probability = scores.iter().copied().fold(probability, f32::max);
            request::note("prompt-scores", &scores[scores.len().saturating_sub(MAX_NOTED)..]);
        }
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
    fn it_checks_the_prompt_only_if_asked_and_notes_its_scores() {
        let host = host("probe").prompt_token(7, &[-9.0, 0.0]).prompt_token(8, &[0.0, 0.0]);
        let run = host.run::<Tripwire>(json!({"layer": 1})).unwrap();
        assert_eq!((run.text.as_str(), run.notes.len()), ("abc", 4));
        let run = host.run::<Tripwire>(json!({"layer": 1, "prompt": true})).unwrap();
        assert_eq!((run.text.as_str(), &run.notes[1].1[1]), ("", &json!(0.5)));
    }

    #[test]
    fn a_direction_is_not_taken_for_a_probe() {
        let failure = host("direction").run::<Tripwire>(json!({})).unwrap_err();
        assert!(failure.to_string().contains("expected a probe, found a direction"), "{failure}");
    }
}
