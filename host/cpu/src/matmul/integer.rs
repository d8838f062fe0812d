//! Products of quantised weights and 8-bit activations.
//!
//! For a few tokens, [`Gemv`] multiplies the weights as it unpacks them. For more, [`Gemm`] unpacks
//! a panel once, transposed so that each lane is a row and no sum has to cross lanes.
//!
//! Both give the same bits, so that a token's result does not depend on its batch: a group's
//! products are summed as integers, each of a unit's groups has its own F32 sum along the row, and
//! those sums are added in order.

use std::array::from_fn;
use std::marker::PhantomData;

use ws_model::{DType, Matrix};

use super::formats::{Blocks, Format, KQuant, LegacyQuant, Mxfp4, Packed, Q6, Q8, Scaling};
use super::low_bit::{Iq3S, Iq3Xxs, Iq4Nl, Iq4Xs, Q2, Q3};
use super::quantize::{Quantized, UNIT};
use super::{PREFETCH, Strip};
use crate::simd::{Isa, Kernel, LANES, Simd, array_at, prefetch};

/// The most rows whose groups of one unit fill a vector.
const MAX_ROWS: usize = LANES / 2;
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
        DType::Q2K => multiply_as::<Q2>(isa, strip, input),
        DType::Q3K => multiply_as::<Q3>(isa, strip, input),
        DType::Iq4Nl => multiply_as::<Iq4Nl>(isa, strip, input),
        DType::Iq4Xs => multiply_as::<Iq4Xs>(isa, strip, input),
        DType::Iq3S => multiply_as::<Iq3S>(isa, strip, input),
        DType::Iq3Xxs => multiply_as::<Iq3Xxs>(isa, strip, input),
        DType::Mxfp4 => multiply_as::<Mxfp4<false>>(isa, strip, input),
        DType::Mxfp4Hf => multiply_as::<Mxfp4<true>>(isa, strip, input),
        DType::F32 | DType::F16 | DType::BF16 | DType::Fp8 => {
            unreachable!("floats have a kernel of their own")
        }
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
        let count = LANES / F::GROUPS;
        let part = strip.width().div_ceil(count);
        for column in 0..part {
            let rows: [Packed<'_>; MAX_ROWS] =
                from_fn(|r| packed_row::<F>(matrix, strip.row(column + r * part), blocks));
            for token in 0..strip.out.len() {
                let sums = dot_rows::<S, F>(simd, &rows[..count], &input[token * units..][..units]);
                for (r, groups) in sums.chunks_exact(F::GROUPS).enumerate() {
                    let result = groups.iter().fold(0.0, |total, sum| total + sum);
                    strip.add(token, column + r * part, &[result]);
                }
            }
        }
    }
}

