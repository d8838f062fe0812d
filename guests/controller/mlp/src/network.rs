//! The asset that holds the network.
//!
//! ```json
//! {"version": 2,
//!  "features": ["entropy", {"signal": "memory-hits"}],
//!  "layers": [{"weights": [[0, 0], [1, -2]], "bias": [0, -3]}],
//!  "actions": ["continue", "recall"]}
//! ```
//!
//! `weights` has a row for each output. A ReLU lies between layers. The last layer has one output
//! for each action, and the largest wins; on a tie, the first. Version 1 is a subset of version 2.

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    version: u32,
    pub features: Vec<Feature>,
    layers: Vec<Layer>,
    actions: Vec<Action>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    Step,
    Logprob,
    Entropy,
    /// Over the steps so far, this one included.
    MeanEntropy,
    /// The likeliest token's logprob.
    TopLogprob,
    /// How far that is ahead of the second's.
    Margin,
    /// One of the host's signals, such as `slot-drift` or `memory-hits`.
    Signal(String),
    /// The mean of the slots after this step. It is as many inputs as a slot is wide, given here.
    MeanSlot(u16),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Layer {
    weights: Vec<Vec<f32>>,
    bias: Vec<f32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Continue,
    Temperature(f32),
    Halt(String),
    Ask(String),
    /// Searches memory for the end of the reply so far.
    Recall,
}

impl Network {
    pub fn choose(&self, mut values: Vec<f32>) -> &Action {
        for (depth, layer) in self.layers.iter().enumerate() {
            if depth > 0 {
                values.iter_mut().for_each(|value| *value = value.max(0.0));
            }
            let dot = |row: &[f32]| row.iter().zip(&values).map(|(w, x)| w * x).sum::<f32>();
            values = layer.weights.iter().zip(&layer.bias).map(|(row, b)| dot(row) + b).collect();
        }
        let best =
            (0..values.len()).fold(0, |best, i| if values[i] > values[best] { i } else { best });
        &self.actions[best]
    }

    pub fn check(&self) -> Result<(), String> {
        if !(1..=2).contains(&self.version) {
            return Err(format!("expected version 1 or 2, found {}", self.version));
        }
        let inputs = |feature: &Feature| match feature {
            Feature::MeanSlot(width) => usize::from(*width),
            _ => 1,
        };
        let mut width: usize = self.features.iter().map(inputs).sum();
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
