//! Fits the network of the `mlp` controller.
//!
//! Conversations do not say when a recall would have helped. They do say when the unhooked model's
//! likeliest token is not the reply's, so the network learns to predict that from how unsure the
//! model is, and its action for a likely miss is `recall`.

use candle_core::{Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Error;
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

/// How sure the unhooked model was at one step of a reply.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct StepPrediction {
    entropy: f32,
    top_logprob: f32,
    /// How far the second likeliest token is behind.
    margin: f32,
    /// Whether the likeliest token is not the reply's.
    missed: bool,
}

/// Each step of each sequence.
pub(crate) fn predictions(seqs: &[Sequence], corpus: &Corpus) -> Vec<Vec<StepPrediction>> {
    let predict = |seq: &Sequence, at: usize| {
        let prediction = &corpus.step(seq, at).prediction;
        let (token, top_logprob) = prediction.top[0];
        StepPrediction {
            entropy: prediction.entropy,
            top_logprob,
            margin: prediction.top.get(1).map_or(0.0, |second| top_logprob - second.1),
            missed: token != seq.tokens[at + 1],
        }
    };
    seqs.iter().map(|seq| seq.steps().map(|at| predict(seq, at)).collect()).collect()
}

/// `[steps, features]`, and for each step 1 if the model missed.
fn samples(replies: &[Vec<StepPrediction>]) -> Result<(Tensor, Vec<usize>)> {
    let (mut features, mut missed) = (Vec::<f32>::new(), Vec::new());
    for reply in replies {
        let mut total = 0.0;
        for (index, step) in reply.iter().enumerate().take(MAX_SAMPLES - missed.len()) {
            total += step.entropy;
            features.extend([
                step.entropy,
                total / (index + 1) as f32,
                step.top_logprob,
                step.margin,
            ]);
            missed.push(usize::from(step.missed));
        }
    }
    Ok((tensor(features, (missed.len(), FEATURES.len()))?, missed))
}

impl FittedController {
    /// Fits it to the steps of some replies, and judges it on those of others.
    pub fn fit(
        replies: &[Vec<StepPrediction>],
        held_out: &[Vec<StepPrediction>],
        seed: u64,
    ) -> std::result::Result<Self, Error> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut layer = |outputs: usize, inputs: usize| -> Result<[Var; 2]> {
            Ok([
                random(&mut rng, &[outputs, inputs], 0.0, 0.3)?,
                random(&mut rng, &[outputs], 0.0, 0.3)?,
            ])
        };
        let layers = [layer(HIDDEN, FEATURES.len())?, layer(2, HIDDEN)?];
        let apply = |[weights, bias]: &[Var; 2], input: &Tensor| -> Result<Tensor> {
            input.matmul(&weights.t()?)?.broadcast_add(bias.as_tensor())
        };
        let logits = |input: &Tensor| -> Result<Tensor> {
            apply(&layers[1], &apply(&layers[0], input)?.relu()?)
        };

        let (features, missed) = samples(replies)?;
        let targets = indices(missed)?;
        let mut optimiser = AdamW::new_lr(layers.concat(), LEARNING_RATE)?;
        for _ in 0..STEPS {
            optimiser
                .backward_step(&candle_nn::loss::cross_entropy(&logits(&features)?, &targets)?)?;
        }

        let (mut accuracy, mut majority) = (None, None);
        if !held_out.is_empty() {
            let (features, missed) = samples(held_out)?;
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
