//! The optimiser's loop, one step at a time.

use candle_core::backprop::GradStore;
use candle_core::{Result as TensorResult, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};
use ws_core::Workspace;
use ws_model::Weights;

use crate::corpus::{Corpus, Sequence, Trie};
use crate::decoder::Decoder;
use crate::hooked::{self, Gate, HookedOutput, Window};
use crate::latent::WorkspaceTensors;
use crate::loss::{self, LossTerm, Score};
use crate::parameters::{Group, Parameters};
use crate::sampler::BatchSampler;
use crate::{Data, Error, Example, FittedController, HookSettings, Settings, controller};

/// Steps over which the learning rates rise at the start.
const WARMUP_STEPS: f64 = 8.0;
/// The share of the rates that is left at the end.
const FINAL_LR_SCALE: f64 = 0.05;
/// Gradients with a larger norm are clipped.
const MAX_GRAD_NORM: f32 = 1.0;
/// Held-out texts that are run together.
const EVALUATION_BATCH: usize = 8;
/// The default of `--memory-mib`.
const MEMORY_MIB: usize = 12288;

/// One step's terms before their weights, measured before its update.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Losses {
    /// Counts from 1.
    pub step: usize,
    /// The replies' cross-entropy, in nats a token.
    pub reply: f32,
    /// The divergence from the base model on them.
    pub reply_kl: f32,
    /// The same on anchor text; 0 without any.
    pub anchor_kl: f32,
    /// What `--l2` weighs.
    pub l2: f32,
    /// What `--sparsity` weighs.
    pub sparsity: f32,
    /// The gradient's norm before clipping.
    pub gradient: f32,
}

/// Which steps of an evaluation the adapter acts at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gating {
    /// None: the base model.
    Off,
    /// The first alone, as under a gate that never opens.
    FirstStep,
    /// All of them.
    Open,
}

/// How some held-out texts are predicted, with their own tokens as the input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Scores {
    /// Cross-entropy, in nats a token.
    pub loss: f32,
    /// The divergence from the base model, in nats a token.
    pub kl: f32,
    /// The share of the texts in which every token is the likeliest.
    pub exact: f32,
}

/// The held-out scores under one gating.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Evaluation {
    /// Steps taken so far.
    pub step: usize,
    /// Where the adapter acted.
    pub gating: Gating,
    /// None if no reply is held out.
    pub replies: Option<Scores>,
    /// None if no anchor is held out.
    pub anchors: Option<Scores>,
}

/// A model, its cached unhooked pass, and the adapter so far.
pub struct Trainer {
    hooking: HookSettings,
    settings: Settings,
    decoder: Decoder,
    corpus: Corpus,
    replies: Vec<Sequence>,
    held_out_replies: Vec<Sequence>,
    anchors: Vec<Sequence>,
    held_out_anchors: Vec<Sequence>,
    parameters: Parameters,
    /// Each with its full learning rate.
    optimisers: Vec<(AdamW, f64)>,
    sampler: BatchSampler,
    taken: usize,
}

fn mean(scores: &[Score], term: fn(&Score) -> f32) -> f32 {
    scores.iter().map(term).sum::<f32>() / scores.len().max(1) as f32
}

