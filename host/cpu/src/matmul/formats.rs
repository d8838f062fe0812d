//! Unpacks each quantised type, in registers, to one common form.

use crate::simd::{LANES, Simd, array_at};

/// A weight is `code * scale + offset`. These have a lane for each group of one unit, row after row.
pub(super) struct Scaling<S: Simd> {
    pub scales: S::Floats,
    pub offsets: S::Floats,
}

impl<S: Simd> Scaling<S> {
    /// Weights that are `(code - zero) * scale`.
    #[inline(always)]
    pub fn centred(simd: S, scales: S::Floats, zero: f32) -> Self {
        Self { scales, offsets: simd.mul(scales, simd.splat(-zero)) }
    }
}

/// One block of each row that a [`Scaling`] covers, with its [`Format::factors`].
pub(super) type Blocks<'a> = [(Packed<'a>, [f32; 16])];

/// The F16s at these two places in each block.
#[inline(always)]
pub(super) fn f16_pairs<S: Simd>(simd: S, blocks: &Blocks<'_>, places: [usize; 2]) -> S::Floats {
    let mut bits = [0; LANES];
    for lane in 0..LANES {
        bits[lane] = blocks[lane / 2].0.u16_at(places[lane % 2]);
    }
    simd.load_f16(&bytemuck::cast::<[u16; LANES], [u8; 32]>(bits))
}

/// Each block's `COUNT` factors from `first` on.
#[inline(always)]
pub(super) fn factors_at<S: Simd, const COUNT: usize>(
    simd: S,
    blocks: &Blocks<'_>,
    first: usize,
) -> S::Floats {
    let mut values = [0.0; LANES];
    for row in 0..LANES / COUNT {
        values[row * COUNT..][..COUNT].copy_from_slice(&blocks[row].1[first..][..COUNT]);
    }
    simd.load(&values)
}

/// A row or a block as it is stored.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a> {
    pub bytes: &'a [u8],
    /// Empty unless the type keeps them apart.
    pub exponents: &'a [u8],
}

impl Packed<'_> {
    #[inline(always)]
    pub fn block<F: Format>(self, index: usize) -> Self {
        Self {
            bytes: &self.bytes[index * F::BYTES..(index + 1) * F::BYTES],
            exponents: &self.exponents[index * F::EXPONENTS..(index + 1) * F::EXPONENTS],
        }
    }

    #[inline(always)]
    pub fn u16_at(self, start: usize) -> u16 {
        u16::from_le_bytes(*array_at(self.bytes, start))
    }

    #[inline(always)]
    fn u32_at(self, start: usize) -> u32 {
        u32::from_le_bytes(*array_at(self.bytes, start))
    }
}

/// A quantised type. Here a *block* is a K-quant's 256 weights, or two of the others' 32.
pub(super) trait Format {
    /// Bytes in a block.
    const BYTES: usize;
    /// Bytes of a block that are stored apart.
    const EXPONENTS: usize = 0;
    /// Units of 64 weights in a block.
    const UNITS: usize = 1;
    /// Scales in a unit: 2 or 4.
    const GROUPS: usize = 2;

    /// What the units of a block share, worked out once.
    #[inline(always)]
    fn factors<S: Simd>(_simd: S, _block: Packed<'_>) -> [f32; 16] {
        [0.0; 16]
    }

    /// A unit's 64 codes.
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints;

    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S>;

    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Ints, codes: S::Ints, signed: S::Ints) -> S::Ints {
        simd.dot_codes(sums, codes, signed)
    }
}

/// Q8_0: an F16 scale and 32 signed bytes.
pub(super) struct Q8;

impl Format for Q8 {
    const BYTES: usize = 68;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, _: usize) -> S::Ints {
        simd.bias_bytes(simd.join(array_at(block.bytes, 2), array_at(block.bytes, 36)))
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, _: usize) -> Scaling<S> {
        Scaling::centred(simd, f16_pairs(simd, blocks, [0, 34]), S::BYTE_BIAS)
    }

    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Ints, codes: S::Ints, signed: S::Ints) -> S::Ints {
        simd.dot_bytes(sums, codes, signed)
    }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1: an F16 scale, perhaps an F16 offset, perhaps 32 fifth bits, and 32
/// nibbles.
pub(super) struct LegacyQuant<const FIFTH_BIT: bool, const OFFSET: bool>;

impl<const FIFTH_BIT: bool, const OFFSET: bool> Format for LegacyQuant<FIFTH_BIT, OFFSET> {
    const BYTES: usize = 2 * (18 + 4 * FIFTH_BIT as usize + 2 * OFFSET as usize);

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, _: usize) -> S::Ints {
        let (middle, end) = (Self::BYTES / 2, Self::BYTES);
        let codes =
            simd.split_nibbles(array_at(block.bytes, middle - 16), array_at(block.bytes, end - 16));
        if !FIFTH_BIT {
            return codes;
        }
        let (low, high) = (block.u32_at(middle.saturating_sub(20)), block.u32_at(end - 20));
        simd.stack_bits(codes, u64::from(low) | (u64::from(high) << 32))
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, _: usize) -> Scaling<S> {
        let scales = f16_pairs(simd, blocks, [0, Self::BYTES / 2]);
        if OFFSET {
            Scaling { scales, offsets: f16_pairs(simd, blocks, [2, Self::BYTES / 2 + 2]) }
        } else {
            Scaling::centred(simd, scales, if FIFTH_BIT { 16.0 } else { 8.0 })
        }
    }
}

