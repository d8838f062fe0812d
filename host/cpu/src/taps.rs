//! Runs a batch's taps.

use ws_core::{BatchEntry, Op, Point, Tap};

use crate::ops::{add_scaled, dot};

/// The taps of one pass, and what they have read so far.
pub(crate) struct TapRunner<'a> {
    /// Each with its entry's first token in the step, and the index of its reading.
    taps: Vec<(&'a Tap, usize, usize)>,
    width: usize,
    pub readings: Vec<Vec<f32>>,
}

impl<'a> TapRunner<'a> {
    pub fn new(batch: &[BatchEntry<'a>], width: usize) -> Self {
        let (mut taps, mut readings, mut first) = (Vec::new(), Vec::new(), 0);
        for entry in batch {
            for tap in entry.taps {
                taps.push((tap, first, readings.len()));
                readings.extend((tap.op.reading_width(width) > 0).then(Vec::new));
            }
            first += entry.tokens.len();
        }
        Self { taps, width, readings }
    }

    pub fn any(&self, is_wanted: impl Fn(Point) -> bool) -> bool {
        self.taps.iter().any(|(tap, ..)| is_wanted(tap.point))
    }

    /// Runs the taps of one point on `[tokens, width]` activations.
    pub fn run(&mut self, point: Point, values: &mut [f32]) {
        let own: Vec<_> = self.taps.iter().filter(|(tap, ..)| tap.point == point).collect();
        let mut before = Vec::new();
        for (token, x) in values.chunks_exact_mut(self.width).enumerate() {
            let mut is_joined = false;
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
                        if !(is_joined && clamp.is_joint) {
                            x.clone_into(&mut before);
                        }
                        let level = dot(&clamp.read, &before) + clamp.bias;
                        let feature = if level > clamp.floor { level } else { 0.0 };
                        add_scaled(x, &clamp.write, clamp.value - feature);
                    }
                }
                is_joined = matches!(&tap.op, Op::Clamp(clamp) if clamp.is_joint);
            }
        }
    }
}
