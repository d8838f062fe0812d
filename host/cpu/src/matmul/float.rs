//! Products with F32, F16 and BF16 weights, which are widened in registers.

use std::array::from_fn;

use ws_model::DType;

use super::{PREFETCH, STRIP_STEP, Strip};
use crate::simd::{Isa, Kernel, LANES, Simd, array_at, prefetch};

pub(super) fn multiply(isa: Isa, strip: Strip<'_>, input: &[f32]) {
    match strip.matrix.dtype() {
        DType::F16 => isa.run(Matmul::<F16> { strip, input }),
        DType::BF16 => isa.run(Matmul::<BF16> { strip, input }),
        _ => isa.run(Matmul::<F32> { strip, input }),
    }
}

const F32: u8 = 0;
const F16: u8 = 1;
const BF16: u8 = 2;

struct Matmul<'a, 'b, const TYPE: u8> {
    strip: Strip<'a>,
    input: &'b [f32],
}

impl<const TYPE: u8> Kernel for Matmul<'_, '_, TYPE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if self.strip.out.len() == 1 {
            self.gemv::<S, 4>(simd);
        } else if S::LARGE_TILES {
            self.gemm::<S, 4, 4>(simd);
        } else {
            self.gemm::<S, 2, 2>(simd);
        }
    }
}

impl<const TYPE: u8> Matmul<'_, '_, TYPE> {
    const VECTOR_BYTES: usize = if TYPE == F32 { 4 * LANES } else { 2 * LANES };

    /// The kernel for one token, which reads each weight once.
    #[inline(always)]
    fn gemv<S: Simd, const ROWS: usize>(self, simd: S) {
        let Self { mut strip, input } = self;
        let (matrix, part) = (strip.matrix, strip.width().div_ceil(ROWS));
        let input = input.as_chunks::<LANES>().0;
        for column in 0..part {
            let rows: [&[u8]; ROWS] = from_fn(|r| {
                &matrix.row(strip.row(column + r * part))[..input.len() * Self::VECTOR_BYTES]
            });
            let mut sums = [simd.splat(0.0); ROWS];
            for (vector, values) in input.iter().enumerate() {
                let (start, values) = (vector * Self::VECTOR_BYTES, simd.load(values));
                for r in 0..ROWS {
                    prefetch(rows[r].as_ptr().wrapping_add(start + PREFETCH), 1);
                    sums[r] = simd.mul_add(Self::load(simd, rows[r], start), values, sums[r]);
                }
            }
            for (r, sum) in sums.into_iter().enumerate() {
                strip.add(0, column + r * part, &[simd.sum(sum)]);
            }
        }
    }

    /// The kernel for several tokens. A band of rows stays in the cache while they all use it.
    #[inline(always)]
    fn gemm<S: Simd, const ROWS: usize, const TOKENS: usize>(self, simd: S) {
        let Self { mut strip, input } = self;
        let (matrix, width, tokens) = (strip.matrix, strip.width(), strip.out.len());
        let (input, vectors) = (input.as_chunks::<LANES>().0, matrix.cols() / LANES);
        let ahead = strip.lookahead(ROWS);
        for band in (0..width).step_by(STRIP_STEP) {
            for token in (0..tokens).step_by(TOKENS) {
                let inputs: [&[[f32; LANES]]; TOKENS] =
                    from_fn(|t| &input[(token + t).min(tokens - 1) * vectors..][..vectors]);
                for column in (band..width.min(band + STRIP_STEP)).step_by(ROWS) {
                    let rows: [&[u8]; ROWS] = from_fn(|r| {
                        &matrix.row(strip.row(column + r))[..vectors * Self::VECTOR_BYTES]
                    });
                    let mut sums = [[simd.splat(0.0); ROWS]; TOKENS];
                    for vector in 0..vectors {
                        for r in 0..ROWS {
                            let start = vector * Self::VECTOR_BYTES;
                            if token == 0 {
                                prefetch(rows[r].as_ptr().wrapping_add(start + ahead), 1);
                            }
                            let weights = Self::load(simd, rows[r], start);
                            for t in 0..TOKENS {
                                let values = simd.load(&inputs[t][vector]);
                                sums[t][r] = simd.mul_add(weights, values, sums[t][r]);
                            }
                        }
                    }
                    let mut results = [[0.0; ROWS]; TOKENS];
                    for t in 0..TOKENS {
                        for r in 0..ROWS {
                            results[t][r] = simd.sum(sums[t][r]);
                        }
                    }
                    for t in 0..TOKENS {
                        strip.add(token + t, column, &results[t]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, row: &[u8], start: usize) -> S::Floats {
        match TYPE {
            F16 => simd.load_f16(array_at(row, start)),
            BF16 => simd.load_bf16(array_at(row, start)),
            _ => simd.load(&bytemuck::cast::<[u8; 64], [f32; 16]>(*array_at(row, start))),
        }
    }
}
