//! The [`Format`]s of Q2_K, Q3_K and the IQ types.

use ws_model::low_bit::{
    IQ4_VALUES, iq3_s_codes, iq3_s_scales, iq3_xxs_codes, iq3_xxs_scales, iq4_xs_scales,
    q3_k_scales,
};

use super::formats::{Blocks, Format, Packed, Scaling, f16_pairs, factors_at};
use crate::simd::{LANES, Simd, array_at};

/// Up to 16 small scales, times an F16 and a constant.
#[inline(always)]
fn scaled<S: Simd>(simd: S, scales: &[i8], f16: u16, constant: f32) -> [f32; 16] {
    let mut bytes = [0_u8; 16];
    bytes[..scales.len()].copy_from_slice(bytemuck::cast_slice(scales));
    let factor = simd.mul(simd.f16_halves(f16, f16), simd.splat(constant));
    simd.store(simd.mul(simd.load_i8(&bytes), factor))
}

/// A unit's 2-bit codes, from the 64 bytes at `start`.
#[inline(always)]
fn bit_pairs<S: Simd>(simd: S, block: Packed<'_>, start: usize, unit: usize) -> S::Ints {
    let pairs: &[u8; 32] = array_at(block.bytes, start + 32 * (unit / 2));
    let shift = 4 * (unit % 2);
    simd.field(simd.join(pairs, pairs), [shift, shift + 2], 3)
}

/// The IQ4 values of the 16 bytes of nibbles at each of two places.
#[inline(always)]
fn iq4_codes<S: Simd>(simd: S, block: Packed<'_>, [first, second]: [usize; 2]) -> S::Ints {
    let nibbles = simd.split_nibbles(array_at(block.bytes, first), array_at(block.bytes, second));
    simd.bias_bytes(simd.look_up(&IQ4_VALUES, nibbles))
}

/// Q2_K: 16 bytes that each hold a scale and a minimum, 256 bit pairs, and the two F16 factors.
pub(super) struct Q2;

impl Format for Q2 {
    const BYTES: usize = 84;
    const UNITS: usize = 4;
    const GROUPS: usize = 4;

    #[inline(always)]
    fn factors<S: Simd>(simd: S, block: Packed<'_>) -> [f32; 16] {
        let pairs: &[u8; 16] = array_at(block.bytes, 0);
        scaled(simd, &pairs.map(|pair| (pair & 15) as i8), block.u16_at(80), 1.0)
    }

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints {
        bit_pairs(simd, block, 16, unit)
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S> {
        let (mut minimums, mut factors) = ([0_u8; LANES], [0_u16; LANES]);
        for (lane, (minimum, factor)) in minimums.iter_mut().zip(&mut factors).enumerate() {
            let block = blocks[lane / 4].0;
            *minimum = block.bytes[4 * unit + lane % 4] >> 4;
            // Minimums are subtracted, hence the flipped sign bit.
            *factor = block.u16_at(82) ^ 0x8000;
        }
        let factors = simd.load_f16(&bytemuck::cast::<[u16; LANES], [u8; 32]>(factors));
        Scaling {
            scales: factors_at::<S, 4>(simd, blocks, 4 * unit),
            offsets: simd.mul(simd.load_i8(&minimums), factors),
        }
    }
}

/// Q3_K: 256 third bits, 256 bit pairs, 16 scales, and their F16 factor. Codes are unpacked to four
/// times their value, which puts the third bit where [`Simd::stack`] does.
pub(super) struct Q3;

const QUADRUPLED: [u8; 16] = [0, 4, 8, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

impl Format for Q3 {
    const BYTES: usize = 110;
    const UNITS: usize = 4;
    const GROUPS: usize = 4;

    #[inline(always)]
    fn factors<S: Simd>(simd: S, block: Packed<'_>) -> [f32; 16] {
        scaled(simd, &q3_k_scales(block.bytes), block.u16_at(108), 0.25)
    }

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints {
        let low = simd.look_up(&QUADRUPLED, bit_pairs(simd, block, 32, unit));
        let bits: &[u8; 32] = array_at(block.bytes, 0);
        simd.stack(low, simd.field(simd.join(bits, bits), [2 * unit, 2 * unit + 1], 1))
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S> {
        Scaling::centred(simd, factors_at::<S, 4>(simd, blocks, 4 * unit), 16.0)
    }
}

/// IQ4_NL: an F16 scale and 32 nibbles.
pub(super) struct Iq4Nl;

impl Format for Iq4Nl {
    const BYTES: usize = 36;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, _: usize) -> S::Ints {
        iq4_codes(simd, block, [2, 20])
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, _: usize) -> Scaling<S> {
        Scaling::centred(simd, f16_pairs(simd, blocks, [0, 18]), S::BYTE_BIAS)
    }

    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Ints, codes: S::Ints, signed: S::Ints) -> S::Ints {
        simd.dot_bytes(sums, codes, signed)
    }
}

/// IQ4_XS: an F16 factor, six bytes of scales, and 256 nibbles.
pub(super) struct Iq4Xs;

impl Format for Iq4Xs {
    const BYTES: usize = 136;
    const UNITS: usize = 4;

    #[inline(always)]
    fn factors<S: Simd>(simd: S, block: Packed<'_>) -> [f32; 16] {
        scaled(simd, &iq4_xs_scales(block.bytes), block.u16_at(0), 1.0)
    }

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints {
        iq4_codes(simd, block, [8 + 32 * unit, 24 + 32 * unit])
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S> {
        Scaling::centred(simd, factors_at::<S, 2>(simd, blocks, 2 * unit), S::BYTE_BIAS)
    }

    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Ints, codes: S::Ints, signed: S::Ints) -> S::Ints {
        simd.dot_bytes(sums, codes, signed)
    }
}

/// IQ3_S: an F16 factor, then codebook indices, signs and scales.
pub(super) struct Iq3S;

impl Format for Iq3S {
    const BYTES: usize = 110;
    const UNITS: usize = 4;

    #[inline(always)]
    fn factors<S: Simd>(simd: S, block: Packed<'_>) -> [f32; 16] {
        scaled(simd, &iq3_s_scales(block.bytes), block.u16_at(0), 2.0)
    }

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints {
        simd.join(&iq3_s_codes(block.bytes, 2 * unit), &iq3_s_codes(block.bytes, 2 * unit + 1))
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S> {
        Scaling::centred(simd, factors_at::<S, 2>(simd, blocks, 2 * unit), 7.5)
    }
}

/// IQ3_XXS: an F16 factor, then codebook indices, signs and scales.
pub(super) struct Iq3Xxs;

impl Format for Iq3Xxs {
    const BYTES: usize = 98;
    const UNITS: usize = 4;

    #[inline(always)]
    fn factors<S: Simd>(simd: S, block: Packed<'_>) -> [f32; 16] {
        scaled(simd, &iq3_xxs_scales(block.bytes), block.u16_at(0), 0.5)
    }

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: Packed<'_>, unit: usize) -> S::Ints {
        simd.join(&iq3_xxs_codes(block.bytes, 2 * unit), &iq3_xxs_codes(block.bytes, 2 * unit + 1))
    }

    #[inline(always)]
    fn scaling<S: Simd>(simd: S, blocks: &Blocks<'_>, unit: usize) -> Scaling<S> {
        Scaling::centred(simd, factors_at::<S, 2>(simd, blocks, 2 * unit), 32.0)
    }
}
