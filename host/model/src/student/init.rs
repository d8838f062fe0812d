//! An untrained student: its teacher's tensors, with randomly initialised TPA and KDA layers.

use std::f32::consts::TAU;

use half::bf16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use ws_core::{CacheKind, Error, ModelSpec, Result, StudentSpec};

use super::{Factors, Kda, Tpa};
use crate::{DType, Linear, Matrix, Mixer, Weights};

/// The standard deviation of KDA's projections.
const KDA_STD: f32 = 0.02;

/// Makes a teacher's student, which shares the teacher's matrices and does not copy them.
///
/// The new weights are exact in BF16. They depend on the seed and the teacher's shape, and not on
/// the number of threads.
pub fn init(teacher: &Weights, seed: u64) -> Result<Weights> {
    if teacher.spec.student.is_some() {
        let message = "expected a teacher with ordinary attention, found a student";
        return Err(Error::Argument(message.to_owned()));
    }
    let sizes = StudentSpec::default();
    let mut student = Weights { spec: sizes.of(&teacher.spec), ..teacher.clone() };
    let spec = &student.spec;
    let mut init = Initializer(SmallRng::seed_from_u64(seed));
    for (layer, &cache) in student.layers.iter_mut().zip(&spec.layers) {
        if cache == CacheKind::State {
            layer.mixer = Mixer::Kda(Box::new(init.kda(spec, sizes.taps)));
            layer.output = init.normal(spec.hidden_size, spec.heads * spec.head_dim);
            layer.sinks = None;
        } else {
            layer.mixer = Mixer::Tpa(Box::new(init.tpa(spec, sizes.ranks)));
        }
    }
    Ok(student)
}

struct Initializer(SmallRng);

impl Initializer {
    fn tpa(&mut self, spec: &ModelSpec, ranks: [usize; 3]) -> Tpa {
        let factors = ranks.map(|rank| Factors {
            heads: self.xavier(spec.heads * rank, spec.hidden_size),
            dims: self.xavier(rank * spec.head_dim, spec.hidden_size),
        });
        Tpa { factors }
    }

    /// Initialises as transformers' `kimi_linear` does, except that the convolution has PyTorch's
    /// default. Taps as small as the projections' weights would put outputs below the norm's
    /// epsilon.
    fn kda(&mut self, spec: &ModelSpec, taps: usize) -> Kda {
        let ModelSpec { hidden_size: hidden, heads, head_dim, .. } = *spec;
        let width = heads * head_dim;
        let tap_bound = (taps as f32).sqrt().recip();
        // Softplus turns this into a step from 0.001 to 0.1, whose logarithm is uniform.
        let forget_bias = |uniform: f32| (0.001 * 100.0_f32.powf(uniform)).exp_m1().ln();
        Kda {
            query_key_value: [(); 3].map(|()| self.normal(width, hidden)),
            convolution: self.vector(3 * width * taps, |uniform| centred(uniform) * tap_bound),
            forget_in: self.normal(head_dim, hidden),
            forget_out: self.normal(width, head_dim),
            forget_bias: self.vector(width, forget_bias),
            log_rates: self.vector(heads, |uniform| (1.0 + 15.0 * uniform).ln()),
            strength: self.normal(heads, hidden),
            gate_in: self.normal(head_dim, hidden),
            gate_out: self.normal(width, head_dim),
            norm: vec![1.0; head_dim],
        }
    }

    /// `shape` is given numbers that are uniform from 0 to 1.
    fn vector(&mut self, len: usize, shape: impl Fn(f32) -> f32) -> Vec<f32> {
        (0..len).map(|_| bf16::from_f32(shape(self.0.random())).to_f32()).collect()
    }

    fn xavier(&mut self, rows: usize, cols: usize) -> Linear {
        let bound = (6.0 / (rows + cols) as f32).sqrt();
        self.linear(rows, cols, |uniforms| uniforms.map(|uniform| centred(uniform) * bound))
    }

    /// By the Box-Muller transform.
    fn normal(&mut self, rows: usize, cols: usize) -> Linear {
        self.linear(rows, cols, |[first, second]| {
            let radius = KDA_STD * (-2.0 * (1.0 - first).ln()).sqrt();
            let (sin, cos) = (TAU * second).sin_cos();
            [radius * cos, radius * sin]
        })
    }

    /// `shape` turns two uniform numbers into two weights. Each row has a generator of its own.
    fn linear(
        &mut self,
        rows: usize,
        cols: usize,
        shape: impl Fn([f32; 2]) -> [f32; 2] + Sync,
    ) -> Linear {
        let seeds: Vec<u64> = (0..rows).map(|_| self.0.random()).collect();
        let mut numbers = vec![[0_u8; 2]; rows * cols];
        numbers.par_chunks_mut(cols).zip(seeds).for_each(|(row, seed)| {
            let mut generator = SmallRng::seed_from_u64(seed);
            for pair in row.chunks_mut(2) {
                let weights = shape([generator.random(), generator.random()]);
                for (number, weight) in pair.iter_mut().zip(weights) {
                    *number = bf16::from_f32(weight).to_le_bytes();
                }
            }
        });
        let weight = Matrix::packed(DType::BF16, rows, cols, numbers.into_flattened().into());
        Linear { weight, bias: None }
    }
}

/// From `0..1` to `-1..1`.
fn centred(uniform: f32) -> f32 {
    2.0 * uniform - 1.0
}
