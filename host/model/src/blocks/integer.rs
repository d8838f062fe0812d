//! The Q and IQ types, all reduced to `code * scale + min` with a scale and a minimum for each 16
//! codes.

use half::f16;

use super::{low_bit, split_nibbles};
use crate::DType;

/// Unpacks every block in `bytes`. The outputs may be longer than that needs.
pub(crate) fn unpack(
    dtype: DType,
    bytes: &[u8],
    quants: &mut [i8],
    scales: &mut [f32],
    mins: &mut [f32],
) {
    let codes: &mut [u8] = bytemuck::cast_slice_mut(quants);
    match dtype {
        DType::Q8_0 => each_block(bytes, codes, scales, mins, q8_0),
        DType::Q4_0 => each_block(bytes, codes, scales, mins, q4_0),
        DType::Q4_1 => each_block(bytes, codes, scales, mins, q4_1),
        DType::Q5_0 => each_block(bytes, codes, scales, mins, q5_0),
        DType::Q5_1 => each_block(bytes, codes, scales, mins, q5_1),
        DType::Q4K => each_block(bytes, codes, scales, mins, q4_k),
        DType::Q5K => each_block(bytes, codes, scales, mins, q5_k),
        DType::Q6K => each_block(bytes, codes, scales, mins, q6_k),
        DType::Q2K => each_block(bytes, codes, scales, mins, q2_k),
        DType::Q3K => each_block(bytes, codes, scales, mins, q3_k),
        DType::Iq4Nl => each_block(bytes, codes, scales, mins, iq4_nl),
        DType::Iq4Xs => each_block(bytes, codes, scales, mins, iq4_xs),
        DType::Iq3S => each_block(bytes, codes, scales, mins, iq3_s),
        DType::Iq3Xxs => each_block(bytes, codes, scales, mins, iq3_xxs),
        _ => panic!("{dtype} has no integer codes"),
    }
}

/// A block's scales and minimums.
type Affine<const GROUPS: usize> = ([f32; GROUPS], [f32; GROUPS]);

#[inline(always)]
fn each_block<const BYTES: usize, const LEN: usize, const GROUPS: usize>(
    bytes: &[u8],
    codes: &mut [u8],
    scales: &mut [f32],
    mins: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [u8; LEN]) -> Affine<GROUPS>,
) {
    let blocks = bytes.as_chunks::<BYTES>().0.iter().zip(codes.as_chunks_mut::<LEN>().0);
    let affines =
        scales.as_chunks_mut::<GROUPS>().0.iter_mut().zip(mins.as_chunks_mut::<GROUPS>().0);
    for ((block, codes), (scales, mins)) in blocks.zip(affines) {
        (*scales, *mins) = decode(block, codes);
    }
}

/// The F16 at the start of `bytes`. It is converted in software because that inlines, and the
/// hardware conversion does not.
#[inline(always)]
fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// A block with one scale, whose code `zero` means 0.
#[inline(always)]
fn centred(scale: f32, zero: f32) -> Affine<2> {
    ([scale; 2], [-zero * scale; 2])
}

/// Four bytes of fifth bits, then the nibbles.
#[inline(always)]
fn five_bit_codes(bytes: &[u8]) -> [u8; 32] {
    let mut codes = split_nibbles(&bytes[4..]);
    for (eight, &bits) in codes.as_chunks_mut::<8>().0.iter_mut().zip(&bytes[..4]) {
        // Byte k keeps bit k; the sum carries that to the byte's top, and the shift to its bit 4.
        let picked = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
        let fifths = ((picked + 0x7f7f_7f7f_7f7f_7f7f) >> 3) & 0x1010_1010_1010_1010;
        *eight = (u64::from_le_bytes(*eight) | fifths).to_le_bytes();
    }
    codes
}

#[inline(always)]
fn q8_0(block: &[u8; 34], codes: &mut [u8; 32]) -> Affine<2> {
    codes.copy_from_slice(&block[2..]);
    ([half(block); 2], [0.0; 2])
}

