//! The parts of a decoder, each with its backward pass.
//!
//! `H` is the heads, `D` the head size and `W` is `H * D`. A name that starts with `to_` is a
//! gradient.

mod attention;
mod experts;
mod kda;
mod kda_head;
mod mixer;
mod norm;
mod projection;
mod recurrence;
mod tpa;

use ws_core::ModelSpec;

pub use self::experts::{Experts, ExpertsTrace};
pub use self::mixer::{Mixer, MixerTrace};
pub use self::norm::Norm;
pub use self::projection::{Projection, dequantize};
use super::math::Shape;
use crate::ops::Rotation;

/// What every layer knows of a batch.
pub struct Frame<'a> {
    pub spec: &'a ModelSpec,
    pub shape: Shape,
    /// For the positions of one sequence.
    pub rotation: Rotation,
}

impl<'a> Frame<'a> {
    pub fn new(spec: &'a ModelSpec, shape: Shape) -> Self {
        let rotation = Rotation::new(&spec.rope, (0..shape.len).map(|at| at as f32));
        Self { spec, shape, rotation }
    }
}