impl Trainer {
    /// Dequantises the model and runs the unhooked pass. `progress` is called with the tokens done
    /// and the total.
    pub fn new(
        weights: &Weights,
        data: &Data,
        hooking: HookSettings,
        settings: Settings,
        progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        let spec = &weights.spec;
        settings.check()?;
        hooking.check(spec)?;
        data.check(spec)?;
        let mut trie = Trie::default();
        let mut add = |examples: &[Example]| -> Result<Vec<Sequence>, Error> {
            examples.iter().map(|example| trie.add(example, spec)).collect()
        };
        let (replies, held_out_replies) = (add(&data.replies)?, add(&data.held_out_replies)?);
        let (anchors, held_out_anchors) = (add(&data.anchors)?, add(&data.held_out_anchors)?);
        let model = Decoder::bytes(spec).div_ceil(1 << 20);
        let cache = trie.bytes(spec, hooking.layers.len()).div_ceil(1 << 20);
        let allowed = settings.memory_mib.unwrap_or(MEMORY_MIB);
        if model + cache > allowed {
            return Err(Error::Invalid(format!(
                "the model in F32 needs {model} MiB and the cached examples {cache} MiB, \
                 and --memory-mib allows {allowed}"
            )));
        }

        let decoder = Decoder::new(weights)?;
        let corpus = trie.run(&decoder, &hooking.layers, progress)?;
        let mut rng = SmallRng::seed_from_u64(settings.seed);
        let parameters = Parameters::new(spec, &hooking, &settings, &corpus, &mut rng)?;
        // The betas are low because the entries' gradients start tiny and grow quickly.
        let adam = ParamsAdamW { lr: 0.0, beta1: 0.85, beta2: 0.95, eps: 1e-10, weight_decay: 0.0 };
        let mut optimisers = Vec::new();
        for (group, rate) in [
            (Group::Slots, settings.slot_rate),
            (Group::Entries, settings.entry_rate),
            (Group::Delta, settings.delta_rate),
        ] {
            let members = parameters.0.iter().filter(|parameter| parameter.group == group);
            let variables = members.map(|parameter| parameter.variable.clone()).collect();
            optimisers.push((AdamW::new(variables, adam.clone())?, rate));
        }
        Ok(Self {
            hooking,
            settings,
            decoder,
            corpus,
            replies,
            held_out_replies,
            anchors,
            held_out_anchors,
            parameters,
            optimisers,
            sampler: BatchSampler::new(rng),
            taken: 0,
        })
    }

    /// Samples a batch and updates the adapter. The learning rates decay over [`Settings::steps`].
    pub fn step(&mut self) -> Result<Losses, Error> {
        let settings = &self.settings;
        let mut windows = self.sampler.replies(&self.replies, settings);
        let anchors = self.sampler.anchors(&self.anchors, &self.corpus, settings);
        let mut terms = self.loss_terms(&windows, 1.0, settings.reply_kl);
        let reply_steps = terms.len();
        terms.extend(self.loss_terms(&anchors, 0.0, settings.kl));
        windows.extend(anchors);

        let latent = self.parameters.latent(&self.hooking, true)?;
        let outcome = self.run(&latent, &windows)?;
        let (fit, scores) = loss::compute(&self.decoder, &outcome.output, &terms)?;
        let l2 = outcome.delta_size.add(&self.parameters.entry_size()?)?;
        let visibility = candle_nn::ops::sigmoid(&latent.logit_bias)?.mean_all()?;
        let sparsity = outcome.openness.add(&visibility)?;
        let penalty =
            l2.affine(settings.l2, 0.0)?.add(&sparsity.affine(settings.sparsity, 0.0)?)?;
        let mut gradients = fit.add(&penalty)?.backward()?;
        let gradient = self.clip(&mut gradients)?;
        if !gradient.is_finite() {
            return Err(Error::Diverged(self.taken + 1));
        }

        self.taken += 1;
        let (taken, steps) = (self.taken as f64, self.settings.steps as f64);
        // The rate is constant after the warm-up, and decays linearly through the second half.
        let share = (taken / WARMUP_STEPS).min(1.0)
            * (2.0 * (1.0 - taken / steps)).clamp(FINAL_LR_SCALE, 1.0);
        for (optimiser, rate) in &mut self.optimisers {
            optimiser.set_learning_rate(*rate * share);
            optimiser.step(&gradients)?;
        }
        let (replies, anchors) = scores.split_at(reply_steps);
        Ok(Losses {
            step: self.taken,
            reply: mean(replies, |score| score.loss),
            reply_kl: mean(replies, |score| score.kl),
            anchor_kl: mean(anchors, |score| score.kl),
            l2: l2.to_scalar()?,
            sparsity: sparsity.to_scalar()?,
            gradient,
        })
    }

    /// Scores the held-out texts. As in training, the slots come from the unhooked pass.
    pub fn evaluate(&self, gating: Gating) -> Result<Evaluation, Error> {
        let latent = self.parameters.latent(&self.hooking, false)?;
        Ok(Evaluation {
            step: self.taken,
            gating,
            replies: self.score(&latent, &self.held_out_replies, gating)?,
            anchors: self.score(&latent, &self.held_out_anchors, gating)?,
        })
    }

