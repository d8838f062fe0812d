//! The fields of the IQ types and Q3_K that take more than a shift to read. Each function takes a
//! whole block, and a *run* is 32 of its weights.

use std::array::from_fn;

use super::grids;

/// What the 4-bit codes of IQ4_NL and IQ4_XS stand for, as signed bytes.
pub const IQ4_VALUES: [u8; 16] = {
    let values: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let mut bytes = [0; 16];
    let mut code = 0;
    while code < 16 {
        bytes[code] = values[code] as u8;
        code += 1;
    }
    bytes
};

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// A 6-bit scale around 32, from the low four bits of `low` and the low two of `high`.
#[inline(always)]
fn six_bit_scale(low: u8, high: u8) -> i8 {
    ((low & 15) | ((high & 3) << 4)) as i8 - 32
}

/// Q3_K's scale for each 16 weights.
#[inline(always)]
pub fn q3_k_scales(block: &[u8]) -> [i8; 16] {
    from_fn(|j| six_bit_scale(block[96 + j % 8] >> (j / 8 * 4), block[104 + j % 4] >> (j / 4 * 2)))
}

/// IQ4_XS's scale for each run.
#[inline(always)]
pub fn iq4_xs_scales(block: &[u8]) -> [i8; 8] {
    from_fn(|j| six_bit_scale(block[4 + j / 2] >> (j % 2 * 4), block[2 + j / 4] >> (j % 4 * 2)))
}

/// IQ3_S's scale for each run.
#[inline(always)]
pub fn iq3_s_scales(block: &[u8]) -> [i8; 8] {
    from_fn(|j| 1 + 2 * ((block[106 + j / 2] >> (j % 2 * 4)) & 15) as i8)
}

/// IQ3_XXS's scale for each run.
#[inline(always)]
pub fn iq3_xxs_scales(block: &[u8]) -> [i8; 8] {
    from_fn(|j| 1 + 2 * (block[69 + 4 * j] >> 4) as i8)
}

/// Byte `k` is all ones if bit `k` is set.
#[inline(always)]
fn byte_mask(bits: u8) -> u64 {
    let picked = (u64::from(bits) * EACH_BYTE) & 0x8040_2010_0804_0201;
    (((picked + 0x7f * EACH_BYTE) >> 7) & EACH_BYTE) * 0xff
}

/// A run of IQ3_S as 4-bit codes. A weight is `(2 * code - 15) * scale`, times the block's F16.
#[inline(always)]
pub fn iq3_s_codes(block: &[u8], run: usize) -> [u8; 32] {
    let (indices, ninth_bits) = (&block[2 + 8 * run..][..8], usize::from(block[66 + run]));
    let entry = |j: usize| {
        u64::from(grids::IQ3_S[usize::from(indices[j]) | (((ninth_bits >> j) & 1) << 8)])
    };
    let mut codes = [0; 32];
    for (j, eight) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let positive = entry(2 * j) | (entry(2 * j + 1) << 32);
        let flipped = byte_mask(block[74 + 4 * run + j]) & (15 * EACH_BYTE);
        *eight = (positive ^ flipped).to_le_bytes();
    }
    codes
}

/// A run of IQ3_XXS as 6-bit codes. A weight is `(code - 32) * scale / 2`, times the block's F16.
#[inline(always)]
pub fn iq3_xxs_codes(block: &[u8], run: usize) -> [u8; 32] {
    let indices = &block[2 + 8 * run..][..8];
    let signs = u32::from_le_bytes(from_fn(|j| block[66 + 4 * run + j]));
    let entry = |j: usize| u64::from(grids::IQ3_XXS[usize::from(indices[j])]);
    let mut codes = [0; 32];
    for (j, eight) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let sizes = entry(2 * j) | (entry(2 * j + 1) << 32);
        // Seven signs are stored. The eighth makes the number of minuses even.
        let seven = (signs >> (7 * j)) as u8 & 127;
        let negative = byte_mask(seven | ((seven.count_ones() as u8 & 1) << 7));
        *eight = (32 * EACH_BYTE + (sizes & !negative) - (sizes & negative)).to_le_bytes();
    }
    codes
}