/// Q4_K and Q5_K: two F16s, which multiply eight 6-bit scales and eight 6-bit minimums; perhaps 256
/// fifth bits; and 256 nibbles.
pub(super) struct KQuant<const FIFTH_BIT: bool>;

impl<const FIFTH_BIT: bool> Format for KQuant<FIFTH_BIT> {
    const BYTES: usize = 144 + 32 * FIFTH_BIT as usize;
    const UNITS: usize = 4;

    /// The eight scales, then the eight offsets.
    #[inline(always)]
    fn factors<S: Simd>(simd: S, block: Packed<'_>) -> [f32; 16] {
        // The first four of each kind have a byte's low six bits. The others have a nibble of the
        // last word, below those bytes' spare two bits.
        let (scales, minimums, rest) = (block.u32_at(4), block.u32_at(8), block.u32_at(12));
        let small: [u32; 4] = [
            scales & 0x3f3f_3f3f,
            (rest & 0x0f0f_0f0f) | ((scales >> 2) & 0x3030_3030),
            minimums & 0x3f3f_3f3f,
            ((rest >> 4) & 0x0f0f_0f0f) | ((minimums >> 2) & 0x3030_3030),
        ];
        let small = simd.load_i8(&bytemuck::cast::<[u32; 4], [u8; 16]>(small));
        // Minimums are subtracted, hence the flipped sign bit.
        simd.store(simd.mul(small, simd.f16_halves(block.u16_at(0), block.u16_at(2) ^ 0x8000)))
    }

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints {
        let nibbles: &[u8; 32] = array_at(block.bytes, Self::BYTES - 128 + 32 * unit);
        let codes = simd.field(simd.join(nibbles, nibbles), [0, 4], 15);
        if !FIFTH_BIT {
            return codes;
        }
        let bits: &[u8; 32] = array_at(block.bytes, 16);
        simd.stack(codes, simd.field(simd.join(bits, bits), [2 * unit, 2 * unit + 1], 1))
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S> {
        Scaling {
            scales: factors_at::<S, 2>(simd, blocks, 2 * unit),
            offsets: factors_at::<S, 2>(simd, blocks, 8 + 2 * unit),
        }
    }
}

/// Q6_K: 256 nibbles, 256 pairs of high bits, 16 signed scales, and an F16 that multiplies them.
pub(super) struct Q6;

impl Format for Q6 {
    const BYTES: usize = 210;
    const UNITS: usize = 4;
    const GROUPS: usize = 4;

    #[inline(always)]
    fn factors<S: Simd>(simd: S, block: Packed<'_>) -> [f32; 16] {
        let scale = simd.f16_halves(block.u16_at(208), block.u16_at(208));
        simd.store(simd.mul(simd.load_i8(array_at(block.bytes, 192)), scale))
    }

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints {
        let (half, shift) = (unit / 2, 4 * (unit % 2));
        let low = simd.field(simd.load_bytes(array_at(block.bytes, 64 * half)), [shift; 2], 15);
        let pairs: &[u8; 32] = array_at(block.bytes, 128 + 32 * half);
        simd.stack(low, simd.field(simd.join(pairs, pairs), [shift, shift + 2], 3))
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S> {
        Scaling::centred(simd, factors_at::<S, 4>(simd, blocks, 4 * unit), 32.0)
    }
}

/// MXFP4, in GGUF's layout (an exponent, then 32 nibbles) or with the exponents apart.
pub(super) struct Mxfp4<const APART: bool>;

/// Twice each E2M1 value, plus 12.
const E2M1_CODES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

impl<const APART: bool> Format for Mxfp4<APART> {
    const BYTES: usize = if APART { 32 } else { 34 };
    const EXPONENTS: usize = if APART { 2 } else { 0 };

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, _: usize) -> S::Ints {
        let nibbles = if APART {
            simd.adjacent_nibbles(array_at(block.bytes, 0))
        } else {
            simd.split_nibbles(array_at(block.bytes, 1), array_at(block.bytes, 18))
        };
        simd.look_up(&E2M1_CODES, nibbles)
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, _: usize) -> Scaling<S> {
        let mut signed = [0; LANES];
        for lane in 0..LANES {
            let Packed { bytes, exponents } = blocks[lane / 2].0;
            // An exponent's bias is 127, so with this bit flipped it reads as the power of half its scale.
            signed[lane] = 0x80 ^ if APART { exponents[lane % 2] } else { bytes[17 * (lane % 2)] };
        }
        // Zero where that is subnormal.
        let powers = simd.max(simd.load_i8(&signed), simd.splat(-127.0));
        Scaling::centred(simd, simd.pow2(powers), 12.0)
    }
}
