//! Draws a step's replies and anchor windows, and their gates.

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use crate::Settings;
use crate::corpus::{Corpus, Text};
use crate::hooked::{Gate, Window};

pub struct Sampler {
    rng: SmallRng,
    /// The replies that this epoch has yet to use.
    unused: Vec<usize>,
}

impl Sampler {
    pub fn new(rng: SmallRng) -> Self {
        Self { rng, unused: Vec::new() }
    }

    /// Whole replies. The first step is always open, as in serving.
    ///
    /// Once a reply is learnt its entropy is low, and an entropy gate stays shut. So most replies
    /// have few other open steps or none, and the first step's entries must carry them.
    pub fn replies<'a>(&mut self, texts: &'a [Text], settings: &Settings) -> Vec<Window<'a>> {
        let (rng, mut windows, mut tokens) = (&mut self.rng, Vec::new(), 0);
        while tokens < settings.batch_tokens {
            let Some(index) = self.unused.pop() else {
                self.unused.extend(0..texts.len());
                self.unused.shuffle(rng);
                continue;
            };
            let text = &texts[index];
            let rate = if rng.random_bool(settings.open_share) {
                1.0
            } else {
                rng.random::<f64>().powi(3)
            };
            let gates = text.steps().map(|at| Gate::new(at == text.first || rng.random_bool(rate)));
            windows.push(Window { text, start: text.first, gates: gates.collect() });
            tokens += text.steps().len();
        }
        windows
    }

    /// Windows at random places. An anchor should keep the base's entropies, so they set the gate.
    pub fn anchors<'a>(
        &mut self,
        texts: &'a [Text],
        corpus: &Corpus,
        settings: &Settings,
    ) -> Vec<Window<'a>> {
        let mut windows = Vec::new();
        while !texts.is_empty() && windows.len() < settings.anchor_windows {
            let text = &texts[self.rng.random_range(0..texts.len())];
            let len = settings.window_tokens.min(text.steps().len());
            let start = self.rng.random_range(text.first..=text.steps().end - len);
            let held = self.rng.random_bool(settings.open_share);
            let unsure = |at: usize| corpus.step(text, at).belief.entropy > settings.gate_threshold;
            let gate = |at: usize| Gate::new(held || at == start || unsure(at - 1));
            let mut gates: Vec<Gate> = (start..start + len).map(gate).collect();
            if self.rng.random_bool(settings.crowded_share) {
                self.crowd(&mut gates, settings.crowd_steps);
            }
            windows.push(Window { text, start, gates });
        }
        windows
    }

    /// Makes a short window's entries stand in for those of a long reply: older, and more of them.
    fn crowd(&mut self, gates: &mut [Gate], most: usize) {
        let earlier = self.rng.random_range(0..=most);
        // A step sees half of its window's entries on average.
        let copies = 2.0 * earlier as f32 / gates.len() as f32;
        // However long a reply is, it has one first step.
        gates[0].age = earlier as f32;
        for gate in &mut gates[1..] {
            (gate.age, gate.copies) = (self.rng.random_range(0..=earlier) as f32, copies);
        }
    }
}
