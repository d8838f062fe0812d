//! Runs a batch's taps, and an SAE's encoder.

use ws_core::{BatchEntry, Encoder, Op, Point, Tap, TopK};

use crate::device::Device;
use crate::ops::{add_scaled, dot};
use crate::thread_pool::strips;

impl Device {
    /// From `[rows, hidden]` to `[rows, features]`.
    pub fn encode(&self, encoder: &Encoder, rows: &[f32]) -> Vec<f32> {
        const STRIP: usize = 256;
        let features = encoder.bias.len();
        let hidden = encoder.weights.len() / features;
        let mut encoded = encoder.bias.repeat(rows.len() / hidden);
        let tasks = strips(&mut encoded, features, STRIP).into_iter();
        let tasks = tasks.zip(encoder.weights.chunks(STRIP * hidden));
        self.thread_pool.for_each(tasks, |(mut outputs, weights)| {
            for (feature, weights) in weights.chunks_exact(hidden).enumerate() {
                for (output, row) in outputs.iter_mut().zip(rows.chunks_exact(hidden)) {
                    output[feature] += dot(weights, row);
                }
            }
        });
        encoded
    }
}

/// The taps of one pass, and what they have read so far.
pub(crate) struct TapRunner<'a> {
    /// Each with its entry's first token in the step, and the index of its reading.
    taps: Vec<(&'a Tap, usize, usize)>,
    width: usize,
    device: &'a Device,
    pub readings: Vec<Vec<f32>>,
}

impl<'a> TapRunner<'a> {
    pub fn new(batch: &[BatchEntry<'a>], width: usize, device: &'a Device) -> Self {
        let (mut taps, mut readings, mut first) = (Vec::new(), Vec::new(), 0);
        for entry in batch {
            for tap in entry.taps {
                taps.push((tap, first, readings.len()));
                readings.extend((tap.op.reading_width(width) > 0).then(Vec::new));
            }
            first += entry.tokens.len();
        }
        Self { taps, width, device, readings }
    }

    pub fn any(&self, is_wanted: impl Fn(Point) -> bool) -> bool {
        self.taps.iter().any(|(tap, ..)| is_wanted(tap.point))
    }

    /// Runs the taps of one point on `[tokens, width]` activations.
    pub fn run(&mut self, point: Point, values: &mut [f32]) {
        let own: Vec<_> = self.taps.iter().filter(|(tap, ..)| tap.point == point).collect();
        let mut before = Vec::new();
        for (token, x) in values.chunks_exact_mut(self.width).enumerate() {
            let mut cut = f32::NEG_INFINITY;
            for &&(tap, first, reading) in &own {
                if !token.checked_sub(first).is_some_and(|index| tap.tokens.contains(&index)) {
                    continue;
                }
                match &tap.op {
                    Op::Add(vector) => add_scaled(x, vector, 1.0),
                    Op::Replace(vector) => x.copy_from_slice(vector),
                    Op::Project(direction) => self.readings[reading].push(dot(direction, x)),
                    Op::Capture => self.readings[reading].extend_from_slice(x),
                    Op::Clamp(clamp) => {
                        if !clamp.is_joint {
                            x.clone_into(&mut before);
                            cut = clamp.top_k.as_ref().map_or(f32::NEG_INFINITY, |TopK(sae)| {
                                let input: Vec<f32> = sae.input(x).collect();
                                sae.top_k_floor(&self.device.encode(&sae.encoder, &input))
                            });
                        }
                        let level = dot(&clamp.read, &before) + clamp.bias;
                        let feature = if level > clamp.floor.max(cut) { level } else { 0.0 };
                        add_scaled(x, &clamp.write, clamp.value - feature);
                    }
                }
            }
        }
    }
}