/// Each row's block at `index`, with its factors.
#[inline(always)]
fn blocks_at<'a, S: Simd, F: Format, const N: usize>(
    simd: S,
    rows: &[Packed<'a>],
    index: usize,
    ahead: usize,
) -> [(Packed<'a>, [f32; 16]); N] {
    let mut blocks = [(rows[0], [0.0; 16]); N];
    for r in 0..rows.len() {
        let block = rows[r].block::<F>(index);
        prefetch(block.bytes.as_ptr().wrapping_add(ahead), F::BYTES);
        blocks[r] = (block, F::factors(simd, block));
    }
    blocks
}

/// Adds a group's part to its sums. `scale` and `total` are the activations'.
#[inline(always)]
fn accumulate<S: Simd>(
    simd: S,
    sums: S::Floats,
    dots: S::Ints,
    Scaling { scales, offsets }: Scaling<S>,
    [scale, total]: [S::Floats; 2],
) -> S::Floats {
    simd.mul_add(simd.floats(dots), simd.mul(scales, scale), simd.mul_add(offsets, total, sums))
}

/// The scale and the sum of one group of activations.
#[inline(always)]
fn group_of<F: Format>(values: &Quantized, group: usize) -> [f32; 2] {
    let totals: &[f32] = if F::GROUPS == 2 { &values.half_sums } else { &values.quarter_sums };
    [values.scales[2 * group / F::GROUPS], totals[group]]
}

/// The products of each quarter of a unit, for four rows.
#[inline(always)]
fn dot_four<S: Simd, F: Format>(
    simd: S,
    blocks: &Blocks<'_>,
    unit: usize,
    bytes: S::Ints,
) -> S::Ints {
    let mut dots = [simd.splat_int(0); 4];
    for r in 0..4 {
        dots[r] = F::dot(simd, dots[r], F::codes(simd, blocks[r].0, unit), bytes);
    }
    simd.sum_pairs(simd.sum_pairs(dots[0], dots[1]), simd.sum_pairs(dots[2], dots[3]))
}

/// A sum for each of a unit's groups, row after row.
#[inline(always)]
fn dot_rows<S: Simd, F: Format>(simd: S, rows: &[Packed<'_>], input: &[Quantized]) -> [f32; LANES] {
    let mut sums = simd.splat(0.0);
    for index in 0..input.len() / F::UNITS {
        let blocks = blocks_at::<S, F, MAX_ROWS>(simd, rows, index, PREFETCH);
        for unit in 0..F::UNITS {
            let values = &input[index * F::UNITS + unit];
            let bytes = simd.load_bytes(&values.bytes);
            let mut dots = dot_four::<S, F>(simd, &blocks[..4], unit, bytes);
            if F::GROUPS == 2 {
                dots = simd.sum_pairs(dots, dot_four::<S, F>(simd, &blocks[4..], unit, bytes));
            }
            let (mut scales, mut totals) = ([0.0; LANES], [0.0; LANES]);
            for lane in 0..LANES {
                [scales[lane], totals[lane]] = group_of::<F>(values, lane % F::GROUPS);
            }
            let group = [simd.load(&scales), simd.load(&totals)];
            sums = accumulate(simd, sums, dots, F::scaling(simd, &blocks, unit), group);
        }
    }
    simd.store(sums)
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
        let blocks = blocks_at::<S, F, LANES>(simd, &rows, index, ahead);
        for unit in 0..F::UNITS {
            let (out, count) = (&mut panel[index * F::UNITS + unit][tile], LANES / F::GROUPS);
            for first in (0..LANES).step_by(count) {
                let Scaling { scales, offsets } = F::scaling(simd, &blocks[first..], unit);
                let (scales, offsets) = (simd.store(scales), simd.store(offsets));
                for lane in 0..LANES {
                    let (r, group) = (first + lane / F::GROUPS, lane % F::GROUPS);
                    (out.scales[group][r], out.offsets[group][r]) = (scales[lane], offsets[lane]);
                }
            }
            let codes = &mut out.codes;
            for r in 0..LANES {
                codes[r] = F::codes(simd, blocks[r].0, unit);
            }
            // Four perfect shuffles transpose 16 by 16.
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
    let mut results = [[[0.0; LANES]; TILES]; TOKENS];
    for group in 0..F::GROUPS {
        let mut sums = [[simd.splat(0.0); TILES]; TOKENS];
        for (unit, tiles) in panel.iter().enumerate() {
            let values: [&Quantized; TOKENS] = from_fn(|t| &inputs[t][unit]);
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
                let [scale, total] = group_of::<F>(values[t], group);
                let own = [simd.splat(scale), simd.splat(total)];
                for i in 0..TILES {
                    let scales = simd.load(&tiles[i].scales[group]);
                    let scaling = Scaling { scales, offsets: simd.load(&tiles[i].offsets[group]) };
                    sums[t][i] = accumulate(simd, sums[t][i], dots[t][i], scaling, own);
                }
            }
        }
        for t in 0..TOKENS {
            for i in 0..TILES {
                results[t][i] = simd.store(simd.add(simd.load(&results[t][i]), sums[t][i]));
            }
        }
    }
    results
}
