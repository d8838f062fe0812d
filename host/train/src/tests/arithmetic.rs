//! The hooked pass, against serving and against its own gradient.

use std::sync::Arc;

use candle_core::{Tensor, Var};
use ws_core::{
    Backend, BackendOptions, BatchEntry, Entries, ModelSpec, Token, VirtualPage, VirtualPages,
    Workspace, WorkspaceInput,
};
use ws_cpu::{CpuBackend, CpuOptions, Precision};
use ws_model::{Weights, synth};

use super::{example, gpt_oss, hooking, tokens, weights};
use crate::corpus::{Corpus, Sequence, Trie};
use crate::decoder::Decoder;
use crate::hooked::{self, Gate, Window};
use crate::latent::WorkspaceTensors;
use crate::loss::{self, LossTerm};
use crate::ops::{tensor, to_floats};

const STRENGTHS: [f32; 7] = [1.0, 1.0, 0.0, 0.4, 1.0, 0.0, 1.0];

/// A random adapter, and two texts of different lengths with a common prefix.
struct Case {
    weights: Weights,
    workspace: Workspace,
    decoder: Decoder,
    corpus: Corpus,
    seqs: Vec<Sequence>,
}

/// What the backend gave at one step.
struct Served {
    slots_before: Vec<f32>,
    residuals: Vec<f32>,
    top: Vec<(Token, f32)>,
}

impl Case {
    fn new(spec: &ModelSpec, shared: bool) -> Self {
        let (weights, hooking) = (weights(spec), hooking());
        let plain = Workspace::seeded(spec.hidden_size, &hooking.layers, hooking.shape, 1);
        let adapter = Some(synth::adapter(spec, &plain, hooking.nvirt, 4, shared, 2));
        let mut trie = Trie::default();
        let examples = [example(0, tokens(5, 7)), example(1, tokens(7, 8))];
        let seqs = examples.iter().map(|example| trie.add(example, spec).unwrap()).collect();
        let decoder = Decoder::new(&weights).unwrap();
        let corpus = trie.run(&decoder, &hooking.layers, |_, _| {}).unwrap();
        Self { weights, workspace: Workspace { adapter, ..plain }, decoder, corpus, seqs }
    }

    fn tensors(&self) -> Vec<Tensor> {
        let tensors = self.workspace.tensors(&self.weights.spec).into_iter();
        tensors.map(|(_, shape, values)| tensor(values.to_vec(), shape).unwrap()).collect()
    }

    /// The slots, and what the head reads, when the probes read these residuals.
    fn run(&self, tensors: &[Tensor], residuals: &[Vec<&[f32]>]) -> (Tensor, Tensor) {
        let (hooking, mut windows) = (hooking(), Vec::new());
        for seq in &self.seqs {
            let gates = STRENGTHS.map(|strength| Gate { strength, ..Gate::default() });
            windows.push(Window {
                seq,
                start: seq.first,
                gates: gates[..seq.steps().len()].to_vec(),
            });
        }
        let latent = WorkspaceTensors::new(tensors, hooking.shape.iterations);
        let slots = latent.slots(residuals).unwrap();
        let outcome = hooked::run(&self.decoder, &self.corpus, &hooking, &latent, &windows, &slots);
        (slots, outcome.unwrap().output)
    }

    /// Cross-entropy plus divergence.
    fn loss(&self, tensors: &[Tensor]) -> Tensor {
        let (mut residuals, mut terms) = (Vec::new(), Vec::new());
        for seq in &self.seqs {
            let mut own = Vec::new();
            for at in seq.steps() {
                let step = self.corpus.step(seq, at);
                own.push(step.residuals.as_slice());
                terms.push(LossTerm {
                    target: seq.tokens[at + 1],
                    base: &step.prediction,
                    ce_weight: 0.1,
                    kl_weight: 0.2,
                });
            }
            residuals.push(own);
        }
        loss::compute(&self.decoder, &self.run(tensors, &residuals).1, &terms).unwrap().0
    }

