//! Samples a step's replies and anchor windows, and their gates.

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use crate::Settings;
use crate::corpus::{Corpus, Sequence};
use crate::hooked::{Gate, Window};

pub struct BatchSampler {
    rng: SmallRng,
    /// The replies that this epoch has yet to use.
    unused: Vec<usize>,
}

impl BatchSampler {
    pub fn new(rng: SmallRng) -> Self {
        Self { rng, unused: Vec::new() }
    }

    /// Whole replies. The first step is always open, as in serving.
    ///
    /// Once a reply is learnt its entropy is low, and an entropy gate stays shut. So most replies
    /// have few other open steps or none, and the first step's entries must carry them.
    pub fn replies<'a>(&mut self, seqs: &'a [Sequence], settings: &Settings) -> Vec<Window<'a>> {
        let (rng, mut windows, mut tokens) = (&mut self.rng, Vec::new(), 0);
        while tokens < settings.batch_tokens {
            let Some(index) = self.unused.pop() else {
                self.unused.extend(0..seqs.len());
                self.unused.shuffle(rng);
                continue;
            };
            let seq = &seqs[index];
            let rate = if rng.random_bool(settings.open_share) {
                1.0
            } else {
                rng.random::<f64>().powi(3)
            };
            let gates = seq.steps().map(|at| Gate::new(at == seq.first || rng.random_bool(rate)));
            windows.push(Window { seq, start: seq.first, gates: gates.collect() });
            tokens += seq.steps().len();
        }
        windows
    }

    /// Windows at random offsets. An anchor should keep the base's entropies, so they set the gate.
    pub fn anchors<'a>(
        &mut self,
        seqs: &'a [Sequence],
        corpus: &Corpus,
        settings: &Settings,
    ) -> Vec<Window<'a>> {
        let mut windows = Vec::new();
        while !seqs.is_empty() && windows.len() < settings.anchor_windows {
            let seq = &seqs[self.rng.random_range(0..seqs.len())];
            let len = settings.window_tokens.min(seq.steps().len());
            let start = self.rng.random_range(seq.first..=seq.steps().end - len);
            let held = self.rng.random_bool(settings.open_share);
            let unsure =
                |at: usize| corpus.step(seq, at).prediction.entropy > settings.gate_threshold;
            let gate = |at: usize| Gate::new(held || at == start || unsure(at - 1));
            let mut gates: Vec<Gate> = (start..start + len).map(gate).collect();
            if self.rng.random_bool(settings.crowded_share) {
                self.crowd(&mut gates, settings.crowd_steps);
            }
            windows.push(Window { seq, start, gates });
        }
        windows
    }

    /// Makes a short window's entries stand in for those of a long reply: older, and more of them.
    fn crowd(&mut self, gates: &mut [Gate], most: usize) {
        let earlier = self.rng.random_range(0..=most);
        // A step sees half of its window's entries on average.
        let copies = 2.0 * earlier as f32 / gates.len() as f32;
        // A reply has only one first step, so that step's entries are aged but not copied.
        gates[0].age = earlier as f32;
        for gate in &mut gates[1..] {
            (gate.age, gate.copies) = (self.rng.random_range(0..=earlier) as f32, copies);
        }
    }
}
