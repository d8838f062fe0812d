//! Products of quantised weights and 8-bit activations.
//!
//! For a few tokens, [`Gemv`] multiplies the weights as it unpacks them. For more, [`Gemm`] unpacks
//! a panel once, transposed so that each lane is a row and no sum has to cross lanes.

use std::array::from_fn;
use std::marker::PhantomData;

use ws_model::{DType, Matrix};

use super::formats::{Format, KQuant, LegacyQuant, Mxfp4, Packed, Q6, Q8};
use super::quantize::{Quantized, UNIT};
use super::{PREFETCH, Strip};
use crate::simd::{Isa, Kernel, LANES, Simd, array_at, prefetch};

/// Rows that share each load of the activations, when there are few tokens.
const ROWS: usize = 4;
/// Tokens that share each load of a panel; fewer than this use [`Gemv`].
const TOKENS: usize = 4;

pub(super) fn multiply(isa: Isa, strip: Strip<'_>, input: &[Quantized]) {
    match strip.matrix.dtype() {
        DType::Q8_0 => multiply_as::<Q8>(isa, strip, input),
        DType::Q4_0 => multiply_as::<LegacyQuant<false, false>>(isa, strip, input),
        DType::Q4_1 => multiply_as::<LegacyQuant<false, true>>(isa, strip, input),
        DType::Q5_0 => multiply_as::<LegacyQuant<true, false>>(isa, strip, input),
        DType::Q5_1 => multiply_as::<LegacyQuant<true, true>>(isa, strip, input),
        DType::Q4K => multiply_as::<KQuant<false>>(isa, strip, input),
        DType::Q5K => multiply_as::<KQuant<true>>(isa, strip, input),
        DType::Q6K => multiply_as::<Q6>(isa, strip, input),
        DType::Mxfp4 => multiply_as::<Mxfp4<false>>(isa, strip, input),
        DType::Mxfp4Hf => multiply_as::<Mxfp4<true>>(isa, strip, input),
        DType::F32 | DType::F16 | DType::BF16 => unreachable!("floats have a kernel of their own"),
    }
}

fn multiply_as<F: Format>(isa: Isa, strip: Strip<'_>, input: &[Quantized]) {
    if strip.out.len() < TOKENS {
        isa.run(Gemv::<F> { strip, input, format: PhantomData });
    } else {
        isa.run(Gemm::<F> { strip, input, format: PhantomData });
    }
}

/// A row, cut to a length that the compiler can see is the same for all.
#[inline(always)]
fn packed_row<F: Format>(matrix: &Matrix, row: usize, blocks: usize) -> Packed<'_> {
    let exponents: &[u8] = if F::EXPONENTS > 0 { matrix.row_scales(row) } else { &[] };
    Packed {
        bytes: &matrix.row(row)[..blocks * F::BYTES],
        exponents: &exponents[..blocks * F::EXPONENTS],
    }
}

struct Gemv<'a, 'b, F> {
    strip: Strip<'a>,
    input: &'b [Quantized],
    format: PhantomData<F>,
}

impl<F: Format> Kernel for Gemv<'_, '_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { mut strip, input, .. } = self;
        let matrix = strip.matrix;
        let units = matrix.cols() / UNIT;
        let blocks = units / F::UNITS;
        let part = strip.width().div_ceil(ROWS);
        for column in 0..part {
            let rows: [Packed<'_>; ROWS] =
                from_fn(|r| packed_row::<F>(matrix, strip.row(column + r * part), blocks));
            for token in 0..strip.out.len() {
                let input = &input[token * units..][..units];
                for (r, result) in dot_rows::<S, F>(simd, &rows, input).into_iter().enumerate() {
                    strip.add(token, column + r * part, &[result]);
                }
            }
        }
    }
}

#[inline(always)]
fn dot_rows<S: Simd, F: Format>(
    simd: S,
    rows: &[Packed<'_>; ROWS],
    input: &[Quantized],
) -> [f32; ROWS] {
    let mut products = [simd.splat(0.0); ROWS];
    let mut offsets = [simd.splat(0.0); ROWS];
    for index in 0..input.len() / F::UNITS {
        let mut factors = [[0.0; 16]; ROWS];
        for r in 0..ROWS {
            let block = rows[r].block::<F>(index);
            prefetch(block.bytes.as_ptr().wrapping_add(PREFETCH), F::BYTES);
            factors[r] = F::factors(simd, block);
        }
        for unit in 0..F::UNITS {
            let values = &input[index * F::UNITS + unit];
            let bytes = simd.load_bytes(&values.bytes);
            let scales = simd.halves(values.scales[0], values.scales[1]);
            let sums = simd.quarters(&values.quarter_sums);
            for r in 0..ROWS {
                let weights = F::unpack(simd, rows[r].block::<F>(index), &factors[r], unit);
                let dots = simd.floats(F::dot(simd, simd.splat_int(0), weights.codes, bytes));
                products[r] = simd.mul_add(dots, simd.mul(weights.scales, scales), products[r]);
                offsets[r] = simd.mul_add(weights.offsets, sums, offsets[r]);
            }
        }
    }
    let mut results = [0.0; ROWS];
    for r in 0..ROWS {
        // Each offset was counted in four lanes.
        results[r] = simd.sum(simd.mul_add(offsets[r], simd.splat(0.25), products[r]));
    }
    results
}

/// One unit of 16 rows, with a row in each lane.
#[derive(Clone, Copy)]
struct Tile<Ints> {
    /// Vector `i` has each row's codes `4i..4i + 4`.
    codes: [Ints; LANES],
    /// For each group of the unit.
    scales: [[f32; LANES]; 4],
    offsets: [[f32; LANES]; 4],
}

struct Gemm<'a, 'b, F> {
    strip: Strip<'a>,
    input: &'b [Quantized],
    format: PhantomData<F>,
}

impl<F: Format> Kernel for Gemm<'_, '_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if S::LARGE_TILES {
            gemm::<S, F, 2>(simd, self.strip, self.input);
        } else {
            gemm::<S, F, 1>(simd, self.strip, self.input);
        }
    }
}

