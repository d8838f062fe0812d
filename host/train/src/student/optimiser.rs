//! AdamW with clipping, in one pass over each parameter.

use rayon::prelude::*;

use super::Settings;
use super::math::{dot, flushed, wide};
use super::parameter::{Kind, Parameter};

/// Values in one piece of parallel work.
const PIECE: usize = 1 << 15;
const EPSILON: f32 = 1e-10;
/// Keeps a mean square out of the subnormal range. Its root is far below [`EPSILON`].
const LEAST_SQUARE: f32 = 1e-30;
/// A norm whose gains are smaller than this raises a learning rate no further.
const LEAST_GAIN: f32 = 0.02;

/// The length of the whole gradient. The sum's order does not depend on the threads.
pub fn gradient_norm(parameters: &[&mut Parameter]) -> f32 {
    let pieces: Vec<&[f32]> =
        parameters.iter().flat_map(|parameter| parameter.gradient.chunks(PIECE)).collect();
    let squares: Vec<f32> = pieces.into_par_iter().map(|piece| wide!(dot(piece, piece))).collect();
    squares.into_iter().map(f64::from).sum::<f64>().sqrt() as f32
}

/// One step's constants for one parameter.
#[derive(Clone, Copy)]
struct Update {
    /// What clipping leaves of the gradient.
    scale: f32,
    /// What each moment keeps of itself, and what it takes of the new gradient.
    blends: [(f32, f32); 2],
    /// What weight decay leaves of a value.
    kept: f32,
    /// The learning rate, with the correction for the mean's start at zero.
    rate: f32,
    /// The same correction for the mean square.
    square_scale: f32,
}

impl Update {
    fn new(settings: &Settings, kind: Kind, step: usize, norm: f32) -> Self {
        // Alignment has a loss of its own, and so a schedule and moments of its own.
        let aligned = settings.align_steps();
        let (span, boost) = if step < aligned {
            (0..aligned, settings.align_boost)
        } else {
            (aligned..settings.steps(), 1.0)
        };
        let age = step + 1 - span.start.max(settings.span(kind.phase()).start);
        let (memory, age) = (if age == 1 { 0.0_f32 } else { 1.0 }, age as f32);
        let left = (span.end - step) as f32 / span.len() as f32;
        let share = (age / settings.warm_up as f32).min(1.0) * (left / settings.cool_down).min(1.0);
        let rate = boost
            * share
            * match kind {
                // A step then changes the outputs as much as it would behind gains of 1.
                Kind::Input(gain) => settings.input_rate / gain.max(LEAST_GAIN),
                Kind::Output => settings.output_rate,
                Kind::Vector => settings.vector_rate,
                Kind::Expert => settings.expert_rate,
                Kind::Router => settings.router_rate,
            };
        Self {
            scale: (settings.clip / norm).min(1.0),
            blends: [settings.beta1, settings.beta2].map(|beta| (memory * beta, 1.0 - beta)),
            kept: if kind == Kind::Vector { 1.0 } else { 1.0 - rate * settings.weight_decay },
            rate: rate / (1.0 - settings.beta1.powf(age)),
            square_scale: (1.0 - settings.beta2.powf(age)).recip(),
        }
    }

    #[inline(always)]
    fn apply(self, values: &mut [f32], gradient: &[f32], means: &mut [f32], squares: &mut [f32]) {
        let Self { scale, blends: [first, second], kept, rate, square_scale } = self;
        for (((value, pull), mean), square) in
            values.iter_mut().zip(gradient).zip(means).zip(squares)
        {
            let pull = flushed(pull * scale);
            *mean = flushed(first.0 * *mean + first.1 * pull);
            *square = second.0 * *square + second.1 * (pull * pull + LEAST_SQUARE);
            *value = *value * kept - rate * *mean / ((*square * square_scale).sqrt() + EPSILON);
        }
    }
}

/// Takes a step, counted from 0, down a gradient whose length is `norm`.
pub fn descend(parameters: Vec<&mut Parameter>, settings: &Settings, step: usize, norm: f32) {
    parameters.into_par_iter().for_each(|parameter| {
        let update = Update::new(settings, parameter.kind, step, norm);
        let [means, squares] = &mut parameter.moments;
        let moments = means.par_chunks_mut(PIECE).zip(squares.par_chunks_mut(PIECE));
        let pieces =
            parameter.values.par_chunks_mut(PIECE).zip(parameter.gradient.par_chunks(PIECE));
        pieces.zip(moments).for_each(|((values, gradient), (means, squares))| {
            wide!(update.apply(values, gradient, means, squares));
        });
    });
}
