//! Lets a small network, read from an asset, choose an action at every step.
//!
//! ```json
//! {"version": 1,
//!  "features": ["entropy", "margin"],
//!  "layers": [{"weights": [[0, 0], [1, -1]], "bias": [0, -3]}],
//!  "actions": ["continue", {"ask": "Which one do you mean?"}]}
//! ```
//!
//! `weights` has a row for each output. A ReLU lies between layers. The last layer has one output
//! for each action, and the largest wins; on a tie, the first.

use serde::Deserialize;
use ws_guest::{Controller, Result, Tick, decode, observe, request};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    asset: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Mlp {
    version: u32,
    features: Vec<Feature>,
    layers: Vec<Layer>,
    actions: Vec<Action>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Feature {
    Step,
    Logprob,
    Entropy,
    /// The likeliest token's logprob.
    TopLogprob,
    /// How far that is ahead of the second's.
    Margin,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Layer {
    weights: Vec<Vec<f32>>,
    bias: Vec<f32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Continue,
    Temperature(f32),
    Halt(String),
    Ask(String),
}

impl Controller for Mlp {
    type Options = Options;

    fn start(options: Options) -> Result<Self> {
        let asset = options.asset.as_deref().unwrap_or("weights.json");
        let mlp: Self = request::json_asset(asset)?;
        mlp.check().map_err(|error| format!("asset `{asset}`: {error}"))?;
        Ok(mlp)
    }

    fn step(&mut self, now: Tick) {
        let mut values = self.inputs(now);
        for (depth, layer) in self.layers.iter().enumerate() {
            if depth > 0 {
                values.iter_mut().for_each(|value| *value = value.max(0.0));
            }
            let dot = |row: &[f32]| row.iter().zip(&values).map(|(w, x)| w * x).sum::<f32>();
            values = layer.weights.iter().zip(&layer.bias).map(|(row, b)| dot(row) + b).collect();
        }
        let best =
            (0..values.len()).fold(0, |best, i| if values[i] > values[best] { i } else { best });
        match &self.actions[best] {
            Action::Continue => {}
            Action::Temperature(value) => decode::temperature(*value),
            Action::Halt(reason) => decode::halt(reason),
            Action::Ask(question) => decode::ask(question),
        }
    }
}

impl Mlp {
    fn inputs(&self, now: Tick) -> Vec<f32> {
        // `top` costs a trip to the device, so it is pulled only if a feature reads it.
        let top = std::cell::LazyCell::new(|| observe::top(2));
        let read = |feature: &Feature| match feature {
            Feature::Step => now.step as f32,
            Feature::Logprob => now.logprob,
            Feature::Entropy => now.entropy,
            Feature::TopLogprob => top[0].1,
            Feature::Margin => top[0].1 - top[1].1,
        };
        self.features.iter().map(read).collect()
    }

    fn check(&self) -> Result<(), String> {
        if self.version != 1 {
            return Err(format!("expected version 1, found {}", self.version));
        }
        let mut width = self.features.len();
        for (index, Layer { weights, bias }) in self.layers.iter().enumerate() {
            let rows = bias.len();
            if weights.len() != rows || weights.iter().any(|row| row.len() != width) {
                return Err(format!("layer {index}: expected {rows} rows of {width} weights"));
            }
            width = rows;
        }
        let actions = self.actions.len();
        if actions == 0 || actions != width {
            return Err(format!("expected an action for each of {width} outputs, found {actions}"));
        }
        let out_of_range = |action: &Action| matches!(action, Action::Temperature(t) if !(0.0..=100.0).contains(t));
        if self.actions.iter().any(out_of_range) {
            return Err("expected temperatures from 0 to 100".into());
        }
        Ok(())
    }
}

ws_guest::export!(controller: Mlp);

#[cfg(test)]
mod tests;