/// A panel is `TILES` tiles high and as long as a row.
#[inline(always)]
fn gemm<S: Simd, F: Format, const TILES: usize>(
    simd: S,
    mut strip: Strip<'_>,
    input: &[Quantized],
) {
    let (units, tokens) = (strip.matrix.cols() / UNIT, strip.out.len());
    let zeros = [[0.0; LANES]; 4];
    let blank = Tile { codes: [simd.splat_int(0); LANES], scales: zeros, offsets: zeros };
    let mut panel = vec![[blank; TILES]; units];
    for column in (0..strip.width()).step_by(TILES * LANES) {
        for tile in 0..TILES {
            pack::<S, F, TILES>(simd, &strip, column + tile * LANES, &mut panel, tile);
        }
        for token in (0..tokens).step_by(TOKENS) {
            let inputs: [&[Quantized]; TOKENS] =
                from_fn(|t| &input[(token + t).min(tokens - 1) * units..][..units]);
            let results = dot_panel::<S, F, TILES>(simd, &panel, &inputs);
            for t in 0..TOKENS {
                strip.add(token + t, column, results[t].as_flattened());
            }
        }
    }
}

/// Unpacks the 16 rows from `column` on into one tile of each unit.
#[inline(always)]
fn pack<S: Simd, F: Format, const TILES: usize>(
    simd: S,
    strip: &Strip<'_>,
    column: usize,
    panel: &mut [[Tile<S::Ints>; TILES]],
    tile: usize,
) {
    let (blocks, ahead) = (panel.len() / F::UNITS, strip.lookahead(LANES));
    let rows: [Packed<'_>; LANES] =
        from_fn(|r| packed_row::<F>(strip.matrix, strip.row(column + r), blocks));
    for index in 0..blocks {
        for r in 0..LANES {
            let block = rows[r].block::<F>(index);
            prefetch(block.bytes.as_ptr().wrapping_add(ahead), F::BYTES);
            let factors = F::factors(simd, block);
            for unit in 0..F::UNITS {
                let out = &mut panel[index * F::UNITS + unit][tile];
                let weights = F::unpack(simd, block, &factors, unit);
                let (scales, offsets) = (simd.store(weights.scales), simd.store(weights.offsets));
                out.codes[r] = weights.codes;
                for group in 0..F::GROUPS {
                    out.scales[group][r] = scales[group * LANES / F::GROUPS];
                    out.offsets[group][r] = offsets[group * LANES / F::GROUPS];
                }
            }
        }
        for unit in 0..F::UNITS {
            // Four perfect shuffles transpose 16 by 16.
            let codes = &mut panel[index * F::UNITS + unit][tile].codes;
            *codes = interleave(simd, interleave(simd, interleave(simd, interleave(simd, *codes))));
        }
    }
}

#[inline(always)]
fn interleave<S: Simd>(simd: S, vectors: [S::Ints; LANES]) -> [S::Ints; LANES] {
    let mut out = vectors;
    for i in 0..LANES / 2 {
        let [low, high] = simd.zip(vectors[i], vectors[i + LANES / 2]);
        out[2 * i] = low;
        out[2 * i + 1] = high;
    }
    out
}

#[inline(always)]
fn dot_panel<S: Simd, F: Format, const TILES: usize>(
    simd: S,
    panel: &[[Tile<S::Ints>; TILES]],
    inputs: &[&[Quantized]; TOKENS],
) -> [[[f32; LANES]; TILES]; TOKENS] {
    let steps = LANES / F::GROUPS;
    let mut sums = [[simd.splat(0.0); TILES]; TOKENS];
    for (unit, tiles) in panel.iter().enumerate() {
        let values: [&Quantized; TOKENS] = from_fn(|t| &inputs[t][unit]);
        for group in 0..F::GROUPS {
            let mut dots = [[simd.splat_int(0); TILES]; TOKENS];
            for step in 0..steps {
                let word = group * steps + step;
                for t in 0..TOKENS {
                    let four = i32::from_ne_bytes(*array_at(values[t].bytes.as_slice(), 4 * word));
                    let four = simd.splat_int(four);
                    for i in 0..TILES {
                        dots[t][i] = F::dot(simd, dots[t][i], tiles[i].codes[word], four);
                    }
                }
            }
            for t in 0..TOKENS {
                let Quantized { scales, half_sums, quarter_sums, .. } = values[t];
                let scale = simd.splat(scales[2 * group / F::GROUPS]);
                let total = if F::GROUPS == 2 { half_sums[group] } else { quarter_sums[group] };
                for i in 0..TILES {
                    let scales = simd.mul(simd.load(&tiles[i].scales[group]), scale);
                    let offsets = simd.load(&tiles[i].offsets[group]);
                    let sum = simd.mul_add(offsets, simd.splat(total), sums[t][i]);
                    sums[t][i] = simd.mul_add(simd.floats(dots[t][i]), scales, sum);
                }
            }
        }
    }
    let mut results = [[[0.0; LANES]; TILES]; TOKENS];
    for t in 0..TOKENS {
        for i in 0..TILES {
            results[t][i] = simd.store(sums[t][i]);
        }
    }
    results
}
