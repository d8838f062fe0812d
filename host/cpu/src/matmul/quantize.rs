//! Rounds activations to signed bytes, with a scale for each 32.

use bytemuck::Zeroable;

use crate::device::Device;
use crate::simd::{Kernel, LANES, Simd, array_at};

/// Values that the integer kernels take at once: one vector of bytes.
pub(super) const UNIT: usize = 64;
const TASK_UNITS: usize = 256;

/// One unit of a token's activations.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(32))]
pub(super) struct Quantized {
    /// Signed.
    pub bytes: [u8; UNIT],
    /// For each 32.
    pub scales: [f32; 2],
    /// The sum of each 32 rounded values. A weight block's offset multiplies it.
    pub half_sums: [f32; 2],
    /// The same for each 16.
    pub quarter_sums: [f32; 4],
}

pub(super) fn quantize(device: &Device, input: &[f32]) -> Vec<Quantized> {
    let input = input.as_chunks::<UNIT>().0;
    let mut quantized = vec![Quantized::zeroed(); input.len()];
    let tasks = input.chunks(TASK_UNITS).zip(quantized.chunks_mut(TASK_UNITS));
    device.thread_pool.for_each(tasks, |(input, out)| device.isa.run(Quantize { input, out }));
    quantized
}

struct Quantize<'a> {
    input: &'a [[f32; UNIT]],
    out: &'a mut [Quantized],
}

impl Kernel for Quantize<'_> {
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
