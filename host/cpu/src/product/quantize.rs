//! Rounds activations to signed bytes, with a scale for each 32.

use crate::machine::Machine;
use crate::simd::{Kernel, LANES, Simd, array_at};

/// Values that the integer kernels take at once: one vector of bytes.
pub(super) const UNIT: usize = 64;
const TASK_UNITS: usize = 256;

/// One unit of a token's activations.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(super) struct Rounded {
    /// Signed.
    pub bytes: [u8; UNIT],
    /// For each 32.
    pub scales: [f32; 2],
    /// The sum of each 32 rounded values. A weight block's offset multiplies it.
    pub half_sums: [f32; 2],
    /// The same for each 16.
    pub quarter_sums: [f32; 4],
}

pub(super) fn quantize(machine: &Machine, input: &[f32]) -> Vec<Rounded> {
    let input = input.as_chunks::<UNIT>().0;
    let zero =
        Rounded { bytes: [0; UNIT], scales: [0.0; 2], half_sums: [0.0; 2], quarter_sums: [0.0; 4] };
    let mut rounded = vec![zero; input.len()];
    let tasks = input.chunks(TASK_UNITS).zip(rounded.chunks_mut(TASK_UNITS));
    machine.thread_pool.for_each(tasks, |(input, out)| machine.isa.run(Round { input, out }));
    rounded
}

struct Round<'a> {
    input: &'a [[f32; UNIT]],
    out: &'a mut [Rounded],
}

impl Kernel for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (input, out) in self.input.iter().zip(self.out) {
            for half in 0..2 {
                let values = [
                    simd.load(array_at(input.as_slice(), 32 * half)),
                    simd.load(array_at(input.as_slice(), 32 * half + LANES)),
                ];
                let lowest = simd.sub(simd.splat(0.0), simd.min(values[0], values[1]));
                let peak = simd.largest(simd.max(lowest, simd.max(values[0], values[1])));
                // The floor keeps the inverse finite. A NaN reaches the product through the sums.
                let scale = peak.max(1e-20) / 127.0;
                for part in 0..2 {
                    let quarter = 2 * half + part;
                    let whole = simd.round(simd.mul(values[part], simd.splat(1.0 / scale)));
                    out.bytes[LANES * quarter..][..LANES].copy_from_slice(&simd.store_i8(whole));
                    out.quarter_sums[quarter] = simd.sum(whole) * scale;
                }
                out.scales[half] = scale;
                out.half_sums[half] = out.quarter_sums[2 * half] + out.quarter_sums[2 * half + 1];
            }
        }
    }
}