    /// Runs a text on the CPU backend, as the engine would.
    fn serve(&self, seq: &Sequence) -> Vec<Served> {
        let hooking = hooking();
        let (hooks, count) = (hooking.layers.len(), hooking.nvirt);
        let options = BackendOptions {
            hooked_layers: hooking.layers.clone(),
            max_write_ratio: hooking.max_write_ratio,
            workspace: Some(Arc::new(self.workspace.clone())),
            ..BackendOptions::default()
        };
        let exact = CpuOptions { precision: Precision::F32, threads: Some(1) };
        let mut backend = CpuBackend::new(self.weights.clone(), options, exact).unwrap();
        let paged = BatchEntry { full_pages: &[0], window_pages: &[0], ..BatchEntry::default() };
        backend.step(&[BatchEntry { tokens: &seq.tokens[..seq.first], ..paged.clone() }]).unwrap();

        let (mut slots, mut served) = (self.workspace.initial.clone(), Vec::new());
        for (step, at) in seq.steps().enumerate() {
            let (entries, strengths) =
                ((1_u32 << (count * (step + 1))) - 1, vec![STRENGTHS[step]; hooks]);
            let row = BatchEntry {
                tokens: &seq.tokens[at..=at],
                cache_index: at,
                position: at,
                synthesised: VirtualPages {
                    pages: &[VirtualPage { page: 1, entries }],
                    layers: 0b1011,
                },
                samples: true,
                workspace: Some(WorkspaceInput {
                    slots: &slots,
                    offers: &[],
                    entries: Some(Entries { page: 1, first: count * step, count }),
                    kv_strength: &strengths,
                    delta_strength: &strengths,
                }),
                ..paged.clone()
            };
            backend.step(&[row]).unwrap();
            served.push(Served {
                slots_before: std::mem::replace(
                    &mut slots,
                    backend.workspace_output(0).unwrap().slots.to_vec(),
                ),
                residuals: (0..hooks).flat_map(|hook| backend.residual(0, hook).unwrap()).collect(),
                top: backend.top(0, 20).unwrap(),
            });
        }
        served
    }
}

#[test]
fn slots_and_logits_equal_the_cpu_backends_when_the_probes_read_the_same_residuals() {
    for (spec, shared) in [(gpt_oss(), true), (synth::tiny_llama(), false)] {
        let case = Case::new(&spec, shared);
        let served: Vec<Vec<Served>> = case.seqs.iter().map(|seq| case.serve(seq)).collect();
        let residuals: Vec<Vec<&[f32]>> = served
            .iter()
            .map(|steps| steps.iter().map(|step| step.residuals.as_slice()).collect())
            .collect();
        let (slots, output) = case.run(&case.tensors(), &residuals);

        let expected = served.iter().flatten().flat_map(|step| &step.slots_before);
        for (found, expected) in to_floats(&slots).unwrap().iter().zip(expected) {
            assert!((found - expected).abs() < 1e-4, "a slot has {found}, not {expected}");
        }
        let mut logits = case.decoder.logits(&output).unwrap();
        assert_eq!(logits.len(), 12 * spec.vocab_size);
        for (found, step) in logits.chunks_mut(spec.vocab_size).zip(served.iter().flatten()) {
            loss::log_softmax(found);
            for &(token, expected) in &step.top {
                let found = found[token as usize];
                assert!(
                    (found - expected).abs() < 1e-3,
                    "{:?}: {found} is not {expected}",
                    spec.family
                );
            }
        }
        let seq = &case.seqs[0];
        let (base, hooked) = (&case.corpus.step(seq, seq.first).prediction.top, &served[0][0].top);
        let moved = base.iter().zip(hooked).any(|(base, hooked)| (base.1 - hooked.1).abs() > 0.02);
        assert!(moved, "the adapter should change the logits");
    }
}

#[test]
fn gradients_through_the_frozen_model_match_finite_differences() {
    const CHANGE: f64 = 0.004;
    // With every expert active, no nudge can change a route.
    for spec in [ModelSpec { active_experts: 4, ..gpt_oss() }, synth::tiny_llama()] {
        let case = Case::new(&spec, false);
        let tensors = case.tensors();
        for (index, (name, ..)) in case.workspace.tensors(&spec).into_iter().enumerate() {
            if !["entry_bias", "logit_bias", "delta_out"].contains(&name) {
                continue;
            }
            let loss_with = |value: Tensor| {
                let mut tensors = tensors.clone();
                tensors[index] = value;
                case.loss(&tensors)
            };
            let variable = Var::from_tensor(&tensors[index]).unwrap().as_tensor().clone();
            let gradient =
                loss_with(variable.clone()).backward().unwrap().remove(&variable).unwrap().detach();
            let square: f32 = to_floats(&gradient).unwrap().iter().map(|value| value * value).sum();
            // If the gradient is right, these nudges change the loss by `CHANGE` each way.
            let [up, down] = [CHANGE, -CHANGE].map(|change| {
                let nudge = gradient.affine(change / f64::from(square), 0.0).unwrap();
                loss_with(tensors[index].add(&nudge).unwrap()).to_scalar::<f32>().unwrap()
            });
            let ratio = f64::from(up - down) / (2.0 * CHANGE);
            assert!((ratio - 1.0).abs() < 0.05, "{:?}, {name}: {ratio}", spec.family);
        }
    }
}
