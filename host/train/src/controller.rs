//! Fits the network of the `mlp` controller.
//!
//! Conversations do not say when a recall would have helped. They do say when the unhooked model's
//! likeliest token is not the reply's, so the network learns to predict that from how unsure the
//! model is, and its action for a likely miss is `recall`.

use candle_core::{Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer};
use rand::rngs::SmallRng;
use serde::Serialize;
use serde_json::{Value, json};

use crate::corpus::{Corpus, Sequence};
use crate::ops::{indices, tensor, to_floats};
use crate::parameters::random;

const FEATURES: [&str; 4] = ["entropy", "mean_entropy", "top_logprob", "margin"];
const HIDDEN: usize = 8;
const STEPS: usize = 200;
const LEARNING_RATE: f64 = 0.02;
const MAX_SAMPLES: usize = 8192;

/// The `mlp` controller's weights, and how well they do.
#[derive(Clone, Debug, Serialize)]
pub struct FittedController {
    /// The guest's asset.
    #[serde(skip)]
    pub asset: Value,
    /// The share of held-out steps that it gets right; none if there are none.
    pub accuracy: Option<f32>,
    /// The accuracy of always predicting the majority class.
    pub majority: Option<f32>,
}

/// `[steps, features]`, and for each step 1 if the model missed.
fn samples(seqs: &[Sequence], corpus: &Corpus) -> Result<(Tensor, Vec<usize>)> {
    let (mut features, mut missed) = (Vec::<f32>::new(), Vec::new());
    for seq in seqs {
        let mut total = 0.0;
        for (step, at) in seq.steps().enumerate().take(MAX_SAMPLES - missed.len()) {
            let prediction = &corpus.step(seq, at).prediction;
            let (token, best) = prediction.top[0];
            let margin = prediction.top.get(1).map_or(0.0, |second| best - second.1);
            total += prediction.entropy;
            features.extend([prediction.entropy, total / (step + 1) as f32, best, margin]);
            missed.push(usize::from(token != seq.tokens[at + 1]));
        }
    }
    Ok((tensor(features, (missed.len(), FEATURES.len()))?, missed))
}

impl FittedController {
    pub(crate) fn fit(
        seqs: &[Sequence],
        held_out: &[Sequence],
        corpus: &Corpus,
        rng: &mut SmallRng,
    ) -> Result<Self> {
        let mut layer = |outputs: usize, inputs: usize| -> Result<[Var; 2]> {
            Ok([random(rng, &[outputs, inputs], 0.0, 0.3)?, random(rng, &[outputs], 0.0, 0.3)?])
        };
        let layers = [layer(HIDDEN, FEATURES.len())?, layer(2, HIDDEN)?];
        let apply = |[weights, bias]: &[Var; 2], input: &Tensor| -> Result<Tensor> {
            input.matmul(&weights.t()?)?.broadcast_add(bias.as_tensor())
        };
        let logits = |input: &Tensor| -> Result<Tensor> {
            apply(&layers[1], &apply(&layers[0], input)?.relu()?)
        };

        let (features, missed) = samples(seqs, corpus)?;
        let targets = indices(missed)?;
        let mut optimiser = AdamW::new_lr(layers.concat(), LEARNING_RATE)?;
        for _ in 0..STEPS {
            optimiser
                .backward_step(&candle_nn::loss::cross_entropy(&logits(&features)?, &targets)?)?;
        }

        let (mut accuracy, mut majority) = (None, None);
        if !held_out.is_empty() {
            let (features, missed) = samples(held_out, corpus)?;
            let outputs = logits(&features)?.to_vec2::<f32>()?;
            let answers = outputs.iter().map(|output| usize::from(output[1] > output[0]));
            let right = answers.zip(&missed).filter(|&(answer, &truth)| answer == truth).count();
            let (misses, count) = (missed.iter().sum::<usize>(), missed.len());
            accuracy = Some(right as f32 / count as f32);
            majority = Some(misses.max(count - misses) as f32 / count as f32);
        }
        let mut written = Vec::new();
        for [weights, bias] in &layers {
            let (weights, bias) = (weights.to_vec2::<f32>()?, to_floats(bias.as_tensor())?);
            written.push(json!({"weights": weights, "bias": bias}));
        }
        let actions = ["continue", "recall"];
        let asset =
            json!({"version": 2, "features": FEATURES, "layers": written, "actions": actions});
        Ok(Self { asset, accuracy, majority })
    }
}
