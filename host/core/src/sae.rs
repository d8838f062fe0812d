//! A sparse autoencoder, in one form for every library's files.

use std::sync::Arc;

use crate::{Clamp, Point, TopK};

/// The large product of an SAE, which a backend keeps one copy of.
pub struct Encoder {
    /// `[features, hidden]`.
    pub weights: Vec<f32>,
    /// `[features]`.
    pub bias: Vec<f32>,
}

/// What is done to an activation before it is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputScaling {
    /// Nothing.
    None,
    /// It is scaled to a root mean square of 1.
    ConstantNorm,
    /// It is centred, and divided by its sample standard deviation.
    LayerNorm,
}

/// Features are `encoder · (scaled input - centre) + bias`, where that is over their floor.
pub struct Sae {
    /// Where it was trained, if its files say.
    pub point: Option<Point>,
    /// What is done to the input first.
    pub scaling: InputScaling,
    /// `[hidden]`.
    pub centre: Vec<f32>,
    /// The product.
    pub encoder: Arc<Encoder>,
    /// `[features]`, none below 0.
    pub floors: Vec<f32>,
    /// How many of the largest features may be active.
    pub top_k: usize,
    /// `[features, hidden]`.
    pub decoder: Vec<f32>,
}

impl Sae {
    /// The width of its input.
    pub fn hidden_size(&self) -> usize {
        self.centre.len()
    }

    /// What the encoder takes for an activation.
    pub fn input(&self, activation: &[f32]) -> impl Iterator<Item = f32> {
        let count = activation.len() as f32;
        let squares = |mean: f32| activation.iter().map(|x| (x - mean).powi(2)).sum::<f32>();
        let (mean, size) = match self.scaling {
            InputScaling::None => (0.0, 1.0),
            InputScaling::ConstantNorm => {
                (0.0, (squares(0.0) / count).sqrt().max(f32::MIN_POSITIVE))
            }
            InputScaling::LayerNorm => {
                let mean = activation.iter().sum::<f32>() / count;
                (mean, (squares(mean) / (count - 1.0)).sqrt() + 1e-5)
            }
        };
        activation.iter().zip(&self.centre).map(move |(x, centre)| (x - mean) / size - centre)
    }

    /// The largest `count` active features, given the encoder's output.
    pub fn active(&self, encoded: &[f32], count: usize) -> Vec<(u32, f32)> {
        let all = (0..).zip(encoded.iter().copied());
        largest(all.filter(|&(at, value)| value > self.floors[at as usize]), count.min(self.top_k))
    }

    /// A level between the top k features and the others, given the encoder's output. Halfway leaves
    /// the most room for a feature that is measured again with other rounding.
    pub fn top_k_floor(&self, encoded: &[f32]) -> f32 {
        match largest((0..).zip(encoded.iter().copied()), self.top_k + 1)[..] {
            [.., (_, least_kept), (_, first_cut)] => least_kept.midpoint(first_cut),
            _ => f32::INFINITY,
        }
    }

    /// The edits that set features to values.
    pub fn clamps(self: &Arc<Self>, values: &[(u32, f32)]) -> Result<Vec<Clamp>, String> {
        let clamp = |(index, &(feature, value))| self.clamp(feature as usize, value, index > 0);
        values.iter().enumerate().map(clamp).collect()
    }

    fn clamp(
        self: &Arc<Self>,
        feature: usize,
        value: f32,
        is_joint: bool,
    ) -> Result<Clamp, String> {
        let (features, hidden) = (self.floors.len(), self.hidden_size());
        if feature >= features {
            return Err(format!("expected a feature below {features}, found {feature}"));
        }
        if self.scaling != InputScaling::None {
            return Err("an SAE that normalises its input can be read, but not clamped".into());
        }
        let [read, write] =
            [&self.encoder.weights, &self.decoder].map(|rows| &rows[feature * hidden..][..hidden]);
        let at_centre: f32 = read.iter().zip(&self.centre).map(|(a, b)| a * b).sum();
        let (bias, floor) = (self.encoder.bias[feature] - at_centre, self.floors[feature]);
        let top_k = (self.top_k < features).then(|| TopK(self.clone()));
        Ok(Clamp { read: read.into(), bias, floor, write: write.into(), value, is_joint, top_k })
    }
}

/// The `count` largest values, the largest first; among equals, the lowest index first.
pub fn largest(values: impl Iterator<Item = (u32, f32)>, count: usize) -> Vec<(u32, f32)> {
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut values: Vec<_> = values.collect();
    if count < values.len() {
        values.select_nth_unstable_by(count, order);
        values.truncate(count);
        values.shrink_to_fit();
    }
    values.sort_unstable_by(order);
    values
}