#[inline(always)]
fn q4_0(block: &[u8; 18], codes: &mut [u8; 32]) -> Affine<2> {
    *codes = split_nibbles(&block[2..]);
    centred(half(block), 8.0)
}

#[inline(always)]
fn q4_1(block: &[u8; 20], codes: &mut [u8; 32]) -> Affine<2> {
    *codes = split_nibbles(&block[4..]);
    ([half(block); 2], [half(&block[2..]); 2])
}

#[inline(always)]
fn q5_0(block: &[u8; 22], codes: &mut [u8; 32]) -> Affine<2> {
    *codes = five_bit_codes(&block[2..]);
    centred(half(block), 16.0)
}

#[inline(always)]
fn q5_1(block: &[u8; 24], codes: &mut [u8; 32]) -> Affine<2> {
    *codes = five_bit_codes(&block[4..]);
    ([half(block); 2], [half(&block[2..]); 2])
}

/// The first 16 bytes of Q4_K and Q5_K: two F16 factors, then a 6-bit scale and minimum for each 32
/// codes. The last four pairs keep their top two bits in the bytes of the first four.
#[inline(always)]
fn k_affine(block: &[u8]) -> Affine<16> {
    let (scale_factor, min_factor, packed) = (half(block), half(&block[2..]), &block[4..16]);
    let (mut scales, mut mins) = ([0.0; 16], [0.0; 16]);
    for (j, &shared) in packed[8..].iter().enumerate() {
        let (scale, min) = (packed[j], packed[j + 4]);
        let early = (j, scale & 63, min & 63);
        let late = (j + 4, (shared & 15) | ((scale >> 6) << 4), (shared >> 4) | ((min >> 6) << 4));
        for (run, scale, min) in [early, late] {
            scales[2 * run..][..2].fill(scale_factor * f32::from(scale));
            mins[2 * run..][..2].fill(-min_factor * f32::from(min));
        }
    }
    (scales, mins)
}

/// Each 32 bytes hold 64 codes: the low nibbles, then the high ones.
#[inline(always)]
fn k_nibbles(bytes: &[u8], codes: &mut [u8; 256]) {
    for (bytes, codes) in bytes.as_chunks::<32>().0.iter().zip(codes.as_chunks_mut::<64>().0) {
        for (j, byte) in bytes.iter().enumerate() {
            codes[j] = byte & 15;
            codes[j + 32] = byte >> 4;
        }
    }
}

#[inline(always)]
fn q4_k(block: &[u8; 144], codes: &mut [u8; 256]) -> Affine<16> {
    k_nibbles(&block[16..], codes);
    k_affine(block)
}

/// Bit `k` of byte `16 + j` is the fifth bit of code `32k + j`.
#[inline(always)]
fn q5_k(block: &[u8; 176], codes: &mut [u8; 256]) -> Affine<16> {
    k_nibbles(&block[48..], codes);
    for (run, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        for (code, bits) in codes.iter_mut().zip(&block[16..48]) {
            *code |= ((bits >> run) & 1) << 4;
        }
    }
    k_affine(block)
}

/// 128 bytes of nibbles, 64 of bit pairs, 16 signed scales, and their F16 factor.
#[inline(always)]
fn q6_k(block: &[u8; 210], codes: &mut [u8; 256]) -> Affine<16> {
    let halves = block[..128].as_chunks::<64>().0.iter().zip(block[128..192].as_chunks::<32>().0);
    for ((low, high), codes) in halves.zip(codes.as_chunks_mut::<128>().0) {
        for (j, pairs) in high.iter().enumerate() {
            codes[j] = (low[j] & 15) | ((pairs << 4) & 48);
            codes[j + 32] = (low[j + 32] & 15) | ((pairs << 2) & 48);
            codes[j + 64] = (low[j] >> 4) | (pairs & 48);
            codes[j + 96] = (low[j + 32] >> 4) | ((pairs >> 2) & 48);
        }
    }
    let factor = half(&block[208..]);
    let scales: [f32; 16] =
        std::array::from_fn(|group| factor * f32::from(block[192 + group] as i8));
    (scales, scales.map(|scale| -32.0 * scale))
}