    /// The probes, slots and adapter as they are now.
    pub fn workspace(&self) -> Result<Workspace, Error> {
        Ok(self.parameters.workspace(&self.hooking, self.settings.rank)?)
    }

    /// Fits the `mlp` controller to the replies' unhooked pass.
    pub fn controller(&self) -> Result<FittedController, Error> {
        let [replies, held_out] = [&self.replies, &self.held_out_replies]
            .map(|seqs| controller::predictions(seqs, &self.corpus));
        FittedController::fit(&replies, &held_out, self.settings.seed)
    }

    /// A loss term for each step. The weights are divided evenly among the steps.
    fn loss_terms(&self, windows: &[Window<'_>], ce: f32, kl: f32) -> Vec<LossTerm<'_>> {
        let steps = windows.iter().map(|window| window.gates.len()).sum::<usize>() as f32;
        let mut terms = Vec::new();
        for window in windows {
            for at in window.positions() {
                let target = window.seq.tokens[at + 1];
                let base = &self.corpus.step(window.seq, at).prediction;
                terms.push(LossTerm { target, base, ce_weight: ce / steps, kl_weight: kl / steps });
            }
        }
        terms
    }

    fn run(&self, latent: &WorkspaceTensors, windows: &[Window<'_>]) -> TensorResult<HookedOutput> {
        let mut residuals: Vec<Vec<&[f32]>> = Vec::new();
        for window in windows {
            let steps = window.positions().map(|at| self.corpus.step(window.seq, at));
            residuals.push(steps.map(|step| step.residuals.as_slice()).collect());
        }
        let slots = latent.slots(&residuals)?;
        hooked::run(&self.decoder, &self.corpus, &self.hooking, latent, windows, &slots)
    }

    /// Clips the gradient to [`MAX_GRAD_NORM`], and returns its norm before clipping.
    fn clip(&self, gradients: &mut GradStore) -> TensorResult<f32> {
        let variables = self.parameters.0.iter().map(|parameter| parameter.variable.as_tensor());
        let found: Vec<(&Tensor, Tensor)> = variables
            .filter_map(|variable| Some((variable, gradients.get(variable)?.detach())))
            .collect();
        let mut square = 0.0_f32;
        for (_, gradient) in &found {
            square += gradient.sqr()?.sum_all()?.to_scalar::<f32>()?;
        }
        let scale = f64::from(MAX_GRAD_NORM / square.sqrt().max(MAX_GRAD_NORM));
        for (variable, gradient) in found {
            gradients.insert(variable, gradient.affine(scale, 0.0)?);
        }
        Ok(square.sqrt())
    }

    fn score(
        &self,
        latent: &WorkspaceTensors,
        seqs: &[Sequence],
        gating: Gating,
    ) -> TensorResult<Option<Scores>> {
        let (mut scores, mut exact) = (Vec::new(), 0_usize);
        for batch in seqs.chunks(EVALUATION_BATCH) {
            let mut windows = Vec::new();
            for seq in batch {
                let open = |at: usize| {
                    gating == Gating::Open || (gating == Gating::FirstStep && at == seq.first)
                };
                let gates = seq.steps().map(open).map(Gate::new).collect();
                windows.push(Window { seq, start: seq.first, gates });
            }
            let output = self.run(latent, &windows)?.output;
            let (_, found) =
                loss::compute(&self.decoder, &output, &self.loss_terms(&windows, 0.0, 0.0))?;
            let mut found = found.into_iter();
            for seq in batch {
                let own: Vec<Score> = found.by_ref().take(seq.steps().len()).collect();
                exact += usize::from(own.iter().all(|score| score.right));
                scores.extend(own);
            }
        }
        Ok((!seqs.is_empty()).then(|| Scores {
            loss: mean(&scores, |score| score.loss),
            kl: mean(&scores, |score| score.kl),
            exact: exact as f32 / seqs.len() as f32,
        }))
    }
}