/// Each 32 bytes hold 128 codes, a pair of bits from every byte at a time.
#[inline(always)]
fn k_pairs(bytes: &[u8], codes: &mut [u8; 256]) {
    for (run, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        for (code, byte) in codes.iter_mut().zip(&bytes[run / 4 * 32..]) {
            *code = (byte >> (run % 4 * 2)) & 3;
        }
    }
}

/// 16 bytes that each hold a scale and a minimum, 64 of bit pairs, and the two F16 factors.
#[inline(always)]
fn q2_k(block: &[u8; 84], codes: &mut [u8; 256]) -> Affine<16> {
    k_pairs(&block[16..80], codes);
    let (scale_factor, min_factor) = (half(&block[80..]), half(&block[82..]));
    (
        std::array::from_fn(|group| scale_factor * f32::from(block[group] & 15)),
        std::array::from_fn(|group| -min_factor * f32::from(block[group] >> 4)),
    )
}

/// 32 bytes of third bits, 64 of bit pairs, 12 of scales, and their F16 factor. The codes lie
/// around 4, and are moved to lie around 32 as Q6_K's do.
#[inline(always)]
fn q3_k(block: &[u8; 110], codes: &mut [u8; 256]) -> Affine<16> {
    k_pairs(&block[32..96], codes);
    for (run, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        for (code, bits) in codes.iter_mut().zip(&block[..32]) {
            *code += 28 + 4 * ((bits >> run) & 1);
        }
    }
    let factor = half(&block[108..]);
    let scales = low_bit::q3_k_scales(block).map(|scale| factor * f32::from(scale));
    (scales, scales.map(|scale| -32.0 * scale))
}

#[inline(always)]
fn iq4_values(nibbles: &[u8]) -> [u8; 32] {
    split_nibbles(nibbles).map(|code| low_bit::IQ4_VALUES[usize::from(code)])
}

#[inline(always)]
fn iq4_nl(block: &[u8; 18], codes: &mut [u8; 32]) -> Affine<2> {
    *codes = iq4_values(&block[2..]);
    ([half(block); 2], [0.0; 2])
}

/// A block of eight runs of 32, whose code `zero` means 0.
#[inline(always)]
fn runs(
    codes: &mut [u8; 256],
    decode: impl Fn(usize) -> [u8; 32],
    factor: f32,
    scales: [i8; 8],
    zero: f32,
) -> Affine<16> {
    for (run, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        *codes = decode(run);
    }
    let scales: [f32; 16] = std::array::from_fn(|group| factor * f32::from(scales[group / 2]));
    (scales, scales.map(|scale| -zero * scale))
}

#[inline(always)]
fn iq4_xs(block: &[u8; 136], codes: &mut [u8; 256]) -> Affine<16> {
    let decode = |run: usize| iq4_values(&block[8 + 16 * run..]);
    runs(codes, decode, half(block), low_bit::iq4_xs_scales(block), 0.0)
}

#[inline(always)]
fn iq3_s(block: &[u8; 110], codes: &mut [u8; 256]) -> Affine<16> {
    let decode = |run: usize| low_bit::iq3_s_codes(block, run);
    runs(codes, decode, 2.0 * half(block), low_bit::iq3_s_scales(block), 7.5)
}

#[inline(always)]
fn iq3_xxs(block: &[u8; 98], codes: &mut [u8; 256]) -> Affine<16> {
    let decode = |run: usize| low_bit::iq3_xxs_codes(block, run);
    runs(codes, decode, 0.5 * half(block), low_bit::iq3_xxs_scales(block), 32.0)
}
